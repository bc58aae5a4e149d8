//! One request to one server.

use super::settings::Settings;
use crate::files::open_regular;
use anyhow::{Context, Result, bail};
use reqwest::blocking::Client;
use reqwest::{StatusCode, Url};
use std::io::{ErrorKind, Read};

pub enum Answer {
    /// The contents are still to be read. Not every server says how long they are.
    Found {
        contents: Box<dyn Read + Send>,
        size: Option<u64>,
    },
    Missing,
    TooLarge,
    /// The server works, but not for this request.
    Refused(StatusCode),
}

pub fn new_client(settings: &Settings) -> Result<Client> {
    let mut headers = settings.headers.clone();
    if let Some(size) = settings.max_size {
        headers.try_insert("x-debuginfod-maxsize", size.into())?;
    }
    let client = crate::http::client()?
        .default_headers(headers)
        // This is for the answer, and then for each read.
        .timeout(settings.timeout.into_iter().chain(settings.max_time).min());
    Ok(client.build()?)
}

pub fn ask(client: &Client, server: &Url, build_id: &str) -> Result<Answer> {
    let url = server.join(&format!("buildid/{build_id}/debuginfo"))?;
    if url.scheme() == "file" {
        return open_file(&url);
    }
    let response = match client.get(url).send() {
        Ok(response) => response,
        Err(error) if error.is_timeout() => {
            bail!("no answer in time; raise DEBUGINFOD_TIMEOUT or DEBUGINFOD_MAXTIME")
        }
        Err(error) => bail!(
            "{}; check DEBUGINFOD_URLS, the proxy and the system's certificates",
            anyhow::Error::from(error).root_cause()
        ),
    };
    Ok(match response.status() {
        StatusCode::OK => Answer::Found {
            size: response.content_length(),
            contents: Box::new(response),
        },
        StatusCode::NOT_FOUND => Answer::Missing,
        StatusCode::NOT_ACCEPTABLE => Answer::TooLarge,
        status => Answer::Refused(status),
    })
}

fn open_file(url: &Url) -> Result<Answer> {
    let path = url
        .to_file_path()
        .ok()
        .context("it is not on this host; write file:///PATH, with three slashes")?;
    match open_regular(&path) {
        Ok(file) => Ok(Answer::Found {
            size: Some(file.metadata()?.len()),
            contents: Box::new(file),
        }),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Answer::Missing),
        Err(error) => bail!(
            "cannot read {}: {error}; check DEBUGINFOD_URLS",
            path.display()
        ),
    }
}

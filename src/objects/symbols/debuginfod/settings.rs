//! The `DEBUGINFOD_*` variables, with the meanings that elfutils' client gives them.

use crate::log::Log;
use anyhow::{Context, Result, ensure};
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use std::path::Path;
use std::time::Duration;

const DEFAULT_TIMEOUT_S: u64 = 90;

#[derive(Clone)]
pub struct Server {
    pub url: Url,
    /// It is listed after `ima:enforcing`, so its files are meant to be checked against their
    /// signatures.
    pub wants_signatures: bool,
}

impl std::fmt::Display for Server {
    /// Warnings are saved in reports, so this leaves out the user and the password.
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut url = self.url.clone();
        let _ = url.set_username("");
        let _ = url.set_password(None);
        write!(formatter, "debuginfod server {url}")
    }
}

/// A limit that is None does not apply.
#[derive(Default)]
pub struct Settings {
    pub servers: Vec<Server>,
    /// How long a server may take to answer, and then for each 100 KiB.
    pub timeout: Option<Duration>,
    /// How long one file may take in all.
    pub max_time: Option<Duration>,
    pub max_size: Option<u64>,
    pub headers: HeaderMap,
}

impl Settings {
    pub fn from_environment(log: &Log) -> Self {
        let servers = servers(&std::env::var("DEBUGINFOD_URLS").unwrap_or_default(), log);
        if servers.is_empty() {
            return Self::default();
        }
        let headers_file =
            std::env::var_os("DEBUGINFOD_HEADERS_FILE").filter(|path| !path.is_empty());
        Self {
            servers,
            timeout: limit("DEBUGINFOD_TIMEOUT", DEFAULT_TIMEOUT_S, "seconds", log).map(seconds),
            max_time: limit("DEBUGINFOD_MAXTIME", 0, "seconds", log).map(seconds),
            max_size: limit("DEBUGINFOD_MAXSIZE", 0, "bytes", log),
            headers: headers_file
                .map(|path| headers(path.as_ref(), log))
                .unwrap_or_default(),
        }
    }
}

/// A time much longer than this would overflow when added to the clock's.
fn seconds(count: u64) -> Duration {
    Duration::from_secs(count.min(u32::MAX.into()))
}

/// Zero or less means that there is no limit.
fn limit(variable: &str, default: u64, unit: &str, log: &Log) -> Option<u64> {
    let text = std::env::var(variable).unwrap_or_default();
    let value = match text.trim().parse::<i64>() {
        Ok(value) => value.max(0) as u64,
        Err(_) if text.is_empty() => default,
        Err(_) => {
            log.warn(format!(
                "{variable}={text} is ignored; give a whole number of {unit}, or 0 for no limit"
            ));
            default
        }
    };
    (value > 0).then_some(value)
}

/// Among the URLs may be words such as `ima:enforcing`, each of which holds until the next.
fn servers(list: &str, log: &Log) -> Vec<Server> {
    let mut servers = Vec::<Server>::new();
    let mut wants_signatures = false;
    for (index, word) in list.split_whitespace().enumerate() {
        if let Some(policy) = word.strip_prefix("ima:") {
            wants_signatures = policy != "ignore";
            continue;
        }
        match server_url(word) {
            Ok(url) if servers.iter().any(|server| server.url == url) => {}
            Ok(url) => servers.push(Server {
                url,
                wants_signatures,
            }),
            Err(error) => log.warn(format!(
                "word {} of DEBUGINFOD_URLS is ignored: {error}; list http://, https:// or \
                 file:// URLs",
                index + 1
            )),
        }
    }
    servers
}

/// The URL ends in a slash, so that a path can be joined to it. A bare `host:port` means HTTP.
fn server_url(word: &str) -> Result<Url> {
    ensure!(!word.starts_with('/'), "it is a path");
    let scheme = if word.contains(":/") { "" } else { "http://" };
    let slash = if word.ends_with('/') { "" } else { "/" };
    let url = Url::parse(&format!("{scheme}{word}{slash}"))?;
    ensure!(
        matches!(url.scheme(), "http" | "https" | "file"),
        "its scheme is {}",
        url.scheme()
    );
    Ok(url)
}

/// The file has one header a line. They are often secrets, so no warning repeats one.
fn headers(path: &Path, log: &Log) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let text = std::fs::read_to_string(path).unwrap_or_else(|error| {
        log.warn(format!(
            "cannot read {}: {error}; correct or unset DEBUGINFOD_HEADERS_FILE",
            path.display()
        ));
        String::new()
    });
    for (index, line) in text
        .lines()
        .enumerate()
        .filter(|(_, line)| !line.trim().is_empty())
    {
        if add_header(&mut headers, line).is_err() {
            log.warn(format!(
                "{}: line {} is ignored; write a header as `Name: value`",
                path.display(),
                index + 1
            ));
        }
    }
    headers
}

fn add_header(headers: &mut HeaderMap, line: &str) -> Result<()> {
    let (name, value) = line.split_once(':').context("no colon")?;
    headers.try_append(
        HeaderName::try_from(name.trim())?,
        HeaderValue::try_from(value.trim())?,
    )?;
    Ok(())
}

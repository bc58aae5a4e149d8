//! Requests to Pyroscope's `/ingest`.

use super::profile::Profile;
use crate::error::usage;
use crate::report::text_file::read_text;
use anyhow::{Context, Result, anyhow, ensure};
use reqwest::blocking::Client;
use reqwest::{StatusCode, Url, redirect};
use std::io::Read;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Before the second try and the third.
const WAITS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];

/// The server takes 30 in a series, and that includes its own and those of the samples.
const MOST_LABELS: usize = 20;
const LONGEST_KEY: usize = 1024;
const LONGEST_VALUE: usize = 2048;

pub struct Server {
    /// Without its user and password.
    url: Url,
    user: Option<String>,
    /// The service and its labels, as `service{key=value,...}`.
    name: String,
    token: Token,
    timeout: Duration,
    client: OnceLock<Client>,
}

pub enum Token {
    None,
    Text(String),
    /// It is read for each request, since tokens are replaced while a service runs.
    File(PathBuf),
}

impl Token {
    fn read(&self) -> Result<Option<String>> {
        let text = match self {
            Self::None => return Ok(None),
            Self::Text(text) => text.clone(),
            Self::File(path) => read_text(path, 1 << 16).context("--push-token-file")?,
        };
        let token = text.trim();
        let is_one_word = !token.is_empty() && token.chars().all(|c| c.is_ascii_graphic());
        ensure!(
            is_one_word,
            "the token for --push is empty or has several words; give only the token itself"
        );
        Ok(Some(token.into()))
    }
}

struct Failure {
    error: anyhow::Error,
    /// Only if the server cannot have kept the profile, which it would then count twice.
    may_retry: bool,
}

impl std::fmt::Display for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.url.origin().ascii_serialization())
    }
}

fn check_labels(labels: &[(String, String)]) -> Result<()> {
    if labels.len() > MOST_LABELS {
        return Err(usage(format!(
            "Pyroscope has room for {MOST_LABELS} labels, with tool and host; give fewer"
        )));
    }
    for (key, value) in labels {
        // The server's grammar has no way to quote.
        if value.contains([',', '}']) {
            return Err(usage(format!(
                "Pyroscope takes no comma or }} in a label; change the value of {key}"
            )));
        }
        if key.len() > LONGEST_KEY || value.len() > LONGEST_VALUE {
            return Err(usage(format!(
                "Pyroscope takes {LONGEST_KEY} bytes in a label's key and {LONGEST_VALUE} in its \
                 value; shorten {key:.40}"
            )));
        }
    }
    Ok(())
}

impl Server {
    /// `service` is used unless a label is called `service_name`.
    pub fn new(
        url: &str,
        service: &str,
        labels: &[(String, String)],
        token: Token,
        timeout: Duration,
    ) -> Result<Self> {
        let url = Url::parse(url)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url =
            url.ok_or_else(|| usage("--push takes a URL such as http://pyroscope:4040"))?;
        if url.password().is_some() {
            return Err(usage(
                "anyone could read a password in the URL; give it with --push-token-file",
            ));
        }
        let user = Some(url.username().to_string()).filter(|user| !user.is_empty());
        let _ = url.set_username("");
        let base = url
            .path()
            .trim_end_matches('/')
            .trim_end_matches("/ingest")
            .to_string();
        url.set_path(&format!("{base}/ingest"));

        check_labels(labels)?;
        let (named, labels): (Vec<_>, Vec<_>) =
            labels.iter().partition(|(key, _)| key == "service_name");
        let service = named.first().map_or(service, |(_, value)| value);
        let service = service.replace(
            |c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c),
            "_",
        );
        let labels: Vec<String> = labels
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        token.read()?;
        Ok(Self {
            url,
            user,
            name: format!("{service}{{{}}}", labels.join(",")),
            token,
            timeout,
            client: OnceLock::new(),
        })
    }

    pub(super) fn send(&self, profile: &Profile) -> Result<()> {
        let mut waits = WAITS.iter();
        loop {
            let Err(Failure { error, may_retry }) = self.try_once(profile) else {
                return Ok(());
            };
            match waits.next() {
                Some(&wait) if may_retry => std::thread::sleep(wait),
                _ => return Err(error.context(format!("cannot push to {self}"))),
            }
        }
    }

    fn client(&self) -> Result<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        // After a redirection the request would be a GET, whose success would mean nothing.
        let client = crate::http::client()?
            .redirect(redirect::Policy::none())
            .build()?;
        Ok(self.client.get_or_init(|| client))
    }

    fn try_once(&self, profile: &Profile) -> Result<(), Failure> {
        let for_good = |error| Failure {
            error,
            may_retry: false,
        };
        let seconds = |time: SystemTime| {
            time.duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_secs()
                .to_string()
        };
        let mut url = self.url.clone();
        url.query_pairs_mut()
            .extend_pairs([
                ("name", &*self.name),
                ("format", "pprof"),
                ("spyName", "memtap"),
            ])
            .extend_pairs([
                ("from", seconds(profile.from)),
                ("until", seconds(profile.until)),
            ]);
        let request = self
            .client()
            .map_err(for_good)?
            .post(url)
            .timeout(self.timeout)
            .body(profile.compressed.clone());
        let request = match (&self.user, self.token.read().map_err(for_good)?) {
            (Some(user), token) => request.basic_auth(user, token),
            (None, Some(token)) => request.bearer_auth(token),
            (None, None) => request,
        };
        let response = request
            .header("content-type", "application/octet-stream")
            .send()
            .map_err(|error| {
                let may_retry = error.is_connect();
                let error = match error.is_timeout() {
                    true => anyhow!("no answer in time; check the server, or raise --push-timeout"),
                    false => anyhow!(
                        "{}; check the URL and the server",
                        anyhow::Error::from(error).root_cause()
                    ),
                };
                Failure { error, may_retry }
            })?;
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let mut reason = Vec::new();
        let _ = response.take(300).read_to_end(&mut reason);
        let is_denied = [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status);
        let cure = if is_denied {
            "check the token"
        } else {
            "check the URL and the server's log"
        };
        let may_retry = status == StatusCode::TOO_MANY_REQUESTS
            || (status.is_server_error() && status != StatusCode::GATEWAY_TIMEOUT);
        Err(Failure {
            error: anyhow!(
                "{status} ({}); {cure}",
                crate::text::from_bytes(reason.trim_ascii())
            ),
            may_retry,
        })
    }
}

//! Fetches debug files from the servers in `DEBUGINFOD_URLS`.

use crate::log::Log;
use anyhow::Result;
use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

pub struct Debuginfod {
    servers: Vec<String>,
    timeout: Duration,
}

impl Debuginfod {
    pub fn from_environment() -> Self {
        let servers = std::env::var("DEBUGINFOD_URLS").unwrap_or_default();
        let seconds = std::env::var("DEBUGINFOD_TIMEOUT").ok().and_then(|text| text.parse::<u32>().ok());
        Self {
            servers: servers.split_whitespace().map(|url| url.trim_end_matches('/').into()).collect(),
            timeout: Duration::from_secs(seconds.unwrap_or(10).max(1).into()),
        }
    }

    /// Asks the servers in turn. One that fails, other than by not having the file, is not asked again.
    pub fn fetch(&mut self, build_id: &str, limit: u64, log: &Log) -> Option<File> {
        let mut index = 0;
        while let Some(server) = self.servers.get(index) {
            match download(&format!("{server}/buildid/{build_id}/debuginfo"), self.timeout, limit) {
                Ok(file) => return Some(file),
                Err(error) if matches!(error.downcast_ref(), Some(ureq::Error::StatusCode(404))) => index += 1,
                Err(error) => {
                    log.warn(format!("debuginfod server {server}: {error}; set DEBUGINFOD_TIMEOUT or DEBUGINFOD_URLS"));
                    self.servers.remove(index);
                }
            }
        }
        None
    }
}

/// Into a file with no name, which goes when the tool does.
fn download(url: &str, timeout: Duration, limit: u64) -> Result<File> {
    #[allow(deprecated, reason = "the other provider triples the build time, for public files")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = ureq::tls::TlsConfig::builder().unversioned_rustls_crypto_provider(Arc::new(provider));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .timeout_resolve(Some(timeout))
        .timeout_connect(Some(timeout))
        .timeout_recv_response(Some(timeout))
        .timeout_global(Some(timeout * 6));
    let response = ureq::Agent::from(config.build()).get(url).call()?;
    let mut file = tempfile::tempfile()?;
    std::io::copy(&mut response.into_body().into_reader().take(limit), &mut file)?;
    Ok(file)
}

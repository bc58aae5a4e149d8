//! The client for debuginfod and for Pyroscope.
//!
//! It is reqwest's, although that brings an async runtime, because it reads the proxy variables as
//! curl does. ureq takes one proxy for every scheme, and its `no_proxy` lets no bare domain stand
//! for the hosts under it.

use anyhow::Result;
use reqwest::blocking::{Client, ClientBuilder};
use std::sync::Arc;

pub const TOKEN_VARIABLE: &str = "MEMTAP_PUSH_TOKEN";

/// It takes each scheme's proxy from the environment, and trusts the system's certificates.
pub fn client() -> Result<ClientBuilder> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[allow(deprecated, reason = "the other provider triples the build time")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = rustls::ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Client::builder()
        .tls_backend_preconfigured(tls)
        .user_agent(concat!("memtap/", env!("CARGO_PKG_VERSION"))))
}

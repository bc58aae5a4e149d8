//! A debuginfod server on loopback, and a user who asks it.

use crate::common::*;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use std::io::{BufRead, BufReader, Read, Result, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};

/// That of the workload `frames-by-id`.
pub const BUILD_ID: &str = "abcdef0123456789";

pub fn debug_file() -> Vec<u8> {
    std::fs::read(workload("debug/.build-id/ab/cdef0123456789.debug")).unwrap()
}

pub type Reply = fn(&mut dyn Write) -> Result<()>;

pub fn reply(out: &mut dyn Write, status: &str, body: &[u8]) -> Result<()> {
    write!(
        out,
        "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
        body.len()
    )?;
    out.write_all(body)
}

pub const FOUND: Reply = |out| reply(out, "200 OK", &debug_file());
pub const MISSING: Reply = |out| reply(out, "404 Not Found", b"");

pub struct Mock {
    pub url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// Gives this reply for `BUILD_ID`, and has no other file.
    pub fn start(reply: Reply) -> Self {
        Self::listen(reply, None)
    }

    /// Also returns the path of the certificate of the authority that vouches for it.
    pub fn with_tls(dir: &tempfile::TempDir) -> (Self, String) {
        let new = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
        let signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext \
             basicConstraints=CA:FALSE";
        run(command(&format!(
            "{new} -subj /CN=authority -keyout ca.key -out ca.pem"
        ))
        .current_dir(dir))
        .ok();
        run(command(&format!(
            "{new} -subj /CN=mock -keyout key -out pem {signed}"
        ))
        .current_dir(dir))
        .ok();
        let certificate = CertificateDer::from_pem_file(path_in(dir, "pem")).unwrap();
        let key = PrivateKeyDer::from_pem_file(path_in(dir, "key")).unwrap();
        #[allow(
            deprecated,
            reason = "it takes the one provider that the tools are built with"
        )]
        let tls = rustls::ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key);
        (
            Self::listen(FOUND, Some(Arc::new(tls.unwrap()))),
            path_in(dir, "ca.pem"),
        )
    }

    fn listen(reply: Reply, tls: Option<Arc<rustls::ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!(
            "{}://{}",
            if tls.is_some() { "https" } else { "http" },
            listener.local_addr().unwrap()
        );
        let mock = Self {
            url,
            requests: Arc::default(),
        };
        let requests = mock.requests.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let tls = tls.clone();
                let requests = requests.clone();
                // A client that hangs up is no fault of the server's.
                std::thread::spawn(move || match tls {
                    Some(tls) => {
                        let connection = rustls::ServerConnection::new(tls).unwrap();
                        serve(
                            rustls::StreamOwned::new(connection, client),
                            reply,
                            &requests,
                        )
                    }
                    None => serve(client, reply, &requests),
                });
            }
        });
        mock
    }

    /// The requests for `BUILD_ID` or for a tunnel, with their headers, in lower case.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

fn serve(mut client: impl Read + Write, reply: Reply, requests: &Mutex<Vec<String>>) -> Result<()> {
    let lines = BufReader::new(&mut client)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty());
    let request = lines.collect::<Vec<_>>().join("\n").to_lowercase();
    if request.contains(&format!("/buildid/{BUILD_ID}/debuginfo "))
        || request.starts_with("connect ")
    {
        requests.lock().unwrap().push(request);
        reply(&mut client)?;
    } else {
        MISSING(&mut client)?;
    }
    client.flush()
}

/// Has a home of its own, and none of the settings of whoever runs the tests.
pub struct User {
    pub home: tempfile::TempDir,
}

impl User {
    pub fn new() -> Self {
        let home = scratch();
        sh(&format!("chmod 755 {}", home.path().display())).ok();
        Self { home }
    }

    pub fn command(&self, line: &str, urls: &str, variables: &[(&str, &str)]) -> Command {
        let mut command = command(line);
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if ["DEBUGINFOD_", "_PROXY", "SSL_CERT_", "XDG_CACHE_HOME"]
                .iter()
                .any(|part| upper.contains(part))
            {
                command.env_remove(name);
            }
        }
        command
            .env("HOME", self.home.path())
            .env("DEBUGINFOD_URLS", urls)
            .envs(variables.iter().copied());
        command
    }

    #[track_caller]
    pub fn trace(&self, urls: &str, variables: &[(&str, &str)]) -> Report {
        run(&mut self.command(
            "mem-leak -f json -- @frames-by-id inlining",
            urls,
            variables,
        ))
        .report()
    }

    pub fn cache(&self) -> String {
        path_in(&self.home, ".cache/debuginfod_client")
    }

    pub fn cached(&self) -> Option<Vec<u8>> {
        std::fs::read(format!("{}/{BUILD_ID}/debuginfo", self.cache())).ok()
    }
}

#[track_caller]
pub fn assert_warns(report: &Report, warning: &str) {
    assert!(
        report.warns(warning),
        "wanted {warning:?}: {}",
        report["warnings"]
    );
}

#[track_caller]
pub fn assert_unnamed(report: &Report) {
    assert_frames(report.of_size(77), &["malloc", "?", "?", "?"]);
}

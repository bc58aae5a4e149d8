//! Fetches debug files from the servers in `DEBUGINFOD_URLS`, as elfutils' client does.

mod cache;
mod request;
mod settings;
mod transfer;

use crate::log::Log;
use crate::objects::elf::Image;
use anyhow::{Context, Result, ensure};
use cache::Cache;
use request::Answer;
use reqwest::Url;
use reqwest::blocking::Client;
use settings::{Server, Settings};
use std::fs::File;
use std::io::Read;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;
use transfer::Transfer;

/// How often a wait looks whether it is to hurry.
const TICK: Duration = Duration::from_millis(100);

pub struct Wanted<'a> {
    /// In hexadecimal.
    pub build_id: &'a str,
    /// The memory that reading the file may take.
    pub budget: u64,
    /// Whether a file is the right one. Neither a server nor the cache is taken at its word.
    pub is_right: &'a dyn Fn(&Image) -> bool,
    /// Whether to give up.
    pub hurry: &'a dyn Fn() -> bool,
}

impl Wanted<'_> {
    fn open(&self, file: File) -> Result<Image> {
        ensure!(
            Image::is_elf64(&file),
            "what it sent is no debug file; check DEBUGINFOD_URLS and the proxy"
        );
        let image = Image::open(file, self.budget)
            .context("the file is damaged, or needs a higher --max-memory")?;
        ensure!(
            (self.is_right)(&image),
            "it sent the debug file of another build"
        );
        Ok(image)
    }
}

pub struct Debuginfod {
    settings: Settings,
    client: Client,
    unreachable: Vec<Url>,
    cache: Option<Cache>,
    log: Log,
}

impl Debuginfod {
    /// None if there are no servers. The cache is not used then either.
    pub fn from_environment(log: &Log) -> Option<Self> {
        let settings = Settings::from_environment(log);
        if settings.servers.is_empty() {
            return None;
        }
        let client = request::new_client(&settings)
            .inspect_err(|error| log.warn(format!("cannot use debuginfod: {error:#}")))
            .ok()?;
        let cure = "set DEBUGINFOD_CACHE_PATH to a directory of the user that the tool runs as";
        let cache = Cache::open().inspect_err(|error| {
            log.warn(format!("debug files are not cached: {error:#}; {cure}"))
        });
        Some(Self {
            settings,
            client,
            unreachable: Vec::new(),
            cache: cache.ok(),
            log: log.clone(),
        })
    }

    pub fn fetch(&mut self, wanted: &Wanted<'_>) -> Option<Image> {
        if let Some(cache) = &self.cache {
            if cache.has_recent_miss(wanted.build_id) {
                return None;
            }
            if let Some(image) = cache
                .get(wanted.build_id)
                .and_then(|file| wanted.open(file).ok())
            {
                return Some(image);
            }
        }
        if self.log.shows_status() {
            self.log
                .status(&format!("asking debuginfod for {}", wanted.build_id));
        }
        let image = self.fetch_from_servers(wanted);
        self.log.clear_status();
        image
    }

    /// The first server to have the file is used. One that cannot be reached is not asked again.
    fn fetch_from_servers(&mut self, wanted: &Wanted<'_>) -> Option<Image> {
        let started = Instant::now();
        let answers = self.ask_all(wanted.build_id);
        let mut misses = 0;
        while let Some((server, answer)) = next_answer(&answers, wanted.hurry) {
            let problem = match answer {
                Ok(Answer::Found { mut contents, size }) => {
                    match self.download(&server, &mut contents, size, started, wanted) {
                        Ok(image) => return Some(image),
                        Err(error) => format!("{error:#}"),
                    }
                }
                Ok(Answer::Missing) => {
                    misses += 1;
                    continue;
                }
                Ok(Answer::TooLarge) => transfer::over_max_size().to_string(),
                Ok(Answer::Refused(status)) => {
                    format!("{status}; check DEBUGINFOD_URLS and DEBUGINFOD_HEADERS_FILE")
                }
                Err(error) => {
                    self.unreachable.push(server.url.clone());
                    format!("{error:#}")
                }
            };
            self.log.warn(format!("{server}: {problem}"));
        }
        // Every client believes a miss, so it is recorded only if every server said so.
        if misses == self.settings.servers.len()
            && let Some(cache) = &self.cache
        {
            let _ = cache.keep_miss(wanted.build_id);
        }
        None
    }

    /// Asks them all at once, so that a silent server does not delay a file that another has.
    /// Nobody waits for the threads: each ends when its server answers or times out.
    fn ask_all(&self, build_id: &str) -> Receiver<(Server, Result<Answer>)> {
        let (sender, answers) = mpsc::channel();
        for server in self
            .settings
            .servers
            .iter()
            .filter(|server| !self.unreachable.contains(&server.url))
        {
            let client = self.client.clone();
            let server = server.clone();
            let build_id = build_id.to_owned();
            let sender = sender.clone();
            let asking = std::thread::Builder::new().spawn(move || {
                let answer = request::ask(&client, &server.url, &build_id);
                let _ = sender.send((server, answer));
            });
            if let Err(error) = asking {
                self.log
                    .warn(format!("cannot start a thread to ask debuginfod: {error}"));
            }
        }
        answers
    }

    fn download(
        &self,
        server: &Server,
        contents: &mut dyn Read,
        size: Option<u64>,
        started: Instant,
        wanted: &Wanted<'_>,
    ) -> Result<Image> {
        let mut cache = self.cache.as_ref();
        if server.wants_signatures {
            // A client that does check signatures takes whatever is in the cache as checked.
            cache = None;
            self.log.warn(format!(
                "{server}: memtap cannot check IMA signatures, so these files give names but are \
                 not cached; list the server after ima:ignore to cache them"
            ));
        }
        let file = match cache {
            Some(cache) => cache.new_file(wanted.build_id),
            None => NamedTempFile::new(),
        };
        let mut file = file.context("cannot save the file; set DEBUGINFOD_CACHE_PATH")?;
        let transfer = Transfer {
            settings: &self.settings,
            started,
            largest_usable: 4 * wanted.budget,
            hurry: wanted.hurry,
            log: &self.log,
        };
        transfer.copy(contents, size, &mut file)?;
        let image = wanted.open(file.reopen()?)?;
        if let Some(cache) = cache {
            // The file is open, so this run has its names even if it cannot be kept.
            let _ = cache.keep(wanted.build_id, file);
        }
        Ok(image)
    }
}

/// None once all have answered, or when it is time to hurry.
fn next_answer<T>(answers: &Receiver<T>, hurry: &dyn Fn() -> bool) -> Option<T> {
    while !hurry() {
        match answers.recv_timeout(TICK) {
            Ok(answer) => return Some(answer),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::TcpListener;

    #[test]
    fn a_hurry_ends_a_wait_that_has_no_timeout() {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", silent.local_addr().unwrap())
            .parse()
            .unwrap();
        let settings = Settings {
            servers: vec![Server {
                url,
                wants_signatures: false,
            }],
            ..Settings::default()
        };
        let client = request::new_client(&settings).unwrap();
        let mut servers = Debuginfod {
            settings,
            client,
            unreachable: Vec::new(),
            cache: None,
            log: Log::default(),
        };

        let looks = std::cell::Cell::new(0);
        let hurry = || looks.replace(looks.get() + 1) == 2;
        assert!(
            servers
                .fetch(&Wanted {
                    build_id: "abcd",
                    budget: 1,
                    is_right: &|_| true,
                    hurry: &hurry
                })
                .is_none()
        );
        assert_eq!((looks.get(), servers.log.warnings(false)), (3, vec![]));
    }
}

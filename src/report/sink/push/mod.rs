//! `--push`: sends reports to Pyroscope.

mod profile;
mod server;

pub use server::{Server, Token};

use crate::log::Log;
use crate::report::data::Report;
use crate::sync::spawn;
use anyhow::Result;
use profile::Profile;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

/// It sends on a thread of its own, so that a slow server keeps no other output waiting.
pub struct Pusher {
    server: Arc<Server>,
    /// One profile can wait while another is being sent.
    queue: Option<SyncSender<Profile>>,
    thread: Option<JoinHandle<()>>,
    log: Log,
}

impl Pusher {
    pub fn new(server: Server, log: &Log) -> Self {
        Self {
            server: Arc::new(server),
            queue: None,
            thread: None,
            log: log.clone(),
        }
    }

    /// For a run's only report.
    pub fn push_now(&self, report: &Report) -> Result<()> {
        self.server.send(&Profile::of(report)?)
    }

    /// A failure is a warning, which the next report has too.
    pub fn push_later(&mut self, report: &Report, is_last: bool) {
        if let Err(error) = self.enqueue(report, is_last) {
            self.log.warn(format!("a report was not pushed: {error:#}"));
        }
    }

    fn enqueue(&mut self, report: &Report, is_last: bool) -> Result<()> {
        let queue = match &self.queue {
            Some(queue) => queue,
            // The thread starts only now, since the tool forks before it traces.
            None => {
                let (queue, profiles) = sync_channel(1);
                let server = self.server.clone();
                let log = self.log.clone();
                let work = move || {
                    for error in profiles
                        .iter()
                        .filter_map(|profile| server.send(&profile).err())
                    {
                        log.warn(format!("a report was not pushed: {error:#}"));
                    }
                };
                self.thread = Some(spawn("memtap-push", work)?);
                self.queue.insert(queue)
            }
        };
        let profile = Profile::of(report)?;
        // The last report comes whenever the trace ends, maybe just after another, and it has
        // nothing to keep waiting.
        let queued = if is_last {
            queue.send(profile).map_err(drop)
        } else {
            queue.try_send(profile).map_err(drop)
        };
        queued.map_err(|()| {
            anyhow::anyhow!(
                "{} is still busy with earlier ones; check it, or raise -i",
                self.server
            )
        })
    }
}

impl Drop for Pusher {
    /// Waits for the last reports to be sent.
    fn drop(&mut self) {
        self.queue = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

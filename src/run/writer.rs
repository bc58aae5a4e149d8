//! The thread that makes reports and writes them. Naming frames is slow, and an output can block
//! for ever, and neither may keep events or held processes waiting.

use super::destination::Occasion;
use super::{Destination, Finished, Presenter};
use crate::live::Feed;
use crate::log::Log;
use crate::model::Summary;
use crate::report::Sink;
use crate::sync::{set_thread_priority, spawn};
use anyhow::{Result, anyhow};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::Instant;

/// Rows wait in memory, so beyond this many jobs the caller waits too, and its events queue up
/// instead.
const MOST_PENDING: usize = 8;

pub enum Job<S> {
    /// Tracing is live, so an existing file may be emptied.
    GoLive,
    Rows(Vec<u8>),
    Report(S, Box<Summary>),
    /// For the live view, with when the snapshot was taken.
    Glance(S, Box<Summary>, Instant, Feed),
    Status(String),
}

pub struct Writer<S> {
    jobs: Option<Sender<Job<S>>>,
    /// For each job, whether the output's reader has gone.
    results: Receiver<Result<bool>>,
    thread: Option<JoinHandle<()>>,
    pending: usize,
    closed: bool,
}

/// Only the last report's verdict decides the exit status.
fn run_job<S>(
    job: Job<S>,
    presenter: &mut impl Presenter<S>,
    destination: &mut Destination,
    log: &Log,
) -> Result<()> {
    match job {
        Job::GoLive => destination.sink().map_or(Ok(()), Sink::go_live)?,
        Job::Rows(rows) => destination
            .sink()
            .map_or(Ok(()), |sink| sink.write_rows(&rows))?,
        Job::Status(line) => log.status(&line),
        Job::Glance(snapshot, summary, at, feed) => {
            feed.show(presenter.glance(snapshot, *summary)?.taken_at(at));
        }
        Job::Report(snapshot, summary) => {
            for warning in &summary.losses.warnings {
                log.print_warning(warning);
            }
            let last = summary.last;
            let occasion = Occasion::of(&summary);
            let Finished { render, verdict } = presenter.present(snapshot, *summary);
            if let Some(render) = render {
                destination.write(&render, occasion, log)?;
            }
            if last {
                return verdict;
            }
        }
    }
    Ok(())
}

/// glibc would keep the pages of the busiest interval for the rest of the trace.
fn give_back_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: no pointers.
    unsafe {
        libc::malloc_trim(0);
    }
}

impl<S: Send + 'static> Writer<S> {
    /// Unparks the calling thread after each report.
    pub fn start(
        mut presenter: impl Presenter<S>,
        mut destination: Destination,
        log: Log,
    ) -> Result<Self> {
        let (jobs, inbox) = channel::<Job<S>>();
        let (outbox, results) = channel();
        let caller = std::thread::current();
        let work = move || {
            set_thread_priority(-5);
            for job in inbox {
                let is_report = matches!(job, Job::Report(..) | Job::Glance(..));
                let done = run_job(job, &mut presenter, &mut destination, &log);
                let _ = outbox
                    .send(done.map(|()| destination.sink().is_some_and(|sink| sink.is_closed())));
                if is_report {
                    caller.unpark();
                    give_back_free_memory();
                }
            }
        };
        Ok(Self {
            jobs: Some(jobs),
            results,
            thread: Some(spawn("memtap-writer", work)?),
            pending: 0,
            closed: false,
        })
    }

    /// The job is queued even if this returns an earlier one's failure.
    pub fn send(&mut self, job: Job<S>) -> Result<()> {
        if let Some(jobs) = &self.jobs
            && jobs.send(job).is_ok()
        {
            self.pending += 1;
        }
        self.wait_until_at_most(MOST_PENDING)
    }

    /// Takes the results of the jobs that are done.
    pub fn poll(&mut self) -> Result<()> {
        while let Ok(result) = self.results.try_recv() {
            self.pending -= 1;
            self.closed |= result?;
        }
        Ok(())
    }

    /// Waits for every job, and returns the first failure.
    pub fn flush(&mut self) -> Result<()> {
        self.wait_until_at_most(0)
    }

    fn wait_until_at_most(&mut self, pending: usize) -> Result<()> {
        let mut first_failure = Ok(());
        while self.pending > pending {
            self.pending -= 1;
            match self
                .results
                .recv()
                .unwrap_or_else(|_| Err(anyhow!("the thread that writes reports has failed")))
            {
                Ok(closed) => self.closed |= closed,
                Err(error) => first_failure = first_failure.and(Err(error)),
            }
        }
        first_failure
    }

    pub fn is_idle(&self) -> bool {
        self.pending == 0
    }

    /// Whether the output's reader has gone.
    pub fn is_closed(&self) -> bool {
        self.closed
    }
}

impl<S> Drop for Writer<S> {
    /// Waits for the sink, which removes a file that it made and never used.
    fn drop(&mut self) {
        self.jobs = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

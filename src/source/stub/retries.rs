//! The processes that could not be given the stub for now, and when to try each again.

use crate::target;
use foldhash::HashMap;
use std::time::{Duration, Instant};

/// Each try pauses the process, so the time between them doubles.
const FIRST_DELAY: Duration = Duration::from_millis(10);
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// How often a process that cannot run is looked at.
const BLOCKED_DELAY: Duration = Duration::from_millis(250);

struct Retry {
    /// None while it is being tried.
    at: Option<Instant>,
    delay: Duration,
    cause: String,
}

#[derive(Default)]
pub struct Retries(HashMap<i32, Retry>);

fn cannot_run(pid: i32) -> bool {
    let is_stuck = |tid| target::stat(tid).is_some_and(|stat| stat.state == 'D');
    target::is_frozen(pid)
        || target::threads(pid)
            .into_iter()
            .filter(|&tid| target::is_alive(tid))
            .all(is_stuck)
}

impl Retries {
    pub fn add(&mut self, pid: i32, cause: String) {
        let delay = self
            .0
            .get(&pid)
            .map_or(FIRST_DELAY, |earlier| LONGEST_DELAY.min(2 * earlier.delay));
        self.0.insert(
            pid,
            Retry {
                at: Some(Instant::now() + delay),
                delay,
                cause,
            },
        );
    }

    pub fn remove(&mut self, pid: i32) {
        self.0.remove(&pid);
    }

    pub fn take_due(&mut self) -> Vec<i32> {
        let now = Instant::now();
        let mut due = Vec::new();
        for (&pid, retry) in self
            .0
            .iter_mut()
            .filter(|(_, retry)| retry.at.is_some_and(|at| at <= now))
        {
            retry.at = cannot_run(pid).then_some(now + BLOCKED_DELAY);
            if retry.at.is_none() {
                due.push(pid);
            }
        }
        due
    }

    /// Whether another try may soon succeed for any of them.
    pub fn have_hope(&self) -> bool {
        self.0
            .iter()
            .any(|(&pid, retry)| retry.at.is_some() && !cannot_run(pid))
    }

    pub fn causes(&self) -> Vec<(i32, String)> {
        self.0
            .iter()
            .map(|(&pid, retry)| (pid, retry.cause.clone()))
            .collect()
    }
}

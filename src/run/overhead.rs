//! Estimates what tracing costs the target, for the status line and for `--max-overhead`.

use crate::source::{OverBudget, Tracer};
use std::time::Duration;

const WINDOW: Duration = Duration::from_millis(500);

/// An event of a kernel hook, and what it adds if the kernel's stack has to be unwound.
const HOOK_NS: u64 = 600;
const UNWIND_NS: u64 = 1500;

#[derive(Clone, Copy)]
struct Reading {
    at: Duration,
    cost_ns: u64,
    cpu: Duration,
}

pub struct Overhead {
    last: Reading,
    /// Of the targets' time, in the last window.
    pub share: f64,
}

fn read(tracer: &Tracer) -> Reading {
    let activity = tracer.activity();
    let hooks_ns = activity.events * HOOK_NS + activity.kernel_unwinds * UNWIND_NS;
    let cost_ns = if activity.probe_ns > 0 {
        activity.probe_ns
    } else {
        hooks_ns
    };
    Reading {
        at: tracer.elapsed(),
        cost_ns,
        cpu: tracer.cpu_time(),
    }
}

impl Overhead {
    pub fn new(tracer: &Tracer) -> Self {
        Self {
            last: read(tracer),
            share: 0.0,
        }
    }

    /// Returns whether a window has ended. The cost is set against the time that passed, or against
    /// the targets' CPU time if they had several CPUs.
    pub fn update(&mut self, tracer: &Tracer) -> bool {
        if tracer.elapsed() < self.last.at + WINDOW {
            return false;
        }
        let now = read(tracer);
        let before = std::mem::replace(&mut self.last, now);
        let time = now.cpu.saturating_sub(before.cpu).max(now.at - before.at);
        self.share = now.cost_ns.saturating_sub(before.cost_ns) as f64 / time.as_nanos() as f64;
        true
    }

    pub fn percent(&self) -> String {
        percent(self.share)
    }

    /// Why the trace ends.
    pub fn beyond(&self, limit: f64) -> String {
        format!(
            "tracing took an estimated {} of the target's time, more than {}",
            self.percent(),
            as_option(limit)
        )
    }
}

/// Why the trace ends, and the ways to go on.
pub fn explain(over: &OverBudget) -> String {
    let stub = match &over.refusal {
        Some(cause) => format!(", and the stub is refused: {cause}; to go on at that cost, give"),
        None => {
            "; to go on cheaply, allow the stub by leaving out --probes and --no-hold, or to go \
             on at that cost, give"
                .into()
        }
    };
    format!(
        "probes took an estimated {} of the time of process {}, more than {}{stub} \
         --max-overhead none",
        percent(over.share),
        over.pid,
        as_option(over.budget)
    )
}

/// An estimate can pass 100%, which would be nonsense.
fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share.min(0.99))
}

fn as_option(limit: f64) -> String {
    format!("--max-overhead {}%", (limit * 1e6).round() / 1e4)
}

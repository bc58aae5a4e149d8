//! `--max-overhead`: ends the trace when it costs the target too much.

use crate::source::Tracer;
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

pub struct Brake {
    limit: f64,
    last: Reading,
}

fn read(tracer: &Tracer) -> Reading {
    let activity = tracer.program.activity();
    let hooks_ns = activity.events * HOOK_NS + activity.kernel_unwinds * UNWIND_NS;
    let cost_ns = if activity.probe_ns > 0 { activity.probe_ns } else { hooks_ns };
    Reading { at: tracer.elapsed(), cost_ns, cpu: tracer.cpu_time() }
}

impl Brake {
    pub fn new(limit: f64, tracer: &Tracer) -> Self {
        Self { limit, last: read(tracer) }
    }

    /// The cost is set against the time that passed, or the targets' CPU time if they had several CPUs.
    pub fn check(&mut self, tracer: &Tracer) -> Option<String> {
        if tracer.elapsed() < self.last.at + WINDOW {
            return None;
        }
        let (before, now) = (self.last, read(tracer));
        self.last = now;
        let time = now.cpu.saturating_sub(before.cpu).max(now.at - before.at);
        let share = now.cost_ns.saturating_sub(before.cost_ns) as f64 / time.as_nanos() as f64;
        (share > self.limit).then(|| {
            format!(
                "detached after {:.1} s, because tracing took an estimated {:.0}% of the target's time, more than \
                 --max-overhead {}%; the report covers the time until then",
                now.at.as_secs_f64(),
                100.0 * share.min(0.99),
                (self.limit * 1e6).round() / 1e4,
            )
        })
    }
}

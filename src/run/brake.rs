//! `--max-overhead`: ends the trace when it costs the target too much.

use crate::bpf::types::counter;
use crate::session::{Collector, Session};
use std::time::Duration;

const WINDOW: Duration = Duration::from_millis(500);

/// An event of a kernel hook, and what it adds if the kernel's stack has to be unwound.
const HOOK_NS: u64 = 600;
const UNWIND_NS: u64 = 1500;

#[derive(Clone, Copy)]
struct Reading {
    at: Duration,
    cost_ns: u64,
    cpu_ticks: u64,
}

pub struct Brake {
    limit: f64,
    last: Reading,
}

fn read<C: Collector>(session: &Session<C>) -> Reading {
    let ticks = |pid| {
        procfs::process::Process::new(pid).and_then(|process| process.stat()).map_or(0, |stat| stat.utime + stat.stime)
    };
    let probes = session.program.count(counter::COUNT_PROBE_NS);
    let hooks = session.events() * HOOK_NS + session.program.count(counter::COUNT_UNWINDS) * UNWIND_NS;
    Reading {
        at: session.elapsed(),
        cost_ns: if probes > 0 { probes } else { hooks },
        cpu_ticks: session.processes().map(ticks).sum(),
    }
}

impl Brake {
    pub fn new<C: Collector>(limit: f64, session: &Session<C>) -> Self {
        Self { limit, last: read(session) }
    }

    /// The cost is set against the time that passed, or the targets' CPU time if they had several CPUs.
    pub fn check<C: Collector>(&mut self, session: &Session<C>) -> Option<String> {
        (session.elapsed() >= self.last.at + WINDOW).then_some(())?;
        let (before, now) = (self.last, read(session));
        self.last = now;
        let cpu = now.cpu_ticks.saturating_sub(before.cpu_ticks) as f64 / procfs::ticks_per_second() as f64;
        let share =
            now.cost_ns.saturating_sub(before.cost_ns) as f64 / 1e9 / cpu.max((now.at - before.at).as_secs_f64());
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

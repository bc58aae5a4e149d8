//! Everything that was dropped, each with the way to prevent it.

use super::Program;
use super::types::counter;

#[derive(Clone, Copy, PartialEq)]
pub enum Loss {
    /// The totals are off.
    Events,
    /// The totals are right, but these events have no stack.
    Stacks,
}

#[derive(Clone, Default)]
pub struct Losses {
    pub events: u64,
    pub stacks: u64,
    /// Of `events`, those of kernel hooks that the kernel skipped. Allocator probes never are.
    pub skipped: u64,
    /// Processes that ran for a while before their probes were in.
    pub late: u64,
    pub warnings: Vec<String>,
}

impl Losses {
    pub fn of(program: &Program) -> Self {
        use Loss::{Events, Stacks};
        let mut losses = Self::default();
        for (kind, which, what) in [
            (Events, counter::LOST_RING, "events were lost because the buffer was full; raise --buffer-size"),
            (Events, counter::LOST_NOTICE, "notices of fork, exec or exit were lost; raise --buffer-size"),
            (Events, counter::LOST_PROCESS, "processes, or their events, did not fit; raise --max-processes"),
            (Events, counter::LOST_THREAD, "events were lost for want of room for their thread; raise --max-threads"),
            (Events, counter::LOST_RESULT, "allocations may be missing, as their result could not be seen safely"),
            (Events, counter::LOST_FAULT_START, "page faults were lost because their start was not seen"),
            (Stacks, counter::LOST_FILE, "events have no file name; raise --max-files or --buffer-size"),
            (
                Stacks,
                counter::LOST_CALLER,
                "allocator calls came while the kernel was moving their stack; they have no caller, and a call \
                 that the allocator made for one of them may count as the program's; no option prevents this",
            ),
            (
                Stacks,
                counter::LOST_AUDIT,
                "kernel stacks failed a spot check, so a few hundred events may be under the wrong stack; \
                 every later one was unwound in full; please report this, with the kernel's version",
            ),
            (
                Stacks,
                counter::COUNT_OVERFLOW_EVENTS,
                "events have no stack and are under [stack table full]; raise --max-stacks or --buffer-size",
            ),
        ] {
            losses.add(kind, program.count(which), what);
        }
        let what =
            "CPUs came online or went offline, and any number of page faults on them may be missing; trace again";
        losses.add(Events, program.fault_counters.blind_cpus(), what);
        let why =
            "were skipped by the kernel, which does not run a program twice at once on a CPU; no option prevents this";
        let (events, notices) = program.skipped();
        losses.add(Events, events, &format!("events {why}"));
        losses.add(Stacks, notices, &format!("possible changes of a name or of mapped code {why}"));
        losses.skipped = events;
        losses
    }

    pub fn add(&mut self, kind: Loss, count: u64, what: &str) {
        if count > 0 {
            *if kind == Loss::Events { &mut self.events } else { &mut self.stacks } += count;
            self.warnings.push(format!("{count} {what}"));
        }
    }
}

//! Everything that was dropped, each with the way to prevent it.

use super::types::counter;
use super::{Hook, Program};
use crate::model::{Loss, Losses};
use libbpf_rs::ProgramMut;
use std::os::fd::{AsFd, AsRawFd};

impl Program {
    pub fn losses(&self) -> Losses {
        use Loss::{Events, Stacks};
        let mut losses = Losses::default();
        for (kind, which, what) in [
            (Events, counter::LOST_RING, "events were lost because the buffer was full; raise --buffer-size"),
            (Events, counter::LOST_NOTICE, "notices of fork, exec or exit were lost; raise --buffer-size"),
            (Events, counter::LOST_PROCESS, "processes, or their events, did not fit; raise --max-processes"),
            (Events, counter::LOST_THREAD, "events were lost for want of room for their thread; raise --max-threads"),
            (Events, counter::LOST_RESULT, "allocations may be missing, as their result could not be seen safely"),
            (Events, counter::LOST_FAULT_START, "page faults were lost because their start was not seen"),
            (
                Events,
                counter::LOST_SAMPLE,
                "samples did not fit in the stub's table before it could be thinned; raise --sample",
            ),
            (Stacks, counter::LOST_FILE, "events have no file name; raise --max-files or --buffer-size"),
            (Stacks, counter::LOST_COMMAND, "events of files are under the command [unknown]; raise --max-files"),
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
            losses.add(kind, self.count(which), what);
        }
        let what =
            "CPUs came online or went offline, and any number of page faults on them may be missing; trace again";
        losses.add(Events, self.fault_counters.blind_cpus(), what);
        self.add_skips(&mut losses);
        losses
    }

    /// Page faults whose end the kernel kept from us, as it does while any process is using a BPF map on that CPU.
    fn skipped_faults(&self) -> u64 {
        // The counters are read first, so a fault in between can only lower the difference.
        let skipped = self.fault_counters.events().saturating_sub(self.count(counter::COUNT_PERF_RUNS));
        // The counters see every process, but a fault of a target's leaves a start with no end.
        let ends = self.count(counter::COUNT_FAULT_ENDS);
        skipped.min(self.count(counter::COUNT_FAULT_STARTS).saturating_sub(ends))
    }

    /// Events for which the kernel did not run a program, because one was already running.
    fn add_skips(&self, losses: &mut Losses) {
        let (mut events, mut names) = (0, 0);
        for program in self.programs().filter(|program| !Hook::is_for_holder(program.name())) {
            if [Hook::CodeChange, Hook::Rename].iter().any(|hook| program.name() == hook.name()) {
                names += recursion_misses(&program);
            } else if !sees_only_starts(&program) {
                events += recursion_misses(&program);
            }
        }
        let why = "were skipped by the kernel, which does not run a program twice at once on a CPU";
        // The kernel counts a program's skips, and not whose events they were.
        let whose =
            if self.traces_all { "" } else { "; it does not tell whose, so any or all may be other processes'" };
        let faults = self.skipped_faults();
        losses.add(Loss::Events, faults, &format!("page faults {why}; no option prevents this"));
        losses.add(Loss::Events, events, &format!("events {why}{whose}; no option prevents this"));
        losses.add(
            Loss::Stacks,
            names,
            &format!("possible changes of a name or of mapped code {why}{whose}; no option prevents this"),
        );
        losses.skipped = faults + events;
    }
}

/// A target's fault whose start was skipped is either not lost by that, or is counted as lost at its end.
fn sees_only_starts(program: &ProgramMut<'_>) -> bool {
    Hook::FAULT_STARTS.iter().any(|hook| program.name() == hook.name())
}

fn recursion_misses(program: &ProgramMut<'_>) -> u64 {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_fd().as_raw_fd()));
    let field =
        |info: String| info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse().ok());
    info.ok().and_then(field).unwrap_or(0)
}

//! Everything that was dropped, each with the way to prevent it.

use super::Program;
use super::skips::Skipped;
use super::types::counter;
use crate::model::{Loss, Losses};

impl Program {
    pub fn losses(&self) -> Losses {
        use Loss::{Events, Stacks};
        let mut losses = Losses::default();
        for (kind, which, what) in [
            (
                Events,
                counter::LOST_RING,
                "events were lost because the buffer was full; raise --buffer-size",
            ),
            (
                Events,
                counter::LOST_NOTICE,
                "notices of fork, exec or exit were lost; raise --buffer-size",
            ),
            (
                Events,
                counter::LOST_PROCESS,
                "processes, or their events, did not fit; raise --max-processes",
            ),
            (
                Events,
                counter::LOST_THREAD,
                "events were lost for want of room for their thread; raise --max-threads",
            ),
            (
                Events,
                counter::LOST_RESULT,
                "allocations may be missing, as their arguments or their result could not be read",
            ),
            (
                Events,
                counter::LOST_FAULT_START,
                "page faults were lost because their start was not seen",
            ),
            (
                Events,
                counter::LOST_SAMPLE,
                "samples did not fit in the stub's table before it could be thinned; raise \
                 --sample",
            ),
            (
                Stacks,
                counter::LOST_FILE,
                "events have no file name; raise --max-files or --buffer-size",
            ),
            (
                Stacks,
                counter::LOST_COMMAND,
                "events of files are under the command [unknown]; raise --max-files",
            ),
            (
                Stacks,
                counter::LOST_CALLER,
                "allocator calls came while the kernel was moving their stack; they have no \
                 caller, and a call that the allocator made for one of them may count as the \
                 program's; no option prevents this",
            ),
            (
                Stacks,
                counter::LOST_AUDIT,
                "kernel stacks failed a spot check, so a few hundred events may be under the \
                 wrong stack; every later one was unwound in full; please report this, with the \
                 kernel's version",
            ),
            (
                Stacks,
                counter::COUNT_OVERFLOW_EVENTS,
                "events have no stack and are under [stack table full]; raise --max-stacks or \
                 --buffer-size",
            ),
        ] {
            losses.add(kind, self.count(which), what);
        }
        // In this order, a jump that is under way is not taken for a loss.
        let escapes = self.count(counter::COUNT_ESCAPES);
        let unfollowed = escapes.saturating_sub(self.count(counter::COUNT_ESCAPES_FOLLOWED));
        let what = "allocations may be missing, as the allocator handed them on through a pointer to a \
             function that is not probed; name that function with --allocator, or use --in-process";
        losses.add(Events, unfollowed, what);
        let what = "CPUs came online, and the page faults of their first second or so may be missing; \
             trace again";
        losses.add(Events, self.fault_counters.blind_cpus(), what);
        // Nothing tells how many records are stuck.
        let what = "or more events could not be read from the buffer, as a thread that was writing one \
             got no time to finish; trace again when the machine is less busy";
        losses.add(Events, self.has_unread_records().into(), what);
        self.add_skips(&mut losses);
        losses
    }

    fn add_skips(&self, losses: &mut Losses) {
        let Skipped {
            events,
            names,
            faults,
        } = self.skipped();
        let why = "were skipped by the kernel, which does not run a program twice at once on a CPU; no \
             option prevents this";
        losses.add(Loss::Events, faults, &format!("page faults {why}"));
        losses.add(Loss::Events, events, &format!("events {why}"));
        losses.add(
            Loss::Stacks,
            names,
            &format!("possible changes of a name or of mapped code {why}"),
        );
        losses.skipped = faults + events;
    }
}

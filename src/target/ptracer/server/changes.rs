//! The orders that take a while, because a process has to stop for them. Other processes are served
//! all along, and none of these waits for long, so that a process that is frozen or stuck keeps
//! nobody else waiting.

use super::{Server, read_thread};
use crate::target::ptracer::boot::{self, Detour, Ending};
use crate::target::ptracer::patching;
use crate::target::ptracer::protocol::{Boot, Edit, Failure, Reply, Scope};
use crate::target::ptracer::ptrace::{self, Change};
use crate::target::{ProgramId, is_alive, is_frozen, stat};
use anyhow::{Result, bail, ensure};
use foldhash::HashSet;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// The least that a thread is given to stop.
pub const LONGEST_STOPPING: Duration = Duration::from_millis(150);
/// Most threads have stopped by then, so only those that are left are looked into.
pub const SLOW: Duration = Duration::from_millis(3);
/// A thread that has been in an uninterruptible sleep for this long is taken to be stuck.
pub const STUCK: Duration = Duration::from_millis(100);
/// An exec has to end every other thread and take down the old address space, which may be large.
const LONGEST_EXEC: Duration = Duration::from_secs(10);

impl Server {
    pub(super) fn longest_stopping(&self) -> Duration {
        LONGEST_STOPPING.max(self.patience / 2)
    }

    /// Does all that needs no order, until the condition is true. Returns whether it came true in
    /// time.
    pub(super) fn serve_until(
        &mut self,
        longest: Duration,
        mut condition: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let start = Instant::now();
        loop {
            // The time is taken first, so that the last look comes after it even if the ptracer has
            // been kept waiting.
            let is_late = start.elapsed() > longest;
            self.tend();
            if condition(self) {
                return true;
            } else if is_late {
                return false;
            }
            let mut polled = [PollFd::new(self.children.as_fd(), PollFlags::POLLIN)];
            let _ = ppoll(&mut polled, Some(Duration::from_micros(500).into()), None);
        }
    }

    pub(super) fn seize(&mut self, pid: i32, scope: Scope) -> Result<()> {
        let start = Instant::now();
        while !self.tracees.seize(pid, scope)? {
            // The exec waits for the threads that we have got so far.
            self.tracees.release(pid);
            self.serve_until(SLOW, |_| false);
            ensure!(
                start.elapsed() < LONGEST_EXEC,
                "it is stuck in an exec; try again"
            );
        }
        Ok(())
    }

    /// Stops those that are wanted, and waits for them. It waits only for `sleepers_time` if one is
    /// asleep in the kernel, and for `longest` if one gets no processor. Once it is interrupted,
    /// such a thread runs no code of its own before it stops.
    fn stop_threads(
        &mut self,
        pid: i32,
        is_wanted: impl Fn(i32) -> bool,
        sleepers_time: Duration,
        longest: Duration,
    ) {
        let start = Instant::now();
        let must_stop = |server: &Self| {
            let mut running = server.tracees.running(pid);
            running.retain(|&tid| is_wanted(tid));
            running
        };
        self.tracees.pause(pid);
        for tid in must_stop(self) {
            self.tracees.interrupt(tid);
        }
        let have_stopped = self.serve_until(longest, |server| {
            for tid in must_stop(server) {
                if let Some(change) = ptrace::next_change(Some(tid)) {
                    server.handle(change);
                }
            }
            let waited = start.elapsed();
            let is_excused = |tid| {
                !is_alive(tid)
                    || (is_asleep_in_kernel(tid) && (waited > sleepers_time || is_frozen(tid)))
            };
            must_stop(server)
                .into_iter()
                .all(|tid| waited > SLOW && is_excused(tid))
        });
        if !have_stopped {
            self.starved.extend(
                must_stop(self)
                    .into_iter()
                    .filter(|&tid| !is_asleep_in_kernel(tid)),
            );
        }
    }

    /// For the tool to read the process.
    pub(super) fn pause(&mut self, pid: i32) -> Reply {
        self.stop_threads(pid, |_| true, STUCK, self.longest_stopping());
        self.begin_pause(pid, self.tracees.threads_of(pid))
    }

    pub(super) fn pause_some(&mut self, pid: i32, tids: &[i32], wakes_sleepers: bool) -> Reply {
        let sleepers = self.sleepers.get(&pid).filter(|_| !wakes_sleepers);
        let is_awake = |&tid: &i32| !sleepers.is_some_and(|it| it.sleeps_on(tid));
        let awake: HashSet<i32> = tids.iter().copied().filter(is_awake).collect();
        self.stop_threads(pid, |tid| awake.contains(&tid), SLOW, self.patience / 2);
        self.begin_pause(pid, tids.to_vec())
    }

    fn begin_pause(&mut self, pid: i32, tids: Vec<i32>) -> Reply {
        self.paused.insert(pid, Instant::now());
        let threads = tids.into_iter().map(read_thread);
        // One that has stopped is alive, and to ask `/proc` would take longer than the stop.
        Reply::Paused(
            threads
                .filter(|it| it.state.is_some() || is_alive(it.tid))
                .collect(),
        )
    }

    /// Does `work` with every thread of the process stopped, or bound to stop. If the work is meant
    /// for one `program`, it is not done to the next, in which its addresses mean something else.
    pub(super) fn change(
        &mut self,
        pid: i32,
        program: Option<ProgramId>,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Reply {
        let was_held = self.tracees.holds(pid);
        let was_paused = self.tracees.is_paused(pid);
        let seized = if was_held {
            Ok(())
        } else {
            self.seize(pid, Scope::default())
        };
        let start = Instant::now();
        if !was_held {
            self.tracees.release(pid);
        }
        let result = seized.and_then(|()| {
            self.stop_threads(pid, |_| true, SLOW, self.longest_stopping());
            ensure!(
                program.is_none_or(|program| program == ProgramId::of(pid)),
                Failure::Executed
            );
            work(self)
        });
        if !was_paused {
            self.tracees.unpause(pid);
        }
        let failure = |error: anyhow::Error| {
            error
                .downcast()
                .unwrap_or_else(|it| Failure::Other(format!("{it:#}")))
        };
        Reply::Changed(result.map(|()| start.elapsed()).map_err(failure))
    }

    pub(super) fn edit(&mut self, pid: i32, program: Option<ProgramId>, edits: &[Edit]) -> Reply {
        self.change(pid, program, |server| {
            server.tracees.note_edits(pid, edits);
            patching::edit(&server.tracees.threads_of(pid), edits)
        })
    }

    pub(super) fn run_routine(&mut self, pid: i32, boot: &Boot) -> Result<()> {
        for _ in 0..20 {
            let has_stopped_thread = |server: &mut Self| {
                server.tracees.running(pid).len() < server.tracees.threads_of(pid).len()
            };
            ensure!(self.serve_until(STUCK, has_stopped_thread), Failure::Stuck);
            let threads = self.tracees.threads_of(pid);
            // It needs the words that are in the routine now.
            ensure!(
                !threads.iter().any(|&tid| boot::is_inside(tid, boot)),
                Failure::Stuck
            );
            ensure!(ProgramId::of(pid) == boot.program, Failure::Executed);

            let mut stopped = threads
                .iter()
                .copied()
                .filter(|&tid| self.tracees.is_between_instructions(tid));
            if let Some((tid, spare)) =
                stopped.find_map(|tid| Some((tid, boot::spare_for(tid, &boot.spares)?)))
            {
                ensure!(boot::is_up_to_date(tid, boot), Failure::Stuck);
                let (result, ending) = self.send_through(tid, |it| it.run(boot, spare));
                self.end_detour(tid, ending);
                self.stop_threads(pid, |_| true, SLOW, self.longest_stopping());
                return result.map(|file| self.lent = file);
            }
            ensure!(
                threads
                    .iter()
                    .any(|&tid| !boot::spares_for_calls(tid, &boot.spares).is_empty()),
                boot::DISPATCHES
            );
            // A thread that is stopped inside a system call has to come out of it first.
            for tid in threads {
                self.tracees.stop_again(tid);
            }
            self.stop_threads(pid, |_| true, SLOW, self.longest_stopping());
        }
        bail!(Failure::NoThread)
    }

    /// One thread at a time is on a detour, and this is also called while we wait for it.
    pub(super) fn take_loans(&mut self) {
        if self.on_detour.is_some() {
            return;
        }
        for tid in self.tracees.loans.keys().copied().collect::<Vec<_>>() {
            if !self.tracees.is_at_our_disposal(tid) {
                continue;
            }
            let Some(loan) = self.tracees.loans.get(&tid).cloned() else {
                continue;
            };
            if !self.tracees.is_between_instructions(tid) {
                self.tracees.loans.remove(&tid);
                self.tracees.go_on(tid);
                continue;
            }
            let (socket, ending) = self.send_through(tid, |detour| loan.take(tid, detour));
            self.tracees.loans.remove(&tid);
            if matches!(ending, Ending::Back) {
                self.tracees.mend_with_loan(tid, loan, socket.ok());
            }
            self.end_detour(tid, ending);
        }
    }

    fn send_through<T>(
        &mut self,
        tid: i32,
        work: impl FnOnce(&mut Detour<'_>) -> T,
    ) -> (T, Ending) {
        self.on_detour = Some(tid);
        let end = Instant::now() + self.longest_stopping();
        let mut next_change = || self.await_detour(tid, end);
        let mut detour = Detour::new(tid, &mut next_change);
        let result = work(&mut detour);
        let ending = detour.ending;
        self.on_detour = None;
        self.tracees.after_detour(tid);
        (result, ending)
    }

    fn end_detour(&mut self, tid: i32, ending: Ending) {
        match ending {
            Ending::Back => self.tracees.stop_again(tid),
            Ending::Changed(change) => self.handle(change),
            Ending::OnItsOwn => self.tracees.leave_running(tid),
        }
    }

    fn await_detour(&mut self, tid: i32, end: Instant) -> Option<Change> {
        let start = Instant::now();
        let mut change = None;
        // Each step gets a moment even after the end, since to finish is better than to leave the
        // thread halfway.
        self.serve_until(
            end.saturating_duration_since(start)
                .max(LONGEST_STOPPING / 5),
            |server| {
                change = server
                    .detour_change
                    .take()
                    .or_else(|| ptrace::next_change(Some(tid)));
                // Nothing in the routine sleeps for long.
                let is_asleep = || stat(tid).is_some_and(|stat| matches!(stat.state, 'S' | 'D'));
                change.is_some() || (start.elapsed() > STUCK && is_asleep())
            },
        );
        change
    }
}

pub fn is_asleep_in_kernel(tid: i32) -> bool {
    stat(tid).is_some_and(|stat| stat.state == 'D')
}

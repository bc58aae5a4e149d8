//! The ptracer process: it takes the tool's orders, and sees to it that nobody waits for the tool
//! too long.

mod changes;
mod orders;
mod sweeps;

use super::protocol::{Message, Missed, News, Reason, Stop, Then, Thread, encode};
use super::ptrace::{self, Change};
use super::sleepers::Sleepers;
use super::tracees::Tracees;
use super::{Deadlines, transfers};
use crate::arch::Registers;
use crate::image::ThreadState;
use crate::target::{mappings_of_stopped, monotonic_time};
use crate::text::from_bytes;
use anyhow::Result;
use foldhash::{HashMap, HashSet};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use sweeps::Sweeps;

/// How long the ptracer stays after the tool, to see a slow thread stop.
const LONGEST_LINGERING: Duration = Duration::from_secs(5);
/// With this many stops unanswered or on their way, a process that forks has to wait too. Otherwise
/// it could make more children than the tool can deal with before their patience ends.
const MOST_WAITING: usize = 4;

/// A stop that the tool has been told of.
struct Waiting {
    pid: i32,
    tid: i32,
    reason: Reason,
    since: Instant,
}

struct Server {
    tracees: Tracees,
    /// The searches for copies of breakpoints.
    sweeps: Sweeps,
    /// None once the tool has gone, or has let go.
    tool: Option<UnixStream>,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    children: SignalFd,
    patience: Duration,
    /// By serial number, and so the oldest first.
    waiting: BTreeMap<u64, Waiting>,
    next_serial: u64,
    /// When each process that the tool has paused was paused.
    paused: HashMap<i32, Instant>,
    /// By process. With no deadlines, a pause leaves these asleep.
    sleepers: HashMap<i32, Sleepers>,
    has_deadlines: bool,
    /// Threads that have had no processor since we interrupted them. That may have broken a wait,
    /// which only we can mend.
    starved: HashSet<i32>,
    /// The thread that is running a routine of ours, and a change of its that was found among the
    /// others'.
    on_detour: Option<i32>,
    detour_change: Option<Change>,
    /// The memfd that the last routine has made, if the tool wants it.
    lent: Option<File>,
    /// The last time that the tool said it was at a long job.
    last_heartbeat: Instant,
    /// The tool has been too late once, and has not been heard from since. Nobody waits for it
    /// meanwhile.
    is_tool_away: bool,
    missed: HashMap<i32, Missed>,
    /// The threads that last had a change, and so are the likeliest to have the next.
    recent: VecDeque<i32>,
    /// Whether there may be changes that have not been found, and the earliest time to look at
    /// every thread.
    needs_full_look: bool,
    next_full_look: Instant,
}

/// The whole life of the ptracer, from just after the fork or the exec.
pub fn run(tool: UnixStream, patience: Duration, deadlines: Box<dyn Deadlines>) -> ! {
    // A panic must not unwind into the tool's code.
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| -> Result<()> {
        leave_the_tool(
            [Some(tool.as_raw_fd()), deadlines.descriptor()]
                .into_iter()
                .flatten()
                .collect(),
        )?;
        super::dead_man::start();
        Server::new(tool, patience, deadlines)?.serve();
        Ok(())
    }));
    // SAFETY: ends the process, and runs nothing of the tool's.
    unsafe { libc::_exit(0) }
}

/// No signal from a terminal or to the tool's group reaches the ptracer, and it keeps no probe and
/// no pipe open.
fn leave_the_tool(mut kept: Vec<i32>) -> nix::Result<()> {
    nix::unistd::setsid()?;
    SigSet::all().thread_set_mask()?;
    nix::sys::prctl::set_name(c"memtap-holder")?;
    crate::sync::set_thread_priority(-20);
    kept.sort_unstable();
    let mut first = 0;
    for end in kept
        .iter()
        .map(|&descriptor| descriptor as u32)
        .chain([u32::MAX])
    {
        if first < end {
            // SAFETY: nothing that owns one of these is used or dropped in this process.
            unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) };
        }
        first = end.saturating_add(1);
    }
    // SAFETY: no handler is installed. While SIGCHLD is ignored, the kernel sends none.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    Ok(())
}

impl Server {
    fn new(tool: UnixStream, patience: Duration, deadlines: Box<dyn Deadlines>) -> Result<Self> {
        tool.set_nonblocking(true)?;
        Ok(Self {
            has_deadlines: deadlines.descriptor().is_some(),
            tracees: Tracees::new(deadlines),
            sweeps: Sweeps::new(),
            tool: Some(tool),
            incoming: Vec::new(),
            outgoing: Vec::new(),
            children: SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_NONBLOCK)?,
            patience,
            waiting: BTreeMap::new(),
            next_serial: 0,
            paused: HashMap::default(),
            sleepers: HashMap::default(),
            starved: HashSet::default(),
            on_detour: None,
            detour_change: None,
            lent: None,
            last_heartbeat: Instant::now(),
            is_tool_away: false,
            missed: HashMap::default(),
            recent: VecDeque::new(),
            needs_full_look: false,
            next_full_look: Instant::now(),
        })
    }

    fn serve(&mut self) {
        while self.tool.is_some() {
            self.sleep();
            self.tend();
            self.take_orders();
            self.tend_sweeps();
        }
        self.sweep_all(Duration::MAX);
        self.let_go();
        let end = Instant::now() + LONGEST_LINGERING;
        // A read or a write would return short if we left it, however long it has waited.
        while !self.tracees.transfers.is_empty() || (self.has_work_left() && Instant::now() < end) {
            self.sleep();
            self.tend();
        }
    }

    fn has_work_left(&self) -> bool {
        let tracees = &self.tracees;
        !tracees.transfers.is_empty()
            || !tracees.loans.is_empty()
            || !tracees.due_to_stop.is_empty()
            || !self.starved.is_empty()
    }

    /// Until there may be something to do.
    fn sleep(&self) {
        let mut polled = vec![PollFd::new(self.children.as_fd(), PollFlags::POLLIN)];
        if let Some(tool) = &self.tool {
            let writing = if self.outgoing.is_empty() {
                PollFlags::empty()
            } else {
                PollFlags::POLLOUT
            };
            polled.push(PollFd::new(tool.as_fd(), PollFlags::POLLIN | writing));
        }
        polled.extend(
            self.tracees
                .transfers
                .values()
                .map(|transfer| transfer.poll_fd()),
        );

        let mut times: Vec<Instant> = self
            .tracees
            .waits
            .values()
            .filter(|it| !it.is_due)
            .map(|it| it.deadline)
            .collect();
        times.extend(self.end_of_patience());
        if self.needs_full_look {
            times.push(self.next_full_look);
        }
        if self.has_sweeps() {
            times.push(Instant::now() + sweeps::PERIOD);
        }
        if self.has_work_left() {
            times.push(Instant::now() + transfers::SIGNAL_CHECK);
        }
        let timeout = times
            .into_iter()
            .min()
            .map(|time| time.saturating_duration_since(Instant::now()).into());
        let _ = ppoll(&mut polled, timeout, None);
    }

    /// Does all that does not depend on the tool.
    fn tend(&mut self) {
        self.find_changes();
        let now = Instant::now();
        for (&tid, wait) in &mut self.tracees.waits {
            if !wait.is_due && now >= wait.deadline {
                wait.is_due = true;
                ptrace::interrupt(tid);
            }
        }
        self.take_loans();
        self.tracees.go_on_with_transfers();
        if self.end_of_patience().is_some_and(|end| now >= end) {
            self.give_up_on_tool();
        }
        self.flush();
    }

    /// To ask the kernel for any thread's change takes a look at every one of them, and with
    /// thousands that would be quadratic. So the threads that SIGCHLD names are asked first, and
    /// the recent ones, since two signals can merge. The look at all the rest gets a ninth of the
    /// time at most.
    fn find_changes(&mut self) {
        if let Ok(Some(signal)) = self.children.read_signal() {
            self.needs_full_look = true;
            for tid in [signal.ssi_pid as i32]
                .into_iter()
                .chain(self.recent.clone())
            {
                if let Some(change) = ptrace::next_change(Some(tid)) {
                    self.handle(change);
                }
            }
        }
        if !self.needs_full_look || Instant::now() < self.next_full_look {
            return;
        }
        // A storm of signals must not starve the tool's orders.
        for _ in 0..64 {
            let start = Instant::now();
            let Some(change) = ptrace::next_change(None) else {
                self.needs_full_look = false;
                self.next_full_look =
                    Instant::now() + (8 * start.elapsed()).min(Duration::from_millis(10));
                return;
            };
            self.handle(change);
        }
    }

    fn handle(&mut self, change: Change) {
        let tid = change.tid;
        if self.on_detour == Some(tid) {
            self.detour_change = Some(change);
            return;
        }
        if !self.recent.contains(&tid) {
            self.recent.push_front(tid);
            self.recent.truncate(3);
        }
        let stop = self.tracees.handle(change);
        for lineage in std::mem::take(&mut self.tracees.lineage) {
            self.send(&Message::Lineage(lineage));
        }
        if self
            .tracees
            .waits
            .get(&tid)
            .is_none_or(|wait| wait.is_inside)
        {
            self.starved.remove(&tid);
        }
        let Some((pid, reason)) = stop else { return };
        let stop = Waiting {
            pid,
            tid,
            reason,
            since: Instant::now(),
        };
        let backlog = self.waiting.len() + self.tracees.unborn.len();
        if self.is_tool_away || (reason == Reason::Forking && backlog < MOST_WAITING) {
            return self.go_on_without_tool(stop);
        }
        // The answer to an earlier stop of the thread must not end this one.
        self.waiting.retain(|_, earlier| earlier.tid != tid);
        self.next_serial += 1;
        self.waiting.insert(self.next_serial, stop);
        self.send(&Message::News(News::Stopped(Stop {
            pid,
            tid,
            reason,
            call: self.tracees.mapping_call(tid),
            serial: self.next_serial,
        })));
    }

    fn end_of_patience(&self) -> Option<Instant> {
        let oldest = self
            .waiting
            .values()
            .next()
            .map(|stop| stop.since)
            .into_iter()
            .chain(self.paused.values().copied());
        Some(oldest.min()?.max(self.last_heartbeat) + self.patience)
    }

    fn give_up_on_tool(&mut self) {
        self.is_tool_away = true;
        for stop in std::mem::take(&mut self.waiting).into_values() {
            self.go_on_without_tool(stop);
        }
        for (pid, _) in std::mem::take(&mut self.paused) {
            self.tracees.unpause(pid);
        }
    }

    fn go_on_without_tool(
        &mut self,
        Waiting {
            pid,
            tid,
            reason,
            since,
        }: Waiting,
    ) {
        if matches!(
            reason,
            Reason::Born
                | Reason::NewCode
                | Reason::Loaded
                | Reason::CodeMoved
                | Reason::CodeCopied
                | Reason::Mapping
        ) {
            let since = monotonic_time().saturating_sub(since.elapsed());
            self.missed
                .entry(pid)
                .or_insert(Missed {
                    pid,
                    is_loss: false,
                    since,
                })
                .is_loss |= matches!(reason, Reason::Born | Reason::CodeCopied | Reason::Mapping);
        }
        if reason == Reason::NewCode {
            self.tracees.guard_new_code(pid, tid);
        }
        // The tool would have seen that it needs ptrace for itself.
        let must_release = matches!(reason, Reason::NewCode | Reason::Loaded)
            && !self.tracees.is_scanned(pid)
            && has_sanitizer(pid);
        self.resume(
            pid,
            tid,
            reason,
            if must_release {
                Then::Release
            } else {
                Then::Run
            },
        );
    }

    fn resume(&mut self, pid: i32, tid: i32, reason: Reason, then: Then) {
        self.tracees.resume(tid, then);
        if reason == Reason::Exit {
            self.paused.remove(&pid);
            self.tracees.unpause(pid);
        }
    }

    fn send(&mut self, message: &Message) {
        self.outgoing.extend(encode(message));
    }

    /// Never waits, since the tool may not be reading.
    fn flush(&mut self) {
        if let Some(tool) = &mut self.tool
            && !self.outgoing.is_empty()
            && let Ok(written) = tool.write(&self.outgoing)
        {
            self.outgoing.drain(..written);
        }
    }
}

fn has_sanitizer(pid: i32) -> bool {
    let is_sanitizer = |path: &str| {
        ["/libasan.", "/liblsan.", "/libclang_rt.asan"]
            .iter()
            .any(|name| path.contains(name))
    };
    mappings_of_stopped(pid)
        .unwrap_or_default()
        .iter()
        .any(|mapping| is_sanitizer(&from_bytes(&mapping.path)))
}

fn read_thread(tid: i32) -> Thread {
    let thread = Pid::from_raw(tid);
    let state = Registers::of(thread).map(|registers| ThreadState {
        cursor: registers.cursor(),
        thread_pointer: registers.thread_pointer(),
        words: registers.words(thread),
        words_across_call: registers.words_across_call(thread),
    });
    Thread {
        tid,
        state,
        line: None,
    }
}

//! The held threads and processes, and when each thread may go on.

mod arrivals;
mod broken_calls;
mod guards;
mod stops;

use super::breakpoints;
use super::copies::Sweep;
use super::handover::{self, Note};
use super::loans::Loan;
use super::protocol::{Breakpoint, Scope, Then};
use super::ptrace;
use super::transfers::Transfer;
use super::waits::{Deadlines, Wait};
use super::{Lineage, MappingCall, Witness};
use crate::arch::{self, CallWatch, Registers};
use crate::target::mappings_of_stopped;
use foldhash::{HashMap, HashSet};
use guards::Guard;
use nix::unistd::Pid;
use std::ops::Range;
use std::time::{Duration, Instant};

/// How a stopped thread is to be resumed.
#[derive(Clone, Copy, PartialEq)]
enum Parked {
    /// With this signal, or 0.
    Run(i32),
    /// It stays stopped for job control.
    Listen,
}

/// A thread that stops at each system call until the dynamic loader is done.
struct Loading {
    /// The loader's code. It is empty if there is no loader to wait for.
    loader: Range<u64>,
    /// Whether the tool has asked to be told.
    is_awaited: bool,
}

struct Tracee {
    pid: i32,
    /// None while it runs.
    parked: Option<Parked>,
    awaits_tool: bool,
    has_run: bool,
    /// Whether it is stopped where it would take a signal. Only there can it be sent elsewhere and
    /// back.
    is_between_instructions: bool,
    loading: Option<Loading>,
    calls: CallWatch,
    /// Of the system call that it has last been seen to enter. On arm64 the result replaces one.
    arguments: [u64; 6],
    /// When it last went on, if it stops at every system call. No call of its has begun before that.
    stepped_at: Option<Instant>,
    /// It has been sent to lend a socket since it last ran its own code.
    has_lent: bool,
    /// The call at which it is stopped, if its `Witness` covers that.
    mapping_call: Option<MappingCall>,
}

impl Tracee {
    fn new(pid: i32, calls: CallWatch) -> Self {
        let parked = None;
        let loading = None;
        Self {
            pid,
            parked,
            awaits_tool: false,
            has_run: false,
            is_between_instructions: false,
            loading,
            calls,
            arguments: [0; 6],
            stepped_at: None,
            has_lent: false,
            mapping_call: None,
        }
    }
}

struct Process {
    scope: Scope,
    /// Those that have not begun to exit.
    threads: HashSet<i32>,
    paused: bool,
    /// Each thread is detached at its next stop.
    released: bool,
    exiting: bool,
    /// The thread that was last found to be in an exec.
    in_exec: Option<i32>,
    guard: Guard,
    /// It is a child that stays at its first stop until it has been searched for copies.
    awaits_sweep: bool,
    /// One for each place in a file at which it has ever had a breakpoint. A probe outlasts an exec.
    probed: Vec<Breakpoint>,
}

impl Process {
    fn new(scope: Scope) -> Self {
        let threads = HashSet::default();
        Self {
            scope,
            threads,
            paused: false,
            released: false,
            exiting: false,
            in_exec: None,
            guard: Guard::default(),
            awaits_sweep: false,
            probed: Vec::new(),
        }
    }

    /// Whether its threads stop at every system call.
    fn is_stepped(&self) -> bool {
        self.scope.witness >= Witness::Code && !self.released
    }
}

pub struct Tracees {
    threads: HashMap<i32, Tracee>,
    processes: HashMap<i32, Process>,
    /// The system calls that are being restarted, by thread.
    pub waits: HashMap<i32, Wait>,
    pub transfers: HashMap<i32, Transfer>,
    /// The threads that stay stopped until they have lent a socket.
    pub loans: HashMap<i32, Loan>,
    /// The children whose first stop has yet to be seen.
    pub unborn: HashSet<i32>,
    /// Those that have yet to be started.
    pub sweeps_of_children: Vec<Sweep>,
    /// What the tool has yet to be told.
    pub lineage: Vec<Lineage>,
    deadlines: Box<dyn Deadlines>,
    /// Of waits that an earlier run has restarted, by thread.
    notes: HashMap<i32, Note>,
    /// The threads that have been interrupted, and that nothing else waits for. Each may have a
    /// broken wait, which only we can mend, so the ptracer must not exit before they have stopped.
    pub due_to_stop: HashSet<i32>,
}

impl Tracees {
    pub fn new(deadlines: Box<dyn Deadlines>) -> Self {
        Self {
            threads: Default::default(),
            processes: Default::default(),
            waits: Default::default(),
            transfers: Default::default(),
            loans: Default::default(),
            unborn: Default::default(),
            sweeps_of_children: Vec::new(),
            lineage: Vec::new(),
            deadlines,
            notes: handover::read(),
            due_to_stop: HashSet::default(),
        }
    }

    fn forget(&mut self, tid: i32) {
        self.waits.remove(&tid);
        self.transfers.remove(&tid);
        self.loans.remove(&tid);
        self.unborn.remove(&tid);
        self.due_to_stop.remove(&tid);
        let Some(Tracee { pid, .. }) = self.threads.remove(&tid) else {
            return;
        };
        if let Some(process) = self.processes.get_mut(&pid) {
            process.threads.remove(&tid);
            if process.threads.is_empty() && !self.threads.contains_key(&pid) {
                self.processes.remove(&pid);
            }
        }
    }

    /// Resumes a stopped thread, unless something still keeps it.
    pub fn go_on(&mut self, tid: i32) {
        let Some(tracee) = self.threads.get_mut(&tid) else {
            return;
        };
        let process = self.processes.get(&tracee.pid);
        let Some(parked) = tracee.parked else { return };
        if tracee.awaits_tool
            || self.transfers.contains_key(&tid)
            || self.loans.contains_key(&tid)
            || process.is_some_and(|process| process.paused || process.awaits_sweep)
        {
            // It must not wait with a signal that only we know of. It stops again once it has taken
            // that.
            if matches!(parked, Parked::Run(0) | Parked::Listen) {
                return;
            }
            ptrace::interrupt(tid);
        }
        tracee.parked = None;
        tracee.has_lent = false;
        let signal = if let Parked::Run(signal) = parked {
            signal
        } else {
            0
        };
        // A wait is seen to its end first, or it would have its whole time-out again.
        let is_waiting = self.waits.contains_key(&tid);
        if let Some(process) = process.filter(|process| {
            process.released && !process.paused && !is_waiting && !tracee.awaits_tool
        }) {
            if !detaching_breaks_call(tid) {
                breakpoints::repair(tid, &process.guard.breakpoints);
                ptrace::request(libc::PTRACE_DETACH, tid, signal);
                return self.forget(tid);
            }
            // It may have an interruption pending anyway, which came when it had stopped already.
            ptrace::interrupt(tid);
            self.due_to_stop.insert(tid);
        }
        let is_stepped = process.is_some_and(Process::is_stepped);
        tracee.stepped_at = is_stepped.then(Instant::now);
        let how = match parked {
            Parked::Listen => libc::PTRACE_LISTEN,
            _ if tracee.loading.is_some() || is_waiting || is_stepped => libc::PTRACE_SYSCALL,
            _ => libc::PTRACE_CONT,
        };
        ptrace::request(how, tid, signal);
    }

    /// Ends a stop that `handle` returned.
    pub fn resume(&mut self, tid: i32, then: Then) {
        let Some(tracee) = self
            .threads
            .get_mut(&tid)
            .filter(|tracee| tracee.awaits_tool)
        else {
            return;
        };
        let pid = tracee.pid;
        tracee.awaits_tool = false;
        match then {
            Then::Run => {}
            Then::StopWhenLoaded { is_in_loader } => {
                match (&mut tracee.loading, Registers::of(Pid::from_raw(tid))) {
                    (Some(loading), _) if !loading.loader.is_empty() => loading.is_awaited = true,
                    (_, Some(at)) => {
                        tracee.loading = Some(Loading {
                            loader: loader_at(tid, at.ip(), is_in_loader),
                            is_awaited: true,
                        })
                    }
                    (_, None) => {}
                }
            }
            Then::FinishExit => {
                tracee.parked = None;
                ptrace::request(libc::PTRACE_CONT, tid, 0);
                let has_left = || crate::target::stat(tid).is_none_or(|stat| stat.vsize == 0);
                ptrace::wait_until(Duration::from_millis(200), has_left);
            }
            Then::Release => self.release(pid),
            Then::Disown => {
                self.clean_child(pid);
                self.release(pid);
            }
        }
        self.go_on(tid);
    }

    /// Whether the process is held for more than the moment.
    pub fn holds(&self, pid: i32) -> bool {
        self.processes
            .get(&pid)
            .is_some_and(|process| !process.released)
    }

    /// Nothing for a process that has been released.
    fn witness(&self, pid: i32) -> Witness {
        let process = self.processes.get(&pid).filter(|it| !it.released);
        process.map_or(Witness::Nothing, |it| it.scope.witness)
    }

    /// The processes whose threads stop at every system call.
    pub fn stepped(&self) -> Vec<i32> {
        let stepped = self.processes.iter().filter(|(_, it)| it.is_stepped());
        stepped.map(|(&pid, _)| pid).collect()
    }

    pub fn mapping_call(&self, tid: i32) -> Option<MappingCall> {
        self.threads.get(&tid)?.mapping_call
    }

    pub fn is_scanned(&self, pid: i32) -> bool {
        self.processes
            .get(&pid)
            .is_some_and(|process| process.scope.scans)
    }

    pub fn is_between_instructions(&self, tid: i32) -> bool {
        self.threads.get(&tid).is_some_and(|it| {
            it.parked == Some(Parked::Run(0)) || it.parked == Some(Parked::Listen)
        }) && self.threads[&tid].is_between_instructions
    }

    /// The thread has made system calls of ours.
    pub fn after_detour(&mut self, tid: i32) {
        if let Some(tracee) = self.threads.get_mut(&tid) {
            tracee.calls.after_detour(Pid::from_raw(tid));
        }
    }

    /// Lets a stopped thread finish what the kernel is doing for it, and stop again before it runs
    /// its own code.
    pub fn stop_again(&mut self, tid: i32) {
        if let Some(tracee) = self.threads.get_mut(&tid)
            && tracee.parked.take().is_some()
        {
            ptrace::interrupt(tid);
            ptrace::request(libc::PTRACE_CONT, tid, 0);
        }
    }

    /// For a thread that has been resumed behind our back. It stops again as soon as it can.
    pub fn leave_running(&mut self, tid: i32) {
        if let Some(tracee) = self.threads.get_mut(&tid) {
            tracee.parked = None;
            self.waits.remove(&tid);
            ptrace::interrupt(tid);
        }
    }

    pub fn release(&mut self, pid: i32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.released = true;
        }
        for tid in self.running(pid) {
            self.interrupt(tid);
            self.due_to_stop.insert(tid);
        }
    }

    pub fn threads_of(&self, pid: i32) -> Vec<i32> {
        let mut threads: Vec<i32> = self
            .processes
            .get(&pid)
            .iter()
            .flat_map(|it| &it.threads)
            .copied()
            .collect();
        threads.sort_unstable();
        threads
    }

    /// The process's threads that have not stopped for us.
    pub fn running(&self, pid: i32) -> Vec<i32> {
        let mut threads = self.threads_of(pid);
        threads.retain(|tid| {
            self.threads
                .get(tid)
                .is_some_and(|tracee| tracee.parked.is_none())
        });
        threads
    }

    /// From now on each thread stays at its next stop.
    pub fn pause(&mut self, pid: i32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.paused = true;
        }
    }

    pub fn is_paused(&self, pid: i32) -> bool {
        self.processes
            .get(&pid)
            .is_some_and(|process| process.paused)
    }

    /// Whether something can be done for the thread now. A paused process's memory must not change.
    pub fn is_at_our_disposal(&self, tid: i32) -> bool {
        let tracee = self.threads.get(&tid);
        tracee.is_some_and(|it| it.parked.is_some() && !self.is_paused(it.pid))
    }

    /// Moves a piece for each thread that waits for that, and lets those go on that are done.
    pub fn go_on_with_transfers(&mut self) {
        for tid in self.transfers.keys().copied().collect::<Vec<_>>() {
            if self.is_at_our_disposal(tid)
                && self.transfers.get_mut(&tid).is_some_and(Transfer::go_on)
            {
                self.transfers.remove(&tid);
                self.go_on(tid);
            }
        }
    }

    pub fn unpause(&mut self, pid: i32) {
        let Some(process) = self
            .processes
            .get_mut(&pid)
            .filter(|process| process.paused)
        else {
            return;
        };
        process.paused = false;
        // Threads that are exiting are among these, but not among the process's own.
        let parked = self
            .threads
            .iter()
            .filter(|(_, tracee)| tracee.pid == pid)
            .map(|(&tid, _)| tid);
        for tid in parked.collect::<Vec<_>>() {
            self.go_on(tid);
        }
    }

    /// Prepares for the ptracer's exit, at which the kernel detaches the threads that run without
    /// waking them.
    pub fn release_all(&mut self) {
        for process in self.processes.values_mut() {
            process.paused = false;
            process.awaits_sweep = false;
            process.released = true;
            if let Some(&tid) = process.threads.iter().next() {
                breakpoints::repair(tid, &std::mem::take(&mut process.guard).breakpoints);
            }
        }
        for tid in self.threads.keys().copied().collect::<Vec<_>>() {
            let Some(tracee) = self.threads.get_mut(&tid) else {
                continue;
            };
            tracee.awaits_tool = false;
            self.go_on(tid);
        }
    }
}

/// To be detached leaves a thread with a wake-up, which a wait that it is about to begin would take
/// for a signal.
fn detaching_breaks_call(tid: i32) -> bool {
    Registers::of(Pid::from_raw(tid)).is_some_and(|it| {
        it.is_entering_syscall() && it.syscall().is_some_and(arch::is_broken_by_stops)
    })
}

/// musl's loader is its whole C library, so there is nothing to wait for.
fn loader_at(tid: i32, ip: u64, is_known: bool) -> Range<u64> {
    let mapping = mappings_of_stopped(tid)
        .unwrap_or_default()
        .into_iter()
        .find(|mapping| mapping.range.contains(&ip));
    let is_loader = |path: &[u8]| {
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        name.starts_with(b"ld-") && !name.starts_with(b"ld-musl")
    };
    mapping
        .filter(|mapping| is_known || is_loader(&mapping.path))
        .map(|mapping| mapping.range)
        .unwrap_or_default()
}

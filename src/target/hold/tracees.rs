//! The held threads and processes: what each stop means, and when a thread may go on.

use super::breakpoints;
use super::protocol::{Breakpoint, Reason, Scope, Then};
use super::ptrace::{self, Change, Kind, signal_bit};
use super::transfers::{self, Transfer};
use super::waits::{self, Deadlines, Wait};
use crate::arch::{self, Registers};
use crate::target::{Status, is_alive, mappings, proc_path, threads, tracer_of};
use anyhow::{Result, bail};
use foldhash::{HashMap, HashSet};
use nix::errno::Errno;
use nix::sys::ptrace::Options;
use nix::unistd::Pid;
use std::ops::Range;
use std::time::Duration;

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

#[derive(Default)]
struct Tracee {
    pid: i32,
    /// None while it runs.
    parked: Option<Parked>,
    awaits_tool: bool,
    has_run: bool,
    /// Whether it is stopped where it would take a signal. Only there can it be sent elsewhere and back.
    is_between_instructions: bool,
    loading: Option<Loading>,
}

struct Process {
    scope: Scope,
    /// Those that have not begun to exit.
    threads: HashSet<i32>,
    paused: bool,
    /// Each thread is detached at its next stop.
    released: bool,
    exiting: bool,
    breakpoints: Vec<Breakpoint>,
}

impl Process {
    fn new(scope: Scope) -> Self {
        let threads = HashSet::default();
        Self { scope, threads, paused: false, released: false, exiting: false, breakpoints: Vec::new() }
    }
}

pub struct Tracees {
    threads: HashMap<i32, Tracee>,
    processes: HashMap<i32, Process>,
    /// The system calls that are being mended, by thread.
    pub waits: HashMap<i32, Wait>,
    pub transfers: HashMap<i32, Transfer>,
    deadlines: Box<dyn Deadlines>,
    /// The holder is about to exit, so nothing may be interrupted any more.
    is_ending: bool,
}

impl Tracees {
    pub fn new(deadlines: Box<dyn Deadlines>) -> Self {
        let (threads, processes, waits, transfers) = Default::default();
        Self { threads, processes, waits, transfers, deadlines, is_ending: false }
    }

    /// Takes hold of every thread, present and future, without stopping any.
    pub fn seize(&mut self, pid: i32, scope: Scope) -> Result<()> {
        let starts = Options::PTRACE_O_TRACECLONE | Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK;
        let options =
            starts | Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACEEXIT | Options::PTRACE_O_TRACESYSGOOD;
        loop {
            let new: Vec<i32> =
                threads(pid).into_iter().filter(|tid| !self.threads.contains_key(tid) && is_alive(*tid)).collect();
            if new.is_empty() {
                return Ok(());
            }
            for tid in new {
                match nix::sys::ptrace::seize(Pid::from_raw(tid), options).map_err(|error| (error, tracer_of(tid))) {
                    Ok(()) => {}
                    Err((_, Some(tracer))) if tracer as u32 == std::process::id() => {}
                    Err((_, Some(tracer))) => bail!("process {tracer}, a debugger or another tracer, already holds it"),
                    Err((error, _)) if error == Errno::ESRCH || !is_alive(tid) => continue,
                    Err((error, _)) => bail!(
                        "ptrace was refused ({}); it needs CAP_SYS_PTRACE, and kernel.yama.ptrace_scope below 3",
                        error.desc()
                    ),
                }
                self.threads.insert(tid, Tracee { pid, has_run: true, ..Tracee::default() });
                self.processes.entry(pid).or_insert_with(|| Process::new(scope)).threads.insert(tid);
            }
        }
    }

    /// Enters a thread that a tracee has started. Its own first stop can come before its parent's.
    fn adopt(&mut self, tid: i32) {
        let Some(status) = Status::of(tid) else { return };
        let number = |name: &str| status.number(name).unwrap_or(0) as i32;
        if self.threads.contains_key(&tid) || number("TracerPid") as u32 != std::process::id() {
            return;
        }
        let pid = number("Tgid");
        if !self.processes.contains_key(&pid) {
            let child = match self.processes.get(&number("PPid")) {
                Some(parent) => Process {
                    released: parent.released || !parent.scope.children,
                    breakpoints: parent.breakpoints.clone(),
                    ..Process::new(parent.scope)
                },
                // Its parent is gone already, and was held as the others are.
                None => Process::new(
                    self.processes.values().next().map_or(Scope { children: true, scans: false }, |it| it.scope),
                ),
            };
            self.processes.insert(pid, child);
        }
        self.threads.insert(tid, Tracee { pid, ..Tracee::default() });
        if let Some(process) = self.processes.get_mut(&pid) {
            process.threads.insert(tid);
        }
    }

    fn forget(&mut self, tid: i32) {
        self.waits.remove(&tid);
        self.transfers.remove(&tid);
        let Some(Tracee { pid, .. }) = self.threads.remove(&tid) else { return };
        if let Some(process) = self.processes.get_mut(&pid) {
            process.threads.remove(&tid);
            if process.threads.is_empty() && !self.threads.contains_key(&pid) {
                self.processes.remove(&pid);
            }
        }
    }

    /// Returns the thread's process and why it has stopped, if that is the tool's business. Then it
    /// stays stopped until `resume`.
    pub fn handle(&mut self, Change { tid, kind }: Change) -> Option<(i32, Reason)> {
        if kind == Kind::Dead {
            self.forget(tid);
            return None;
        }
        if !self.threads.contains_key(&tid) {
            self.adopt(tid);
        }
        let Some(tracee) = self.threads.get_mut(&tid) else {
            ptrace::request(libc::PTRACE_DETACH, tid, if let Kind::Signal(signal) = kind { signal } else { 0 });
            return None;
        };
        let (pid, is_first_stop) = (tracee.pid, !std::mem::replace(&mut tracee.has_run, true));
        tracee.is_between_instructions =
            matches!(kind, Kind::Signal(_) | Kind::GroupStop | Kind::Event(libc::PTRACE_EVENT_STOP));
        if kind == Kind::Event(libc::PTRACE_EVENT_EXIT) {
            // A fatal signal takes a thread out of any stop.
            tracee.awaits_tool = false;
            self.transfers.remove(&tid);
        }

        let (parked, reason) = match kind {
            Kind::Signal(signal) => self.on_signal(pid, tid, signal),
            Kind::GroupStop => (Parked::Listen, (is_first_stop && tid == pid).then_some(Reason::Born)),
            Kind::Syscall => (Parked::Run(0), self.on_syscall(tid)),
            Kind::Event(libc::PTRACE_EVENT_STOP) if is_first_stop => {
                (Parked::Run(0), (tid == pid).then_some(Reason::Born))
            }
            Kind::Event(event) => (Parked::Run(0), self.on_event(pid, tid, event)),
            Kind::Dead => return None,
        };
        let is_released = self.processes.get(&pid).is_none_or(|process| process.released);
        let reason = if is_released { None } else { reason };
        let tracee = self.threads.get_mut(&tid)?;
        tracee.parked = Some(parked);
        tracee.awaits_tool |= reason.is_some();
        self.go_on(tid);
        Some((pid, reason?))
    }

    fn on_signal(&mut self, pid: i32, tid: i32, signal: i32) -> (Parked, Option<Reason>) {
        let breakpoints = self.processes.get(&pid).map_or(&[][..], |process| &process.breakpoints);
        if signal == libc::SIGTRAP && breakpoints::undo_trap(tid, breakpoints) {
            ptrace::collect(tid);
            return (Parked::Run(0), None);
        }
        let Some(registers) = Registers::of(Pid::from_raw(tid)) else { return (Parked::Run(signal), None) };
        let is_ignored = || Status::of(tid).is_some_and(|it| transfers::ignored_signals(&it) & signal_bit(signal) != 0);
        // BPF sends one of these, if it is ignored, when a library is mapped that the tool has to see.
        let is_from_bpf =
            matches!(signal, libc::SIGURG | libc::SIGWINCH) && registers.has_mapped_code() && is_ignored();
        let may_be_broken = waits::is_broken(&registers) || transfers::may_be_cut(&registers);
        if is_from_bpf || (may_be_broken && is_ignored()) {
            ptrace::collect(tid);
            self.mend(pid, tid, registers);
            return (Parked::Run(0), is_from_bpf.then_some(Reason::NewCode));
        }
        self.deadlines.take(tid);
        if self.waits.contains_key(&tid) && !is_ignored() {
            self.waits.remove(&tid);
        }
        (Parked::Run(signal), None)
    }

    /// For a stop that the thread would not have had untraced.
    fn mend(&mut self, pid: i32, tid: i32, registers: Registers) {
        let deadline = self.deadlines.take(tid);
        if waits::is_broken(&registers) {
            let first_deadline = self.waits.remove(&tid).map(|wait| wait.deadline).or(deadline);
            self.waits.extend(waits::mend(tid, registers, first_deadline).map(|wait| (tid, wait)));
        } else if transfers::may_be_cut(&registers) {
            self.transfers.extend(Transfer::begin(pid, tid, &registers, deadline).map(|transfer| (tid, transfer)));
        } else if let Some(wait) = self.waits.get_mut(&tid) {
            // It is on its way back into the call, so the deadline needs another interruption.
            wait.is_due = false;
        }
    }

    fn on_syscall(&mut self, tid: i32) -> Option<Reason> {
        let registers = Registers::of(Pid::from_raw(tid))?;
        if let Some(wait) = self.waits.get_mut(&tid) {
            if registers.is_entering_syscall() {
                wait.is_due = false;
                wait.is_inside = true;
            } else if waits::is_broken(&registers) {
                wait.is_inside = false;
                // Another thread may take the signal, and then this one would not stop again to be mended.
                ptrace::interrupt(tid);
            } else {
                self.waits.remove(&tid);
            }
        }
        let tracee = self.threads.get_mut(&tid)?;
        let loading = tracee.loading.as_ref()?;
        // The first system call from outside the loader comes after the last library.
        if !registers.is_entering_syscall() || loading.loader.contains(&registers.ip()) {
            return registers.has_mapped_code().then_some(Reason::NewCode);
        }
        tracee.loading.take()?.is_awaited.then_some(Reason::Loaded)
    }

    fn on_event(&mut self, pid: i32, tid: i32, event: i32) -> Option<Reason> {
        let registers = Registers::of(Pid::from_raw(tid))?;
        let message = || nix::sys::ptrace::getevent(Pid::from_raw(tid)).ok().map(|message| message as i32);
        match event {
            libc::PTRACE_EVENT_STOP => self.mend(pid, tid, registers),
            libc::PTRACE_EVENT_CLONE => self.adopt(message()?),
            libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK => {
                self.adopt(message()?);
                return Some(Reason::Forking);
            }
            libc::PTRACE_EVENT_EXEC => return self.on_exec(pid, message()?, registers),
            libc::PTRACE_EVENT_EXIT => return self.on_exit(pid, tid, registers),
            _ => {}
        }
        None
    }

    /// The thread that called exec has taken the first one's id.
    fn on_exec(&mut self, pid: i32, old_tid: i32, registers: Registers) -> Option<Reason> {
        if old_tid != pid {
            self.forget(old_tid);
        }
        self.waits.remove(&pid);
        let process = self.processes.get_mut(&pid)?;
        process.threads = [pid].into_iter().collect();
        process.breakpoints.clear();
        process.exiting = false;
        // BPF cannot stop a thread at a new library if it has blocked both signals.
        let both = signal_bit(libc::SIGURG) | signal_bit(libc::SIGWINCH);
        let must_step = ptrace::blocked_signals(pid)? & both == both;
        let loading = must_step.then(|| Loading { loader: loader_at(pid, registers.ip()), is_awaited: false });
        self.threads.get_mut(&pid)?.loading = loading;
        Some(Reason::NewCode)
    }

    fn on_exit(&mut self, pid: i32, tid: i32, registers: Registers) -> Option<Reason> {
        self.waits.remove(&tid);
        let process = self.processes.get_mut(&pid)?;
        if process.exiting {
            return None;
        }
        let others = || process.threads.iter().filter(|&&other| other != tid);
        let is_alone = registers.syscall() == Some(libc::SYS_exit) && others().next().is_some();
        if is_alone || (registers.syscall() != Some(libc::SYS_exit_group) && others().any(|&other| is_in_exec(other))) {
            // Probes can depend on the first thread, or on the one that has taken its place.
            let matters = process.scope.scans || !process.threads.contains(&pid) || tid == pid;
            process.threads.remove(&tid);
            return (is_alone && matters).then_some(Reason::ThreadExit { sp: registers.sp() });
        }
        process.exiting = true;
        // The other threads are being killed, and would take their registers with them.
        process.paused |= process.scope.scans;
        Some(Reason::Exit)
    }

    /// Resumes a stopped thread, unless something still keeps it.
    pub fn go_on(&mut self, tid: i32) {
        let Some(tracee) = self.threads.get_mut(&tid) else { return };
        let process = self.processes.get(&tracee.pid);
        let Some(parked) = tracee.parked else { return };
        if tracee.awaits_tool || self.transfers.contains_key(&tid) || process.is_some_and(|process| process.paused) {
            // It must not wait with a signal that only we know of. It stops again once it has taken that.
            if matches!(parked, Parked::Run(0) | Parked::Listen) {
                return;
            }
            ptrace::interrupt(tid);
        }
        tracee.parked = None;
        let signal = if let Parked::Run(signal) = parked { signal } else { 0 };
        // A wait is seen to its end first, or it would have its whole time-out again.
        let is_waiting = self.waits.contains_key(&tid);
        if let Some(process) =
            process.filter(|process| process.released && !process.paused && !is_waiting && !tracee.awaits_tool)
        {
            if !detaching_breaks_call(tid) {
                breakpoints::repair(tid, &process.breakpoints);
                ptrace::request(libc::PTRACE_DETACH, tid, signal);
                return self.forget(tid);
            }
            if !self.is_ending {
                ptrace::interrupt(tid);
            }
        }
        let how = match parked {
            Parked::Listen => libc::PTRACE_LISTEN,
            _ if tracee.loading.is_some() || is_waiting => libc::PTRACE_SYSCALL,
            _ => libc::PTRACE_CONT,
        };
        ptrace::request(how, tid, signal);
    }

    /// Ends a stop that `handle` returned.
    pub fn resume(&mut self, tid: i32, then: Then) {
        let Some(tracee) = self.threads.get_mut(&tid).filter(|tracee| tracee.awaits_tool) else { return };
        let pid = tracee.pid;
        tracee.awaits_tool = false;
        match then {
            Then::Run => {}
            Then::StopWhenLoaded => match (&mut tracee.loading, Registers::of(Pid::from_raw(tid))) {
                (Some(loading), _) => loading.is_awaited = true,
                (None, Some(at)) => {
                    tracee.loading = Some(Loading { loader: loader_at(tid, at.ip()), is_awaited: true })
                }
                (None, None) => {}
            },
            Then::FinishExit => {
                tracee.parked = None;
                ptrace::request(libc::PTRACE_CONT, tid, 0);
                let has_left = || crate::target::stat(tid).is_none_or(|stat| stat.vsize == 0);
                ptrace::wait_until(Duration::from_millis(200), has_left);
            }
            Then::Release => self.release(pid),
        }
        self.go_on(tid);
    }

    /// Whether the process is held for more than the moment.
    pub fn holds(&self, pid: i32) -> bool {
        self.processes.get(&pid).is_some_and(|process| !process.released)
    }

    pub fn is_between_instructions(&self, tid: i32) -> bool {
        self.threads.get(&tid).is_some_and(|it| it.parked == Some(Parked::Run(0)) || it.parked == Some(Parked::Listen))
            && self.threads[&tid].is_between_instructions
    }

    /// Lets a stopped thread finish what the kernel is doing for it, and stop again before it runs its own code.
    pub fn stop_again(&mut self, tid: i32) {
        if let Some(tracee) = self.threads.get_mut(&tid)
            && tracee.parked.take().is_some()
        {
            ptrace::interrupt(tid);
            ptrace::request(libc::PTRACE_CONT, tid, 0);
        }
    }

    pub fn release(&mut self, pid: i32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.released = true;
        }
        for tid in self.running(pid) {
            ptrace::interrupt(tid);
        }
    }

    pub fn threads_of(&self, pid: i32) -> Vec<i32> {
        let mut threads: Vec<i32> = self.processes.get(&pid).iter().flat_map(|it| &it.threads).copied().collect();
        threads.sort_unstable();
        threads
    }

    /// The process's threads that have not stopped for us.
    pub fn running(&self, pid: i32) -> Vec<i32> {
        let mut threads = self.threads_of(pid);
        threads.retain(|tid| self.threads.get(tid).is_some_and(|tracee| tracee.parked.is_none()));
        threads
    }

    /// From now on each thread stays at its next stop, and those that run are made to stop.
    pub fn pause(&mut self, pid: i32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.paused = true;
        }
        for tid in self.running(pid) {
            ptrace::interrupt(tid);
        }
    }

    pub fn is_paused(&self, pid: i32) -> bool {
        self.processes.get(&pid).is_some_and(|process| process.paused)
    }

    pub fn unpause(&mut self, pid: i32) {
        let Some(process) = self.processes.get_mut(&pid).filter(|process| process.paused) else { return };
        process.paused = false;
        // Threads that are exiting are among these, but not among the process's own.
        let parked = self.threads.iter().filter(|(_, tracee)| tracee.pid == pid).map(|(&tid, _)| tid);
        for tid in parked.collect::<Vec<_>>() {
            self.go_on(tid);
        }
    }

    pub fn guard(&mut self, pid: i32, breakpoints: Vec<Breakpoint>) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        process.breakpoints.retain(|known| !breakpoints.iter().any(|new| new.address == known.address));
        process.breakpoints.extend(breakpoints);
    }

    /// Prepares for the holder's exit, at which the kernel detaches the threads that run without waking them.
    pub fn release_all(&mut self) {
        self.is_ending = true;
        for process in self.processes.values_mut() {
            process.paused = false;
            process.released = true;
            if let Some(&tid) = process.threads.iter().next() {
                breakpoints::repair(tid, &std::mem::take(&mut process.breakpoints));
            }
        }
        for tid in self.threads.keys().copied().collect::<Vec<_>>() {
            let Some(tracee) = self.threads.get_mut(&tid) else { continue };
            tracee.awaits_tool = false;
            self.go_on(tid);
        }
    }
}

/// To be detached leaves a thread with a wake-up, which a wait that it is about to begin would take for a signal.
fn detaching_breaks_call(tid: i32) -> bool {
    Registers::of(Pid::from_raw(tid))
        .is_some_and(|it| it.is_entering_syscall() && it.syscall().is_some_and(arch::is_broken_by_stops))
}

/// exec kills the other threads, which then stop as if the process were exiting.
fn is_in_exec(tid: i32) -> bool {
    let call = std::fs::read_to_string(proc_path(tid, "syscall")).unwrap_or_default();
    matches!(call.split(' ').next().and_then(|number| number.parse().ok()), Some(libc::SYS_execve | libc::SYS_execveat))
}

/// musl's loader is its whole C library, so there is nothing to wait for.
fn loader_at(tid: i32, ip: u64) -> Range<u64> {
    let mapping = mappings(tid).unwrap_or_default().into_iter().find(|mapping| mapping.range.contains(&ip));
    let is_loader = |path: &[u8]| {
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        name.starts_with(b"ld-") && !name.starts_with(b"ld-musl")
    };
    mapping.filter(|mapping| is_loader(&mapping.path)).map(|mapping| mapping.range).unwrap_or_default()
}

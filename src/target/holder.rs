//! Holds processes with ptrace, which the kernel undoes if the tool dies. Nothing is ever
//! written to their code, and no signal is taken from them.

use super::interruption::Interruptions;
use super::{Status, is_alive, is_held_by_us, mappings, proc_path, threads};
use crate::arch::{Cursor, Registers};
use anyhow::{Result, bail};
use foldhash::{HashMap, HashSet};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use std::ops::Range;
use std::time::{Duration, Instant};

/// A thread in an uninterruptible sleep may not stop, but it runs no user code either.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    /// Its mappings are new: after fork, exec or the loading of a library.
    NewCode,
    /// All the libraries that it starts with are mapped.
    Loaded,
    /// One thread is exiting, and others go on.
    ThreadExit,
    Exit,
    /// The process is gone, with this status as a shell gives it. Nothing is held.
    Reaped(u8),
}

pub struct Stop {
    pub pid: i32,
    pub tid: i32,
    pub reason: Reason,
    signal: i32,
}

impl Stop {
    fn registers(&self) -> Option<Registers> {
        Registers::of(Pid::from_raw(self.tid))
    }

    pub fn sp(&self) -> Option<u64> {
        self.registers().map(|registers| registers.sp())
    }
}

pub struct Thread {
    pub tid: i32,
    /// None if it would not stop.
    pub state: Option<ThreadState>,
}

pub struct ThreadState {
    pub cursor: Cursor,
    pub thread_pointer: u64,
    /// Whatever could be a pointer in any of its registers.
    pub words: Vec<u64>,
}

impl Thread {
    fn read(tid: i32) -> Self {
        let thread = Pid::from_raw(tid);
        let state = Registers::of(thread).map(|registers| ThreadState {
            cursor: registers.cursor(),
            thread_pointer: registers.thread_pointer(),
            words: registers.words(thread),
        });
        Self { tid, state }
    }
}

#[derive(Default)]
pub struct Holder {
    /// The process of each thread.
    tracees: HashMap<i32, i32>,
    /// Threads that are stepped through the dynamic loader, and where its code is.
    loading: HashMap<i32, Range<u64>>,
    exiting: HashSet<i32>,
    interruptions: Interruptions,
    /// Threads that a tracee has started, and that have not stopped for us yet.
    expected: HashSet<i32>,
    postponed: Option<Stop>,
    letting_go: bool,
}

/// The next change of a thread (any, if None), left in place: `(tid, code, status)`.
fn peek(tid: Option<i32>) -> Option<(i32, i32, i32)> {
    wait(tid, libc::WNOWAIT)
}

fn wait(tid: Option<i32>, flags: i32) -> Option<(i32, i32, i32)> {
    let flags = flags | libc::WEXITED | libc::WNOHANG | libc::__WALL | libc::__WNOTHREAD;
    let (kind, id) = tid.map_or((libc::P_ALL, 0), |tid| (libc::P_PID, tid as u32));
    // SAFETY: `info` is zeroed, and waitid fills in the fields that are read.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        (libc::waitid(kind, id, &mut info, flags) == 0 && info.si_pid() != 0)
            .then(|| (info.si_pid(), info.si_code, info.si_status()))
    }
}

fn request(request: libc::c_uint, tid: i32, signal: i32) {
    // SAFETY: these requests take a signal number and no address. nix has no real-time signals.
    unsafe { libc::ptrace(request, tid, 0, signal as libc::c_long) };
}

impl Holder {
    /// Takes hold of every thread, present and future, without stopping any.
    pub fn seize(&mut self, pid: i32, children: bool) -> Result<()> {
        let mut options = Options::PTRACE_O_TRACECLONE | Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACEEXIT;
        options |= Options::PTRACE_O_TRACESYSGOOD;
        options.set(Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK, children);
        loop {
            let new: Vec<i32> =
                threads(pid).into_iter().filter(|tid| !self.tracees.contains_key(tid) && is_alive(*tid)).collect();
            if new.is_empty() {
                return Ok(());
            }
            for tid in new {
                let seized = ptrace::seize(Pid::from_raw(tid), options);
                match seized.map_err(|error| (error, Status::of(tid).and_then(|status| status.number("TracerPid")))) {
                    Ok(()) => {}
                    Err((_, Some(tracer))) if tracer == i64::from(nix::unistd::gettid().as_raw()) => {}
                    Err((_, Some(tracer @ 1..))) => {
                        bail!("process {tracer}, a debugger or another tracer, already holds it")
                    }
                    Err((error, _)) if error == Errno::ESRCH || !is_alive(tid) => continue,
                    Err((error, _)) => bail!(
                        "ptrace was refused ({}); it needs CAP_SYS_PTRACE, and kernel.yama.ptrace_scope below 3",
                        error.desc()
                    ),
                }
                self.tracees.insert(tid, pid);
            }
        }
    }

    pub fn holds(&self, pid: i32) -> bool {
        self.tracees.values().any(|&held| held == pid)
    }

    /// The next stop that matters. The thread stays stopped until `resume`. It gives up after
    /// a while, so that a storm of signals cannot starve the caller.
    pub fn next(&mut self) -> Option<Stop> {
        if let Some(stop) = self.postponed.take() {
            self.resume(stop);
        }
        for _ in 0..256 {
            let (tid, code, status) = peek(None)?;
            let is_signal = code == libc::CLD_TRAPPED && status < 0x80;
            // Reaping a stop clears its signal, which would be lost if the tool then died.
            if !is_signal {
                wait(Some(tid), 0);
            }
            let known = self.tracees.get(&tid).copied();
            let pid = known.or_else(|| Some(Status::of(tid)?.number("Tgid")? as i32)).unwrap_or(tid);
            let mut stop = Stop { pid, tid, reason: Reason::NewCode, signal: if is_signal { status } else { 0 } };
            if code != libc::CLD_TRAPPED {
                self.forget(tid);
                let status = if code == libc::CLD_EXITED { status } else { 128 + status };
                return Some(Stop { reason: Reason::Reaped(status as u8), ..stop });
            }
            self.tracees.insert(tid, pid);
            self.expected.remove(&tid);
            let stops_group = matches!(status & 0xff, libc::SIGSTOP | libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU);
            if status >> 8 == libc::PTRACE_EVENT_STOP && stops_group && !self.letting_go {
                request(libc::PTRACE_LISTEN, tid, 0);
                continue;
            }
            if !stops_group && (is_signal || status >> 8 == libc::PTRACE_EVENT_STOP) {
                self.interruptions.hide(tid);
            }
            match self.classify(&stop, status, known.is_none()).filter(|_| !self.letting_go) {
                Some(reason) => stop.reason = reason,
                None => {
                    self.resume(stop);
                    continue;
                }
            }
            return Some(stop);
        }
        std::thread::current().unpark();
        None
    }

    fn forget(&mut self, tid: i32) {
        self.tracees.remove(&tid);
        self.loading.remove(&tid);
        self.exiting.remove(&tid);
        self.expected.remove(&tid);
        self.interruptions.forget(tid);
    }

    fn classify(&mut self, stop: &Stop, status: i32, is_new: bool) -> Option<Reason> {
        let registers = || stop.registers();
        match status >> 8 {
            libc::PTRACE_EVENT_STOP => (is_new && stop.tid == stop.pid).then_some(Reason::NewCode),
            libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE => {
                let new = ptrace::getevent(Pid::from_raw(stop.tid)).ok()? as i32;
                self.expected.extend((!self.tracees.contains_key(&new) && is_held_by_us(new)).then_some(new));
                None
            }
            libc::PTRACE_EVENT_EXIT => self.classify_exit(stop, registers()?),
            libc::PTRACE_EVENT_EXEC => {
                self.tracees.retain(|&tid, &mut pid| pid != stop.pid || tid == pid);
                self.forget(stop.tid);
                self.tracees.insert(stop.tid, stop.pid);
                let loader = loader_at(stop.tid, registers()?.ip());
                let reason = if loader.is_some() { Reason::NewCode } else { Reason::Loaded };
                self.loading.extend(loader.map(|code| (stop.tid, code)));
                Some(reason)
            }
            // The first system call from outside the loader comes after the last library.
            0 if status == libc::SIGTRAP | 0x80 => {
                let registers = registers()?;
                if registers.syscall() == Some(libc::SYS_execve)
                    || self.loading.get(&stop.tid)?.contains(&registers.ip())
                {
                    return registers.has_mapped_code().then_some(Reason::NewCode);
                }
                self.loading.remove(&stop.tid);
                Some(Reason::Loaded)
            }
            // BPF sends one of these when a library is mapped later on.
            0 if matches!(status, libc::SIGURG | libc::SIGWINCH) => {
                registers()?.has_mapped_code().then_some(Reason::NewCode)
            }
            _ => None,
        }
    }

    fn classify_exit(&mut self, stop: &Stop, registers: Registers) -> Option<Reason> {
        let others = || threads(stop.pid).into_iter().filter(|&tid| tid != stop.tid && is_alive(tid));
        if self.exiting.contains(&stop.pid) {
            return None;
        }
        if registers.syscall() == Some(libc::SYS_exit) {
            if others().next().is_some() {
                return Some(Reason::ThreadExit);
            }
        } else if others().any(is_in_exec) {
            return None;
        }
        self.exiting.insert(stop.pid);
        Some(Reason::Exit)
    }

    pub fn resume(&mut self, stop: Stop) {
        if matches!(stop.reason, Reason::Reaped(_)) {
            return;
        }
        if self.letting_go {
            self.forget(stop.tid);
            request(libc::PTRACE_DETACH, stop.tid, stop.signal);
        } else {
            let how = if self.loading.contains_key(&stop.tid) { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT };
            request(how, stop.tid, stop.signal);
        }
    }

    /// Keeps the thread stopped until the next call of `next`.
    pub fn postpone(&mut self, stop: Stop) {
        self.postponed = Some(stop);
    }

    /// Stops every thread of a process. They go on as `next` comes to each.
    pub fn pause(&mut self, pid: i32, already_stopped: Option<i32>) -> Vec<Thread> {
        let (deadline, mut all) = (Instant::now() + PATIENCE, Vec::new());
        loop {
            let new: Vec<i32> = threads(pid).into_iter().filter(|tid| !all.contains(tid)).collect();
            if new.is_empty() {
                let alive = all.into_iter().filter(|&tid| is_alive(tid));
                return alive.map(Thread::read).collect();
            }
            let is_running = |&tid: &i32| Some(tid) != already_stopped && peek(Some(tid)).is_none();
            new.iter().filter(|tid| is_running(tid)).for_each(|&tid| request(libc::PTRACE_INTERRUPT, tid, 0));
            for tid in &new {
                wait_while(deadline, || is_running(tid) && is_alive(*tid));
            }
            all.extend(new);
        }
    }

    /// Resumes an exiting thread, and waits until it has left its address space.
    pub fn finish_exit(&mut self, stop: Stop) {
        let tid = stop.tid;
        self.resume(stop);
        wait_while(Instant::now() + PATIENCE, || super::stat(tid).is_some_and(|stat| stat.vsize > 0));
    }

    /// Lets every process go. Returns the stops of those that were reaped meanwhile.
    pub fn let_go(&mut self) -> Vec<Stop> {
        self.letting_go = true;
        self.tracees.keys().for_each(|&tid| request(libc::PTRACE_INTERRUPT, tid, 0));
        let mut reaped = Vec::new();
        wait_while(Instant::now() + PATIENCE, || {
            reaped.extend(std::iter::from_fn(|| self.next()));
            self.expected.retain(|&tid| is_held_by_us(tid));
            self.tracees.keys().chain(&self.expected).any(|&tid| is_alive(tid))
        });
        reaped
    }
}

fn wait_while(deadline: Instant, mut condition: impl FnMut() -> bool) {
    while condition() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(50));
    }
}

/// exec kills the other threads, which then stop as if the process were exiting.
fn is_in_exec(tid: i32) -> bool {
    let call = std::fs::read_to_string(proc_path(tid, "syscall")).unwrap_or_default();
    matches!(call.split(' ').next().and_then(|number| number.parse().ok()), Some(libc::SYS_execve | libc::SYS_execveat))
}

/// musl's loader is its whole C library, so there is nothing to wait for.
fn loader_at(tid: i32, ip: u64) -> Option<Range<u64>> {
    let mapping = mappings(tid).ok()?.into_iter().find(|mapping| mapping.range.contains(&ip))?;
    let name = mapping.path.rsplit(|&byte| byte == b'/').next()?;
    (name.starts_with(b"ld-") && !name.starts_with(b"ld-musl")).then_some(mapping.range)
}

//! What each stop of a held thread means, and whether the tool has to hear of it.

use super::{Guard, Loading, Parked, Process, Tracees, loader_at};
use crate::arch::Registers;
use crate::target::ptracer::protocol::Reason;
use crate::target::ptracer::ptrace::{self, Change, Kind, signal_bit};
use crate::target::ptracer::transfers;
use crate::target::ptracer::witness::clone_flags;
use crate::target::ptracer::{Lineage, MappingCall, Witness, breakpoints, waits};
use crate::target::{Status, proc_path};
use nix::unistd::Pid;

impl Tracees {
    /// Returns the thread's process and why it has stopped, if that is the tool's business. Then it
    /// stays stopped until `resume`.
    pub fn handle(&mut self, Change { tid, kind }: Change) -> Option<(i32, Reason)> {
        if let Kind::Dead(status) = kind {
            self.on_death(tid, status);
            return None;
        }
        self.adopt(tid);
        let Some(tracee) = self.threads.get_mut(&tid) else {
            ptrace::request(
                libc::PTRACE_DETACH,
                tid,
                if let Kind::Signal(signal) = kind {
                    signal
                } else {
                    0
                },
            );
            return None;
        };
        let pid = tracee.pid;
        tracee.mapping_call = None;
        let is_first_stop = !std::mem::replace(&mut tracee.has_run, true);
        self.unborn.remove(&tid);
        self.due_to_stop.remove(&tid);
        tracee.is_between_instructions = matches!(
            kind,
            Kind::Signal(_) | Kind::GroupStop | Kind::Event(libc::PTRACE_EVENT_STOP)
        );
        if kind == Kind::Event(libc::PTRACE_EVENT_EXIT) {
            // A fatal signal takes a thread out of any stop.
            tracee.awaits_tool = false;
            self.transfers.remove(&tid);
            self.loans.remove(&tid);
        }

        let (parked, reason) = match kind {
            Kind::Signal(signal) => self.on_signal(pid, tid, signal),
            Kind::GroupStop => (
                Parked::Listen,
                (is_first_stop && tid == pid).then_some(Reason::Born),
            ),
            Kind::Syscall => match self.registers(tid) {
                Some(it) if self.has_stepped_out_of_broken_call(tid, &it) => {
                    ptrace::interrupt(tid);
                    self.due_to_stop.insert(tid);
                    ptrace::request(libc::PTRACE_CONT, tid, 0);
                    return None;
                }
                Some(it) => (Parked::Run(0), self.on_syscall(pid, tid, it)),
                None => (Parked::Run(0), None),
            },
            Kind::Event(libc::PTRACE_EVENT_STOP) if is_first_stop => {
                (Parked::Run(0), (tid == pid).then_some(Reason::Born))
            }
            Kind::Event(event) => (Parked::Run(0), self.on_event(pid, tid, event)),
            Kind::Dead(_) => return None,
        };
        let is_released = self
            .processes
            .get(&pid)
            .is_none_or(|process| process.released);
        let reason = if is_released { None } else { reason };
        let tracee = self.threads.get_mut(&tid)?;
        tracee.parked = Some(parked);
        tracee.awaits_tool |= reason.is_some();
        self.go_on(tid);
        Some((pid, reason?))
    }

    fn on_death(&mut self, tid: i32, status: i32) {
        let pid = self.threads.get(&tid).map(|tracee| tracee.pid);
        let witnessed = pid.filter(|&pid| self.witness(pid) > Witness::Nothing);
        self.forget(tid);
        if let Some(pid) = witnessed.filter(|pid| !self.processes.contains_key(pid)) {
            self.lineage.push(Lineage::Exited { pid, status });
        }
    }

    fn on_signal(&mut self, pid: i32, tid: i32, signal: i32) -> (Parked, Option<Reason>) {
        if signal == libc::SIGTRAP
            && let Some(Process { guard, .. }) = self.processes.get_mut(&pid)
            && let Some(reason) =
                breakpoints::undo_trap(tid, &guard.breakpoints, &mut guard.repaired)
        {
            ptrace::collect(tid);
            return (Parked::Run(0), Some(reason));
        }
        let Some(registers) = self.registers(tid) else {
            return (Parked::Run(signal), None);
        };
        let is_ignored = || {
            Status::of(tid)
                .is_some_and(|it| transfers::ignored_signals(&it) & signal_bit(signal) != 0)
        };
        // BPF sends one of these, if it is ignored, when a library is mapped that the tool has to
        // see, or the code of one is made writable.
        let has_unprotected = registers.syscall() == Some(libc::SYS_mprotect);
        let is_from_bpf = matches!(signal, libc::SIGURG | libc::SIGWINCH)
            && (registers.has_mapped_code() || has_unprotected)
            && is_ignored();
        if is_from_bpf
            && has_unprotected
            && let Some(process) = self.processes.get_mut(&pid)
        {
            process.guard.look_for_hooks(tid);
        }
        let may_be_broken = waits::is_broken(&registers) || transfers::may_be_cut(&registers);
        if is_from_bpf || (may_be_broken && is_ignored()) {
            ptrace::collect(tid);
            self.mend_call(pid, tid, registers);
            return (Parked::Run(0), is_from_bpf.then_some(Reason::NewCode));
        }
        self.deadlines.take(tid, &registers);
        if self.waits.contains_key(&tid) && !is_ignored() {
            self.waits.remove(&tid);
        }
        if let Some(tracee) = self.threads.get_mut(&tid) {
            tracee
                .calls
                .before_signal(Pid::from_raw(tid), registers, signal);
        }
        (Parked::Run(signal), None)
    }

    fn registers(&mut self, tid: i32) -> Option<Registers> {
        self.threads
            .get_mut(&tid)?
            .calls
            .registers(Pid::from_raw(tid))
    }

    fn on_syscall(&mut self, pid: i32, tid: i32, registers: Registers) -> Option<Reason> {
        if let Some(wait) = self.waits.get_mut(&tid) {
            if registers.is_entering_syscall() {
                wait.is_due = false;
                wait.is_inside = true;
            } else if waits::is_broken(&registers) {
                wait.is_inside = false;
                // Another thread may take the signal, and then this one would not stop again to
                // have its call restarted.
                ptrace::interrupt(tid);
            } else {
                self.waits.remove(&tid);
            }
        }
        let witness = self.witness(pid);
        let tracee = self.threads.get_mut(&tid)?;
        if registers.is_entering_syscall() {
            tracee.arguments = registers.syscall_arguments();
        }
        tracee.mapping_call = MappingCall::of(&registers, tracee.arguments, witness);
        let for_call = tracee.mapping_call.map(|_| Reason::Mapping);
        self.follow_loading(tid, &registers).or(for_call)
    }

    fn follow_loading(&mut self, tid: i32, registers: &Registers) -> Option<Reason> {
        let tracee = self.threads.get_mut(&tid)?;
        let loading = tracee.loading.as_ref()?;
        // The first system call from outside the loader comes after the last library.
        if !registers.is_entering_syscall() || loading.loader.contains(&registers.ip()) {
            return registers.has_mapped_code().then_some(Reason::NewCode);
        }
        tracee.loading.take()?.is_awaited.then_some(Reason::Loaded)
    }

    fn on_event(&mut self, pid: i32, tid: i32, event: i32) -> Option<Reason> {
        let registers = self.registers(tid)?;
        let message = || {
            nix::sys::ptrace::getevent(Pid::from_raw(tid))
                .ok()
                .map(|message| message as i32)
        };
        match event {
            libc::PTRACE_EVENT_STOP => self.mend_call(pid, tid, registers),
            libc::PTRACE_EVENT_CLONE | libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK => {
                let child = message()?;
                self.adopt(child);
                self.tell_of_fork(pid, child, || clone_flags(tid, &registers, event));
                return (event != libc::PTRACE_EVENT_CLONE).then_some(Reason::Forking);
            }
            libc::PTRACE_EVENT_EXEC => return self.on_exec(pid, message()?, registers),
            libc::PTRACE_EVENT_EXIT => return self.on_exit(pid, tid, registers),
            _ => {}
        }
        None
    }

    fn tell_of_fork(&mut self, parent: i32, child: i32, flags: impl FnOnce() -> i32) {
        let flags = (self.witness(parent) > Witness::Nothing).then(flags);
        if let Some(flags) = flags.filter(|flags| flags & libc::CLONE_THREAD == 0) {
            self.lineage.push(Lineage::Forked {
                parent,
                child,
                shares_memory: flags & libc::CLONE_VM != 0,
                is_held: self.processes[&parent].scope.children,
            });
        }
    }

    /// The thread that called exec has taken the first one's id.
    fn on_exec(&mut self, pid: i32, old_tid: i32, registers: Registers) -> Option<Reason> {
        if old_tid != pid {
            self.forget(old_tid);
        }
        self.waits.remove(&pid);
        let is_witnessed = self.witness(pid) > Witness::Nothing;
        if is_witnessed {
            self.lineage.push(Lineage::Executed {
                pid,
                by_other_thread: old_tid != pid,
            });
        }
        let process = self.processes.get_mut(&pid)?;
        process.threads = [pid].into_iter().collect();
        process.guard = Guard::default();
        process.exiting = false;
        // BPF cannot stop a thread at a new library if it has blocked both signals.
        let both = signal_bit(libc::SIGURG) | signal_bit(libc::SIGWINCH);
        let must_step = is_witnessed || ptrace::blocked_signals(pid)? & both == both;
        let loading = must_step.then(|| Loading {
            loader: loader_at(pid, registers.ip(), false),
            is_awaited: false,
        });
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
        // An exec ends every other thread, and to search anew for each would be quadratic.
        let may_be_killed = !is_alone && registers.syscall() != Some(libc::SYS_exit_group);
        let likeliest = process
            .in_exec
            .filter(|&it| it != tid && process.threads.contains(&it));
        let mut candidates = likeliest.into_iter().chain(others().copied());
        let in_exec = may_be_killed
            .then(|| candidates.find(|&it| is_in_exec(it)))
            .flatten();
        if is_alone || in_exec.is_some() {
            process.in_exec = in_exec;
            // Probes can depend on the first thread, or on the one that has taken its place.
            let matters = !process.threads.contains(&pid) || tid == pid;
            process.threads.remove(&tid);
            return (is_alone && matters).then_some(Reason::ThreadExit);
        }
        process.exiting = true;
        // The other threads are being killed, and would take their registers with them.
        process.paused |= process.scope.scans && !process.released;
        Some(Reason::Exit)
    }
}

/// exec kills the other threads, which then stop as if the process were exiting.
fn is_in_exec(tid: i32) -> bool {
    let call = std::fs::read_to_string(proc_path(tid, "syscall")).unwrap_or_default();
    matches!(
        call.split(' ')
            .next()
            .and_then(|number| number.parse().ok()),
        Some(libc::SYS_execve | libc::SYS_execveat)
    )
}

//! How threads come to be held: by being seized, or by being started by one that is.

use super::{Process, Tracee, Tracees};
use crate::arch::CallWatch;
use crate::target::ptracer::alarm::Alarm;
use crate::target::ptracer::protocol::Scope;
use crate::target::{Status, is_alive, live_thread, threads, tracer_of};
use anyhow::{Result, bail};
use nix::errno::Errno;
use nix::sys::ptrace::Options;
use nix::unistd::Pid;

impl Tracees {
    /// Takes hold of every thread, present and future, without stopping any. Returns false if an
    /// exec is in the way.
    pub fn seize(&mut self, pid: i32, scope: Scope) -> Result<bool> {
        let starts = Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_TRACEFORK
            | Options::PTRACE_O_TRACEVFORK;
        let options = starts
            | Options::PTRACE_O_TRACEEXEC
            | Options::PTRACE_O_TRACEEXIT
            | Options::PTRACE_O_TRACESYSGOOD;
        // Some of its threads may be left from an earlier hold, if they have not stopped since.
        if let Some(process) = self
            .processes
            .get_mut(&pid)
            .filter(|process| process.released)
        {
            *process = Process {
                threads: std::mem::take(&mut process.threads),
                ..Process::new(scope)
            };
        }
        let alarm = Alarm::for_seize();
        let mut was_refused = false;
        loop {
            // After an exec by a thread that we had yet to seize, the first id is that thread's.
            let is_ours = |tid: &i32| {
                self.threads.contains_key(tid)
                    && (*tid != pid || tracer_of(pid) == Some(std::process::id() as i32))
            };
            let new: Vec<i32> = threads(pid)
                .into_iter()
                .filter(|tid| !is_ours(tid) && is_alive(*tid))
                .collect();
            if new.is_empty() {
                // Such an exec can also come between the list and the look at each thread.
                return Ok(!self.threads_of(pid).is_empty() || live_thread(pid, 0).is_none());
            }
            for tid in new {
                match nix::sys::ptrace::seize(Pid::from_raw(tid), options)
                    .map_err(|error| (error, tracer_of(tid)))
                {
                    Ok(()) => {}
                    Err(_) if alarm.has_cancelled() => return Ok(false),
                    Err((_, Some(tracer))) if tracer as u32 == std::process::id() => {}
                    Err((_, Some(tracer))) => {
                        bail!(
                            "process {tracer}, a debugger or another tracer, already holds it (stop \
                             that one to free it)"
                        )
                    }
                    Err((error, _)) if error == Errno::ESRCH || !is_alive(tid) => continue,
                    // A first thread that has died is refused too, and one that called exec may
                    // have its id by now.
                    Err(_) if tid == pid && !std::mem::replace(&mut was_refused, true) => continue,
                    Err((error, _)) => bail!(
                        "ptrace was refused ({}); it needs CAP_SYS_PTRACE, and \
                         kernel.yama.ptrace_scope below 3",
                        error.desc()
                    ),
                }
                self.threads.insert(
                    tid,
                    Tracee {
                        has_run: true,
                        ..Tracee::new(pid, CallWatch::of_seized(tid))
                    },
                );
                self.processes
                    .entry(pid)
                    .or_insert_with(|| Process::new(scope))
                    .threads
                    .insert(tid);
            }
        }
    }

    /// Enters a thread that a tracee has started. Its own first stop can come before its parent's.
    /// Any other thread is left as it is.
    pub fn adopt(&mut self, tid: i32) {
        if self.threads.contains_key(&tid) {
            return;
        }
        let Some(status) = Status::of(tid) else {
            return;
        };
        let number = |name: &str| status.number(name).unwrap_or(0) as i32;
        if number("TracerPid") as u32 != std::process::id() {
            return;
        }
        let pid = number("Tgid");
        if !self.processes.contains_key(&pid) {
            let child = match self.processes.get(&number("PPid")) {
                Some(parent) => Process {
                    released: parent.released || !parent.scope.children,
                    guard: parent.guard.clone(),
                    ..Process::new(parent.scope)
                },
                // Its parent is gone already, and was held as the others are.
                None => Process::new(self.processes.values().next().map_or(
                    Scope {
                        children: true,
                        ..Scope::default()
                    },
                    |it| it.scope,
                )),
            };
            let is_followed = !child.released;
            self.processes.insert(pid, child);
            if is_followed {
                self.unborn.insert(pid);
            } else {
                self.clean_child(pid);
            }
        }
        self.threads
            .insert(tid, Tracee::new(pid, CallWatch::of_newborn()));
        if let Some(process) = self.processes.get_mut(&pid) {
            process.threads.insert(tid);
        }
    }
}

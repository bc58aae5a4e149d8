//! Has a stopped thread map the stub, unmap it, or make other calls for us. The process is sound
//! after every single step, since the ptracer can be killed at any of them.

use super::patching::write_code;
use super::protocol::{Boot, Errand, Failure};
use super::ptrace::{self, Change, Kind, signal_bit};
use super::seccomp;
use crate::arch::{
    BootCall, RENEW_ENTRY, Registers, SHARED_FLAGS, SHARED_PROTECTION, StubPlace, UNMAP_ENTRY,
    boot_routine,
};
use crate::target::{Memory, Status, mapped_path, proc_path};
use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::unistd::Pid;
use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;

pub const DISPATCHES: &str = "it catches its own system calls with syscall user dispatch, as Wine does, and would catch \
     those that map the stub; leave out --in-process";

/// Whether the thread is on its way through a routine that an earlier ptracer has left it in.
pub fn is_inside(tid: i32, boot: &Boot) -> bool {
    let Some(registers) = Registers::of(Pid::from_raw(tid)) else {
        return false;
    };
    boot.spares
        .iter()
        .any(|&spare| (spare..spare + boot_routine().len() as u64).contains(&registers.ip()))
}

/// Whether the process's stubs are still as the tool has seen them.
pub fn is_up_to_date(tid: i32, boot: &Boot) -> bool {
    boot.stubs.iter().all(|range| {
        let link = mapped_path(tid, range);
        !(link.symlink_metadata()).is_err_and(|error| error.kind() == ErrorKind::NotFound)
    })
}

/// The spare bytes through which the thread can be sent now, if there are any.
pub fn spare_for(tid: i32, spares: &[u64]) -> Option<u64> {
    let registers =
        Registers::of(Pid::from_raw(tid)).filter(|registers| !is_in_rseq(tid, registers.ip()))?;
    spares_for_calls(tid, spares)
        .into_iter()
        .find(|&spare| registers.can_boot_at(Pid::from_raw(tid), spare))
}

/// The spares from which the thread's system calls reach the kernel. With syscall user dispatch,
/// most would go to its own handler of SIGSYS. Before Linux 6.4 that cannot be asked, and `Detour`
/// finds out by trying.
pub fn spares_for_calls(tid: i32, spares: &[u64]) -> Vec<u64> {
    const PTRACE_GET_SYSCALL_USER_DISPATCH_CONFIG: libc::c_uint = 0x4211;
    let mut config = [0u64; 4];
    // SAFETY: the kernel writes as many bytes as it is told to.
    unsafe {
        libc::ptrace(
            PTRACE_GET_SYSCALL_USER_DISPATCH_CONFIG,
            tid,
            size_of_val(&config),
            &raw mut config,
        )
    };
    let [mode, selector, exempt_start, exempt_bytes] = config;
    let is_off = mode == 0
        || Memory::of(tid).is_ok_and(|memory| selector != 0 && memory.has(selector, &[0]));
    // The range can wrap around.
    let is_exempt = |address: u64| address.wrapping_sub(exempt_start) < exempt_bytes;
    let is_usable = |&spare: &u64| {
        is_off || (is_exempt(spare) && is_exempt(spare + boot_routine().len() as u64 - 1))
    };
    spares.iter().copied().filter(is_usable).collect()
}

/// The kernel restarts such a sequence if its thread has been away, which it would miss if we took
/// the thread elsewhere.
fn is_in_rseq(tid: i32, ip: u64) -> bool {
    const PTRACE_GET_RSEQ_CONFIGURATION: libc::c_uint = 0x420f;
    let sequence = || -> Option<Range<u64>> {
        let mut configuration = [0u64; 3];
        // SAFETY: the kernel writes as many bytes as it is told to.
        unsafe {
            libc::ptrace(
                PTRACE_GET_RSEQ_CONFIGURATION,
                tid,
                size_of_val(&configuration),
                &raw mut configuration,
            )
        };
        let memory = Memory::of(tid).ok()?;
        let descriptor = memory
            .words(memory.words(configuration[0], 2).ok()?[1], 3)
            .ok()?;
        Some(descriptor[1]..descriptor[1].checked_add(descriptor[2])?)
    };
    sequence().is_some_and(|range| range.contains(&ip))
}

type CallResult = Result<i64, Errno>;

/// Where a detour has left its thread.
pub enum Ending {
    /// Stopped, with its registers and its signal mask as they were, but perhaps at another kind of
    /// stop.
    Back,
    /// It has had this change, which is not the detour's business.
    Changed(Change),
    /// It would not go on, as when it is frozen halfway. It finishes the routine by itself when it
    /// can.
    OnItsOwn,
}

/// One thread's run through the routine.
pub struct Detour<'a> {
    tid: i32,
    /// Waits for the thread's next change, and gives None if that takes too long.
    next_change: &'a mut dyn FnMut() -> Option<Change>,
    has_made_a_call: bool,
    pub ending: Ending,
    /// The memfd, if it is to be lent.
    file: Option<File>,
}

impl<'a> Detour<'a> {
    /// The thread must be stopped where it would take a signal.
    pub fn new(tid: i32, next_change: &'a mut dyn FnMut() -> Option<Change>) -> Self {
        Self {
            tid,
            next_change,
            has_made_a_call: false,
            ending: Ending::Back,
            file: None,
        }
    }

    /// Returns the memfd, if it is to be lent.
    pub fn run(&mut self, boot: &Boot, spare: u64) -> Result<Option<File>> {
        let tid = self.tid;
        let place = boot.place;
        // Few processes lock their memory, so a filter that forbids munlock is no reason to refuse
        // the others.
        let unlocks = seccomp::check(tid, &place.unlocking_calls()).is_ok();
        let mapping_calls = match boot.errand {
            Errand::RenewJournal => place.journal_calls(unlocks),
            Errand::ShareJournal => place.sharing_calls(unlocks),
            Errand::Map | Errand::Unmap => place.mapping_calls(unlocks),
        };
        seccomp::check(tid, &mapping_calls)?;
        self.in_routine(place, unlocks, spare, |detour, send_to| {
            let mut is_mapped = false;
            let entry = match boot.errand {
                Errand::Map | Errand::ShareJournal => Some(0),
                Errand::RenewJournal => Some(RENEW_ENTRY),
                Errand::Unmap => None,
            };
            let mut result = entry.map_or(Ok(()), |entry| {
                send_to(entry);
                detour.map(boot, &mapping_calls, &mut is_mapped)
            });
            let has_half = boot.errand == Errand::Map && result.is_err() && is_mapped;
            if (boot.errand == Errand::Unmap || has_half) && matches!(detour.ending, Ending::Back) {
                send_to(UNMAP_ENTRY);
                result = result.and(detour.next_call(|_| {}).map(drop));
            }
            result
        })?;
        Ok(self.file.take())
    }

    /// `work` gets a function that has the thread make one call. Each takes the place of the
    /// routine's munmap, which does nothing if the thread goes on without us.
    pub fn make_calls(
        &mut self,
        spare: u64,
        work: impl FnOnce(&mut dyn FnMut(i64, [u64; 3]) -> Result<CallResult>) -> Result<()>,
    ) -> Result<()> {
        let thread = Pid::from_raw(self.tid);
        self.in_routine(StubPlace::NOWHERE, false, spare, |detour, send_to| {
            work(&mut |number, [first, second, third]| {
                send_to(UNMAP_ENTRY);
                detour.next_call(|it| it.set_call(thread, number, [first, second, third, 0]))
            })
        })
    }

    /// `work` gets a function that sends the thread to one of the routine's entries.
    fn in_routine(
        &mut self,
        place: StubPlace,
        unlocks: bool,
        spare: u64,
        work: impl FnOnce(&mut Self, &dyn Fn(u64)) -> Result<()>,
    ) -> Result<()> {
        let tid = self.tid;
        let thread = Pid::from_raw(tid);
        seccomp::check(tid, &[place.unmapping_call(), BootCall::ON_THE_WAY_BACK])?;
        let (registers, blocked) = Registers::of(thread)
            .zip(ptrace::blocked_signals(tid))
            .context("it has exited")?;
        let memory = Memory::writable(tid)?;
        let routine = place.routine(spare, &registers, blocked, unlocks);
        let mut spare_bytes = vec![0; routine.len()];
        memory.read(spare, &mut spare_bytes)?;
        write_code(&memory, spare, &routine)?;

        // From here until the registers are put back, the routine would put them back itself, and
        // the mask too.
        let result = work(self, &|entry| {
            registers.clone().leave_for(thread, spare + entry);
            // To raise a SIGSYS that is blocked, the kernel would take away the program's handler
            // for good.
            ptrace::set_blocked_signals(tid, !signal_bit(libc::SIGSYS));
        });
        if !matches!(self.ending, Ending::OnItsOwn) {
            ptrace::set_blocked_signals(tid, blocked);
            registers.set(thread);
            let _ = memory.write(spare, &spare_bytes);
        }
        result
    }

    /// All the calls are made even after one has failed, so that the descriptor is closed.
    fn map(&mut self, boot: &Boot, calls: &[BootCall], is_mapped: &mut bool) -> Result<()> {
        let locked_kibibytes = |tid| Status::of(tid).and_then(|status| status.number("VmLck"));
        let locked_before = locked_kibibytes(self.tid);
        let mut first_failure = None;
        for call in calls {
            let is_mmap = call.number == libc::SYS_mmap;
            let shares = is_mmap && boot.errand == Errand::ShareJournal && self.file.is_some();
            let thread = Pid::from_raw(self.tid);
            // The routine's own arguments replace no mapping, so a thread that goes on without us
            // never maps a file that is still empty.
            let make_journal_of_code = |registers: Registers| {
                if shares {
                    let [address, bytes, ..] = registers.syscall_arguments();
                    let arguments = [address, bytes, SHARED_PROTECTION, SHARED_FLAGS];
                    registers.set_call(thread, libc::SYS_mmap, arguments);
                }
            };
            let outcome = match self.next_call(make_journal_of_code)? {
                Ok(descriptor) if call.number == libc::SYS_memfd_create && boot.lends_file => {
                    self.open_memfd(boot, descriptor)
                }
                Ok(_) => {
                    *is_mapped |= is_mmap;
                    Ok(())
                }
                Err(error) => Err(explain(call, error)),
            };
            first_failure = first_failure.or(outcome.err());
        }
        first_failure.map_or(Ok(()), Err)?;
        ensure!(
            locked_kibibytes(self.tid) <= locked_before,
            "it locks all its memory, and its seccomp filter may forbid the munlock that keeps \
             the stub from counting toward its limit; allow that, or leave out --in-process"
        );
        Ok(())
    }

    fn open_memfd(&mut self, boot: &Boot, descriptor: i64) -> Result<()> {
        let path = proc_path(self.tid, &format!("fd/{descriptor}"));
        let file = File::options().read(true).write(true).open(path);
        let file = file.context("the stub's memfd cannot be opened; run the tool as its user")?;
        if boot.errand == Errand::ShareJournal {
            file.set_len(boot.place.code_bytes)
                .context("the stub's journal cannot be made; raise the tool's RLIMIT_FSIZE")?;
            // Both sides would get SIGBUS if it shrank.
            fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
        }
        self.file = Some(file);
        Ok(())
    }

    /// Runs the thread to the end of its next system call, and returns that call's result.
    fn next_call(&mut self, at_entry: impl FnOnce(Registers)) -> Result<CallResult> {
        let thread = Pid::from_raw(self.tid);
        let registers = || Registers::of(thread).context("it has exited");
        self.run_to_syscall()?;
        self.has_made_a_call = true;
        at_entry(registers()?);
        self.run_to_syscall()?;
        Ok(match registers()?.result() {
            error @ -4095..0 => Err(Errno::from_raw(-error as i32)),
            result => Ok(result),
        })
    }

    fn run_to_syscall(&mut self) -> Result<()> {
        let mut signal = 0;
        loop {
            ptrace::request(libc::PTRACE_SYSCALL, self.tid, std::mem::take(&mut signal));
            let change = match (self.next_change)() {
                Some(change) => change,
                None => self.call_back()?,
            };
            match change.kind {
                Kind::Syscall => return Ok(()),
                // This cannot be blocked. The thread stops for it once it is its own again.
                Kind::Signal(libc::SIGSTOP) => signal = libc::SIGSTOP,
                Kind::GroupStop | Kind::Event(libc::PTRACE_EVENT_STOP) => {}
                Kind::Signal(taken) => signal = self.put_off(taken)?,
                Kind::Dead(_) | Kind::Event(_) => {
                    self.ending = Ending::Changed(change);
                    bail!("it has exited");
                }
            }
        }
    }

    /// Returns the signal if a process has sent it. It is blocked now, so the kernel queues it
    /// again.
    fn put_off(&self, signal: i32) -> Result<i32> {
        const SYS_USER_DISPATCH: i32 = 2;
        let code =
            nix::sys::ptrace::getsiginfo(Pid::from_raw(self.tid)).map_or(0, |info| info.si_code);
        if code <= 0 {
            ptrace::set_blocked_signals(self.tid, u64::MAX);
            return Ok(signal);
        }
        ptrace::collect(self.tid);
        ensure!(
            signal != libc::SIGSYS || code != SYS_USER_DISPATCH,
            DISPATCHES
        );
        bail!("it got signal {signal} for mapping the stub, and was spared it")
    }

    /// For a thread that makes no headway. One that cgroup v2 has frozen still stops, and can be
    /// taken back as long as it has done nothing. Returns a change if it has gone on after all.
    fn call_back(&mut self) -> Result<Change> {
        if !self.has_made_a_call {
            ptrace::interrupt(self.tid);
            match (self.next_change)() {
                Some(Change {
                    kind: Kind::Event(libc::PTRACE_EVENT_STOP) | Kind::GroupStop,
                    ..
                }) => {
                    bail!(Failure::Stuck)
                }
                Some(change) => return Ok(change),
                None => {}
            }
        }
        self.ending = Ending::OnItsOwn;
        bail!(Failure::Stuck)
    }
}

fn explain(call: &BootCall, error: Errno) -> anyhow::Error {
    let cure = match error {
        Errno::EACCES | Errno::EPERM => {
            "a security policy forbids it new code, so leave out --in-process"
        }
        Errno::EEXIST => "try again",
        Errno::EAGAIN => {
            "it locks all its memory, so raise its RLIMIT_MEMLOCK with prlimit, or leave out \
             --in-process"
        }
        Errno::EMFILE => "raise its RLIMIT_NOFILE with prlimit, or leave out --in-process",
        _ => "raise its limits, or vm.max_map_count, or leave out --in-process",
    };
    anyhow!("its {} failed ({}); {cure}", call.name, error.desc())
}

//! Hides our stops from the waits that they break with `EINTR`. The kernel also wakes a traced
//! thread for the signals that it ignores, and that breaks the same waits.
//!
//! The call is restarted. That begins its time-out anew, so the ptracer ends the call itself at the
//! first deadline.

use crate::arch::{self, CallWatch, ERESTARTNOHAND, Registers, TimeOut};
use crate::target::monotonic_time;
use libbpf_rs::libbpf_sys::bpf_map_lookup_and_delete_elem;
use nix::unistd::Pid;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

/// Knows when the waits of held threads would have timed out.
pub trait Deadlines {
    /// Of the wait that a signal or a stop has just broken, if it had a time-out.
    fn take(&self, tid: i32, registers: &Registers) -> Option<Instant>;

    /// The one descriptor that this needs in the ptracer.
    fn descriptor(&self) -> Option<RawFd>;
}

/// The map `deadlines` of `bpf/deadlines.h`. A descriptor is all that a ptracer can inherit through
/// an exec.
pub struct WaitDeadlines(pub OwnedFd);

impl Deadlines for WaitDeadlines {
    fn take(&self, tid: i32, registers: &Registers) -> Option<Instant> {
        let mut deadline = [0u64; 2];
        // SAFETY: the map's keys have 4 bytes, and its values 16.
        let error = unsafe {
            bpf_map_lookup_and_delete_elem(
                self.0.as_raw_fd(),
                (&raw const tid).cast(),
                (&raw mut deadline).cast(),
            )
        };
        let [nanoseconds, syscall] = deadline;
        // It may be left from an earlier wait, after which the thread did not stop.
        let number = registers.syscall().filter(|&it| it as u64 == syscall)?;
        let time_out = arch::time_out_of(number, &registers.syscall_arguments());
        if error != 0 || matches!(time_out, TimeOut::Never) {
            return None;
        }
        let left = Duration::from_nanos(nanoseconds).saturating_sub(monotonic_time());
        Instant::now().checked_add(left)
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.0.as_raw_fd())
    }
}

/// Without BPF none is known, and a wait has its whole time-out again when it is first restarted.
pub struct NoDeadlines;

impl Deadlines for NoDeadlines {
    fn take(&self, _tid: i32, _registers: &Registers) -> Option<Instant> {
        None
    }

    fn descriptor(&self) -> Option<RawFd> {
        None
    }
}

/// A wait with a time-out that has been restarted. Its thread stops at each system call until it is
/// over.
#[derive(Clone, Copy)]
pub struct Wait {
    pub deadline: Instant,
    /// Whether the thread has been interrupted for the deadline.
    pub is_due: bool,
    /// Whether it is back inside the call.
    pub is_inside: bool,
}

pub fn is_broken(registers: &Registers) -> bool {
    [-i64::from(libc::EINTR), -ERESTARTNOHAND].contains(&registers.result())
        && registers.syscall().is_some_and(arch::is_broken_by_stops)
}

/// What the call returns when its time is up.
fn timed_out(syscall: i64) -> i64 {
    let error = match syscall {
        libc::SYS_connect => libc::EINPROGRESS,
        libc::SYS_io_uring_enter => libc::ETIME,
        _ if arch::counts_events(syscall) => 0,
        _ => libc::EAGAIN,
    };
    -i64::from(error)
}

/// For a stopped thread whose wait `is_broken`. Returns the wait if it has to be watched from now
/// on.
pub fn restart(
    tid: i32,
    registers: Registers,
    watch: &mut CallWatch,
    deadline: Option<Instant>,
) -> Option<Wait> {
    if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
        let result = timed_out(registers.syscall()?);
        registers.set_result(Pid::from_raw(tid), result);
        return None;
    }
    watch.restart(Pid::from_raw(tid), registers);
    Some(Wait {
        deadline: deadline?,
        is_due: false,
        is_inside: false,
    })
}

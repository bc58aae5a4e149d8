//! Reads a broken wait's time-out from its arguments.
//!
//! Without BPF nothing tells when the wait began. But it cannot have begun later than now, so a
//! deadline that is counted from now never ends it early. That is enough to keep one pause after
//! another from postponing it for ever.

use super::descriptors::Descriptors;
use crate::arch::{self, Registers};
use crate::target::Memory;
use nix::sys::socket::{self, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};
use std::time::{Duration, Instant};

/// When the call that the thread is leaving would time out, had it begun at `start`.
pub fn deadline(
    tid: i32,
    registers: &Registers,
    files: &Descriptors,
    start: Instant,
) -> Option<Instant> {
    let time_out = of_call(
        tid,
        files,
        registers.syscall()?,
        registers.syscall_arguments(),
    )?;
    start.checked_add(time_out)
}

fn of_call(tid: i32, files: &Descriptors, number: i64, arguments: [u64; 6]) -> Option<Duration> {
    let of_socket = |time_out: nix::Result<TimeVal>| {
        let microseconds = u64::try_from(time_out.ok()?.num_microseconds()).ok()?;
        (microseconds > 0).then(|| Duration::from_micros(microseconds))
    };
    let receiving = |descriptor| {
        let file = files.copy(descriptor)?;
        of_socket(socket::getsockopt(&file, sockopt::ReceiveTimeout))
    };
    let sending = |descriptor| {
        let file = files.copy(descriptor)?;
        of_socket(socket::getsockopt(&file, sockopt::SendTimeout))
    };
    match number {
        libc::SYS_rt_sigtimedwait => timespec_at(tid, arguments[2]),
        libc::SYS_semtimedop | libc::SYS_epoll_pwait2 => timespec_at(tid, arguments[3]),
        libc::SYS_io_getevents | arch::SYS_IO_PGETEVENTS => timespec_at(tid, arguments[4]),
        libc::SYS_io_uring_enter => of_ring(tid, arguments[3], arguments[4]),
        libc::SYS_semop => None,
        // What is left of these is epoll with milliseconds.
        _ if arch::counts_events(number) => u64::try_from(arguments[3] as i32)
            .ok()
            .map(Duration::from_millis),
        libc::SYS_splice => receiving(arguments[0]).or_else(|| sending(arguments[2])),
        libc::SYS_accept
        | libc::SYS_accept4
        | libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_recvmmsg => receiving(arguments[0]),
        _ => sending(arguments[0]),
    }
}

fn timespec_at(tid: i32, address: u64) -> Option<Duration> {
    if address == 0 {
        return None;
    }
    let words = Memory::of(tid).ok()?.words(address, 2).ok()?;
    Duration::from_secs(words[0]).checked_add(Duration::from_nanos(words[1]))
}

/// `argument` is the address of a `struct io_uring_getevents_arg`, if the flags say so.
fn of_ring(tid: i32, flags: u64, argument: u64) -> Option<Duration> {
    const EXT_ARG: u64 = 1 << 3;
    const ABS_TIMER: u64 = 1 << 5;
    const EXT_ARG_REG: u64 = 1 << 6;
    if flags & (EXT_ARG | ABS_TIMER | EXT_ARG_REG) != EXT_ARG {
        return None;
    }
    timespec_at(tid, Memory::of(tid).ok()?.words(argument, 3).ok()?[2])
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    fn own(number: i64, arguments: [u64; 6]) -> Option<Duration> {
        let pid = std::process::id() as i32;
        of_call(pid, &Descriptors::of(pid, pid), number, arguments)
    }

    #[test]
    fn a_time_out_is_read_from_where_each_call_has_it() {
        let time = [2u64, 500_000_000];
        let address = time.as_ptr() as u64;
        let ring = [0, 0, address];
        let ring_address = ring.as_ptr() as u64;
        for (number, arguments) in [
            (libc::SYS_epoll_pwait, [3, 0, 1, 2500, 0, 0]),
            (libc::SYS_epoll_pwait2, [3, 0, 1, address, 0, 0]),
            (libc::SYS_rt_sigtimedwait, [0, 0, address, 8, 0, 0]),
            (libc::SYS_io_getevents, [0, 1, 1, 0, address, 0]),
            (libc::SYS_io_uring_enter, [3, 0, 1, 9, ring_address, 24]),
        ] {
            let expected = Some(Duration::from_millis(2500));
            assert_eq!(own(number, arguments), expected, "{number}");
        }
        std::hint::black_box((&time, &ring));
        let for_ever = u64::from(u32::MAX);
        assert_eq!(own(libc::SYS_epoll_pwait, [3, 0, 1, for_ever, 0, 0]), None);
        assert_eq!(own(libc::SYS_epoll_pwait2, [3, 0, 1, 0, 0, 0]), None);
    }

    #[test]
    fn a_socket_has_a_time_out_for_each_direction() {
        let (socket, _peer) = UnixStream::pair().unwrap();
        let time_out = Some(Duration::from_secs(3));
        socket.set_read_timeout(time_out).unwrap();
        let arguments = [socket.as_raw_fd() as u64, 0, 0, 0, 0, 0];
        assert_eq!(own(libc::SYS_recvfrom, arguments), time_out);
        assert_eq!(own(libc::SYS_sendto, arguments), None);
    }
}

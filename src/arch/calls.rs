//! The system calls that a stop can disturb.

use super::{OTHER_EVENT_WAITS, SYS_SENDFILE};

/// The result of a call that is to be restarted, unless a handler runs.
pub const ERESTARTNOHAND: i64 = 514;

/// The waits that return a number of events, and so 0 when their time is up.
pub fn counts_events(number: i64) -> bool {
    use libc::*;
    [SYS_epoll_pwait, SYS_epoll_pwait2, SYS_io_getevents].contains(&number) || OTHER_EVENT_WAITS.contains(&number)
}

/// The calls that a stop breaks with `EINTR`, where the rest restart by themselves.
pub fn is_broken_by_stops(number: i64) -> bool {
    use libc::*;
    let waits = [SYS_semop, SYS_semtimedop, SYS_rt_sigtimedwait, SYS_io_uring_enter];
    let sockets = [SYS_accept, SYS_accept4, SYS_connect];
    let reads = [SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_splice];
    let writes = [SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_SENDFILE];
    counts_events(number) || [&waits[..], &sockets, &reads, &writes].iter().any(|calls| calls.contains(&number))
}

//! The system calls that a stop can disturb.

use super::{OTHER_EVENT_WAITS, SELECTS, SYS_IO_PGETEVENTS, SYS_SENDFILE};

/// The result of a call that is to be restarted, unless a handler runs.
pub const ERESTARTNOHAND: i64 = 514;

/// The waits that return a number of events, and so 0 when their time is up.
pub fn counts_events(number: i64) -> bool {
    use libc::*;
    [SYS_epoll_pwait, SYS_epoll_pwait2, SYS_io_getevents].contains(&number)
        || OTHER_EVENT_WAITS.contains(&number)
}

/// The calls that a stop breaks with `EINTR`, where the rest restart by themselves.
pub fn is_broken_by_stops(number: i64) -> bool {
    use libc::*;
    let waits = [
        SYS_semop,
        SYS_semtimedop,
        SYS_rt_sigtimedwait,
        SYS_io_uring_enter,
    ];
    let sockets = [SYS_accept, SYS_accept4, SYS_connect];
    let reads = [
        SYS_read,
        SYS_readv,
        SYS_recvfrom,
        SYS_recvmsg,
        SYS_recvmmsg,
        SYS_splice,
    ];
    let writes = [
        SYS_write,
        SYS_writev,
        SYS_sendto,
        SYS_sendmsg,
        SYS_sendmmsg,
        SYS_SENDFILE,
    ];
    counts_events(number)
        || [&waits[..], &sockets, &reads, &writes]
            .iter()
            .any(|calls| calls.contains(&number))
}

/// Whether a call has a time-out that would begin anew if the call were restarted, or would stand
/// still during a stop.
pub enum TimeOut {
    Never,
    Given,
    /// It has if one of these descriptors has, as a socket or a terminal may.
    OfFiles(Vec<u64>),
}

pub fn time_out_of(number: i64, arguments: &[u64; 6]) -> TimeOut {
    let given_if = |is_given| {
        if is_given {
            TimeOut::Given
        } else {
            TimeOut::Never
        }
    };
    match number {
        libc::SYS_rt_sigtimedwait | libc::SYS_ppoll => given_if(arguments[2] != 0),
        libc::SYS_semtimedop | libc::SYS_epoll_pwait2 => given_if(arguments[3] != 0),
        libc::SYS_io_getevents | SYS_IO_PGETEVENTS => given_if(arguments[4] != 0),
        libc::SYS_io_uring_enter => TimeOut::Given,
        libc::SYS_semop => TimeOut::Never,
        libc::SYS_splice => TimeOut::OfFiles(vec![arguments[0], arguments[2]]),
        _ if SELECTS.contains(&number) => given_if(arguments[4] != 0),
        // What is left of these is epoll with milliseconds.
        _ if counts_events(number) => given_if(arguments[3] as i32 >= 0),
        _ if is_broken_by_stops(number) => TimeOut::OfFiles(vec![arguments[0]]),
        _ => TimeOut::Never,
    }
}

//! Ends the ptracer if it is stuck, as it would be in a read of a process whose memory map has just
//! been locked for good. The kernel then lets every held process go.

use super::sleepers::sleeps;
use crate::target::stat;
use std::time::Duration;

const PERIOD: Duration = Duration::from_secs(1);
/// It is stuck once it has been in one uninterruptible sleep for this many periods. To be busy or
/// starved of CPU for as long is no reason to end it.
const MOST_PERIODS: u32 = 5;

/// Call it on the ptracer's first thread, with every signal blocked.
pub fn start() {
    let tid = nix::unistd::gettid().as_raw();
    let watch = move || {
        let mut last_sleep = None;
        let mut periods = 0;
        while periods < MOST_PERIODS {
            std::thread::sleep(PERIOD);
            let sleep = sleeps(tid).filter(|_| stat(tid).is_some_and(|it| it.state == 'D'));
            let is_same = sleep.is_some() && sleep == last_sleep;
            periods = if is_same { periods + 1 } else { 0 };
            last_sleep = sleep;
        }
        // SAFETY: ends the process, and runs nothing of the tool's.
        unsafe { libc::_exit(1) }
    };
    // Without the thread, the ptracer still does its work.
    let _ = crate::sync::spawn("memtap-dead-man", watch);
}

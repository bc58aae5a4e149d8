//! Makes a request to a file system from a child process, which can be left behind.
//!
//! Once a FUSE server has taken a request, no signal ends the wait for its answer, and a process
//! with a thread in such a wait can never exit. The child shares our memory and our descriptors, so
//! it can do what a thread could.

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use std::ffi::c_void;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};

/// One request may take this long. Some servers fetch the whole file when it is opened.
const PATIENCE_MS: u16 = 5000;
const STACK_BYTES: usize = 64 << 10;

/// The child, which still waits. It runs no further code when the answer comes.
pub struct LeftBehind(pub Pid);

struct Errand<F, S, T> {
    request: F,
    state: S,
    answer: Option<T>,
    stack: Vec<u8>,
}

extern "C" fn run<F: FnMut(&mut S) -> T, S, T>(errand: *mut c_void) -> i32 {
    // SAFETY: the parent leaves it alone until we have ended, and never frees it if we have not.
    let errand = unsafe { &mut *errand.cast::<Errand<F, S, T>>() };
    errand.answer = Some((errand.request)(&mut errand.state));
    0
}

/// Returns the answer and the state. `request` may neither allocate nor lock, and the kernel may
/// write only to its locals and to `state`.
pub fn ask<S: 'static, T: 'static, F: FnMut(&mut S) -> T>(
    state: S,
    request: F,
) -> Result<(T, S), LeftBehind> {
    let errand = Box::into_raw(Box::new(Errand {
        request,
        state,
        answer: None,
        stack: Vec::with_capacity(STACK_BYTES),
    }));
    let mut handle = -1;
    // SAFETY: the child has its own stack. It shares this thread's storage, of which it uses only
    // `errno`, while this thread waits.
    let child = unsafe {
        let top = (*errand).stack.as_mut_ptr().add(STACK_BYTES).cast();
        let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_PIDFD;
        libc::clone(run::<F, S, T>, top, flags, errand.cast(), &raw mut handle)
    };
    if child > 0 {
        // SAFETY: the kernel has just made it for us.
        await_end(Pid::from_raw(child), unsafe {
            OwnedFd::from_raw_fd(handle)
        })?;
    }
    // SAFETY: the child has ended, or there never was one.
    let mut errand = unsafe { Box::from_raw(errand) };
    let answer = errand.answer.take();
    let answer = answer.unwrap_or_else(|| (errand.request)(&mut errand.state));
    Ok((answer, errand.state))
}

fn await_end(child: Pid, handle: OwnedFd) -> Result<(), LeftBehind> {
    loop {
        let mut polled = [PollFd::new(handle.as_fd(), PollFlags::POLLIN)];
        // A child that is only waiting for a processor says nothing about the file system.
        let is_asleep = || crate::task::stat(child.as_raw()).is_none_or(|it| it.state != 'R');
        match poll(&mut polled, PATIENCE_MS) {
            Ok(1) => {
                let _ = waitpid(child, Some(WaitPidFlag::__WALL));
                return Ok(());
            }
            Ok(_) if is_asleep() => {
                let _ = kill(child, Signal::SIGKILL);
                return Err(LeftBehind(child));
            }
            _ => {}
        }
    }
}

//! Makes system calls from a child process that shares our memory and our descriptors.
//!
//! Such a child can do what a thread could, but it neither keeps the tool from exiting nor dies with
//! it.

use crate::sync::lock;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use std::convert::Infallible;
use std::ffi::{CStr, c_void};
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// One request may take this long. Some servers fetch the whole file when it is opened.
const PATIENCE_MS: u16 = 5000;
const STACK_BYTES: usize = 64 << 10;

/// The children of `see_through`.
static AT_WORK: Mutex<Vec<Pid>> = Mutex::new(Vec::new());
static IS_AWAITED: AtomicBool = AtomicBool::new(false);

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

/// For a request to a file system. Once a FUSE server has taken one, no signal ends the wait for its
/// answer, and a process with a thread in such a wait can never exit.
///
/// Returns the answer and the state. `request` may neither allocate nor lock, and the kernel may
/// write only to its locals and to `state`.
pub fn ask<S: 'static, T: 'static>(
    state: S,
    request: impl FnMut(&mut S) -> T,
) -> Result<(T, S), LeftBehind> {
    by_child(state, request, await_end)
}

/// For work that has to be finished even if the tool is killed meanwhile. The child has this name
/// and a session of its own, so that a kill by the tool's name or process group misses it too.
/// `work` may neither allocate nor lock.
pub fn see_through<T>(name: &CStr, mut work: impl FnMut() -> T) -> T {
    let tool = Pid::this();
    let request = |(): &mut ()| {
        // If no child can be had, the tool does the work itself.
        if Pid::this() != tool {
            let _ = nix::unistd::setsid();
            let _ = nix::sys::prctl::set_name(name);
        }
        work()
    };
    let wait = |child, _| {
        lock(&AT_WORK).push(child);
        while waitpid(child, Some(WaitPidFlag::__WALL)) == Err(Errno::EINTR) {}
        lock(&AT_WORK).retain(|&it| it != child);
        Ok::<(), Infallible>(())
    };
    let Ok((answer, ())) = awaiting(|| by_child((), request, wait));
    answer
}

/// For a wait that lasts until some work of `see_through`'s is done, in whichever thread.
pub fn awaiting<T>(wait: impl FnOnce() -> T) -> T {
    if nix::unistd::gettid() != Pid::this() {
        return wait();
    }
    let before = IS_AWAITED.swap(true, Relaxed);
    let result = wait();
    IS_AWAITED.store(before, Relaxed);
    result
}

/// The children of `see_through`, if the tool's first thread is waiting for them.
pub fn awaited() -> Vec<i32> {
    let children = lock(&AT_WORK);
    let awaited = children.iter().filter(|_| IS_AWAITED.load(Relaxed));
    awaited.map(|it| it.as_raw()).collect()
}

/// `wait` gets the child and its pidfd, and fails unless the child has ended.
fn by_child<S, T, E, F: FnMut(&mut S) -> T>(
    state: S,
    request: F,
    wait: impl FnOnce(Pid, OwnedFd) -> Result<(), E>,
) -> Result<(T, S), E> {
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
        let handle = unsafe { OwnedFd::from_raw_fd(handle) };
        wait(Pid::from_raw(child), handle)?;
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

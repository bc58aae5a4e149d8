//! Finds whether a system call is safe under seccomp filters that cannot be read, by making it in a
//! child of our own. That says something only of a process whose filters are ours.

use crate::arch::BootCall;
use crate::sync::lock;
use crate::target::{Status, proc_path};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use std::sync::Mutex;

/// A call's number, and those of its arguments that do not depend on the place of the stub.
type CallKind = (i64, [Option<u64>; 4]);

/// The target is paused during a trial, so each is made only once.
static VERDICTS: Mutex<Vec<(CallKind, bool)>> = Mutex::new(Vec::new());

/// A process's parent, and its number of filters.
type Ancestry<'a> = &'a dyn Fn(i32) -> Option<(i32, i64)>;

/// The furthest ancestor that has as many filters as the process. Filters are inherited, and can only
/// be added to, so it has the same ones. None stands for all that came from outside the PID
/// namespace.
fn origin(mut pid: i32, ancestry: Ancestry<'_>) -> Option<(Option<i32>, i64)> {
    let (mut parent, count) = ancestry(pid)?;
    while parent != 0 {
        let (grandparent, parents_count) = ancestry(parent)?;
        if parents_count != count {
            return Some((Some(pid), count));
        }
        pid = std::mem::replace(&mut parent, grandparent);
    }
    Some((None, count))
}

pub fn has_our_filters(tid: i32) -> bool {
    let own = std::process::id() as i32;
    let ancestry = |pid| {
        let status = Status::of(pid)?;
        Some((
            status.number("PPid")? as i32,
            status.number("Seccomp_filters")?,
        ))
    };
    let mounts = |pid| std::fs::read_link(proc_path(pid, "ns/mnt")).ok();
    match origin(tid, &ancestry) {
        theirs if theirs != origin(own, &ancestry) => false,
        // A runtime gives the container's profile to each process that it starts there. The
        // containers of a pod can share their PIDs, but never their mounts.
        Some((None, _)) => mounts(tid) == mounts(own),
        theirs => theirs.is_some(),
    }
}

/// A call that only fails is safe, since the routine that makes it is ready for that.
pub fn is_safe(call: &BootCall) -> bool {
    let [_, _, rest @ ..] = call.arguments;
    let kind = (call.number, rest);
    let mut verdicts = lock(&VERDICTS);
    if let Some(&(_, verdict)) = verdicts.iter().find(|(known, _)| *known == kind) {
        return verdict;
    }
    let Some(verdict) = survives(call) else {
        return false;
    };
    verdicts.push((kind, verdict));
    verdict
}

fn survives(call: &BootCall) -> Option<bool> {
    let [a, b, c, d, e, f] = call.arguments.map(Option::unwrap_or_default);
    // SAFETY: the child makes only system calls. One of them may map over its own memory, which
    // can end it with another signal, but only once the filters have let the call through.
    match unsafe { fork() }.ok()? {
        ForkResult::Parent { child } => {
            let ending = waitpid(child, None).ok()?;
            Some(!matches!(
                ending,
                WaitStatus::Signaled(_, Signal::SIGSYS, _)
            ))
        }
        // SAFETY: as above.
        ForkResult::Child => unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::syscall(call.number, a, b, c, d, e, f);
            libc::_exit(0)
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_are_the_same_only_if_they_have_one_origin() {
        // 1 is a container's first process and 2 came by `docker exec`. 5 and 6 have each added a filter.
        let parents_and_counts = [(0, 1), (0, 1), (1, 1), (2, 1), (3, 2), (4, 2), (5, 2)];
        let ancestry = |pid: i32| parents_and_counts.get(pid as usize - 1).copied();
        let origins = [3, 4, 5, 6, 7].map(|pid| origin(pid, &ancestry).unwrap().0);
        assert_eq!(origins, [None, None, Some(5), Some(6), Some(5)]);
        assert_eq!(origin(8, &ancestry), None);
    }
}

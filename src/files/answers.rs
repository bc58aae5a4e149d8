//! Keeps the tool away from a FUSE or network file system that no longer answers.
//!
//! A thread that waits for such a file system may not even be killable, and then the tool could
//! never exit. So every question is put by a child process, which can be left behind, and none is put
//! while an earlier one is unanswered. Even to close a file there waits for the answer.

use crate::apart;
use crate::sync::lock;
use foldhash::HashMap;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use procfs::process::Process;
use std::ffi::CString;
use std::fs::{DirEntry, File};
use std::io::{Error, ErrorKind, Result};
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::sync::{LazyLock, Mutex, Once};
use std::time::{Duration, Instant};

/// A file system that takes longer than this is taken to be silent, until it does answer.
const PATIENCE: Duration = Duration::from_secs(2);

/// The kinds that have no device of their own, and no server either.
const LOCAL_KINDS: [&str; 9] = [
    "btrfs",
    "devtmpfs",
    "hugetlbfs",
    "overlay",
    "proc",
    "ramfs",
    "rootfs",
    "tmpfs",
    "zfs",
];
/// The same, as `statfs` gives them.
const LOCAL_MAGICS: [u32; 7] = [
    0x9123_683e,
    0x9584_58f6,
    0x794c_7630,
    0x9fa0,
    0x8584_58f6,
    0x0102_1994,
    0x2fc1_2fc1,
];

/// One mount of a file system that has no device.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Mount {
    id: u64,
    minor: u32,
}

#[derive(Clone, Copy)]
enum Health {
    Local,
    Answered,
    /// This child is waiting for the answer.
    Asked(Pid, Instant),
}

static MOUNTS: LazyLock<Mutex<HashMap<Mount, Health>>> = LazyLock::new(Mutex::default);

/// What the kernel knows of the file without asking its file system.
fn cached_facts(descriptor: RawFd) -> Option<libc::statx> {
    // SAFETY: all zeros are a `statx`, and the kernel writes no more than one.
    unsafe {
        let mut facts: libc::statx = std::mem::zeroed();
        let flags = libc::AT_EMPTY_PATH | libc::AT_STATX_DONT_SYNC;
        let wanted = libc::STATX_TYPE | libc::STATX_INO | libc::STATX_MNT_ID;
        (libc::statx(descriptor, c"".as_ptr(), flags, wanted, &mut facts) == 0).then_some(facts)
    }
}

fn mount_of(descriptor: RawFd) -> Option<Mount> {
    let facts = cached_facts(descriptor).filter(|facts| facts.stx_dev_major == 0)?;
    Some(Mount {
        id: facts.stx_mnt_id,
        minor: facts.stx_dev_minor,
    })
}

/// Whether the file is on a disk of this machine.
pub fn is_on_disk(descriptor: RawFd) -> bool {
    cached_facts(descriptor).is_some_and(|facts| facts.stx_dev_major != 0)
}

/// Whether a file of the thread's is on FUSE or a network file system. This asks neither.
pub fn has_server(descriptor: RawFd, tid: i32) -> bool {
    let kind = mount_of(descriptor).and_then(|mount| kind_of(mount, Process::new(tid).ok()?));
    kind.is_some_and(|kind| !LOCAL_KINDS.contains(&&*kind))
}

fn is_listed_as_local(mount: Mount) -> bool {
    let kind = Process::myself().ok().and_then(|own| kind_of(mount, own));
    kind.is_some_and(|kind| LOCAL_KINDS.contains(&&*kind))
}

/// None if the process does not see that mount, as none sees that of a memfd.
fn kind_of(mount: Mount, process: Process) -> Option<String> {
    let mut mounts = process.mountinfo().ok()?.into_iter();
    Some(mounts.find(|it| it.mnt_id as u64 == mount.id)?.fs_type)
}

/// Starts a child that sends no signal when it ends. `flags` say whether it shares our descriptors.
/// `work` may neither allocate nor lock, and returns the child's status.
fn start_child(flags: i32, work: impl FnOnce() -> i32) -> Option<Pid> {
    // SAFETY: the child has a copy of the memory, as after a fork, and never returns.
    unsafe {
        match libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) {
            0 => libc::_exit(work()),
            pid => (pid > 0).then(|| Pid::from_raw(pid as i32)),
        }
    }
}

/// The child's status is whether the file system is local.
fn ask(file: &File) -> Option<Pid> {
    // `/proc` may be of another PID namespace.
    let own = std::fs::read_link("/proc/self").ok()?;
    let path = CString::new(format!("/proc/{}/fd/{}", own.display(), file.as_raw_fd())).ok()?;
    // SAFETY: the pointers are to locals. The child drops the descriptors without closing them.
    start_child(libc::CLONE_FILES, || unsafe {
        let flags = libc::CLOSE_RANGE_UNSHARE;
        libc::syscall(libc::SYS_close_range, 0, u32::MAX, flags);
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        let mut facts: libc::statfs = std::mem::zeroed();
        libc::statfs(path.as_ptr(), &mut facts);
        LOCAL_MAGICS.contains(&(facts.f_type as u32)).into()
    })
}

/// None as long as the child waits.
fn answer_of(child: Pid) -> Option<Health> {
    match waitpid(child, Some(WaitPidFlag::WNOHANG | WaitPidFlag::__WALL)) {
        Ok(WaitStatus::StillAlive) => None,
        Ok(WaitStatus::Exited(_, 1)) => Some(Health::Local),
        _ => Some(Health::Answered),
    }
}

/// Fails if the file's file system has left a question unanswered. Returns whether it has a server at all. The file
/// may be open for its path only.
pub fn check(file: &File) -> Result<bool> {
    let Some(mount) = mount_of(file.as_raw_fd()) else {
        return Ok(false);
    };
    let mut mounts = lock(&MOUNTS);
    let mut health = match mounts.get(&mount) {
        None if is_listed_as_local(mount) => Health::Local,
        None => match ask(file) {
            Some(child) => Health::Asked(child, Instant::now()),
            None => return Ok(true),
        },
        Some(&known) => known,
    };
    while let Health::Asked(child, since) = health {
        // A child that is only waiting for a processor says nothing about the file system.
        let is_asleep = || crate::task::stat(child.as_raw()).is_none_or(|it| it.state != 'R');
        let is_late = since.elapsed() > PATIENCE && is_asleep();
        match answer_of(child) {
            Some(answer) => health = answer,
            None if is_late => break,
            None => std::thread::sleep(Duration::from_micros(200)),
        }
    }
    mounts.insert(mount, health);
    match health {
        Health::Local => Ok(false),
        Health::Answered => Ok(true),
        Health::Asked(..) => Err(silence()),
    }
}

fn silence() -> Error {
    Error::new(ErrorKind::TimedOut, "its file system does not answer")
}

/// Makes a request that concerns the file, as `apart::ask` does. If no answer comes, the next ones
/// to that file system fail at once, until it does.
pub fn ask_about<S: 'static, T: 'static>(
    file: &File,
    state: S,
    request: impl FnMut(&mut S) -> T,
) -> Result<(T, S)> {
    check(file)?;
    let mount = mount_of(file.as_raw_fd());
    let since = Instant::now();
    apart::ask(state, request).map_err(|apart::LeftBehind(child)| {
        lock(&MOUNTS).extend(mount.map(|mount| (mount, Health::Asked(child, since))));
        leave_closing_to_child();
        silence()
    })
}

/// The same for the walk along a path from `root`, which may lead into any file system. After one
/// has had no answer, the next ones from there fail at once, until it has.
pub fn ask_along_path<T: 'static>(root: &File, mut request: impl FnMut() -> T) -> Result<T> {
    static WAITING: LazyLock<Mutex<HashMap<(u64, u64), Pid>>> = LazyLock::new(Mutex::default);
    check(root)?;
    let facts = cached_facts(root.as_raw_fd());
    let place = facts.map_or((0, 0), |facts| (facts.stx_mnt_id, facts.stx_ino));
    let mut waiting = lock(&WAITING);
    waiting.retain(|_, child| answer_of(*child).is_none());
    if waiting.contains_key(&place) {
        return Err(silence());
    }
    drop(waiting);
    match apart::ask((), |()| request()) {
        Ok((answer, ())) => Ok(answer),
        Err(apart::LeftBehind(child)) => {
            lock(&WAITING).insert(place, child);
            leave_closing_to_child();
            Err(silence())
        }
    }
}

/// Without asking the file system.
pub fn identity(file: &File) -> Result<(u64, u64)> {
    let facts = cached_facts(file.as_raw_fd()).ok_or_else(Error::last_os_error)?;
    let device = libc::makedev(facts.stx_dev_major, facts.stx_dev_minor);
    Ok((device, facts.stx_ino))
}

/// Lets the process exit without closing its files. A child keeps them, and closes them afterwards,
/// but first all that someone may be waiting for: pipes, sockets and probes.
pub fn leave_closing_to_child() {
    const MOST_DESCRIPTORS: RawFd = 1 << 20;
    static STARTED: Once = Once::new();
    // SAFETY: the pointer is to a local, and what the child closes has no other user by then.
    STARTED.call_once(|| unsafe {
        let parent = libc::syscall(libc::SYS_pidfd_open, std::process::id(), 0) as RawFd;
        if parent < 0 {
            return;
        }
        start_child(libc::CLONE_FILES, || {
            libc::setsid();
            let mut exit = libc::pollfd {
                fd: parent,
                events: libc::POLLIN,
                revents: 0,
            };
            while libc::poll(&mut exit, 1, -1) != 1 {}
            for descriptor in 0..MOST_DESCRIPTORS {
                let is_regular =
                    |it: libc::statx| u32::from(it.stx_mode) & libc::S_IFMT == libc::S_IFREG;
                if cached_facts(descriptor).is_some_and(|it| !is_regular(it)) {
                    libc::close(descriptor);
                }
            }
            0
        });
    });
}

/// Closes the pipes, sockets and terminals, on which others may be waiting for our end. Call it only
/// just before `_exit`.
pub fn close_channels() {
    let is_channel = |facts: libc::statx| {
        let kind = u32::from(facts.stx_mode) & libc::S_IFMT;
        [libc::S_IFIFO, libc::S_IFSOCK, libc::S_IFCHR].contains(&kind)
    };
    for descriptor in own_descriptors() {
        if cached_facts(descriptor).is_some_and(is_channel) {
            // SAFETY: its owner is never dropped.
            unsafe { libc::close(descriptor) };
        }
    }
}

fn own_descriptors() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten();
    let number = |entry: DirEntry| entry.file_name().to_str()?.parse().ok();
    entries.flatten().filter_map(number).collect()
}

/// Has a child keep every probe that is open now, until it can read `awaited`. To close our own
/// descriptors then removes no probe, and so waits for nothing.
pub fn leave_links_to_child(awaited: &Path) {
    let is_link = |descriptor: &RawFd| {
        let kind = std::fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap_or_default();
        let kind = kind.to_string_lossy();
        kind.starts_with("anon_inode:") && (kind.ends_with("link") || kind.contains("perf_event"))
    };
    let links = own_descriptors().into_iter().filter(is_link);
    let mut kept: Vec<u32> = links.map(|it| it as u32).collect();
    let Ok(awaited) = File::open(awaited) else {
        return;
    };
    kept.push(awaited.as_raw_fd() as u32);
    kept.sort_unstable();
    // SAFETY: the pointer is to a local, and the child uses nothing that it closes.
    start_child(0, || unsafe {
        libc::setsid();
        libc::prctl(libc::PR_SET_NAME, c"memtap-probes".as_ptr());
        let mut first = 0;
        for &end in kept.iter().chain([&u32::MAX]) {
            if first < end {
                libc::syscall(libc::SYS_close_range, first, end - 1, 0);
            }
            first = end.saturating_add(1);
        }
        libc::read(awaited.as_raw_fd(), [0u8; 8].as_mut_ptr().cast(), 8);
        0
    });
}

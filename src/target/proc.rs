//! Facts from `/proc`. Much of it is empty once the main thread has exited, so a live one is asked.

use crate::files::{self, KeptFile};
use crate::image::Mapping;
use crate::task::{Status, proc_path, stat};
use foldhash::HashMap;
use procfs::FromRead;
use procfs::process::StatM;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::time::Duration;

/// Fails with `ErrorKind::TimedOut` where the read, or one of its memory, might never end.
pub fn mappings(tid: i32) -> std::io::Result<Vec<Mapping>> {
    if !super::map_lock::is_impatient() {
        super::check_map_lock(tid, super::MapUse::Read)?;
        return mappings_of_stopped(tid);
    }
    super::map_lock::by_deputy(tid, move || {
        // Newer kernels list the mappings without the lock, which a read of the memory then needs.
        let _ = File::open(proc_path(tid, "pagemap")).and_then(|mut it| it.read(&mut [0; 8]));
        mappings_of_stopped(tid)
    })
}

/// For a thread that has just stopped for us, and so is unlikely to be stuck.
pub fn mappings_of_stopped(tid: i32) -> std::io::Result<Vec<Mapping>> {
    Ok(std::fs::read(proc_path(tid, "maps"))?
        .split(|&byte| byte == b'\n')
        .filter_map(Mapping::parse)
        .collect())
}

/// The link to the file of a mapping, even one that has no name.
pub fn mapped_path(tid: i32, range: &Range<u64>) -> std::path::PathBuf {
    proc_path(tid, &format!("map_files/{:x}-{:x}", range.start, range.end))
}

/// The file that is mapped there, even if it is deleted. This needs CAP_SYS_ADMIN or
/// CAP_CHECKPOINT_RESTORE, and fails as `mappings` does, since the kernel takes the same lock.
pub fn open_mapped(tid: i32, range: &Range<u64>) -> std::io::Result<KeptFile> {
    let link = mapped_path(tid, range);
    let located = if super::map_lock::is_impatient() {
        super::map_lock::by_deputy(tid, move || files::locate(&link))
    } else {
        files::locate(&link)
    };
    files::reopen(located?)
}

pub fn check_proc_is_own() -> anyhow::Result<()> {
    let myself = procfs::process::Process::myself();
    anyhow::ensure!(
        myself.is_ok_and(|process| process.pid as u32 == std::process::id()),
        "/proc is not this PID namespace's; run `mount -t proc proc /proc`, or unshare with \
         --mount-proc"
    );
    Ok(())
}

pub fn all_pids() -> impl Iterator<Item = i32> {
    procfs::process::all_processes()
        .into_iter()
        .flatten()
        .flatten()
        .map(|process| process.pid)
}

/// Oldest first.
pub fn threads(pid: i32) -> Vec<i32> {
    let entries = std::fs::read_dir(proc_path(pid, "task"))
        .into_iter()
        .flatten()
        .flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

/// Whether the thread can still run user code. io_uring's workers never do, and cannot be held.
pub fn is_alive(tid: i32) -> bool {
    const PF_EXITING: u32 = 4;
    const PF_IO_WORKER: u32 = 0x10;
    stat(tid).is_some_and(|stat| stat.flags & (PF_EXITING | PF_IO_WORKER) == 0)
}

pub fn live_thread(pid: i32, except: i32) -> Option<i32> {
    if pid != except && is_alive(pid) {
        return Some(pid);
    }
    // A thread that calls exec takes over the first one's id, and may have done so just now.
    threads(pid)
        .into_iter()
        .chain([pid])
        .find(|&tid| tid != except && is_alive(tid))
}

/// Whether the process's first thread is busy, as against waiting for something to happen.
pub fn is_awake(pid: i32) -> bool {
    let state = live_thread(pid, 0).and_then(stat).map(|stat| stat.state);
    matches!(state, Some('R' | 'D' | 't'))
}

/// Whether it failed because a thread's files in `/proc` have gone. An exec ends the other threads
/// some time before the process has its new program.
pub fn has_lost_thread(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<std::io::Error>();
    matches!(
        cause.and_then(|cause| cause.raw_os_error()),
        Some(libc::ESRCH | libc::ENOENT)
    )
}

/// Tells the program that a process runs now from the next one, even if that is the same file at
/// the same addresses. It is the random bytes that the kernel gives each program, and in the middle
/// of an exec there are none.
#[derive(Clone, Copy, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct ProgramId(Option<[u8; 16]>);

impl ProgramId {
    pub fn of(pid: i32) -> Self {
        Self(live_thread(pid, 0).and_then(random_bytes))
    }
}

fn random_bytes(tid: i32) -> Option<[u8; 16]> {
    let vector = std::fs::read(proc_path(tid, "auxv")).ok()?;
    let words: Vec<u64> = vector
        .as_chunks()
        .0
        .iter()
        .map(|&word| u64::from_ne_bytes(word))
        .collect();
    let [_, address] = *words
        .as_chunks()
        .0
        .iter()
        .find(|[kind, _]| *kind == libc::AT_RANDOM)?;
    let mut bytes = [0; 16];
    super::Memory::of(tid)
        .ok()?
        .read(address, &mut bytes)
        .ok()?;
    Some(bytes)
}

pub fn comm(pid: i32) -> Option<Vec<u8>> {
    std::fs::read(proc_path(pid, "comm"))
        .ok()
        .map(|name| name.strip_suffix(b"\n").unwrap_or(&name).to_vec())
}

/// Of all its threads, past and present.
pub fn cpu_time(pid: i32) -> Option<Duration> {
    Some(
        nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid))
            .ok()?
            .now()
            .ok()?
            .into(),
    )
}

/// How long each of its threads has been kept from a processor, by others or by a cgroup's quota.
/// All beyond the first few hundred are left out, which would be slow.
pub fn run_delays(pid: i32) -> HashMap<i32, Duration> {
    const MOST_THREADS: usize = 256;
    let run_delay = |tid| {
        let schedstat = procfs::process::Schedstat::from_file(proc_path(tid, "schedstat"));
        Some((tid, Duration::from_nanos(schedstat.ok()?.run_delay)))
    };
    let threads = threads(pid).into_iter().take(MOST_THREADS);
    threads.filter_map(run_delay).collect()
}

/// The process that has the thread under ptrace.
pub fn tracer_of(tid: i32) -> Option<i32> {
    Status::of(tid)?
        .number("TracerPid")
        .filter(|&tracer| tracer != 0)
        .map(|tracer| tracer as i32)
}

/// The clock that BPF and every process share.
pub fn monotonic_time() -> Duration {
    nix::time::ClockId::CLOCK_MONOTONIC
        .now()
        .map_or(Duration::ZERO, Duration::from)
}

/// The clock by which `/proc` gives a process's start.
pub fn ticks_since_boot() -> Option<u64> {
    let time = Duration::from(nix::time::ClockId::CLOCK_BOOTTIME.now().ok()?);
    Some(time.as_millis() as u64 * procfs::ticks_per_second() / 1000)
}

pub fn host_name() -> Option<String> {
    nix::unistd::gethostname()
        .ok()
        .map(|name| name.to_string_lossy().into())
}

pub fn resident_bytes(pid: i32) -> Option<u64> {
    let read = |tid| {
        procfs::FromRead::from_file(proc_path(tid, "statm"))
            .ok()
            .map(|it: StatM| it.resident)
    };
    let pages = read(pid)
        .filter(|&pages| pages > 0)
        .or_else(|| read(live_thread(pid, 0)?))?;
    Some(pages * procfs::page_size())
}

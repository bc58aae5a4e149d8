//! Facts from `/proc`. Much of it is empty once the main thread has exited, so a live one is asked.

use crate::text::from_bytes;
use procfs::FromBufRead;
use procfs::process::{MMapPath, MemoryMap, MemoryMaps, StatM};
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

/// A line of `/proc/PID/maps`. The path is bytes, which procfs cannot parse unless they are UTF-8.
pub struct Mapping {
    pub range: Range<u64>,
    pub permissions: [u8; 4],
    pub offset: u64,
    pub inode: u64,
    pub device: Vec<u8>,
    pub path: Vec<u8>,
    pub is_deleted: bool,
}

impl Mapping {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        let permissions = fields.next()?.try_into().ok()?;
        let offset = u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok()?;
        let device = fields.next()?.to_vec();
        let inode = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        Some(Self {
            range,
            permissions,
            offset,
            inode,
            device,
            is_deleted: path.ends_with(b" (deleted)"),
            path: path.strip_suffix(b" (deleted)").unwrap_or(path).to_vec(),
        })
    }

    /// Whether it is of the kind that programs copy their code to: anonymous, or of a file with no name.
    pub fn may_be_copied_code(&self) -> bool {
        self.allows(b'x') && (self.inode == 0 || self.is_deleted)
    }

    pub fn allows(&self, permission: u8) -> bool {
        self.permissions.contains(&permission)
    }
}

pub fn proc_path(pid: i32, name: &str) -> PathBuf {
    format!("/proc/{pid}/{name}").into()
}

pub fn mappings(tid: i32) -> std::io::Result<Vec<Mapping>> {
    Ok(std::fs::read(proc_path(tid, "maps"))?.split(|&byte| byte == b'\n').filter_map(Mapping::parse).collect())
}

pub fn all_pids() -> impl Iterator<Item = i32> {
    procfs::process::all_processes().into_iter().flatten().flatten().map(|process| process.pid)
}

/// Oldest first.
pub fn threads(pid: i32) -> Vec<i32> {
    let entries = std::fs::read_dir(proc_path(pid, "task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn stat(tid: i32) -> Option<procfs::process::Stat> {
    procfs::FromRead::from_file(format!("/proc/{tid}/task/{tid}/stat")).ok()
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
    threads(pid).into_iter().chain([pid]).find(|&tid| tid != except && is_alive(tid))
}

/// Tells the program that a process runs now from the next one, even if that is the same file at the same addresses.
/// It is the random bytes that the kernel gives each program, and in the middle of an exec there are none.
#[derive(Clone, Copy, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct ProgramId(Option<[u8; 16]>);

impl ProgramId {
    pub fn of(pid: i32) -> Self {
        Self(live_thread(pid, 0).and_then(random_bytes))
    }
}

fn random_bytes(tid: i32) -> Option<[u8; 16]> {
    let vector = std::fs::read(proc_path(tid, "auxv")).ok()?;
    let words: Vec<u64> = vector.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect();
    let [_, address] = *words.as_chunks().0.iter().find(|[kind, _]| *kind == libc::AT_RANDOM)?;
    let mut bytes = [0; 16];
    super::Memory::of(tid).ok()?.read(address, &mut bytes).ok()?;
    Some(bytes)
}

/// `/proc/PID/status`, whose name field may hold any bytes.
pub struct Status(String);

impl Status {
    pub fn of(tid: i32) -> Option<Self> {
        std::fs::read(proc_path(tid, "status")).ok().map(|bytes| Self(from_bytes(&bytes)))
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
    }

    /// A set of signals, in which bit 0 is signal 1.
    pub fn mask(&self, name: &str) -> u64 {
        self.field(name).and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or(0)
    }

    /// The field's last number: for `NSpid`, the innermost PID.
    pub fn number(&self, name: &str) -> Option<i64> {
        self.field(name)?.split_whitespace().rev().find_map(|word| word.parse().ok())
    }
}

pub fn comm(pid: i32) -> Option<Vec<u8>> {
    std::fs::read(proc_path(pid, "comm")).ok().map(|name| name.strip_suffix(b"\n").unwrap_or(&name).to_vec())
}

/// Of all its threads, past and present.
pub fn cpu_time(pid: i32) -> Option<Duration> {
    Some(nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid)).ok()?.now().ok()?.into())
}

/// The mappings with their sizes and flags, for which the kernel goes through all the process's page tables.
pub fn detailed_mappings(tid: i32) -> anyhow::Result<Vec<MemoryMap>> {
    parse_mappings(tid, "smaps")
}

/// The same without those.
pub fn plain_mappings(tid: i32) -> anyhow::Result<Vec<MemoryMap>> {
    parse_mappings(tid, "maps")
}

/// procfs takes only UTF-8, and takes any path that starts with `/SYSV` for a segment's key, so such paths are altered.
fn parse_mappings(tid: i32, file: &str) -> anyhow::Result<Vec<MemoryMap>> {
    let text = from_bytes(&std::fs::read(proc_path(tid, file))?).replace(" /SYSV", " SYSV");
    Ok(MemoryMaps::from_buf_read(text.as_bytes())?.0)
}

pub fn range_of(mapping: &MemoryMap) -> Range<u64> {
    mapping.address.0..mapping.address.1
}

/// One of the sizes that `/proc/PID/smaps` gives, in bytes.
pub fn field(mapping: &MemoryMap, name: &str) -> u64 {
    mapping.extension.map.get(name).copied().unwrap_or(0)
}

/// Whether its name is one that the kernel or the C library gives to shared memory.
pub fn is_named_as_shared_memory(mapping: &MemoryMap) -> bool {
    let starts = ["/dev/zero", "/dev/shm/", "/memfd:", "SYSV", "anon_shmem:", "/anon_hugepage"];
    match &mapping.pathname {
        MMapPath::Path(path) => starts.iter().any(|start| path.to_string_lossy().starts_with(start)),
        MMapPath::Other(name) => starts.iter().any(|start| name.starts_with(start)),
        _ => false,
    }
}

/// The process that has the thread under ptrace.
pub fn tracer_of(tid: i32) -> Option<i32> {
    Status::of(tid)?.number("TracerPid").filter(|&tracer| tracer != 0).map(|tracer| tracer as i32)
}

/// The clock that BPF and every process share.
pub fn monotonic_time() -> Duration {
    nix::time::ClockId::CLOCK_MONOTONIC.now().map_or(Duration::ZERO, Duration::from)
}

/// The clock by which `/proc` gives a process's start.
pub fn ticks_since_boot() -> Option<u64> {
    let time = Duration::from(nix::time::ClockId::CLOCK_BOOTTIME.now().ok()?);
    Some(time.as_millis() as u64 * procfs::ticks_per_second() / 1000)
}

pub fn host_name() -> Option<String> {
    nix::unistd::gethostname().ok().map(|name| name.to_string_lossy().into())
}

pub fn resident_bytes(pid: i32) -> Option<u64> {
    let read = |tid| procfs::FromRead::from_file(proc_path(tid, "statm")).ok().map(|it: StatM| it.resident);
    let pages = read(pid).filter(|&pages| pages > 0).or_else(|| read(live_thread(pid, 0)?))?;
    Some(pages * procfs::page_size())
}

//! System V's segments of shared memory, which outlive the processes that use them.

use super::processes::comm_of;
use crate::model::{HeldAs, Holding, MachineHolder, MemoryKind};
use crate::sync::spawn;
use crate::target::proc_path;
use foldhash::HashSet;
use std::fs::File;
use std::os::fd::AsRawFd;

/// A line of `/proc/sysvipc/shm`.
pub struct Segment {
    /// Its inode's number too.
    pub id: u64,
    pub size: u64,
    pub resident_bytes: u64,
    pub maker: i32,
    key: i32,
    attached: u64,
}

impl Segment {
    fn parse(line: &str) -> Option<Self> {
        let words: Vec<&str> = line.split_whitespace().collect();
        let [key, id, _, size, maker, _, attached, .., resident, _swap] = words[..] else {
            return None;
        };
        Some(Self {
            id: id.parse().ok()?,
            size: size.parse().ok()?,
            resident_bytes: resident.parse().ok()?,
            maker: maker.parse().ok()?,
            key: key.parse().ok()?,
            attached: attached.parse().ok()?,
        })
    }

    pub fn holding(&self, bytes: u64) -> Holding {
        let name = format!("System V segment {}", self.id);
        let detail = format!("key {:#010x}, {} attached", self.key, self.attached);
        let holder = MachineHolder {
            pid: (self.maker > 0).then_some(self.maker),
            comm: comm_of(self.maker),
            ..MachineHolder::new(HeldAs::Segment, name, bytes)
        };
        Holding::new(MemoryKind::Shared, holder.with_detail(detail))
    }
}

/// Those of this thread's IPC namespace.
fn own_segments() -> Vec<Segment> {
    let text = std::fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    text.lines().filter_map(Segment::parse).collect()
}

/// Those of this IPC namespace, and of the ones that these processes are in and the tool may enter.
pub fn segments(pids: impl IntoIterator<Item = i32>) -> Vec<Segment> {
    let mut seen = HashSet::default();
    seen.extend(std::fs::read_link("/proc/self/ns/ipc"));
    let paths = pids.into_iter().map(|pid| proc_path(pid, "ns/ipc"));
    let others: Vec<_> = paths
        .filter(|path| std::fs::read_link(path).is_ok_and(|name| seen.insert(name)))
        .collect();
    let mut found = own_segments();
    if others.is_empty() {
        return found;
    }
    // A thread of its own enters them, so that the tool stays where it is.
    let visit = move || {
        // SAFETY: the descriptor is open, and the call changes only this thread.
        let enter = |it: &File| unsafe { libc::setns(it.as_raw_fd(), libc::CLONE_NEWIPC) } == 0;
        let entered = others.iter().flat_map(File::open).filter(enter);
        entered.flat_map(|_| own_segments()).collect::<Vec<_>>()
    };
    let visitor = spawn("memtap-ipc", visit).ok();
    found.extend(visitor.and_then(|it| it.join().ok()).unwrap_or_default());
    found
}

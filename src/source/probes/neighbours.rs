//! Keeps probes from being placed or removed while the kernel would have to wait for that.
//!
//! For either, the kernel locks the memory map of every process that has the file mapped, traced or
//! not. If one is locked for good, no signal ends the wait, and no process can fork meanwhile.

use crate::files::{leave_links_to_child, open_kept};
use crate::target::ptracer::Busy;
use crate::target::{self, MapUse, check_map_lock, proc_path};
use foldhash::HashSet;
use object::elf::{FileHeader64, PT_INTERP};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

/// A look at every thread of the machine is trusted for at least this long.
const FRESH: Duration = Duration::from_millis(100);
/// And for so many times as long as it took, which bounds its share of the tool's time.
const RESTS_PER_LOOK: u32 = 50;

pub struct Neighbours {
    busy: Busy,
    /// Each process that had a thread in an uninterruptible sleep, and that thread.
    sleepers: Vec<(i32, i32)>,
    next_look: Option<Instant>,
    /// The processes for which a child of ours waits with the probes.
    awaited: HashSet<i32>,
}

impl Neighbours {
    pub fn new(busy: Busy) -> Self {
        Self {
            busy,
            sleepers: Vec::new(),
            next_look: None,
            awaited: HashSet::default(),
        }
    }

    /// A process whose memory map is locked for good, and which may have the file mapped.
    pub fn stuck_with(&mut self, inode: u64) -> Option<i32> {
        self.find_stuck(inode).map(|(pid, _)| pid)
    }

    /// Call it before the file's probes are closed. If the kernel would have to wait, that close is
    /// then not the last, and the process that is in the way is returned, once.
    pub fn put_off_removal(&mut self, inode: u64) -> Option<i32> {
        let (pid, tid) = self.find_stuck(inode)?;
        if !self.awaited.insert(pid) {
            return None;
        }
        leave_links_to_child(&proc_path(tid, "mem"));
        Some(pid)
    }

    /// The next answer comes from a new look.
    pub fn forget(&mut self) {
        self.next_look = None;
    }

    fn find_stuck(&mut self, inode: u64) -> Option<(i32, i32)> {
        let start = Instant::now();
        if self.next_look.is_none_or(|time| start >= time) {
            // On a large machine, this takes longer than a held process would otherwise wait.
            let look = || target::all_pids().filter_map(sleeper_of).collect();
            self.sleepers = self.busy.during(look);
            self.next_look = Some(Instant::now() + FRESH.max(RESTS_PER_LOOK * start.elapsed()));
        }
        // Most have woken up since, and those need not be asked again.
        self.sleepers.retain(|&(_, tid)| is_in_deep_sleep(tid));
        let mut sleepers = self.sleepers.iter().copied();
        let find = || sleepers.find(|&(_, tid)| is_in_the_way(tid, inode));
        self.busy.during(find)
    }
}

fn is_in_deep_sleep(tid: i32) -> bool {
    target::stat(tid).is_some_and(|stat| stat.state == 'D' && stat.vsize != 0)
}

/// Whoever keeps the lock for long waits for a page, in a sleep of this kind.
fn sleeper_of(pid: i32) -> Option<(i32, i32)> {
    let mut threads = target::threads(pid).into_iter();
    Some((pid, threads.find(|&tid| is_in_deep_sleep(tid))?))
}

fn is_in_the_way(tid: i32, inode: u64) -> bool {
    if !could_map(tid, inode) {
        return false;
    }
    match target::mappings(tid) {
        // To ask for the lock as a writer holds up the process's other threads, so only one that
        // the kernel would ask too is asked.
        Ok(mappings) => {
            mappings.iter().any(|it| it.inode as u32 == inode as u32)
                && check_map_lock(tid, MapUse::Write).is_err()
        }
        Err(error) => error.kind() == std::io::ErrorKind::TimedOut,
    }
}

/// All that can be told without the lock: a static program maps no code but its own.
fn could_map(tid: i32, inode: u64) -> bool {
    let is_static_and_other = || {
        let file = open_kept(proc_path(tid, "exe")).ok()?;
        let is_other = file.metadata().ok()?.ino() != inode;
        let file = ReadCache::new(&file);
        let header = FileHeader64::<LE>::parse(&file).ok()?;
        let segments = header.program_headers(LE, &file).ok()?;
        Some(is_other && segments.iter().all(|it| it.p_type(LE) != PT_INTERP))
    };
    is_static_and_other() != Some(true)
}

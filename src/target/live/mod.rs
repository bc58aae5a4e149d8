//! The image of a running process, from `/proc`. Nothing is opened until it is asked for.

mod page_map;
mod shared;

use super::ptracer::Thread;
use super::{Memory, proc};
use crate::files::{KeptFile, Root};
use crate::image::{
    self, Mapping, OwnMemory, PageStates, ProcessImage, Processes, SharedMemory, Summary,
    ThreadState,
};
use crate::task::{Status, proc_path, stat};
use crate::text::from_bytes;
use anyhow::Result;
use page_map::PageMapFile;
use procfs::FromBufRead;
use procfs::process::{MMapPath, MemoryMap, MemoryMaps, Process};
use shared::SharedFile;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

pub struct Live<'a> {
    pid: i32,
    /// The thread that is asked. Much of `/proc` is empty for the main one once that has exited.
    tid: i32,
    /// Empty unless it is paused.
    threads: &'a [Thread],
}

impl<'a> Live<'a> {
    /// None if it has exited, or if its memory map is locked for good.
    pub fn of_process(pid: i32) -> Option<Self> {
        let tid = proc::live_thread(pid, 0)?;
        super::check_map_lock(tid, super::MapUse::Read).ok()?;
        Some(Self {
            pid,
            tid,
            threads: &[],
        })
    }

    pub fn paused(pid: i32, threads: &'a [Thread]) -> Self {
        Self {
            pid,
            tid: threads.first().map_or(pid, |thread| thread.tid),
            threads,
        }
    }

    /// procfs takes only UTF-8, and takes any path that starts with `/SYSV` for a segment's key, so
    /// such paths are altered.
    fn parse_mappings(&self, file: &str) -> Result<Vec<MemoryMap>> {
        let text =
            from_bytes(&std::fs::read(proc_path(self.tid, file))?).replace(" /SYSV", " SYSV");
        Ok(MemoryMaps::from_buf_read(text.as_bytes())?.0)
    }
}

pub struct LiveProcesses;

impl Processes for LiveProcesses {
    fn of_process(&self, pid: i32) -> Option<Box<dyn ProcessImage>> {
        Some(Box::new(Live::of_process(pid)?))
    }

    fn of_thread(&self, tid: i32) -> Box<dyn ProcessImage> {
        Box::new(Live {
            pid: tid,
            tid,
            threads: &[],
        })
    }
}

impl ProcessImage for Live<'_> {
    fn memory(&self) -> Result<Box<dyn image::Memory>> {
        Ok(Box::new(Memory::of(self.tid)?))
    }

    fn page_states(&self) -> Result<Box<dyn PageStates>> {
        Ok(Box::new(PageMapFile::of(self.tid)?))
    }

    fn detailed_mappings(&self) -> Result<Vec<MemoryMap>> {
        self.parse_mappings("smaps")
    }

    fn plain_mappings(&self) -> Result<Vec<MemoryMap>> {
        self.parse_mappings("maps")
    }

    fn exact_mappings(&self) -> Result<Vec<Mapping>> {
        Ok(proc::mappings(self.tid)?)
    }

    /// With `proc_mem.force_override=ptrace`, only a thread's tracer may read what the program has
    /// protected.
    fn protected_words(&self, address: u64, count: usize) -> Option<Vec<u64>> {
        self.threads
            .iter()
            .find(|thread| thread.state.is_some())?
            .peek(address, count)
    }

    fn shared_memory(
        &self,
        mapping: &MemoryMap,
    ) -> Result<Option<Box<dyn SharedMemory>>, &'static str> {
        Ok(SharedFile::of(self.tid, mapping)?.map(|file| Box::new(file) as _))
    }

    /// An event loop often leaves its only pointer to a connection with epoll.
    fn words_left_with_kernel(&self) -> Vec<u64> {
        let descriptors = std::fs::read_dir(proc_path(self.tid, "fd"))
            .into_iter()
            .flatten()
            .flatten();
        let epolls = descriptors.filter(|fd| {
            std::fs::read_link(fd.path()).is_ok_and(|to| to.as_os_str() == "anon_inode:[eventpoll]")
        });
        let infos = epolls.filter_map(|fd| {
            std::fs::read_to_string(proc_path(self.tid, "fdinfo").join(fd.file_name())).ok()
        });
        let data = |line: &str| {
            u64::from_str_radix(line.split_once("data:")?.1.split_whitespace().next()?, 16).ok()
        };
        infos
            .flat_map(|info| info.lines().filter_map(data).collect::<Vec<_>>())
            .collect()
    }

    fn random_bytes(&self) -> Option<u64> {
        Process::new(self.tid)
            .ok()?
            .auxv()
            .ok()?
            .get(&libc::AT_RANDOM)
            .copied()
    }

    fn thread_ids(&self) -> Vec<i32> {
        proc::threads(self.tid)
    }

    fn thread_states(&self) -> Vec<Option<&ThreadState>> {
        self.threads
            .iter()
            .map(|thread| thread.state.as_ref())
            .collect()
    }

    fn robust_list(&self, tid: i32) -> Option<u64> {
        let mut head = 0_u64;
        let mut length = 0_usize;
        // SAFETY: the kernel writes one word to each.
        let result = unsafe {
            libc::syscall(
                libc::SYS_get_robust_list,
                tid,
                &raw mut head,
                &raw mut length,
            )
        };
        (result == 0 && head != 0).then_some(head)
    }

    fn waiting_stack_pointer(&self, tid: i32) -> Option<u64> {
        let line = std::fs::read_to_string(proc_path(tid, "syscall")).ok()?;
        u64::from_str_radix(line.split_whitespace().nth_back(1)?.strip_prefix("0x")?, 16).ok()
    }

    fn stack_start(&self) -> Option<u64> {
        Some(stat(self.tid)?.startstack)
    }

    fn program(&self) -> Option<PathBuf> {
        std::fs::read_link(proc_path(self.tid, "exe")).ok()
    }

    fn mapped_file(&self, mapping: &MemoryMap) -> Option<KeptFile> {
        let MMapPath::Path(path) = &mapping.pathname else {
            return None;
        };
        let (start, end) = mapping.address;
        // Only root may open the very file, which a process's own user has to find by its path.
        let in_root = || Root::at(proc_path(self.tid, "root"))?.open(path);
        super::open_mapped(self.tid, &(start..end))
            .or_else(|_| in_root())
            .ok()
    }

    fn devices_in_memory(&self) -> Vec<(i32, i32)> {
        let mounts = Process::new(self.tid).and_then(|process| process.mountinfo());
        let device = |text: &str| {
            text.split_once(':')
                .and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()))
        };
        let in_memory = mounts
            .into_iter()
            .flatten()
            .filter(|mount| ["tmpfs", "ramfs"].contains(&&*mount.fs_type));
        in_memory
            .filter_map(|mount| device(&mount.majmin))
            .collect()
    }

    fn is_character_device(&self, path: &Path) -> bool {
        let Ok(name) = path.strip_prefix("/dev") else {
            return false;
        };
        proc_path(self.tid, "root/dev")
            .join(name)
            .metadata()
            .is_ok_and(|it| it.file_type().is_char_device())
    }

    fn summary(&self) -> Option<Summary> {
        const PF_FORKNOEXEC: u32 = 0x40;
        let status = Status::of(self.tid)?;
        Some(Summary {
            pid: self.pid,
            comm: from_bytes(&proc::comm(self.pid).unwrap_or_default()),
            threads: status.number("Threads").unwrap_or(1) as usize,
            is_forked: stat(self.pid).is_some_and(|stat| stat.flags & PF_FORKNOEXEC != 0),
            page_table_bytes: status.number("VmPTE").unwrap_or(0) as u64 * 1024,
        })
    }

    fn own_memory(&self) -> Option<OwnMemory> {
        let status = Status::of(self.tid)?;
        let anonymous = status.number("RssAnon")? + status.number("VmSwap").unwrap_or(0);
        Some(OwnMemory {
            anonymous: anonymous * 1024,
            shared: status.number("RssShmem")? * 1024,
            resident: status.number("VmRSS")? as u64 * 1024,
        })
    }

    fn minor_faults(&self) -> Option<u64> {
        Some(Process::new(self.tid).ok()?.stat().ok()?.minflt)
    }

    fn is_intact(&self) -> bool {
        proc::is_alive(self.tid)
    }
}

//! What some processes, and their cgroup, hold in the kernel and outside their RSS.

use super::buffers::{self, Buffers};
use super::files::{FileHolders, KnownSegments};
use super::open_shared::open_shared;
use super::paths::Paths;
use super::processes::Process;
use super::segments::{Segment, segments};
use super::{Mounts, descriptors, warn_if_abandoned, warn_without_bpf};
use crate::bpf::walks::{Descriptor, DescriptorKind, Device, FileSystem, Walker, Walks};
use crate::log::Log;
use crate::model::{Holding, MemoryKind};
use crate::target::{self, MapUse, Mapping, proc_path};
use anyhow::Result;
use foldhash::HashMap;
use indexmap::IndexMap;
use std::cell::LazyCell;

#[derive(Default)]
pub struct Held {
    /// What several of them share is under each.
    pub by_process: HashMap<i32, Vec<Holding>>,
    /// Each thing once, and with the files that the cgroup is charged for.
    pub by_cgroup: Vec<Holding>,
}

/// False for a process that has only a terminal, or the pipes that it was started with. BPF is not
/// worth loading for those, nor worth a warning.
fn has_own_descriptors(pid: i32) -> bool {
    let tid = target::live_thread(pid, 0).unwrap_or(pid);
    let entries = std::fs::read_dir(proc_path(tid, "fd"));
    entries.into_iter().flatten().flatten().any(|entry| {
        let link = std::fs::read_link(entry.path()).unwrap_or_default();
        let link = link.to_string_lossy();
        let is_standard = ["0", "1", "2"].iter().any(|it| entry.file_name() == *it);
        let is_device = ["/dev/null", "/dev/pts/", "/dev/tty"].map(|it| link.starts_with(it));
        !(is_device.contains(&true) || (is_standard && link.starts_with("pipe:")))
    })
}

/// How much of each mapped file is in a process's RSS.
#[derive(Default)]
struct Resident {
    files: HashMap<(Device, u64), u64>,
    /// By their ids.
    segments: HashMap<u64, u64>,
}

impl Resident {
    fn of(pid: i32) -> Option<Self> {
        let tid = target::live_thread(pid, 0)?;
        target::check_map_lock(tid, MapUse::Read).ok()?;
        let text = std::fs::read(proc_path(tid, "smaps")).ok()?;
        let mut resident = Self::default();
        let mut mapping = None;
        let mut bytes = 0;
        for line in text.split(|&byte| byte == b'\n') {
            let field = |name: &[u8]| {
                let value = str::from_utf8(line.strip_prefix(name)?).ok()?;
                Some(value.split_whitespace().next()?.parse::<u64>().ok()? << 10)
            };
            if let Some(next) = Mapping::parse(line) {
                mapping = Some(next);
            } else if let Some(rss) = field(b"Rss:") {
                bytes = rss;
            } else if let Some(copied) = field(b"Anonymous:") {
                resident.add(mapping.as_ref()?, bytes.saturating_sub(copied));
            }
        }
        Some(resident)
    }

    fn add(&mut self, mapping: &Mapping, bytes: u64) -> Option<()> {
        let (major, minor) = str::from_utf8(&mapping.device).ok()?.split_once(':')?;
        let device = Device {
            major: u32::from_str_radix(major, 16).ok()?,
            minor: u32::from_str_radix(minor, 16).ok()?,
        };
        let sum = match mapping.path.starts_with(b"/SYSV") {
            true => self.segments.entry(mapping.inode).or_default(),
            false => self.files.entry((device, mapping.inode)).or_default(),
        };
        *sum += bytes;
        Some(())
    }
}

/// It is read only if it is needed, since that takes as long as the process is large.
type LazyResident = LazyCell<Resident, Box<dyn FnOnce() -> Resident>>;

/// What needs BPF.
struct Inspector<'a> {
    walker: &'a Walker,
    systems: Vec<FileSystem>,
    paths: Paths<'a>,
    buffers: Buffers<'a>,
    descriptors: HashMap<i32, Vec<Descriptor>>,
}

impl<'a> Inspector<'a> {
    fn new(walker: &'a Walker, pids: &[i32]) -> Result<Self> {
        let mut by_pid: HashMap<_, _> = pids.iter().map(|&pid| (pid, Vec::new())).collect();
        for descriptor in descriptors(walker, |pid| by_pid.contains_key(&pid))? {
            by_pid.entry(descriptor.pid).or_default().push(descriptor);
        }
        Ok(Self {
            walker,
            systems: walker.file_systems()?,
            paths: Paths::new(walker, Mounts::everywhere()),
            buffers: Buffers::new(walker)?,
            descriptors: by_pid,
        })
    }

    fn owners(&self, pids: &[i32]) -> IndexMap<u64, Descriptor> {
        buffers::owners(pids.iter().flat_map(|pid| &self.descriptors[pid]))
    }

    fn of_buffers(&mut self, owners: &IndexMap<u64, Descriptor>) -> Result<Vec<Holding>> {
        let mut holdings = self.buffers.holdings(owners)?;
        if owners.values().any(|it| it.kind == DescriptorKind::BpfMap) {
            let maps = self.buffers.of_maps(owners).into_iter();
            holdings.extend(maps.filter(|it| it.holder.pid.is_some()));
        }
        Ok(holdings)
    }

    /// Any other file that it has open would be cached without it too.
    fn of_process(&mut self, pid: i32, resident: &LazyResident) -> Result<Vec<Holding>> {
        let owners = self.owners(&[pid]);
        let mut holdings = self.of_buffers(&owners)?;
        let mut by_system = HashMap::<u64, Vec<u64>>::default();
        for file in owners.values().filter(|it| it.kind == DescriptorKind::File) {
            by_system.entry(file.system).or_default().push(file.object);
        }
        for system in &self.systems {
            let Some(addresses) = by_system.remove(&system.address) else {
                continue;
            };
            let mut files = FileHolders::new(*system, &mut self.paths);
            for address in addresses {
                self.walker.inode(address, |inode| {
                    if !system.is_shared_memory() && !inode.is_deleted() {
                        return Ok(());
                    }
                    let key = (system.device, inode.number());
                    let in_rss = inode.mapped_by().and_then(|_| resident.files.get(&key));
                    let bytes = inode.pages() * procfs::page_size();
                    let outside = bytes.saturating_sub(in_rss.copied().unwrap_or(0));
                    files.add(&inode, outside, Some(pid))
                })?;
            }
            holdings.extend(files.finish()?);
        }
        Ok(holdings)
    }

    fn of_cgroup(&mut self, id: u64, pids: &[i32], segments: &[Segment]) -> Result<Vec<Holding>> {
        let owners = self.owners(pids);
        let mut holdings = self.of_buffers(&owners)?;
        let known = KnownSegments::of(segments);
        for system in &self.systems {
            let mut files = FileHolders::new(*system, &mut self.paths);
            self.walker.inodes(system, false, |inode| {
                let bytes = self.walker.charged_pages(&inode, id)?.0 * procfs::page_size();
                match known.find(&inode) {
                    _ if bytes == 0 => {}
                    Some(segment) => holdings.push(segment.holding(bytes)),
                    None => {
                        let opener = owners.get(&inode.address()).map(|owner| owner.pid);
                        files.add(&inode, bytes, opener)?;
                    }
                }
                Ok(())
            })?;
            holdings.extend(files.finish()?);
        }
        Ok(holdings)
    }
}

fn load_walker(pids: &[i32], has_cgroup: bool, log: &Log) -> Option<Walker> {
    let mut walks = vec![Walks::Descriptors, Walks::Buffers];
    if has_cgroup {
        walks.extend([Walks::Inodes, Walks::Pages]);
    } else if !pids.iter().any(|&pid| has_own_descriptors(pid)) {
        return None;
    }
    let missing = "what is in pipes, sockets, epoll, inotify, BPF maps and most files is left out";
    let warn = |error| warn_without_bpf(missing, &error, log);
    Walker::of_mem_leak(&walks).map_err(warn).ok()
}

/// `cgroup_id` is that of a cgroup of the memory controller, and `pids` are then its members.
pub fn held_by(pids: &[i32], cgroup_id: Option<u64>, log: &Log) -> Result<Held> {
    let walker = load_walker(pids, cgroup_id.is_some(), log);
    let inspector = walker.as_ref().map(|it| Inspector::new(it, pids));
    let mut inspector = inspector.transpose()?;
    let segments = segments(pids.iter().copied());
    let mut held = Held::default();
    for &pid in pids {
        let Some(process) = Process::read(pid) else {
            continue;
        };
        let resident = LazyResident::new(Box::new(move || Resident::of(pid).unwrap_or_default()));
        let of_threads = || [process.page_tables(), process.kernel_stacks()];
        let mut holdings = Vec::from(of_threads());
        holdings.push(process.holding(MemoryKind::Hugetlb, process.hugetlb));
        for segment in segments.iter().filter(|segment| segment.maker == pid) {
            let in_rss = resident.segments.get(&segment.id).copied().unwrap_or(0);
            holdings.push(segment.holding(segment.resident_bytes.saturating_sub(in_rss)));
        }
        if let Some(inspector) = &mut inspector {
            holdings.extend(inspector.of_process(pid, &resident)?);
        } else {
            let in_rss = |file| resident.files.get(&file).copied().unwrap_or(0);
            holdings.extend(open_shared(&[pid], in_rss));
        }
        held.by_process.insert(pid, holdings);
        held.by_cgroup.extend(of_threads());
    }
    if let Some((inspector, id)) = inspector.as_mut().zip(cgroup_id) {
        held.by_cgroup
            .extend(inspector.of_cgroup(id, pids, &segments)?);
    }
    walker.iter().for_each(|it| warn_if_abandoned(it, log));
    Ok(held)
}

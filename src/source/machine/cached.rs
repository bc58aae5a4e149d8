//! What is in the page cache now, by file.

use super::paths::{Paths, text_of};
use super::{Mounts, descriptors, warn_if_abandoned};
use crate::bpf::walks::{DescriptorKind, FileSystem, Inode, Walker, Walks};
use crate::log::Log;
use crate::target;
use crate::text::{counted, human_bytes};
use anyhow::{Context, Result};
use foldhash::{HashMap, HashSet};
use std::path::{Path, PathBuf};

#[derive(serde::Serialize)]
pub struct CachedFile {
    pub path: String,
    /// These two are in pages.
    pub cached: u64,
    pub dirty: u64,
    pub size_bytes: u64,
    pub deleted: bool,
    /// It is in tmpfs, or is shared memory, so the kernel cannot drop its pages.
    pub shared: bool,
}

/// Which files are wanted. Each field that is set narrows it.
#[derive(Default)]
pub struct Scope {
    /// A directory, or one file.
    pub path: Option<PathBuf>,
    /// The files that these have open or mapped.
    pub pids: Option<Vec<i32>>,
    /// The pages that are charged to this cgroup of the memory controller.
    pub cgroup_id: Option<u64>,
}

/// The addresses of the inodes that some processes have open or mapped, by their file systems'.
fn used_by(walker: &Walker, pids: &[i32], log: &Log) -> Result<HashMap<u64, HashSet<u64>>> {
    let pids: HashSet<i32> = pids.iter().copied().collect();
    let mut files = descriptors(walker, |pid| pids.contains(&pid))?;
    for task in walker.tasks()?.iter().filter(|it| pids.contains(&it.pid)) {
        let pid = task.pid;
        let mappings = match target::live_thread(pid, 0).map(target::mappings) {
            Some(Ok(mappings)) => mappings,
            Some(Err(error)) if target::live_thread(pid, 0).is_some() => {
                log.warn(format!(
                    "the files that process {pid} has only mapped are left out ({error}); that \
                     needs root, or CAP_SYS_PTRACE"
                ));
                continue;
            }
            _ => continue,
        };
        for mapping in mappings.iter().filter(|it| !it.path.is_empty()) {
            files.extend(walker.mapped_file(task, mapping.range.start)?);
        }
    }
    let mut by_system = HashMap::<u64, HashSet<u64>>::default();
    for file in files.iter().filter(|it| it.kind == DescriptorKind::File) {
        by_system
            .entry(file.system)
            .or_default()
            .insert(file.object);
    }
    Ok(by_system)
}

/// The mounts to look through, and the only path that is wanted if `path` is not a directory.
fn mounts_for(path: &Path) -> Result<(Mounts, Option<String>)> {
    if path.metadata()?.is_dir() {
        return Ok((Mounts::under(&std::path::absolute(path)?)?, None));
    }
    let mut path = std::path::absolute(path)?;
    if path.is_symlink() {
        path = path.canonicalize()?;
    }
    let mounts = Mounts::under(path.parent().unwrap_or(&path))?;
    Ok((mounts, Some(text_of(&path))))
}

struct Listing<'a> {
    walker: &'a Walker,
    scope: &'a Scope,
    paths: Paths<'a>,
    only: Option<String>,
    files: Vec<CachedFile>,
    /// The files that may be under `scope.path`, but whose names the kernel has forgotten.
    nameless_files: u64,
    nameless_pages: u64,
}

impl Listing<'_> {
    fn add(&mut self, system: &FileSystem, inode: &Inode<'_>) -> Result<()> {
        let path = match self.scope.path {
            Some(_) => self.paths.mounted(system, inode)?,
            None => Some(self.paths.of(system, inode)?),
        };
        // A file system has inodes of its own that never had names, and is done with deleted ones.
        if path.is_none() && !inode.has_name() && !inode.is_deleted() && inode.size() > 0 {
            self.nameless_files += 1;
            self.nameless_pages += inode.pages();
        }
        let is_wanted = |path: &String| self.only.as_ref().is_none_or(|only| only == path);
        let Some(path) = path.filter(is_wanted) else {
            return Ok(());
        };
        let (cached, dirty) = match self.scope.cgroup_id {
            Some(id) => self.walker.charged_pages(inode, id)?,
            None => (inode.pages(), self.walker.dirty_pages(inode)?),
        };
        if cached > 0 {
            self.files.push(CachedFile {
                path,
                cached,
                dirty: dirty.min(cached),
                size_bytes: inode.size(),
                deleted: inode.is_deleted(),
                shared: system.is_shared_memory(),
            });
        }
        Ok(())
    }
}

/// In no order.
pub fn cached_files(scope: &Scope, log: &Log) -> Result<Vec<CachedFile>> {
    let (mounts, only) = match &scope.path {
        Some(path) => {
            mounts_for(path).with_context(|| format!("cannot list {}", path.display()))?
        }
        None => (Mounts::everywhere(), None),
    };
    let walker = &Walker::of_mmfilepage(match scope.pids {
        Some(_) => &[Walks::Descriptors, Walks::Mappings, Walks::Pages],
        None => &[Walks::Inodes, Walks::Pages],
    })?;
    let used = scope.pids.as_ref().map(|pids| used_by(walker, pids, log));
    let used = used.transpose()?;
    let mut listing = Listing {
        walker,
        scope,
        paths: Paths::new(walker, mounts),
        only,
        files: Vec::new(),
        nameless_files: 0,
        nameless_pages: 0,
    };
    for system in walker.file_systems()? {
        if scope.path.is_some() && !listing.paths.mounts().has(system.device) {
            continue;
        }
        let mut add = |inode: Inode<'_>| listing.add(&system, &inode);
        match &used {
            None => walker.inodes(&system, false, add)?,
            Some(used) => {
                for &address in used.get(&system.address).into_iter().flatten() {
                    walker.inode(address, &mut add)?;
                }
            }
        }
    }
    let found: u64 = listing.files.iter().map(|file| file.cached).sum();
    if listing.nameless_pages > found / 100 {
        log.warn(format!(
            "the kernel has forgotten the names of {} with {} cached, which may be under this \
             path; leave it out to list them by inode, or look them up first, as `du` does",
            counted(listing.nameless_files, "file"),
            human_bytes(listing.nameless_pages * procfs::page_size())
        ));
    }
    warn_if_abandoned(walker, log);
    Ok(listing.files)
}

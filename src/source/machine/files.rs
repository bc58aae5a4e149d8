//! Turns the files that a walk finds into holders. A large file is one, and small ones are added up
//! by their directories.

use super::paths::{Paths, in_directory};
use super::processes::comm_of;
use super::segments::Segment;
use crate::analysis::machine::{Tally, WORTH_LISTING, roll_up};
use crate::bpf::walks::{FileSystem, Inode, Sums};
use crate::model::{HeldAs, Holding, MachineHolder, MemoryKind, Pool};
use crate::text::counted;
use anyhow::Result;
use foldhash::HashMap;
use std::path::PathBuf;

/// Files that are the same in all this make one holder, as a program's many memfds do.
#[derive(PartialEq, Eq, Hash)]
struct Likeness {
    kind: HeldAs,
    name: String,
    pid: Option<i32>,
}

/// What one file system has.
pub struct FileHolders<'a, 'walker> {
    system: FileSystem,
    paths: &'a mut Paths<'walker>,
    listed: HashMap<Likeness, Tally>,
    /// These two are by the directory's dentry. None is for files that have no name.
    small: HashMap<Option<u64>, Tally>,
    negative: HashMap<Option<u64>, Tally>,
    long_names: Tally,
}

/// The segments that `/proc` has told of, by their ids and sizes.
pub struct KnownSegments<'a>(HashMap<(u64, u64), &'a Segment>);

impl<'a> KnownSegments<'a> {
    pub fn of(segments: &'a [Segment]) -> Self {
        Self(segments.iter().map(|it| ((it.id, it.size), it)).collect())
    }

    pub fn find(&self, inode: &Inode<'_>) -> Option<&'a Segment> {
        let is_segment = inode.name.starts_with(b"SYSV") && inode.parent().is_none();
        let key = is_segment.then(|| (inode.number(), inode.size()))?;
        self.0.get(&key).copied()
    }
}

/// The size of one in its cache, on every 64-bit kernel that is not built for debugging.
pub const DENTRY_BYTES: u64 = 192;

impl<'a, 'walker> FileHolders<'a, 'walker> {
    pub fn new(system: FileSystem, paths: &'a mut Paths<'walker>) -> Self {
        Self {
            system,
            paths,
            listed: HashMap::default(),
            small: HashMap::default(),
            negative: HashMap::default(),
            long_names: Tally::default(),
        }
    }

    /// `opener` is a process that has it open.
    pub fn add(&mut self, inode: &Inode<'_>, bytes: u64, opener: Option<i32>) -> Result<()> {
        let tally = Tally { count: 1, bytes };
        let is_shared = self.system.is_shared_memory();
        let is_large = bytes >= WORTH_LISTING;
        let kind = match inode.parent() {
            None if is_shared => HeldAs::Nameless,
            _ if inode.is_deleted() => HeldAs::DeletedFile,
            _ => HeldAs::File,
        };
        // Nearly every process maps the C library, and none of them is why it is cached.
        let mapper = inode
            .mapped_by()
            .filter(|_| is_shared || inode.is_deleted());
        let pid = opener.or(mapper);
        let name = match (kind, inode.parent()) {
            _ if is_large || kind == HeldAs::Nameless => self.paths.of(&self.system, inode)?,
            (HeldAs::DeletedFile, Some(parent)) if pid.is_some() => {
                in_directory(&self.show(parent)?.unwrap_or_default(), b"*")
            }
            (_, parent) => {
                *self.small.entry(parent).or_default() += tally;
                return Ok(());
            }
        };
        *self.listed.entry(Likeness { kind, name, pid }).or_default() += tally;
        Ok(())
    }

    pub fn add_negative(&mut self, directory: u64, found: Sums) {
        if found.count > 0 {
            let tally = Tally {
                count: found.count,
                bytes: found.count * DENTRY_BYTES + found.amount,
            };
            self.negative.insert(Some(directory), tally);
        }
        if found.amount > 0 {
            self.long_names += Tally {
                count: found.count,
                bytes: found.amount,
            };
        }
    }

    fn show(&mut self, directory: u64) -> Result<Option<String>> {
        let inside = self.paths.directory(&self.system, directory)?.inside;
        Ok(inside.map(|inside| self.paths.show(&self.system, &inside)))
    }

    fn by_directory(&mut self, found: HashMap<Option<u64>, Tally>) -> Result<Vec<(String, Tally)>> {
        let mut directories = Vec::new();
        for (dentry, tally) in found {
            let directory = dentry.map(|it| self.paths.directory(&self.system, it));
            let inside = directory.transpose()?.and_then(|it| it.inside);
            directories.push((inside.as_deref().map_or("/".into(), PathBuf::from), tally));
        }
        let kept = roll_up(directories, WORTH_LISTING).into_iter();
        Ok(kept
            .map(|(inside, tally)| (self.paths.show(&self.system, &inside), tally))
            .collect())
    }

    fn holding(&self, likeness: Likeness, tally: Tally) -> Holding {
        let Likeness { kind, name, pid } = likeness;
        let is_shared = self.system.is_shared_memory();
        let is_several = tally.count > 1 || kind == HeldAs::SmallFiles;
        let holder = MachineHolder {
            pid,
            comm: pid.and_then(comm_of),
            reclaimable: !is_shared && !self.system.pins_its_pages(),
            detail: is_several.then(|| counted(tally.count, "file")),
            ..MachineHolder::new(kind, name, tally.bytes)
        };
        match is_shared {
            true => Holding::new(MemoryKind::Shared, holder),
            false => Holding::new(MemoryKind::PageCache, holder),
        }
    }

    pub fn finish(mut self) -> Result<Vec<Holding>> {
        let mut listed = std::mem::take(&mut self.listed);
        let small = std::mem::take(&mut self.small);
        for (name, tally) in self.by_directory(small)? {
            let kind = HeldAs::SmallFiles;
            let pid = None;
            *listed.entry(Likeness { kind, name, pid }).or_default() += tally;
        }
        let files = listed.into_iter();
        let mut holdings: Vec<_> = files.map(|(it, tally)| self.holding(it, tally)).collect();

        let negative = std::mem::take(&mut self.negative);
        let name_bytes = self.long_names.bytes / self.long_names.count.max(1);
        for (name, tally) in self.by_directory(negative)? {
            let dentries = tally.count * DENTRY_BYTES;
            let holder = MachineHolder {
                reclaimable: true,
                detail: Some(counted(tally.count, "name")),
                ..MachineHolder::new(HeldAs::NegativeDentries, name, tally.bytes)
            };
            holdings.push(Holding {
                part: MemoryKind::Slab,
                holder,
                drawn: vec![
                    (Pool::Cache("dentry"), dentries),
                    (Pool::Kmalloc(name_bytes), tally.bytes - dentries),
                ],
            });
        }
        Ok(holdings)
    }
}

//! The walks of file systems, inodes, dentries and pages.

use super::{Sums, Walker};
use crate::bpf::from_bytes;
use crate::bpf::types::{found_inode, found_super, inode_flag};
use anyhow::Result;
use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

impl Device {
    /// From the form that it has inside the kernel.
    fn of(number: u32) -> Self {
        Self {
            major: number >> 20,
            minor: number & 0xf_ffff,
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.major, self.minor)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileSystem {
    pub address: u64,
    pub device: Device,
    magic: u32,
}

impl FileSystem {
    /// tmpfs, which also has memfds, System V's segments and anonymous shared memory.
    pub fn is_shared_memory(&self) -> bool {
        self.magic == 0x0102_1994
    }

    /// ramfs and memfd_secret, whose pages count as page cache but have nowhere else to go.
    pub fn pins_its_pages(&self) -> bool {
        [0x8584_58f6, 0x5345_434d].contains(&self.magic)
    }

    /// The pages of hugetlbfs come from a pool of their own.
    fn has_cached_pages(&self) -> bool {
        self.magic != 0x9584_58f6
    }
}

/// The addresses are only for giving back to the walker.
#[derive(Clone, Copy)]
pub struct Inode<'a> {
    found: found_inode,
    /// Without its directory's.
    pub name: &'a [u8],
}

fn if_not_null(address: u64) -> Option<u64> {
    (address != 0).then_some(address)
}

impl Inode<'_> {
    fn has(&self, flag: inode_flag) -> bool {
        u32::from(self.found.flags) & flag.0 != 0
    }

    pub fn address(&self) -> u64 {
        self.found.address
    }

    pub fn number(&self) -> u64 {
        self.found.number
    }

    pub fn size(&self) -> u64 {
        self.found.size
    }

    pub fn pages(&self) -> u64 {
        self.found.pages
    }

    pub fn is_deleted(&self) -> bool {
        self.has(inode_flag::INODE_DELETED)
    }

    pub fn may_be_dirty(&self) -> bool {
        self.has(inode_flag::INODE_MAY_BE_DIRTY)
    }

    /// Set if these are a disk's own pages, such as a file system's metadata.
    pub fn block_device(&self) -> Option<Device> {
        self.has(inode_flag::INODE_BLOCK_DEVICE)
            .then(|| Device::of(self.found.number as u32))
    }

    /// Its dentry, if it is a directory that was asked for as such. Nothing else is known of it.
    pub fn as_directory(&self) -> Option<u64> {
        self.has(inode_flag::INODE_DIRECTORY)
            .then_some(self.found.dentry)
    }

    /// The kernel may keep a file's pages longer than its name.
    pub fn has_name(&self) -> bool {
        self.found.dentry != 0
    }

    /// The dentry of its directory.
    pub fn parent(&self) -> Option<u64> {
        if_not_null(self.found.parent)
    }

    /// The dentry of another hard link to it.
    pub fn next_link(&self) -> Option<u64> {
        if_not_null(self.found.next_link)
    }

    pub fn mapped_by(&self) -> Option<i32> {
        (self.found.mapped_by != 0).then_some(self.found.mapped_by as i32)
    }
}

fn inodes_in(mut records: &[u8]) -> impl Iterator<Item = Inode<'_>> {
    std::iter::from_fn(move || {
        let found: found_inode = from_bytes(records.split_off(..size_of::<found_inode>())?);
        let name = records.split_off(..usize::from(found.name_length))?;
        Some(Inode { found, name })
    })
}

impl Walker {
    /// All that can have pages in the page cache, whether or not they are mounted anywhere.
    pub fn file_systems(&self) -> Result<Vec<FileSystem>> {
        let found = self.collect::<found_super>("walk_supers", 0, 0)?;
        let all = found.iter().map(|found| FileSystem {
            address: found.address,
            device: Device::of(found.device),
            magic: found.magic,
        });
        Ok(all.filter(FileSystem::has_cached_pages).collect())
    }

    fn each_inode(
        &self,
        program: &str,
        subject: u64,
        detail: u64,
        mut each: impl FnMut(Inode<'_>) -> Result<()>,
    ) -> Result<()> {
        let each = |records: &[u8]| inodes_in(records).try_for_each(&mut each);
        self.walk(program, subject, detail, each).map(drop)
    }

    /// Those that have pages in memory.
    pub fn inodes(
        &self,
        system: &FileSystem,
        with_directories: bool,
        each: impl FnMut(Inode<'_>) -> Result<()>,
    ) -> Result<()> {
        self.each_inode("walk_inodes", system.address, with_directories.into(), each)
    }

    /// `found` is not called if it has no pages any more.
    pub fn inode(&self, address: u64, found: impl FnMut(Inode<'_>) -> Result<()>) -> Result<()> {
        self.each_inode("describe_inode", address, 0, found)
    }

    /// `found` gets only the names and addresses, and is not called if the dentry has gone.
    pub fn dentry(
        &self,
        system: &FileSystem,
        address: u64,
        found: impl FnMut(Inode<'_>) -> Result<()>,
    ) -> Result<()> {
        self.each_inode("describe_dentry", address, system.address, found)
    }

    pub fn dirty_pages(&self, inode: &Inode<'_>) -> Result<u64> {
        if !inode.may_be_dirty() {
            return Ok(0);
        }
        Ok(self.add_up("count_pages", inode.address(), 0)?.amount)
    }

    /// The pages that are charged to a memory cgroup or to one under it, and those of them that are
    /// dirty.
    pub fn charged_pages(&self, inode: &Inode<'_>, cgroup_id: u64) -> Result<(u64, u64)> {
        let sums = self.add_up("count_pages", inode.address(), cgroup_id)?;
        // tmpfs calls its pages dirty, but has nowhere to write them, and marks none.
        let dirty = if inode.may_be_dirty() { sums.amount } else { 0 };
        Ok((sums.count, dirty))
    }

    /// Their number, and the bytes of the names that are too long for a dentry.
    pub fn negative_dentries(&self, directory: u64) -> Result<Sums> {
        self.add_up("count_negative", directory, 0)
    }
}

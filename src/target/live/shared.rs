//! Reads shared memory through its file. A page can hold data and not be in this process's page
//! tables, as after a fork. To read it through the process would make that bigger, and would fill
//! every hole with a new page.

use crate::image::{self, SharedMemory};
use crate::target::open_mapped;
use nix::sys::statfs::{HUGETLBFS_MAGIC, TMPFS_MAGIC, fstatfs};
use nix::unistd::{Whence, lseek};
use procfs::process::MemoryMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// More of a file on disk, such as a database, would take too long to read.
const MOST_FROM_DISK: u64 = 16 << 20;

pub struct SharedFile {
    file: File,
    addresses: Range<u64>,
    offset: u64,
}

impl SharedFile {
    /// None for a device. The error says why only the resident pages of other memory can be read.
    pub fn of(tid: i32, mapping: &MemoryMap) -> Result<Option<Self>, &'static str> {
        let (start, end) = mapping.address;
        let file = match open_mapped(tid, &(start..end)) {
            Ok(file) => file.into_plain(),
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                return Err(
                    "only the resident part of its shared memory can be read without \
                     CAP_CHECKPOINT_RESTORE",
                );
            }
            Err(_) => return Ok(None),
        };
        let is_memory = fstatfs(&file)
            .is_ok_and(|it| [TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&it.filesystem_type()));
        let shared = Self {
            file,
            addresses: start..end,
            offset: mapping.offset,
        };
        let bytes: u64 = shared.runs().iter().map(|run| run.end - run.start).sum();
        if !is_memory && bytes > MOST_FROM_DISK.max(image::field(mapping, "Rss")) {
            return Err(
                "it has a large file mapped for writing, of which only the resident pages are read",
            );
        }
        Ok(Some(shared))
    }
}

impl SharedMemory for SharedFile {
    fn runs(&self) -> Vec<Range<u64>> {
        let seek = |from: u64, whence| {
            lseek(&self.file, from as i64, whence)
                .ok()
                .map(|offset| offset as u64)
        };
        let page_size = procfs::page_size();
        let end = self.offset + (self.addresses.end - self.addresses.start);
        let mut runs = Vec::new();
        let mut done = self.offset;
        while let Some(data) = seek(done, Whence::SeekData).filter(|&data| data < end) {
            done = seek(data, Whence::SeekHole)
                .unwrap_or(end)
                .max(data + 1)
                .next_multiple_of(page_size)
                .min(end);
            let address = |offset: u64| self.addresses.start + (offset - self.offset);
            runs.push(address(data - data % page_size)..address(done));
        }
        runs
    }

    /// What lies beyond the end of the file is zero.
    fn read(&self, address: u64, mut bytes: &mut [u8]) -> std::io::Result<()> {
        let mut offset = address - self.addresses.start + self.offset;
        while !bytes.is_empty() {
            let read = self.file.read_at(bytes, offset)?;
            if read == 0 {
                break;
            }
            bytes = &mut bytes[read..];
            offset += read as u64;
        }
        bytes.fill(0);
        Ok(())
    }
}

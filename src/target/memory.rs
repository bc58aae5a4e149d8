//! Reads another process's memory.

use super::proc_path;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use std::fs::File;
use std::io::{IoSliceMut, Result};
use std::os::unix::fs::FileExt;

pub struct Memory {
    thread: Pid,
    file: File,
}

impl Memory {
    pub fn of(tid: i32) -> Result<Self> {
        Ok(Self { thread: Pid::from_raw(tid), file: File::open(proc_path(tid, "mem"))? })
    }

    /// For large reads of a paused process. What cannot be read is zero.
    pub fn read_or_zero(&self, address: u64, bytes: &mut [u8]) {
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        let done = process_vm_readv(self.thread, &mut [IoSliceMut::new(bytes)], &remote).unwrap_or(0);
        // The file is slower, but also reads pages that are protected.
        let page_size = procfs::page_size() as usize;
        for (page, at) in bytes[done..].chunks_mut(page_size).zip((address + done as u64..).step_by(page_size)) {
            if self.file.read_exact_at(page, at).is_err() {
                page.fill(0);
            }
        }
    }
}

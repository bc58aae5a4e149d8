//! Reads and writes another process's memory.

use super::map_lock::{by_deputy, is_impatient};
use super::proc_path;
use foldhash::HashMap;
use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use nix::unistd::Pid;
use std::fs::File;
use std::io::{ErrorKind, IoSlice, Result};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

pub struct Memory {
    thread: Pid,
    file: Arc<File>,
}

impl Memory {
    pub fn of(tid: i32) -> Result<Self> {
        Ok(Self {
            thread: Pid::from_raw(tid),
            file: File::open(proc_path(tid, "mem"))?.into(),
        })
    }

    pub fn writable(tid: i32) -> Result<Self> {
        let file = File::options()
            .read(true)
            .write(true)
            .open(proc_path(tid, "mem"))?;
        Ok(Self {
            thread: Pid::from_raw(tid),
            file: file.into(),
        })
    }

    /// This and `write` go to the address space that was opened, even after an exec. They ignore a
    /// page's protection, but on some kernels only for the process that is the thread's tracer.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        if !is_impatient() {
            return self.file.read_exact_at(bytes, address);
        }
        let file = self.file.clone();
        let mut buffer = vec![0; bytes.len()];
        let read = move || file.read_exact_at(&mut buffer, address).map(|()| buffer);
        bytes.copy_from_slice(&by_deputy(self.thread.as_raw(), read)?);
        Ok(())
    }

    /// The bytes at each address that can be read, given their number. It takes the deputy one turn,
    /// and each turn costs far more than a read.
    pub fn read_each(&self, places: Vec<(u64, usize)>) -> HashMap<u64, Vec<u8>> {
        let file = self.file.clone();
        let read = move |(address, length)| {
            let mut bytes = vec![0; length];
            file.read_exact_at(&mut bytes, address).ok()?;
            Some((address, bytes))
        };
        let read_all = move || places.into_iter().filter_map(read).collect();
        if !is_impatient() {
            return read_all();
        }
        by_deputy(self.thread.as_raw(), move || Ok(read_all())).unwrap_or_default()
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        if !is_impatient() {
            return self.file.write_all_at(bytes, address);
        }
        let file = self.file.clone();
        let bytes = bytes.to_vec();
        by_deputy(self.thread.as_raw(), move || {
            file.write_all_at(&bytes, address)
        })
    }

    pub fn has(&self, address: u64, expected: &[u8]) -> bool {
        let mut bytes = vec![0; expected.len()];
        self.read(address, &mut bytes).is_ok() && bytes == expected
    }

    pub fn words(&self, address: u64, count: usize) -> Result<Vec<u64>> {
        let mut bytes = vec![0; 8 * count];
        self.read(address, &mut bytes)?;
        Ok(bytes
            .as_chunks()
            .0
            .iter()
            .map(|&word| u64::from_ne_bytes(word))
            .collect())
    }

    /// Writes only as much as the process itself could.
    pub fn write_as_its_own(&self, address: u64, bytes: &[u8]) -> nix::Result<usize> {
        process_vm_writev(
            self.thread,
            &[IoSlice::new(bytes)],
            &[RemoteIoVec {
                base: address as usize,
                len: bytes.len(),
            }],
        )
    }
}

impl crate::image::Memory for Memory {
    /// process_vm_readv would be faster, but it pins the pages, and so gives the process its own
    /// copy of each that it still shares with its parent. That would multiply the memory of a
    /// server with many workers.
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        let mut done = 0;
        while done < bytes.len() {
            match self.file.read_at(&mut bytes[done..], address + done as u64) {
                Ok(count @ 1..) => done += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => break,
            }
        }
        done
    }
}

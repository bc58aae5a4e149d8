//! Gets the ptracer its own descriptor for a file that a held thread is waiting on.

use crate::target::proc_path;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::cell::Cell;
use std::fs::{File, Metadata, OpenOptions};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::PathBuf;

/// Those of one thread.
pub struct Descriptors {
    pid: i32,
    tid: i32,
    /// One that the thread has lent, with its number there.
    pub lent: Option<(u64, File)>,
    /// A blocking socket that was asked for, and can be had only as a loan.
    pub missing: Cell<Option<u64>>,
}

impl Descriptors {
    pub fn of(pid: i32, tid: i32) -> Self {
        Self {
            pid,
            tid,
            lent: None,
            missing: Cell::new(None),
        }
    }

    pub fn copy(&self, descriptor: u64) -> Option<File> {
        if let Some((_, file)) = self.lent.as_ref().filter(|it| it.0 == descriptor) {
            return file.try_clone().ok();
        }
        let copy = self.copy_by_pidfd(descriptor);
        if copy.is_none() && self.is_blocking_socket(descriptor) == Some(true) {
            self.missing.set(Some(descriptor));
        }
        copy
    }

    /// Docker's default profile forbids this.
    fn copy_by_pidfd(&self, descriptor: u64) -> Option<File> {
        // SAFETY: no pointers, and each descriptor returned is new.
        unsafe {
            let own = |result: i64| (result >= 0).then(|| File::from_raw_fd(result as i32));
            let process = own(libc::syscall(libc::SYS_pidfd_open, self.pid, 0))?;
            own(libc::syscall(
                libc::SYS_pidfd_getfd,
                process.as_raw_fd(),
                descriptor as i32,
                0,
            ))
        }
    }

    /// A pipe that is written to needs no copy, since it can be opened anew.
    pub fn reopen_pipe(&self, descriptor: u64) -> Option<File> {
        if !self.metadata(descriptor)?.file_type().is_fifo() {
            return None;
        }
        let flags = self.flags(descriptor)?;
        let file = OpenOptions::new()
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(self.path("fd", descriptor))
            .ok()?;
        fcntl(&file, FcntlArg::F_SETFL(flags)).ok()?;
        Some(file)
    }

    pub fn metadata(&self, descriptor: u64) -> Option<Metadata> {
        self.path("fd", descriptor).metadata().ok()
    }

    fn is_blocking_socket(&self, descriptor: u64) -> Option<bool> {
        let is_socket = self.metadata(descriptor)?.file_type().is_socket();
        Some(is_socket && !self.flags(descriptor)?.contains(OFlag::O_NONBLOCK))
    }

    fn flags(&self, descriptor: u64) -> Option<OFlag> {
        let facts = std::fs::read_to_string(self.path("fdinfo", descriptor)).ok()?;
        let flags = facts.lines().find_map(|line| line.strip_prefix("flags:"))?;
        let flags = i32::from_str_radix(flags.trim(), 8).ok()?;
        Some(OFlag::from_bits_truncate(flags))
    }

    fn path(&self, folder: &str, descriptor: u64) -> PathBuf {
        proc_path(self.tid, &format!("{folder}/{}", descriptor as i32))
    }
}

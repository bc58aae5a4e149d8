//! Gets the ptracer its own descriptor for a file that a held thread is waiting on.

use crate::target::proc_path;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::cell::Cell;
use std::fs::{File, FileType, Metadata};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// For writing. None unless it is a pipe, or the side of a pseudo-terminal that programs use. To open
/// any other device could act on it, or give another of its kind.
pub fn open_without_blocking(path: &Path) -> Option<File> {
    const PSEUDO_TERMINALS: RangeInclusive<u32> = 136..=143;
    let metadata = path.metadata().ok()?;
    let kind = metadata.file_type();
    let is_terminal =
        kind.is_char_device() && PSEUDO_TERMINALS.contains(&libc::major(metadata.rdev()));
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let open = || File::options().write(true).custom_flags(flags).open(path);
    (kind.is_fifo() || is_terminal).then(open)?.ok()
}

/// Those of one thread.
pub struct Descriptors {
    pid: i32,
    tid: i32,
    /// One that the thread has lent, with its number there.
    pub lent: Option<(u64, File)>,
    /// A blocking socket or device that was asked for, and can be had only as a loan.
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
        if copy.is_none() {
            self.note_missing(descriptor, FileType::is_socket);
        }
        copy
    }

    /// The same for a call that has been cut short, which may be a write to a terminal.
    pub fn copy_for_transfer(&self, descriptor: u64) -> Option<File> {
        let copy = self.copy(descriptor);
        let file = copy.or_else(|| self.reopen_for_writing(descriptor));
        if file.is_none() {
            self.note_missing(descriptor, FileType::is_char_device);
        }
        file
    }

    fn note_missing(&self, descriptor: u64, is_of_kind: fn(&FileType) -> bool) {
        let kind = self.metadata(descriptor).map(|it| it.file_type());
        let is_blocking = |flags: OFlag| !flags.contains(OFlag::O_NONBLOCK);
        if kind.as_ref().is_some_and(is_of_kind) && self.flags(descriptor).is_some_and(is_blocking)
        {
            self.missing.set(Some(descriptor));
        }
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

    /// A pipe or a terminal that is written to needs no copy, since it can be opened anew.
    fn reopen_for_writing(&self, descriptor: u64) -> Option<File> {
        let flags = self.flags(descriptor)?;
        let file = open_without_blocking(&self.path("fd", descriptor))?;
        fcntl(&file, FcntlArg::F_SETFL(flags)).ok()?;
        Some(file)
    }

    pub fn metadata(&self, descriptor: u64) -> Option<Metadata> {
        self.path("fd", descriptor).metadata().ok()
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

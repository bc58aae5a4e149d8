//! Opens files by paths that the target chose, without leaving its root or blocking.

mod answers;
mod kept;

pub use answers::{
    close_channels, has_server, is_on_disk, leave_closing_to_child, leave_links_to_child,
};
pub use kept::KeptFile;

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sys::stat::Mode;
use nix::sys::statfs::{self, fstatfs};
use std::ffi::CString;
use std::fs::{File, OpenOptions};
use std::io::{Error, Result};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// A directory that stands for `/`. It stays usable after its process has gone.
#[derive(Debug)]
pub struct Root(File);

/// Opens it only for its path, which asks its file system for nothing more.
pub fn locate(path: &Path) -> Result<File> {
    OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_PATH)
        .open(path)
}

impl Root {
    pub fn at(path: impl AsRef<Path>) -> Result<Self> {
        locate(path.as_ref()).map(Self)
    }

    pub fn identity(&self) -> Result<(u64, u64)> {
        answers::identity(&self.0)
    }

    pub fn open(&self, path: impl AsRef<Path>) -> Result<KeptFile> {
        let path = CString::new(path.as_ref().as_os_str().as_bytes())?;
        let walk = |more: ResolveFlag| {
            let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
            let how = OpenHow::new()
                .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
                .resolve(resolve | more);
            openat2(&self.0, path.as_c_str(), how)
        };
        // Most walks need only what the kernel has cached, and so ask no file system.
        let mut found = walk(ResolveFlag::from_bits_retain(libc::RESOLVE_CACHED));
        // A rename or mount anywhere during a walk through ".." asks for another try too.
        for _ in 0..8 {
            if matches!(found, Err(nix::Error::EAGAIN)) {
                found = answers::ask_along_path(&self.0, || walk(ResolveFlag::empty()))?;
            }
        }
        reopen(found?.into())
    }
}

/// For a path that the kernel chose, which leads straight to a file of a target's.
pub fn open_kept(path: impl AsRef<Path>) -> Result<KeptFile> {
    reopen(locate(path.as_ref())?)
}

/// For a path that the user chose.
pub fn open_regular(path: impl AsRef<Path>) -> Result<File> {
    open_kept(path).map(KeptFile::into_plain)
}

/// Opening a FIFO blocks, opening a device acts on it, and a pseudo-file may do either.
pub fn reopen(located: File) -> Result<KeptFile> {
    let pseudo = [
        statfs::PROC_SUPER_MAGIC,
        statfs::SYSFS_MAGIC,
        statfs::DEBUGFS_MAGIC,
        statfs::TRACEFS_MAGIC,
    ];
    let path = CString::new(format!("/proc/self/fd/{}", located.as_raw_fd()))?;
    // O_NONBLOCK: do not wait for the holder of a lease.
    let flags = OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    let located = KeptFile::from(located);
    let opened = located.ask(|located| {
        if !located.metadata()?.is_file() || pseudo.contains(&fstatfs(located)?.filesystem_type()) {
            return Ok(None);
        }
        Ok(Some(File::from(open(
            path.as_c_str(),
            flags,
            Mode::empty(),
        )?)))
    });
    // It is open only for its path, so to close it asks nobody.
    drop(located.into_plain());
    Ok(opened?
        .ok_or_else(|| Error::other("not a regular file"))?
        .into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::read_to_string;
    use std::os::unix::fs::symlink;

    #[test]
    fn links_stay_inside_the_root_and_fifos_are_refused() {
        let outside = tempfile::tempdir().unwrap();
        let inside = outside.path().join("root");
        std::fs::create_dir(&inside).unwrap();
        std::fs::write(outside.path().join("secret"), "outside").unwrap();
        std::fs::write(inside.join("secret"), "inside").unwrap();
        symlink("../secret", inside.join("up")).unwrap();
        symlink(outside.path().join("secret"), inside.join("absolute")).unwrap();
        nix::unistd::mkfifo(&inside.join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();

        let root = Root::at(&inside).unwrap();
        assert_eq!(
            read_to_string(&root.open("/up").unwrap()).unwrap(),
            "inside"
        );
        assert!(root.open("/absolute").is_err());
        assert_eq!(
            root.open("/fifo").err().unwrap().to_string(),
            "not a regular file"
        );
        assert!(Root::at("/").unwrap().open("/proc/version").is_err());
    }
}

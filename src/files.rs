//! Opens files by paths that the target chose, without leaving its root or blocking.

mod answers;

pub use answers::{KeptFile, is_on_disk, leave_closing_to_child};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::statfs::{self, fstatfs};
use std::fs::{File, OpenOptions};
use std::io::{Error, Result};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

/// A directory that stands for `/`. It stays usable after its process has gone.
#[derive(Debug)]
pub struct Root(File);

fn locate(path: &Path) -> Result<File> {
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
        self.0
            .metadata()
            .map(|metadata| (metadata.dev(), metadata.ino()))
    }

    pub fn open(&self, path: impl AsRef<Path>) -> Result<File> {
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
        // A rename or mount anywhere during a walk through ".." asks for another try.
        let mut tries = std::iter::repeat_with(|| openat2(&self.0, path.as_ref(), how)).take(8);
        let found = tries.find(|result| !matches!(result, Err(nix::Error::EAGAIN)));
        reopen(&found.unwrap_or(Err(nix::Error::EAGAIN))?.into())
    }
}

/// For a path that the user or the kernel chose.
pub fn open_regular(path: impl AsRef<Path>) -> Result<File> {
    reopen(&locate(path.as_ref())?)
}

/// Opening a FIFO blocks, opening a device acts on it, and a pseudo-file may do either.
fn reopen(located: &File) -> Result<File> {
    let pseudo = [
        statfs::PROC_SUPER_MAGIC,
        statfs::SYSFS_MAGIC,
        statfs::DEBUGFS_MAGIC,
        statfs::TRACEFS_MAGIC,
    ];
    answers::check(located)?;
    if !located.metadata()?.is_file() || pseudo.contains(&fstatfs(located)?.filesystem_type()) {
        return Err(Error::other("not a regular file"));
    }
    // O_NONBLOCK: do not wait for the holder of a lease.
    OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(format!("/proc/self/fd/{}", located.as_raw_fd()))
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
        assert_eq!(read_to_string(root.open("/up").unwrap()).unwrap(), "inside");
        assert!(root.open("/absolute").is_err());
        assert_eq!(
            root.open("/fifo").unwrap_err().to_string(),
            "not a regular file"
        );
        assert!(Root::at("/").unwrap().open("/proc/version").is_err());
    }
}

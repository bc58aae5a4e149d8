//! Completes the path of a file that the page cache knows only within its file system.

use crate::model::SeenFile;
use crate::text::from_bytes;
use foldhash::HashMap;
use std::path::{Path, PathBuf};

/// A directory of a file system, and where it is mounted.
struct Mount {
    /// From the top of the file system.
    root: PathBuf,
    mount_point: PathBuf,
}

#[derive(Default)]
pub struct Mounts {
    /// By `MAJOR:MINOR`. A device's mounts are read when its first file is seen.
    by_device: HashMap<String, Vec<Mount>>,
}

/// mountinfo writes a few characters in octal.
fn unescape(path: &str) -> PathBuf {
    // The backslash comes last, so that it cannot become the start of another escape.
    path.replace("\\040", " ")
        .replace("\\011", "\t")
        .replace("\\012", "\n")
        .replace("\\134", "\\")
        .into()
}

fn mounts_of(device: &str) -> Vec<Mount> {
    let list = from_bytes(&std::fs::read("/proc/self/mountinfo").unwrap_or_default());
    list.lines()
        .filter_map(|line| procfs::process::MountInfo::from_line(line).ok())
        .filter(|mount| mount.majmin == device)
        .map(|mount| Mount {
            root: unescape(&mount.root),
            mount_point: unescape(&mount.mount_point.to_string_lossy()),
        })
        .collect()
}

impl Mounts {
    pub fn path_of(&mut self, file: &SeenFile) -> String {
        let (major, minor) = file.device;
        let device = format!("{major}:{minor}");
        let path_on_device = from_bytes(&file.path);
        if path_on_device.is_empty() {
            return format!("[inode {} on device {device}]", file.inode);
        }
        let mounts = self
            .by_device
            .entry(device.clone())
            .or_insert_with(|| mounts_of(&device));
        for mount in mounts {
            if let Ok(below_root) = Path::new(&path_on_device).strip_prefix(&mount.root) {
                // A file that is itself mounted has nothing below the root. Going by components
                // drops the final slash.
                let path: PathBuf = mount.mount_point.join(below_root).components().collect();
                return path.display().to_string();
            }
        }
        format!("[device {device}]{path_on_device}")
    }
}

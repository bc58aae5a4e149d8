//! Completes the path of a file that the page cache knows only within its file system.

use crate::model::SeenFile;
use crate::text::from_bytes;
use foldhash::HashMap;
use std::path::{Path, PathBuf};

/// For each device, the directories of it that are mounted, and where.
#[derive(Default)]
pub struct Mounts(HashMap<String, Vec<(PathBuf, PathBuf)>>);

/// mountinfo writes a few characters in octal.
fn unescape(path: &str) -> PathBuf {
    [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")]
        .iter()
        .fold(path.into(), |path: String, (code, c)| path.replace(code, c))
        .into()
}

fn mounts_of(device: &str) -> Vec<(PathBuf, PathBuf)> {
    let list = from_bytes(&std::fs::read("/proc/self/mountinfo").unwrap_or_default());
    let mounts = list
        .lines()
        .filter_map(|line| procfs::process::MountInfo::from_line(line).ok())
        .filter(|mount| mount.majmin == device);
    mounts.map(|mount| (unescape(&mount.root), unescape(&mount.mount_point.to_string_lossy()))).collect()
}

impl Mounts {
    pub fn path_of(&mut self, file: &SeenFile) -> String {
        let (device, inner) = (format!("{}:{}", file.device.0, file.device.1), from_bytes(&file.path));
        if inner.is_empty() {
            return format!("[inode {} on device {device}]", file.inode);
        }
        let mounts = self.0.entry(device.clone()).or_insert_with(|| mounts_of(&device));
        let path = mounts.iter().find_map(|(root, place)| Some(place.join(Path::new(&inner).strip_prefix(root).ok()?)));
        path.map_or(format!("[device {device}]{inner}"), |path| {
            path.components().collect::<PathBuf>().display().to_string()
        })
    }
}

//! Completes the path of a file that the page cache knows only within its file system.

use crate::bpf::walks::Device;
use crate::model::SeenFile;
use crate::source::machine::{self, on_device, text_of};
use foldhash::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// How the names of the shared memory that is in no directory begin.
const NAMELESS: [&[u8]; 3] = [b"/memfd:", b"/SYSV", b"/dev/zero"];

#[derive(Default)]
pub struct Mounts {
    /// A device's mounts are read when its first file is seen.
    by_device: HashMap<Device, machine::Mounts>,
}

impl Mounts {
    pub fn path_of(&mut self, file: &SeenFile) -> String {
        let (major, minor) = file.device;
        let device = Device { major, minor };
        if file.path.is_empty() {
            return format!("[inode {} on device {device}]", file.inode);
        }
        let inside = Path::new(OsStr::from_bytes(&file.path));
        let mounts = self.by_device.entry(device);
        let mounts = mounts.or_insert_with(|| machine::Mounts::of_device(device));
        match mounts.locate(device, inside) {
            Some(path) => text_of(&path),
            None if NAMELESS.iter().any(|it| file.path.starts_with(it)) => text_of(inside),
            None => on_device(device, inside),
        }
    }
}

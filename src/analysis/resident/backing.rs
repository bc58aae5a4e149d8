//! What the pages of a mapping are, apart from those that the process has written for itself.

use crate::model::PartKind;
use crate::target::{self, proc_path};
use procfs::process::{MMapPath, MemoryMap, VmFlags};
use std::os::unix::fs::FileTypeExt;

/// How the names begin of the files that the kernel makes for its own buffers.
const KERNELS_FILES: [&str; 5] = ["socket:", "anon_inode:", "/[aio]", "/dmabuf:", "/secretmem"];

pub struct Backings {
    tid: i32,
    /// The devices of the mounts that the process can see, and that have no disk behind them.
    in_memory: Vec<(i32, i32)>,
}

impl Backings {
    pub fn of(tid: i32) -> Self {
        let mounts = procfs::process::Process::new(tid).and_then(|process| process.mountinfo());
        let device =
            |text: &str| text.split_once(':').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
        let in_memory = mounts.into_iter().flatten().filter(|mount| ["tmpfs", "ramfs"].contains(&&*mount.fs_type));
        Self { tid, in_memory: in_memory.filter_map(|mount| device(&mount.majmin)).collect() }
    }

    pub fn kind_of(&self, mapping: &MemoryMap) -> PartKind {
        if target::is_named_as_shared_memory(mapping) {
            PartKind::Shared
        // A container's devices are files in a tmpfs, so this comes first.
        } else if self.is_device(mapping) {
            PartKind::Device
        } else if self.in_memory.contains(&mapping.dev) {
            PartKind::Shared
        } else {
            PartKind::File
        }
    }

    fn is_device(&self, mapping: &MemoryMap) -> bool {
        let MMapPath::Path(path) = &mapping.pathname else { return false };
        let is_character_device = || {
            let Ok(name) = path.strip_prefix("/dev") else { return false };
            proc_path(self.tid, "root/dev").join(name).metadata().is_ok_and(|it| it.file_type().is_char_device())
        };
        mapping.extension.vm_flags.intersects(VmFlags::IO | VmFlags::PF)
            || KERNELS_FILES.iter().any(|start| path.to_string_lossy().starts_with(start))
            || is_character_device()
    }
}

//! What the pages of a mapping are, apart from those that the process has written for itself.

use crate::image::{self, ProcessImage};
use crate::model::PartKind;
use procfs::process::{MMapPath, MemoryMap, VmFlags};

/// How the names begin of the files that the kernel makes for its own buffers.
const KERNELS_FILES: [&str; 5] = ["socket:", "anon_inode:", "/[aio]", "/dmabuf:", "/secretmem"];

pub struct Backings<'a> {
    process: &'a dyn ProcessImage,
    /// The devices that have no disk behind them.
    in_memory: Vec<(i32, i32)>,
}

impl<'a> Backings<'a> {
    pub fn of(process: &'a dyn ProcessImage) -> Self {
        Self {
            process,
            in_memory: process.devices_in_memory(),
        }
    }

    pub fn kind_of(&self, mapping: &MemoryMap) -> PartKind {
        if image::is_named_as_shared_memory(mapping) {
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
        let MMapPath::Path(path) = &mapping.pathname else {
            return false;
        };
        mapping
            .extension
            .vm_flags
            .intersects(VmFlags::IO | VmFlags::PF)
            || KERNELS_FILES
                .iter()
                .any(|start| path.to_string_lossy().starts_with(start))
            || self.process.is_character_device(path)
    }
}

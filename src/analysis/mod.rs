//! What is kept of the events: the stacks, and the blocks that are not freed. None of it needs BPF,
//! and none of it opens a file: what it knows of a process comes from an image.

pub mod classes;
pub mod heaps;
pub mod holders;
pub mod leaks;
pub mod machine;
pub mod resident;
pub mod runtimes;
pub mod stacks;
mod thread_stacks;
pub mod threads;

use crate::files::KeptFile;
use crate::image::ProcessImage;
use crate::objects::elf::Image;
use procfs::process::MemoryMap;

/// None unless it is a mapping of a 64-bit ELF file.
fn mapped_elf(process: &dyn ProcessImage, mapping: &MemoryMap) -> Option<KeptFile> {
    process.mapped_file(mapping).filter(Image::is_elf64)
}

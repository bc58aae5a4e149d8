//! Shared memory that has data in pages which the process has not mapped. A child has none of its
//! parent's mapped until it touches them.

use super::{Builder, Rank, Scene, name_of};
use crate::arch::as_bytes;
use crate::image::{self, BYTES_PER_READ};
use procfs::process::{MMPermissions, MemoryMap};

/// More than this is a database's cache, which all its processes share, and so has no pointers into
/// the heap of one.
const MOST_BYTES: u64 = 64 << 20;

pub fn add(roots: &mut Builder<'_>, scene: &Scene<'_>, mapping: &MemoryMap) {
    // To read the file would bring its pages back from swap.
    if !mapping.perms.contains(MMPermissions::SHARED) || image::field(mapping, "Swap") > 0 {
        return;
    }
    let Ok(Some(file)) = scene.process.shared_memory(mapping) else {
        return;
    };
    let runs = file.runs();
    let bytes: u64 = runs.iter().map(|run| run.end - run.start).sum();
    if bytes <= image::field(mapping, "Rss") || bytes > MOST_BYTES {
        return;
    }
    for run in runs {
        for start in run.clone().step_by(BYTES_PER_READ as usize) {
            let mut words = vec![0; ((run.end - start).min(BYTES_PER_READ) / 8) as usize];
            if file.read(start, as_bytes(&mut words)).is_ok() {
                words.retain(|&word| scene.table.find(word).is_some());
                roots.add_copy(start, &words, name_of(mapping), Rank::Mapping);
            }
        }
    }
}

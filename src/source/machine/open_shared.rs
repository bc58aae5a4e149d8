//! The shared memory that processes have open, as far as `/proc` tells without BPF.

use super::paths::text_of;
use super::processes::comm_of;
use crate::bpf::walks::Device;
use crate::model::{HeldAs, Holding, MachineHolder, MemoryKind};
use crate::target::proc_path;
use foldhash::HashSet;
use indexmap::IndexMap;
use std::os::unix::fs::MetadataExt;

/// Each file is under the first process that has it. `in_rss` is what to leave out of a file, given
/// its device and inode.
pub fn open_shared(pids: &[i32], in_rss: impl Fn((Device, u64)) -> u64) -> Vec<Holding> {
    let mut seen = HashSet::default();
    let mut sums = IndexMap::<_, u64>::new();
    for &pid in pids {
        let entries = std::fs::read_dir(proc_path(pid, "fd"));
        for entry in entries.into_iter().flatten().flatten() {
            let link = text_of(&std::fs::read_link(entry.path()).unwrap_or_default());
            let deleted = link.strip_suffix(" (deleted)");
            // To ask about any other file could wait for a server that no longer answers.
            let kind = match deleted {
                _ if link.starts_with("/memfd:") => HeldAs::Nameless,
                _ if !link.starts_with("/dev/shm/") => continue,
                Some(_) => HeldAs::DeletedFile,
                None => HeldAs::File,
            };
            let Ok(file) = std::fs::metadata(entry.path()) else {
                continue;
            };
            let device = Device {
                major: libc::major(file.dev()),
                minor: libc::minor(file.dev()),
            };
            if seen.insert((device, file.ino())) {
                let name = deleted.unwrap_or(&link).to_string();
                let bytes = (file.blocks() * 512).saturating_sub(in_rss((device, file.ino())));
                *sums.entry((pid, kind, name)).or_default() += bytes;
            }
        }
    }
    let holding = |((pid, kind, name), bytes)| {
        let holder = MachineHolder {
            pid: Some(pid),
            comm: comm_of(pid),
            ..MachineHolder::new(kind, name, bytes)
        };
        Holding::new(MemoryKind::Shared, holder)
    };
    sums.into_iter().map(holding).collect()
}

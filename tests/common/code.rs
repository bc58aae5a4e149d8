//! Looks at the code of a running process.

use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};
use std::fs::File;
use std::os::unix::fs::FileExt;

pub fn mappings(pid: u32) -> Vec<MemoryMap> {
    Process::new(pid as i32).unwrap().maps().unwrap().0
}

pub fn stubs(pid: u32) -> usize {
    mappings(pid).iter().filter(|mapping| is_stub(mapping)).count()
}

fn is_stub(mapping: &MemoryMap) -> bool {
    matches!(&mapping.pathname, MMapPath::Path(path) if path.to_string_lossy().starts_with("/memfd:memtap"))
}

/// How many bytes of the process's code differ from the files that it came from.
pub fn patched_bytes(pid: u32) -> usize {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let mut count = 0;
    for mapping in mappings(pid) {
        let MMapPath::Path(path) = &mapping.pathname else { continue };
        if !mapping.perms.contains(MMPermissions::EXECUTE) || is_stub(&mapping) {
            continue;
        }
        // On arm64, a tool that is killed can leave the routine that maps the stub in the spare bytes of a file's code.
        let (start, end) = (mapping.address.0, mapping.address.1 - if cfg!(target_arch = "aarch64") { 384 } else { 0 });
        let (mut now, mut original) = (vec![0; (end - start) as usize], vec![0; (end - start) as usize]);
        memory.read_exact_at(&mut now, start).unwrap();
        let length = File::open(path).unwrap().read_at(&mut original, mapping.offset).unwrap();
        count += now.iter().zip(&original[..length]).filter(|(a, b)| a != b).count();
    }
    count
}

pub fn descriptors(pid: u32) -> usize {
    Process::new(pid as i32).unwrap().fd_count().unwrap()
}

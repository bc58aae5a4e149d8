//! Looks at the code of a running process.

use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};
use std::fs::File;
use std::os::unix::fs::FileExt;

pub fn mappings(pid: u32) -> Vec<MemoryMap> {
    Process::new(pid as i32).unwrap().maps().unwrap().0
}

pub fn stubs(pid: u32) -> usize {
    mappings(pid)
        .iter()
        .filter(|mapping| is_stub(mapping))
        .count()
}

pub fn is_stub(mapping: &MemoryMap) -> bool {
    // Without BPF, a journal has the same name.
    !mapping.perms.contains(MMPermissions::SHARED)
        && matches!(&mapping.pathname, MMapPath::Path(path) if path.to_string_lossy().starts_with("/memfd:memtap"))
}

/// A jump in padding, which stays after a trace.
fn is_relay(now: &[u8], original: &[u8]) -> bool {
    const BYTES_OF_NOPS: [u8; 11] = [
        0x00, 0x0f, 0x1f, 0x2e, 0x40, 0x44, 0x66, 0x80, 0x84, 0x90, 0xcc,
    ];
    let is_padding = original
        .get(..5)
        .is_some_and(|bytes| bytes.iter().all(|byte| BYTES_OF_NOPS.contains(byte)));
    cfg!(target_arch = "x86_64") && now[0] == 0xe9 && is_padding
}

pub fn patched_bytes(pid: u32) -> usize {
    patched_places(pid).len()
}

/// The addresses at which the process's code differs from the files that it came from. glibc needs
/// no relay, and in any other file relays are left out.
pub fn patched_places(pid: u32) -> Vec<u64> {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let mut places = Vec::new();
    for mapping in mappings(pid) {
        let MMapPath::Path(path) = &mapping.pathname else {
            continue;
        };
        if !mapping.perms.contains(MMPermissions::EXECUTE) || is_stub(&mapping) {
            continue;
        }
        // On arm64, a tool that is killed can leave the routine that maps the stub in the spare
        // bytes of a file's code.
        let start = mapping.address.0;
        let end = mapping.address.1
            - if cfg!(target_arch = "aarch64") {
                448
            } else {
                0
            };
        let mut now = vec![0; (end - start) as usize];
        let mut original = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut now, start).unwrap();
        let length = File::open(path)
            .unwrap()
            .read_at(&mut original, mapping.offset)
            .unwrap();
        if !path.ends_with("libc.so.6") {
            for index in 0..length {
                if now[index] != original[index] && is_relay(&now[index..], &original[index..]) {
                    now[index..index + 5].copy_from_slice(&original[index..index + 5]);
                }
            }
        }
        let differs = |&index: &usize| now[index] != original[index];
        places.extend(
            (0..length)
                .filter(differs)
                .map(|index| start + index as u64),
        );
    }
    places
}

pub fn descriptors(pid: u32) -> usize {
    Process::new(pid as i32).unwrap().fd_count().unwrap()
}

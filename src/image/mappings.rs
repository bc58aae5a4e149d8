//! A process's mappings. procfs's `MemoryMap` has their sizes and flags, and `Mapping` has their
//! exact paths.

use procfs::process::{MMPermissions, MMapPath, MemoryMap, VmFlags};
use rangemap::RangeSet;
use std::borrow::Cow;
use std::ops::Range;

/// The sizes by which a stub's memory is known. `src/bpf` holds its layout to them.
pub const STUB_DATA_BYTES: u64 = 1472 << 10;
pub const STUB_JOURNAL_BYTES: u64 = 3200 << 10;

/// A line of `/proc/PID/maps`. The path is bytes, which procfs cannot parse unless they are UTF-8.
pub struct Mapping {
    pub range: Range<u64>,
    pub permissions: [u8; 4],
    pub offset: u64,
    pub inode: u64,
    pub device: Vec<u8>,
    pub path: Vec<u8>,
    pub is_deleted: bool,
}

impl Mapping {
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        let permissions = fields.next()?.try_into().ok()?;
        let offset = u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok()?;
        let device = fields.next()?.to_vec();
        let inode = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        Some(Self {
            range,
            permissions,
            offset,
            inode,
            device,
            is_deleted: path.ends_with(b" (deleted)"),
            path: path.strip_suffix(b" (deleted)").unwrap_or(path).to_vec(),
        })
    }

    /// Whether it is of the kind that programs copy their code to: anonymous, or of a file with no
    /// name.
    pub fn may_be_copied_code(&self) -> bool {
        self.allows(b'x') && (self.inode == 0 || self.is_deleted)
    }

    /// Whether it is the code of one of our stubs. `stub.S` gives the file this name.
    pub fn is_stub(&self) -> bool {
        self.path == b"/memfd:memtap" && self.allows(b'x') && self.offset == 0
    }

    pub fn allows(&self, permission: u8) -> bool {
        self.permissions.contains(&permission)
    }
}

pub fn range_of(mapping: &MemoryMap) -> Range<u64> {
    mapping.address.0..mapping.address.1
}

/// Where the process has the data and the journals of memtap's stubs. They are full of addresses of
/// blocks, and hold none of them. They need not be next to the code, and are known by their sizes.
pub fn memory_of_stubs(mappings: &[MemoryMap]) -> RangeSet<u64> {
    let is_stub = |it: &MemoryMap| matches!(&it.pathname, MMapPath::Path(path) if path.to_string_lossy().starts_with("/memfd:memtap"));
    if !mappings.iter().any(is_stub) {
        return RangeSet::new();
    }
    let are_of_stub = |[data, journal]: &&[MemoryMap; 2]| {
        let middle = journal.address.0;
        let bytes = data.address.1 - data.address.0;
        // The kernel merges the data with a mapping below it that a fork wipes too.
        let has_merged = bytes > STUB_DATA_BYTES && data.extension.vm_flags.contains(VmFlags::WF);
        data.address.1 == middle
            && (bytes == STUB_DATA_BYTES || has_merged)
            && journal.address.1 - middle == STUB_JOURNAL_BYTES
            && journal.perms.contains(MMPermissions::SHARED)
    };
    let pairs = mappings.windows(2).filter_map(|it| it.first_chunk());
    pairs
        .filter(are_of_stub)
        .map(|[data, journal]| data.address.1 - STUB_DATA_BYTES..journal.address.1)
        .collect()
}

/// The mappings, less the memory of memtap's stubs.
pub fn without_stubs(mappings: &[MemoryMap]) -> Vec<Cow<'_, MemoryMap>> {
    let stubs = memory_of_stubs(mappings);
    let mut kept = Vec::new();
    for mapping in mappings {
        let Some(part) = stubs.gaps(&range_of(mapping)).next() else {
            continue;
        };
        let mut own = Cow::Borrowed(mapping);
        if part != range_of(mapping) {
            own.to_mut().address = (part.start, part.end);
        }
        kept.push(own);
    }
    kept
}

/// One of the sizes that `/proc/PID/smaps` gives, in bytes.
pub fn field(mapping: &MemoryMap, name: &str) -> u64 {
    mapping.extension.map.get(name).copied().unwrap_or(0)
}

/// Whether its name is one that the kernel or the C library gives to shared memory.
pub fn is_named_as_shared_memory(mapping: &MemoryMap) -> bool {
    let starts = [
        "/dev/zero",
        "/dev/shm/",
        "/memfd:",
        "SYSV",
        "anon_shmem:",
        "/anon_hugepage",
    ];
    match &mapping.pathname {
        MMapPath::Path(path) => starts
            .iter()
            .any(|start| path.to_string_lossy().starts_with(start)),
        MMapPath::Other(name) => starts.iter().any(|start| name.starts_with(start)),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use procfs::FromRead;
    use procfs::process::MemoryMaps;

    #[test]
    fn data_that_has_merged_with_a_neighbour_is_cut_from_it() {
        let data = 0x20_0000;
        let journal = data + STUB_DATA_BYTES;
        let end = journal + STUB_JOURNAL_BYTES;
        let kept = |flags: &str| {
            let text = format!(
                "1000-2000 r-xp 0 00:01 7 /memfd:memtap\n\
                 100000-{journal:x} rw-p 0 00:00 0 \nVmFlags: {flags}\n\
                 {journal:x}-{end:x} rw-s 0 00:01 8 /dev/zero\n"
            );
            let mappings = MemoryMaps::from_read(text.as_bytes()).unwrap().0;
            let kept = without_stubs(&mappings);
            kept[1..].iter().map(|it| it.address).collect::<Vec<_>>()
        };
        assert_eq!(kept("rd wr wf"), [(0x10_0000, data)]);
        assert_eq!(kept("rd wr"), [(0x10_0000, journal), (journal, end)]);
    }
}

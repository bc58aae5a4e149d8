//! Finds places in a process: for a stub, for the routine that maps it, and of what the stub calls.

use crate::arch::{BOOT_REACH, STUB_REACH};
use crate::model::Region;
use crate::objects::Objects;
use crate::target::Mapping;

/// The lowest address that a process may map is seldom above this.
const LOWEST: u64 = 1 << 20;
/// Room that is left below the first thread's stack, for it to grow into.
const STACK_ROOM: u64 = 64 << 20;

/// Free addresses for `bytes`. They are at the top of a gap, because a heap grows up into a gap from
/// below. The stack grows down, so in its gap they are at the bottom.
fn all_free_addresses(mappings: &[Mapping], bytes: u64) -> Vec<u64> {
    let mut addresses = Vec::new();
    let mut below = LOWEST;
    for mapping in mappings
        .iter()
        .filter(|mapping| mapping.path != b"[vsyscall]")
    {
        // Only the gap above the heap is this large. It can end at the stack in a static program, if
        // the kernel has put the vDSO above that.
        let is_stack = mapping.path == b"[stack]";
        if is_stack && mapping.range.start.saturating_sub(below) > mapping.range.start / 8 {
            below = below.midpoint(mapping.range.start).next_multiple_of(LOWEST);
        }
        let room = mapping.range.start.saturating_sub(below);
        // A few in each gap, as one can turn out not to suit the jumps.
        for distance in (0..4).map(|step| step << 17) {
            if !is_stack && room >= bytes + distance {
                addresses.push(mapping.range.start - bytes - distance);
            } else if is_stack && room >= bytes + distance + STACK_ROOM {
                addresses.push(below + distance);
            }
        }
        below = below.max(mapping.range.end);
    }
    addresses
}

/// Those within reach of `near`, the nearest first.
pub fn free_addresses(mappings: &[Mapping], near: u64, bytes: u64) -> Vec<u64> {
    let mut addresses = all_free_addresses(mappings, bytes);
    addresses.retain(|address| address.abs_diff(near) < STUB_REACH);
    addresses.sort_by_key(|address| address.abs_diff(near));
    addresses
}

/// The highest, which is far from any heap.
pub fn free_address_anywhere(mappings: &[Mapping], bytes: u64) -> Option<u64> {
    all_free_addresses(mappings, bytes).into_iter().max()
}

/// The address of the vDSO's function for the time.
pub fn clock_gettime(mappings: &[Mapping], objects: &Objects) -> Option<u64> {
    const NAMES: [&[u8]; 2] = [b"__vdso_clock_gettime", b"__kernel_clock_gettime"];
    let vdso = mappings.iter().find(|mapping| mapping.path == b"[vdso]")?;
    let image = objects.get(&Region::Vdso)?.image.as_ref()?;
    let symbol = image.symbols.iter().find(|it| NAMES.contains(&it.name))?;
    Some(vdso.range.start + image.offset_of(symbol.address)?)
}

/// Executable bytes that nothing uses: the end of a page beyond the last of a file's code. The
/// vDSO's come first, as no allocator's code is near them.
pub fn spare_bytes(mappings: &[Mapping], objects: &Objects, bytes: u64) -> Vec<u64> {
    let mut code: Vec<&Mapping> = mappings
        .iter()
        .filter(|it| it.allows(b'x') && it.allows(b'p'))
        .collect();
    code.sort_by_key(|mapping| mapping.path != b"[vdso]");
    // A static program is far from the vDSO, and its threads are seldom stopped in that.
    let is_in_reach = |&spare: &u64| {
        let mut others = code.iter().filter(|it| !it.path.starts_with(b"["));
        others.any(|it| spare.abs_diff(it.range.end) < BOOT_REACH)
    };
    let spares = code.iter().filter_map(|mapping| {
        let object = match &mapping.path[..] {
            b"[vdso]" => objects.get(&Region::Vdso),
            _ => objects
                .values()
                .find(|object| object.is_mapped_by(&mapping.path, mapping.inode)),
        };
        let end = mapping.offset + (mapping.range.end - mapping.range.start);
        let segments = &object?.image.as_ref()?.segments;
        let is_used = segments
            .iter()
            .any(|part| part.offset < end && part.offset + part.size + bytes > end);
        (!is_used).then_some(mapping.range.end - bytes)
    });
    spares.filter(is_in_reach).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_static_program_with_the_vdso_above_its_stack_has_room_and_its_heap_can_grow() {
        let mappings = [
            "400000-420000 r-xp 0 08:01 7 /program",
            "600000-621000 rw-p 0 00:00 0 [heap]",
            "7ffc00000000-7ffc00021000 rw-p 0 00:00 0 [stack]",
            "7ffc00100000-7ffc00102000 r-xp 0 00:00 0 [vdso]",
        ]
        .map(|line| Mapping::parse(line.as_bytes()).unwrap());
        assert_eq!(free_addresses(&mappings, 0x41_0000, 5 << 20), [0; 0]);
        let address = free_address_anywhere(&mappings, 5 << 20).unwrap();
        assert!((1 << 40..0x7f00 << 32).contains(&address), "{address:#x}");
    }
}

//! Repairs the copies that a library has made of a patched function, which it is about to hook.

use super::Allocator;
use super::restore::Found;
use super::watch::JumpWatch;
use crate::arch::{JUMP_BYTES, Jump};
use crate::image::Memory as _;
use crate::target::ptracer::saved::{self, Opening, overlay};
use crate::target::ptracer::{Edit, Ptracer, is_verbatim_trampoline, search};
use crate::target::{self, Memory};
use anyhow::Result;
use rangemap::RangeSet;

/// No library saves more of a function.
const MOST_SAVED: usize = 48;

/// A library gives no notice of a hook that it has only prepared, or of one in code that was
/// writable from the start.
pub fn may_be_prepared(pid: i32, memory: &Memory, watch: &JumpWatch) -> bool {
    let tid = target::live_thread(pid, 0).unwrap_or(pid);
    let mappings = target::mappings(tid).unwrap_or_default();
    watch.is_threatened(&mappings)
        || (mappings.iter().any(search::may_have_copied_code)
            && has_trampoline(pid, memory, watch).unwrap_or(false))
}

/// For a process that has its jumps from its parent, or from a tool that was killed. Call it before
/// they are taken out.
pub fn repair_unwatched(
    ptracer: &Ptracer,
    pid: i32,
    memory: &Memory,
    stubs: &[&Found],
) -> Result<()> {
    let mut watch = JumpWatch::default();
    for stub in stubs {
        let is_in_place = |jump: &Jump| stub.jumps.iter().any(|it| it.address == jump.address);
        let functions = std::iter::zip(&stub.header.entries, &stub.header.jumps);
        for (&entry, jump) in functions.filter(|(_, jump)| is_in_place(jump)) {
            let changed = memory.read_up_to(entry, MOST_SAVED);
            let mut original = changed.clone();
            for jump in &stub.jumps {
                overlay(&mut original, entry, jump.address, &jump.original);
            }
            watch.add([(jump.address, jump.original.clone())]);
            watch.openings.push(Opening {
                entry,
                original,
                changed,
            });
        }
    }
    if watch.openings.is_empty() || !may_be_prepared(pid, memory, &watch) {
        return Ok(());
    }
    repair_copies(ptracer, pid, memory, &watch)
}

/// Whether executable memory has a copy of one of the jumps. That is the only sign of a hook that is
/// ready, and has not been set yet.
fn has_trampoline(pid: i32, memory: &Memory, watch: &JumpWatch) -> Result<bool> {
    let openings = &watch.openings;
    // The jump's own bytes differ once it is adjusted, but for the first.
    let pattern = |it: &Opening| match it.first_change()? {
        0 => it.changed.get(..JUMP_BYTES).map(<[u8]>::to_vec),
        offset => Some(it.changed[..=offset].to_vec()),
    };
    // A library may also have turned it into a jump through a pointer.
    let pointer = |it: &Opening| Some(it.jump_in(&it.changed, it.entry)?.to_ne_bytes().to_vec());
    let pointers: Vec<_> = openings.iter().filter_map(pointer).collect();
    let mut patterns: Vec<_> = openings.iter().filter_map(pattern).collect();
    patterns.extend_from_slice(&pointers);

    let is_trampoline = |place: u64| {
        let copy = memory.read_up_to(place, MOST_SAVED);
        let has_jump = |it: &Opening| it.has_adjusted_jump(&copy, place) || it.is_copied_in(&copy);
        openings.iter().any(has_jump) || pointers.iter().any(|it| copy.starts_with(it))
    };
    let mut places = search::in_copies(pid, memory, &patterns, &search::all_memory())?;
    // The functions themselves are found if the program has moved its code.
    places.retain(|place| openings.iter().all(|it| it.entry != *place));
    Ok(places.into_iter().any(is_trampoline))
}

/// Call it while the jumps are in.
pub fn repair_copies(
    ptracer: &Ptracer,
    pid: i32,
    memory: &Memory,
    watch: &JumpWatch,
) -> Result<()> {
    let read_jump = |(&address, original): (&u64, &Vec<u8>)| {
        let mut bytes = vec![0; original.len()];
        memory.read(address, &mut bytes).ok()?;
        (bytes != *original).then_some((address, bytes))
    };
    let jumps: Vec<_> = watch.originals.iter().filter_map(read_jump).collect();
    // A library may save all the functions that it will hook before it unprotects the first.
    let mut patterns = saved::patterns(&watch.openings);
    patterns.extend(jumps.iter().map(|(_, jump)| jump.clone()));
    // A trampoline may be made executable only later, so no memory is spared.
    let places = search::in_copies(pid, memory, &patterns, &RangeSet::new())?;

    // A library that knows the function's first instructions may copy them as they are. Our jump
    // among them is relative, so its copy would lead anywhere. The copy gets the instruction that
    // the library has expected.
    let repair_trampoline = |&copy: &u64| {
        let is_source = |it: &&(u64, _)| is_verbatim_trampoline(memory, copy, it.0);
        jumps.iter().find(is_source).map(|(address, jump)| Edit {
            address: copy,
            old: jump.clone(),
            new: watch.originals[address].clone(),
            is_optional: true,
        })
    };
    let apply = |edits: Vec<Edit>| {
        if !edits.is_empty() {
            ptracer.edit(pid, edits)?;
        }
        anyhow::Ok(())
    };
    apply(places.iter().filter_map(repair_trampoline).collect())?;
    apply(saved::repairs(memory, &places, &watch.openings))
}

/// Those of the allocator's patched functions. They come from its file, since the process may have a
/// hook in their place by the time that they are needed.
pub fn openings(allocator: &Allocator, edits: &[Edit]) -> Vec<Opening> {
    let Some(image) = &allocator.object.image else {
        return Vec::new();
    };
    let opening = |entry: u64| {
        let original = image.bytes(entry.wrapping_sub(allocator.bias), MOST_SAVED as u64);
        let mut changed = original.clone();
        for edit in edits {
            overlay(&mut changed, entry, edit.address, &edit.new);
        }
        Opening {
            entry,
            original,
            changed,
        }
    };
    allocator.patched_functions().map(opening).collect()
}

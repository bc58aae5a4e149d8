//! Repairs the copies that a library has made of a patched function, which it is about to hook.

use super::watch::JumpWatch;
use crate::source::saved::{self, Opening};
use crate::source::search;
use crate::target::Memory;
use crate::target::ptracer::{Edit, Ptracer, is_verbatim_trampoline};
use anyhow::Result;
use rangemap::RangeSet;

/// No library saves more of a function.
const MOST_SAVED: usize = 48;

/// Call it while the jumps are in.
pub fn repair_copies(
    ptracer: &Ptracer,
    pid: i32,
    memory: &Memory,
    watch: &JumpWatch,
) -> Result<()> {
    let apply = |edits: Vec<Edit>| {
        if !edits.is_empty() {
            ptracer.edit(pid, edits)?;
        }
        anyhow::Ok(())
    };
    apply(in_trampolines(pid, memory, watch)?)?;
    // A library may save all the functions that it will hook before it unprotects the first.
    let entries = watch.entries.iter();
    let openings: Vec<_> = entries.map(|&it| opening(memory, it, watch)).collect();
    apply(saved::repairs(pid, memory, &openings)?)
}

/// A library that knows the function's first instructions may copy them as they are. Our jump among
/// them is relative, so its copy would lead anywhere. The copy gets the instruction that the library
/// has expected.
fn in_trampolines(pid: i32, memory: &Memory, watch: &JumpWatch) -> Result<Vec<Edit>> {
    let originals = &watch.originals;
    let read_jump = |(&address, original): (&u64, &Vec<u8>)| {
        let mut bytes = vec![0; original.len()];
        memory.read(address, &mut bytes).ok()?;
        (bytes != *original).then_some((address, bytes))
    };
    let (addresses, jumps): (Vec<_>, Vec<_>) = originals.iter().filter_map(read_jump).unzip();
    let mut edits = Vec::new();
    // A trampoline may be made executable only later, so no memory is spared.
    for copy in search::in_copies(pid, memory, &jumps, &RangeSet::new())? {
        let mut all = std::iter::zip(&addresses, &jumps);
        let source = all.find(|&(&address, _)| is_verbatim_trampoline(memory, copy, address));
        edits.extend(source.map(|(address, jump)| Edit {
            address: copy,
            old: jump.clone(),
            new: originals[address].clone(),
            is_optional: true,
        }));
    }
    Ok(edits)
}

fn opening(memory: &Memory, entry: u64, watch: &JumpWatch) -> Opening {
    let changed = saved::read(memory, entry, MOST_SAVED);
    let mut original = changed.clone();
    for (address, replaced) in &watch.originals {
        let rest = original.get_mut(address.wrapping_sub(entry) as usize..);
        for (byte, &old) in std::iter::zip(rest.unwrap_or_default(), replaced) {
            *byte = old;
        }
    }
    Opening {
        entry,
        original,
        changed,
    }
}

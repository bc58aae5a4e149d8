//! Repairs the trampolines of a library that is about to hook a patched function.
//!
//! A library that knows the function's first instructions may copy them as they are. Our jump among
//! them is relative, so its copy would lead anywhere. The copy gets the instruction that the library
//! has expected.

use crate::source::search;
use crate::target::Memory;
use crate::target::ptracer::{Edit, Ptracer, is_verbatim_trampoline};
use anyhow::Result;
use foldhash::HashMap;

/// A trampoline may be made executable only later, so data is searched too. It gets pages of its
/// own, which are few, and a large heap would keep the process waiting for seconds.
const MOST_DATA: u64 = 128 << 20;

/// Call it while the jumps are in. `originals` has what each has replaced, by its address.
pub fn repair(
    ptracer: &Ptracer,
    pid: i32,
    memory: &Memory,
    originals: &HashMap<u64, Vec<u8>>,
) -> Result<()> {
    let read_jump = |(&address, original): (&u64, &Vec<u8>)| {
        let mut bytes = vec![0; original.len()];
        memory.read(address, &mut bytes).ok()?;
        (bytes != *original).then_some((address, bytes))
    };
    let (addresses, jumps): (Vec<_>, Vec<_>) = originals.iter().filter_map(read_jump).unzip();
    let spared = search::all_but_small_data(pid, MOST_DATA)?;
    let mut edits = Vec::new();
    for copy in search::in_copies(pid, memory, &jumps, &spared)? {
        let mut all = std::iter::zip(&addresses, &jumps);
        let source = all.find(|&(&address, _)| is_verbatim_trampoline(memory, copy, address));
        edits.extend(source.map(|(address, jump)| Edit {
            address: copy,
            old: jump.clone(),
            new: originals[address].clone(),
            is_optional: true,
        }));
    }
    if !edits.is_empty() {
        ptracer.edit(pid, edits)?;
    }
    Ok(())
}

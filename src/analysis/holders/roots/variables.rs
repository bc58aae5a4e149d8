//! The global and static variables: by their symbols, and word by word where there are none.

use super::{Builder, HolderName, Rank, Scene, plain};
use crate::analysis::holders::modules::{Module, ModuleId};
use crate::analysis::holders::sweep::Sweep;
use crate::model::HolderKind;
use crate::objects::variables::Address;
use anyhow::Result;
use rangemap::RangeSet;
use std::ops::Range;

/// This many pointers, with only zeros and stale ones between them, are taken for one array.
const FEWEST_IN_ARRAY: usize = 64;

pub fn add(roots: &mut Builder<'_>, scene: &Scene<'_>, sweep: &mut Sweep) -> Result<()> {
    for (id, module) in scene.modules.iter() {
        let rank = if module.is_allocator() {
            Rank::Weak
        } else {
            Rank::Variable
        };
        let loaded = |range: &Range<u64>| {
            range.start.wrapping_add(module.bias)..range.end.wrapping_add(module.bias)
        };
        let data = module.variables.writable.iter().map(loaded);
        let data: RangeSet<u64> = data.filter(|range| !range.is_empty()).collect();
        let mut unnamed = data.clone();
        for range in data.iter() {
            let name = plain(
                HolderKind::Variable,
                &format!("the data of {}", module.name),
            );
            roots.add_area(range.clone(), name, rank);
        }
        for variable in &module.variables.data {
            let range = loaded(&variable.range);
            if range.end >= range.start.saturating_add(8) && data.gaps(&range).next().is_none() {
                unnamed.remove(range.clone());
                let name = named(id, module, &range, variable.name.clone());
                roots.add_area(range, name, rank);
            }
        }
        for range in unnamed {
            for range in pointers_and_arrays(range, scene, sweep)? {
                let name = module.name_of_address(range.start.wrapping_sub(module.bias));
                roots.add_area(range.clone(), named(id, module, &range, name.into()), rank);
            }
        }
    }
    Ok(())
}

fn named(
    id: ModuleId,
    module: &Module,
    range: &Range<u64>,
    name: std::sync::Arc<str>,
) -> HolderName {
    HolderName {
        kind: HolderKind::Variable,
        name,
        variable: Some((id, Address::Data(range.start.wrapping_sub(module.bias)))),
        is_scalar: range.end - range.start == 8,
    }
}

fn pointers_and_arrays(
    range: Range<u64>,
    scene: &Scene<'_>,
    sweep: &mut Sweep,
) -> Result<Vec<Range<u64>>> {
    let mut found = Vec::new();
    // Where the current row of pointers begins in `found`, and how many it has.
    let mut row = 0;
    let mut count = 0;
    sweep.read(range, |address, words| {
        for (&word, place) in words.iter().zip((address..).step_by(8)) {
            if scene.table.find(word).is_some() {
                found.push(place..place + 8);
                count += 1;
                if count >= FEWEST_IN_ARRAY {
                    found[row].end = place + 8;
                    found.truncate(row + 1);
                }
            } else if word != 0 && !scene.heaps.memory.contains(&word) {
                row = found.len();
                count = 0;
            }
        }
    })?;
    Ok(found)
}

/// A list's owner is mostly a structure with both its ends. Between two bare pointers, only their
/// names can decide.
pub fn likeness_to_a_cursor(holder: &HolderName) -> u8 {
    const WORDS: [&str; 7] = ["last", "tail", "cur", "prev", "recent", "newest", "iter"];
    if !holder.is_scalar {
        return 0;
    }
    let name = holder.name.to_lowercase();
    2 + u8::from(WORDS.iter().any(|word| name.contains(word)))
}

//! Counts the signs that a pointer into the middle of a block is an allocator's old link.

use super::scan::Scan;
use super::{Placed, index_containing};
use crate::analysis::heaps::glibc::HEADER;

/// tcmalloc and mimalloc link only blocks of one size, and mostly within a stretch no longer than this.
const NEAR: u64 = 64 << 10;
const FEWEST_NEIGHBOURS: usize = 3;

pub struct Word<'a> {
    pub place: u64,
    pub pointer: u64,
    pub target: &'a Placed,
    /// The block that it is stored in, if that is tracked.
    pub holder: Option<&'a Placed>,
}

/// glibc puts two links after a free chunk's size, and each leads to the header of another chunk.
pub fn of_paired_link(scan: &Scan, word: &Word<'_>) -> u32 {
    if !word.pointer.is_multiple_of(HEADER) {
        return 0;
    }
    let partner = scan.pointers.at(word.place ^ 8);
    // No program points into an arena's bins.
    if partner.is_some_and(|partner| scan.glibc_arenas.contains(&partner)) {
        return 2;
    }
    // A large chunk has a second pair of links, after the first.
    let pair = word.place - word.place % 16;
    let chunks = [pair, pair - 16];
    let from_history = chunks.iter().map(|&chunk| were_free_together(scan, chunk, word.pointer + HEADER)).max();

    let is_paired = partner.is_some_and(|partner| could_be_other_link(scan, partner, word));
    // A block's own header has a size too, which proves nothing.
    let has_old_size = word.holder.is_some_and(|holder| {
        chunks.iter().any(|&chunk| chunk > holder.0 && scan.pointers.follows_free_size(chunk))
    });
    u32::from(is_paired) + u32::from(is_paired && has_old_size) + from_history.unwrap_or(0)
}

/// Small blocks begin at so many addresses that chance can explain this. It cannot for two large ones.
fn were_free_together(scan: &Scan, one: u64, other: u64) -> u32 {
    let mut signs = 0;
    for here in scan.spells.at(one).filter(|_| one != other) {
        for there in scan.spells.at(other).filter(|there| there.overlaps(here)) {
            signs = signs.max(if here.was_surely_binned() && there.was_surely_binned() { 2 } else { 1 });
        }
    }
    signs
}

/// The program's own pairs lead to one block, as a cursor and its end do, or to the same member of two.
fn could_be_other_link(scan: &Scan, partner: u64, word: &Word<'_>) -> bool {
    let is_regular = index_containing(&scan.blocks, partner).is_some_and(|index| {
        let start = scan.blocks[index].0;
        partner == start || start == word.target.0 || partner - start == word.pointer - word.target.0
    });
    partner.is_multiple_of(HEADER) && scan.glibc_heaps.contains(&partner) && !is_regular
}

/// Where small blocks once were, each has left one link in its first word. So those links, and the places that they
/// lead to, all lie on a grid with the old size as its step. A pool of the program's own looks the same, but its blocks
/// come from one stack.
pub fn of_single_link(scan: &Scan, word: &Word<'_>) -> u32 {
    let is_near = |place: u64, pointer: u64| (1..NEAR).contains(&place.abs_diff(pointer));
    let is_of_pool = word.holder.is_some_and(|holder| holder.1.stack == word.target.1.stack);
    if is_of_pool || !is_near(word.place, word.pointer) {
        return 0;
    }
    let is_neighbour = |&(place, pointer): &(u64, u64)| is_near(place, pointer);
    let after = scan.pointers.stored_in(word.place + 8..word.place + NEAR / 8).filter(is_neighbour);
    let before = scan.pointers.stored_in(word.place.saturating_sub(NEAR / 8)..word.place).filter(is_neighbour);
    let before: Vec<_> = before.collect();
    let sides = [after.take(FEWEST_NEIGHBOURS).collect(), before[before.len().saturating_sub(FEWEST_NEIGHBOURS)..].to_vec()];
    if sides.iter().any(|side| is_on_one_grid(word, side)) { 2 } else { 0 }
}

/// A step of 16 bytes is no sign, since any block is aligned so.
fn is_on_one_grid(word: &Word<'_>, neighbours: &[(u64, u64)]) -> bool {
    let addresses = neighbours.iter().flat_map(|&(place, pointer)| [place, pointer]).chain([word.pointer]);
    let step = addresses.map(|address| address.abs_diff(word.place)).fold(0, greatest_divisor);
    neighbours.len() == FEWEST_NEIGHBOURS && step > 16
}

fn greatest_divisor(one: u64, other: u64) -> u64 {
    if other == 0 { one } else { greatest_divisor(other, one % other) }
}

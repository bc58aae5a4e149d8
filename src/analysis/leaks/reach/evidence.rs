//! Weighs the evidence that a pointer into the middle of a block is an allocator's old link.

use super::scan::Scan;
use super::{Placed, index_containing};
use crate::allocators::glibc::HEADER;

/// tcmalloc and mimalloc link only blocks of one size, and mostly within a stretch no longer than
/// this.
const NEAR: u64 = 512 << 10;
const NEIGHBOURS: usize = 2;

pub struct Word<'a> {
    pub place: u64,
    pub pointer: u64,
    pub target: &'a Placed,
    /// The block that it is stored in, if that is tracked.
    pub holder: Option<&'a Placed>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Evidence {
    /// Whether any is more than a shape, which a program's own records can all have: it is
    /// something that was seen to happen there, or a pointer that only the allocator has.
    pub is_backed: bool,
    /// The number of independent pieces.
    pub count: u32,
}

/// glibc puts two links after a free chunk's size, and each leads to the header of another chunk.
pub fn of_paired_link(scan: &Scan, word: &Word<'_>) -> Evidence {
    if !word.pointer.is_multiple_of(HEADER) {
        return Evidence::default();
    }
    let partner = scan.pointers.at(word.place ^ 8);
    // No program points into an arena's bins.
    if partner.is_some_and(|partner| scan.arenas.structures.contains(&partner)) {
        return Evidence {
            is_backed: true,
            count: 2,
        };
    }
    // A large chunk has a second pair of links, after the first.
    let pair = word.place - word.place % 16;
    let chunks = [pair, pair - 16];
    let from_history = chunks
        .iter()
        .map(|&chunk| were_free_together(scan, chunk, word.pointer + HEADER))
        .max();

    let from_history = from_history.unwrap_or(0);
    let Some(partner) = partner
        .filter(|partner| partner.is_multiple_of(HEADER) && scan.arenas.heaps.contains(partner))
    else {
        return Evidence {
            is_backed: from_history > 0,
            count: from_history,
        };
    };
    // In a list of the program's, the neighbour points back at the pair itself, and not at a header
    // before it.
    let way_back = word.pointer + (8 - word.place % 16);
    if scan.pointers.at(way_back) == Some(pair) {
        return Evidence::default();
    }
    // A block's own header has a size too, which proves nothing.
    let old_chunk = chunks.into_iter().find(|&chunk| {
        word.holder.is_some_and(|holder| chunk > holder.0) && scan.pointers.follows_free_size(chunk)
    });
    let was_seen_free = old_chunk.is_some_and(|chunk| scan.free_periods.at(chunk).next().is_some());
    let pieces = [
        !is_regular_pair(scan, partner, word),
        old_chunk.is_some(),
        was_seen_free,
    ];
    let count = pieces.into_iter().map(u32::from).sum::<u32>() + from_history;
    Evidence {
        is_backed: was_seen_free || from_history > 0,
        count,
    }
}

/// Small blocks begin at so many addresses that chance can explain this. It cannot for two large
/// ones.
fn were_free_together(scan: &Scan, one: u64, other: u64) -> u32 {
    let mut count = 0;
    for here in scan.free_periods.at(one).filter(|_| one != other) {
        for there in scan
            .free_periods
            .at(other)
            .filter(|there| there.overlaps(here))
        {
            count = count.max(if here.was_surely_binned() && there.was_surely_binned() {
                2
            } else {
                1
            });
        }
    }
    count
}

/// The program's own pairs lead to one block, as a cursor and its end do, or to the same member of
/// two, or back into the block that holds them.
fn is_regular_pair(scan: &Scan, partner: u64, word: &Word<'_>) -> bool {
    index_containing(&scan.blocks, partner).is_some_and(|index| {
        let start = scan.blocks[index].0;
        let is_holder = word.holder.is_some_and(|holder| holder.0 == start);
        is_holder
            || partner == start
            || start == word.target.0
            || partner - start == word.pointer - word.target.0
    })
}

/// Where small blocks once were, each has left one link in its first word. So those links, and the
/// places that they lead to, all lie on a grid with the old size as its step. A pool of the
/// program's own looks the same, but its blocks come from one stack.
pub fn of_single_link(scan: &Scan, word: &Word<'_>) -> u32 {
    let is_of_pool = word
        .holder
        .is_some_and(|holder| holder.1.stack == word.target.1.stack);
    // Any two blocks are a multiple of 16 bytes apart, so that is no evidence.
    let step = word.pointer.abs_diff(word.place);
    if is_of_pool || step >= NEAR || !step.is_multiple_of(32) {
        return 0;
    }
    let after = scan
        .pointers
        .stored_in(word.place + 8..word.place + NEAR)
        .take(NEIGHBOURS)
        .collect();
    let sides: [Vec<_>; 2] = [
        scan.pointers.last_before(word.place, NEIGHBOURS, NEAR),
        after,
    ];
    1 + u32::from(sides.iter().any(|side| is_on_one_grid(scan, word, side)))
}

fn is_on_one_grid(scan: &Scan, word: &Word<'_>, neighbours: &[(u64, u64)]) -> bool {
    let could_be_link = |&(place, pointer): &(u64, u64)| {
        let is_to_same_member = index_containing(&scan.blocks, pointer)
            .is_some_and(|index| pointer - scan.blocks[index].0 == word.pointer - word.target.0);
        (1..NEAR).contains(&place.abs_diff(pointer)) && !is_to_same_member
    };
    let addresses = neighbours
        .iter()
        .flat_map(|&(place, pointer)| [place, pointer])
        .chain([word.pointer]);
    let step = addresses
        .map(|address| address.abs_diff(word.place))
        .fold(0, greatest_divisor);
    neighbours.len() == NEIGHBOURS && step >= 64 && neighbours.iter().all(could_be_link)
}

fn greatest_divisor(one: u64, other: u64) -> u64 {
    if other == 0 {
        one
    } else {
        greatest_divisor(other, one % other)
    }
}

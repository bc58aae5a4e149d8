//! Tells glibc's old links from the program's pointers.
//!
//! glibc chains its free chunks with pairs of links, and does not wipe them when it hands the memory out. They
//! stay in whatever part of a block the program does not write, and lead to where chunks once began. That is never
//! the start of a block of the same time, so only a pointer into the *middle* of a block is ever doubted here.
//!
//! Programs have such pointers too, and one word alone cannot show which it is. So a word is a *link* only if two
//! independent signs say so. Even then it is ignored only if that fits the other pointers to blocks of its stack.

use super::scan::Scan;
use super::{Placed, index_containing, range_of};
use crate::analysis::heaps::glibc::HEADER;
use crate::analysis::stacks::StackIndex;
use foldhash::HashMap;

/// A stack is *littered* once this many links have been counted for it.
const MANY_LINKS: u64 = 32;

/// The pointers into the middles of blocks.
#[derive(Default)]
struct Tally {
    links: u64,
    others: u64,
}

impl Tally {
    fn add(&mut self, is_link: bool) {
        if is_link { self.links += 1 } else { self.others += 1 }
    }

    /// Real pointers show two signs only by chance, and so only a few of many do.
    fn is_mostly_links(&self) -> bool {
        self.links > self.others
    }

    fn is_littered(&self) -> bool {
        self.links >= MANY_LINKS && self.is_mostly_links()
    }
}

/// A pointer from glibc's heap into the middle of one of its blocks.
pub struct Inward {
    target: StackIndex,
    offset: u64,
    /// The stack of the block that it is stored in, if that is tracked.
    holder: Option<StackIndex>,
    is_link: bool,
}

impl Inward {
    /// None for any other pointer.
    pub fn of(scan: &Scan, place: u64, pointer: u64, target: &Placed) -> Option<Self> {
        if pointer == target.0 || !range_of(target).contains(&pointer) || !scan.glibc_heaps.contains(&place) {
            return None;
        }
        // A block can point into itself, and that holds nothing.
        if !scan.origin(target.1).is_of_glibc || range_of(target).contains(&place) {
            return None;
        }
        let holder = index_containing(&scan.blocks, place).map(|index| &scan.blocks[index]);
        let is_link = pointer.is_multiple_of(HEADER) && signs(scan, place, pointer, target, holder) >= 2;
        Some(Self { target: target.1.stack, offset: pointer - target.0, holder: holder.map(|it| it.1.stack), is_link })
    }
}

fn signs(scan: &Scan, place: u64, pointer: u64, target: &Placed, holder: Option<&Placed>) -> u32 {
    let pair = place - place % 16;
    let partner = scan.pointers.at(place ^ 8);
    // No program points into an arena's bins.
    if partner.is_some_and(|partner| scan.glibc_arenas.contains(&partner)) {
        return 2;
    }
    let is_paired = partner.is_some_and(|partner| could_be_other_link(scan, partner, pointer, target));
    // A large chunk has a second pair of links, after the first.
    let chunks = [pair, pair - 16];
    // A block's own header has a size too, which proves nothing.
    let has_old_size = holder.is_some_and(|holder| {
        chunks.iter().any(|&chunk| chunk > holder.0 && scan.pointers.follows_free_size(chunk))
    });
    let mut from_history = 0;
    for here in chunks.iter().filter(|&&chunk| chunk != pointer + HEADER).flat_map(|&chunk| scan.spells.at(chunk)) {
        for there in scan.spells.at(pointer + HEADER).filter(|there| there.overlaps(here)) {
            from_history = from_history.max(if here.was_surely_binned() && there.was_surely_binned() { 2 } else { 1 });
        }
    }
    u32::from(is_paired) + u32::from(has_old_size && is_paired) + from_history
}

/// The program's own pairs lead to one block, as a cursor and its end do, or to the same member of two.
fn could_be_other_link(scan: &Scan, partner: u64, pointer: u64, target: &Placed) -> bool {
    let is_regular = index_containing(&scan.blocks, partner).is_some_and(|index| {
        let start = scan.blocks[index].0;
        partner == start || start == target.0 || partner - start == pointer - target.0
    });
    partner.is_multiple_of(HEADER) && scan.glibc_heaps.contains(&partner) && !is_regular
}

/// What is known of all the inward pointers to the blocks that nothing else points to.
#[derive(Default)]
pub struct Census {
    by_target: HashMap<StackIndex, Tally>,
    by_holder: HashMap<Option<StackIndex>, Tally>,
    /// Of those that are not links.
    by_offset: HashMap<(StackIndex, u64), u64>,
}

impl Census {
    pub fn add(&mut self, pointer: &Inward) {
        self.by_target.entry(pointer.target).or_default().add(pointer.is_link);
        self.by_holder.entry(pointer.holder).or_default().add(pointer.is_link);
        if !pointer.is_link {
            *self.by_offset.entry((pointer.target, pointer.offset)).or_default() += 1;
        }
    }

    pub fn has_links(&self) -> bool {
        self.by_target.values().any(Tally::is_mostly_links)
    }

    pub fn is_stale(&self, pointer: &Inward) -> bool {
        let Some(target) = self.by_target.get(&pointer.target) else { return false };
        if pointer.is_link {
            return target.is_mostly_links();
        }
        // A link whose neighbours have been overwritten shows no signs. It is taken for one only where links abound
        // at both of its ends, and if it leads to no offset that the program seems to use.
        let uses = self.by_offset.get(&(pointer.target, pointer.offset)).copied().unwrap_or(0);
        let is_usual_offset = uses > 1 + target.others / 64;
        target.is_littered() && self.by_holder.get(&pointer.holder).is_some_and(Tally::is_littered) && !is_usual_offset
    }
}

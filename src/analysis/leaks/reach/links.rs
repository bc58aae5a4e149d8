//! Tells an allocator's old links from the program's pointers.
//!
//! Most allocators chain their free memory with links, and do not wipe those when they hand it out.
//! A link stays in whatever part of a block the program does not write. If it leads to the start of
//! a block, nothing can show that it is not the program's, so only a pointer into the *middle* of a
//! block is ever doubted here.
//!
//! Programs have such pointers too, and one word alone cannot show which it is. So a word is a
//! *link* only if two independent pieces of evidence say so. Even then it is ignored only if that
//! fits the other pointers to blocks of its stack.

use super::evidence::Evidence;
use super::scan::Scan;
use super::{Placed, evidence, index_containing, range_of};
use crate::allocators::Links;
use crate::analysis::stacks::StackIndex;
use foldhash::HashMap;

/// A stack has many links once this many, and a third of all, have been counted for it.
const MANY_LINKS: u64 = 16;

/// Of pointers into the middles of blocks.
#[derive(Clone, Copy, Default)]
struct Tally {
    all: u64,
    links: u64,
    /// Those of the links that have more than a shape.
    backed: u64,
}

impl Tally {
    fn add(&mut self, evidence: Evidence) {
        self.all += 1;
        self.links += u64::from(evidence.count >= 2);
        self.backed += u64::from(evidence.count >= 2 && evidence.is_backed);
    }

    fn has_many_links(&self) -> bool {
        self.links >= MANY_LINKS && 3 * self.links > self.all
    }
}

/// A pointer from the heap into the middle of a block.
pub struct Inward {
    target: StackIndex,
    offset: u64,
    /// The stack of the block that it is stored in, if that is tracked.
    holder: Option<StackIndex>,
    evidence: Evidence,
}

impl Inward {
    /// Whether the pointer is one at all.
    pub fn is(scan: &Scan, place: u64, pointer: u64, target: &Placed) -> bool {
        let is_in_heap = || match scan.origin(target.1).links {
            Links::Paired => scan.arenas.heaps.contains(&place),
            Links::Single => true,
            Links::None => false,
        };
        pointer != target.0 && range_of(target).contains(&pointer) && is_in_heap()
    }

    /// Whether there is more than a shape to say that it is a link. If it is not ignored, it is in
    /// doubt. A shape alone is no reason for that, since clean programs are full of such words.
    pub fn is_backed(&self) -> bool {
        self.evidence.is_backed
    }

    pub fn new(scan: &Scan, place: u64, pointer: u64, target: &Placed) -> Self {
        let holder = index_containing(&scan.blocks, place).map(|index| &scan.blocks[index]);
        let word = evidence::Word {
            place,
            pointer,
            target,
            holder,
        };
        let evidence = match scan.origin(target.1).links {
            Links::Paired => evidence::of_paired_link(scan, &word),
            _ => Evidence {
                is_backed: false,
                count: evidence::of_single_link(scan, &word),
            },
        };
        Self {
            target: target.1.stack,
            offset: pointer - target.0,
            holder: holder.map(|it| it.1.stack),
            evidence,
        }
    }
}

/// What is known of the inward pointers by which blocks were reached.
#[derive(Default)]
pub struct Census {
    by_target: HashMap<StackIndex, Tally>,
    by_holder: HashMap<Option<StackIndex>, Tally>,
    by_both: HashMap<(Option<StackIndex>, StackIndex), Tally>,
    by_offset: HashMap<(StackIndex, u64), Tally>,
    /// By the holder's stack: a sample of all the pointers to blocks that its blocks hold.
    contents: HashMap<StackIndex, Tally>,
    /// The blocks of each stack that are lost even if every pointer is trusted.
    surely_lost: HashMap<StackIndex, u64>,
}

impl Census {
    /// Takes the place and the value of each. A value counts once, by its copy with the most
    /// evidence.
    pub fn of(
        scan: &Scan,
        pointers: &mut Vec<(u64, u64)>,
        surely_lost: &HashMap<StackIndex, u64>,
    ) -> Self {
        pointers.sort_unstable_by_key(|&(place, pointer)| (pointer, place));
        pointers.dedup();
        let mut census = Self {
            surely_lost: surely_lost.clone(),
            ..Self::default()
        };
        for copies in pointers.chunk_by(|one, other| one.1 == other.1) {
            let Some(target) = index_containing(&scan.blocks, copies[0].1) else {
                continue;
            };
            let judged = copies
                .iter()
                .map(|&(place, pointer)| Inward::new(scan, place, pointer, &scan.blocks[target]));
            if let Some(best) = judged.max_by_key(|inward| inward.evidence) {
                census.add(&best);
            }
        }
        census.add_holders(scan);
        census
    }

    fn add(&mut self, pointer: &Inward) {
        self.by_target
            .entry(pointer.target)
            .or_default()
            .add(pointer.evidence);
        self.by_holder
            .entry(pointer.holder)
            .or_default()
            .add(pointer.evidence);
        self.by_both
            .entry((pointer.holder, pointer.target))
            .or_default()
            .add(pointer.evidence);
        self.by_offset
            .entry((pointer.target, pointer.offset))
            .or_default()
            .add(pointer.evidence);
    }

    /// Looks at what else the blocks hold in which those pointers are. Some stacks' blocks hold
    /// little but links.
    fn add_holders(&mut self, scan: &Scan) {
        const MOST_SAMPLES: u64 = 1000;
        for holder in scan
            .blocks
            .iter()
            .filter(|holder| self.by_holder.contains_key(&Some(holder.1.stack)))
        {
            let tally = self.contents.entry(holder.1.stack).or_default();
            for (place, pointer) in scan.pointers.stored_in(range_of(holder)) {
                if tally.all == MOST_SAMPLES {
                    break;
                }
                let target =
                    index_containing(&scan.blocks, pointer).map(|index| &scan.blocks[index]);
                if let Some(target) = target.filter(|target| target.0 != holder.0) {
                    let is_inward = Inward::is(scan, place, pointer, target);
                    tally.add(if is_inward {
                        Inward::new(scan, place, pointer, target).evidence
                    } else {
                        Evidence::default()
                    });
                }
            }
        }
    }

    pub fn links(&self) -> u64 {
        self.by_target
            .values()
            .chain(self.contents.values())
            .map(|tally| tally.links)
            .sum()
    }

    pub fn has_doubts_about(&self, stack: StackIndex) -> bool {
        self.by_target.contains_key(&stack)
    }

    pub fn is_stale(&self, pointer: &Inward) -> bool {
        let Evidence { is_backed, count } = pointer.evidence;
        // Real pointers are backed only by chance, so of those from one stack to another only a few
        // are.
        let between = self
            .by_both
            .get(&(pointer.holder, pointer.target))
            .copied()
            .unwrap_or_default();
        let contents = pointer.holder.and_then(|holder| self.contents.get(&holder));
        let is_among_links = contents
            .is_some_and(|tally| tally.backed >= MANY_LINKS && 2 * tally.backed > tally.all);
        if (count >= 2 && is_backed && 2 * between.backed > between.all)
            || (count > 0 && is_among_links)
        {
            return true;
        }
        // A link whose neighbours have been overwritten shows less evidence. It is taken for one
        // only where links abound, and not if it leads to a member that the program seems to use.
        // The stack must be sure to leak anyway, so that this can never turn a pass into a failure.
        let at_offset = self
            .by_offset
            .get(&(pointer.target, pointer.offset))
            .copied()
            .unwrap_or_default();
        self.by_target
            .get(&pointer.target)
            .is_some_and(Tally::has_many_links)
            && self
                .surely_lost
                .get(&pointer.target)
                .is_some_and(|&lost| lost >= MANY_LINKS)
            && at_offset.all <= 2 + 3 * at_offset.links
            && (count > 0
                || self
                    .by_holder
                    .get(&pointer.holder)
                    .is_some_and(Tally::has_many_links))
    }
}

/// tcmalloc passes free blocks between threads in batches, and leaves the first and the last of
/// each in a table. What a program may give it to keep, such as a hook's object, is small.
pub fn is_in_old_batch(scan: &Scan, place: u64, pointer: u64, target: &Placed) -> bool {
    const SMALLEST: u64 = 512;
    let is_beside_another = || {
        scan.pointers
            .at(place ^ 8)
            .is_some_and(|other| other.abs_diff(pointer) < 1 << 32)
    };
    let is_large_block = pointer == target.0 && target.1.size() >= SMALLEST;
    is_large_block
        && scan.origin(target.1).links == Links::Single
        && scan.batch_tables.contains(&place)
        && is_beside_another()
}

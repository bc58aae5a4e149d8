//! Tells when a block's first word may still be the link that it had while it was free.
//!
//! Some allocators chain the free blocks of each size by plain addresses in their first words. The
//! block that such a link leads to is handed out later, and if it leaks, the link hides that. The
//! program may have stored the very same value, as when it appends to a list, so the word can only
//! be doubted. But most first words that are pointers cannot be links, because of the sizes of the
//! two blocks or the order of their allocations.

use super::scan::Scan;
use super::{Placed, index_containing};
use crate::allocators::Links;
use crate::allocators::glibc::chunk_size;
use crate::analysis::stacks::StackIndex;
use foldhash::{HashMap, HashSet};

/// No larger block is ever in such a list.
const LARGEST_LINKED: u64 = 256 << 10;
/// Nor, under glibc, a larger chunk.
const LARGEST_CACHED: u64 = 1040;

#[derive(Clone, Copy)]
struct Birth(u64);

impl Birth {
    fn serial(self) -> u64 {
        self.0 >> 1
    }

    /// Whether its memory had been freed during the trace.
    fn is_reuse(self) -> bool {
        self.0 & 1 == 1
    }
}

/// The order in which the live blocks were allocated.
#[derive(Clone, Default)]
pub struct Births {
    by_address: HashMap<u64, Birth>,
    count: u64,
}

impl Births {
    pub fn allocated(&mut self, address: u64, is_reuse: bool) {
        self.count += 1;
        self.by_address
            .insert(address, Birth(self.count << 1 | u64::from(is_reuse)));
    }

    pub fn freed(&mut self, address: u64) {
        self.by_address.remove(&address);
    }
}

pub struct FirstWords {
    /// The stacks in one of whose blocks the program is known to have written the first word.
    written: HashSet<StackIndex>,
}

impl FirstWords {
    pub fn of(scan: &Scan) -> Self {
        let is_written = |holder: &&Placed| {
            let pointer = scan.pointers.at(holder.0);
            let target = pointer.and_then(|it| index_containing(&scan.blocks, it));
            target
                .map(|index| &scan.blocks[index])
                .is_some_and(|target| {
                    pointer == Some(target.0) && !could_have_been_linked(scan, holder, target)
                })
        };
        let holders = scan.blocks.iter();
        let holders = holders.filter(|holder| scan.origin(holder.1).may_keep_link);
        Self {
            written: holders.filter(is_written).map(|it| it.1.stack).collect(),
        }
    }

    pub fn may_be_link(&self, scan: &Scan, place: u64, pointer: u64, target: &Placed) -> bool {
        let holder = || {
            let index = scan.blocks.binary_search_by_key(&place, |it| it.0).ok()?;
            Some(&scan.blocks[index])
        };
        pointer == target.0
            && !scan.births.by_address.is_empty()
            && holder().is_some_and(|holder| {
                scan.origin(holder.1).may_keep_link
                    && !self.written.contains(&holder.1.stack)
                    && could_have_been_linked(scan, holder, target)
            })
    }
}

/// A link leads to a block of the same list, which was still free when the holder was allocated.
fn could_have_been_linked(scan: &Scan, holder: &Placed, target: &Placed) -> bool {
    let birth = |block: &Placed| scan.births.by_address.get(&block.0).copied();
    let (Some(of_holder), Some(of_target)) = (birth(holder), birth(target)) else {
        return false;
    };
    let one = holder.1.size();
    let other = target.1.size();
    let is_same_list = match scan.origin(holder.1).links {
        // glibc links only what has been freed. The others link new memory too.
        Links::Paired => {
            chunk_size(one) == chunk_size(other)
                && chunk_size(one) <= LARGEST_CACHED
                && of_holder.is_reuse()
        }
        _ => may_share_class(one, other),
    };
    is_same_list && of_holder.serial() < of_target.serial()
}

/// The classes of tcmalloc and mimalloc are 16 bytes apart at first, and then a third at most.
fn may_share_class(one: u64, other: u64) -> bool {
    let small = one.min(other).max(1);
    let large = one.max(other).max(1);
    match large {
        ..=8 => true,
        9..=128 => small > 8 && small.div_ceil(16) == large.div_ceil(16),
        _ => small > 128 && large <= LARGEST_LINKED && 3 * large <= 4 * small,
    }
}

//! Finds the blocks that nothing points to.
//!
//! A `Scan` copies whatever might be a pointer out of a paused process, and notes which memory is
//! dead. The rest waits until the process runs again. Every doubt is settled in favour of the
//! block: to miss a leak is better than to blame a block that is in use. But a block that only a
//! doubtful word keeps is told apart, so that no gate vouches for it.

mod evidence;
mod exited_threads;
mod first_words;
mod holders;
mod links;
mod marks;
mod origins;
mod pointers;
mod scan;
mod written;

pub use first_words::Births;
pub use holders::Holders;
pub use marks::{LostBlock, lost_blocks};
pub use origins::Origins;
pub use scan::{Paused, Scan};

use super::Block;
use std::ops::Range;

/// A block, and its address.
type Placed = (u64, Block);

fn range_of(&(address, block): &Placed) -> Range<u64> {
    address..address.saturating_add(block.extent())
}

/// The index of the block, in a sorted list, that holds the address.
fn index_containing(blocks: &[Placed], address: u64) -> Option<usize> {
    let index = blocks
        .partition_point(|&(start, _)| start <= address)
        .checked_sub(1)?;
    if range_of(&blocks[index]).contains(&address) {
        Some(index)
    } else {
        None
    }
}

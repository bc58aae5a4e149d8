//! What a compiler has left in a file for its runtime's own use, and `strip` therefore keeps.

use super::elf::Image;
use super::symbols::Call;
use crate::arch::Rule;
use std::ops::Range;

/// For the code that these know, they come before DWARF. `image` is the file that they are from.
pub trait CodeTables: Send + Sync {
    /// Gives `add` each function's code and its rules, until that returns false. Each rule holds up
    /// to the next.
    fn rules(&self, image: &Image, add: &mut dyn FnMut(Range<u64>, Vec<(u64, Rule)>) -> bool);

    /// For each address, the calls from the innermost inlined one outwards. There are none for an
    /// address that they do not know.
    fn calls_at(&self, image: &Image, addresses: &[u64]) -> Vec<Vec<Call>>;
}

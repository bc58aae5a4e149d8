//! Unwind rules: compiled from a file into a table, and followed over a copied stack.

mod borrowed;
mod compile;
mod replay;
mod table;
#[cfg(test)]
mod tests;

pub use borrowed::{BorrowedFrame, Home};
pub use compile::Rules;
pub use replay::{Code, DisplacedReturn, StackCopy, replay};
pub use table::{Mark, Table};

//! What is kept of the events: the stacks, and the blocks that are not freed. None of it needs BPF.

pub mod heaps;
pub mod leaks;
pub mod resident;
pub mod stacks;
pub mod threads;

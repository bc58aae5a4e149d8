//! What is kept of the events: the stacks, and the blocks that are not freed. None of it needs BPF,
//! and none of it opens a file: what it knows of a process comes from an image.

pub mod leaks;
pub mod resident;
pub mod stacks;
pub mod threads;

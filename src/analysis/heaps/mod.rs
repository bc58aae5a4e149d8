//! Reads an allocator's own structures out of a process. No symbols are needed: each is found by its shape.

pub mod glibc;

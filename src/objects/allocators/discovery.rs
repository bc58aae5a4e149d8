//! What a search of one file for allocator functions has found.

use super::names::Found;

/// Some allocation that goes unseen.
#[derive(Clone)]
pub struct Gap {
    /// What is not watched. The file's name is put after it.
    pub what: String,
    /// Why, and what to do.
    pub advice: String,
}

#[derive(Default)]
pub struct Discovery {
    /// One for each address, under its plainest name.
    pub found: Vec<Found>,
    /// The names of those that need no probe, because they call one that has.
    pub passed_on: Vec<String>,
    pub gaps: Vec<Gap>,
}

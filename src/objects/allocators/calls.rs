//! Tells a function that hands requests on to a known allocator from one that serves them itself.

use super::file::File;
use crate::arch::{Destination, Disassembly, Value, follow_paths};
use foldhash::{HashMap, HashSet};

/// How many calls deep a request is followed.
const DEEPEST: u32 = 6;
/// How many functions one question may lead through.
const MOST_FUNCTIONS: usize = 500;

pub struct Calls<'a> {
    pub file: &'a File<'a>,
    pub code: Disassembly<'a>,
}

impl<'a> Calls<'a> {
    pub fn new(file: &'a File<'a>) -> Self {
        Self {
            file,
            code: Disassembly::new(file),
        }
    }

    /// False if all that it returns is null, or comes after a call of a known allocator function.
    pub fn serves_itself(&self, entry: u64) -> bool {
        self.serves(entry, DEEPEST, &mut HashMap::default())
            .is_some_and(|is_null| !is_null)
            || !self.reaches_allocator(entry)
    }

    /// None if no path comes back without such a call. Otherwise, whether all that do return null.
    fn serves(
        &self,
        entry: u64,
        depth: u32,
        known: &mut HashMap<u64, Option<bool>>,
    ) -> Option<bool> {
        if let Some(&answer) = known.get(&entry) {
            return answer;
        }
        if self.never_returns(entry) {
            return None;
        }
        if depth == 0 || known.len() > MOST_FUNCTIONS {
            return Some(false);
        }
        known.insert(entry, Some(false));
        let outcome = follow_paths(&self.code, entry, |transfer| match transfer.to {
            // A callee that either allocates or returns null stands for the allocation.
            Destination::Here(callee) if transfer.is_call => {
                match self.serves(callee, depth - 1, known) {
                    Some(true) => !self.reaches_allocator(callee),
                    answer => answer.is_some(),
                }
            }
            to => !self.file.allocates(to),
        });
        let answer = match outcome {
            Some(outcome) if outcome.results.is_empty() => None,
            Some(outcome) => Some(outcome.results.iter().all(|&result| result == Value::Zero)),
            None => Some(false),
        };
        known.insert(entry, answer);
        answer
    }

    /// Whether any path calls a known allocator function. Those that end in a panic do not count.
    pub fn reaches_allocator(&self, entry: u64) -> bool {
        let mut pending = vec![entry];
        let mut seen = HashSet::default();
        let mut reaches = false;
        while let Some(function) = pending.pop()
            && !reaches
            && seen.len() < MOST_FUNCTIONS
        {
            if !seen.insert(function) || self.never_returns(function) {
                continue;
            }
            follow_paths(&self.code, function, |transfer| {
                reaches |= self.file.allocates(transfer.to);
                if let (Destination::Here(callee), true) = (transfer.to, transfer.is_call) {
                    pending.push(callee);
                }
                !reaches
            });
        }
        reaches
    }

    pub fn never_returns(&self, entry: u64) -> bool {
        self.code.body(entry).never_returns()
    }
}

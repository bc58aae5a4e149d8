//! A file's rules by offset.

use super::Rules;
use crate::arch::Rule;
use crate::objects::elf::Image;
use rangemap::RangeMap;

/// What it means for a stack to pass through some code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// Calls made from here are the allocator's own.
    Allocator,
    /// An operator new that hands the request on.
    Forwarder,
}

/// Holds from its offset in the file up to the next row's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Row {
    pub start: u32,
    pub rule: Rule,
    pub mark: Option<Mark>,
}

/// The size of a row in the kernel.
const LOADED_ROW_BYTES: usize = 12;

#[derive(Default)]
pub struct Table {
    /// Sorted by `start`.
    rows: Vec<Row>,
}

impl Table {
    /// `marks` are added to the rules of their addresses. `entries` are where walks begin,
    /// and have the rule of a first instruction even if the file says nothing.
    pub fn new(image: &Image, rules: Rules, marks: &RangeMap<u64, Mark>, entries: &[u64]) -> Self {
        let mut rules = rules.rows;
        add_boundaries(&mut rules, marks, entries);

        let mut rows: Vec<Row> = Vec::new();
        let mut segments = image.segments.clone();
        segments.sort_by_key(|segment| segment.offset);
        for segment in segments {
            let addresses = segment.address..segment.address + segment.size;
            let inside = rules
                .iter()
                .filter(|(address, _)| addresses.contains(address));
            // No rule holds past the end of the segment.
            let end = (addresses.end, Rule::default());
            for &(address, rule) in inside.chain([&end]) {
                let start = (segment.offset + (address - segment.address)) as u32;
                append(
                    &mut rows,
                    Row {
                        start,
                        rule,
                        mark: marks.get(&address).copied(),
                    },
                );
            }
        }
        rows.shrink_to_fit();
        Self { rows }
    }

    /// For a file that could not be read. Guessing at frame pointers might skip frames unnoticed.
    pub fn ending_stacks() -> Self {
        Self {
            rows: vec![Row {
                start: 0,
                rule: Rule::UNSUPPORTED,
                mark: None,
            }],
        }
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// The memory that it takes, here and in the kernel together.
    pub fn bytes(&self) -> usize {
        self.rows.len() * (size_of::<Row>() + LOADED_ROW_BYTES)
    }

    pub fn row_at(&self, offset: u32) -> Row {
        self.rows[..self.rows.partition_point(|row| row.start <= offset)]
            .last()
            .copied()
            .unwrap_or_default()
    }
}

/// Makes a rule start wherever a mark starts or ends, and gives each entry a rule of its own for
/// one byte.
fn add_boundaries(rules: &mut Vec<(u64, Rule)>, marks: &RangeMap<u64, Mark>, entries: &[u64]) {
    let mark_edges = marks.iter().flat_map(|(range, _)| [range.start, range.end]);
    let after_entries = entries.iter().map(|entry| entry + 1);
    let mut added: Vec<(u64, Rule)> = mark_edges
        .chain(after_entries)
        .map(|address| (address, rule_at(rules, address)))
        .collect();
    added.extend(entries.iter().map(|&entry| (entry, Rule::AT_ENTRY)));
    if !added.is_empty() {
        // The sort is stable, so an added rule comes after one that was at its address, and
        // replaces it.
        rules.extend(added);
        rules.sort_by_key(|&(address, _)| address);
    }
}

fn rule_at(rules: &[(u64, Rule)], address: u64) -> Rule {
    let up_to_address = &rules[..rules.partition_point(|&(start, _)| start <= address)];
    up_to_address
        .last()
        .map(|&(_, rule)| rule)
        .unwrap_or_default()
}

/// A row replaces one with the same start. It is left out if it changes nothing, or would be out of
/// order.
fn append(rows: &mut Vec<Row>, row: Row) {
    rows.pop_if(|last| last.start == row.start);
    if let Some(last) = rows.last()
        && (last.start >= row.start || (last.rule == row.rule && last.mark == row.mark))
    {
        return;
    }
    rows.push(row);
}

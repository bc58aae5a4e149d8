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
pub struct Table(Vec<Row>);

impl Table {
    /// `marks` are added to the rules of their addresses. `entries` are where walks begin,
    /// and have the rule of a first instruction even if the file says nothing.
    pub fn new(image: &Image, rules: Rules, marks: &RangeMap<u64, Mark>, entries: &[u64]) -> Self {
        let mut rules = rules.rows;
        let rule_at = |rules: &[(u64, Rule)], address: u64| {
            rules[..rules.partition_point(|row| row.0 <= address)].last().map(|row| row.1).unwrap_or_default()
        };
        let edges =
            marks.iter().flat_map(|(range, _)| [range.start, range.end]).chain(entries.iter().map(|entry| entry + 1));
        let mut added: Vec<(u64, Rule)> = edges.map(|address| (address, rule_at(&rules, address))).collect();
        added.extend(entries.iter().map(|&entry| (entry, Rule::AT_ENTRY)));
        if !added.is_empty() {
            rules.extend(added);
            rules.sort_by_key(|row| row.0);
        }

        let mut rows: Vec<Row> = Vec::new();
        let mut segments = image.segments.clone();
        segments.sort_by_key(|segment| segment.offset);
        for segment in segments {
            let inside = rules.iter().filter(|row| row.0.wrapping_sub(segment.address) < segment.size);
            for &(address, rule) in inside.chain([&(segment.address + segment.size, Rule::default())]) {
                let mark = marks.get(&address).copied();
                let start = (segment.offset + (address - segment.address)) as u32;
                rows.pop_if(|last| last.start == start);
                if rows.last().is_none_or(|last| last.start < start && (last.rule, last.mark) != (rule, mark)) {
                    rows.push(Row { start, rule, mark });
                }
            }
        }
        rows.shrink_to_fit();
        Self(rows)
    }

    /// For a file that could not be read. Guessing at frame pointers might skip frames unnoticed.
    pub fn ending_stacks() -> Self {
        Self(vec![Row { start: 0, rule: Rule::UNSUPPORTED, mark: None }])
    }

    pub fn rows(&self) -> &[Row] {
        &self.0
    }

    pub fn bytes(&self) -> usize {
        self.0.len() * (size_of::<Row>() + LOADED_ROW_BYTES)
    }

    pub fn row_at(&self, offset: u32) -> Row {
        self.0[..self.0.partition_point(|row| row.start <= offset)].last().copied().unwrap_or_default()
    }
}

//! A file's rules by offset, in the form that BPF searches.

use super::Rules;
use crate::bpf::types::{chunk, row, rule, rule_kind};
use crate::elf::Image;
use rangemap::RangeMap;

impl rule {
    pub fn of_kind(kind: rule_kind) -> Self {
        Self { kind: kind.0 as u8, ..Self::default() }
    }

    pub fn kind(&self) -> rule_kind {
        rule_kind(u32::from(self.kind) & rule_kind::RULE_KIND_MASK.0)
    }

    pub fn is_in_allocator(&self) -> bool {
        u32::from(self.kind) & rule_kind::MARK_ALLOCATOR.0 != 0
    }

    pub fn bits(&self) -> (i32, u8, u8, i8, i8) {
        (self.offset, self.kind, self.base, self.bp, self.bx)
    }
}

#[derive(Default)]
pub struct Table(Vec<row>);

impl Table {
    /// `marks` are added to the rules of their addresses. `entries` are where walks begin,
    /// and have the rule of a first instruction even if the file says nothing.
    pub fn new(image: &Image, rules: Rules, marks: &RangeMap<u64, u8>, entries: &[u64]) -> Self {
        let mut rules = rules.rows;
        let rule_at = |rules: &[(u64, rule)], address: u64| {
            rules[..rules.partition_point(|row| row.0 <= address)].last().map(|row| row.1).unwrap_or_default()
        };
        let edges =
            marks.iter().flat_map(|(range, _)| [range.start, range.end]).chain(entries.iter().map(|entry| entry + 1));
        let mut added: Vec<(u64, rule)> = edges.map(|address| (address, rule_at(&rules, address))).collect();
        added.extend(entries.iter().map(|&entry| (entry, crate::arch::ENTRY_RULE)));
        if !added.is_empty() {
            rules.extend(added);
            rules.sort_by_key(|row| row.0);
        }

        let mut rows: Vec<row> = Vec::new();
        let mut segments = image.segments.clone();
        segments.sort_by_key(|segment| segment.offset);
        for segment in segments {
            let inside = rules.iter().filter(|row| row.0.wrapping_sub(segment.address) < segment.size);
            for &(address, mut rule) in inside.chain([&(segment.address + segment.size, rule::default())]) {
                rule.kind |= marks.get(&address).unwrap_or(&0);
                let start = (segment.offset + (address - segment.address)) as u32;
                rows.pop_if(|last| last.start == start);
                if rows.last().is_none_or(|last| last.start < start && last.rule.bits() != rule.bits()) {
                    rows.push(row { start, rule });
                }
            }
        }
        rows.shrink_to_fit();
        Self(rows)
    }

    /// For a file that could not be read. Guessing at frame pointers might skip frames unnoticed.
    pub fn ending_stacks() -> Self {
        Self(vec![row { start: 0, rule: rule::of_kind(rule_kind::RULE_UNSUPPORTED) }])
    }

    pub fn rows(&self) -> &[row] {
        &self.0
    }

    pub fn rule_at(&self, offset: u32) -> rule {
        self.0[..self.0.partition_point(|row| row.start <= offset)].last().map(|row| row.rule).unwrap_or_default()
    }

    pub fn chunks(&self) -> impl Iterator<Item = chunk> {
        self.0.chunks(chunk::default().rows.len()).map(|rows| {
            let mut chunk = chunk::default();
            chunk.rows[..rows.len()].copy_from_slice(rows);
            chunk
        })
    }
}

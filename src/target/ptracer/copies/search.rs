//! Searches the memory in which a process may have a copy of its code.

use crate::image::{BYTES_PER_READ, Memory, Page, PageMap};
use crate::target::{self, Live, Mapping};
use aho_corasick::{AhoCorasick, Input, MatchKind};
use anyhow::{Context, Result};
use rangemap::RangeSet;
use std::ops::Range;

/// The addresses at which any of the patterns begins. `spared` is searched only where it is
/// executable.
pub fn in_copies(
    pid: i32,
    memory: &dyn Memory,
    patterns: &[Vec<u8>],
    spared: &RangeSet<u64>,
) -> Result<Vec<u64>> {
    if patterns.is_empty() {
        return Ok(Vec::new());
    }
    // Only a search of this kind uses vector instructions.
    let searcher = (AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst)).build(patterns)?;
    let overlap = searcher.max_pattern_len().saturating_sub(1);
    let mut found = Vec::new();
    let mut buffer = vec![0; BYTES_PER_READ as usize + overlap];
    for run in written_runs(pid, spared)? {
        for start in run.clone().step_by(BYTES_PER_READ as usize) {
            let wanted = buffer.len().min((run.end - start) as usize);
            let count = memory.read_some(start, &mut buffer[..wanted]);
            let find_from = |offset| searcher.find(Input::new(&buffer).span(offset..count));
            let hits = std::iter::successors(find_from(0), |hit| find_from(hit.start() + 1));
            found.extend(hits.map(|hit| start + hit.start() as u64));
        }
    }
    found.sort_unstable();
    found.dedup();
    Ok(found)
}

/// To spare this leaves only executable memory.
pub fn all_memory() -> RangeSet<u64> {
    std::iter::once(0..u64::MAX).collect()
}

fn written_runs(pid: i32, spared: &RangeSet<u64>) -> Result<Vec<Range<u64>>> {
    let tid = target::live_thread(pid, 0).context("it has exited")?;
    let process = Live::of_process(pid).context("it has exited")?;
    let page_map = PageMap::of(&process)?;
    let mut mappings = target::mappings(tid)?;
    mappings.retain(may_have_copy);
    let mut runs = Vec::new();
    for mapping in mappings {
        let is_copied = |page: Page| !(is_data_of_file(&mapping) && page.is_of_file());
        let is_written = |page: Page| page.is_in_use() && is_copied(page);
        let parts = if mapping.allows(b'x') {
            vec![mapping.range.clone()]
        } else {
            spared.gaps(&mapping.range).collect()
        };
        for part in parts {
            runs.extend(page_map.runs(part, is_written)?);
        }
    }
    Ok(runs)
}

/// A program's first variables are there, even those that begin as zeros.
fn is_data_of_file(mapping: &Mapping) -> bool {
    mapping.inode != 0 && mapping.permissions == *b"rw-p"
}

pub fn may_have_copied_code(mapping: &Mapping) -> bool {
    mapping.allows(b'x') && may_have_copy(mapping)
}

fn may_have_copy(mapping: &Mapping) -> bool {
    let is_kernels = mapping.path.starts_with(b"[v");
    let is_data = (mapping.allows(b'r') && mapping.inode == 0) || is_data_of_file(mapping);
    !is_kernels && !mapping.is_stub() && (is_data || mapping.may_be_copied_code())
}

//! Searches the memory in which a process may have a copy of its code.

use crate::image::{BYTES_PER_READ, Memory as _, PageMap};
use crate::target::{self, Live, Mapping, Memory};
use aho_corasick::AhoCorasick;
use anyhow::{Context, Result};
use rangemap::RangeSet;
use std::ops::Range;

/// The addresses at which any of the patterns begins. `spared` is searched only where it is
/// executable.
pub fn in_copies(
    pid: i32,
    memory: &Memory,
    patterns: &[Vec<u8>],
    spared: &RangeSet<u64>,
) -> Result<Vec<u64>> {
    let searcher = AhoCorasick::new(patterns)?;
    let overlap = searcher.max_pattern_len().saturating_sub(1);
    let mut found = Vec::new();
    let mut buffer = vec![0; BYTES_PER_READ as usize + overlap];
    for run in written_runs(pid, spared)? {
        for start in run.clone().step_by(BYTES_PER_READ as usize) {
            let wanted = buffer.len().min((run.end - start) as usize);
            let count = memory.read_some(start, &mut buffer[..wanted]);
            let hits = searcher.find_overlapping_iter(&buffer[..count]);
            found.extend(hits.map(|hit| start + hit.start() as u64));
        }
    }
    Ok(found)
}

/// All addresses but those of the smallest mappings of data, which have at most this size together.
pub fn all_but_small_data(pid: i32, most_bytes: u64) -> Result<RangeSet<u64>> {
    let tid = target::live_thread(pid, 0).context("it has exited")?;
    let mut mappings = target::mappings(tid)?;
    mappings.retain(|it| may_have_copy(it) && !it.allows(b'x'));
    mappings.sort_by_key(|it| it.range.end - it.range.start);
    let mut rest = RangeSet::from_iter(std::iter::once(0..u64::MAX));
    let mut bytes = 0;
    for Mapping { range, .. } in mappings {
        bytes += range.end - range.start;
        if bytes > most_bytes {
            break;
        }
        rest.remove(range);
    }
    Ok(rest)
}

/// The executable ones come first, in case time runs out.
fn written_runs(pid: i32, spared: &RangeSet<u64>) -> Result<Vec<Range<u64>>> {
    let tid = target::live_thread(pid, 0).context("it has exited")?;
    let process = Live::of_process(pid).context("it has exited")?;
    let page_map = PageMap::of(&process)?;
    let mut mappings = target::mappings(tid)?;
    mappings.retain(may_have_copy);
    mappings.sort_by_key(|mapping| !mapping.allows(b'x'));
    let mut runs = Vec::new();
    for mapping in mappings {
        let parts = if mapping.allows(b'x') {
            vec![mapping.range]
        } else {
            spared.gaps(&mapping.range).collect()
        };
        for part in parts {
            runs.extend(page_map.runs(part, |page| page.is_present() || page.is_swapped())?);
        }
    }
    Ok(runs)
}

fn may_have_copy(mapping: &Mapping) -> bool {
    let is_kernels = mapping.path.starts_with(b"[v");
    let is_data = mapping.allows(b'r') && mapping.inode == 0;
    !is_kernels && !super::stub::is_stub(mapping) && (is_data || mapping.may_be_copied_code())
}

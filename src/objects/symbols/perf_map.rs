//! The names that a JIT writes to `/tmp/perf-PID.map`.

use crate::files::KeptFile;
use crate::model::Description;
use crate::text::from_bytes;
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

const LARGEST_FILE: u64 = 256 << 20;
const LONGEST_LINE: u64 = 4096;
/// No function is this large, and a line that claimed so would touch every address.
const LARGEST_FUNCTION: u64 = 1 << 24;

#[derive(Clone, Debug, PartialEq)]
pub struct JitFunction {
    pub start: u64,
    pub size: u64,
    pub name: Arc<str>,
}

/// Fills in the functions at the addresses that are the map's keys.
pub fn look_up(process: &Description, wanted: &mut BTreeMap<u64, Option<JitFunction>>) {
    if let Some(file) = open_map(process) {
        parse(BufReader::new((&file).take(LARGEST_FILE)), wanted);
    }
}

fn open_map(process: &Description) -> Option<KeptFile> {
    let (pid, started) = process.identity?;
    let file = process
        .root
        .as_ref()?
        .open(format!("/tmp/perf-{pid}.map"))
        .ok()?;
    // An older file is that of an earlier process with this PID. Start times are good to a second
    // or two.
    let is_stale = file.metadata().ok()?.mtime() + 2 < started as i64;
    if is_stale { None } else { Some(file) }
}

/// Where code has been replaced, the last line holds.
pub fn parse(mut map: impl BufRead, wanted: &mut BTreeMap<u64, Option<JitFunction>>) {
    let mut line = Vec::new();
    while map
        .by_ref()
        .take(LONGEST_LINE)
        .read_until(b'\n', &mut line)
        .is_ok_and(|length| length > 0)
    {
        if let Some((start, size, name)) = fields(&line) {
            // Most lines cover no wanted address, so the name is copied only when one does.
            let mut shared_name: Option<Arc<str>> = None;
            for (_, function) in wanted.range_mut(start..start.saturating_add(size)) {
                let name = shared_name
                    .get_or_insert_with(|| from_bytes(name).into())
                    .clone();
                *function = Some(JitFunction { start, size, name });
            }
        }
        line.clear();
    }
}

/// A line is `START SIZE NAME`, with the numbers in hexadecimal.
fn fields(line: &[u8]) -> Option<(u64, u64, &[u8])> {
    let mut fields = line.trim_ascii().splitn(3, |&byte| byte == b' ');
    let mut number = || {
        u64::from_str_radix(
            str::from_utf8(fields.next()?)
                .ok()?
                .trim_start_matches("0x"),
            16,
        )
        .ok()
    };
    let start = number()?;
    let size = number()?;
    let name = fields.next()?;
    if size < LARGEST_FUNCTION {
        Some((start, size, name))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_lines_win_and_bad_ones_are_passed_over() {
        let mut wanted = BTreeMap::from([(0x1008, None), (0x2000, None), (0x1020, None)]);
        parse(
            &b"1000 20 old\nnonsense\n0x1000 0x10 JS:*f a.js:1\r\n2000 1 \xff"[..],
            &mut wanted,
        );
        let names: Vec<_> = wanted
            .values()
            .map(|function| function.as_ref().map(|it| &*it.name))
            .collect();
        assert_eq!(names, [Some("JS:*f a.js:1"), None, Some("\\xff")]);
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_text_names_only_addresses_inside_a_function(map in
            "([0-9a-fx]{0,17} [0-9a-f]{0,3} .{0,4}\n?){0,9}", address in 0..4096u64) {
            let mut wanted = BTreeMap::from([(address, None), (u64::MAX, None)]);
            parse(map.as_bytes(), &mut wanted);
            assert!(wanted.iter().all(|(at, found)| found.as_ref().is_none_or(|it| at - it.start < it.size)));
        }
    }
}

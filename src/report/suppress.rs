//! LeakSanitizer's suppression files.

use super::{Stack, Suppressed, read_text};
use crate::model::{Frame, Totals};
use anyhow::{Result, bail};
use foldhash::HashMap;
use regex::RegexSet;
use std::path::PathBuf;
use std::sync::Arc;

const SIZE_LIMIT: u64 = 16 << 20;

#[derive(Default)]
pub struct Suppressions {
    rules: Vec<String>,
    patterns: RegexSet,
}

/// A pattern matches anywhere unless anchored with `^` or `$`, and `*` stands for any text.
fn to_regex(pattern: &str) -> String {
    let (start, pattern) = pattern.strip_prefix('^').map_or(("", pattern), |rest| ("^", rest));
    let (end, pattern) = pattern.strip_suffix('$').map_or(("", pattern), |rest| ("$", rest));
    format!("{start}{}{end}", pattern.split('*').map(regex::escape).collect::<Vec<_>>().join(".*"))
}

impl Suppressions {
    pub fn load(paths: &[PathBuf]) -> Result<Self> {
        let (mut rules, mut patterns) = (Vec::new(), Vec::new());
        for path in paths {
            let text = read_text(path, SIZE_LIMIT)?.replace("\r\n", "\n");
            for (line, number) in text.split(['\n', '\r']).zip(1..) {
                // No name holds " #", though a C++ lambda's holds "#".
                let line = line.replace('\t', " ");
                let line = line
                    .split(" #")
                    .next()
                    .unwrap_or_default()
                    .trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
                if line.is_empty() || line.starts_with('#') {
                    continue;
                }
                let rule = line.split_once(':').filter(|(kind, _)| kind.trim().eq_ignore_ascii_case("leak"));
                let Some(pattern) = rule.map(|(_, pattern)| pattern.trim()).filter(|pattern| !pattern.is_empty())
                else {
                    let start: String = line.chars().take(60).collect();
                    bail!(
                        "{}: line {number}: `{start}` is not a rule; write leak:PATTERN, or start a comment with #",
                        path.display()
                    );
                };
                rules.push(format!("leak:{pattern}"));
                patterns.push(to_regex(pattern));
            }
        }
        Ok(Self { rules, patterns: regex::RegexSetBuilder::new(patterns).size_limit(1 << 28).build()? })
    }

    fn first_match(&self, frame: &Frame) -> Option<usize> {
        let texts = [&frame.function, &frame.file, &frame.module].into_iter().flatten();
        texts.filter_map(|text| self.patterns.matches(text).iter().next()).min()
    }

    /// Removes the stacks that a rule matches, and says what each rule hid.
    pub fn apply(&self, stacks: &mut Vec<Stack>) -> Vec<Suppressed> {
        let (mut hidden, mut known) = (vec![Totals::default(); self.rules.len()], HashMap::default());
        stacks.retain(|stack| {
            let mut frames = stack.frames.iter().filter(|_| !self.rules.is_empty());
            let rule =
                frames.find_map(|frame| *known.entry(Arc::as_ptr(frame)).or_insert_with(|| self.first_match(frame)));
            rule.inspect(|&rule| hidden[rule] += stack.totals()).is_none()
        });
        let rules = self.rules.iter().cloned().zip(hidden);
        rules.map(|(rule, Totals { bytes, count })| Suppressed { rule, bytes, count }).collect()
    }
}

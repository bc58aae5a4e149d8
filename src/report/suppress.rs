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
    /// As reports show them: `leak:PATTERN`.
    rules: Vec<String>,
    /// One for each rule, in the same order.
    patterns: RegexSet,
}

/// A pattern matches anywhere unless anchored with `^` or `$`, and `*` stands for any text.
fn to_regex(pattern: &str) -> String {
    let start = if pattern.starts_with('^') { "^" } else { "" };
    let end = if pattern.ends_with('$') { "$" } else { "" };
    let between_anchors = &pattern[start.len()..pattern.len() - end.len()];
    let literals: Vec<String> = between_anchors.split('*').map(regex::escape).collect();
    format!("{start}{}{end}", literals.join(".*"))
}

/// The line without its comment and the space around it.
fn strip_comment(line: &str) -> String {
    // The name of a C++ lambda has a "#" in it, but no name has " #".
    let line = line.replace('\t', " ");
    let before_comment = line.split(" #").next().unwrap_or_default();
    // Files that were joined with `cat` can have a byte order mark on any line.
    let text = before_comment.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    if text.starts_with('#') { String::new() } else { text.into() }
}

/// The pattern in `leak:PATTERN`, or None if the line is not such a rule.
fn pattern_of(line: &str) -> Option<&str> {
    let (kind, pattern) = line.split_once(':')?;
    let pattern = pattern.trim();
    if kind.trim().eq_ignore_ascii_case("leak") && !pattern.is_empty() { Some(pattern) } else { None }
}

impl Suppressions {
    pub fn load(paths: &[PathBuf]) -> Result<Self> {
        let mut rules = Vec::new();
        let mut patterns = Vec::new();
        for path in paths {
            let text = read_text(path, SIZE_LIMIT)?.replace("\r\n", "\n");
            for (line, number) in text.split(['\n', '\r']).zip(1..) {
                let line = strip_comment(line);
                if line.is_empty() {
                    continue;
                }
                let Some(pattern) = pattern_of(&line) else {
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

    /// The index of the first rule that matches the frame's function, file or module.
    fn first_match(&self, frame: &Frame) -> Option<usize> {
        let texts = [&frame.function, &frame.file, &frame.module].into_iter().flatten();
        texts.filter_map(|text| self.patterns.matches(text).iter().next()).min()
    }

    /// Removes the stacks that a rule matches, and says what each rule hid.
    pub fn apply(&self, stacks: &mut Vec<Stack>) -> Vec<Suppressed> {
        if self.rules.is_empty() {
            return Vec::new();
        }
        let mut hidden_by_rule = vec![Totals::default(); self.rules.len()];
        // Stacks share their frames, so each frame's answer is kept under its address.
        let mut answers = HashMap::default();
        stacks.retain(|stack| {
            for frame in &stack.frames {
                let answer = *answers.entry(Arc::as_ptr(frame)).or_insert_with(|| self.first_match(frame));
                if let Some(rule) = answer {
                    hidden_by_rule[rule] += stack.totals();
                    return false;
                }
            }
            true
        });
        let rules = self.rules.iter().cloned().zip(hidden_by_rule);
        rules.map(|(rule, Totals { bytes, count })| Suppressed { rule, bytes, count }).collect()
    }
}

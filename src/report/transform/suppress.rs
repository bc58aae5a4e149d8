//! LeakSanitizer's suppression files.

use crate::model::{HeldPart, Hex, Totals};
use crate::report::data::{Stack, Suppressed};
use crate::report::frames::callers;
use crate::report::text_file::read_text;
use aho_corasick::AhoCorasick;
use anyhow::{Result, bail};
use foldhash::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

const SIZE_LIMIT: u64 = 16 << 20;

#[derive(Default)]
pub struct Suppressions {
    patterns: Vec<String>,
    /// Finds the longest literal piece of each pattern, so that only a few of thousands have to be
    /// tried on a text.
    pieces: Option<AhoCorasick>,
}

/// By the id of a stack that leads to others: the rule that matches it.
type Hiders = HashMap<Hex, usize>;

/// The text between a pattern's anchors, and whether it has each.
fn without_anchors(pattern: &str) -> (bool, &str, bool) {
    let rest = pattern.strip_prefix('^').unwrap_or(pattern);
    (
        pattern.starts_with('^'),
        rest.strip_suffix('$').unwrap_or(rest),
        rest.ends_with('$'),
    )
}

/// A pattern matches anywhere unless anchored with `^` or `$`, and `*` stands for any text.
fn matches(pattern: &str, text: &str) -> bool {
    let (at_start, inner, at_end) = without_anchors(pattern);
    let mut rest = text;
    let last = inner.matches('*').count();
    for (index, piece) in inner.split('*').enumerate() {
        let is_at_start = at_start && index == 0;
        let is_at_end = at_end && index == last;
        let place = if is_at_end {
            rest.strip_suffix(piece).map(str::len)
        } else {
            rest.find(piece)
        };
        match place {
            Some(place) if place == 0 || !is_at_start => rest = &rest[place + piece.len()..],
            _ => return false,
        }
    }
    true
}

/// Takes some blocks out of a stack's figures.
fn subtract(stack: &mut Stack, part: &HeldPart) {
    stack.bytes = stack.bytes.saturating_sub(part.bytes);
    stack.count = stack.count.saturating_sub(part.count);
    for bucket in &mut stack.histogram {
        let taken = part
            .histogram
            .iter()
            .find(|taken| taken.size == bucket.size);
        bucket.count = bucket
            .count
            .saturating_sub(taken.map_or(0, |taken| taken.count));
    }
    stack.histogram.retain(|bucket| bucket.count > 0);
}

/// The line without its comment and the space around it.
fn strip_comment(line: &str) -> String {
    // The name of a C++ lambda has a "#" in it, but no name has " #".
    let line = line.replace('\t', " ");
    let before_comment = line.split(" #").next().unwrap_or_default();
    // Files that were joined with `cat` can have a byte order mark on any line.
    let text = before_comment.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    if text.starts_with('#') {
        String::new()
    } else {
        text.into()
    }
}

/// The pattern in `leak:PATTERN`, or None if the line is not such a rule.
fn pattern_of(line: &str) -> Option<&str> {
    let (kind, pattern) = line.split_once(':')?;
    let pattern = pattern.trim();
    if kind.trim().eq_ignore_ascii_case("leak") && !pattern.is_empty() {
        Some(pattern)
    } else {
        None
    }
}

impl Suppressions {
    pub fn load(paths: &[PathBuf]) -> Result<Self> {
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
                        "{}: line {number}: `{start}` is not a rule; write leak:PATTERN, or start \
                         a comment with #",
                        path.display()
                    );
                };
                patterns.push(pattern.to_string());
            }
        }
        Self::of(patterns)
    }

    fn of(patterns: Vec<String>) -> Result<Self> {
        let pieces = patterns.iter().map(|it| {
            without_anchors(it)
                .1
                .split('*')
                .max_by_key(|piece| piece.len())
        });
        Ok(Self {
            pieces: Some(AhoCorasick::new(pieces.flatten())?),
            patterns,
        })
    }

    /// The index of the first rule that matches the text.
    fn first_match(&self, text: &str) -> Option<usize> {
        let candidates = self
            .pieces
            .as_ref()?
            .find_overlapping_iter(text)
            .map(|found| found.pattern().as_usize());
        candidates
            .filter(|&rule| matches(&self.patterns[rule], text))
            .min()
    }

    /// The rule for the innermost frame whose function, file or module matches one. Frames share
    /// their texts, so each text's answer is kept.
    fn rule_for(
        &self,
        stack: &Stack,
        answers: &mut HashMap<Arc<str>, Option<usize>>,
    ) -> Option<usize> {
        callers(stack).iter().find_map(|frame| {
            let texts = [&frame.function, &frame.file, &frame.module]
                .into_iter()
                .flatten();
            texts
                .filter_map(|text| {
                    *answers
                        .entry(text.clone())
                        .or_insert_with(|| self.first_match(text))
                })
                .min()
        })
    }

    pub fn hiders(&self, stacks: &[Stack]) -> Hiders {
        let mut answers = HashMap::default();
        stacks
            .iter()
            .filter_map(|stack| Some((stack.id?, self.rule_for(stack, &mut answers)?)))
            .collect()
    }

    /// Removes the stacks that a rule matches and the blocks that those lead to, and says what each
    /// rule hid.
    pub fn apply(&self, stacks: &mut Vec<Stack>, hiders: &Hiders) -> Vec<Suppressed> {
        if self.patterns.is_empty() {
            return Vec::new();
        }
        let mut hidden_by_rule = vec![Totals::default(); self.patterns.len()];
        let mut answers = HashMap::default();
        stacks.retain_mut(|stack| {
            if let Some(rule) = self.rule_for(stack, &mut answers) {
                hidden_by_rule[rule] += stack.totals();
                return false;
            }
            let count = stack.count;
            for part in std::mem::take(&mut stack.held_by) {
                match part.stacks.iter().filter_map(|id| hiders.get(id)).min() {
                    Some(&rule) => {
                        hidden_by_rule[rule] += Totals::new(part.bytes, part.count);
                        subtract(stack, &part);
                    }
                    None => stack.held_by.push(part),
                }
            }
            stack.count > 0 || count == 0
        });
        let rules = self
            .patterns
            .iter()
            .map(|pattern| format!("leak:{pattern}"))
            .zip(hidden_by_rule);
        rules
            .map(|(rule, Totals { bytes, count, .. })| Suppressed { rule, bytes, count })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn patterns_match_as_their_regular_expressions_do(pattern in "\\^?[ab*]{0,4}\\$?", text in "[ab]{0,5}") {
            let expected = regex::Regex::new(&pattern.replace('*', ".*")).unwrap().is_match(&text);
            let rules = super::Suppressions::of(vec![pattern]).unwrap();
            prop_assert_eq!(rules.first_match(&text).is_some(), expected);
        }
    }
}

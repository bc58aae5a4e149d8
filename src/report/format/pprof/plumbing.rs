//! The functions that pprof is to leave out, so that it ranks the program's and not `malloc`.

use crate::model::Frame;
use crate::report::Report;
use crate::report::frames::callers;
use crate::report::own_code::{self, Owner};
use crate::text::printable;
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::sync::Arc;

/// pprof matches a name without its parameters.
fn as_matched(name: &str) -> &str {
    let name = name.strip_prefix('.').unwrap_or(name);
    let opens_parameters = |&(index, _): &(usize, &str)| {
        let rest = &name[index..];
        let is_operator = name[..index].ends_with("operator") && rest.starts_with("()");
        !is_operator && !rest.starts_with("(anonymous namespace)")
    };
    let found = name.match_indices('(').find(opens_parameters);
    found.map_or(name, |(index, _)| &name[..index])
}

/// The value of `drop_frames`. pprof drops a frame that matches, and all that it has called. So a
/// name is listed only if it is never found above the program's own code, as `qsort` can be.
pub fn pattern(report: &Report) -> String {
    /// Stacks share their frames, so each is judged only once.
    struct Seen<'a> {
        frame: &'a Frame,
        is_plumbing: bool,
        may_drop: bool,
    }
    let mut seen = HashMap::<*const Frame, Seen<'_>>::default();
    for stack in &report.stacks {
        let is_plumbing = |frame| {
            let new = || Seen {
                frame: Arc::as_ref(frame),
                is_plumbing: own_code::owner(frame) == Owner::Plumbing,
                may_drop: true,
            };
            seen.entry(Arc::as_ptr(frame))
                .or_insert_with(new)
                .is_plumbing
        };
        let kinds: Vec<bool> = stack.frames.iter().map(is_plumbing).collect();
        let first_own = kinds.iter().position(|&is_plumbing| !is_plumbing);
        let first_kept = first_own.unwrap_or(stack.frames.len() - callers(stack).len());
        for frame in &stack.frames[first_kept..] {
            seen.entry(Arc::as_ptr(frame))
                .and_modify(|it| it.may_drop = false);
        }
    }
    let mut names = BTreeMap::<String, bool>::new();
    for Seen {
        frame, may_drop, ..
    } in seen.values()
    {
        let name = as_matched(&printable(&frame.name())).to_string();
        *names.entry(name).or_insert(true) &= may_drop;
    }
    names.retain(|name, may_drop| *may_drop && !name.is_empty());
    let escaped: Vec<String> = names.keys().map(|name| regex::escape(name)).collect();
    escaped.join("|")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Stack;

    #[test]
    fn only_what_is_never_above_the_programs_code_is_dropped() {
        let stack = |names: &[&str]| Stack {
            frames: names.iter().map(|it| Arc::new(Frame::label(it))).collect(),
            ..Stack::default()
        };
        let stacks = vec![
            stack(&[
                "malloc",
                "operator new(unsigned long)",
                "std::sort(int*)",
                "load",
                "main",
            ]),
            stack(&["calloc", "xcalloc", "compare", "std::sort(char*)", "main"]),
        ];
        let report = Report {
            stacks,
            ..Report::default()
        };
        assert_eq!(pattern(&report), "calloc|malloc|operator new|xcalloc");
    }
}

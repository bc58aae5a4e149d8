//! The options that go with `--check` and `--input`, and how a mode refuses all the others.
//!
//! Each mode lists what it uses, and not what it refuses. An option that is added later is then a usage error in every
//! mode until someone makes it work there, and is never accepted to no effect.

use clap::Arg;

/// These go with any mode.
const ALWAYS: [&str; 2] = ["quiet", "verbose"];

/// What decides which programs are loaded, how large their maps are, and to what they are attached.
#[rustfmt::skip]
const WITH_CHECK: &[&str] = &[
    // The target
    "pid", "follow", "command", "words", "user", "name", "process", "cgroup", "only",
    // The hooks and their settings
    "source", "kernel", "mmap", "unreachable", "in_process", "no_return_probes", "allocator", "debug_dir", "no_hold",
    "max_hold", "min_size", "max_size", "sample", "weight", "major", "slower", "mapping", "summary", "events", "wide",
    "by_file",
    // The sizes of the maps
    "max_memory", "buffer_size", "max_processes", "max_threads", "max_files", "max_stacks", "max_depth",
];

#[rustfmt::skip]
const WITH_INPUT: &[&str] = &[
    // The filters
    "top", "min", "exclude", "include", "depth", "merge", "suppress", "baseline", "weight",
    // The output
    "format", "output", "output_dir", "by_function", "all_frames", "debug_dir", "fail_over", "label", "push",
    "push_token_file", "push_timeout",
];

/// For clap's `mut_args`: the option `mode` goes with these others only. Not every tool need have them all.
pub fn only_with(mode: &'static str, allowed: &'static [&'static str]) -> impl FnMut(Arg) -> Arg {
    move |arg| {
        let id = arg.get_id().as_str();
        if id == mode || ALWAYS.contains(&id) || allowed.contains(&id) { arg } else { arg.conflicts_with(mode) }
    }
}

pub fn of_check() -> impl FnMut(Arg) -> Arg {
    only_with("check", WITH_CHECK)
}

pub fn of_input() -> impl FnMut(Arg) -> Arg {
    only_with("input", WITH_INPUT)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::{KmallocTop, MallocStacks, MemLeak, Mmfilepage, Pfaults};
    use clap::CommandFactory;

    #[test]
    fn every_listed_option_exists() {
        let tools = [
            MemLeak::command(),
            MallocStacks::command(),
            KmallocTop::command(),
            Pfaults::command(),
            Mmfilepage::command(),
        ];
        for id in [WITH_CHECK, WITH_INPUT].concat() {
            assert!(tools.iter().flat_map(|tool| tool.get_arguments()).any(|arg| arg.get_id() == id), "{id}");
        }
    }
}

//! Holds the two unwinders to the same answers: BPF's, and `replay`, which finishes a deferred walk
//! in user space.
//!
//! Each seed gives a library of functions with every kind of rule, and random chains of calls
//! through them. The functions fault on fresh pages as they go, so the stack of every fault is
//! known beforehand. This needs root and an assembler, which only the arm64 guests have.

#[cfg_attr(target_arch = "x86_64", path = "unwinders/x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "unwinders/aarch64.rs")]
mod arch;
mod common;
#[path = "trace/tool_maps.rs"]
mod tool_maps;

use common::*;
use libbpf_rs::MapCore;
use nix::sys::signal::Signal;
use std::collections::{BTreeMap, BTreeSet};

/// Stands for a frame in code that has no file.
const ANONYMOUS: &str = "[anonymous]";

/// SplitMix64, so that a seed means the same for ever.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e3779b97f4a7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58476d1ce4e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d049bb133111eb);
        (mixed ^ mixed >> 31) as usize % limit
    }

    fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len())]
    }
}

/// What becomes of a walk at a function's frame.
#[derive(Clone, Copy, PartialEq)]
enum Unwinding {
    GoesOn,
    /// The function says that it has no caller, except at its first and last fault. The stack is
    /// complete.
    EndsAfterEntry,
    /// From any frame within, the stack is cut here.
    OnlyIfInnermost,
}

/// A link of a chain. Its name begins with `link_`.
struct Function {
    name: String,
    text: String,
    /// In each call.
    faults: u64,
    unwinding: Unwinding,
    /// The frames between it and the next link, innermost first.
    between: &'static [&'static str],
}

impl Function {
    /// It faults before its first step, and after each.
    fn new(
        name: String,
        steps: &[String],
        unwinding: Unwinding,
        between: &'static [&'static str],
    ) -> Self {
        let touch = arch::touch();
        let body: String = steps
            .iter()
            .map(|step| format!("{step}\n{touch}\n"))
            .collect();
        let text = define(&name, &format!("{touch}\n{body}ret"));
        Self {
            name,
            text,
            faults: steps.len() as u64 + 1,
            unwinding,
            between,
        }
    }
}

fn define(name: &str, body: &str) -> String {
    format!(
        ".p2align 4\n.type {name}, \
         %function\n{name}:\n.cfi_startproc\n{body}\n.cfi_endproc\n.size {name}, .-{name}\n"
    )
}

fn library_text(functions: &[&Function], chains: &[Vec<&Function>]) -> String {
    let mut text = String::from(".text\ntext_start:\n");
    text.extend(functions.iter().map(|function| function.text.as_str()));
    text += &format!(".globl run_chains\n{}run_chains_end:\n", arch::runner());
    // The flags are SA_NODEFER, SA_RESTORER and SA_SIGINFO.
    text += ".data\naction: .quad handler, 0x44000004, .Lrestorer, 0\nchains:\n";
    text.extend((0..chains.len()).map(|index| format!(".quad .Lchain{index}\n")));
    text += ".quad 0\n";
    for (index, chain) in chains.iter().enumerate() {
        let names: Vec<_> = chain
            .iter()
            .map(|function| function.name.as_str())
            .collect();
        text += &format!(".Lchain{index}: .quad {}\n", names.join(", "));
    }
    text + ".section .note.GNU-stack, \"\", %progbits\n"
}

/// The number of faults of each stack. A stack is its frames up to `main`, innermost first, and
/// whether it is complete.
type Faults = BTreeMap<(Vec<String>, bool), u64>;

fn expected_faults(chains: &[Vec<&Function>]) -> Faults {
    let mut faults = Faults::new();
    for chain in chains {
        // What a walk finds beyond the link at hand.
        let mut outer = ["run_chains", "generated", "main"]
            .map(String::from)
            .to_vec();
        let mut complete = true;
        for link in chain {
            let alone = vec![link.name.clone()];
            let whole = [alone.clone(), outer].concat();
            let mut with_callers = link.faults;
            if link.unwinding == Unwinding::EndsAfterEntry {
                with_callers = 2;
                *faults.entry((alone.clone(), true)).or_default() += link.faults - 2;
            }
            *faults.entry((whole.clone(), complete)).or_default() += with_callers;
            (outer, complete) = match link.unwinding {
                Unwinding::GoesOn => (whole, complete),
                Unwinding::EndsAfterEntry => (alone, true),
                Unwinding::OnlyIfInnermost => (alone, false),
            };
            outer.splice(..0, link.between.iter().map(|name| name.to_string()));
        }
    }
    faults
}

fn reported_faults(report: &Report) -> Faults {
    let mut faults = Faults::new();
    for stack in report.stacks() {
        let mut names = Vec::new();
        for frame in list(&stack["frames"]) {
            let name = frame["function"].as_str().unwrap_or(ANONYMOUS);
            names.push(name.to_string());
            if name == "main" {
                break;
            }
        }
        if names.first().is_some_and(|name| name.starts_with("link_")) {
            *faults
                .entry((names, stack["complete"] == true))
                .or_default() += figures(stack).1;
        }
    }
    faults
}

#[derive(Clone, Copy, Debug)]
enum Unwinder {
    Bpf,
    Replay,
}

fn all_threads_are_stopped(pid: u32) -> bool {
    let mut threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    threads.all(|thread| {
        let status = std::fs::read_to_string(thread.unwrap().path().join("status"));
        status.is_ok_and(|status| status.contains("State:\tT"))
    })
}

fn trace(library: &str, pages: u64, unwinder: Unwinder) -> Report {
    let mut target = Gated::start(&format!("@frames-glibc generated {library} {pages}"));
    let mut tool = tracer(&format!(
        "malloc-stacks -v --source faults --buffer-size 128M -f json -p {}",
        target.pid()
    ));
    let tables = tool_maps::map_of(tool.pid(), "tables");
    let chunks_at_start = tables.keys().count();
    let table_is_loaded = format!("{library}: ");
    // The target's first advance loads the library, and its second runs the chains.
    match unwinder {
        Unwinder::Bpf => {
            target.advance();
            tool = tool.wait_for(&table_is_loaded);
            assert!(tables.keys().count() > chunks_at_start);
            target.advance();
        }
        Unwinder::Replay => {
            tool.signal(Signal::SIGSTOP);
            until("the tool has stopped", || {
                all_threads_are_stopped(tool.pid())
            });
            target.advance();
            target.advance();
            // Every chain has run, and BPF still has no table for it, so it had to defer every
            // walk.
            assert_eq!(tables.keys().count(), chunks_at_start);
            tool.signal(Signal::SIGCONT);
            tool = tool.wait_for(&table_is_loaded);
        }
    }
    target.finish();
    tool.finish().report().lossless()
}

fn check(seed: u64) {
    let random = &mut Random(seed);
    let callers = arch::callers(random);
    let leaves = arch::leaves();
    // Every function is in some chain, whatever the seed.
    let mut chains = Vec::new();
    for (index, caller) in callers.iter().enumerate() {
        let mut chain: Vec<_> = (0..random.below(8))
            .map(|_| random.pick(&callers))
            .collect();
        chain.insert(random.below(chain.len() + 1), caller);
        chain.push(&leaves[index % leaves.len()]);
        chains.push(chain);
    }

    let dir = scratch();
    let source = path_in(&dir, "chains.s");
    let library = path_in(&dir, "chains.so");
    std::fs::write(
        &source,
        library_text(&callers.iter().chain(&leaves).collect::<Vec<_>>(), &chains),
    )
    .unwrap();
    sh(&format!("as -o {source}.o {source}")).ok();
    sh(&format!("ld -shared -o {library} {source}.o")).ok();

    let expected = expected_faults(&chains);
    let mut differences = Vec::new();
    for unwinder in [Unwinder::Bpf, Unwinder::Replay] {
        let found = reported_faults(&trace(&library, expected.values().sum(), unwinder));
        for stack in expected.keys().chain(found.keys()).collect::<BTreeSet<_>>() {
            let [wanted, got] =
                [&expected, &found].map(|faults| faults.get(stack).copied().unwrap_or(0));
            if got != wanted {
                differences.push(format!(
                    "{unwinder:?} has {got} faults, not {wanted}, at {stack:?}"
                ));
            }
        }
    }
    assert!(
        differences.is_empty(),
        "with seed {seed}:\n{}",
        differences.join("\n")
    );
}

#[test]
fn both_unwinders_find_the_chains_that_were_generated() {
    for seed in 1..=if emulated() { 2 } else { 8 } {
        check(seed);
    }
}

//! Changes the code of a paused process. The process is sound after every single step, since the holder can be
//! killed at any of them.

use super::protocol::Edit;
use crate::arch::{self, Registers};
use crate::target::{Memory, is_alive, mappings, proc_path};
use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;
use std::ops::Range;

/// How much of each stack is searched for a signal frame.
const STACK_BYTES: u64 = 256 << 10;
const MOST_STACKS: usize = 4;

pub fn write_code(memory: &Memory, address: u64, bytes: &[u8]) -> Result<()> {
    memory
        .write(address, bytes)
        .context("its code cannot be written; the kernel's proc_mem.force_override, or a security module, forbids that")
}

/// Makes the edits that have not been made yet. Every thread of the process must be stopped.
pub fn edit(threads: &[i32], edits: &[Edit]) -> Result<()> {
    let memory = Memory::writable(*threads.first().context("it has exited")?)?;
    let mut needed = Vec::new();
    for edit in edits {
        let mut found = vec![0; edit.old.len()];
        let is_readable = memory.read(edit.address, &mut found).is_ok();
        if is_readable && found == edit.old {
            needed.push(edit);
        } else {
            ensure!(
                edit.is_optional || found.starts_with(&edit.new),
                "its code at {:#x} has just changed",
                edit.address
            );
        }
    }
    let moves: Vec<(u64, u64)> = needed.iter().flat_map(|edit| &edit.moves).copied().collect();
    if !moves.is_empty() {
        move_threads(threads, &memory, &moves)?;
    }
    for edit in needed {
        write_code(&memory, edit.address, &edit.new)?;
    }
    Ok(())
}

/// A thread that is inside the bytes to be replaced, or that a signal handler will send back there, goes to
/// the copy of those instructions instead. The copy does the same, so this is right even if no edit follows.
fn move_threads(threads: &[i32], memory: &Memory, moves: &[(u64, u64)]) -> Result<()> {
    let copy_of = |address: u64| moves.iter().find(|(from, _)| *from == address).map(|&(_, to)| to);
    let span = moves.iter().map(|it| it.0).min().unwrap_or(0)..=moves.iter().map(|it| it.0).max().unwrap_or(0);
    let mappings = mappings(threads[0])?;
    for &tid in threads {
        let registers = Registers::of(Pid::from_raw(tid));
        let Some((sp, ip)) = registers.as_ref().map(|it| (it.sp(), it.ip())).or_else(|| place_of_sleeper(tid)) else {
            ensure!(!is_alive(tid), "one of its threads would not stop; try again");
            continue;
        };
        let sp = sp & !7;
        if let Some(copy) = copy_of(ip) {
            registers.context("one of its threads would not stop; try again")?.set_ip(Pid::from_raw(tid), copy);
        }
        // A handler on a stack of its own may have interrupted another, whose frame is on the stack that it left.
        let (mut starts, mut searched) = (vec![sp], Vec::<Range<u64>>::new());
        while let Some(start) = starts.pop() {
            let Some(stack) = mappings.iter().find(|mapping| mapping.range.contains(&start)) else { continue };
            if searched.len() == MOST_STACKS || searched.iter().any(|range| range.contains(&start)) {
                continue;
            }
            let end = stack.range.end.min(start + STACK_BYTES);
            searched.push(start..end);
            let words = memory.words(start, ((end - start) / 8) as usize).unwrap_or_default();
            starts.extend(arch::interrupted_stacks(&words).map(|sp| sp & !7));
            // Nothing but a saved instruction pointer holds the address of a function's second instruction.
            for (word, place) in words.into_iter().zip((start..).step_by(8)) {
                if span.contains(&word)
                    && let Some(copy) = copy_of(word)
                {
                    memory.write(place, &copy.to_ne_bytes())?;
                }
            }
        }
    }
    Ok(())
}

/// The stack pointer and the instruction pointer of a thread that is asleep in the kernel.
fn place_of_sleeper(tid: i32) -> Option<(u64, u64)> {
    let line = std::fs::read_to_string(proc_path(tid, "syscall")).ok()?;
    let mut words = line.split_whitespace().rev().map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    let (ip, sp) = (words.next()??, words.next()??);
    Some((sp, ip))
}

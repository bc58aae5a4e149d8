//! Maps the stub into a paused process, and changes its code. The process is sound after every single step,
//! since the holder can be killed at any of them.

use super::protocol::{Boot, Edit};
use super::ptrace::{self, Change, Kind};
use super::seccomp;
use crate::arch::{self, Registers, Vectors};
use crate::target::{Memory, is_alive, mappings, proc_path};
use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::unistd::Pid;
use std::ops::Range;

/// How much of each stack is searched for a signal frame.
const STACK_BYTES: u64 = 256 << 10;
const MOST_STACKS: usize = 4;

/// The spare bytes through which the thread can be sent now, if there are any.
pub fn spare_for(tid: i32, boot: &Boot) -> Option<u64> {
    let registers = Registers::of(Pid::from_raw(tid))?;
    // After a tool's death, a thread can still be on its way back through the last routine.
    let is_inside = |&spare: &u64| (spare..spare + boot.routine.len() as u64).contains(&registers.ip());
    if boot.spares.iter().any(is_inside) || is_in_rseq(tid, registers.ip()) {
        return None;
    }
    boot.spares.iter().copied().find(|&spare| registers.can_boot_at(Pid::from_raw(tid), spare))
}

/// The kernel restarts such a sequence if its thread has been away, which it would miss if we took the thread elsewhere.
fn is_in_rseq(tid: i32, ip: u64) -> bool {
    const PTRACE_GET_RSEQ_CONFIGURATION: libc::c_uint = 0x420f;
    let sequence = || -> Option<Range<u64>> {
        let mut configuration = [0u64; 3];
        // SAFETY: the kernel writes as many bytes as it is told to.
        unsafe {
            libc::ptrace(PTRACE_GET_RSEQ_CONFIGURATION, tid, size_of_val(&configuration), &raw mut configuration)
        };
        let memory = Memory::of(tid).ok()?;
        let descriptor = memory.words(memory.words(configuration[0], 2).ok()?[1], 3).ok()?;
        Some(descriptor[1]..descriptor[1].checked_add(descriptor[2])?)
    };
    sequence().is_some_and(|range| range.contains(&ip))
}

/// Has the thread map the stub. It must be stopped where it would take a signal. It is left with its
/// registers and its signal mask as they were, at another kind of stop, unless a change is returned.
pub fn boot(tid: i32, boot: &Boot, spare: u64) -> (Result<()>, Option<Change>) {
    let (thread, mut unexpected) = (Pid::from_raw(tid), None);
    let mut attempt = || -> Result<()> {
        seccomp::check(tid, &boot.place.calls())?;
        let (registers, blocked) = Registers::of(thread).zip(ptrace::blocked_signals(tid)).context("it has exited")?;
        let memory = Memory::writable(tid)?;
        let mut spare_bytes = vec![0; boot.routine.len()];
        memory.read(spare, &mut spare_bytes)?;
        write_code(&memory, spare, &boot.place.routine(&boot.routine, spare, &registers, blocked))?;
        let vectors = Vectors::of(thread);

        // From here until the registers are put back, the routine would put them back itself, and the mask too.
        registers.clone().leave_for(thread, spare);
        ptrace::set_blocked_signals(tid, u64::MAX);
        let mapped = run_calls(tid, boot, &mut unexpected);
        ptrace::set_blocked_signals(tid, blocked);
        registers.set(thread);
        vectors.restore(thread);
        let _ = memory.write(spare, &spare_bytes);
        mapped
    };
    (attempt(), unexpected)
}

fn write_code(memory: &Memory, address: u64, bytes: &[u8]) -> Result<()> {
    memory
        .write(address, bytes)
        .context("its code cannot be written; the kernel's proc_mem.force_override, or a security module, forbids that")
}

/// Runs the routine up to the end of its last call but one.
fn run_calls(tid: i32, boot: &Boot, unexpected: &mut Option<Change>) -> Result<()> {
    let mut first_failure = Ok(());
    let [calls @ .., _] = boot.place.calls();
    for call in calls {
        for _entry_and_exit in 0..2 {
            run_to_syscall(tid, unexpected)?;
        }
        let result = Registers::of(Pid::from_raw(tid)).context("it has exited")?.result();
        if (-4095..0).contains(&result) && first_failure.is_ok() {
            let error = Errno::from_raw(-result as i32);
            let cure = match error {
                Errno::EACCES | Errno::EPERM => "a security policy forbids it new code, so leave out --in-process",
                Errno::EEXIST => "try again",
                _ => "raise its limits",
            };
            first_failure = Err(anyhow::anyhow!("its {} failed ({}); {cure}", call.name, error.desc()));
        }
    }
    first_failure
}

fn run_to_syscall(tid: i32, unexpected: &mut Option<Change>) -> Result<()> {
    let mut signal = 0;
    loop {
        ptrace::request(libc::PTRACE_SYSCALL, tid, std::mem::take(&mut signal));
        let change = ptrace::await_change(tid).context("it has exited")?;
        match change.kind {
            Kind::Syscall => return Ok(()),
            // This cannot be blocked. The thread stops for it once it is its own again.
            Kind::Signal(libc::SIGSTOP) => signal = libc::SIGSTOP,
            Kind::GroupStop | Kind::Event(libc::PTRACE_EVENT_STOP) => {}
            Kind::Signal(signal) => bail!("it got signal {signal} for mapping the stub, and was spared it"),
            Kind::Dead | Kind::Event(_) => {
                *unexpected = Some(change);
                bail!("it has exited");
            }
        }
    }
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

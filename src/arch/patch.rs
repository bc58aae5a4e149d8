//! What has to be known of a function to put the stub in front of it, on any processor.

use super::JUMP_BYTES;
use super::flow::{Body, Destination, Disassembly, Flow};
use super::native::instruction::{direct_target, flow};
use anyhow::{Result, ensure};
use foldhash::HashSet;
use std::ops::Range;

/// The whole instructions at a function's start that the jump replaces, or lies across.
#[derive(Clone)]
pub struct Prologue {
    pub address: u64,
    pub bytes: Vec<u8>,
    /// It makes a call, whose return address will be in the stub.
    pub calls: bool,
    /// On arm64: the instruction before them, if that signs the return address.
    #[cfg_attr(not(target_arch = "aarch64"), expect(dead_code))]
    pub signing: Option<u32>,
}

/// Fails if any function can jump into the `replaced` bytes of this one.
pub(super) fn check_jumps(body: &Body, others: &[Body], replaced: Range<u64>) -> Result<()> {
    let instructions = others.iter().chain([body]).flat_map(|body| body.instructions.values());
    for target in instructions.filter_map(direct_target) {
        // A jump to the very start of the patch would be counted as another call, unless it is one.
        ensure!(target == body.entry || !replaced.contains(&target), "a jump leads into its first bytes");
    }
    Ok(())
}

/// Whether it can jump back to its own first instruction, and so pass the stub twice in one call.
pub fn loops_to_entry(body: &Body) -> bool {
    body.predecessors.get(&body.entry).is_some_and(|from| !from.is_empty())
}

/// Whether all that the function can call is known, and `is_harmless`. Its file's own functions are followed.
pub fn calls_only(code: &Disassembly<'_>, entry: u64, is_harmless: impl Fn(Destination<'_>) -> bool) -> bool {
    const MOST_FUNCTIONS: usize = 200;
    let (mut pending, mut seen) = (vec![entry], HashSet::default());
    while let Some(function) = pending.pop() {
        if !seen.insert(function) {
            continue;
        }
        let body = code.body(function);
        for at in body.instructions.values() {
            let is_call = flow(at) == Flow::Call;
            if !matches!(flow(at), Flow::Call | Flow::Jump | Flow::Branch) {
                continue;
            }
            match code.destination(at) {
                Destination::Here(callee) if is_call => pending.push(callee),
                // The body has the targets of these already.
                Destination::Here(_) => {}
                Destination::Unknown if !is_call && !body.escapes.contains(&at.ip()) => {}
                other if is_harmless(other) && seen.len() <= MOST_FUNCTIONS => {}
                _ => return false,
            }
        }
    }
    true
}

/// The addresses of the stub's routines.
pub struct Routines {
    pub count: u64,
    pub filter: u64,
    pub intercept: u64,
}

/// What the glue of one function has to do. Registers have DWARF's numbers.
pub struct GlueSpec<'a> {
    pub index: u32,
    /// With the address that it has in the target.
    pub prologue: &'a Prologue,
    /// The block that the function may release.
    pub pointer: Option<u8>,
    pub size: Option<u8>,
    pub count: Option<u8>,
    pub passing: Passing,
}

/// How a call that is not sampled goes on to the function.
#[derive(Clone, Copy, PartialEq)]
pub enum Passing {
    Straight,
    /// Under a frame of ours.
    Called,
    /// The stub's C code decides.
    Intercepted,
}

pub struct Glue {
    pub bytes: Vec<u8>,
    /// Runs the function as it was.
    pub resume: u64,
    /// What replaces the prologue's first bytes.
    pub jump: [u8; JUMP_BYTES],
    /// For each instruction of the prologue but the first, its address and that of its copy.
    pub moves: Vec<(u64, u64)>,
}

impl GlueSpec<'_> {
    /// What is tested before a call may pass: each is a routine, and one or two registers whose product it is given.
    pub(super) fn checks(&self, routines: &Routines) -> Vec<(u64, u8, Option<u8>)> {
        if self.passing == Passing::Intercepted {
            return Vec::new();
        }
        let filter = self.pointer.map(|pointer| (routines.filter, pointer, None));
        filter.into_iter().chain(self.size.map(|size| (routines.count, size, self.count))).collect()
    }
}

//! Puts the stub in front of a function: which instruction a branch can replace, and the code that
//! it leads to.

use super::instruction::{self, BYTES, Instruction, direct_target, flow, is_landing_pad};
use super::{Cfa, FP, Rule, SP};
use crate::arch::flow::Flow;
use crate::arch::patch::HOOKED_BYTES;
use crate::arch::{Body, Code, Disassembly, Glue, GlueSpec, Jump, Needs, Neighbours, Routines};
use anyhow::{Context, Result, ensure};
use yaxpeax_arm::armv8::a64::Opcode;

pub const JUMP_BYTES: usize = BYTES as usize;
/// How far from a function its stub may be. The rest of a branch's range is left for the function's
/// own branches.
pub const STUB_REACH: u64 = instruction::BRANCH_REACH - (8 << 20);
/// How far the routine that maps the stub can be from where its thread has to go back to.
pub const BOOT_REACH: u64 = instruction::BRANCH_REACH - 4096;

/// `stp x0, x30, [sp, #-16]!`, and `ldp x0, x30, [sp], #16`
const PUSH_X0_AND_LINK: u32 = 0xa9bf_7be0;
const POP_X0_AND_LINK: u32 = 0xa8c1_7be0;
/// Turns a `b` into a `bl`.
const WITH_LINK: u32 = 1 << 31;
/// Turns `paciasp` into `autiasp`, and `pacibsp` into `autibsp`.
const UNSIGNING: u32 = 0x80;

/// Where a function gets its branch to the stub.
pub struct Prologue {
    replaced: Code,
    /// The instruction before that, if it signs the return address.
    signing: Option<u32>,
    /// The instructions that follow within `HOOKED_BYTES` of the entry, as far as they can be moved.
    sequel: Vec<u32>,
}

impl Prologue {
    pub fn replaced(&self) -> Vec<&Code> {
        vec![&self.replaced]
    }

    /// No more than a landing pad comes before it, and no tool changes that.
    pub fn passed(&self) -> Vec<&Code> {
        Vec::new()
    }

    /// A branch always reaches the stub by itself.
    pub fn padding(&self) -> Vec<&Code> {
        Vec::new()
    }
}

/// Fails, with the cause, if a branch there would not be safe. The arguments are all still in their
/// registers there.
pub fn prologue(
    code: &Disassembly<'_>,
    body: &Body,
    _needs: &Needs,
    neighbours: &mut Neighbours,
) -> Result<Prologue> {
    let first = code
        .decode(body.entry)
        .context("its first instruction cannot be decoded")?;
    // An indirect call may have to land on either of these, so they stay.
    let signing = first.signs_return_address().then_some(first.word);
    let start = if is_landing_pad(&first) || signing.is_some() {
        first.next_ip()
    } else {
        body.entry
    };
    let at = code
        .decode(start)
        .context("its first instructions cannot be decoded")?;
    ensure!(
        start == body.entry || !code.file.is_allocator(start),
        "it is shorter than a jump"
    );
    ensure!(
        can_be_moved(&at),
        "its first instruction would not work elsewhere"
    );
    let instructions = neighbours
        .bodies
        .iter()
        .chain([body])
        .flat_map(|body| body.instructions.values());
    let mut targets = instructions.filter_map(direct_target);
    ensure!(
        start == body.entry || !targets.any(|target| target == start),
        "a jump leads into its first instructions"
    );
    Ok(Prologue {
        replaced: Code {
            address: start,
            bytes: at.word.to_le_bytes().into(),
        },
        signing,
        sequel: sequel(code, body, at),
    })
}

fn can_be_moved(at: &Instruction) -> bool {
    let loads_literal =
        flow(at) == Flow::Next && at.relative_address().is_some() && at.loaded_address().is_none();
    !loads_literal && !at.is_exclusive() && !matches!(flow(at), Flow::Call | Flow::SystemCall)
}

fn sequel(code: &Disassembly<'_>, body: &Body, replaced: Instruction) -> Vec<u32> {
    let goes_on = |at: &Instruction| matches!(flow(at), Flow::Next | Flow::Branch);
    let next = |at: &Instruction| code.decode(at.next_ip()).filter(|_| goes_on(at));
    // Any other access may belong to a restartable sequence.
    let is_plain = |at: &Instruction| at.access().is_none_or(|access| access.base == SP);
    std::iter::successors(Some(replaced), next)
        .skip(1)
        .take_while(|at| at.next_ip() <= body.entry + HOOKED_BYTES)
        .take_while(|at| can_be_moved(at) && is_plain(at))
        .map(|at| at.word)
        .collect()
}

/// Whether it reads above its own frame. The stub's frame would lie between it and such arguments.
pub fn takes_stack_arguments(body: &Body, rule_at: impl Fn(u64) -> Rule) -> bool {
    body.instructions.values().any(|at| {
        let Some(access) = at.access().filter(|access| [SP, FP].contains(&access.base)) else {
            return false;
        };
        let rule = rule_at(at.ip());
        rule.cfa == Cfa::Offset && rule.base == access.base && access.offset >= rule.offset.into()
    })
}

struct Assembler {
    start: u64,
    words: Vec<u32>,
}

impl Assembler {
    fn here(&self) -> u64 {
        self.start + BYTES * self.words.len() as u64
    }

    /// `kind` is 0 or `WITH_LINK`.
    fn branch(&mut self, kind: u32, target: u64) -> Result<()> {
        self.words.push(
            kind | instruction::branch(self.here(), target)
                .context("a branch in it is out of reach")?,
        );
        Ok(())
    }

    /// By `movz` and `movk`.
    fn set(&mut self, register: u8, value: u64) {
        for part in (0..4).filter(|&part| part == 0 || (value >> (16 * part)) as u16 != 0) {
            let bits = u32::from((value >> (16 * part)) as u16);
            let kind = if part == 0 { 0xd280_0000 } else { 0xf280_0000 };
            self.words
                .push(kind | part << 21 | bits << 5 | u32::from(register & 31));
        }
    }

    /// Goes to `slow` unless `routine` lets the call go on, given the product of the registers.
    fn check(&mut self, routine: u64, first: u8, second: Option<u8>, slow: u64) -> Result<()> {
        const MOVE_TO_X0: u32 = 0xaa00_03e0;
        const MULTIPLY_TO_X0: u32 = 0x9b00_7c00;
        const IF_NOT_HIGHER: u32 = 0x5400_0009;
        let operation = second.map_or(MOVE_TO_X0, |second| MULTIPLY_TO_X0 | u32::from(second) << 5);
        self.words
            .extend([PUSH_X0_AND_LINK, operation | u32::from(first) << 16]);
        self.branch(WITH_LINK, routine)?;
        self.words.push(POP_X0_AND_LINK);
        self.words.push(
            IF_NOT_HIGHER | ((slow.wrapping_sub(self.here()) / BYTES) as u32 & 0x7_ffff) << 5,
        );
        Ok(())
    }

    /// The instruction, as it works from here.
    fn relocate(&mut self, at: &Instruction) -> Result<()> {
        match (at.loaded_address(), direct_target(at)) {
            (Some((register, address)), _) => self.set(register, address),
            (_, Some(target)) if flow(at) == Flow::Jump => return self.branch(0, target),
            // A conditional branch does not reach far, so it leads to one that does, which the other
            // way skips.
            (_, Some(target)) => {
                let distance = if matches!(at.opcode, Opcode::TBZ | Opcode::TBNZ) {
                    0x3fff
                } else {
                    0x7_ffff
                };
                self.words.push(at.word & !(distance << 5) | 2 << 5);
                self.branch(0, self.here() + 2 * BYTES)?;
                return self.branch(0, target);
            }
            _ => self.words.push(at.word),
        }
        Ok(())
    }
}

/// The code to put at `address`. It uses x16 and x17, which any call may lose on its way.
pub fn glue(spec: &GlueSpec<'_>, routines: &Routines, address: u64) -> Result<Glue> {
    let Prologue {
        replaced: Code {
            address: patched,
            bytes,
        },
        signing,
        sequel,
    } = spec.prologue;
    let patched = patched.wrapping_add(spec.bias);
    let mut code = Assembler {
        start: address,
        words: Vec::new(),
    };
    let resume = code.here();
    code.words.extend(signing);
    let moved = sequel.iter().flat_map(|word| word.to_le_bytes());
    let moved: Vec<u8> = bytes.iter().copied().chain(moved).collect();
    for (word, place) in moved
        .chunks(JUMP_BYTES)
        .zip((patched..).step_by(JUMP_BYTES))
    {
        let at = instruction::decode(word, place);
        code.relocate(&at.context("its first instructions cannot be decoded")?)?;
    }
    code.branch(0, patched + moved.len() as u64)?;

    let slow = code.here();
    code.set(16, spec.index.into());
    code.branch(0, routines.intercept)?;

    let jump = instruction::branch(patched, code.here())
        .context("the stub is out of reach")?
        .to_le_bytes();
    // A signature holds for one stack pointer only, so it is taken off here, and `resume` makes a
    // new one.
    code.words
        .extend(signing.map(|signing| signing | UNSIGNING));
    for (routine, first, second) in spec.checks(routines) {
        code.check(routine, first, second, slow)?;
    }
    code.branch(0, if spec.is_intercepted { slow } else { resume })?;
    let jumps = vec![Jump {
        address: patched,
        bytes: jump.into(),
        original: bytes.clone(),
    }];
    Ok(Glue {
        bytes: code.words.into_iter().flat_map(u32::to_le_bytes).collect(),
        resume,
        jumps,
        relays: Vec::new(),
    })
}

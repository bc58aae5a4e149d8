//! The code that leads from a function to the stub, and back.

use super::instruction::{self, flow, goes_on};
use super::prologue::{INDIRECT_JUMP, Prologue, SHORT_JUMP_BYTES, Site};
use super::rewind::{Rewind, Source};
use super::{BP, BREAKPOINT, Cfa, Rule, SP};
use crate::arch::flow::Flow;
use crate::arch::{Body, Glue, GlueSpec, Jump, Routines};
use anyhow::{Context, Result, bail};
use iced_x86::{
    BlockEncoder, BlockEncoderOptions, Code, Encoder, Instruction, InstructionBlock, MemoryOperand,
    Register,
};

pub const JUMP_BYTES: usize = 5;
/// How far from a function its stub may be. The rest of a displacement's range is left for the
/// function's own data.
pub const STUB_REACH: u64 = 3 << 29;
/// How far the routine that maps the stub can be from where its thread has to go back to.
pub const BOOT_REACH: u64 = u64::MAX;

/// Whether it reads above its return address. The stub's frame would lie between it and such
/// arguments.
pub fn takes_stack_arguments(body: &Body, rule_at: impl Fn(u64) -> Rule) -> bool {
    body.instructions.values().any(|at| {
        let base = match at.memory_base() {
            Register::RSP => SP,
            Register::RBP => BP,
            _ => return false,
        };
        let rule = rule_at(at.ip());
        rule.cfa == Cfa::Offset
            && rule.base == base
            && at.memory_displacement64() as i64 >= rule.offset.into()
    })
}

pub(super) struct Assembler {
    start: u64,
    bytes: Vec<u8>,
}

impl Assembler {
    pub fn at(start: u64) -> Self {
        Self {
            start,
            bytes: Vec::new(),
        }
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    pub fn align(&mut self) {
        self.bytes.resize(self.bytes.len().next_multiple_of(16), 0);
    }

    pub fn here(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn emit(&mut self, instruction: Instruction) -> Result<()> {
        let mut encoder = Encoder::new(64);
        encoder.encode(&instruction, self.here())?;
        self.bytes.extend(encoder.take_buffer());
        Ok(())
    }

    pub fn branch(&mut self, code: Code, target: u64) -> Result<()> {
        self.emit(Instruction::with_branch(code, target)?)
    }

    /// Goes to `slow` unless `routine` lets the call go on, given the product of the registers.
    pub fn check(&mut self, routine: u64, first: u8, second: Option<u8>, slow: u64) -> Result<()> {
        let register = |number: u8| super::instruction::REGISTERS[usize::from(number)];
        self.emit(Instruction::with1(Code::Push_r64, Register::R10)?)?;
        self.emit(Instruction::with1(Code::Push_r64, Register::R11)?)?;
        self.emit(Instruction::with2(
            Code::Mov_r64_rm64,
            Register::R10,
            register(first),
        )?)?;
        if let Some(second) = second {
            self.emit(Instruction::with2(
                Code::Imul_r64_rm64,
                Register::R10,
                register(second),
            )?)?;
        }
        self.branch(Code::Call_rel32_64, routine)?;
        self.emit(Instruction::with1(Code::Pop_r64, Register::R11)?)?;
        self.emit(Instruction::with1(Code::Pop_r64, Register::R10)?)?;
        self.branch(Code::Jae_rel32_64, slow)
    }

    fn rewind(&mut self, rewind: &Rewind) -> Result<()> {
        for &(register, source) in &rewind.loads {
            self.emit(match source {
                Source::Register(other) => Instruction::with2(Code::Mov_r64_rm64, register, other)?,
                Source::Stack(offset) => {
                    Instruction::with2(Code::Mov_r64_rm64, register, on_stack(offset))?
                }
            })?;
        }
        if rewind.depth != 0 {
            self.emit(Instruction::with2(
                Code::Lea_r64_m,
                Register::RSP,
                on_stack(rewind.depth),
            )?)?;
        }
        Ok(())
    }

    /// The prologue's instructions, as they work from here, with jumps to the rest of the function.
    fn relocate(&mut self, prologue: &Prologue, bias: u64) -> Result<()> {
        let mut moved = Vec::new();
        let mut all: Vec<_> = prologue.copied.iter().chain(&prologue.sequel).collect();
        all.sort_by_key(|code| code.address);
        for (index, code) in all.iter().enumerate() {
            let at = instruction::decode(&code.bytes, code.address.wrapping_add(bias))
                .context("it has changed")?;
            if flow(&at) == Flow::Call {
                moved.extend(call_that_returns_to_the_function(&at)?);
                continue;
            }
            let mut copy = if prologue.left_out.contains(&code.address) {
                Instruction::with(Code::Nopd)
            } else {
                at
            };
            copy.set_ip(at.ip());
            moved.push(copy);
            let next = all
                .get(index + 1)
                .map(|next| next.address.wrapping_add(bias));
            if goes_on(&at) && next != Some(at.next_ip()) {
                moved.push(Instruction::with_branch(Code::Jmp_rel32_64, at.next_ip())?);
            }
        }
        let block = BlockEncoder::encode(
            64,
            InstructionBlock::new(&moved, self.here()),
            BlockEncoderOptions::NONE,
        )?;
        self.bytes.extend(block.code_buffer);
        Ok(())
    }

    /// Returns a jump from `from` to here. A byte like a breakpoint's in the function would be
    /// taken for another tracer's, so this pads until the jump has none.
    fn land_jump(&mut self, from: u64) -> Result<Vec<u8>> {
        for _ in 0..20 {
            self.align();
            let jump = encode_jump(Code::Jmp_rel32_64, from, self.here())?;
            if !jump.contains(&BREAKPOINT[0]) {
                return Ok(jump);
            }
            self.bytes.push(0);
        }
        bail!("the jump to the stub would look like a breakpoint")
    }

    /// Returns the jump from the site to here, and its relay.
    fn land_site(&mut self, site: &Site, bias: u64) -> Result<(Jump, Option<Jump>)> {
        let address = site.replaced.address.wrapping_add(bias);
        let original = site.replaced.bytes.clone();
        if site.is_indirect {
            // The pointer goes just before the code that it points to.
            let near = self.land_jump(address + 1)?;
            self.bytes.extend((self.here() + 8).to_le_bytes());
            return Ok((
                Jump {
                    address,
                    bytes: [&INDIRECT_JUMP, &near[1..]].concat(),
                    original,
                },
                None,
            ));
        }
        let prefix = &original[..usize::from(site.keeps_prefix)];
        let after_prefix = address + prefix.len() as u64;
        let Some(padding) = &site.relay else {
            let bytes = [prefix, &self.land_jump(after_prefix)?].concat();
            return Ok((
                Jump {
                    address,
                    bytes,
                    original,
                },
                None,
            ));
        };
        let place = padding.address.wrapping_add(bias);
        let relay = Jump {
            address: place,
            bytes: self.land_jump(place)?,
            original: padding.bytes.clone(),
        };
        let bytes = [
            prefix,
            &encode_jump(Code::Jmp_rel8_64, after_prefix, place)?[..SHORT_JUMP_BYTES],
        ]
        .concat();
        Ok((
            Jump {
                address,
                bytes,
                original,
            },
            Some(relay),
        ))
    }
}

fn on_stack(offset: i64) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RSP, offset)
}

fn encode_jump(code: Code, from: u64, to: u64) -> Result<Vec<u8>> {
    let mut jump = Assembler::at(from);
    jump.branch(code, to)?;
    Ok(jump.bytes)
}

/// A return address in the stub would stop an exception, so the function's own is pushed by hand.
fn call_that_returns_to_the_function(call: &Instruction) -> Result<[Instruction; 3]> {
    let mut push_low_half = Instruction::with1(Code::Pushq_imm32, call.next_ip() as i32)?;
    // A branch in the prologue that leads to the call has to lead here.
    push_low_half.set_ip(call.ip());
    let set_high_half = Instruction::with2(
        Code::Mov_rm32_imm32,
        on_stack(4),
        (call.next_ip() >> 32) as u32,
    )?;
    let mut jump = *call;
    jump.set_code(if call.is_call_near() {
        Code::Jmp_rel32_64
    } else {
        Code::Jmp_rm64
    });
    jump.set_ip(0);
    Ok([push_low_half, set_high_half, jump])
}

/// The code to put at `address`, which is a multiple of 16.
pub fn glue(spec: &GlueSpec<'_>, routines: &Routines, address: u64) -> Result<Glue> {
    let mut code = Assembler::at(address);
    let resume = code.here();
    code.relocate(spec.prologue, spec.bias)?;

    let slow = code.here();
    code.emit(Instruction::with1(Code::Pushq_imm32, spec.index as i32)?)?;
    code.branch(Code::Jmp_rel32_64, routines.intercept)?;

    let mut jumps = Vec::new();
    let mut relays = Vec::new();
    for site in &spec.prologue.sites {
        let (jump, relay) = code.land_site(site, spec.bias)?;
        jumps.push(jump);
        relays.extend(relay);
        code.rewind(&site.rewind)?;
        for (routine, first, second) in spec.checks(routines) {
            code.check(routine, first, second, slow)?;
        }
        code.branch(
            Code::Jmp_rel32_64,
            if spec.is_intercepted { slow } else { resume },
        )?;
    }
    code.align();
    Ok(Glue {
        bytes: code.bytes,
        resume,
        jumps,
        relays,
    })
}

//! Puts the stub in front of a function: which bytes a jump can replace, and the code that it jumps to.

use super::{BP, BREAKPOINT, Cfa, Rule, SP};
use crate::arch::patch::check_jumps;
use crate::arch::{Body, Disassembly, Glue, GlueSpec, Passing, Prologue, Routines};
use anyhow::{Context, Result, bail, ensure};
use iced_x86::{
    BlockEncoder, BlockEncoderOptions, Code, Decoder, DecoderOptions, Encoder, FlowControl, Instruction,
    InstructionBlock, MemoryOperand, Mnemonic, Register,
};

pub const JUMP_BYTES: usize = 5;
/// How far from a function its stub may be. The rest of a displacement's range is left for the function's own data.
pub const STUB_REACH: u64 = 3 << 29;

/// Fails, with the cause, if a jump there would not be safe. `others` are the file's other allocator functions.
pub fn prologue(code: &Disassembly<'_>, body: &Body, others: &[Body]) -> Result<Prologue> {
    let first = code.decode(body.entry).context("its first instruction cannot be decoded")?;
    // An indirect call may have to land on this.
    let start = if first.code() == Code::Endbr64 { first.next_ip() } else { body.entry };
    let (mut end, mut calls, mut has_ended) = (start, false, false);
    while end < start + JUMP_BYTES as u64 {
        let at = code.decode(end).context("its first instructions cannot be decoded")?;
        let is_padding = matches!(at.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
        ensure!(!has_ended || is_padding, "it is shorter than a jump");
        let is_another = code.file.function_at(end).is_some_and(|range| range.start > body.entry);
        ensure!(!is_another && (end == body.entry || !code.file.is_allocator(end)), "it is shorter than a jump");
        ensure!(!calls && at.mnemonic() != Mnemonic::Syscall, "a call returns into its first bytes");
        calls = matches!(at.flow_control(), FlowControl::Call | FlowControl::IndirectCall);
        has_ended |= matches!(
            at.flow_control(),
            FlowControl::Return | FlowControl::UnconditionalBranch | FlowControl::IndirectBranch
        );
        end = at.next_ip();
    }
    check_jumps(body, others, start..end)?;
    Ok(Prologue { address: start, bytes: code.file.bytes(start, end - start), calls, signing: None })
}

/// Whether it reads above its return address. The stub's frame would lie between it and such arguments.
pub fn takes_stack_arguments(body: &Body, rule_at: impl Fn(u64) -> Rule) -> bool {
    body.instructions.values().any(|at| {
        let base = match at.memory_base() {
            Register::RSP => SP,
            Register::RBP => BP,
            _ => return false,
        };
        let rule = rule_at(at.ip());
        rule.cfa == Cfa::Offset && rule.base == base && at.memory_displacement64() as i64 >= rule.offset.into()
    })
}

struct Assembler {
    start: u64,
    bytes: Vec<u8>,
}

impl Assembler {
    fn here(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    fn emit(&mut self, instruction: Instruction) -> Result<()> {
        let mut encoder = Encoder::new(64);
        encoder.encode(&instruction, self.here())?;
        self.bytes.extend(encoder.take_buffer());
        Ok(())
    }

    fn branch(&mut self, code: Code, target: u64) -> Result<()> {
        self.emit(Instruction::with_branch(code, target)?)
    }

    /// Goes to `slow` unless `routine` lets the call go on, given the product of the registers.
    fn check(&mut self, routine: u64, first: u8, second: Option<u8>, slow: u64) -> Result<()> {
        let register = |number: u8| super::placement::REGISTERS[usize::from(number)];
        self.emit(Instruction::with1(Code::Push_r64, Register::R10)?)?;
        self.emit(Instruction::with1(Code::Push_r64, Register::R11)?)?;
        self.emit(Instruction::with2(Code::Mov_r64_rm64, Register::R10, register(first))?)?;
        if let Some(second) = second {
            self.emit(Instruction::with2(Code::Imul_r64_rm64, Register::R10, register(second))?)?;
        }
        self.branch(Code::Call_rel32_64, routine)?;
        self.emit(Instruction::with1(Code::Pop_r64, Register::R11)?)?;
        self.emit(Instruction::with1(Code::Pop_r64, Register::R10)?)?;
        self.branch(Code::Jae_rel32_64, slow)
    }

    fn move_stack(&mut self, bytes: i64) -> Result<()> {
        self.emit(Instruction::with2(
            Code::Lea_r64_m,
            Register::RSP,
            MemoryOperand::with_base_displ(Register::RSP, bytes),
        )?)
    }

    /// The prologue's instructions, as they work from here, and a jump to the rest of the function.
    fn relocate(&mut self, prologue: &Prologue) -> Result<Vec<(u64, u64)>> {
        let mut moved: Vec<Instruction> =
            Decoder::with_ip(64, &prologue.bytes, prologue.address, DecoderOptions::NONE).into_iter().collect();
        let places: Vec<u64> = moved.iter().map(Instruction::ip).collect();
        moved.push(Instruction::with_branch(Code::Jmp_rel32_64, prologue.address + prologue.bytes.len() as u64)?);
        let (start, options) = (self.here(), BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS);
        let block = BlockEncoder::encode(64, InstructionBlock::new(&moved, start), options)?;
        ensure!(!block.new_instruction_offsets.contains(&u32::MAX), "a branch in it is out of reach");
        self.bytes.extend(block.code_buffer);
        let copies = block.new_instruction_offsets.iter().map(|&offset| start + u64::from(offset));
        Ok(places.into_iter().zip(copies).skip(1).collect())
    }

    /// When a probe is removed, the kernel looks at its place in every process that has any probe, and takes a
    /// byte like a breakpoint's for its own. So this pads until the jump from `from` to here has no such byte.
    fn land_jump(&mut self, from: u64) -> Result<[u8; JUMP_BYTES]> {
        for _ in 0..20 {
            self.bytes.resize(self.bytes.len().next_multiple_of(16), 0);
            let mut jump = Self { start: from, bytes: Vec::new() };
            jump.branch(Code::Jmp_rel32_64, self.here())?;
            if !jump.bytes.contains(&BREAKPOINT[0]) {
                return Ok(jump.bytes[..].try_into()?);
            }
            self.bytes.push(0);
        }
        bail!("the jump to the stub would look like a breakpoint")
    }
}

/// The code to put at `address`, which is a multiple of 16.
pub fn glue(spec: &GlueSpec<'_>, routines: &Routines, address: u64) -> Result<Glue> {
    let mut code = Assembler { start: address, bytes: Vec::new() };
    let (resume, moves) = (code.here(), code.relocate(spec.prologue)?);

    let slow = code.here();
    code.emit(Instruction::with1(Code::Pushq_imm32, spec.index as i32)?)?;
    code.branch(Code::Jmp_rel32_64, routines.intercept)?;

    let jump = code.land_jump(spec.prologue.address)?;
    for (routine, first, second) in spec.checks(routines) {
        code.check(routine, first, second, slow)?;
    }
    match spec.passing {
        Passing::Straight => code.branch(Code::Jmp_rel32_64, resume)?,
        Passing::Intercepted => code.branch(Code::Jmp_rel32_64, slow)?,
        Passing::Called => {
            code.move_stack(-8)?;
            code.branch(Code::Call_rel32_64, resume)?;
            code.move_stack(8)?;
            code.emit(Instruction::with(Code::Retnq))?;
        }
    }
    code.bytes.resize(code.bytes.len().next_multiple_of(16), 0);
    Ok(Glue { bytes: code.bytes, resume, jump, moves })
}

//! What the code that follows a function has to know of an instruction.

use super::{LR, SP};
use crate::arch::flow::{Disassembly, Flow};
use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Opcode, Operand, ShiftStyle, SizeCode};

pub const BYTES: u64 = 4;
/// How far a direct branch or call can go, either way.
pub const BRANCH_REACH: u64 = 128 << 20;
/// `svc #0`
pub const SYSTEM_CALL: u32 = 0xd400_0001;
pub const NOP: u32 = 0xd503_201f;
/// Our number for the register that is always zero. The processor's is the stack pointer's too.
pub const ZERO: u8 = 32;
/// Compilers put the parts of an address, or of a switch, at most this many instructions before
/// their use.
const NEARBY: u64 = 8;

#[derive(Clone, Copy)]
pub struct Instruction {
    address: u64,
    pub word: u32,
    /// `Invalid` for one that the decoder does not know, but that is sure to go on to the next.
    pub opcode: Opcode,
    operands: [Operand; 4],
}

impl Default for Instruction {
    fn default() -> Self {
        Self {
            address: 0,
            word: 0,
            opcode: Opcode::Invalid,
            operands: [Operand::Nothing; 4],
        }
    }
}

/// A load or a store at a fixed distance from a register.
pub struct Access {
    pub is_store: bool,
    /// The general registers whose whole 64 bits it moves: one at the address, and one in the word
    /// after.
    pub registers: [Option<u8>; 2],
    pub base: u8,
    pub offset: i64,
    /// What it then adds to the base.
    pub change: i64,
}

fn general(operand: Operand) -> Option<(u8, SizeCode)> {
    match operand {
        Operand::RegisterOrSP(size, number) => Some((number as u8, size)),
        Operand::Register(size, number) | Operand::RegShift(ShiftStyle::LSL, 0, size, number) => {
            Some((if number == 31 { ZERO } else { number as u8 }, size))
        }
        Operand::RegShift(ShiftStyle::UXTX, 0, size, number) if number != 31 => {
            Some((number as u8, size))
        }
        _ => None,
    }
}

impl Instruction {
    pub fn ip(&self) -> u64 {
        self.address
    }

    pub fn next_ip(&self) -> u64 {
        self.address.wrapping_add(BYTES)
    }

    /// The general register that is this operand, whatever part of it is used.
    pub fn register(&self, index: usize) -> Option<u8> {
        general(self.operands[index]).map(|(number, _)| number)
    }

    pub fn whole_register(&self, index: usize) -> Option<u8> {
        general(self.operands[index])
            .filter(|&(_, size)| size == SizeCode::X)
            .map(|(number, _)| number)
    }

    /// The address that it gives relative to its own, if it has one.
    pub fn relative_address(&self) -> Option<u64> {
        let origin = if self.opcode == Opcode::ADRP {
            self.address & !0xfff
        } else {
            self.address
        };
        self.operands.iter().find_map(|operand| match *operand {
            Operand::PCOffset(offset) => Some(origin.wrapping_add_signed(offset)),
            _ => None,
        })
    }

    /// The register and the value of an `adr` or `adrp`.
    pub fn loaded_address(&self) -> Option<(u8, u64)> {
        self.register(0)
            .zip(self.relative_address())
            .filter(|_| matches!(self.opcode, Opcode::ADR | Opcode::ADRP))
    }

    fn immediate(&self, index: usize) -> Option<i64> {
        match self.operands[index] {
            Operand::Immediate(value) => Some(value.into()),
            Operand::Imm16(value) => Some(value.into()),
            Operand::ImmShift(value, shift) => Some(i64::from(value) << shift),
            _ => None,
        }
    }

    /// The register and the value of a `mov` of a number.
    pub fn constant(&self) -> Option<(u8, i64)> {
        let value = match self.opcode {
            Opcode::MOVZ => self.immediate(1)?,
            Opcode::ORR if [self.register(1), self.register(2)] == [Some(ZERO); 2] => 0,
            _ => return None,
        };
        Some((self.register(0)?, value))
    }

    /// It sets a whole register to another plus a number: the two and the number. A `mov` adds
    /// zero.
    pub fn sum(&self) -> Option<(u8, u8, i64)> {
        let to = self.whole_register(0)?;
        let from = self.whole_register(1)?;
        match self.opcode {
            Opcode::ORR if from == ZERO => Some((to, self.whole_register(2)?, 0)),
            Opcode::ADD => Some((to, from, self.immediate(2)?)),
            Opcode::SUB => Some((to, from, -self.immediate(2)?)),
            _ => None,
        }
    }

    fn is_plain_store(&self) -> bool {
        use Opcode::*;
        matches!(
            self.opcode,
            STP | STNP | STR | STRB | STRH | STRW | STUR | STURB | STURH | STTR | STTRB | STTRH
        ) || matches!(
            self.opcode,
            STLR | STLRB | STLRH | STLLR | STLLRB | STLLRH | STLUR | STLURB | STLURH
        ) || matches!(
            self.opcode,
            ST1 | ST2 | ST3 | ST4 | STG | STZG | ST2G | STZ2G
        )
    }

    /// Such as `swp` and `ldadd`, which store their first operand and load their second.
    fn is_atomic_update(&self) -> bool {
        self.word & 0x3f20_0c00 == 0x3820_0000
            && !matches!(self.opcode, Opcode::LDAPR | Opcode::LDAPRB | Opcode::LDAPRH)
    }

    /// The exclusive and ordered accesses, and `cas`.
    pub fn is_exclusive(&self) -> bool {
        self.word & 0x3f00_0000 == 0x0800_0000
    }

    pub fn access(&self) -> Option<Access> {
        let (base, offset, change) = self.operands.iter().find_map(|operand| match *operand {
            Operand::RegPreIndex(base, offset, is_kept) => {
                Some((base, offset, if is_kept { offset } else { 0 }))
            }
            Operand::RegPostIndex(base, change) => Some((base, 0, change)),
            _ => None,
        })?;
        let registers = match self.opcode {
            Opcode::STP | Opcode::LDP => [self.whole_register(0), self.whole_register(1)],
            Opcode::STR | Opcode::LDR | Opcode::STUR | Opcode::LDUR => {
                [self.whole_register(0), None]
            }
            _ => [None; 2],
        };
        let is_store = self.is_plain_store() || self.is_atomic_update() || self.is_exclusive();
        Some(Access {
            is_store,
            registers,
            base: base as u8,
            offset: offset.into(),
            change: change.into(),
        })
    }

    /// Whether an operand, from 0, is a register that it sets.
    fn sets_operand(&self, index: usize) -> bool {
        use Opcode::*;
        match self.opcode {
            LDP | LDNP | LDPSW | LDXP | LDAXP => index < 2,
            _ if self.is_atomic_update() => index == 1,
            CCMP | CCMN | MSR | SYS(_) | RMIF | SETF8 | SETF16 => false,
            _ => index == 0 && !self.is_plain_store() && flow(self) == Flow::Next,
        }
    }

    /// To sign the return address, or to check it, counts as no change.
    pub fn writes(&self, register: u8) -> bool {
        let moves_base = self.operands.iter().any(|operand| match *operand {
            Operand::RegPreIndex(base, _, true) | Operand::RegPostIndexReg(base, _) => {
                base == u16::from(register)
            }
            Operand::RegPostIndex(base, change) => base == u16::from(register) && change != 0,
            Operand::RegisterPair(_, first) => first / 2 == u16::from(register / 2),
            _ => false,
        });
        // `addvl` and its kin are the only ones of SVE's that can set the stack pointer or the
        // frame pointer.
        let is_scaled_sum =
            self.word & 0xff20_f000 == 0x0420_5000 && self.word & 31 == u32::from(register);
        moves_base
            || is_scaled_sum
            || (register == LR && flow(self) == Flow::Call)
            || (0..2)
                .any(|index| self.register(index) == Some(register) && self.sets_operand(index))
    }

    /// The general registers whose value it uses.
    pub fn reads(&self) -> Vec<u8> {
        let mut registers = Vec::new();
        for (index, operand) in self.operands.iter().enumerate() {
            match *operand {
                Operand::RegPreIndex(base, ..) | Operand::RegPostIndex(base, _) => {
                    registers.push(base as u8)
                }
                Operand::RegRegOffset(base, other, ..) => {
                    registers.extend([base as u8, other as u8])
                }
                Operand::RegShift(.., number) if number != 31 => registers.push(number as u8),
                _ if self.sets_operand(index) => {}
                _ => registers.extend(self.register(index)),
            }
        }
        registers
    }

    /// What it adds to the stack pointer, if that is known.
    pub fn stack_change(&self) -> Option<i64> {
        match (self.sum(), self.access()) {
            (Some((SP, SP, change)), _)
            | (
                _,
                Some(Access {
                    base: SP, change, ..
                }),
            ) => Some(change),
            _ => (!self.writes(SP)).then_some(0),
        }
    }

    pub fn signs_return_address(&self) -> bool {
        matches!(self.opcode, Opcode::PACIASP | Opcode::PACIBSP)
    }
}

pub fn decode(bytes: &[u8], address: u64) -> Option<Instruction> {
    let word = u32::from_le_bytes(
        *bytes
            .first_chunk()
            .filter(|_| address.is_multiple_of(BYTES))?,
    );
    let unknown = Instruction {
        address,
        word,
        ..Instruction::default()
    };
    match InstDecoder::default().decode(&mut U8Reader::new(&word.to_le_bytes())) {
        Ok(known) => Some(Instruction {
            opcode: known.opcode,
            operands: known.operands,
            ..unknown
        }),
        // Of the groups that new instructions are added to, only this one has branches.
        Err(_) if word >> 26 & 7 == 0b101 => None,
        Err(_) => Some(unknown),
    }
}

/// A `b` at `from`, if it can reach.
pub fn branch(from: u64, to: u64) -> Option<u32> {
    (from.abs_diff(to) < BRANCH_REACH)
        .then(|| 0x1400_0000 | (to.wrapping_sub(from) / BYTES) as u32 & 0x03ff_ffff)
}

pub fn flow(at: &Instruction) -> Flow {
    use Opcode::*;
    match at.opcode {
        RET | RETAA | RETAB | RETAASPPC | RETABSPPC | RETAASPPCR | RETABSPPCR => Flow::Return,
        UDF | BRK | HLT => Flow::Stop,
        BL | BLR | BLRAA | BLRAAZ | BLRAB | BLRABZ => Flow::Call,
        SVC => Flow::SystemCall,
        B | BR | BRAA | BRAAZ | BRAB | BRABZ => Flow::Jump,
        Bcc(_) | BCcc(_) | CBZ | CBNZ | TBZ | TBNZ => Flow::Branch,
        _ => Flow::Next,
    }
}

pub fn direct_target(at: &Instruction) -> Option<u64> {
    at.relative_address()
        .filter(|_| matches!(flow(at), Flow::Call | Flow::Jump | Flow::Branch))
}

pub fn reference(at: &Instruction) -> Option<u64> {
    at.relative_address()
}

/// The register, if this is a call of what one points to.
pub fn called_register(at: &Instruction) -> Option<u8> {
    at.register(0).filter(|_| at.opcode == Opcode::BLR)
}

pub fn is_padding(at: &Instruction) -> bool {
    at.word == NOP
}

/// Whether it is a `bti`, on which an indirect call may have to land.
pub fn is_landing_pad(at: &Instruction) -> bool {
    at.word & !0xc0 == 0xd503_241f
}

/// The instruction that last set a register, in the straight code just before `at`.
pub fn source_of(
    decode: impl Fn(u64) -> Option<Instruction>,
    at: &Instruction,
    register: u8,
) -> Option<Instruction> {
    let before = (1..=NEARBY).map_while(|count| decode(at.ip().wrapping_sub(count * BYTES)));
    before
        .take_while(|it| matches!(flow(it), Flow::Next | Flow::Branch))
        .find(|it| it.writes(register))
}

/// The fixed place from which an indirect jump or call takes its address, by way of an `adrp` and
/// an `ldr`.
pub fn slot_of(code: &Disassembly<'_>, at: &Instruction) -> Option<u64> {
    let load = source_of(|address| code.decode(address), at, at.register(0)?)?;
    let Access {
        is_store: false,
        registers: [Some(_), None],
        base,
        offset,
        ..
    } = load.access()?
    else {
        return None;
    };
    let (_, page) = source_of(|address| code.decode(address), &load, base)?.loaded_address()?;
    Some(page.wrapping_add_signed(offset))
}

/// The indirect jump, if the code at the address does no more than that. It may use only the two
/// registers that any call may lose, as an entry of the procedure linkage table does.
pub fn linkage_jump(code: &Disassembly<'_>, address: u64) -> Option<Instruction> {
    let is_preparation = |at: &Instruction| {
        at.opcode == Opcode::AUTIA1716
            || (flow(at) == Flow::Next && matches!(at.register(0), Some(16 | 17)))
    };
    let first = code
        .first_real(address)
        .filter(|first| first.opcode == Opcode::ADRP)?;
    let mut all = std::iter::successors(Some(first), |at| code.decode(at.next_ip())).take(5);
    all.find(|at| !is_preparation(at))
        .filter(|at| at.opcode == Opcode::BR)
}

/// Compilers emit a switch as the sum of two registers, and a jump to that.
pub fn is_table_jump(decode: impl Fn(u64) -> Option<Instruction>, jump: &Instruction) -> bool {
    let source = jump
        .register(0)
        .and_then(|register| source_of(decode, jump, register));
    source.is_some_and(|source| source.opcode == Opcode::ADD && source.sum().is_none())
}

pub fn jumps_by_table(code: &Disassembly<'_>, _previous: &Instruction, jump: &Instruction) -> bool {
    is_table_jump(|address| code.decode(address), jump)
}

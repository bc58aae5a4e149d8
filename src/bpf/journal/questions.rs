//! The questions that a stub asks where it cannot trap. `src/source/stub/code/questions.h` is the
//! other side.

use super::{Journal, limit, set_if_changed};
use crate::arch::{AllRegisters, as_bytes};
use crate::bpf::from_bytes;
use crate::bpf::types::{
    journal_controls, journal_limit, stub_journal, stub_limit, stub_trap, stub_trap_kind,
};
use crate::image::Memory;
use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

const ADDRESS_BITS: u32 = stub_limit::STUB_KEY_BITS.0;

/// Why a stub would have trapped.
pub enum Trap {
    Stack(Box<TrappedCall>),
    /// A lane of the journal is full.
    Wake,
    TableFull,
    FreedAll,
}

pub struct TrappedCall {
    /// None for a call whose result the stub cannot see.
    pub ticket: Option<u32>,
    /// The stub does not know how far the stack can be read.
    pub wants_top: bool,
    pub round: u64,
    /// These three are as they were at the start of the function that was called.
    pub ip: u64,
    pub sp: u64,
    pub registers: AllRegisters,
}

/// A question for whose answer a thread waits.
pub struct Asked<'a> {
    slot: &'a AtomicU64,
    word: u64,
}

impl Asked<'_> {
    /// None if the thread's stack no longer has it.
    pub fn read(&self, memory: &dyn Memory) -> Option<Trap> {
        let mut bytes = [0; size_of::<stub_trap>()];
        let address = self.word & ((1 << ADDRESS_BITS) - 1);
        let is_whole = memory.read_some(address, &mut bytes) == bytes.len();
        let trap: stub_trap = from_bytes(&bytes);
        if !is_whole || address | trap.ticket << ADDRESS_BITS != self.word {
            return None;
        }
        let call = |ticket, wants_top| {
            let mut registers = AllRegisters::default();
            let read = memory.read_some(trap.registers, as_bytes(&mut registers));
            let call = TrappedCall {
                ticket,
                wants_top,
                round: trap.round,
                ip: trap.entry,
                sp: trap.sp,
                registers,
            };
            (read == size_of::<AllRegisters>()).then(|| Trap::Stack(call.into()))
        };
        match stub_trap_kind(trap.kind as u32) {
            stub_trap_kind::STUB_NEW_STACK => call(Some(trap.ticket as u32), false),
            stub_trap_kind::STUB_NEW_TOP => call(Some(trap.ticket as u32), true),
            stub_trap_kind::STUB_UNREAD => call(None, false),
            stub_trap_kind::STUB_WAKE => Some(Trap::Wake),
            stub_trap_kind::STUB_TABLE_FULL => Some(Trap::TableFull),
            stub_trap_kind::STUB_FREED_ALL => Some(Trap::FreedAll),
            _ => None,
        }
    }

    /// Lets the thread go on. Returns false if it had given up, in which case what was read of it
    /// means nothing.
    pub fn answer(self) -> bool {
        let emptied = self.slot.compare_exchange(self.word, 0, AcqRel, Relaxed);
        emptied.is_ok()
    }
}

impl Journal {
    /// From now on the stub asks, and does not trap.
    pub fn appoint_clerk(&self) {
        self.control(offset_of!(journal_controls, has_clerk))
            .store(1, Release);
    }

    /// Has the stub ask again, if it has given up. Returns how often it has asked.
    pub fn attend(&self) -> u64 {
        set_if_changed(self.control(offset_of!(journal_controls, is_clerk_away)), 0);
        self.control(offset_of!(journal_controls, questions_asked))
            .load(Acquire)
    }

    pub fn questions(&self) -> impl Iterator<Item = Asked<'_>> {
        let count = limit(journal_limit::JOURNAL_QUESTIONS);
        let slots = self.words(offset_of!(stub_journal, questions), count);
        slots.iter().filter_map(|slot| {
            let word = slot.load(Acquire);
            (word != 0).then_some(Asked { slot, word })
        })
    }
}

//! What the BPF programs send, as typed data.

use super::FileKey;
use crate::arch::{AllRegisters, Cursor};
use crate::model::*;
use crate::objects::unwind::DisplacedReturn;
use std::ops::Range;

/// The ids below this have meanings of their own.
pub const FIRST_STACK_ID: StackId = super::types::stack_id::STACK_FIRST.0;

pub enum Record<'a> {
    Heap(HeapEvent),
    Ticket(Ticket),
    /// The next record of the space comes after the entries of its journal up to this stamp.
    Stamp {
        space: SpaceId,
        stamp: u64,
    },
    /// Some code of a space that has a stub is gone, and other code may come in its place.
    CodeLost(SpaceId),
    Fault(Fault),
    Process(Notice, Box<ProcessPages>),
    /// A process has mapped a file that the tool has to see, and is `held` meanwhile or is not.
    CodeMapped {
        pid: i32,
        file: Region,
        held: bool,
    },
    /// It may have put a copy of its program's code in the place of the original.
    CodeMoved {
        pid: i32,
    },
    File(Box<SeenFile>, CodeFile),
    Code(CodeRange),
    /// This and the next three are the parts of a stack, which come before its head.
    Frames {
        tid: u32,
        first: usize,
        /// Each with its stack pointer.
        frames: Vec<(RawFrame, u64)>,
    },
    Displaced {
        tid: u32,
        displaced: DisplacedReturn,
    },
    StackBytes {
        tid: u32,
        address: u64,
        bytes: &'a [u8],
    },
    Registers {
        tid: u32,
        registers: Box<AllRegisters>,
    },
    Stack(Box<StackHead>),
    /// Any other, which is for a language's runtime to read.
    OfRuntime(&'a [u8]),
}

/// The stack of a call at which a stub has trapped. The call itself is in the stub's journal.
pub struct Ticket {
    pub space: SpaceId,
    pub number: u32,
    pub stack: StackRef,
    /// The allocator has made the call for another, which is the one that counts.
    pub is_nested: bool,
    /// The part of the thread's stack that was walked. It is empty unless the stub has asked.
    pub readable: Range<u64>,
}

/// How to find a file of code, and to know it when it is found.
pub struct CodeFile {
    pub key: FileKey,
    /// A process that had it mapped, and where.
    pub pid: i32,
    pub range: Range<u64>,
}

/// One executable mapping.
pub struct CodeRange {
    pub space: SpaceId,
    pub range: Range<u64>,
    pub region: Region,
    /// Of the range's start: in the file, or if the code `is_moved`, from the file's first byte of
    /// code.
    pub offset: u32,
    pub is_moved: bool,
}

pub enum Ending {
    At(StackEnd),
    /// A table was missing, so the walk is to go on from this frame, over a copy of the stack.
    Deferred(Cursor, RawFrameKind),
}

pub struct StackHead {
    pub id: StackId,
    pub tid: u32,
    pub space: SpaceId,
    /// The number of user frames that were sent.
    pub depth: usize,
    pub ending: Ending,
    /// The number of records of interpreted frames that were sent, and whether those stop short.
    pub interpreted_records: usize,
    pub is_interpreted_cut: bool,
    /// The number of frames that were sent for generated code.
    pub generated_records: usize,
    pub kernel: Vec<u64>,
    pub at_entry: bool,
    pub memory: Option<KernelMemory>,
    /// A stub has trapped for it, and can be taught from it.
    pub is_for_stub: bool,
    /// The weight of the event that sent it.
    pub first: Totals,
    /// Its key in the kernel's stack table, if BPF tried to enter it.
    pub key: Option<u64>,
}

//! What the BPF programs send, as typed data.

use super::FileKey;
use crate::arch::{AllRegisters, Cursor};
use crate::model::*;
use crate::objects::unwind::DisplacedReturn;
use std::ops::Range;

pub enum Record<'a> {
    Heap(HeapEvent),
    Sample(Sample),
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

/// An allocation that the stub has taken.
pub struct Sample {
    pub space: SpaceId,
    pub address: u64,
    pub size: u64,
    pub stack: StackRef,
    /// Before any thinning.
    pub weight: Weight,
    /// The stub's settings at the time.
    pub interval: u64,
    pub floor: u8,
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
    pub kernel: Vec<u64>,
    pub at_entry: bool,
    pub memory: Option<KernelMemory>,
    /// The weight of the event that sent it.
    pub first: Totals,
    /// Its key in the kernel's stack table, if BPF tried to enter it.
    pub key: Option<u64>,
}

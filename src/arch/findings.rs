//! What a look at a function's instructions can find.

/// Where a call is seen to begin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spot {
    pub address: u64,
    /// Whether the kernel emulates the instruction there.
    pub emulated: bool,
    /// The register that holds each argument there.
    pub arguments: [Option<u8>; 6],
    /// How far the stack pointer has moved down.
    pub stack_distance: u16,
}

/// Where a call is seen to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Exit {
    pub address: u64,
    /// Whether the kernel emulates the instruction there.
    pub emulated: bool,
    /// The register that holds the result. None if the function leaves for unknown code.
    pub result: Option<u8>,
    /// How far the stack pointer is below its place at the entry.
    pub stack_distance: u16,
    /// A bit for each state of the flags in which this is the way out.
    pub when: u32,
}

impl Exit {
    /// A `when` that holds in every state of the flags.
    pub const ALWAYS: u32 = u32::MAX;
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reference {
    /// A function of the same file that it calls, jumps to, or takes the address of.
    Function(u64),
    /// Data that it writes, or takes the address of. A mere read is no reference.
    Data(u64),
}

//! The few kinds of step from a frame to its caller that the stub takes by itself.

use super::Saved;

pub enum SimpleStep {
    FromSp(SimpleFrame),
    FromBp(SimpleFrame),
    Outermost,
    /// The call is the allocator's own, so the rest of the stack does not matter.
    InAllocator,
}

pub struct SimpleFrame {
    /// In bytes from the base register.
    pub cfa: i32,
    /// The other two are in words from the base register if so, and otherwise from the CFA.
    pub counts_from_base: bool,
    pub return_address: i8,
    pub bp: Saved,
}

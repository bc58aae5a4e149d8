//! What each processor's `globals` finds.

/// An instruction's use of a fixed address.
#[derive(Clone, Copy)]
pub struct Use {
    pub instruction: u64,
    pub address: u64,
    pub how: How,
}

#[derive(Clone, Copy, PartialEq)]
pub enum How {
    Read,
    Written,
    /// It only puts the address in a register.
    Address,
}

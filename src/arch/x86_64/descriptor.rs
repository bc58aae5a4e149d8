//! glibc's descriptor of a thread, to which the thread pointer points. These offsets are the same in every version.

pub const ALIGNMENT: usize = 64;
/// Both hold the descriptor's own address.
pub const SELF: [usize; 2] = [0, 16];
pub const STORAGE_TABLE: u64 = 8;
pub const POINTER_GUARD: u64 = 0x30;
/// Its links in the list of stacks that are in use, or in that of the saved ones.
pub const LIST: u64 = 0x2c0;
/// 32 bits, which say how far it has come in exiting.
pub const FLAGS: u64 = 0x308;

/// Undoes what `setjmp` does to a pointer.
pub fn unscramble(word: u64, guard: u64) -> u64 {
    word.rotate_right(17) ^ guard
}

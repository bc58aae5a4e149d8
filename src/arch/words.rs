//! Memory as 64-bit words.

/// Another process's memory.
pub trait Words {
    /// None unless all of them can be read.
    fn words_at(&mut self, address: u64, count: usize) -> Option<Vec<u64>>;
}

pub fn as_bytes(words: &mut [u64]) -> &mut [u8] {
    // SAFETY: any bytes make a valid u64.
    unsafe { plain::as_mut_bytes(words) }
}

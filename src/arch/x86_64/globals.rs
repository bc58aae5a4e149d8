//! How a stretch of code uses the variables and constants at fixed addresses.

use super::instruction::{decode, stores};
pub use crate::arch::fixed_uses::{How, Use};
use iced_x86::Mnemonic;

/// `code` begins at `start`, and has no data in it.
pub fn uses(code: &[u8], start: u64) -> Vec<Use> {
    let decode_at = |address: u64| decode(code.get((address - start) as usize..)?, address);
    let all = std::iter::successors(decode_at(start), |at| decode_at(at.next_ip()));
    all.filter(|at| at.is_ip_rel_memory_operand())
        .map(|at| Use {
            instruction: at.ip(),
            address: at.ip_rel_memory_address(),
            how: if at.mnemonic() == Mnemonic::Lea {
                How::Address
            } else if stores(&at).is_empty() {
                How::Read
            } else {
                How::Written
            },
        })
        .collect()
}

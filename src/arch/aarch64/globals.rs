//! How a stretch of code uses the variables and constants at fixed addresses.

use super::instruction::{decode, flow};
pub use crate::arch::fixed_uses::{How, Use};
use crate::arch::flow::Flow;

/// Among the exclusive and ordered accesses, this bit marks a load.
const IS_LOAD: u32 = 1 << 22;

/// `code` begins at `start`. An address is made in steps, which are followed only as far as the
/// code runs straight on.
pub fn uses(code: &[u8], start: u64) -> Vec<Use> {
    let mut known = [None::<u64>; 33];
    let mut found = Vec::new();
    let words = code.chunks_exact(4).zip((start..).step_by(4));
    for at in words.filter_map(|(word, address)| decode(word, address)) {
        let plus = |register: u8, offset: i64| {
            Some(known[usize::from(register)]?.wrapping_add_signed(offset))
        };
        let mut note = |address, how| {
            found.push(Use {
                instruction: at.ip(),
                address,
                how,
            })
        };
        let mut made = at.loaded_address();
        if let Some((to, from, offset)) = at.sum()
            && let Some(address) = plus(from, offset)
        {
            note(address, How::Address);
            made = Some((to, address));
        } else if let Some(access) = at.access()
            && let Some(address) = plus(access.base, access.offset)
        {
            let is_read = !access.is_store || (at.is_exclusive() && at.word & IS_LOAD != 0);
            let how = if is_read { How::Read } else { How::Written };
            note(address, how);
            if access.registers[1].is_some() {
                note(address.wrapping_add(8), how);
            }
        }
        let runs_on = matches!(flow(&at), Flow::Next | Flow::Branch);
        for (value, register) in known.iter_mut().zip(0..) {
            value.take_if(|_| !runs_on || at.writes(register));
        }
        if let Some((to, address)) = made {
            known[usize::from(to)] = Some(address);
        }
    }
    found
}

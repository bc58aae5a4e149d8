//! Resident bytes that are shared out among parts, so that the parts add up whatever each asks for.

use crate::allocators::heap::Amount;
use crate::image;
use procfs::process::MemoryMap;
use std::ops::AddAssign;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pool {
    pub private: u64,
    pub shared: u64,
    /// This process's part of what is shared.
    shared_pss: u64,
}

impl Pool {
    pub fn of(mapping: &MemoryMap) -> Self {
        let field = |name| image::field(mapping, name);
        let private = (field("Private_Clean") + field("Private_Dirty")).min(field("Rss"));
        let shared = field("Rss") - private;
        Self {
            private,
            shared,
            shared_pss: field("Pss").saturating_sub(private).min(shared),
        }
    }

    pub fn bytes(self) -> u64 {
        self.private + self.shared
    }

    pub fn pss(self) -> u64 {
        self.private + self.shared_pss
    }

    /// Takes as near to that amount as there is. The kernel tells how many processes share the
    /// pages only for a mapping as a whole, so all that are shared are taken to be so equally.
    pub fn take(&mut self, wanted: Amount) -> Self {
        let bytes = wanted.bytes.min(self.bytes());
        let private = wanted
            .private
            .clamp(bytes.saturating_sub(self.shared), bytes.min(self.private));
        let shared = bytes - private;
        let shared_pss = (u128::from(self.shared_pss) * u128::from(shared)
            / u128::from(self.shared.max(1))) as u64;
        self.private -= private;
        self.shared -= shared;
        self.shared_pss -= shared_pss;
        Self {
            private,
            shared,
            shared_pss,
        }
    }

    /// Takes private and shared ones in the proportion that it has them.
    pub fn take_share(&mut self, bytes: u64) -> Self {
        let all = Amount {
            bytes: self.bytes(),
            private: self.private,
        };
        self.take(all.share(bytes))
    }

    /// Takes the private ones first.
    pub fn take_bytes(&mut self, bytes: u64) -> Self {
        self.take(Amount {
            bytes,
            private: bytes,
        })
    }
}

impl AddAssign for Pool {
    fn add_assign(&mut self, other: Self) {
        self.private += other.private;
        self.shared += other.shared;
        self.shared_pss += other.shared_pss;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_taken_and_what_is_left_add_up(
            (private, shared, sharers) in (0..1000u64, 0..1000u64, 2..9u64),
            requests in prop::collection::vec((0..900u64, 0..900u64), 0..6),
        ) {
            let whole = Pool { private, shared, shared_pss: shared / sharers };
            let mut left = whole;
            let mut sum = Pool::default();
            for (bytes, private) in requests {
                let expected = bytes.min(left.bytes());
                let taken = left.take(Amount { bytes, private });
                prop_assert!(taken.bytes() == expected && taken.pss() <= expected);
                sum += taken;
            }
            sum += left;
            prop_assert_eq!(sum, whole);
        }
    }
}

//! The records of groups.
//!
//! They are in *areas* of 4 KiB, which are linked from the allocator's static state. Each area
//! starts with a secret that the state has too.

use crate::allocators::slabs::{is_address, statics};
use crate::image::WordReader;
use anyhow::Result;
use rangemap::RangeSet;
use std::ops::Range;

/// Sizes and offsets are in these. A group's header takes one.
pub const UNIT: u64 = 16;
/// It is also the unit of a mapping's length, whatever the kernel's page.
const AREA_BYTES: u64 = 4096;
const AREA_HEADER_WORDS: usize = 3;
const RECORD_WORDS: usize = 5;
const RECORDS_PER_AREA: u64 = 101;
/// The units in a slot of each size class.
const CLASSES: [u64; 48] = [
    1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 18, 20, 25, 31, 36, 42, 50, 63, 72, 84, 102, 127, 146,
    170, 204, 255, 292, 340, 409, 511, 584, 682, 818, 1023, 1169, 1364, 1637, 2047, 2340, 2730,
    3276, 4095, 4680, 5460, 6552, 8191,
];

/// Up to 32 slots of one size, after a header that points back to the record.
pub struct Group {
    pub record: u64,
    /// With its header, and to the end of its mapping if it has one.
    pub range: Range<u64>,
    pub is_mapped: bool,
    pub stride: u64,
    /// A bit for each slot that is in use.
    pub used: u32,
}

impl Group {
    /// A record has two links, the group's address, two masks of free slots, and a word of flags.
    /// None for one that is not in use, or is being filled in.
    fn of(record: u64, words: &[u64]) -> Option<Self> {
        let &[_, _, start, masks, flags] = words else {
            return None;
        };
        let count = (flags & 31) + 1;
        let mapped_bytes = (flags >> 12) * AREA_BYTES;
        let stride = if count == 1 && mapped_bytes > 0 {
            mapped_bytes - UNIT
        } else {
            UNIT * CLASSES.get((flags >> 6 & 63) as usize)?
        };
        let is_mapped = mapped_bytes > 0;
        let needed = UNIT + count * stride;
        let end = start.checked_add(if is_mapped { mapped_bytes } else { needed })?;
        let alignment = if is_mapped { AREA_BYTES } else { UNIT };
        let fits = is_address(start)
            && is_address(end)
            && start.is_multiple_of(alignment)
            && needed <= end - start;
        fits.then_some(Self {
            record,
            range: start..end,
            is_mapped,
            stride,
            used: (!(masks | masks >> 32) & ((1 << count) - 1)) as u32,
        })
    }
}

#[derive(Default)]
pub struct Records {
    pub areas: RangeSet<u64>,
    pub groups: Vec<Group>,
}

impl Records {
    /// Adds nothing unless musl's state is in the data.
    pub fn add_from(
        &mut self,
        reader: &mut WordReader,
        data: &Range<u64>,
        anonymous: &RangeSet<u64>,
    ) -> Result<()> {
        let Some((mut area, secret)) = first_area(reader, data, anonymous) else {
            return Ok(());
        };
        while is_address(area) && area.is_multiple_of(AREA_BYTES) && !self.areas.contains(&area) {
            let words = reader.words(area, AREA_BYTES as usize / 8)?;
            if words[0] != secret {
                break;
            }
            self.areas.insert(area..area + AREA_BYTES);
            let places = (area + 8 * AREA_HEADER_WORDS as u64..).step_by(8 * RECORD_WORDS);
            let records = places.zip(words[AREA_HEADER_WORDS..].chunks_exact(RECORD_WORDS));
            self.groups
                .extend(records.filter_map(|(record, words)| Group::of(record, words)));
            area = words[1];
        }
        Ok(())
    }
}

/// Its address, and the secret. In the state, the flag that it is set up is six words before the
/// pointer to the first area. The secret is before that, and on arm64 the page size is between.
fn first_area(
    reader: &mut WordReader,
    data: &Range<u64>,
    anonymous: &RangeSet<u64>,
) -> Option<(u64, u64)> {
    let is_area = |to: u64| to.is_multiple_of(AREA_BYTES) && anonymous.contains(&to);
    let pointers = statics::pointers(reader, data, is_area);
    pointers.into_iter().find_map(|pointer| {
        let state = reader.words(pointer.at.checked_sub(64)?, 3).ok()?;
        if state[2] as u32 != 1 {
            return None;
        }
        let [secret, _, count] = reader.words(pointer.to, AREA_HEADER_WORDS).ok()?[..] else {
            return None;
        };
        (secret != 0 && state[..2].contains(&secret) && count == RECORDS_PER_AREA)
            .then_some((pointer.to, secret))
    })
}

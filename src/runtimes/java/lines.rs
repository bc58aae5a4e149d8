//! A method's table of lines.
//!
//! It is a list of steps, each of which adds to the index of a bytecode and to a line. A small step
//! is one byte, with five bits for the first and three for the second. Any other is the byte 0xff
//! and then two signed numbers. The byte 0 ends the list.

const LONG_STEP: u8 = 0xff;

/// A number in UNSIGNED5. It has up to five bytes, each worth 64 times the one before, and the
/// first below 192 is the last. `excluded` is taken off each: later releases never write a 0.
fn unsigned(bytes: &mut impl Iterator<Item = u8>, excluded: u32) -> Option<u32> {
    let mut sum = 0u32;
    for shift in [0, 6, 12, 18, 24] {
        let byte = u32::from(bytes.next()?);
        sum = sum.wrapping_add(byte.checked_sub(excluded)? << shift);
        if byte < 192 {
            break;
        }
    }
    Some(sum)
}

/// The sign is in the lowest bit.
fn signed(bytes: &mut impl Iterator<Item = u8>, excluded: u32) -> Option<i32> {
    let number = unsigned(bytes, excluded)?;
    Some((number >> 1) as i32 ^ -((number & 1) as i32))
}

/// The line of the bytecode at `index`, as Java's own stack trace has it. None if the table is cut
/// short, since its steps need not be in order.
pub fn line_at(table: &[u8], excluded: u32, index: u64) -> Option<u32> {
    let wanted = i32::try_from(index).ok()?;
    let bytes = &mut table.iter().copied();
    let mut start = 0i32;
    let mut line = 0i32;
    let mut best: Option<(i32, i32)> = None;
    loop {
        let (bytecodes, lines) = match bytes.next()? {
            0 => return u32::try_from(best?.1).ok(),
            LONG_STEP => (signed(bytes, excluded)?, signed(bytes, excluded)?),
            step => ((step >> 3).into(), (step & 7).into()),
        };
        start = start.checked_add(bytecodes)?;
        line = line.checked_add(lines)?;
        if start == wanted {
            return u32::try_from(line).ok();
        }
        if start < wanted && best.is_none_or(|(nearest, _)| start >= nearest) {
            best = Some((start, line));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bytecode_has_the_line_that_starts_nearest_before_it() {
        // Line 100 from bytecode 0, 102 from 5, and 101 from 45.
        let old = [0xff, 0, 200, 0, 5 << 3 | 2, 0xff, 80, 1, 0];
        let new = [0xff, 1, 201, 1, 5 << 3 | 2, 0xff, 81, 2, 0];
        for (table, excluded) in [(old, 0), (new, 1)] {
            let lines = [0, 4, 5, 44, 45, 900].map(|index| line_at(&table, excluded, index));
            assert_eq!(lines, [100, 100, 102, 102, 101, 101].map(Some));
            assert_eq!(line_at(&table[..8], excluded, 44), None);
            assert_eq!(line_at(&table, excluded, u64::MAX), None);
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn what_follows_a_table_changes_nothing(table: Vec<u8>, rest: Vec<u8>, index in 0..300u64) {
            let line = line_at(&table, 1, index);
            assert!(line.is_none() || line == line_at(&[table, rest].concat(), 1, index));
        }
    }
}

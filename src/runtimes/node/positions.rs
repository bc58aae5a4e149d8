//! V8's tables, which lead from an offset in a function's code to one in its script.

/// A place in a script, as V8 packs it into a word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position(u64);

impl Position {
    /// In characters from the start of the script. None for a place in V8's own sources.
    pub fn offset(self) -> Option<u32> {
        let is_external = self.0 & 1 == 1;
        let stored = (self.0 >> 1) as u32 & ((1 << 30) - 1);
        stored.checked_sub(1).filter(|_| !is_external)
    }

    /// Which of the code's inlined calls it is in.
    fn inlining(self) -> Option<usize> {
        usize::from((self.0 >> 31) as u16).checked_sub(1)
    }
}

/// Seven bits to a byte, the lowest first. The top bit says that more follow.
pub fn unsigned(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// The sign is in the lowest bit.
fn signed(bytes: &mut &[u8]) -> Option<i64> {
    let value = unsigned(bytes)?;
    Some((value >> 1) as i64 ^ -((value & 1) as i64))
}

/// The position of the last entry that is not after this offset in the code. Each entry has two
/// differences from the one before. The sign of the first only tells statements from expressions.
pub fn position_at(mut table: &[u8], code_offset: i64) -> Option<Position> {
    let mut found = None;
    // That stands for the function's entry.
    let mut offset = -1i64;
    let mut position = 0u64;
    while !table.is_empty() {
        let step = signed(&mut table)?;
        offset = offset.saturating_add(if step < 0 { !step } else { step });
        if offset > code_offset {
            break;
        }
        position = position.wrapping_add_signed(signed(&mut table)?);
        found = Some(Position(position));
    }
    found
}

/// Which bytecode a baseline function runs at an offset in its code. `code_sizes` has the size of
/// the prologue, and then of the code for each bytecode. `bytecode_sizes` is that of `Layout`.
pub fn bytecode_offset(
    mut code_sizes: &[u8],
    bytecode: &[u8],
    bytecode_sizes: &[u8],
    code_offset: u32,
) -> Option<u32> {
    /// The bytecodes below this are prefixes that make the next one's operands wide, or wider.
    const PREFIXES: u8 = 4;
    let count = bytecode_sizes.len() / 3;
    let mut end = unsigned(&mut code_sizes)?;
    let mut offset = 0;
    loop {
        end = end.saturating_add(unsigned(&mut code_sizes)?);
        if end > code_offset.into() {
            return u32::try_from(offset).ok();
        }
        let mut sizes = bytecode_sizes;
        let first = *bytecode.get(offset)?;
        if first < PREFIXES {
            sizes = &sizes[count * (1 + usize::from(first % 2))..];
            offset += 1;
        }
        offset += usize::from(*sizes[..count].get(usize::from(*bytecode.get(offset)?))?);
    }
}

/// One of the calls that a frame of optimised code stands for.
#[derive(Debug, PartialEq)]
pub struct Call {
    /// 0 for the frame's own function. The inlined ones count from 1.
    pub function: u32,
    pub position: Option<Position>,
}

/// Innermost first. For each inlined call, `inlining` has its position and the function called.
pub fn calls_at(mut position: Position, inlining: &[u8]) -> Option<Vec<Call>> {
    let (entries, _) = inlining.as_chunks::<16>();
    let mut calls = Vec::new();
    while let Some(index) = position.inlining() {
        // More would be a cycle.
        if calls.len() == entries.len() {
            return None;
        }
        let entry = entries.get(index)?;
        // It is -1 where a function has been inlined into itself.
        let function = i32::from_ne_bytes(*entry[8..].first_chunk()?).wrapping_add(1) as u32;
        calls.push(Call {
            function,
            position: Some(position),
        });
        position = Position(u64::from_ne_bytes(*entry.first_chunk()?));
    }
    calls.push(Call {
        function: 0,
        position: Some(position),
    });
    Some(calls)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn position(offset: u64, inlining: Option<u64>) -> Position {
        Position((offset + 1) << 1 | inlining.map_or(0, |index| index + 1) << 31)
    }

    fn push_signed(table: &mut Vec<u8>, value: i64) {
        let mut rest = (value << 1 ^ value >> 63) as u64;
        while rest >= 0x80 {
            table.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        table.push(rest as u8);
    }

    fn inlined(position: Position, function: i64) -> Vec<u8> {
        [position.0.to_ne_bytes(), function.to_ne_bytes()].concat()
    }

    #[test]
    fn a_baseline_offset_is_found_past_a_wide_bytecode() {
        // Bytecode 4 takes 2, 3 or 5 bytes, and bytecode 5 always 1.
        let sizes = [[1, 1, 1, 1, 2, 1], [1, 1, 1, 1, 3, 1], [1, 1, 1, 1, 5, 1]].concat();
        let bytecode = [4, 9, 0, 4, 9, 9, 5];
        let at = |offset| bytecode_offset(&[10, 5, 0x80, 1, 3], &bytecode, &sizes, offset);
        assert_eq!(
            [0, 14, 15, 142, 143, 145, 146].map(at),
            [Some(0), Some(0), Some(2), Some(2), Some(6), Some(6), None]
        );
    }

    #[test]
    fn inlined_calls_lead_out_to_the_frames_own_function_and_a_cycle_to_nothing() {
        let table = [
            inlined(position(30, None), 4),
            inlined(position(20, Some(0)), -1),
        ];
        let calls = calls_at(position(10, Some(1)), &table.concat()).unwrap();
        let calls = calls
            .iter()
            .map(|it| (it.function, it.position.unwrap().offset()));
        assert_eq!(
            calls.collect::<Vec<_>>(),
            [(0, Some(10)), (5, Some(20)), (0, Some(30))]
        );
        let cycle = inlined(position(1, Some(0)), 0);
        assert_eq!(calls_at(position(1, Some(0)), &cycle), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn each_entry_holds_until_the_next(
            entries in prop::collection::vec((1..300i64, 0..1u64 << 29, any::<bool>()), 1..20)
        ) {
            let mut table = Vec::new();
            let mut last = 0;
            for &(step, offset, is_statement) in &entries {
                push_signed(&mut table, if is_statement { step } else { -step - 1 });
                let packed = position(offset, None).0 as i64;
                push_signed(&mut table, packed - last);
                last = packed;
            }
            let found = |at: i64| position_at(&table, at).and_then(Position::offset);
            let mut at = -1;
            let mut before = None;
            for (step, offset, _) in entries {
                at += step;
                prop_assert_eq!((found(at - 1), found(at)), (before, Some(offset as u32)));
                before = Some(offset as u32);
            }
        }

        #[test]
        fn any_bytes_are_safe(a: Vec<u8>, b: Vec<u8>, c: Vec<u8>, offset: u16) {
            let found = bytecode_offset(&a, &b, &c, offset.into());
            prop_assert!(found.is_none_or(|found| found as usize <= b.len() + 256));
            if let Some(position) = position_at(&a, offset.into()) {
                let calls = calls_at(position, &b).unwrap_or_default();
                prop_assert!(calls.len() <= b.len() / 16 + 1);
            }
        }
    }
}

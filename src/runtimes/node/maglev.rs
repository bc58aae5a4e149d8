//! Where a frame is in the code of Maglev, the first optimising compiler of node 24.
//!
//! That code has no table of positions. But V8 must be able to go back to the interpreter after
//! any call, so for each *safepoint* it has a *translation*, which lists the interpreter's frames.

use super::positions::unsigned;

/// How many operands each opcode of a translation has.
const OPERANDS: [u8; 44] = [
    6, 4, 3, 3, 2, 1, 3, 4, 3, 3, 3, 1, 0, 0, 3, 3, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
    1, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1, 2,
];
/// A frame's first operands are the offset in its bytecode, and its function among the literals.
const FRAMES: [u8; 2] = [0, 1];
/// The first operand is how far back the translation begins that this one copies from, or 0.
const BEGINNINGS: [u8; 2] = [14, 15];
/// It copies as many steps as its operand says. Each higher opcode has that number in itself.
const COPY: u8 = 44;
/// Slots of a `DeoptimizationData`. Each safepoint has three, and the second is its translation.
const INLINED_COUNT: usize = 1;
const FIRST_TRANSLATION: usize = 13;

#[derive(Clone, Copy)]
struct Step {
    opcode: u8,
    operands: [u64; 2],
}

fn number(bytes: &mut &[u8], size: u64) -> Option<u64> {
    let taken = bytes.split_off(..size as usize)?.iter().rev();
    Some(taken.fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

/// The number of the safepoint that a call returns to. Once the code has been thrown away, the call
/// returns to that safepoint's exit instead.
fn safepoint(mut table: &[u8], return_offset: u64) -> Option<usize> {
    let table = &mut table;
    let [_, count, format, _] = [(); 4].map(|()| number(table, 4));
    let format = format.filter(|format| format & 1 == 1)?;
    let [registers_size, offset_size, number_size] = [1, 4, 7].map(|shift| format >> shift & 7);
    for _ in 0..count? {
        let offset = number(table, offset_size)?;
        // These two are stored plus 1, so that 0 means none.
        let index = number(table, number_size)?;
        let exit = number(table, offset_size)?;
        number(table, 1 + registers_size)?;
        if offset == return_offset || exit == return_offset + 1 {
            return (index as usize).checked_sub(1);
        }
    }
    None
}

/// Of the translation that begins `bytes`. A copied step is the one at the same place in `basis`.
fn steps(mut bytes: &[u8], basis: &[Step]) -> Option<Vec<Step>> {
    let mut steps = Vec::new();
    while let Some(&opcode) = bytes.split_off_first() {
        if BEGINNINGS.contains(&opcode) != steps.is_empty() {
            break;
        }
        if opcode >= COPY {
            let count = match opcode - COPY {
                0 => unsigned(&mut bytes)? as usize,
                more => usize::from(more - 1),
            };
            steps.extend(basis.get(steps.len()..)?.get(..count)?);
            continue;
        }
        let mut operands = [0; 2];
        for index in 0..usize::from(OPERANDS[usize::from(opcode)]) {
            let operand = unsigned(&mut bytes)?;
            if let Some(kept) = operands.get_mut(index) {
                *kept = operand;
            }
        }
        steps.push(Step { opcode, operands });
    }
    Some(steps)
}

/// Unlike in a table of positions, the rest is the magnitude.
fn signed(operand: u64) -> i64 {
    let magnitude = (operand >> 1) as i64;
    if operand & 1 == 1 {
        -magnitude
    } else {
        magnitude
    }
}

/// Innermost first: each function, numbered as in a `Call`, and the offset in its bytecode.
pub fn calls_at(
    safepoints: &[u8],
    deopt: &[u8],
    translations: &[u8],
    return_offset: u64,
) -> Option<Vec<(u32, i64)>> {
    let (slots, _) = deopt.as_chunks::<8>();
    let slot = |index: usize| Some(u64::from_ne_bytes(*slots.get(index)?) >> 32);
    let start = slot(FIRST_TRANSLATION + 3 * safepoint(safepoints, return_offset)?)? as usize;
    let basis = match unsigned(&mut translations.get(start + 1..)?)? as usize {
        0 => Vec::new(),
        distance => steps(&translations[start.checked_sub(distance)?..], &[])?,
    };
    let inlined = slot(INLINED_COUNT)?;
    let steps = steps(&translations[start..], &basis)?;
    let frames = steps.iter().filter(|step| FRAMES.contains(&step.opcode));
    let calls = frames.rev().map(|frame| {
        let [offset, literal] = frame.operands;
        // The inlined functions are the first literals.
        let literal = literal >> 1;
        let function = if literal < inlined { literal + 1 } else { 0 };
        (function as u32, signed(offset))
    });
    Some(calls.collect::<Vec<_>>()).filter(|calls| !calls.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two safepoints, at 0x1c and 0x59, with their exits at 0x1f6 and 0x1fa.
    const SAFEPOINTS: [u8; 28] = [
        5, 0, 0, 0, 2, 0, 0, 0, 0xa1, 0, 0, 0, 0, 0, 0, 0, 0x1c, 0, 1, 0xf7, 1, 0, 0x59, 0, 2,
        0xfb, 1, 0,
    ];

    fn deopt(second_translation: u64) -> Vec<u8> {
        let mut slots = [0; 18];
        slots[INLINED_COUNT] = 1 << 32;
        slots[FIRST_TRANSLATION + 3] = second_translation << 32;
        slots.map(u64::to_ne_bytes).concat()
    }

    #[test]
    fn a_translation_has_the_frames_that_it_copies_from_an_earlier_one() {
        let first = [14, 0, 4, 4, 1, 34, 2, 0, 2, 38, 4, 1, 8, 0, 2, 2];
        // It copies the outer frame and its value, and has another offset in the inner one.
        let second = [14, 16, 4, 4, COPY + 3, 1, 3, 0, 2, 2];
        let translations = [&first[..], &second].concat();
        let at = |offset| calls_at(&SAFEPOINTS, &deopt(16), &translations, offset);
        assert_eq!(at(0x1c), Some(vec![(1, 4), (0, 17)]));
        assert_eq!(at(0x59), Some(vec![(1, -1), (0, 17)]));
        assert_eq!(at(0x1fa), at(0x59));
        assert_eq!(at(0x1d), None);
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_translation_is_safe(
            rest in proptest::collection::vec(0..60u8, 0..60), start in 0..9u64, table: Vec<u8>
        ) {
            let translations = [&[14, 0, 2, 2][..], &rest].concat();
            for table in [&table[..], &SAFEPOINTS] {
                let calls = calls_at(table, &deopt(start), &translations, 0x59);
                proptest::prop_assert!(calls.unwrap_or_default().len() <= rest.len());
            }
        }
    }
}

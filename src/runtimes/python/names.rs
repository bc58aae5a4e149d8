//! Names the Python frames that BPF sends.

use super::NAME;
use super::lines::line_at;
use super::records::{CodePart, PythonRecord, TextPiece};
use crate::model::{InterpretedFrame, SpaceId};
use crate::runtimes::{Step, place};
use foldhash::HashMap;
use std::sync::Arc;

/// Names are left alone until they take this many bytes.
const SPARE_BYTES: usize = 2 << 20;

/// What is known of a code object.
#[derive(Default)]
pub struct Code {
    pub name: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub lines: Vec<u8>,
}

impl Code {
    /// None for the frame that, from 3.13, the interpreter may put between a constructor and its
    /// caller.
    pub fn step(&self, minor: u8, first_line: u32, instruction: i64) -> Option<Step> {
        let is_shim = self.name.as_deref() == Some("__init__") && self.file == self.name;
        (!is_shim).then(|| {
            Step::Frame(InterpretedFrame {
                runtime: NAME,
                name: self.name.clone(),
                file: self.file.clone(),
                line: line_at(minor, &self.lines, first_line, instruction),
                before: 0,
            })
        })
    }
}

#[derive(Default)]
struct SentCode {
    code: Code,
    /// The last round in which any of it came.
    round: u32,
}

/// The names that BPF has sent. A stack takes its own when it is put together, so these serve only
/// stacks to come.
///
/// A program can compile new functions for ever, and nothing tells when one is gone. So now and
/// then a new *round* begins, in which BPF sends each name again when it first uses it. What has
/// not come again is then dropped.
#[derive(Default)]
pub struct PythonCode {
    by_space: HashMap<SpaceId, HashMap<u64, SentCode>>,
    round: u32,
    has_earlier_rounds: bool,
    /// Roughly, what has come in this round.
    bytes_added: usize,
}

impl PythonCode {
    /// Two threads can send the same pieces at once. Of a name, the first piece is enough.
    pub fn add(&mut self, piece: TextPiece<'_>) {
        let SentCode { code, round } = self
            .by_space
            .entry(piece.space)
            .or_default()
            .entry(piece.code)
            .or_default();
        *round = self.round;
        self.bytes_added += size_of::<SentCode>() + piece.bytes.len();
        let text = || Some(decode(piece.bytes, piece.width).into());
        match piece.part {
            CodePart::Lines if piece.start == code.lines.len() => code.lines.extend(piece.bytes),
            CodePart::Name if piece.start == 0 => code.name = text(),
            CodePart::File if piece.start == 0 => code.file = text(),
            _ => {}
        }
    }

    pub fn forget(&mut self, space: SpaceId) {
        self.by_space.remove(&space);
    }

    /// Call it once all that BPF sent before this round has been read. Returns how many functions
    /// it has dropped.
    pub fn release_earlier_rounds(&mut self) -> usize {
        if !std::mem::take(&mut self.has_earlier_rounds) {
            return 0;
        }
        let mut released = 0;
        for known in self.by_space.values_mut() {
            released += known.extract_if(|_, sent| sent.round != self.round).count();
            known.shrink_to_fit();
        }
        released
    }

    /// Returns the new round's number, which BPF has to be told.
    pub fn begin_round_if_due(&mut self) -> Option<u32> {
        if self.bytes_added < SPARE_BYTES {
            return None;
        }
        self.bytes_added = 0;
        self.has_earlier_rounds = true;
        self.round = self.round.wrapping_add(1);
        Some(self.round)
    }

    /// `depths` has the stack pointer of each native frame, innermost first.
    pub fn place(
        &self,
        space: SpaceId,
        minor: u8,
        records: &[PythonRecord],
        depths: &[u64],
    ) -> Vec<InterpretedFrame> {
        let known = self.by_space.get(&space);
        let unknown = SentCode::default();
        let step = |record: &PythonRecord| match *record {
            PythonRecord::Frame {
                code,
                first_line,
                instruction,
            } => {
                let sent = known.and_then(|it| it.get(&code)).unwrap_or(&unknown);
                sent.code.step(minor, first_line, instruction)
            }
            PythonRecord::Loop { address } => Some(Step::Loop { address }),
        };
        place(records.iter().filter_map(step), depths)
    }
}

/// Python keeps each string in one, two or four bytes a character, whichever is enough.
pub fn decode(bytes: &[u8], width: usize) -> String {
    let number = |unit: &[u8]| {
        unit.iter()
            .rev()
            .fold(0, |number, &byte| number << 8 | u32::from(byte))
    };
    let character = |unit| char::from_u32(number(unit)).unwrap_or(char::REPLACEMENT_CHARACTER);
    bytes.chunks(width.clamp(1, 4)).map(character).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send_name(known: &mut PythonCode, code: u64) {
        known.add(TextPiece {
            space: 1,
            code,
            part: CodePart::Name,
            width: 1,
            start: 0,
            bytes: &[b'f'; 500],
        });
    }

    fn is_named(known: &PythonCode, code: u64) -> bool {
        let frame = PythonRecord::Frame {
            code,
            first_line: 1,
            instruction: 0,
        };
        known.place(1, 11, &[frame], &[])[0].name.is_some()
    }

    #[test]
    fn a_name_is_released_after_its_round_unless_it_comes_again() {
        let known = &mut PythonCode::default();
        send_name(known, 0);
        assert_eq!(known.begin_round_if_due(), None);
        for code in 1..5000 {
            send_name(known, code);
        }
        assert_eq!(known.begin_round_if_due(), Some(1));
        assert!(is_named(known, 0) && is_named(known, 7));
        send_name(known, 7);
        assert_eq!(known.release_earlier_rounds(), 4999);
        assert!(!is_named(known, 0) && is_named(known, 7));
    }
}

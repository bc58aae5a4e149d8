//! Names the Python frames that BPF sends, and finds their places among the native ones.

use super::NAME;
use super::lines::line_at;
use super::records::{CodePart, PythonRecord, TextPiece};
use crate::model::{InterpretedFrame, SpaceId};
use foldhash::HashMap;
use std::sync::Arc;

/// Names are left alone until they take this many bytes.
const SPARE_BYTES: usize = 2 << 20;

/// What has been sent of a code object.
#[derive(Default)]
struct Code {
    name: Option<Arc<str>>,
    file: Option<Arc<str>>,
    lines: Vec<u8>,
    /// The last round in which any of it came.
    round: u32,
}

impl Code {
    /// From 3.13, the interpreter may put a frame of its own between a constructor and its caller.
    fn is_shim(&self) -> bool {
        self.name.as_deref() == Some("__init__") && self.file == self.name
    }
}

/// The names that BPF has sent. A stack takes its own when it is put together, so these serve only
/// stacks to come.
///
/// A program can compile new functions for ever, and nothing tells when one is gone. So now and
/// then a new *round* begins, in which BPF sends each name again when it first uses it. What has
/// not come again is then dropped.
#[derive(Default)]
pub struct PythonCode {
    by_space: HashMap<SpaceId, HashMap<u64, Code>>,
    round: u32,
    has_earlier_rounds: bool,
    /// Roughly, what has come in this round.
    bytes_added: usize,
}

impl PythonCode {
    /// Two threads can send the same pieces at once. Of a name, the first piece is enough.
    pub fn add(&mut self, piece: TextPiece<'_>) {
        let code = self
            .by_space
            .entry(piece.space)
            .or_default()
            .entry(piece.code)
            .or_default();
        code.round = self.round;
        self.bytes_added += size_of::<Code>() + piece.bytes.len();
        match piece.part {
            CodePart::Lines if piece.start == code.lines.len() => code.lines.extend(piece.bytes),
            CodePart::Name if piece.start == 0 => code.name = Some(decode(&piece).into()),
            CodePart::File if piece.start == 0 => code.file = Some(decode(&piece).into()),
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
            released += known.extract_if(|_, code| code.round != self.round).count();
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
    ///
    /// One call of the interpreter's loop runs several Python frames. It keeps a record on the C
    /// stack, whose address tells which native frame it is, with no need for the loop's symbol.
    pub fn place(
        &self,
        space: SpaceId,
        minor: u8,
        records: &[PythonRecord],
        depths: &[u64],
    ) -> Vec<InterpretedFrame> {
        let mut frames = Vec::<InterpretedFrame>::new();
        let mut placed = 0;
        let mut native = 0;
        for &record in records {
            match record {
                PythonRecord::Frame {
                    code,
                    first_line,
                    instruction,
                } => {
                    let code = self.by_space.get(&space).and_then(|known| known.get(&code));
                    if code.is_some_and(Code::is_shim) {
                        continue;
                    }
                    frames.push(InterpretedFrame {
                        runtime: NAME,
                        name: code.and_then(|code| code.name.clone()),
                        file: code.and_then(|code| code.file.clone()),
                        line: code
                            .and_then(|code| line_at(minor, &code.lines, first_line, instruction)),
                        // Where the native frames were cut, the rest of these follow them.
                        before: depths.len(),
                    });
                }
                PythonRecord::Loop { address } => {
                    let holds = |pair: &[u64]| (pair[0]..pair[1]).contains(&address);
                    let Some(further) = depths[native..].windows(2).position(holds) else {
                        continue;
                    };
                    native += further;
                    for frame in &mut frames[placed..] {
                        frame.before = native;
                    }
                    placed = frames.len();
                }
            }
        }
        frames
    }
}

/// Python keeps each string in one, two or four bytes a character, whichever is enough.
fn decode(piece: &TextPiece<'_>) -> String {
    let number = |unit: &[u8]| {
        unit.iter()
            .rev()
            .fold(0, |number, &byte| number << 8 | u32::from(byte))
    };
    let character = |unit| char::from_u32(number(unit)).unwrap_or(char::REPLACEMENT_CHARACTER);
    piece
        .bytes
        .chunks(piece.width.clamp(1, 4))
        .map(character)
        .collect()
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

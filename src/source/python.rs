//! Names the Python frames that BPF sends, and finds their places among the native ones.

use super::bpf::{CodePart, PythonRecord, TextPiece};
use crate::model::{PythonFrame, SpaceId};
use crate::objects::python::line_at;
use foldhash::HashMap;
use std::sync::Arc;

/// What has been sent of a code object.
#[derive(Default)]
struct Code {
    name: Option<Arc<str>>,
    file: Option<Arc<str>>,
    lines: Vec<u8>,
}

impl Code {
    /// From 3.13, the interpreter may put a frame of its own between a constructor and its caller.
    fn is_shim(&self) -> bool {
        self.name.as_deref() == Some("__init__") && self.file == self.name
    }
}

#[derive(Default)]
pub struct PythonCode {
    by_space: HashMap<SpaceId, HashMap<u64, Code>>,
}

impl PythonCode {
    /// Two threads can send the same pieces at once. Of a name, the first piece is enough.
    pub fn add(&mut self, piece: TextPiece<'_>) {
        let code = self.by_space.entry(piece.space).or_default().entry(piece.code).or_default();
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

    /// `depths` has the stack pointer of each native frame, innermost first.
    ///
    /// One call of the interpreter's loop runs several Python frames. It keeps a record on the C stack, whose address
    /// tells which native frame it is, with no need for the loop's symbol.
    pub fn place(&self, space: SpaceId, minor: u8, records: &[PythonRecord], depths: &[u64]) -> Vec<PythonFrame> {
        let (mut frames, mut placed, mut native) = (Vec::<PythonFrame>::new(), 0, 0);
        for &record in records {
            match record {
                PythonRecord::Frame { code, first_line, instruction } => {
                    let code = self.by_space.get(&space).and_then(|known| known.get(&code));
                    if code.is_some_and(Code::is_shim) {
                        continue;
                    }
                    frames.push(PythonFrame {
                        name: code.and_then(|code| code.name.clone()),
                        file: code.and_then(|code| code.file.clone()),
                        line: code.and_then(|code| line_at(minor, &code.lines, first_line, instruction)),
                        // Where the native frames were cut, the rest of these follow them.
                        before: depths.len(),
                    });
                }
                PythonRecord::Loop { address } => {
                    let holds = |pair: &[u64]| (pair[0]..pair[1]).contains(&address);
                    let Some(further) = depths[native..].windows(2).position(holds) else { continue };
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
    let number = |unit: &[u8]| unit.iter().rev().fold(0, |number, &byte| number << 8 | u32::from(byte));
    let character = |unit| char::from_u32(number(unit)).unwrap_or(char::REPLACEMENT_CHARACTER);
    piece.bytes.chunks(piece.width.clamp(1, 4)).map(character).collect()
}

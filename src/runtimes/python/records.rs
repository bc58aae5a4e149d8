//! What `bpf/python.h` is told, and what it sends.

use super::layout::Layout;
use crate::bpf::types::{
    code_part, gate, python_frame_record, python_layout, python_text_record, record_kind,
};
use crate::bpf::{Program, from_bytes};
use crate::model::SpaceId;
use anyhow::Result;

// SAFETY: a C struct of integers, valid for any bits.
unsafe impl plain::Plain for python_layout {}
// SAFETY: likewise.
unsafe impl plain::Plain for python_frame_record {}
// SAFETY: likewise.
unsafe impl plain::Plain for python_text_record {}

#[derive(Clone, Copy)]
pub enum PythonRecord {
    /// `code` is the identity of its code object.
    Frame {
        code: u64,
        first_line: u32,
        instruction: i64,
    },
    /// The frames since the last of these were run by the call of the interpreter's loop that has
    /// this on its stack.
    Loop { address: u64 },
}

#[derive(Clone, Copy)]
pub enum CodePart {
    Name,
    File,
    Lines,
}

pub struct TextPiece<'a> {
    pub space: SpaceId,
    pub code: u64,
    pub part: CodePart,
    /// The bytes of a character.
    pub width: usize,
    pub start: usize,
    pub bytes: &'a [u8],
}

pub enum Sent<'a> {
    /// `index` is the record's place in its stack.
    Frame {
        tid: u32,
        index: usize,
        record: PythonRecord,
    },
    Text(TextPiece<'a>),
}

/// None if the record is not one of these.
pub fn decode(bytes: &[u8]) -> Option<Sent<'_>> {
    match record_kind((*bytes.first()?).into()) {
        record_kind::RECORD_PYTHON_FRAME => Some(decode_frame(bytes)),
        record_kind::RECORD_PYTHON_TEXT => decode_text(bytes).map(Sent::Text),
        _ => None,
    }
}

fn decode_frame(bytes: &[u8]) -> Sent<'_> {
    let python_frame_record {
        tid,
        index,
        first_line,
        code,
        place,
        ..
    } = from_bytes(bytes);
    let record = match code {
        0 => PythonRecord::Loop { address: place },
        _ => PythonRecord::Frame {
            code,
            first_line,
            instruction: place as i64,
        },
    };
    Sent::Frame {
        tid,
        index: index as usize,
        record,
    }
}

fn decode_text(bytes: &[u8]) -> Option<TextPiece<'_>> {
    let python_text_record {
        part,
        width,
        space,
        code,
        start,
        length,
        ..
    } = from_bytes(bytes);
    let part = match code_part(part.into()) {
        code_part::PART_NAME => CodePart::Name,
        code_part::PART_FILE => CodePart::File,
        _ => CodePart::Lines,
    };
    let bytes = bytes
        .get(std::mem::offset_of!(python_text_record, bytes)..)?
        .get(..length as usize)?;
    Some(TextPiece {
        space,
        code,
        part,
        width: width.into(),
        start: start as usize,
        bytes,
    })
}

/// `bias` is what to add to the addresses in the interpreter's file.
pub fn add_interpreter(program: &Program, space: SpaceId, it: &Layout, bias: u64) -> Result<()> {
    // Each structure is copied up to the end of the last word that is needed.
    let bytes_for = |offsets: &[u32]| (offsets.iter().max().unwrap_or(&0) & !7) + 8;
    let layout = python_layout {
        interpreters: it.interpreters.wrapping_add(bias),
        interpreter_next: it.interpreter_next,
        interpreter_threads: it.interpreter_threads,
        state_bytes: bytes_for(&[
            it.state_next,
            it.state_thread,
            it.state_frame,
            it.state_c_frame,
        ]),
        state_next: it.state_next,
        state_thread: it.state_thread,
        state_frame: it.state_frame,
        state_c_frame: it.state_c_frame,
        c_frame_frame: it.c_frame_frame,
        c_frame_previous: it.c_frame_previous,
        frame_bytes: bytes_for(&[
            it.frame_previous,
            it.frame_instruction,
            it.frame_is_entry,
            it.frame_owner,
        ]),
        frame_previous: it.frame_previous,
        frame_code: it.frame_code,
        frame_instruction: it.frame_instruction,
        frame_is_entry: it.frame_is_entry,
        frame_owner: it.frame_owner,
        code_bytes: bytes_for(&[it.code_name, it.code_file, it.code_lines, it.code_serial]),
        code_name: it.code_name,
        code_file: it.code_file,
        code_lines: it.code_lines,
        code_first_line: it.code_first_line,
        code_serial: it.code_serial,
        code_start: it.code_start,
        ascii_data: it.ascii_data,
        wide_data: it.wide_data,
    };
    program.map("interpreters")?.set(&space, &layout)?;
    // Until now, no event has paid for a look at whether its process has an interpreter.
    program.change_gate(|old| gate {
        has_python: 1,
        ..old
    })
}

pub fn remove_interpreter(program: &Program, space: SpaceId) {
    if let Ok(interpreters) = program.map::<SpaceId, python_layout>("interpreters") {
        interpreters.take(&space);
    }
}

/// Has BPF send the names of functions again when it next uses them.
pub fn begin_round(program: &Program, round: u32) -> Result<()> {
    program.change_gate(|old| gate {
        python_round: round,
        ..old
    })
}

//! What `bpf/python.h` is told, and what it sends.

use super::types::{code_part, python_frame_record, python_layout, python_text_record};
use super::{Program, from_bytes};
use crate::model::SpaceId;
use crate::objects::python::Layout;
use anyhow::Result;

#[derive(Clone, Copy)]
pub enum PythonRecord {
    /// `code` is the identity of its code object.
    Frame { code: u64, first_line: u32, instruction: i64 },
    /// The frames since the last of these were run by the call of the interpreter's loop that has this on its stack.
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

/// The thread, the record's index in its stack, and the record.
pub(super) fn decode_frame(bytes: &[u8]) -> (u32, usize, PythonRecord) {
    let python_frame_record { tid, index, first_line, code, place, .. } = from_bytes(bytes);
    let record = match code {
        0 => PythonRecord::Loop { address: place },
        _ => PythonRecord::Frame { code, first_line, instruction: place as i64 },
    };
    (tid, index as usize, record)
}

pub(super) fn decode_text(bytes: &[u8]) -> Option<TextPiece<'_>> {
    let python_text_record { part, width, space, code, start, length, .. } = from_bytes(bytes);
    let part = match code_part(part.into()) {
        code_part::PART_NAME => CodePart::Name,
        code_part::PART_FILE => CodePart::File,
        _ => CodePart::Lines,
    };
    let bytes = bytes.get(std::mem::offset_of!(python_text_record, bytes)..)?.get(..length as usize)?;
    Some(TextPiece { space, code, part, width: width.into(), start: start as usize, bytes })
}

impl Program {
    /// `bias` is what to add to the addresses in the interpreter's file.
    pub fn add_python(&self, space: SpaceId, it: &Layout, bias: u64) -> Result<()> {
        // Each structure is copied up to the end of the last word that is needed.
        let bytes_for = |offsets: &[u32]| (offsets.iter().max().unwrap_or(&0) & !7) + 8;
        let layout = python_layout {
            interpreters: it.interpreters.wrapping_add(bias),
            interpreter_next: it.interpreter_next,
            interpreter_threads: it.interpreter_threads,
            state_bytes: bytes_for(&[it.state_next, it.state_thread, it.state_frame, it.state_c_frame]),
            state_next: it.state_next,
            state_thread: it.state_thread,
            state_frame: it.state_frame,
            state_c_frame: it.state_c_frame,
            c_frame_frame: it.c_frame_frame,
            c_frame_previous: it.c_frame_previous,
            frame_bytes: bytes_for(&[it.frame_previous, it.frame_instruction, it.frame_is_entry, it.frame_owner]),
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
        self.map("pythons")?.set(&space, &layout)?;
        self.expect_python()
    }

    pub fn remove_python(&self, space: SpaceId) {
        if let Ok(pythons) = self.map::<SpaceId, python_layout>("pythons") {
            pythons.take(&space);
        }
    }
}

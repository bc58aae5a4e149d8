//! Names a frame from the excerpts that `bpf/v8.h` has sent.

use super::maglev;
use super::positions::{self, Call, Position};
use super::text::{Lines, Text};
use crate::bpf::from_bytes;
use crate::bpf::types::{v8_note, v8_part, v8_tier};
use crate::runtimes::{Excerpts, GeneratedFrame, Source};
use foldhash::HashMap;
use std::sync::Arc;

// SAFETY: a C struct of integers, valid for any bits.
unsafe impl plain::Plain for v8_note {}

const ANONYMOUS: &str = "(anonymous)";
const WASM: &str = "(WebAssembly)";
const LONGEST_NAME: usize = 1024;
const LONGEST_SOURCE: u64 = 256 << 20;
/// Beyond this, the lines of scripts are worked out anew.
const MOST_BYTES_OF_LINES: usize = 32 << 20;

/// The rest of a source that BPF has not sent in full.
pub trait Sources {
    /// `start` is what BPF could read of it. None unless that source is still at the address.
    fn read(&self, address: u64, bytes: u64, start: Option<&[u8]>) -> Option<Vec<u8>>;
}

/// The lines of one process's scripts, by identity.
#[derive(Default)]
pub struct Scripts {
    lines: HashMap<u64, Lines>,
    bytes: usize,
}

pub struct Namer<'a> {
    pub excerpts: &'a Excerpts,
    pub scripts: &'a mut Scripts,
    pub sources: &'a dyn Sources,
    pub bytecode_sizes: &'a [u8],
}

impl<'a> Namer<'a> {
    /// Innermost first.
    pub fn name(&mut self, frame: &GeneratedFrame) -> Vec<Source> {
        let unit = frame.function;
        let tier = v8_tier((frame.position >> 32) as u32);
        if tier == v8_tier::V8_WASM {
            let name = Some(WASM.into());
            return vec![Source {
                name,
                ..Source::default()
            }];
        }
        let Some(calls) = self.calls(unit, tier, frame.position as u32) else {
            return vec![self.source(unit, None).unwrap_or_default()];
        };
        let last = calls.len() - 1;
        let named = calls.iter().enumerate().filter_map(|(index, call)| {
            let function = unit.wrapping_add(call.function.into());
            let source = self.source(function, call.position);
            // An inlined function that has not been sent is one of V8's own.
            source.or_else(|| (index == last).then(Source::default))
        });
        named.collect()
    }

    fn part(&self, identity: u64, part: v8_part) -> Option<&'a [u8]> {
        self.excerpts.part(identity, part.0 as u8)
    }

    fn calls(&self, unit: u64, tier: v8_tier, offset: u32) -> Option<Vec<Call>> {
        let position_in = |function: u32, offset: i64| {
            let identity = unit.wrapping_add(function.into());
            positions::position_at(self.part(identity, v8_part::V8_PART_POSITIONS)?, offset)
        };
        let in_bytecode = match tier {
            v8_tier::V8_INTERPRETED => vec![(0, offset.into())],
            v8_tier::V8_BASELINE => {
                let offset = positions::bytecode_offset(
                    self.part(unit, v8_part::V8_PART_CODE_SIZES)?,
                    self.part(unit, v8_part::V8_PART_BYTECODE)?,
                    self.bytecode_sizes,
                    offset,
                )?;
                vec![(0, offset.into())]
            }
            v8_tier::V8_MAGLEV => maglev::calls_at(
                self.part(unit, v8_part::V8_PART_SAFEPOINTS)?,
                self.part(unit, v8_part::V8_PART_DEOPT)?,
                self.part(unit, v8_part::V8_PART_TRANSLATIONS)?,
                u64::from(offset) + 1,
            )?,
            v8_tier::V8_OPTIMISED => {
                let inlining = self.part(unit, v8_part::V8_PART_INLINING);
                let position = position_in(0, offset.into())?;
                return positions::calls_at(position, inlining.unwrap_or_default());
            }
            _ => return None,
        };
        let calls = in_bytecode.into_iter().map(|(function, offset)| Call {
            function,
            position: position_in(function, offset),
        });
        Some(calls.collect())
    }

    fn source(&mut self, function: u64, position: Option<Position>) -> Option<Source> {
        let note: v8_note = from_bytes(self.part(function, v8_part::V8_PART_NAME)?);
        let offset = position.and_then(Position::offset);
        let line = offset.and_then(|offset| self.lines(note.script)?.line_at(offset));
        let name = self.name_of(function);
        Some(Source {
            name: name.or_else(|| Some(ANONYMOUS.into())),
            file: self.name_of(note.script),
            line: line.and_then(|line| line.checked_add_signed(note.line_offset)),
        })
    }

    /// Of a function or a script.
    fn name_of(&self, identity: u64) -> Option<Arc<str>> {
        let part = |index: u32| self.part(identity, v8_part(v8_part::V8_PART_NAME.0 + index));
        let first: v8_note = from_bytes(part(0)?);
        let mut name = String::new();
        for piece in 0..first.pieces {
            let note: v8_note = from_bytes(part(2 * piece)?);
            if note.width == 0 {
                return None;
            }
            if note.length > 0 {
                let text = Text {
                    bytes: part(2 * piece + 1)?,
                    is_wide: note.width == 2,
                };
                name += &text.decoded(LONGEST_NAME);
            }
        }
        (!name.is_empty()).then(|| name.into())
    }

    fn lines(&mut self, script: u64) -> Option<&Lines> {
        if !self.scripts.lines.contains_key(&script) {
            let lines = self.read_lines(script)?;
            if self.scripts.bytes > MOST_BYTES_OF_LINES {
                *self.scripts = Scripts::default();
            }
            self.scripts.bytes += lines.bytes();
            self.scripts.lines.insert(script, lines);
        }
        self.scripts.lines.get(&script)
    }

    fn read_lines(&self, script: u64) -> Option<Lines> {
        let note: v8_note = from_bytes(self.part(script, v8_part::V8_PART_SOURCE)?);
        let bytes = u64::from(note.length) * u64::from(note.width);
        let start = self.part(script, v8_part::V8_PART_SOURCE_TEXT);
        let is_whole = start.is_some_and(|start| start.len() as u64 == bytes);
        let whole = (!is_whole && bytes <= LONGEST_SOURCE)
            .then(|| self.sources.read(note.address, bytes, start))
            .flatten();
        Some(Lines::of(Text {
            bytes: whole.as_deref().or(start)?,
            is_wide: note.width == 2,
        }))
    }
}

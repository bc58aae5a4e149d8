//! Gathers what `bpf/generated.h` sends of the code that runtimes generate: the frames of each
//! stack, and the excerpts of the target's memory that name them.

use crate::bpf::types::{
    excerpt_record, gate, generated_frame_record, generating_runtime, record_kind,
};
use crate::bpf::{Program, StackHead, from_bytes};
use crate::model::SpaceId;
use anyhow::Result;
use foldhash::HashMap;
use std::sync::Arc;

// SAFETY: a C struct of integers, valid for any bits.
unsafe impl plain::Plain for generated_frame_record {}
// SAFETY: likewise.
unsafe impl plain::Plain for excerpt_record {}

/// Excerpts are left alone until this many bytes have been added to them.
const SPARE_BYTES: usize = 16 << 20;

/// Has BPF offer frames to the runtimes. Call it after a process's layout has been entered.
pub fn enable(program: &Program) -> Result<()> {
    program.change_gate(|old| gate {
        generating_runtimes: old.generating_runtimes.wrapping_add(1).max(1),
        ..old
    })
}

/// One call in a runtime's language.
#[derive(Clone, Copy)]
pub struct GeneratedFrame {
    pub runtime: generating_runtime,
    /// This and `file` are identities, under which there may be excerpts.
    pub function: u64,
    pub file: u64,
    pub position: u64,
    /// The stack pointer of the machine's frame that runs it.
    pub sp: u64,
}

/// Where a call is in the program.
#[derive(Clone, Default)]
pub struct Source {
    pub name: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

struct Part {
    number: u8,
    /// The length that it has once all of its pieces have come.
    total: usize,
    bytes: Vec<u8>,
}

#[derive(Default)]
struct Identity {
    parts: Vec<Part>,
    /// The last round in which any of it came.
    round: u32,
}

/// The excerpts of one address space.
#[derive(Default)]
pub struct Excerpts(HashMap<u64, Identity>);

impl Excerpts {
    /// None unless all of it could be read.
    pub fn part(&self, identity: u64, number: u8) -> Option<&[u8]> {
        let parts = &self.0.get(&identity)?.parts;
        let part = parts.iter().find(|part| part.number == number)?;
        (part.bytes.len() == part.total).then_some(&part.bytes)
    }

    /// Two threads can send the same pieces at once, and a part can be sent again at any time. It
    /// stays whole meanwhile. Returns how many bytes are new.
    fn add(&mut self, head: &excerpt_record, piece: &[u8], round: u32) -> usize {
        let identity = self.0.entry(head.identity).or_default();
        identity.round = round;
        let number = head.part as u8;
        let total = head.total as usize;
        let parts = &mut identity.parts;
        parts.retain(|part| part.number != number || part.total == total);
        let known = parts.iter().position(|part| part.number == number);
        let index = known.unwrap_or_else(|| {
            parts.push(Part {
                number,
                total,
                bytes: Vec::new(),
            });
            parts.len() - 1
        });
        let bytes = &mut parts[index].bytes;
        let start = head.start as usize;
        if start == bytes.len() {
            bytes.extend(piece);
            return size_of::<Part>() + piece.len();
        }
        if let Some(old) = bytes.get_mut(start..start + piece.len()) {
            old.copy_from_slice(piece);
        }
        0
    }
}

/// A stack takes its names when it is put together, so the excerpts serve only stacks to come.
///
/// A program can generate functions for ever, and nothing tells when one is gone. So now and then a
/// new *round* begins, in which BPF sends each excerpt again when it first needs it. What has not
/// come again is then dropped.
#[derive(Default)]
pub struct Generated {
    /// By thread: what has come of the stack that is on its way.
    frames: HashMap<u32, Vec<GeneratedFrame>>,
    excerpts: HashMap<SpaceId, Excerpts>,
    round: u32,
    has_earlier_rounds: bool,
    /// Roughly, what is new in this round.
    bytes_added: usize,
}

impl Generated {
    /// Returns whether the record was one of these.
    pub fn take(&mut self, record: &[u8]) -> bool {
        match record.first().map(|&kind| record_kind(kind.into())) {
            Some(record_kind::RECORD_GENERATED_FRAME) => self.add_frame(from_bytes(record)),
            Some(record_kind::RECORD_EXCERPT) => {
                let piece = record.get(std::mem::offset_of!(excerpt_record, bytes)..);
                self.add_excerpt(&from_bytes(record), piece.unwrap_or_default());
            }
            _ => return false,
        }
        true
    }

    fn add_frame(&mut self, record: generated_frame_record) {
        let frames = self.frames.entry(record.tid).or_default();
        // Whatever lies beyond it is left from a stack that was given up.
        frames.truncate(record.index as usize);
        frames.push(GeneratedFrame {
            runtime: generating_runtime(record.runtime),
            function: record.function,
            file: record.file,
            position: record.position,
            sp: record.sp,
        });
    }

    fn add_excerpt(&mut self, head: &excerpt_record, piece: &[u8]) {
        let excerpts = self.excerpts.entry(head.space).or_default();
        self.bytes_added += excerpts.add(head, piece, self.round);
    }

    /// The frames of this stack, innermost first, and what names them. None if it has none.
    pub fn finish(&mut self, head: &StackHead) -> Option<(Vec<GeneratedFrame>, &Excerpts)> {
        let mut frames = self.frames.remove(&head.tid)?;
        frames.truncate(head.generated_records);
        Some((frames, self.excerpts.entry(head.space).or_default()))
    }

    pub fn forget(&mut self, space: SpaceId) {
        self.excerpts.remove(&space);
    }

    /// Call it when every record until now has been taken.
    pub fn tidy(&mut self, program: &Program) -> Result<()> {
        let Some(round) = self.turn_round() else {
            return Ok(());
        };
        program.change_gate(|old| gate {
            excerpt_round: round,
            ..old
        })
    }

    /// Drops what belongs to earlier rounds. Returns the number of a new one, if that is due.
    fn turn_round(&mut self) -> Option<u32> {
        if std::mem::take(&mut self.has_earlier_rounds) {
            for Excerpts(known) in self.excerpts.values_mut() {
                known.retain(|_, identity| identity.round == self.round);
                known.shrink_to_fit();
            }
        }
        if self.bytes_added < SPARE_BYTES {
            return None;
        }
        self.bytes_added = 0;
        self.has_earlier_rounds = true;
        self.round = self.round.wrapping_add(1);
        Some(self.round)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(known: &mut Generated, identity: u64, start: u32, total: u32, piece: &[u8]) {
        let head = excerpt_record {
            identity,
            start,
            total,
            ..from_bytes(&[])
        };
        known.add_excerpt(&head, piece);
    }

    #[test]
    fn a_part_counts_once_it_is_whole_and_stays_so_while_it_comes_again() {
        let known = &mut Generated::default();
        send(known, 7, 0, 4, b"ab");
        assert_eq!(known.excerpts[&0].part(7, 0), None);
        send(known, 7, 0, 4, b"ab");
        send(known, 7, 2, 4, b"cd");
        send(known, 7, 0, 4, b"ab");
        assert_eq!(known.excerpts[&0].part(7, 0), Some(&b"abcd"[..]));
        assert_eq!(known.excerpts[&0].part(7, 1), None);
    }

    #[test]
    fn an_excerpt_is_released_after_its_round_unless_it_comes_again() {
        let known = &mut Generated::default();
        send(known, 0, 0, 1, b"a");
        assert_eq!(known.turn_round(), None);
        for identity in 1..40_000 {
            send(known, identity, 0, 500, &[0; 500]);
        }
        assert_eq!(known.turn_round(), Some(1));
        send(known, 0, 0, 1, b"a");
        assert_eq!(known.turn_round(), None);
        assert_eq!(known.excerpts[&0].0.keys().collect::<Vec<_>>(), [&0]);
    }
}

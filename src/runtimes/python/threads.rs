//! Reads a waiting thread's frames from outside its process. `bpf/python.h` does the same from
//! inside the kernel.
//!
//! Nothing tells the tool which thread has asked, so its state is known by where the interpreter's
//! loop is: on that thread's stack.

use super::layout::Layout;
use super::names::{Code, decode};
use crate::image::Memory;
use crate::runtimes::interpreted::{FrameReader, Step, Visit};
use foldhash::HashMap;
use std::ops::Range;
use std::sync::Arc;

/// These are the same in every version.
const OBJECT_TYPE: u32 = 8;
const OBJECT_LENGTH: u32 = 16;
const TYPE_NAME: u32 = 24;
const BYTES_DATA: u64 = 32;
const STRING_STATE: u32 = 32;
const STRING_COMPACT: u64 = 1 << 5;
const STRING_ASCII: u64 = 1 << 6;
const OWNED_BY_INTERPRETER: u8 = 3;

/// Other threads change their lists meanwhile, so one could seem to have no end.
const MOST_LINKS: usize = 2048;
const MOST_NAME_BYTES: u64 = 1 << 10;
const MOST_TABLE_BYTES: u64 = 256 << 10;

pub struct Threads {
    pub layout: Layout,
    /// What to add to the addresses in the interpreter's file.
    pub bias: u64,
}

impl FrameReader for Threads {
    fn read(&self, memory: &dyn Memory, stack: Range<u64>, most_frames: usize) -> Vec<Visit> {
        let layout = &self.layout;
        let mut walk = Walk {
            layout,
            memory,
            codes: HashMap::default(),
            strings: HashMap::default(),
            code_type: None,
            has_given_up: false,
        };
        let newest = walk.word(layout.interpreters.wrapping_add(self.bias), 0);
        let mut visits = Vec::new();
        for interpreter in walk.list(newest, layout.interpreter_next) {
            let first = walk.word(interpreter, layout.interpreter_threads);
            for state in walk.list(first, layout.state_next) {
                visits.extend(walk.visit(state, &stack, most_frames));
            }
        }
        if visits.is_empty() && walk.has_given_up {
            visits.push(Visit {
                address: stack.start,
                steps: Vec::new(),
                is_cut: true,
            });
        }
        visits.sort_by_key(|visit| visit.address);
        visits
    }
}

/// A copy of the start of one of the interpreter's structures. What could not be read is zeros.
struct Head([u8; 256]);

impl Head {
    fn word(&self, offset: u32) -> u64 {
        let bytes = self.0.get(offset as usize..).and_then(<[u8]>::first_chunk);
        bytes.map_or(0, |&bytes| u64::from_le_bytes(bytes))
    }
}

/// A function can be freed as soon as the thread goes on, so nothing is kept from one walk to the
/// next.
struct Walk<'a> {
    layout: &'a Layout,
    memory: &'a dyn Memory,
    /// By address. Each has its first line.
    codes: HashMap<u64, (Code, u32)>,
    strings: HashMap<u64, Option<Arc<str>>>,
    code_type: Option<u64>,
    /// Whether some state was too deep in calls to tell whose it is.
    has_given_up: bool,
}

impl Walk<'_> {
    fn word(&self, address: u64, offset: u32) -> u64 {
        let mut bytes = [0; 8];
        let address = address.wrapping_add(offset.into());
        let _ = self.memory.read_some(address, &mut bytes);
        u64::from_le_bytes(bytes)
    }

    fn head(&self, address: u64) -> Head {
        let mut head = Head([0; 256]);
        let _ = self.memory.read_some(address, &mut head.0);
        head
    }

    fn bytes(&self, address: u64, count: u64) -> Vec<u8> {
        let mut bytes = vec![0; count as usize];
        let read = self.memory.read_some(address, &mut bytes);
        bytes.truncate(read);
        bytes
    }

    fn list(&self, first: u64, link: u32) -> Vec<u64> {
        let members = std::iter::successors(Some(first), |&it| Some(self.word(it, link)));
        members.take_while(|&it| it != 0).take(MOST_LINKS).collect()
    }

    /// From 3.12, each call of the loop puts a frame of its own on the native stack.
    fn is_of_loop(&self, frame: &Head) -> bool {
        let owner = self.layout.frame_owner;
        owner != 0 && frame.word(owner) as u8 >= OWNED_BY_INTERPRETER
    }

    fn first_loop_from(&mut self, mut address: u64) -> Option<u64> {
        for _ in 0..MOST_LINKS {
            let frame = self.head(address);
            if self.is_of_loop(&frame) {
                return Some(address);
            }
            address = Some(frame.word(self.layout.frame_previous)).filter(|&it| it != 0)?;
        }
        self.has_given_up = true;
        None
    }

    /// None unless the state is running on this stack.
    fn visit(&mut self, state: u64, stack: &Range<u64>, most_frames: usize) -> Option<Visit> {
        let layout = self.layout;
        let state = self.head(state);
        let mut c_frame = state.word(layout.state_c_frame);
        let address = match layout.state_c_frame {
            0 => self.first_loop_from(state.word(layout.state_frame))?,
            _ => c_frame,
        };
        if !stack.contains(&address) {
            return None;
        }
        let mut next = match layout.state_frame {
            0 => self.word(c_frame, layout.c_frame_frame),
            offset => state.word(offset),
        };
        let mut steps = Vec::new();
        for _ in 0..most_frames {
            if next == 0 {
                break;
            }
            let frame = self.head(next);
            if self.is_of_loop(&frame) {
                steps.push(Step::Loop { address: next });
            } else if self.name(&frame, &mut steps).is_none() {
                break;
            }
            next = frame.word(layout.frame_previous);
            // In 3.10 each frame has a call of the loop to itself, and in 3.11 the first frame of
            // each call is marked.
            let is_entry =
                layout.frame_is_entry == 0 || frame.word(layout.frame_is_entry) as u8 != 0;
            if layout.frame_owner == 0 && is_entry {
                steps.push(Step::Loop { address: c_frame });
                c_frame = self.word(c_frame, layout.c_frame_previous);
            }
        }
        Some(Visit {
            address,
            steps,
            is_cut: next != 0,
        })
    }

    /// Adds the frame to the steps. None if it has no code object.
    fn name(&mut self, frame: &Head, steps: &mut Vec<Step>) -> Option<()> {
        let layout = self.layout;
        // From 3.14, the low bits say whether the reference is counted.
        let address = frame.word(layout.frame_code) & !7;
        if !self.codes.contains_key(&address) {
            let code = self.code(address)?;
            self.codes.insert(address, code);
        }
        let (code, first_line) = self.codes.get(&address)?;
        let place = frame.word(layout.frame_instruction);
        let instruction = match layout.code_start {
            0 => i64::from(place as i32),
            start => place.wrapping_sub(address).wrapping_sub(start.into()) as i64 >> 1,
        };
        steps.extend(code.step(layout.minor, *first_line, instruction));
        Some(())
    }

    fn code(&mut self, address: u64) -> Option<(Code, u32)> {
        let layout = self.layout;
        let head = self.head(address);
        let class = head.word(OBJECT_TYPE);
        if self.code_type != Some(class) && self.bytes(self.word(class, TYPE_NAME), 5) != b"code\0"
        {
            return None;
        }
        self.code_type = Some(class);
        let table = head.word(layout.code_lines);
        let table_bytes = self.word(table, OBJECT_LENGTH).min(MOST_TABLE_BYTES);
        let code = Code {
            name: self.string(head.word(layout.code_name)),
            file: self.string(head.word(layout.code_file)),
            lines: self.bytes(table.wrapping_add(BYTES_DATA), table_bytes),
        };
        Some((code, head.word(layout.code_first_line) as u32))
    }

    fn string(&mut self, address: u64) -> Option<Arc<str>> {
        if let Some(known) = self.strings.get(&address) {
            return known.clone();
        }
        let head = self.head(address);
        let state = head.word(STRING_STATE);
        let width = state >> 2 & 7;
        let start = match state & STRING_ASCII {
            0 => self.layout.wide_data,
            _ => self.layout.ascii_data,
        };
        let count = head.word(OBJECT_LENGTH).saturating_mul(width);
        let read = || {
            self.bytes(
                address.wrapping_add(start.into()),
                count.min(MOST_NAME_BYTES),
            )
        };
        let text = (state & STRING_COMPACT != 0).then(|| decode(&read(), width as usize).into());
        self.strings.insert(address, text.clone());
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::Bytes;
    use crate::runtimes::python::layout::fixed;
    use proptest::prelude::*;

    const START: u64 = 0x10_0000;
    const WORDS: usize = 64;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn memory_that_is_full_of_cycles_gives_no_more_frames_than_were_asked_for(
            minor in 10..=12u8,
            places in prop::collection::vec(0..WORDS as u64, WORDS),
        ) {
            let words: Vec<u64> = places.iter().map(|it| (START + 8 * it) * (it % 4).min(1)).collect();
            let mut memory = Bytes::default();
            memory.write(START, &words);
            let threads = Threads { layout: fixed(minor, START), bias: 0 };
            for visit in threads.read(&memory, START..START + 8 * WORDS as u64, 5) {
                prop_assert!(visit.steps.len() <= 2 * 5);
            }
        }
    }
}

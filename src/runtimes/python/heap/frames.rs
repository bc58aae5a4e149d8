//! Code objects, and the local variables of running and suspended frames. The offsets that `Layout`
//! lacks are from the versions' headers.

use super::names::{NOTHING, Scope, Word};
use super::tree::Place;
use super::types::Kind;
use super::walk::Walk;
use crate::runtimes::python::layout::Layout;
use foldhash::HashSet;
use std::rc::Rc;

const MOST_FRAMES: usize = 1 << 22;
const DEEPEST_STACK: u32 = 256;

pub struct Code {
    /// With its class, from 3.11.
    pub name: String,
    pub file: String,
    pub first_line: u32,
    /// The strings that name its local variables, in the order of a frame.
    pub locals: Vec<u64>,
    stack_size: u32,
}

pub struct Frame {
    pub code_address: u64,
    pub code: Rc<Code>,
    pub globals: u64,
    locals: u64,
    /// The end of what is in use of its stack, which follows the locals. Before 3.14, only the
    /// running code knows that of the frame that it is in.
    stack_end: Option<u64>,
}

/// The offset of the frame that a generator or a coroutine has inside it, from 3.11.
pub fn frame_in_generator(layout: &Layout) -> Option<u64> {
    match layout.minor {
        10 => None,
        11 => Some(80),
        _ => Some(72),
    }
}

/// That of a code object's tuple of the globals and attributes that it uses.
pub fn names_in_code(layout: &Layout) -> u64 {
    if layout.minor == 10 { 64 } else { 32 }
}

impl Walk<'_> {
    /// None unless there is a code object at the address.
    pub fn code(&mut self, address: u64) -> Option<Rc<Code>> {
        if let Some(known) = self.codes.get(&address) {
            return known.clone();
        }
        let code = self.read_code(address).map(Rc::new);
        self.codes.insert(address, code.clone());
        code
    }

    fn read_code(&mut self, address: u64) -> Option<Code> {
        let object = self.objects.at(address, &self.blocks);
        object.filter(|it| it.class.kind == Kind::Code)?;
        let reader = &mut self.objects.reader;
        let layout = reader.layout;
        let file = u64::from(layout.code_file);
        let first_line = u64::from(layout.code_first_line);
        let is_old = layout.minor == 10;
        // 3.10 has three tuples: of plain variables, of cells and of free variables.
        let tuples = if is_old {
            vec![72, 88, 80]
        } else {
            vec![file - 16]
        };
        let mut locals = Vec::new();
        for offset in tuples {
            let tuple = reader.memory.field(address, offset);
            locals.extend(reader.short_tuple(tuple));
        }
        let name = u64::from(layout.code_name) + if is_old { 0 } else { 8 };
        let [name, file] = [name, file].map(|offset| reader.memory.field(address, offset));
        Some(Code {
            name: reader.string(name)?,
            file: reader.string(file).unwrap_or_default(),
            first_line: reader.memory.int(address, first_line),
            locals,
            stack_size: reader
                .memory
                .int(address, if is_old { 32 } else { first_line - 4 }),
        })
    }

    /// None for one of the frames that the interpreter puts between those of functions.
    fn frame(&mut self, address: u64) -> Option<Frame> {
        let layout = self.objects.reader.layout;
        let (globals, locals) = match layout.minor {
            10 => (48, 352),
            11 => (8, 72),
            12 | 13 => (24, 72),
            _ => (24, 80),
        };
        let code_address = untagged(self.field(address, layout.frame_code.into()));
        // Such a frame can be left with only its link and its owner filled in.
        const ON_C_STACK: u8 = 3;
        let owner = address.wrapping_add(layout.frame_owner.into());
        if layout.minor >= 12 && self.objects.reader.memory.byte(owner) >= ON_C_STACK {
            return None;
        }
        let locals = address.wrapping_add(locals);
        let memory = &mut self.objects.reader.memory;
        let above = |start: u64, depth: u32| {
            let depth = u64::try_from(depth as i32).ok()?;
            Some(start.wrapping_add(8 * depth))
        };
        let stack_end = match layout.minor {
            10 => above(memory.field(address, 64), memory.int(address, 80)),
            11..=13 => above(locals, memory.int(address, 64)),
            _ => Some(memory.field(address, 64)),
        };
        Some(Frame {
            code_address,
            code: self.code(code_address)?,
            globals: self.field(address, globals),
            locals,
            stack_end,
        })
    }

    /// Those of every thread, outermost first, since a caller only lends what it passes on.
    pub fn running_frames(&mut self, bias: u64) -> Vec<Frame> {
        let layout = self.objects.reader.layout;
        let mut frames = Vec::new();
        for state in self.thread_states(bias) {
            let innermost = match layout.minor {
                11 | 12 => {
                    let c_frame = self.field(state, layout.state_c_frame.into());
                    self.field(c_frame, layout.c_frame_frame.into())
                }
                _ => self.field(state, layout.state_frame.into()),
            };
            for address in self
                .chain(innermost, layout.frame_previous)
                .into_iter()
                .rev()
            {
                frames.extend(self.frame(address));
            }
        }
        frames
    }

    pub fn interpreters(&mut self, bias: u64) -> Vec<u64> {
        let layout = self.objects.reader.layout;
        let first = self.field(layout.interpreters, bias);
        self.chain(first, layout.interpreter_next)
    }

    pub fn thread_states(&mut self, bias: u64) -> Vec<u64> {
        let layout = self.objects.reader.layout;
        let mut states = Vec::new();
        for interpreter in self.interpreters(bias) {
            let first = self.field(interpreter, layout.interpreter_threads.into());
            states.extend(self.chain(first, layout.state_next));
        }
        states
    }

    /// A linked list, which may change while it is read.
    fn chain(&mut self, mut address: u64, link: u32) -> Vec<u64> {
        let mut chain = Vec::new();
        let mut seen = HashSet::default();
        while address != 0 && chain.len() < MOST_FRAMES && seen.insert(address) {
            chain.push(address);
            address = self.field(address, link.into());
        }
        chain
    }

    /// None once the generator or coroutine has finished.
    pub fn suspended_frame(&mut self, generator: u64) -> Option<Frame> {
        let layout = self.objects.reader.layout;
        let Some(offset) = frame_in_generator(&layout) else {
            let frame = self.field(generator, 16);
            return self.frame(frame);
        };
        let state = self.objects.reader.memory.byte(generator + offset - 5) as i8;
        let has_finished = if layout.minor >= 15 {
            state >= 5
        } else {
            state > 0
        };
        self.frame(generator + offset).filter(|_| !has_finished)
    }

    pub fn follow_generator(&mut self, generator: u64, place: Place) {
        // 3.10's frame is an object, which is among the fields.
        if self.objects.reader.layout.minor > 10
            && let Some(frame) = self.suspended_frame(generator)
        {
            self.follow_locals(&frame, |_, step| (place, step));
        }
    }

    /// A traceback keeps these, with all that their functions had.
    pub fn follow_frame_object(&mut self, object: u64, end: u64, place: Place) {
        let is_old = self.objects.reader.layout.minor == 10;
        let caller = self.field(object, if is_old { 24 } else { 16 });
        let step = self.objects.names.word(".f_back".into());
        self.follow(caller, place, step);
        // While it runs, a newer frame's variables are its thread's or its generator's.
        let address = if is_old {
            object
        } else {
            self.field(object, 24)
        };
        if (object..end).contains(&address)
            && let Some(frame) = self.frame(address)
        {
            self.follow_locals(&frame, |_, step| (place, step));
        }
    }

    /// `place_of` says from where a variable is followed, and by what step. It is given the step
    /// that names the variable, or `NOTHING` for what the frame is computing with.
    pub fn follow_locals(
        &mut self,
        frame: &Frame,
        mut place_of: impl FnMut(&mut Self, Word) -> (Place, Word),
    ) {
        let mut slot = frame.locals;
        for &name in &frame.code.locals {
            let value = untagged(self.field(slot, 0));
            if self.claim(value) {
                let step = self.step(name, Scope::Local);
                let (place, step) = place_of(self, step);
                self.add_claimed(value, place, step);
            }
            slot = slot.wrapping_add(8);
        }
        let in_use = frame.stack_end.unwrap_or(u64::MAX).saturating_sub(slot) / 8;
        for index in 0..in_use.min(frame.code.stack_size.min(DEEPEST_STACK).into()) {
            let word = untagged(self.field(slot, 8 * index));
            if self
                .blocks
                .find(word)
                .is_some_and(|it| !self.blocks.is_claimed(it))
            {
                let (place, _) = place_of(self, NOTHING);
                self.temporaries.push((word, place));
            }
        }
    }
}

/// From 3.14, the low bits of a frame's reference say that it is borrowed, or is a plain number.
fn untagged(word: u64) -> u64 {
    if word & 2 == 0 { word & !1 } else { 0 }
}

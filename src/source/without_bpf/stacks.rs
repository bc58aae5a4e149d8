//! Walks the stacks that have been copied, and gives each an id.

use crate::arch::{Cursor, Rule};
use crate::bpf::{Ending, FIRST_STACK_ID, Record, StackHead, Tally, Ticket, Trap, TrappedCall};
use crate::model::{
    Event, InterpretedFrame, RawFrame, RawFrameKind, SpaceId, StackEnd, StackId, StackRef, Totals,
};
use crate::objects::Objects;
use crate::objects::unwind::{Mark, StackCopy};
use crate::runtimes::{Visit, place};
use crate::source::Observer;
use crate::source::reader::Reader;
use crate::source::stub::{Clerk, Question};
use anyhow::Result;
use std::hash::{BuildHasher, RandomState};

/// The parts of a stack are told apart by their thread. Here they come one stack at a time.
const ANY_THREAD: u32 = 0;

#[derive(Default)]
pub struct Numbering {
    hasher: RandomState,
    given: StackId,
}

pub(super) struct Walk {
    space: SpaceId,
    /// Each with its stack pointer.
    frames: Vec<(RawFrame, u64)>,
    end: StackEnd,
    interpreted: Interpreted,
}

#[derive(Default, Hash)]
struct Interpreted {
    frames: Vec<InterpretedFrame>,
    /// How many steps they were made from. A stack with none is taught to the stub.
    steps: usize,
    is_cut: bool,
}

impl Walk {
    pub fn add_interpreted(&mut self, mut visits: Vec<Visit>) {
        let depths: Vec<u64> = self.frames.iter().map(|&(_, sp)| sp).collect();
        // Several threads can have their stacks in one mapping.
        if let (StackEnd::Complete, Some(&top)) = (self.end, depths.last()) {
            visits.retain(|visit| visit.address < top);
        }
        self.interpreted = Interpreted {
            steps: visits.iter().map(|visit| visit.steps.len()).sum(),
            is_cut: visits.iter().any(|visit| visit.is_cut),
            frames: place(visits.into_iter().flat_map(|visit| visit.steps), &depths),
        };
    }

    /// Those that are not beyond a signal frame, without the innermost.
    fn callers(&self) -> impl Iterator<Item = &RawFrame> {
        let frames = self.frames.iter().skip(1).map(|(frame, _)| frame);
        frames.take_while(|frame| frame.kind == RawFrameKind::Call)
    }

    fn is_through_runtime(&self, objects: &Objects) -> bool {
        let mut files = self
            .callers()
            .filter_map(|frame| objects.get(&frame.region));
        files.any(|object| object.runtime.is_some())
    }

    /// Whether an allocator has made the call, for another that counts.
    pub fn is_nested(&self, objects: &Objects) -> bool {
        self.callers().any(|frame| {
            let row = objects
                .get(&frame.region)
                .map(|it| it.table.row_at(frame.offset));
            row.is_some_and(|row| row.mark == Some(Mark::Allocator))
        })
    }

    /// A signal frame, a guess, or the end of a fiber that has no outermost frame may lead to memory
    /// that is freed sooner than the stack.
    fn has_kept_to_its_stack(&self, objects: &Objects) -> bool {
        let has_rule = |frame: &&RawFrame| {
            let object = objects.get(&frame.region);
            object.is_some_and(|it| it.table.row_at(frame.offset).rule != Rule::default())
        };
        matches!(self.end, StackEnd::Complete | StackEnd::TooDeep)
            && self.callers().filter(has_rule).count() + 1 == self.frames.len()
    }
}

impl Reader {
    pub(super) fn clerk(&self) -> Option<&Clerk> {
        self.journals()?.clerk.as_ref()
    }

    pub(super) fn take_questions(&mut self, observer: &mut dyn Observer) -> Result<()> {
        for mut question in self.clerk().map(Clerk::take).unwrap_or_default() {
            let visits = std::mem::take(&mut question.visits);
            match &question.trap {
                _ if self.processes.space(question.space).is_none() => {}
                Trap::Stack(call) => self.take_call(call, &question, visits, observer)?,
                Trap::Wake => {}
                Trap::TableFull => self.program.tally(Tally::SampleWithoutRoom),
                Trap::FreedAll => self.program.tally(Tally::WholesaleRelease),
            }
        }
        Ok(())
    }

    fn take_call(
        &mut self,
        call: &TrappedCall,
        question: &Question,
        visits: Vec<Visit>,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let &Question { space, pid, .. } = question;
        if let Some(listing) = &question.listing {
            self.list_code(pid, space, &listing.mappings, false, observer)?;
            if let Some(journals) = self.journals_mut() {
                journals.note_listing(space, listing.loader_calls);
            }
        }
        let mut copy = StackCopy::default();
        copy.add(call.sp, &question.stack);
        copy.registers = Some(call.registers);
        let from = Cursor::innermost(call.ip, call.sp, &call.registers);
        let mut walk = self.walk(pid, space, &copy, from, observer)?;
        walk.add_interpreted(visits);
        // The interpreter may have been found since, or have been changing its lists. The next such
        // call has to ask again.
        if self.clerk().is_some_and(|it| it.has_frame_reader(space))
            && walk.is_through_runtime(self.objects())
        {
            walk.interpreted.steps = walk.interpreted.steps.max(1);
        }
        let is_nested = walk.is_nested(self.objects());
        let Some(number) = call.ticket else {
            if !is_nested {
                self.program.tally(Tally::UnreadResult);
            }
            return Ok(());
        };
        // Only a new listing proves that all of the copy is from one mapping.
        let gets_top = call.wants_top
            && question
                .listing
                .as_ref()
                .is_some_and(|it| !it.mappings.is_empty())
            && walk.has_kept_to_its_stack(self.objects());
        let top = if gets_top { copy.furthest.get() } else { 0 };
        let ticket = Ticket {
            space,
            number,
            stack: self.identify(walk, Some(call.round), observer)?,
            is_nested,
            readable: call.sp..top,
        };
        self.take(Record::Ticket(ticket), self.elapsed(), observer)
    }

    pub(super) fn walk(
        &mut self,
        pid: i32,
        space: SpaceId,
        copy: &StackCopy,
        from: Cursor,
        observer: &mut dyn Observer,
    ) -> Result<Walk> {
        let walk = |reader: &Self| {
            let (frames, end) = reader.assembler.walk(space, copy, from, reader.objects());
            Walk {
                space,
                frames,
                end,
                interpreted: Interpreted::default(),
            }
        };
        let first = walk(self);
        let is_astray = matches!(first.end, StackEnd::NotCode | StackEnd::NoTable);
        if is_astray && self.search_for_code(pid, space, observer)? {
            return Ok(walk(self));
        }
        Ok(first)
    }

    /// Tells the stack if it is new. `round` is that of the teaching of the stub that has asked for
    /// it, in each of which the stack has to be taught again.
    pub(super) fn identify(
        &mut self,
        Walk {
            space,
            frames,
            end,
            interpreted,
        }: Walk,
        round: Option<u64>,
        observer: &mut dyn Observer,
    ) -> Result<StackRef> {
        let (Some(lookout), Some(ids)) = (&mut self.lookout, &self.stack_ids) else {
            return Ok(StackRef::Overflow);
        };
        let numbering = &mut lookout.numbering;
        let places: Vec<&RawFrame> = frames.iter().map(|(frame, _)| frame).collect();
        let key = numbering
            .hasher
            .hash_one((space, round, places, end, &interpreted));
        if let Some(id) = ids.id_at(key) {
            return Ok(StackRef::Id(id));
        }
        if ids.is_full() || !observer.has_room_for_stacks() {
            self.program.tally(Tally::StackWithoutRoom);
            return Ok(StackRef::Overflow);
        }
        let id = FIRST_STACK_ID + numbering.given;
        numbering.given += 1;
        let head = StackHead {
            id,
            tid: ANY_THREAD,
            space,
            depth: frames.len(),
            ending: Ending::At(end),
            interpreted_records: interpreted.steps,
            is_interpreted_cut: interpreted.is_cut,
            generated_records: 0,
            kernel: Vec::new(),
            at_entry: round.is_some(),
            memory: None,
            is_for_stub: round.is_some(),
            first: Totals::default(),
            key: Some(key),
        };
        self.assembler.add_frames(ANY_THREAD, 0, frames);
        let event = self.finish_stack(&head, interpreted.frames);
        self.tell(Event::Stack(event), observer);
        Ok(StackRef::Id(id))
    }
}

//! Reads a BPF program's records, and turns them into events.

use super::Observer;
use super::assembly::Assembler;
use super::capture::Allocators;
use super::code::CodeWatcher;
use super::coverage::Coverage;
use super::profiles::Profiles;
use super::ptracing::Ptracing;
use super::stack_ids::StackIds;
use super::stub::Journals;
use super::without_bpf::Lookout;
use crate::bpf::{Program, Record, Ring, StackHead};
use crate::model::*;
use crate::objects::Objects;
use crate::runtimes::Watchers;
use anyhow::Result;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub struct Reader {
    pub program: Rc<Program>,
    pub processes: ProcessTable,
    pub ptracing: Rc<Ptracing>,
    /// None unless user stacks are taken.
    pub code: Option<CodeWatcher>,
    /// A trace has one of these two.
    pub ring: Option<Ring>,
    pub lookout: Option<Lookout>,
    pub assembler: Assembler,
    /// None if no stacks are taken.
    pub stack_ids: Option<StackIds>,
    /// Set when a file may have lost its last user, and cleared by whoever sees to that.
    pub may_have_unused_files: bool,
    /// If entries of the journals are marked: how many of the ring's batches have to be read first.
    pub batches_before_mark: Option<usize>,
    pub started: Instant,
    pub stopped: Option<Instant>,
}

impl Reader {
    pub fn elapsed(&self) -> Duration {
        self.stopped.unwrap_or_else(Instant::now) - self.started
    }

    /// Tells some of the events that are waiting, and returns whether there are more.
    pub fn read_some(&mut self, observer: &mut dyn Observer) -> Result<bool> {
        if self.batches_before_mark.is_none() && self.journals_mut().is_some_and(Journals::mark) {
            self.batches_before_mark = Some(self.fill_queue());
        }
        self.read(self.queued().min(16), observer)?;
        Ok(self.queued() > 0)
    }

    /// Tells every event that has happened so far.
    pub fn catch_up(&mut self, observer: &mut dyn Observer) -> Result<()> {
        self.ptracing.sync();
        let has_marks = self.journals_mut().map(Journals::mark).is_some();
        let batches = self.fill_queue();
        self.batches_before_mark = has_marks.then_some(batches);
        self.read(batches, observer)
    }

    /// The same, but for those entries of the journals that no record of BPF's depends on.
    pub fn catch_up_with_ring(&mut self, observer: &mut dyn Observer) -> Result<()> {
        self.read(self.fill_queue(), observer)
    }

    /// These two return the number of the ring's batches that are waiting.
    fn fill_queue(&self) -> usize {
        self.ring.as_ref().map_or(0, Ring::catch_up)
    }

    fn queued(&self) -> usize {
        self.ring.as_ref().map_or(0, Ring::queued)
    }

    fn read(&mut self, batches: usize, observer: &mut dyn Observer) -> Result<()> {
        self.look_out(observer)?;
        for _ in 0..batches {
            let Some(batch) = self.ring.as_ref().and_then(Ring::next) else {
                break;
            };
            let at = batch.read_at.saturating_duration_since(self.started);
            for record in batch.records() {
                self.take(record, at, observer)?;
            }
        }
        self.batches_before_mark = self
            .batches_before_mark
            .map(|due| due.saturating_sub(batches));
        if self.batches_before_mark.take_if(|due| *due == 0).is_some() {
            self.tell_entries(None, observer);
        }
        self.look_at_changed_code(observer)?;
        self.program
            .set_stacks_full(!observer.has_room_for_stacks())
    }

    /// Tells the entries of one space's journal up to a stamp, or with None all that are marked.
    pub fn tell_entries(&mut self, until: Option<(SpaceId, u64)>, observer: &mut dyn Observer) {
        let started = self.started;
        let Some((journals, objects)) = self.journals_and_objects() else {
            return;
        };
        let tell = |space, changes: &[HeapChange], read_at: Instant| {
            let at = read_at.saturating_duration_since(started);
            observer.heap_changes(space, changes, at, objects);
        };
        match until {
            Some((space, stamp)) => journals.tell_until(space, stamp, tell),
            None => journals.tell_marked(tell),
        }
    }

    pub fn look_at_changed_code(&mut self, observer: &mut dyn Observer) -> Result<()> {
        if let Some(code) = &mut self.code {
            code.catch_up(&mut self.processes)?;
        }
        self.look_out_for_interpreters();
        self.tell_descriptions(observer);
        Ok(())
    }

    pub fn tell_descriptions(&mut self, observer: &mut dyn Observer) {
        for event in self.processes.take_described() {
            self.tell(Event::Space(event), observer);
        }
    }

    /// Has `read` read some of the runtimes' profiles, and tells what it has found.
    pub fn tell_profiles(
        &mut self,
        read: impl FnOnce(&mut Profiles, &mut Coverage),
        observer: &mut dyn Observer,
    ) {
        let code = self.code.as_mut();
        let Some((profiles, coverage)) = code.and_then(CodeWatcher::profiles_and_coverage) else {
            return;
        };
        read(profiles, coverage);
        for reading in profiles.take_readings() {
            self.tell(Event::Profile(reading.into()), observer);
        }
    }

    /// For an event that happens now.
    pub fn tell(&self, event: Event, observer: &mut dyn Observer) {
        observer.event(event, self.elapsed(), self.objects());
    }

    pub fn take(
        &mut self,
        record: Record<'_>,
        at: Duration,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        match record {
            Record::Heap(event)
                if self
                    .allocators()
                    .is_some_and(|allocators| allocators.disowns(&event)) => {}
            Record::Heap(event) => observer.event(Event::Heap(event), at, self.objects()),
            Record::Ticket(ticket) => {
                if let Some(journals) = self.journals_mut() {
                    journals.take_ticket(ticket);
                }
            }
            Record::Stamp { space, stamp } => self.tell_entries(Some((space, stamp)), observer),
            Record::CodeLost(space) => {
                if let Some(journals) = self.journals_mut() {
                    journals.unlearn(space);
                }
            }
            Record::Fault(fault) => observer.event(Event::Fault(fault), at, self.objects()),
            Record::Process(notice, pages) => {
                self.apply(&notice, at, observer)?;
                if notice.change == Change::Reaped {
                    observer.event(Event::Pages(*pages), at, self.objects());
                }
            }
            Record::CodeMoved { pid } => {
                if let Some(code) = &mut self.code {
                    code.code_moved(pid);
                }
            }
            Record::CodeMapped { pid, file, held } => {
                if let Some(code) = &mut self.code {
                    code.code_mapped(pid, file, held);
                }
            }
            Record::File(seen, file) => {
                if let Some(code) = &mut self.code {
                    code.file_seen(&seen, &file, &self.processes);
                    // It may take the place of one that has been closed.
                    self.may_have_unused_files = true;
                }
                observer.event(Event::File(*seen), at, self.objects());
            }
            Record::Code(range) => self.assembler.add_code(range, objects_of(&self.code)),
            Record::Frames { tid, first, frames } => self.assembler.add_frames(tid, first, frames),
            Record::OfRuntime(bytes) => {
                if let Some(runtimes) = self.runtimes() {
                    runtimes.take(bytes);
                }
            }
            Record::StackBytes {
                tid,
                address,
                bytes,
            } => self.assembler.add_bytes(tid, address, bytes),
            Record::Displaced { tid, displaced } => self.assembler.add_displaced(tid, displaced),
            Record::Registers { tid, registers } => self.assembler.add_registers(tid, *registers),
            Record::Stack(head) => {
                let event = self.finish_stack(&head, Vec::new());
                observer.event(Event::Stack(event), at, self.objects());
            }
        }
        Ok(())
    }

    /// `from_outside` has the frames that a `FrameReader` has found.
    pub(super) fn finish_stack(
        &mut self,
        head: &StackHead,
        from_outside: Vec<InterpretedFrame>,
    ) -> StackEvent {
        let space = self.processes.space(head.space).cloned();
        let stack = match &mut self.code {
            Some(CodeWatcher {
                loader, runtimes, ..
            }) => {
                let has_generated_code = runtimes.has_generated_code(head.space);
                let interpreted = |depths: &[u64]| runtimes.finish(head, depths, from_outside);
                let stack = self.assembler.finish(
                    head,
                    space,
                    &loader.objects,
                    has_generated_code,
                    interpreted,
                );
                stack
                    .iter()
                    .flat_map(RawStack::files)
                    .for_each(|file| loader.note_use(file));
                stack
            }
            None => self
                .assembler
                .finish(head, space, objects_of(&None), false, |_| Vec::new()),
        };
        let lasting = self.stack_ids.as_mut().is_some_and(|ids| ids.add(head));
        if let Some(stack) = stack.as_ref().filter(|_| head.is_for_stub)
            && let Some((journals, objects)) = self.journals_and_objects()
        {
            journals.learn(head, stack, lasting, objects);
        }
        StackEvent::New {
            id: head.id,
            stack,
            first: head.first,
            lasting,
        }
    }

    pub fn apply(
        &mut self,
        notice: &Notice,
        at: Duration,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        for transition in self.processes.apply(notice) {
            if let Transition::Space(SpaceEvent::Closed { space, .. }) = transition {
                self.tell_entries(Some((space, u64::MAX)), observer);
            }
            if let Some(code) = &mut self.code {
                code.follow(&transition, &mut self.processes);
            }
            if self.stopped.is_none() {
                self.ptracing.hold_if_new(&transition)?;
            }
            let Transition::Space(event) = transition else {
                continue;
            };
            if let SpaceEvent::Retired(space) = event {
                self.stop_looking_out(space);
            }
            if let (SpaceEvent::Retired(space), Some(ids)) = (&event, &mut self.stack_ids) {
                self.assembler.forget(*space);
                self.may_have_unused_files = true;
                for retired in ids.retire(*space) {
                    observer.event(Event::Stack(retired), at, objects_of(&self.code));
                }
            }
            observer.event(Event::Space(event), at, self.objects());
        }
        self.tell_descriptions(observer);
        Ok(())
    }

    /// Takes the processes that `is_gone` picks for exited, in case the notices of that were lost.
    pub fn drop_processes(
        &mut self,
        is_gone: impl Fn(i32) -> bool,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let gone: Vec<Notice> = self
            .processes
            .live()
            .filter(|it| is_gone(it.pid))
            .map(Process::exit_notice)
            .collect();
        if !gone.is_empty() {
            self.catch_up(observer)?;
        }
        for notice in gone {
            self.apply(&notice, self.elapsed(), observer)?;
        }
        Ok(())
    }

    pub fn objects(&self) -> &Objects {
        objects_of(&self.code)
    }

    pub fn allocators(&self) -> Option<&Allocators> {
        self.code.as_ref()?.allocators.as_ref()
    }

    pub fn allocators_mut(&mut self) -> Option<&mut Allocators> {
        self.code.as_mut()?.allocators.as_mut()
    }

    pub fn journals(&self) -> Option<&Journals> {
        self.allocators()?.capture.journals()
    }

    pub fn journals_mut(&mut self) -> Option<&mut Journals> {
        self.allocators_mut()?.capture.journals_mut()
    }

    fn journals_and_objects(&mut self) -> Option<(&mut Journals, &Objects)> {
        let code = self.code.as_mut()?;
        let journals = code.allocators.as_mut()?.capture.journals_mut()?;
        Some((journals, &code.loader.objects))
    }

    pub fn runtimes(&mut self) -> Option<&mut Watchers> {
        Some(&mut self.code.as_mut()?.runtimes)
    }
}

fn objects_of(code: &Option<CodeWatcher>) -> &Objects {
    static NONE: LazyLock<Objects> = LazyLock::new(Objects::default);
    code.as_ref()
        .map_or_else(|| &*NONE, |code| &code.loader.objects)
}

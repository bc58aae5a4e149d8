//! Reads a BPF program's records, and turns them into events.

use super::assembly::Assembler;
use super::bpf::{Activity, Hook, Kernel, Program, Record, Ring, StackHead, kernel_depth};
use super::code::CodeWatcher;
use super::coverage::Coverage;
use super::holding::{Holds, Start};
use super::loader::Loader;
use super::stack_ids::StackIds;
use super::stub::Stubs;
use super::tidying::Tidying;
use super::{Holding, Observer, Request, Stacks};
use crate::limits::Limits;
use crate::log::Log;
use crate::model::*;
use crate::objects::Objects;
use crate::target::{self, Selection};
use anyhow::{Context, Result};
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// How long the start waits for a process that is in an exec, or is slow to stop.
const LONGEST_SETTLING: Duration = Duration::from_secs(1);

pub struct Tracer {
    pub program: Rc<Program>,
    pub processes: ProcessTable,
    pub(super) selection: Selection,
    pub(super) holds: Rc<Holds>,
    pub(super) start: Start,
    /// None unless user stacks are taken.
    pub(super) code: Option<CodeWatcher>,
    pub(super) log: Log,
    ring: Ring,
    pub(super) assembler: Assembler,
    /// None if no stacks are taken.
    pub(super) stack_ids: Option<StackIds>,
    pub(super) tidying: Tidying,
    started: Instant,
    stopped: Option<Instant>,
}

impl Tracer {
    /// Loads the program and attaches its kernel hooks. `existing` is how many processes `select` will be given.
    pub fn load(
        request: Request,
        kernel: &Kernel,
        selection: &Selection,
        existing: usize,
        limits: &Limits,
        log: &Log,
    ) -> Result<Self> {
        let Request { mut setup, stacks, holding } = request;
        if holding >= Holding::Children {
            setup.hooks.extend([Hook::PreciseTimer, Hook::CoarseTimer]);
        }
        if let Stacks::OfAllocators(_, stub) = &stacks {
            setup.hooks.push(if stub.is_some() { Hook::Stub } else { Hook::Call });
        }
        let program = Rc::new(Program::load(&setup, kernel, limits, selection, existing)?);
        let holds = Rc::new(Holds::new(holding, limits.hold, program.clone(), log));
        let ring = Ring::start(&program, setup.sizes.sample, limits.queue_bytes())?;
        let stack_ids = match stacks {
            Stacks::None => None,
            _ => Some(StackIds::new(&program, limits.stacks as usize)?),
        };
        let watch = |policy, coverage| -> Result<_> {
            let loader = Loader::new(&program, policy, limits.file_bytes(), holds.busy.clone(), log)?;
            Ok(Some(CodeWatcher::new(program.clone(), holds.clone(), loader, coverage, log)))
        };
        let code = match stacks {
            Stacks::None | Stacks::Kernel => None,
            Stacks::User => watch(None, None)?,
            Stacks::OfAllocators(policy, stub) => {
                let coverage = Coverage::new(program.clone(), holds.clone(), &policy, stub, log)?;
                watch(Some(*policy), Some(coverage))?
            }
        };
        Ok(Self {
            program,
            processes: ProcessTable::default(),
            selection: selection.clone(),
            holds,
            start: Start::Running,
            code,
            log: log.clone(),
            ring,
            assembler: Assembler::new(limits.depth as usize, kernel_depth()),
            stack_ids,
            tidying: Tidying::new(),
            started: Instant::now(),
            stopped: None,
        })
    }

    /// Takes in the processes that exist now, and a `command` from its exec on.
    pub fn select(&mut self, existing: &[i32], command: Option<i32>, observer: &mut dyn Observer) -> Result<()> {
        self.hold_first(existing, command)?;
        self.program.select(existing, command)?;
        self.catch_up(observer)?;
        let end = Instant::now() + LONGEST_SETTLING;
        while self.is_unsettled() && Instant::now() < end {
            std::thread::park_timeout(Duration::from_millis(2));
            self.serve(observer)?;
            self.catch_up(observer)?;
        }
        // A process may have loaded its allocator and gone to sleep since the last look.
        self.catch_up(observer)?;
        if let Some(coverage) = self.code.as_mut().and_then(|code| code.coverage.as_mut()) {
            coverage.warn_of_skipped();
        }
        Ok(())
    }

    /// Whether to wait a moment for some process. One that has just called exec has yet to load its allocator, and does
    /// not sleep until it has.
    fn is_unsettled(&self) -> bool {
        let Some(coverage) = self.coverage() else { return false };
        let is_awake = |tid| target::stat(tid).is_some_and(|stat| matches!(stat.state, 'R' | 'D' | 't'));
        let may_be_loading = |process: &Process| {
            let pid = process.pid;
            !coverage.has_allocator(pid) && target::live_thread(pid, 0).is_some_and(is_awake) && !target::is_frozen(pid)
        };
        coverage.retries.have_hope() || (self.selection.is_finite() && self.processes.live().any(may_be_loading))
    }

    pub fn start(&mut self) -> Result<()> {
        self.started = Instant::now();
        self.program.set_tracing(true)
    }

    /// Shuts the hooks and removes the probes.
    pub fn stop(&mut self) -> Result<()> {
        self.program.set_tracing(false).context("cannot stop tracing")?;
        self.stopped = Some(Instant::now());
        if let Some(code) = &mut self.code {
            for process in self.processes.live() {
                code.warn_if_unprobed(process);
            }
            code.end();
        }
        if self.stack_ids.is_some() {
            let Activity { events, walks, kernel_unwinds, .. } = self.program.activity();
            self.log.detail(&format!(
                "{events} events, for which {walks} user and {kernel_unwinds} kernel stacks had to be walked"
            ));
        }
        Ok(())
    }

    pub fn has_stopped(&self) -> bool {
        self.stopped.is_some()
    }

    pub fn elapsed(&self) -> Duration {
        self.stopped.unwrap_or_else(Instant::now) - self.started
    }

    /// Tells some of the events that are waiting, and returns whether there are more.
    pub fn read_some(&mut self, observer: &mut dyn Observer) -> Result<bool> {
        self.read(self.ring.queued().min(16), observer)?;
        Ok(self.ring.queued() > 0)
    }

    /// Tells every event that has happened so far.
    pub fn catch_up(&mut self, observer: &mut dyn Observer) -> Result<()> {
        self.read(self.ring.catch_up(), observer)
    }

    fn read(&mut self, batches: usize, observer: &mut dyn Observer) -> Result<()> {
        for _ in 0..batches {
            let Some(batch) = self.ring.next() else { break };
            let at = batch.read_at.saturating_duration_since(self.started);
            for record in batch.records() {
                self.take(record, at, observer)?;
            }
        }
        if let Some(code) = &mut self.code {
            code.catch_up(&self.processes)?;
        }
        self.program.set_stacks_full(!observer.has_room_for_stacks())
    }

    fn take(&mut self, record: Record<'_>, at: Duration, observer: &mut dyn Observer) -> Result<()> {
        match record {
            Record::Heap(event) if self.stubs().is_some_and(|stubs| stubs.has_caused(&event)) => {}
            Record::Heap(event) => observer.event(Event::Heap(event), at, self.objects()),
            Record::Sample(sample) => {
                for event in self.stubs().map(|stubs| stubs.weigh(sample)).into_iter().flatten() {
                    observer.event(Event::Heap(event), at, self.objects());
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
                    self.tidying.note_change();
                }
                observer.event(Event::File(*seen), at, self.objects());
            }
            Record::Code(range) => self.assembler.add_code(range, objects_of(&self.code)),
            Record::Frames { tid, first, frames } => self.assembler.add_frames(tid, first, frames),
            Record::PythonFrame { tid, index, record } => self.assembler.add_python_frame(tid, index, record),
            Record::PythonText(piece) => self.assembler.python_code.add(piece),
            Record::StackBytes { tid, address, bytes } => self.assembler.add_bytes(tid, address, bytes),
            Record::Displaced { tid, displaced } => self.assembler.add_displaced(tid, displaced),
            Record::Registers { tid, registers } => self.assembler.add_registers(tid, *registers),
            Record::Stack(head) => {
                let event = self.finish_stack(&head);
                observer.event(Event::Stack(event), at, self.objects());
            }
        }
        Ok(())
    }

    fn finish_stack(&mut self, head: &StackHead) -> StackEvent {
        let space = self.processes.space(head.space).cloned();
        let stack = self.assembler.finish(head, space, objects_of(&self.code));
        if let (Some(stack), Some(code)) = (&stack, &mut self.code) {
            stack.files().for_each(|file| code.loader.note_use(file));
        }
        let lasting = self.stack_ids.as_mut().is_some_and(|ids| ids.add(head));
        StackEvent::New { id: head.id, stack, first: head.first, lasting }
    }

    fn apply(&mut self, notice: &Notice, at: Duration, observer: &mut dyn Observer) -> Result<()> {
        for transition in self.processes.apply(notice) {
            if let Some(code) = &mut self.code {
                code.follow(&transition, &self.processes);
            }
            self.hold_if_new(&transition)?;
            let Transition::Space(event) = transition else { continue };
            if let (SpaceEvent::Retired(space), Some(ids)) = (&event, &mut self.stack_ids) {
                self.assembler.forget(*space);
                self.tidying.note_change();
                for retired in ids.retire(*space) {
                    observer.event(Event::Stack(retired), at, objects_of(&self.code));
                }
            }
            observer.event(Event::Space(event), at, self.objects());
        }
        Ok(())
    }

    /// Takes the processes that `is_gone` picks for exited, in case the notices of that were lost.
    pub fn drop_processes(&mut self, is_gone: impl Fn(i32) -> bool, observer: &mut dyn Observer) -> Result<()> {
        let gone: Vec<Notice> = self.processes.live().filter(|it| is_gone(it.pid)).map(Process::exit_notice).collect();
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

    /// Names the probed allocators. If `certain` that all the targets are known, finding none is an error.
    pub fn describe_allocators(&self, certain: bool) -> Result<String> {
        self.coverage().context("no allocator is probed")?.describe(certain)
    }

    fn stubs(&mut self) -> Option<&mut Stubs> {
        self.code.as_mut()?.coverage.as_mut()?.stubs.as_mut()
    }

    /// Steers the stubs. Call it when no events are waiting.
    pub fn tick(&mut self, observer: &mut dyn Observer) {
        for event in self.stubs().map(Stubs::tick).unwrap_or_default() {
            observer.event(Event::Heap(event), self.elapsed(), self.objects());
        }
    }

    /// If a stub has left any call out: the most bytes for each sample.
    pub fn sparsest_sampling(&self) -> Option<u64> {
        Some(self.coverage()?.stubs.as_ref()?.sparsest).filter(|&bytes| bytes > 1)
    }

    fn coverage(&self) -> Option<&Coverage> {
        self.code.as_ref()?.coverage.as_ref()
    }

    /// What the kernel has added up under each lasting stack id, and for the stacks that did not fit.
    pub fn stack_counts(&self) -> Result<Vec<(StackRef, Totals)>> {
        let counts = self.stack_ids.as_ref().map(StackIds::counts).transpose()?.unwrap_or_default();
        let counts = counts.into_iter().map(|(id, totals)| (StackRef::Id(id), totals));
        Ok(counts.chain([(StackRef::Overflow, self.program.overflow())]).collect())
    }

    pub fn losses(&self) -> Losses {
        let mut losses = self.program.losses();
        if let Some(coverage) = self.coverage() {
            coverage.add_losses(&mut losses);
        }
        losses
    }

    /// The CPU time of the live targets.
    pub fn cpu_time(&self) -> Duration {
        self.processes.live().filter_map(|process| target::cpu_time(process.pid)).sum()
    }
}

fn objects_of(code: &Option<CodeWatcher>) -> &Objects {
    static NONE: LazyLock<Objects> = LazyLock::new(Objects::default);
    code.as_ref().map_or_else(|| &*NONE, |code| &code.loader.objects)
}

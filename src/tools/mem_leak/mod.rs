//! mem-leak: keeps the books of every traced address space, or of the kernel.

mod books;
mod events;
mod options;
mod report;

pub use options::Options;

use super::stack_report::Reporter;
use crate::bpf::types::{change as Change, process_record};
use crate::bpf::{Loss, Losses, Program, Record};
use crate::leaks::{Ledger, Snapshot};
use crate::notes::Notes;
use crate::session::{Collector, Context, Pause};
use crate::stacks::{Recorder, StackIndex};
use crate::target::{Reason, Stop};
use anyhow::Result;
use books::{Books, Figures, Scan};
use foldhash::{HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

/// The kernel's books are under this id.
const KERNEL: u32 = 0;
/// Of the exited processes that left nothing, only those that grew this much are remembered.
const NOTABLE_GROWTH: i64 = 4 << 20;

pub struct MemLeak {
    options: Options,
    recorder: Recorder,
    reporter: Reporter,
    ledger: Ledger,
    books: HashMap<u32, Books>,
    exited: Vec<Figures>,
    /// The stacks that `exited` refers to, until their space is retired.
    kept: HashSet<StackIndex>,
    /// Stacks of blocks whose address was handed out again with no free in between.
    freed_unseen: HashSet<StackIndex>,
    /// Processes for which reachability could not be judged.
    unscanned: u64,
    program: Rc<Program>,
    notes: Notes,
    snapshot_bytes: u64,
    ticks: u64,
    ended: bool,
}

impl MemLeak {
    pub fn new(context: &Context, options: &Options) -> Result<Self> {
        let (source, recorder) = match options.kernel {
            true => ("kernel", Recorder::of_kernel(context, false)?),
            false => ("heap", Recorder::of_processes(context, false, Some(options.policy()))?),
        };
        Ok(Self {
            options: options.clone(),
            recorder,
            reporter: Reporter::new("mem-leak", source, &options.tracing, &context.notes),
            ledger: Ledger::new(context.limits.blocks(), options.tracing.sample, options.growing),
            books: options
                .kernel
                .then(|| (KERNEL, Books::new(None, false, false, Duration::ZERO)))
                .into_iter()
                .collect(),
            exited: Vec::new(),
            kept: HashSet::default(),
            freed_unseen: HashSet::default(),
            unscanned: 0,
            program: context.program.clone(),
            notes: context.notes.clone(),
            snapshot_bytes: context.limits.memory / 2,
            ticks: 0,
            ended: false,
        })
    }

    fn note_process(&mut self, notice: &process_record, at: Duration) {
        let (id, change) = (notice.process.space, Change(notice.change));
        let is_owner = |books: &Books| books.space.as_ref().is_some_and(|space| space.serial == notice.process.serial);
        match change {
            Change::CHANGE_JOIN | Change::CHANGE_FORK | Change::CHANGE_EXEC => {
                let (old, after_exec) = (notice.detail as u32, change == Change::CHANGE_EXEC);
                if after_exec && self.books.get(&old).is_some_and(is_owner) {
                    self.books.remove(&old).into_iter().for_each(|books| books.heap.close(true, &mut self.ledger));
                }
                if let Some(space) = self.recorder.space(id) {
                    self.books
                        .entry(id)
                        .or_insert_with(|| Books::new(Some(space.clone()), after_exec, self.options.unreachable, at));
                }
            }
            Change::CHANGE_EXIT | Change::CHANGE_LEAVE | Change::CHANGE_REAPED
                if self.books.get(&id).is_some_and(is_owner) =>
            {
                self.books.remove(&id).into_iter().for_each(|books| self.close(books, at));
            }
            _ => {}
        }
    }

    fn close(&mut self, mut books: Books, at: Duration) {
        let figures = books.figures(at, &self.options.selector(), self.options.unreachable);
        self.unscanned +=
            u64::from(self.options.unreachable && books.scan.is_none() && books.heap.blocks().next().is_some());
        books.heap.close(false, &mut self.ledger);
        self.kept.extend(figures.tallies.stacks());
        let growth = figures.process.as_ref().and_then(|process| process.rss_growth_bytes).unwrap_or(0);
        if figures.tallies.stacks().any(|stack| stack != crate::stacks::OVERFLOW)
            || growth >= NOTABLE_GROWTH
            || self.exited.len() < 100
        {
            self.exited.push(figures);
        } else if let Some(last) = self.exited.last_mut() {
            last.tallies.absorb(figures.tallies);
        }
    }

    fn books_of(&mut self, pid: i32) -> Option<&mut Books> {
        self.books.values_mut().find(|books| books.space.as_ref().is_some_and(|space| space.pid == pid))
    }

    /// Returns false if a realloc is under way and a better moment can be had.
    fn scan(&mut self, pause: &Pause<'_>, may_retry: bool) -> bool {
        let mut losses = Losses::of(&self.program);
        losses.events += self.ledger.turned_away;
        let (notes, most_bytes) = (self.notes.clone(), self.snapshot_bytes);
        let space = self.books_of(pause.pid).and_then(|books| books.space.clone());
        let exiting = pause.cause.and_then(|stop| pause.threads.iter().find(|thread| thread.tid == stop.pid));
        let finished =
            exiting.zip(space).filter(|(thread, space)| self.recorder.main_has_returned(space, thread) == Some(true));
        let finished = finished.map(|(thread, _)| thread.tid);
        let Some(books) = self.books_of(pause.pid) else { return true };
        if may_retry && books.heap.is_resizing() {
            return false;
        }
        books.scan =
            match Snapshot::take(&books.heap, &pause.threads, finished, losses.events == losses.skipped, most_bytes) {
                Ok(snapshot) => Some(Scan::Taken(Box::new(snapshot))),
                Err(error) => {
                    notes.warn(format!("cannot scan process {}: {error:#}", pause.pid));
                    None
                }
            };
        let paused = *books.paused.insert(pause.since.elapsed());
        if pause.cause.is_none() {
            notes.say(&format!("paused process {} for {:.1} ms to scan it", pause.pid, paused.as_secs_f64() * 1e3));
        }
        true
    }
}

impl Collector for MemLeak {
    fn record(&mut self, record: Record<'_>, at: Duration) {
        self.ledger.growth.iter_mut().for_each(|growth| growth.advance(at));
        let notice = match record {
            Record::Block(block) => return self.note_block(&block, at),
            Record::Process(notice) if !self.options.kernel => Some(notice),
            _ => None,
        };
        let retired = self.recorder.record(record);
        notice.iter().for_each(|notice| self.note_process(notice, at));
        if let Some(space) = retired {
            for stack in self.recorder.store.retire(space, |stack| self.kept.remove(&stack)) {
                self.ledger.growth.iter_mut().for_each(|growth| growth.forget(stack));
            }
        }
    }

    fn settle(&mut self) -> Result<()> {
        self.recorder.settle()
    }

    fn describe(&self, certain: bool) -> Result<String> {
        match &self.recorder.allocators {
            Some(allocators) => Ok(format!("blocks of {}", allocators.describe(certain)?)),
            None => Ok("the kernel's kmalloc and slab objects".into()),
        }
    }

    fn tick(&mut self, at: Duration) {
        self.ledger.growth.iter_mut().for_each(|growth| growth.advance(at));
        // A process that is not held can exit at any moment, so its size is sampled; less often if there are many.
        self.ticks += 1;
        if self.ticks.is_multiple_of(1 + self.books.len() as u64 / 8) && !self.ended {
            self.books.values_mut().for_each(Books::measure);
        }
    }

    fn held(&mut self, stop: &Stop) -> Result<bool> {
        if let (Reason::ThreadExit, Some(registers)) = (stop.reason, stop.registers()) {
            self.books_of(stop.pid).into_iter().for_each(|books| books.heap.note_thread_exit(registers.sp()));
        }
        if stop.reason == Reason::Exit {
            self.books_of(stop.pid).into_iter().for_each(Books::measure);
        }
        Ok(self.recorder.held(stop)? || (stop.reason == Reason::Exit && self.options.unreachable))
    }

    fn to_pause_for_report(&self) -> Vec<i32> {
        let spaces = self.books.values().filter(|_| self.options.unreachable).filter_map(|books| books.space.as_ref());
        spaces.map(|space| space.pid).filter(|&pid| crate::target::live_thread(pid, 0).is_some()).collect()
    }

    fn paused(&mut self, pause: &Pause<'_>, may_retry: bool) -> bool {
        self.recorder.paused(pause);
        pause.cause.is_some_and(|stop| stop.reason != Reason::Exit) || self.scan(pause, may_retry)
    }

    fn add_losses(&self, losses: &mut Losses) {
        self.recorder.add_losses(losses);
        let what = "allocations are not tracked, because the table of blocks was at its cap; raise --max-memory, or use --sample";
        losses.add(Loss::Events, self.ledger.turned_away, what);
        let unscanned = self
            .books
            .values()
            .filter(|books| self.ended && books.scan.is_none() && books.heap.blocks().next().is_some());
        let unscanned = if self.options.unreachable { self.unscanned + unscanned.count() as u64 } else { 0 };
        losses.add(
            Loss::Events,
            unscanned,
            "processes could not be held and scanned, so none of their blocks is reported",
        );
    }

    fn end(&mut self) {
        self.books.values_mut().for_each(Books::measure);
        self.ended = true;
        self.recorder.end();
    }
}

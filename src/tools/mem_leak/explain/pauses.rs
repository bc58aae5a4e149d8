//! The short pauses in which a process's registers and stacks are copied.

use crate::analysis::holders::{Running, Thread, Threads};
use crate::analysis::threads::thread_pointer_of;
use crate::arch::Cursor;
use crate::image::{ProcessImage, ThreadState, WordReader};
use crate::run::Run;
use crate::target::ptracer::{Busy, NoDeadlines, Ptracer, Scope};
use crate::target::{self, proc_path};
use crate::tools::mem_leak::holders::Work;
use anyhow::{Context, Result};
use procfs::process::MemoryMap;
use std::time::{Duration, Instant};

/// So a pause is short however many threads there are.
const THREADS_AT_ONCE: usize = 64;

pub struct Pauses<'a> {
    pid: i32,
    process: &'a dyn ProcessImage,
    run: &'a Run,
    may_hold: bool,
    memory: u64,
    /// The last pause was over before its threads were copied, so their registers and their stacks
    /// may not fit together.
    has_run_early: bool,
    /// Since the first pause.
    work: Option<Work>,
    /// Since its heaps were first listed.
    pub work_while_read: Option<Work>,
    pub longest: Option<Duration>,
}

/// Takes hold of a process for as long as `work` takes.
pub fn hold<T>(pid: i32, run: &Run, work: impl FnOnce(&Ptracer, &Busy) -> T) -> Result<T> {
    let busy = Busy::default();
    let ptracer = Ptracer::start(run.limits.hold, Box::new(NoDeadlines), busy.clone())?;
    let result = ptracer
        .seize(pid, Scope::default())
        .map(|()| work(&ptracer, &busy));
    ptracer.let_go();
    result
}

impl<'a> Pauses<'a> {
    pub fn new(
        pid: i32,
        process: &'a dyn ProcessImage,
        may_hold: bool,
        memory: u64,
        run: &'a Run,
    ) -> Self {
        Self {
            pid,
            process,
            run,
            may_hold,
            memory,
            has_run_early: false,
            work: None,
            work_while_read: None,
            longest: None,
        }
    }

    /// Takes the threads out of `unstopped` as it stops them, and returns those that there was no
    /// time to copy.
    fn pause(
        &mut self,
        mappings: &[MemoryMap],
        unstopped: &mut Vec<i32>,
        threads: &mut Threads,
        wakes_sleepers: bool,
    ) -> Result<Vec<Thread>> {
        hold(self.pid, self.run, |ptracer, _| {
            let mut uncopied = Vec::new();
            for tids in std::mem::take(unstopped).chunks(THREADS_AT_ONCE) {
                let start = Instant::now();
                let batch = ptracer.pause_some(self.pid, tids, wakes_sleepers);
                let states = batch.iter().filter_map(|it| it.state.as_ref());
                let has_time = || start.elapsed() < self.run.limits.hold / 2;
                let left = threads.add(
                    self.process,
                    mappings,
                    states.map(Thread::stopped).collect(),
                    has_time,
                );
                self.has_run_early |= !ptracer.unpause(self.pid);
                self.longest = self.longest.max(Some(start.elapsed()));
                uncopied.extend(left?);
                let has_stopped =
                    |tid: &i32| batch.iter().any(|it| it.tid == *tid && it.state.is_some());
                unstopped.extend(tids.iter().filter(|tid| !has_stopped(tid)));
            }
            Ok(uncopied)
        })?
    }

    /// What the kernel shows of a thread that is waiting: its arguments, and where it is.
    fn asleep(&self, tid: i32, reader: &mut WordReader) -> Option<Thread> {
        let line = std::fs::read_to_string(proc_path(tid, "syscall")).ok()?;
        let number = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let mut words: Vec<u64> = line.split_whitespace().filter_map(number).collect();
        let ip = words.pop()?;
        let sp = words.pop()?;
        let state = ThreadState {
            cursor: Cursor {
                ip,
                sp,
                ..Cursor::default()
            },
            thread_pointer: thread_pointer_of(self.process, reader, tid).unwrap_or(0),
            words,
            words_across_call: None,
        };
        Some(Thread {
            state,
            was_stopped: false,
        })
    }
}

impl Running for Pauses<'_> {
    fn renew(&mut self, threads: &mut Threads, wakes_sleepers: bool) -> Result<bool> {
        let mappings = self
            .process
            .plain_mappings()
            .context("cannot read its mappings")?;
        let mut left = Vec::new();
        let mut unstopped = target::threads(self.pid);
        *threads = Threads::with_room_for(unstopped.len(), self.memory);
        self.has_run_early = false;
        if self.may_hold {
            match self.pause(&mappings, &mut unstopped, threads, wakes_sleepers) {
                Ok(uncopied) => left = uncopied,
                Err(error) => {
                    self.may_hold = false;
                    unstopped = target::threads(self.pid);
                    target::live_thread(self.pid, 0).context("it has exited")?;
                    let pid = self.pid;
                    self.run.log.warn(format!(
                        "cannot pause process {pid}: {error:#}; it is read while it runs"
                    ));
                }
            }
        }
        unstopped.retain(|&tid| target::is_alive(tid));
        threads.has_all_registers = unstopped.is_empty() && !self.has_run_early;
        let reader = &mut WordReader::of(self.process)?;
        left.extend(
            unstopped
                .into_iter()
                .filter_map(|tid| self.asleep(tid, reader)),
        );
        threads.add(self.process, &mappings, left, || true)?;
        self.work.get_or_insert_with(|| Work::from_now(self.pid));
        Ok(true)
    }

    fn has_stood_still(&self) -> bool {
        self.work_while_read.as_ref().is_some_and(Work::is_none)
    }

    fn is_busy(&self) -> bool {
        self.work.as_ref().is_none_or(Work::is_busy)
    }
}

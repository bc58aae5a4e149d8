//! Reads one process, and decides when it has to stand still for that.

use super::pauses::{Pauses, hold, stopped};
use crate::analysis::classes::Classes;
use crate::analysis::heaps::Heaps;
use crate::analysis::holders::{self, Doubt, Files, Running, Threads, TooLarge};
use crate::analysis::resident;
use crate::files::Root;
use crate::image::ProcessImage;
use crate::limits::Limits;
use crate::model::{PartKind, ProcessUsage};
use crate::objects::symbols::DebugFiles;
use crate::run::Run;
use crate::target::{self, Live, proc_path};
use crate::text::human_bytes;
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A heap that has changed too much while it was read does not add up, and is read again.
const TRIES: usize = 3;

/// What the command line says about the reading.
pub struct How {
    /// Whether ptrace may be used at all.
    pub may_hold: bool,
    /// The process stands still for all of the reading, however long that takes.
    pub pause: bool,
    pub debug_dirs: Vec<PathBuf>,
}

pub fn at_process(pid: i32, how: &How, run: &Run) -> Result<ProcessUsage> {
    let tid = target::live_thread(pid, 0).context("it has exited")?;
    let mappings = target::mappings(tid)
        .context("that needs root, or CAP_SYS_PTRACE, or the process's own user")?;
    ensure!(
        !mappings.is_empty(),
        "it is a kernel thread, and has no memory of its own; try `mem-leak --kernel`"
    );
    // A 32-bit program has all its memory down there, and no heap that could be read.
    let may_hold = how.may_hold && mappings.iter().any(|mapping| mapping.range.end > 1 << 32);
    let process = Live::of_process(pid).context("it has exited")?;
    let mut look = Look::new(&process, Root::at(proc_path(tid, "root")).ok(), how, run)?;
    if how.pause && may_hold {
        let (reading, pause) =
            read_paused(pid, &mut look).context("cannot pause it; leave out --pause")?;
        return Ok(with_pause(look.finish(reading, None), Some(pause)));
    }
    let mut pauses = Pauses::new(pid, &process, may_hold, run);
    let threads = pauses.threads(false)?;
    let reading = look.read(threads, Some(&pauses))?;
    let usage = look.finish(reading, Some(&mut pauses));
    ensure!(
        process.is_intact() || target::live_thread(pid, 0).is_some(),
        "it has exited"
    );
    Ok(with_pause(usage, pauses.longest))
}

/// For an image that stands still, such as a core file.
pub fn at_image(image: &dyn ProcessImage, how: &How, run: &Run) -> Result<ProcessUsage> {
    let mut look = Look::new(image, None, how, run)?;
    let threads = still_threads(image)?;
    let reading = look.read(threads, None)?;
    Ok(look.finish(reading, None))
}

fn with_pause(usage: ProcessUsage, pause: Option<Duration>) -> ProcessUsage {
    ProcessUsage {
        paused_s: pause.map(|pause| pause.as_micros() as f64 / 1e6),
        ..usage
    }
}

fn still_threads(image: &dyn ProcessImage) -> Result<Threads> {
    let states = image.thread_states();
    let mut threads = Threads::default();
    threads.has_all_registers = !states.is_empty() && states.iter().all(Option::is_some);
    let states = states.into_iter().flatten().map(stopped).collect();
    threads.add(image, &image.plain_mappings()?, states, || true)?;
    Ok(threads)
}

/// Also returns how long the process stood still.
fn read_paused<'a>(pid: i32, look: &mut Look<'a>) -> Result<(Reading<'a>, Duration)> {
    let run = look.run;
    hold(pid, run, |ptracer, busy| {
        let start = Instant::now();
        let paused = ptracer.pause_all(pid);
        let reading = busy.during(|| look.read(still_threads(&Live::paused(pid, &paused))?, None));
        let stood_still = ptracer.unpause(pid) && !paused.is_empty();
        ensure!(stood_still, "it ran for a part of the time");
        Ok((reading?, start.elapsed()))
    })?
}

struct Look<'a> {
    process: &'a dyn ProcessImage,
    run: &'a Run,
    classes: Classes<'a>,
    files: Files,
    /// What the holders may take.
    memory: u64,
}

/// All that a process has to stand still for, if it is to give one still picture.
struct Reading<'a> {
    usage: ProcessUsage,
    /// None if no heap is split.
    holders: Option<Result<holders::Reading<'a>>>,
}

impl<'a> Look<'a> {
    fn new(
        process: &'a dyn ProcessImage,
        root: Option<Root>,
        how: &How,
        run: &'a Run,
    ) -> Result<Self> {
        let mappings = process
            .plain_mappings()
            .context("cannot read its mappings")?;
        // The target may still be growing, and needs its share of what is left.
        let memory = run.limits.memory.min(target::spare_memory() / 2);
        Ok(Self {
            process,
            run,
            classes: Classes::new(process, &mappings),
            files: Files {
                debug_files: DebugFiles::new(&how.debug_dirs, run.log.clone()),
                root: root.map(Arc::new),
                budget: Limits {
                    memory,
                    ..run.limits
                }
                .file_bytes(),
            },
            memory,
        })
    }

    fn read(&mut self, threads: Threads, running: Option<&dyn Running>) -> Result<Reading<'a>> {
        let most_blocks = holders::most_blocks(self.memory);
        let mut heaps = Heaps::list(self.process, most_blocks)?;
        for _ in 1..TRIES {
            if running.is_some() && heaps.is_torn() {
                drop(heaps);
                heaps = Heaps::list(self.process, most_blocks)?;
            }
        }
        let classes = &mut self.classes;
        let usage = resident::usage(
            self.process,
            &mut heaps,
            classes,
            &threads.thread_pointers(),
        )?;
        let has_heap = heaps.split().next().is_some();
        let files = &mut self.files;
        let holders = has_heap.then(|| {
            holders::Reading::take(
                self.process,
                heaps,
                threads,
                running,
                classes,
                files,
                self.memory,
            )
        });
        Ok(Reading { usage, holders })
    }

    fn finish(mut self, reading: Reading<'a>, running: Option<&mut dyn Running>) -> ProcessUsage {
        let Reading { mut usage, holders } = reading;
        let pid = usage.pid;
        let finish =
            |reading: holders::Reading<'_>| reading.finish(running, &self.classes, &mut self.files);
        match holders.map(|reading| reading.and_then(finish)) {
            None => {}
            Some(Ok(found)) => {
                let parts = usage
                    .parts
                    .iter()
                    .filter(|part| part.kind == PartKind::HeapUsed);
                let in_use: u64 = parts.map(|part| part.bytes).sum();
                let placed = found.holders.iter().map(|holder| holder.bytes).sum();
                usage.unplaced_bytes = in_use.saturating_sub(placed);
                usage.holders = Some(found.holders);
                if let Some(doubt) = found.doubt {
                    self.run.log.warn(format!(
                        "nothing was seen to point to some blocks of process {pid}, but they are \
                         not called lost, because {}",
                        reason(doubt)
                    ));
                }
            }
            Some(Err(error)) => {
                let cure = self.cure(&error);
                self.run.log.warn(format!(
                    "cannot say who holds the heap of process {pid}: {error:#}{cure}"
                ));
            }
        }
        usage
    }

    fn cure(&self, error: &anyhow::Error) -> String {
        let size = human_bytes(self.memory);
        if !error.is::<TooLarge>() {
            String::new()
        } else if self.memory == self.run.limits.memory {
            format!(" for {size}; raise --max-memory")
        } else {
            format!(
                " for {size}, which is half of what the machine or the tool's cgroup has left; \
                 run the tool in another cgroup, or explain a core on another machine"
            )
        }
    }
}

fn reason(doubt: Doubt) -> &'static str {
    match doubt {
        Doubt::HiddenPages => "some pages that may hold pointers are in swap, or cannot be read",
        Doubt::UnseenRegisters => {
            "the registers of some threads could not be seen; that takes ptrace"
        }
        Doubt::Unsettled => "the process kept moving its pointers; --pause gives one still picture",
    }
}

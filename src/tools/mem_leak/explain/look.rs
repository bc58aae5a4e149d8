//! Reads one process, and decides when it has to stand still for that.

use super::pauses::{Pauses, hold};
use crate::analysis::holders::{self, Modules, Running, Threads};
use crate::analysis::resident;
use crate::analysis::runtimes::Surveys;
use crate::files::Root;
use crate::image::ProcessImage;
use crate::model::ProcessUsage;
use crate::run::Run;
use crate::target::{self, Live, MapUse, ProgramId, proc_path};
use crate::tools::mem_leak::holders::{Finder, Settings, Work};
use anyhow::{Context, Result, bail, ensure};
use std::path::PathBuf;
use std::time::{Duration, Instant};

const TRIES: usize = 4;
/// About as long as a new program takes to load its libraries.
const LOADING: Duration = Duration::from_millis(50);

/// What the command line says about the reading.
pub struct How {
    /// Whether ptrace may be used at all.
    pub may_hold: bool,
    /// The process stands still for all of the reading, however long that takes.
    pub pause: bool,
    pub debug_dirs: Vec<PathBuf>,
}

/// An exec makes all that has been read worthless, so the process is then read again.
pub fn at_process(pid: i32, how: &How, run: &Run) -> Result<ProcessUsage> {
    for _ in 0..TRIES {
        let tid = target::live_thread(pid, 0).context("it has exited")?;
        target::check_map_lock(tid, MapUse::Read)?;
        let program = ProgramId::of(pid);
        let answer = at_program(pid, how, run);
        target::live_thread(pid, 0).context("it has exited")?;
        if ProgramId::of(pid) == program {
            return Ok(answer?.give(run));
        }
        std::thread::sleep(LOADING);
    }
    bail!("it keeps calling exec")
}

fn at_program(pid: i32, how: &How, run: &Run) -> Result<Answer> {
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
    let root = Root::at(proc_path(tid, "root")).ok();
    let mut finder = Finder::new(&process, root, settings(how, run))?;
    let mut pauses = Pauses::new(pid, &process, may_hold, finder.memory, run);
    let mut threads = Threads::default();
    pauses.renew(&mut threads, false)?;
    let modules = finder.modules(&threads)?;
    let (mut answer, pause) = if how.pause && may_hold {
        let (reading, pause) = read_paused(pid, &mut finder, modules, run)
            .context("cannot pause it; leave out --pause")?;
        (reading.finish(finder, None), Some(pause))
    } else {
        pauses.work_while_read = Some(Work::from_now(pid));
        let reading = Reading::take(&mut finder, threads, modules, Some(&pauses))?;
        (reading.finish(finder, Some(&mut pauses)), pauses.longest)
    };
    answer.usage.paused_s = pause.map(|pause| pause.as_micros() as f64 / 1e6);
    Ok(answer)
}

/// For an image that stands still, such as a core file.
pub fn at_image(image: &dyn ProcessImage, how: &How, run: &Run) -> Result<ProcessUsage> {
    let mut finder = Finder::new(image, None, settings(how, run))?;
    let threads = Threads::of(image, finder.memory)?;
    let modules = finder.modules(&threads)?;
    let reading = Reading::take(&mut finder, threads, modules, None)?;
    Ok(reading.finish(finder, None).give(run))
}

fn settings(how: &How, run: &Run) -> Settings {
    Settings {
        limits: run.limits,
        debug_dirs: how.debug_dirs.clone(),
        log: run.log.clone(),
    }
}

/// Also returns how long the process stood still.
fn read_paused<'a>(
    pid: i32,
    finder: &mut Finder<'a>,
    modules: Modules,
    run: &Run,
) -> Result<(Reading<'a>, Duration)> {
    hold(pid, run, |ptracer, busy| {
        let start = Instant::now();
        let paused = ptracer.pause(pid);
        let reading = busy.during(|| {
            let threads = Threads::of(&Live::paused(pid, &paused), finder.memory)?;
            Reading::take(finder, threads, modules, None)
        });
        let stood_still = ptracer.unpause(pid) && !paused.is_empty();
        ensure!(stood_still, "it ran for a part of the time");
        Ok((reading?, start.elapsed()))
    })?
}

struct Reading<'a> {
    usage: ProcessUsage,
    /// None if no heap is split, which the report says anyway.
    holders: Option<Result<holders::Reading<'a>>>,
    warnings: Vec<String>,
}

impl<'a> Reading<'a> {
    fn take(
        finder: &mut Finder<'a>,
        threads: Threads,
        modules: Modules,
        running: Option<&dyn Running>,
    ) -> Result<Self> {
        let mut heaps = finder.list_heaps(running.is_some())?;
        let pointers = threads.thread_pointers();
        let process = finder.process;
        let surveys = Surveys::of(
            process,
            &modules,
            &mut heaps,
            running.is_some(),
            finder.memory,
        );
        let classes = &mut finder.classes;
        let mut usage = resident::usage(process, &mut heaps, classes, &pointers, &surveys.areas)?;
        usage.runtimes = surveys.runtimes;
        let of_process = |warning| format!("process {}: {warning}", usage.pid);
        let warnings = surveys.warnings.iter().map(of_process).collect();
        let has_heap = heaps.split().next().is_some();
        let mut holders = has_heap.then(|| finder.read(heaps, threads, modules, running));
        if let Some(Ok(reading)) = &mut holders {
            reading.held_by_runtimes = surveys.held_blocks;
        }
        usage.holders = Some(surveys.holders).filter(|it| !it.is_empty());
        Ok(Self {
            usage,
            holders,
            warnings,
        })
    }

    fn finish(self, finder: Finder<'_>, running: Option<&mut dyn Running>) -> Answer {
        let Self {
            mut usage,
            holders,
            mut warnings,
        } = self;
        resident::add_other_heaps(&mut usage, finder.process);
        let finished = holders.map(|it| finder.finish(usage.pid, it, running));
        let (found, warning) = finished.unwrap_or_default();
        if let Some(found) = found {
            usage.holders.get_or_insert_default().extend(found.holders);
        }
        let heap_used_bytes = usage.heap_used_bytes();
        if let Some(holders) = &mut usage.holders {
            holders.sort_by_key(|holder| std::cmp::Reverse(holder.bytes));
            let placed = holders.iter().map(|holder| holder.bytes).sum();
            usage.unplaced_bytes = heap_used_bytes.saturating_sub(placed);
        }
        warnings.extend(warning);
        Answer { usage, warnings }
    }
}

struct Answer {
    usage: ProcessUsage,
    warnings: Vec<String>,
}

impl Answer {
    fn give(self, run: &Run) -> ProcessUsage {
        for warning in self.warnings {
            run.log.warn(warning);
        }
        self.usage
    }
}

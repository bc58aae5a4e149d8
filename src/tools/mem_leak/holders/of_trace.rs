//! `--holders`: who holds the blocks of each stack.

use super::{Finder, Settings, Work};
use crate::analysis::holders::{HoldersByStack, Running, Threads, TrackedBlock};
use crate::analysis::leaks::Deferred;
use crate::files::Root;
use crate::image::ProcessImage;
use crate::source::Pause;
use crate::target::{Live, ProgramId, proc_path};
use anyhow::{Context, Result, ensure};

/// A process that the trace holds. Its threads were copied once, in the pause for the report.
struct Traced(Work);

impl Running for Traced {
    fn renew(&mut self, _threads: &mut Threads, _wakes_sleepers: bool) -> Result<bool> {
        Ok(false)
    }

    fn is_busy(&self) -> bool {
        self.0.is_busy()
    }
}

/// A process that is exiting is read now. Any other is read as it runs on, by the thread that
/// writes the report.
pub fn of_paused(
    pause: &Pause,
    blocks: Vec<TrackedBlock>,
    settings: Settings,
) -> Deferred<HoldersByStack> {
    let pid = pause.pid;
    let paused = Live::paused(pid, &pause.threads);
    let threads = Threads::of(&paused, settings.memory());
    let log = settings.log.clone();
    let or_warn = move |found: Result<HoldersByStack>| {
        found.unwrap_or_else(|error| {
            log.warn(format!(
                "cannot say who holds the heap of process {pid}: {error:#}"
            ));
            HoldersByStack::default()
        })
    };
    if pause.exiting {
        let found = or_warn(threads.and_then(|it| find(&paused, pid, it, None, &blocks, settings)));
        return Deferred::new(|| found);
    }
    let program = ProgramId::of(pid);
    Deferred::new(move || {
        let find_now = |threads| {
            let process = Live::of_process(pid).context("it has exited")?;
            let running = &mut Traced(Work::from_now(pid));
            let found = find(&process, pid, threads, Some(running), &blocks, settings)?;
            ensure!(
                ProgramId::of(pid) == program,
                "it has exited, or called exec"
            );
            Ok(found)
        };
        or_warn(threads.and_then(find_now))
    })
}

fn find(
    process: &dyn ProcessImage,
    pid: i32,
    threads: Threads,
    running: Option<&mut dyn Running>,
    blocks: &[TrackedBlock],
    settings: Settings,
) -> Result<HoldersByStack> {
    let root = Root::at(proc_path(pid, "root")).ok();
    let log = settings.log.clone();
    let mut finder = Finder::new(process, root, settings)?;
    let modules = finder.modules(&threads)?;
    let heaps = finder.list_heaps(running.is_some())?;
    let reading = finder.read(heaps, threads, modules, running.as_deref());
    let (found, warning) = finder.finish(pid, reading, running);
    if let Some(warning) = warning {
        log.warn(warning);
    }
    Ok(found
        .map(|it| it.placement.by_stack(blocks))
        .unwrap_or_default())
}

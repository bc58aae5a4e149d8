//! `mem-leak --explain`: why a process is big, at once and with no trace.

mod advice;
mod watch;

use crate::analysis::resident::Reading;
use crate::error::usage;
use crate::model::ProcessUsage;
use crate::report::Render;
use crate::report::explanation::{Explained, Explanation};
use crate::run::{Destination, Run};
use crate::target::ptracer::{Busy, NoDeadlines, Ptracer, Scope};
use crate::target::{self, Live, Selection, cgroup_usage};
use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::time::{Duration, Instant};
use watch::Watch;

/// A heap that changes while it is read does not add up, and is read again.
const TRIES: usize = 3;

pub fn explain(run: &Run, may_hold: bool) -> Result<u8> {
    let selection = &run.target.selection;
    if !Explanation::has_format(run.format) {
        return Err(usage("--explain writes text or json"));
    }
    selection.check(false)?;
    let destination = Destination::open(run)?;
    let (pids, cgroup) = match selection {
        Selection::Cgroup(path) => {
            let dir = target::cgroup_dir(path)?;
            (
                target::cgroup_members(&dir),
                cgroup_usage(&dir)
                    .map_err(|error| run.log.warn(error.to_string()))
                    .ok(),
            )
        }
        Selection::All | Selection::Command => {
            return Err(usage(
                "say what to explain: -p PID, --name NAME or --cgroup PATH",
            ));
        }
        _ => (selection.existing(), None),
    };

    let watch = Watch::of(&pids, cgroup.as_ref().map(|cgroup| Path::new(&cgroup.path)));
    let mut processes = Vec::new();
    for (pid, rising) in pids
        .into_iter()
        .zip(watch.processes)
        .filter(|&(pid, _)| pid as u32 != std::process::id())
    {
        match look_at(pid, may_hold, run).with_context(|| format!("cannot explain process {pid}")) {
            Ok(usage) => processes.push(Explained {
                advice: advice::for_process(&usage, rising),
                usage,
            }),
            Err(error) if selection.is_finite() => return Err(error),
            Err(_) if target::live_thread(pid, 0).is_none() => {}
            Err(error) => run.log.warn(format!("{error:#}")),
        }
    }
    let target = run.target.describe();
    ensure!(
        !processes.is_empty() || cgroup.is_some(),
        "there is nothing to explain in {target}; `ps -e` lists the processes"
    );
    processes.sort_by_key(|process| std::cmp::Reverse(process.usage.rss_bytes));

    let warnings = run.log.warnings(false);
    let cgroup_advice = cgroup
        .as_ref()
        .and_then(|cgroup| advice::for_cgroup(cgroup, &watch.cgroup));
    let explanation = Explanation {
        target,
        cgroup,
        cgroup_advice,
        processes,
        warnings,
    };
    let render: Render<'_> = Box::new(|out| Ok(explanation.write(run.format, out)?));
    destination.write_only(&render, &run.log)?;
    Ok(0)
}

fn look_at(pid: i32, may_hold: bool, run: &Run) -> Result<ProcessUsage> {
    let tid = target::live_thread(pid, 0).context("it has exited")?;
    let mappings = target::mappings(tid)
        .context("that needs root, or CAP_SYS_PTRACE, or the process's own user")?;
    ensure!(
        !mappings.is_empty(),
        "it is a kernel thread, and has no memory of its own; try `mem-leak --kernel`"
    );
    // A 32-bit program has all its memory down there, and no heap that could be read.
    if may_hold && mappings.iter().any(|mapping| mapping.range.end > 1 << 32) {
        match read_paused(pid, run) {
            Ok((reading, pause)) => {
                let paused_s = Some(pause.as_micros() as f64 / 1e6);
                return Ok(ProcessUsage {
                    paused_s,
                    ..reading.finish()
                });
            }
            Err(_) if target::live_thread(pid, 0).is_none() => {}
            Err(error) => run.log.warn(format!(
                "cannot pause process {pid}: {error:#}; it is read while it runs"
            )),
        }
    }
    let mut reading = take_reading(pid, &[])?;
    for _ in 1..TRIES {
        if reading.is_torn() {
            reading = take_reading(pid, &[])?;
        }
    }
    Ok(reading.finish())
}

fn take_reading(pid: i32, thread_pointers: &[u64]) -> Result<Reading> {
    Reading::take(
        Box::new(Live::of_process(pid).context("it has exited")?),
        thread_pointers,
    )
}

/// Also returns how long the process stood still in all.
fn read_paused(pid: i32, run: &Run) -> Result<(Reading, Duration)> {
    let busy = Busy::default();
    let ptracer = Ptracer::start(run.limits.hold, Box::new(NoDeadlines), busy.clone())?;
    let mut paused = Duration::ZERO;
    let mut read = || {
        let since = Instant::now();
        let threads = ptracer.pause(pid);
        let thread_pointers: Vec<u64> = threads
            .iter()
            .filter_map(|it| Some(it.state.as_ref()?.thread_pointer))
            .collect();
        let reading = busy.during(|| take_reading(pid, &thread_pointers));
        let stood_still = ptracer.unpause(pid);
        paused += since.elapsed();
        reading.map(|reading| (reading, stood_still))
    };
    let result = ptracer
        .seize(
            pid,
            Scope {
                children: false,
                scans: false,
            },
        )
        .and_then(|()| {
            let (first, stood_still) = read()?;
            // A thread that is stopped inside the allocator can leave the heap half changed.
            if first.is_torn() || !stood_still {
                std::thread::sleep(Duration::from_millis(5));
                return read();
            }
            Ok((first, stood_still))
        });
    ptracer.let_go();
    let (reading, stood_still) = result?;
    if !stood_still {
        run.log.warn(format!(
            "process {pid} ran for a part of the time that it was read, so its figures may not \
             add up"
        ));
    }
    Ok((reading, paused))
}

//! Reads one process, and decides when it has to stand still for that.

use crate::analysis::resident::Reading;
use crate::image::ProcessImage;
use crate::model::ProcessUsage;
use crate::run::Run;
use crate::target::ptracer::{Busy, NoDeadlines, Ptracer, Scope};
use crate::target::{self, Live};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// A heap that changes while it is read does not add up, and is read again.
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
    if how.may_hold && mappings.iter().any(|mapping| mapping.range.end > 1 << 32) {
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

/// For an image that stands still, such as a core file.
pub fn at_image(image: Box<dyn ProcessImage>, _how: &How, _run: &Run) -> Result<ProcessUsage> {
    let thread_pointers: Vec<u64> = image
        .thread_states()
        .iter()
        .flatten()
        .map(|state| state.thread_pointer)
        .collect();
    Ok(Reading::take(image, &thread_pointers)?.finish())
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

//! `mem-leak --explain`: why a process is big, at once and with no trace.

mod advice;
mod look;
mod pauses;
mod watch;

pub use look::How;

use crate::error::usage;
use crate::report::Render;
use crate::report::explanation::{Explained, Explanation};
use crate::run::{Destination, Run};
use crate::target::{self, Selection, cgroup_usage};
use anyhow::{Context, Result, ensure};
use std::path::Path;
use watch::Watch;

pub fn explain(run: &Run, how: &How) -> Result<u8> {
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
        match look::at_process(pid, how, run)
            .with_context(|| format!("cannot explain process {pid}"))
        {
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

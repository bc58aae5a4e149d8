//! Explains the processes that a command line selects, once or again and again.

use super::advice;
use super::family::{self, Families};
use super::look::{self, How};
use super::watch::Watch;
use crate::analysis::machine::{parts_of, shorten};
use crate::model::{Holding, MachinePart};
use crate::report::explanation::{Explained, Explanation};
use crate::run::Run;
use crate::source::machine::{Held, held_by};
use crate::target::{self, Selection, cgroup_usage};
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub struct Running {
    /// As it was at the start, since a process that has exited has no name.
    description: String,
    /// Those that were given by PID, with when each started. A later process can get the PID.
    given: Vec<(i32, Option<u64>)>,
    follow: bool,
    cgroup: Option<PathBuf>,
}

fn start_time(pid: i32) -> Option<u64> {
    target::live_thread(pid, 0)?;
    Some(target::stat(pid)?.starttime)
}

impl Running {
    pub fn new(run: &Run, follow: bool) -> Result<Self> {
        let selection = &run.target.selection;
        selection.check(false)?;
        let mut running = Self {
            description: run.target.describe(),
            given: Vec::new(),
            follow,
            cgroup: None,
        };
        match selection {
            Selection::Cgroup(path) => running.cgroup = Some(target::memory_cgroup_dir(path)?),
            Selection::Pids { pids, .. } => {
                running.given = pids.iter().map(|&pid| (pid, start_time(pid))).collect();
            }
            Selection::Name(_) | Selection::All | Selection::Command => {}
        }
        if follow {
            running.description += " and the processes under it";
        }
        Ok(running)
    }

    /// It is an error if there is nothing to explain, or a process that was given cannot be.
    pub fn first(&self, how: &How, run: &Run) -> Result<Explanation> {
        let given: Vec<i32> = self.given.iter().map(|&(pid, _)| pid).collect();
        let explanation = self.explain(&given, &given, how, run)?;
        ensure!(
            !is_empty(&explanation),
            "there is nothing to explain in {}; `ps -e` lists the processes",
            self.description
        );
        Ok(explanation)
    }

    /// None if there is nothing to explain just now.
    pub fn again(&self, how: &How, run: &Run) -> Result<Option<Explanation>> {
        let explanation = self.explain(&self.survivors(), &[], how, run)?;
        Ok(Some(explanation).filter(|it| !is_empty(it)))
    }

    /// Whether there will never be anything again. If so, it says so.
    pub fn has_ended(&self, run: &Run) -> bool {
        let have_exited = !self.given.is_empty() && self.survivors().is_empty();
        let has_ended = have_exited || self.cgroup.as_ref().is_some_and(|dir| !dir.exists());
        if has_ended {
            run.log.say(&format!("{} has gone", self.description));
        }
        has_ended
    }

    fn survivors(&self) -> Vec<i32> {
        let given = self.given.iter();
        let alive = given.filter(|&&(pid, start)| start.is_some() && start_time(pid) == start);
        alive.map(|&(pid, _)| pid).collect()
    }

    /// The rest of the answer is worth having without this.
    fn held_in_kernel(&self, pids: &[i32], run: &Run) -> Held {
        let cgroup_id = self.cgroup.as_deref().and_then(target::memory_cgroup_id);
        held_by(pids, cgroup_id, &run.log).unwrap_or_else(|error| {
            run.log
                .warn(format!("what is held in the kernel is left out: {error:#}"));
            Held::default()
        })
    }

    /// A process that cannot be explained gets only a warning, unless it is `required`.
    fn explain(
        &self,
        given: &[i32],
        required: &[i32],
        how: &How,
        run: &Run,
    ) -> Result<Explanation> {
        let families = (!given.is_empty()).then(Families::now);
        let mut pids = match (&self.cgroup, &run.target.selection) {
            (Some(dir), _) => target::cgroup_members(dir),
            (None, Selection::Pids { .. }) => given.to_vec(),
            (None, selection) => selection.existing(),
        };
        if let Some(families) = families.as_ref().filter(|_| self.follow) {
            pids.extend(families.under(given));
        }
        pids.retain(|&pid| pid as u32 != std::process::id());
        let cgroup = self.cgroup.as_ref().filter(|dir| dir.exists());
        let mut cgroup = cgroup.and_then(|dir| {
            cgroup_usage(dir)
                .map_err(|error| run.log.warn(error.to_string()))
                .ok()
        });

        let watch = Watch::of(&pids, cgroup.as_ref().map(|cgroup| Path::new(&cgroup.path)));
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let mut held = self.held_in_kernel(&pids, run);
        if let Some(cgroup) = &mut cgroup {
            cgroup.kernel_parts = kernel_parts(held.by_cgroup);
        }
        let mut processes = Vec::new();
        for (&pid, rising) in pids.iter().zip(watch.processes) {
            match look::at_process(pid, how, run)
                .with_context(|| format!("cannot explain process {pid}"))
            {
                Ok(mut usage) => {
                    usage.kernel_parts =
                        kernel_parts(held.by_process.remove(&pid).unwrap_or_default());
                    let advice = advice::for_process(&usage, rising);
                    processes.push(Explained::new(usage, advice));
                }
                Err(error) if required.contains(&pid) => return Err(error),
                Err(_) if target::live_thread(pid, 0).is_none() => {}
                Err(error) => run.log.warn(format!("{error:#}")),
            }
        }
        if let Some(families) = families.filter(|_| !self.follow) {
            for process in &mut processes {
                let mut others = families.under(&[process.usage.pid]);
                others.retain(|pid| !pids.contains(pid));
                process.descendants = family::if_large(&others, process.usage.rss_bytes);
            }
        }
        processes.sort_by_key(|process| std::cmp::Reverse(process.usage.rss_bytes));

        Ok(Explanation {
            target: self.description.clone(),
            host: target::host_name(),
            time: Some(time),
            cgroup_advice: cgroup
                .as_ref()
                .and_then(|cgroup| advice::for_cgroup(cgroup, &watch.cgroup)),
            cgroup,
            processes,
            warnings: run.log.warnings(false),
            ..Explanation::default()
        })
    }
}

fn kernel_parts(holdings: Vec<Holding>) -> Vec<MachinePart> {
    let mut parts = parts_of(holdings);
    shorten(&mut parts);
    parts
}

fn is_empty(explanation: &Explanation) -> bool {
    explanation.processes.is_empty() && explanation.cgroup.is_none()
}

//! Finds the processes that come into a `--name` or a `--cgroup`, and those that leave it, by
//! looking again and again. Only the children of its members are heard of at once.

use super::family::farewell;
use crate::log::Log;
use crate::model::{Change, Notice, Process};
use crate::source::Observer;
use crate::source::reader::Reader;
use crate::target::{self, Selection};
use anyhow::Result;
use foldhash::HashSet;
use nix::errno::Errno;
use nix::unistd::Pid;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(100);
/// On a large machine the looks are rarer, and take one part in this many of the time.
const SHARE: u32 = 50;

pub struct Census {
    selection: Selection,
    next_look: Instant,
    /// The members that cannot be held.
    refused: HashSet<i32>,
    /// Those that the last look has taken in. Their loader may not have been done.
    newcomers: Vec<i32>,
}

impl Census {
    /// None for a selection that gets new members only by their birth.
    pub fn of(selection: &Selection) -> Option<Self> {
        selection.is_open().then(|| Self {
            selection: selection.clone(),
            next_look: Instant::now(),
            refused: HashSet::default(),
            newcomers: Vec::new(),
        })
    }

    /// Whether a member has left by the exec that it has just made.
    pub fn has_left_by_exec(&self, pid: i32) -> bool {
        matches!(&self.selection, Selection::Name(name) if !target::has_name(pid, name))
    }

    fn list(&self) -> HashSet<i32> {
        HashSet::from_iter(match &self.selection {
            Selection::Cgroup(path) => {
                target::cgroup_dir(path).map_or(Vec::new(), |dir| target::cgroup_members(&dir))
            }
            named => named.existing(),
        })
    }

    /// Those of the absent that have left and run on. A child that changes its name stays.
    fn leavers_among(&self, mut absent: Vec<Process>) -> Vec<Process> {
        if absent.is_empty() || matches!(self.selection, Selection::Name(_)) {
            return Vec::new();
        }
        // One list can miss a process that is moving between two cgroups below ours.
        let members = self.list();
        absent.retain(|it| !members.contains(&it.pid) && target::live_thread(it.pid, 0).is_some());
        absent
    }

    /// None unless a look is due.
    fn take(&mut self) -> Option<HashSet<i32>> {
        let start = Instant::now();
        if start < self.next_look {
            return None;
        }
        let members = self.list();
        self.refused.retain(|pid| members.contains(pid));
        self.next_look = start + PERIOD.max(SHARE * start.elapsed());
        Some(members)
    }
}

/// The tool's own helpers are its children, and run its program.
fn is_part_of_tool(pid: i32) -> bool {
    let own = std::process::id() as i32;
    let program = |pid| std::fs::read_link(target::proc_path(pid, "exe")).ok();
    let is_child = target::stat(pid).is_some_and(|stat| stat.ppid == own);
    pid == own || (is_child && program(pid) == program(own))
}

impl Reader {
    fn census(&mut self) -> Option<&mut Census> {
        self.lookout.as_mut()?.census.as_mut()
    }

    pub fn has_census(&mut self) -> bool {
        self.census().is_some()
    }

    pub fn begin_census(&mut self, log: &Log, observer: &mut dyn Observer) -> Result<()> {
        let what = "without BPF, a short process can come and go unseen";
        log.warn(format!("{what}, unless its parent is traced"));
        if let Some(allocators) = self.allocators_mut() {
            allocators.coverage.note_unwatched(what.into());
        }
        self.take_census(observer)
    }

    /// It does nothing with BPF, or if it has just been done.
    pub fn take_census(&mut self, observer: &mut dyn Observer) -> Result<()> {
        let is_over = self.stopped.is_some();
        let Some(census) = self.census().filter(|_| !is_over) else {
            return Ok(());
        };
        let Some(members) = census.take() else {
            return Ok(());
        };
        for pid in std::mem::take(&mut census.newcomers) {
            if let Some(space) = self.processes.get(pid).map(|it| it.space.id) {
                self.list_code_now(pid, space, false, observer)?;
            }
        }
        self.see_off(&members, observer)?;
        for pid in members {
            self.take_in(pid, observer)?;
        }
        self.look_at_changed_code(observer)
    }

    fn see_off(&mut self, members: &HashSet<i32>, observer: &mut dyn Observer) -> Result<()> {
        let absent = self
            .processes
            .live()
            .filter(|it| !members.contains(&it.pid));
        let has_ended =
            |it: &Process| nix::sys::signal::kill(Pid::from_raw(it.pid), None) == Err(Errno::ESRCH);
        let (ended, absent): (Vec<_>, Vec<_>) = absent.cloned().partition(has_ended);
        let leavers = self
            .census()
            .map_or(Vec::new(), |it| it.leavers_among(absent));
        if ended.is_empty() && leavers.is_empty() {
            return Ok(());
        }
        // The ptracer tells how each has ended, unless it has had to let that one go.
        self.catch_up(observer)?;
        let last_notice = |it: &Process| self.processes.get(it.pid).map(Process::exit_notice);
        let ends = ended
            .iter()
            .filter_map(last_notice)
            .map(|it| farewell(&it, Change::Exit(None)));
        let departures = leavers
            .iter()
            .filter_map(last_notice)
            .map(|it| farewell(&it, Change::Leave));
        let notices: Vec<Notice> = ends.chain(departures).flatten().collect();
        self.announce(notices, observer)
    }

    fn take_in(&mut self, pid: i32, observer: &mut dyn Observer) -> Result<()> {
        // Of a child that is held already, the ptracer's news is on its way.
        if self.processes.get(pid).is_some()
            || self.census().is_some_and(|it| it.refused.contains(&pid))
            || self.ptracing.holds(pid)
            || is_part_of_tool(pid)
        {
            return Ok(());
        }
        let held = self.ptracing.try_seize(pid, true);
        if target::live_thread(pid, 0).is_none() {
            return Ok(());
        }
        let Some(census) = self.census() else {
            return Ok(());
        };
        // It may have called exec since it was listed.
        if census.has_left_by_exec(pid) {
            if let Some(ptracer) = self.ptracing.ptracer() {
                ptracer.release(pid);
            }
            return Ok(());
        }
        let Err(error) = held else {
            census.newcomers.push(pid);
            return self.look_out_for(&[pid], observer);
        };
        census.refused.insert(pid);
        match self.allocators_mut() {
            Some(it) => (it.coverage).refuse(error, format!("process {pid} cannot be held"), false),
            None => Err(error),
        }
    }
}

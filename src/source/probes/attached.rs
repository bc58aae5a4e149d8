//! Keeps each traced process's probes in place, through exec and the exit of its threads.

use super::Unprobeable;
use super::neighbours::Neighbours;
use crate::bpf::{Hook, Program, Sites, Uprobes};
use crate::files::KeptFile;
use crate::log::Log;
use crate::objects::allocators::Plan;
use crate::source::cost::Costs;
use crate::source::links::{self, Closer, Handle, Point};
use crate::target::live_thread;
use crate::target::ptracer::Busy;
use anyhow::{Context, Result, bail};
use foldhash::HashMap;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::sync::{Arc, Weak};

/// The probes of one file in one process.
struct Attached {
    file: KeptFile,
    plan: Arc<Plan>,
    links: Vec<Handle>,
    /// What depends on the anchor thread.
    anchored: Vec<Handle>,
}

struct Process {
    /// The thread through which the kernel finds the address space.
    anchor: i32,
    files: HashMap<(u64, u64), Attached>,
}

/// A plan whose sites are in the map.
struct Loaded {
    /// It is kept, so that its address stays unique.
    plan: Arc<Plan>,
    first_site: u32,
    /// How many processes have its probes, and for how many the sites' costs were last worked out.
    processes: u32,
    costed_for: u32,
}

/// Probes that other threads are removing.
#[derive(Clone, Default)]
pub struct Removal(Weak<()>);

impl Removal {
    pub fn is_done(&self) -> bool {
        self.0.strong_count() == 0
    }
}

pub struct Probes {
    program: Rc<Program>,
    sites: Sites,
    plans: Vec<Loaded>,
    costs: Costs,
    processes: HashMap<i32, Process>,
    closer: Closer,
    /// That of the last process that has lost any.
    last_removal: Removal,
    neighbours: Neighbours,
    log: Log,
}

impl Probes {
    pub fn new(
        program: Rc<Program>,
        costs: Costs,
        closer: Closer,
        busy: Busy,
        log: &Log,
    ) -> Result<Self> {
        let sites = Sites::of(&program)?;
        Ok(Self {
            program,
            sites,
            plans: Vec::new(),
            costs,
            processes: HashMap::default(),
            closer,
            last_removal: Removal::default(),
            neighbours: Neighbours::new(busy),
            log: log.clone(),
        })
    }

    /// Returns whether the probes are new. They outlast exec, and fire again when the file is
    /// mapped again.
    pub fn attach(&mut self, pid: i32, file: KeptFile, plan: &Arc<Plan>) -> Result<bool> {
        let key = file
            .metadata()
            .map(|metadata| (metadata.dev(), metadata.ino()))?;
        let anchor = match self.processes.get(&pid) {
            Some(process) if process.files.contains_key(&key) => return Ok(false),
            Some(process) => process.anchor,
            None => live_thread(pid, 0).context("it has exited")?,
        };
        if let Some(neighbour) = self.neighbours.stuck_with(key.1) {
            bail!(Unprobeable::StuckNeighbour(neighbour));
        }
        let mut attached = Attached {
            file,
            plan: plan.clone(),
            links: Vec::new(),
            anchored: Vec::new(),
        };
        if self.program.uprobes != Uprobes::PerfEvents {
            attached.links = self.link(pid, pid, &attached)?;
        }
        attached.anchored = self.anchor(pid, anchor, &attached)?;
        self.processes
            .entry(pid)
            .or_insert(Process {
                anchor,
                files: HashMap::default(),
            })
            .files
            .insert(key, attached);
        self.count_process(plan, 1);
        Ok(true)
    }

    fn link(&mut self, pid: i32, thread: i32, attached: &Attached) -> Result<Vec<Handle>> {
        let index = self.load(&attached.plan)?;
        let sites = attached
            .plan
            .probes
            .iter()
            .zip(self.plans[index].first_site..);
        let points: Vec<Point> = sites
            .map(|(probe, site)| (probe.offset, (pid as u64) << 32 | u64::from(site)))
            .collect();
        links::link(&self.program, Hook::Call, thread, &attached.file, &points)
    }

    fn anchor(&mut self, pid: i32, thread: i32, attached: &Attached) -> Result<Vec<Handle>> {
        if self.program.uprobes == Uprobes::PerfEvents {
            return self.link(pid, thread, attached);
        }
        if thread == pid {
            return Ok(Vec::new());
        }
        let probes = attached.plan.probes.iter();
        probes
            .map(|probe| links::keep_breakpoint(thread, &attached.file, probe.offset))
            .collect()
    }

    /// Returns the plan's index.
    fn load(&mut self, plan: &Arc<Plan>) -> Result<usize> {
        if let Some(index) = self
            .plans
            .iter()
            .position(|known| Arc::ptr_eq(&known.plan, plan))
        {
            return Ok(index);
        }
        // A plan that is held only here is that of a file that has been released. The others are in
        // order of their sites.
        self.plans
            .retain(|loaded| Arc::strong_count(&loaded.plan) > 1);
        let mut index = 0;
        let mut first_site = 0;
        while let Some(next) = self.plans.get(index)
            && next.first_site < first_site + plan.probes.len() as u32
        {
            index += 1;
            first_site = next.first_site + next.plan.probes.len() as u32;
        }
        let loaded = Loaded {
            plan: plan.clone(),
            first_site,
            processes: 0,
            costed_for: 0,
        };
        self.write_sites(&loaded)?;
        self.plans.insert(index, loaded);
        Ok(index)
    }

    fn write_sites(&self, loaded: &Loaded) -> Result<()> {
        for (probe, index) in loaded.plan.probes.iter().zip(loaded.first_site..) {
            self.sites.set(
                index,
                &probe.site,
                self.costs.of(probe, loaded.processes.saturating_sub(1)),
            )?;
        }
        Ok(())
    }

    /// Each process that has a probe makes it dearer for all the others.
    fn count_process(&mut self, plan: &Arc<Plan>, change: i32) {
        let Ok(index) = self.load(plan) else { return };
        let loaded = &mut self.plans[index];
        loaded.processes = loaded.processes.saturating_add_signed(change);
        if loaded.processes.abs_diff(loaded.costed_for) > 4 + loaded.costed_for / 16 {
            loaded.costed_for = loaded.processes;
            let _ = self.write_sites(&self.plans[index]);
        }
    }

    /// Whether the kernel would have to wait for a stuck process to probe this file.
    pub fn is_blocked(&mut self, inode: u64) -> bool {
        self.neighbours.stuck_with(inode).is_some()
    }

    /// Whether new probes would have to wait for old ones to go. The kernel removes those that are
    /// perf events one at a time, each after a grace period, and places none meanwhile.
    pub fn is_congested(&self) -> bool {
        self.program.uprobes == Uprobes::PerfEvents && !self.last_removal.is_done()
    }

    pub fn has(&self, pid: i32) -> bool {
        self.processes.contains_key(&pid)
    }

    pub fn is_anchor(&self, pid: i32, tid: i32) -> bool {
        self.processes
            .get(&pid)
            .is_some_and(|process| process.anchor == tid)
    }

    /// Whether calls are missed between the anchor's exit and `move_anchor`.
    pub fn die_with_anchor(&self) -> bool {
        self.program.uprobes == Uprobes::PerfEvents
    }

    pub fn move_anchor(&mut self, pid: i32) -> Result<()> {
        let Some(mut process) = self.processes.remove(&pid) else {
            return Ok(());
        };
        let moved = self.anchor_anew(pid, &mut process);
        self.processes.insert(pid, process);
        moved
    }

    fn anchor_anew(&mut self, pid: i32, process: &mut Process) -> Result<()> {
        let Some(next) = live_thread(pid, process.anchor) else {
            return Ok(());
        };
        process.anchor = next;
        for attached in process.files.values_mut() {
            let fresh = self.anchor(pid, next, attached)?;
            self.closer
                .close(std::mem::replace(&mut attached.anchored, fresh));
        }
        Ok(())
    }

    /// After an exec by another thread than the first, the old links would still run the
    /// program but place no breakpoints, so they are closed before new ones are made.
    pub fn detach_now(&mut self, pid: i32) {
        Closer::new().close(self.take(pid));
    }

    pub fn detach(&mut self, pid: i32) -> Removal {
        let token = Arc::new(());
        // The fields of a tuple are dropped in order.
        let with_token = |handle| Box::new((handle, token.clone())) as Handle;
        let handles: Vec<Handle> = self.take(pid).into_iter().map(with_token).collect();
        let removal = Removal(Arc::downgrade(&token));
        if !handles.is_empty() {
            self.last_removal = removal.clone();
        }
        self.closer.close(handles);
        removal
    }

    pub fn detach_all(&mut self) -> Vec<(i32, Removal)> {
        self.neighbours.forget();
        let pids: Vec<i32> = self.processes.keys().copied().collect();
        pids.into_iter()
            .map(|pid| (pid, self.detach(pid)))
            .collect()
    }

    fn take(&mut self, pid: i32) -> Vec<Handle> {
        let mut handles = Vec::new();
        let Some(process) = self.processes.remove(&pid) else {
            return handles;
        };
        for ((_, inode), attached) in process.files {
            if let Some(neighbour) = self.neighbours.put_off_removal(inode) {
                self.log.warn(format!(
                    "the probes stay, unused, until a stuck thread of process {neighbour} has \
                     unlocked its memory map; a child process of the tool then removes them"
                ));
            }
            self.count_process(&attached.plan, -1);
            handles.extend(attached.links.into_iter().chain(attached.anchored));
        }
        handles
    }
}

impl Drop for Probes {
    fn drop(&mut self) {
        self.detach_all();
    }
}

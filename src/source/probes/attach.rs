//! Keeps each traced process's probes in place, through exec and the exit of its threads.

use super::cost::Costs;
use super::links::{self, Closer, Handle, Point};
use crate::objects::allocators::Plan;
use crate::source::bpf::{Program, Sites, Uprobes};
use crate::target::live_thread;
use anyhow::{Context, Result};
use foldhash::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::sync::Arc;

/// The probes of one file in one process.
struct Attached {
    file: File,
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

pub struct Probes {
    program: Rc<Program>,
    sites: Sites,
    /// Where each plan's sites begin in the map. The plans are kept, so their addresses are unique.
    first_site: Vec<(Arc<Plan>, u32)>,
    costs: Costs,
    processes: HashMap<i32, Process>,
    closer: Closer,
}

impl Probes {
    pub fn new(program: Rc<Program>) -> Result<Self> {
        let costs = Costs::measure(&program).unwrap_or_default();
        let sites = Sites::of(&program)?;
        Ok(Self { program, sites, first_site: Vec::new(), costs, processes: HashMap::default(), closer: Closer::new() })
    }

    /// Returns whether the probes are new. They outlast exec, and fire again when the file is mapped again.
    pub fn attach(&mut self, pid: i32, file: File, plan: &Arc<Plan>) -> Result<bool> {
        let key = file.metadata().map(|metadata| (metadata.dev(), metadata.ino()))?;
        let anchor = match self.processes.get(&pid) {
            Some(process) if process.files.contains_key(&key) => return Ok(false),
            Some(process) => process.anchor,
            None => live_thread(pid, 0).context("it has exited")?,
        };
        let mut attached = Attached { file, plan: plan.clone(), links: Vec::new(), anchored: Vec::new() };
        if self.program.uprobes != Uprobes::PerfEvents {
            attached.links = self.link(pid, pid, &attached)?;
        }
        attached.anchored = self.anchor(pid, anchor, &attached)?;
        self.processes.entry(pid).or_insert(Process { anchor, files: HashMap::default() }).files.insert(key, attached);
        Ok(true)
    }

    fn link(&mut self, pid: i32, thread: i32, attached: &Attached) -> Result<Vec<Handle>> {
        let first = self.first_site(&attached.plan)?;
        let (mut plain, mut paired): (Vec<Point>, Vec<Point>) = Default::default();
        for (probe, index) in attached.plan.probes.iter().zip(first..) {
            let point = (probe.offset as usize, (pid as u64) << 32 | u64::from(index));
            if probe.with_return {
                paired.push(point);
            } else {
                plain.push(point);
            }
        }
        links::attach(&self.program, thread, &attached.file, &plain, &paired)
    }

    fn anchor(&mut self, pid: i32, thread: i32, attached: &Attached) -> Result<Vec<Handle>> {
        if self.program.uprobes == Uprobes::PerfEvents {
            return self.link(pid, thread, attached);
        }
        if thread == pid {
            return Ok(Vec::new());
        }
        let probes = attached.plan.probes.iter();
        probes.map(|probe| links::keep_breakpoint(thread, &attached.file, probe.offset as usize)).collect()
    }

    fn first_site(&mut self, plan: &Arc<Plan>) -> Result<u32> {
        if let Some((_, first)) = self.first_site.iter().find(|(known, _)| Arc::ptr_eq(known, plan)) {
            return Ok(*first);
        }
        let first = self.first_site.last().map_or(0, |(last, first)| first + last.probes.len() as u32);
        for (probe, index) in plan.probes.iter().zip(first..) {
            self.sites.set(index, &probe.site, self.costs.of(probe))?;
        }
        self.first_site.push((plan.clone(), first));
        Ok(first)
    }

    pub fn has(&self, pid: i32) -> bool {
        self.processes.contains_key(&pid)
    }

    pub fn is_anchor(&self, pid: i32, tid: i32) -> bool {
        self.processes.get(&pid).is_some_and(|process| process.anchor == tid)
    }

    /// Whether calls are missed between the anchor's exit and `move_anchor`.
    pub fn die_with_anchor(&self) -> bool {
        self.program.uprobes == Uprobes::PerfEvents
    }

    pub fn move_anchor(&mut self, pid: i32) -> Result<()> {
        let Some(mut process) = self.processes.remove(&pid) else { return Ok(()) };
        let moved = self.anchor_anew(pid, &mut process);
        self.processes.insert(pid, process);
        moved
    }

    fn anchor_anew(&mut self, pid: i32, process: &mut Process) -> Result<()> {
        let Some(next) = live_thread(pid, process.anchor) else { return Ok(()) };
        process.anchor = next;
        for attached in process.files.values_mut() {
            let fresh = self.anchor(pid, next, attached)?;
            self.closer.close(std::mem::replace(&mut attached.anchored, fresh));
        }
        Ok(())
    }

    /// After an exec by another thread than the first, the old links would still run the
    /// program but place no breakpoints, so they are closed before new ones are made.
    pub fn detach_now(&mut self, pid: i32) {
        Closer::new().close(self.take(pid));
    }

    pub fn detach(&mut self, pid: i32) {
        let handles = self.take(pid);
        self.closer.close(handles);
    }

    pub fn detach_all(&mut self) {
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            self.detach(pid);
        }
    }

    fn take(&mut self, pid: i32) -> Vec<Handle> {
        let files = self.processes.remove(&pid).into_iter().flat_map(|process| process.files.into_values());
        files.flat_map(|attached| attached.links.into_iter().chain(attached.anchored)).collect()
    }
}

impl Drop for Probes {
    fn drop(&mut self) {
        self.detach_all();
    }
}

//! Keeps a process held until it has been searched for copies of our breakpoints.
//!
//! That is the ptracer's work, so that it is done even if the tool is killed. A search can be long,
//! so it has a thread of its own. Only the ptracer's first thread may change a process, so the
//! search leaves its edits to that one.

use super::Server;
use crate::sync::{lock, set_thread_priority, spawn};
use crate::target::ptracer::copies::Sweep;
use crate::target::ptracer::{Edit, patching};
use foldhash::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How often a sweep is looked after.
pub const PERIOD: Duration = Duration::from_millis(1);
/// A sweep may take as long as its process's size needs. But one that has read nothing for this
/// long is stuck.
const LONGEST_STANDSTILL: Duration = Duration::from_secs(10);
/// How long the kernel gets to remove a dead tool's probes. Those of another run stay for good.
const LONGEST_REMOVAL: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    /// The process is to be released afterwards.
    Release,
    /// The same for a child that is not followed. It waits for its sweep, if that is short.
    Birth,
    EndOfTrace,
    /// The probes may still be in.
    DeathOfTool,
}

/// The sweeps that one thread does, in turn.
struct Batch {
    start: Instant,
    occasion: Occasion,
    /// Which process it has read last, and when.
    progress: Mutex<(i32, Instant)>,
}

enum Request {
    /// The sender is dropped when the edits have been made.
    Edit(Vec<Edit>, Sender<()>),
    End,
}

pub struct Sweeps {
    /// By process.
    pending: HashMap<i32, Arc<Batch>>,
    requests: Receiver<(i32, Arc<Batch>, Request)>,
    sender: Sender<(i32, Arc<Batch>, Request)>,
}

impl Sweeps {
    pub fn new() -> Self {
        let (sender, requests) = channel();
        Self {
            pending: HashMap::default(),
            requests,
            sender,
        }
    }

    fn start(&mut self, sweeps: Vec<Sweep>, occasion: Occasion) {
        let Some(first) = sweeps.first() else {
            return;
        };
        let start = Instant::now();
        let batch = Arc::new(Batch {
            start,
            occasion,
            progress: (first.pid, start).into(),
        });
        self.pending
            .extend(sweeps.iter().map(|it| (it.pid, batch.clone())));
        let sender = self.sender.clone();
        // Without the thread, the sweeps count as stuck.
        let _ = spawn("memtap-sweep", move || {
            set_thread_priority(0);
            for sweep in sweeps {
                let pid = sweep.pid;
                run(sweep, &batch, |it| {
                    drop(sender.send((pid, batch.clone(), it)))
                });
            }
        });
    }
}

fn run(mut sweep: Sweep, batch: &Batch, ask: impl Fn(Request)) {
    let pid = sweep.pid;
    let note_progress = || *lock(&batch.progress) = (pid, Instant::now());
    note_progress();
    while batch.occasion == Occasion::DeathOfTool
        && batch.start.elapsed() < LONGEST_REMOVAL
        && sweep.has_probes()
    {
        std::thread::sleep(5 * PERIOD);
    }
    let edit = |edits: Vec<Edit>| {
        if !edits.is_empty() {
            let (unfinished, end) = channel();
            ask(Request::Edit(edits, unfinished));
            let _ = end.recv();
        }
    };
    // It fails only for a process that has gone, or is stuck.
    let _ = sweep.run(edit, note_progress);
    ask(Request::End);
}

impl Server {
    pub(super) fn has_sweeps(&self) -> bool {
        !self.sweeps.pending.is_empty() || !self.tracees.sweeps_of_children.is_empty()
    }

    pub(super) fn release_after_sweep(&mut self, pid: i32) {
        match self.tracees.sweep_of(pid) {
            Some(sweep) => self.sweeps.start(vec![sweep], Occasion::Release),
            None => self.tracees.release(pid),
        }
    }

    /// For a process that is to stay held after all.
    pub(super) fn cancel_sweep(&mut self, pid: i32) {
        self.tracees.sweeps_of_children.retain(|it| it.pid != pid);
        self.sweeps.pending.remove(&pid);
        self.tracees.let_child_run(pid);
    }

    /// An edit waits for its process to stop, so do not call this from within another wait.
    pub(super) fn tend_sweeps(&mut self) {
        for sweep in std::mem::take(&mut self.tracees.sweeps_of_children) {
            self.sweeps.start(vec![sweep], Occasion::Birth);
        }
        while let Ok((pid, batch, request)) = self.sweeps.requests.try_recv() {
            let is_wanted =
                (self.sweeps.pending.get(&pid)).is_some_and(|it| Arc::ptr_eq(it, &batch));
            match request {
                _ if !is_wanted => {}
                Request::Edit(edits, _unfinished) if self.tracees.awaits_sweep(pid) => {
                    let _ = patching::edit(&[pid], &edits);
                }
                Request::Edit(edits, _unfinished) => drop(self.edit(pid, None, &edits)),
                Request::End => self.end_sweep(pid),
            }
        }
        for (pid, batch) in self.sweeps.pending.clone() {
            if batch.start.elapsed() > self.patience {
                self.tracees.let_child_run_held(pid);
            }
            match *lock(&batch.progress) {
                (_, at) if at.elapsed() < LONGEST_STANDSTILL => {}
                (stuck, _) if stuck == pid => self.end_sweep(pid),
                // `sweep_all` puts it into a new batch.
                _ => drop(self.sweeps.pending.remove(&pid)),
            }
        }
    }

    fn end_sweep(&mut self, pid: i32) {
        self.tracees.note_swept(pid);
        let occasion = self.sweeps.pending.remove(&pid).map(|it| it.occasion);
        if matches!(occasion, Some(Occasion::Release | Occasion::Birth)) {
            self.tracees.release(pid);
            self.tracees.let_child_run(pid);
        }
    }

    /// Sweeps every process, with those that are born meanwhile. Returns whether that was done in
    /// time.
    pub(super) fn sweep_all(&mut self, longest: Duration) -> bool {
        let occasion = match self.tool {
            Some(_) => Occasion::EndOfTrace,
            None => Occasion::DeathOfTool,
        };
        let start = Instant::now();
        while start.elapsed() < longest {
            let pids = self.tracees.unswept();
            let new = pids.filter(|pid| !self.sweeps.pending.contains_key(pid));
            let new = new.filter_map(|pid| self.tracees.sweep_of(pid)).collect();
            self.sweeps.start(new, occasion);
            if !self.has_sweeps() {
                return true;
            }
            self.give_up_on_tool();
            self.serve_until(PERIOD, |_| false);
            self.tend_sweeps();
        }
        false
    }
}

//! The account of which allocators have been found, and of what was missed.

use super::look::Look;
use crate::bpf::Program;
use crate::log::Log;
use crate::model::{Losses, ProcessTable, SpaceId};
use crate::objects::Object;
use crate::objects::allocators::{Gap, Policy};
use crate::target::{self, ptracer::Missed};
use crate::text::from_bytes;
use anyhow::{Result, anyhow, bail, ensure};
use foldhash::{HashMap, HashSet};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub struct Coverage {
    /// Of collected heaps. A short program can end before its runtime is seen to be ready.
    pub unread_profiles: u64,
    /// False with `--no-hold`.
    may_hold: bool,
    program: Rc<Program>,
    log: Log,
    /// The files that have been probed, and have not been released since.
    found: Vec<Arc<Object>>,
    has_found_any: bool,
    /// The titles of the collected heaps whose runtimes' profiles are read.
    profiles: BTreeSet<&'static str>,
    /// The user's own functions, all of which must be found.
    wanted: Vec<String>,
    /// The live processes in whose current program an allocator has been found.
    with_allocator: HashSet<i32>,
    /// When each live process last got probes, on the monotonic clock.
    last_probed: HashMap<i32, Duration>,
    /// The processes that ran for a while with no probes. A PID stays for some time after its
    /// process.
    late: HashSet<i32>,
    late_count: u64,
    /// Whether any was late because the ptracer could not wait for the tool.
    has_missed: bool,
    /// Whether any could not even be looked at, and so may have an allocator that is not known.
    has_skipped: bool,
    unwatched: Vec<String>,
    /// The spaces whose probes were taken away for good.
    left_alone: HashSet<SpaceId>,
}

impl Coverage {
    pub fn new(program: Rc<Program>, policy: &Policy, may_hold: bool, log: &Log) -> Self {
        Self {
            unread_profiles: 0,
            may_hold,
            program,
            log: log.clone(),
            found: Vec::new(),
            has_found_any: false,
            profiles: BTreeSet::new(),
            wanted: policy
                .catalog
                .own
                .iter()
                .map(|function| function.name.clone())
                .collect(),
            with_allocator: HashSet::default(),
            last_probed: HashMap::default(),
            late: HashSet::default(),
            late_count: 0,
            has_missed: false,
            has_skipped: false,
            unwatched: Vec::new(),
            left_alone: HashSet::default(),
        }
    }

    /// A process has been forked, or has come into the selection.
    pub fn started(&mut self, pid: i32, held: bool) {
        self.late.remove(&pid);
        if !held && self.program.is_tracing() {
            self.joined_late(pid);
        }
    }

    pub fn executed(&mut self, pid: i32, is_new: bool) {
        self.with_allocator.remove(&pid);
        if is_new {
            self.late.remove(&pid);
        }
    }

    pub fn is_late(&self, pid: i32) -> bool {
        self.late.contains(&pid)
    }

    pub fn joined_late(&mut self, pid: i32) {
        if self.late.insert(pid) {
            self.late_count += 1;
        }
    }

    /// Of a process that is gone, nobody can tell whether it needed probes while it went on.
    pub fn missed(&mut self, missed: &Missed, is_live: bool) {
        let was_probed_since = self
            .last_probed
            .get(&missed.pid)
            .is_some_and(|&time| time >= missed.since);
        if missed.is_loss || was_probed_since || !is_live {
            self.has_missed = true;
            self.joined_late(missed.pid);
        }
    }

    /// Calls were missed for a while, in a process that had not been late.
    pub fn note_interruption(&mut self) {
        self.late_count += 1;
    }

    pub fn note_has_allocator(&mut self, pid: i32) {
        self.with_allocator.insert(pid);
    }

    /// Such a process need have no other allocator.
    pub fn note_profile(&mut self, pid: i32, title: &'static str) {
        self.note_has_allocator(pid);
        self.profiles.insert(title);
    }

    /// Returns whether the file is new to the trace.
    pub fn note_found(&mut self, pid: i32, object: &Arc<Object>) -> bool {
        if object.plan.allocator.is_some() {
            self.note_has_allocator(pid);
        }
        if self.found.iter().any(|known| Arc::ptr_eq(known, object)) {
            return false;
        }
        for name in &object.plan.passed_on {
            self.log.detail(&format!(
                "{}: {name} passes its calls on",
                from_bytes(&object.path)
            ));
        }
        self.found.push(object.clone());
        self.has_found_any = true;
        true
    }

    /// Whether the file has functions to probe or to patch. It also says what stands in the way of
    /// any.
    pub fn is_worth_capturing(&mut self, look: &Look<'_>, object: &Arc<Object>) -> Result<bool> {
        self.note_gaps(look.process.pid, object);
        let Some(ambiguity) = &object.plan.ambiguity else {
            return Ok(!object.plan.probes.is_empty());
        };
        let what = format!("{} is not probed", from_bytes(&object.path));
        self.refuse(anyhow!("{ambiguity}"), what, self.is_first(look))?;
        Ok(false)
    }

    /// Whether it is a started command that has not run yet.
    pub fn is_first(&self, look: &Look<'_>) -> bool {
        look.held && !self.has_found_any
    }

    /// Says what the file has that cannot be probed.
    pub fn note_gaps(&mut self, pid: i32, object: &Arc<Object>) {
        for Gap { what, advice } in &object.plan.gaps {
            let what = format!("{what} in {} is not watched", from_bytes(&object.path));
            self.log.warn(format!("{what}: {advice}"));
            self.note_unwatched(what);
        }
        if !object.plan.gaps.is_empty() && object.plan.probes.is_empty() {
            self.note_found(pid, object);
        }
    }

    /// For a process whose files have all been looked at.
    pub fn expect_allocator(&mut self, pid: i32, comm: &str) {
        if !self.with_allocator.contains(&pid) {
            let what = format!("no allocator was found in {comm}");
            self.log.warn(format!(
                "{what}, so nothing is counted for it; if it is stripped, give --debug-dir its \
                 debug file, or else try malloc-stacks --source faults"
            ));
            self.note_unwatched(what);
        }
    }

    /// The process has run a copy of a probed function's code, which has been repaired.
    pub fn note_copied(&mut self, pid: i32) {
        let what = format!("process {pid} runs a copy of its allocator's code");
        self.log.warn(format!(
            "{what}, as a library that hooks it does, and those calls are not counted; try \
             `malloc-stacks --source faults`"
        ));
        self.note_unwatched(what);
    }

    pub fn note_skipped(&mut self, pid: i32) {
        self.has_skipped = true;
        self.note_unwatched(format!("process {pid} was stuck"));
    }

    pub fn note_left_alone(&mut self, space: SpaceId) {
        self.left_alone.insert(space);
    }

    /// The kernel takes a while to remove probes. What they send meanwhile must not count, since
    /// the blocks would be seen and their frees would not.
    pub fn is_left_alone(&self, space: SpaceId) -> bool {
        self.left_alone.contains(&space)
    }

    pub fn forget_space(&mut self, space: SpaceId) {
        self.left_alone.remove(&space);
    }

    /// Keeps a gate from passing. The caller gives the warning.
    pub fn note_unwatched(&mut self, what: String) {
        if !self.unwatched.contains(&what) && self.unwatched.len() < 100 {
            self.unwatched.push(what);
        }
    }

    /// Before anything has been gathered, it is better not to start. Later, the trace goes on
    /// without that process.
    pub fn refuse(&mut self, error: anyhow::Error, what: String, is_first: bool) -> Result<()> {
        if !self.program.is_tracing() || is_first {
            return Err(error);
        }
        self.log.warn(format!("{error:#}"));
        self.note_unwatched(what);
        Ok(())
    }

    pub fn has_allocator(&self, pid: i32) -> bool {
        self.with_allocator.contains(&pid)
    }

    /// The process has got probes, or the stub.
    pub fn note_captured(&mut self, look: &Look<'_>) {
        let pid = look.process.pid;
        self.last_probed.insert(pid, target::monotonic_time());
        self.log.detail(&format!("process {pid} is probed"));
        if !look.held && self.program.is_tracing() {
            self.joined_late(pid);
        }
    }

    pub fn forget(&mut self, pid: i32) {
        self.last_probed.remove(&pid);
        self.with_allocator.remove(&pid);
    }

    /// Lets go of these files, and of what it knows of processes that are gone.
    pub fn release(&mut self, released: &[Arc<Object>], processes: &ProcessTable) {
        self.found
            .retain(|object| !released.iter().any(|gone| Arc::ptr_eq(gone, object)));
        self.late.retain(|&pid| processes.get(pid).is_some());
    }

    /// Names the allocators and their files. If `certain`, finding none is an error.
    pub fn describe(&self, certain: bool) -> Result<String> {
        let certain = certain && !self.has_skipped;
        let missing = self.wanted.iter().find(|name| {
            !self
                .found
                .iter()
                .any(|object| object.plan.own.contains(name))
        });
        if certain && let Some(name) = missing {
            bail!(
                "the target has no function {name}; give --allocator the name as `nm` or `nm -C` \
                 prints it"
            );
        }
        let mut named: Vec<_> = self
            .found
            .iter()
            .filter_map(|object| Some((object.plan.allocator?, from_bytes(&object.path))))
            .collect();
        named.sort();
        ensure!(
            !named.is_empty() || !self.profiles.is_empty() || !certain,
            "no allocator was found in the target; it may be 32-bit, static and stripped with no \
             debug file, or have a runtime with its own heap. `malloc-stacks` with \
             its default source, or with --source faults, needs none"
        );
        let list: Vec<String> = named
            .iter()
            .map(|((_, family), path)| format!("{family} in {path}"))
            .chain(
                self.profiles
                    .iter()
                    .map(|title| format!("{title}, by its own samples")),
            )
            .collect();
        Ok(if list.is_empty() {
            "each process's allocator, once it is seen".into()
        } else {
            list.join(", ")
        })
    }

    pub fn add_losses(&self, losses: &mut Losses) {
        losses.late = self.late_count;
        losses.unwatched.clone_from(&self.unwatched);
        if self.unread_profiles > 0 {
            let what = "a process has had a collected heap for too short a time to be watched";
            losses
                .warnings
                .push(format!("{what}, so its objects are missing"));
            losses.unwatched.push(what.into());
        }
        let what = "freed a whole heap, as mi_heap_destroy does; the blocks that were in it stay in the \
             report";
        losses.tally(self.program.wholesale_releases(), Some("call"), what);
        let cure = if self.has_missed {
            "the tool was stopped or too slow, and a held process waits for it no longer than \
             --max-hold"
        } else if !self.may_hold {
            "with --no-hold, a new process does not wait for its probes"
        } else {
            "a process waits for its probes only if its parent is held, as with -c and --follow"
        };
        let what = format!("joined late, so some allocator calls were not seen; {cure}");
        losses.tally(self.late_count, Some("process"), &what);
    }
}

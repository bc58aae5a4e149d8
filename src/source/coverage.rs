//! Probes or patches the allocators as they are found, and keeps count of what was missed.

use super::bpf::Hook;
use super::claims::Claim;
use super::cost::Costs;
use super::guards::Guard;
use super::links::Closer;
use super::loader::Loader;
use super::probes::Probes;
use super::retries::Retries;
use super::stub::{self, Allocator, StubOptions, Stubs};
use crate::arch::{self, Code};
use crate::log::Log;
use crate::model::{Loss, Losses, Process, ProcessTable};
use crate::objects::Object;
use crate::objects::allocators::{Gap, Policy};
use crate::source::Holding;
use crate::source::bpf::Program;
use crate::source::holding::Holds;
use crate::target::hold::{Failure, Missed};
use crate::target::{self, Mapping, ProgramId};
use crate::text::from_bytes;
use anyhow::{Result, anyhow, bail, ensure};
use foldhash::{HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub struct Coverage {
    pub probes: Probes,
    /// With these, no allocator is probed.
    pub stubs: Option<Stubs>,
    /// The allocators that have been found in the process in hand, and are to be patched together.
    to_patch: Vec<Allocator>,
    /// The program that the process in hand ran when the look at it began.
    program_in_hand: ProgramId,
    pub retries: Retries,
    /// By process. These are dropped after the probes and the stubs.
    claims: HashMap<i32, Claim>,
    guards: HashMap<i32, Guard>,
    holds: Rc<Holds>,
    program: Rc<Program>,
    log: Log,
    /// The files that have been probed, and have not been released since.
    found: Vec<Arc<Object>>,
    has_found_any: bool,
    /// The user's own functions, all of which must be found.
    wanted: Vec<String>,
    /// The live processes in whose current program an allocator has been found.
    with_allocator: HashSet<i32>,
    /// When each live process last got probes, on the monotonic clock.
    last_probed: HashMap<i32, Duration>,
    /// The processes that ran for a while with no probes. A PID stays for some time after its process.
    late: HashSet<i32>,
    late_count: u64,
    /// Whether any was late because the holder could not wait for the tool.
    has_missed: bool,
    unwatched: Vec<String>,
}

/// A process's mapping of a file's code.
pub struct Mapped<'a> {
    pub file: File,
    pub mapping: &'a Mapping,
    /// As against a library.
    pub is_program: bool,
}

impl Coverage {
    pub fn new(
        program: Rc<Program>,
        holds: Rc<Holds>,
        policy: &Policy,
        stub: Option<StubOptions>,
        log: &Log,
    ) -> Result<Self> {
        let (mut closer, hook) = (Closer::new(), if stub.is_some() { Hook::Stub } else { Hook::Call });
        // If probes do not work at all, the first real one says why.
        let costs = Costs::measure(&program, hook, &mut closer).unwrap_or_default();
        let stubs = stub.map(|options| Stubs::new(options, costs.of_stub(), program.clone(), holds.clone(), log));
        Ok(Self {
            probes: Probes::new(program.clone(), costs, closer)?,
            stubs: stubs.transpose()?,
            to_patch: Vec::new(),
            program_in_hand: ProgramId::default(),
            retries: Retries::default(),
            claims: HashMap::default(),
            guards: HashMap::default(),
            holds,
            program,
            log: log.clone(),
            found: Vec::new(),
            has_found_any: false,
            wanted: policy.catalog.own.iter().map(|function| function.name.clone()).collect(),
            with_allocator: HashSet::default(),
            last_probed: HashMap::default(),
            late: HashSet::default(),
            late_count: 0,
            has_missed: false,
            unwatched: Vec::new(),
        })
    }

    /// A process has been forked, or has come into the selection.
    pub fn started(&mut self, pid: i32, held: bool) {
        self.late.remove(&pid);
        if !held && self.program.is_tracing() {
            self.joined_late(pid);
        }
    }

    pub fn executed(&mut self, pid: i32, is_new: bool, by_other_thread: bool) {
        self.with_allocator.remove(&pid);
        self.guards.remove(&pid);
        if is_new {
            self.late.remove(&pid);
        }
        if by_other_thread {
            self.probes.detach_now(pid);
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
        let was_probed_since = self.last_probed.get(&missed.pid).is_some_and(|&time| time >= missed.since);
        if missed.at_birth || was_probed_since || !is_live {
            self.has_missed = true;
            self.joined_late(missed.pid);
        }
    }

    fn note_found(&mut self, pid: i32, object: &Arc<Object>) {
        if object.plan.allocator.is_some() {
            self.with_allocator.insert(pid);
        }
        if !self.found.iter().any(|known| Arc::ptr_eq(known, object)) {
            let path = from_bytes(&object.path);
            if self.stubs.is_none() {
                for probe in &object.plan.probes {
                    self.log.detail(&format!("{path}: {probe}"));
                }
            }
            for name in &object.plan.passed_on {
                self.log.detail(&format!("{path}: {name} passes its calls on"));
            }
            for patch in &object.plan.patches {
                for Code { address, .. } in patch.prologue.replaced() {
                    self.log.detail(&format!("{path}: {} is patched at {address:#x}", patch.name));
                }
                for Code { address, .. } in patch.prologue.padding() {
                    self.log.detail(&format!("{path}: {} has a relay at {address:#x}", patch.name));
                }
            }
            self.found.push(object.clone());
            self.has_found_any = true;
        }
    }

    /// The process runs a copy of the code at these offsets in the file, and a probe works only in the file's own.
    /// `start` is where the file would begin.
    pub fn moved(&mut self, pid: i32, object: &Arc<Object>, offsets: Range<u64>, start: u64) {
        self.note_gaps(pid, object);
        if self.stubs.is_some() {
            return self.queue_for_patching(pid, object, start);
        }
        if !object.plan.probes.iter().any(|probe| offsets.contains(&probe.offset)) {
            return;
        }
        self.note_found(pid, object);
        let what = format!("the allocator in {} cannot be probed", from_bytes(&object.path));
        self.log.warn(format!(
            "{what}, because the program has moved its code to other memory, as for huge pages; its calls are not \
             counted from then on; use --in-process, or turn that off in the program"
        ));
        self.note_unwatched(what);
    }

    /// Says what the file has that cannot be probed.
    fn note_gaps(&mut self, pid: i32, object: &Arc<Object>) {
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
                "{what}, so nothing is counted for it; if it is stripped, give --debug-dir its debug file, or else try \
                 malloc-stacks --source faults"
            ));
            self.note_unwatched(what);
        }
    }

    /// Keeps a gate from passing. The caller gives the warning.
    pub fn note_unwatched(&mut self, what: String) {
        if !self.unwatched.contains(&what) && self.unwatched.len() < 100 {
            self.unwatched.push(what);
        }
    }

    /// Before anything has been gathered, it is better not to start. Later, the trace goes on without that process.
    fn refuse(&mut self, error: anyhow::Error, what: String, is_first: bool) -> Result<()> {
        if !self.program.is_tracing() || is_first {
            return Err(error);
        }
        self.log.warn(format!("{error:#}"));
        self.note_unwatched(what);
        Ok(())
    }

    /// Call it before the process's mappings are read.
    pub fn begin_look(&mut self, pid: i32) {
        self.program_in_hand = ProgramId::of(pid);
    }

    /// If so, whatever has failed may have failed for that.
    fn has_executed(&self, pid: i32) -> bool {
        ProgramId::of(pid) != self.program_in_hand
    }

    /// False if another tool's stub would lead its calls past our probes, or the other way round.
    pub fn can_trace(&mut self, pid: i32, tid: i32, mappings: &[Mapping]) -> Result<bool> {
        let claim = self.claims.remove(&pid).map_or_else(|| Claim::take(pid, self.stubs.is_some()), Ok);
        let error = match claim {
            Ok(claim) if self.stubs.is_some() || !stub::is_patched(tid, mappings) => {
                self.claims.insert(pid, claim);
                return Ok(true);
            }
            Ok(_) => patched_by_another(pid),
            Err(error) => error,
        };
        self.refuse(error, format!("process {pid} is in the hands of another trace"), false)?;
        Ok(false)
    }

    /// `start` is the address at which the file would begin, if all of it were mapped as its code is.
    fn queue_for_patching(&mut self, pid: i32, object: &Arc<Object>, start: u64) {
        let (Some(image), Some(probe)) = (&object.image, object.plan.probes.first()) else { return };
        let Some(address) = image.address_of(probe.offset) else { return };
        let bias = start.wrapping_add(probe.offset).wrapping_sub(address);
        let has_work = !object.plan.patches.is_empty() || !object.plan.unpatchable.is_empty();
        if has_work && !self.to_patch.iter().any(|known| Arc::ptr_eq(&known.object, object)) {
            self.to_patch.push(Allocator::new(object.clone(), bias));
        }
        self.note_found(pid, object);
    }

    /// Puts the stub in front of the allocators that have just been found in the process.
    pub fn patch(&mut self, process: &Process, tid: i32, loader: &mut Loader, held: bool) -> Result<()> {
        let (pid, allocators) = (process.pid, std::mem::take(&mut self.to_patch));
        // A vfork child runs in its parent's memory, which has been dealt with.
        let (Some(stubs), false, true) = (&mut self.stubs, allocators.is_empty(), process.space.pid == pid) else {
            return Ok(());
        };
        let is_first = held && stubs.is_unused();
        match stubs.install(process, self.program_in_hand, tid, allocators, loader) {
            Ok(true) => self.note_probed(pid, held),
            Ok(false) => {}
            Err(_) if target::live_thread(pid, 0).is_none() => self.joined_late(pid),
            Err(_) if self.has_executed(pid) => return self.try_later(pid, &Failure::Executed),
            Err(error) => {
                if let Some(failure @ (Failure::Stuck | Failure::Executed)) = error.downcast_ref() {
                    return self.try_later(pid, failure);
                }
                let error = anyhow!("cannot put the stub into process {pid}: {error:#}");
                self.refuse(error, format!("the stub is not in process {pid}"), is_first)?;
            }
        }
        self.retries.remove(pid);
        Ok(())
    }

    /// Before tracing begins nothing is lost yet, and `warn_of_skipped` tells of those that are left then.
    fn try_later(&mut self, pid: i32, failure: &Failure) -> Result<()> {
        self.retries.add(pid, failure.to_string());
        match failure {
            _ if !self.program.is_tracing() => {}
            Failure::Executed => self.joined_late(pid),
            _ => self.note_skipped(pid, &failure.to_string()),
        }
        Ok(())
    }

    pub fn warn_of_skipped(&mut self) {
        for (pid, cause) in self.retries.causes() {
            self.note_skipped(pid, &cause);
        }
    }

    fn note_skipped(&mut self, pid: i32, cause: &str) {
        self.log.warn(format!("process {pid} is skipped for now, and gets the stub once it can: {cause}"));
        self.note_unwatched(format!("process {pid} was without the stub"));
    }

    pub fn has_allocator(&self, pid: i32) -> bool {
        self.with_allocator.contains(&pid)
    }

    fn note_probed(&mut self, pid: i32, held: bool) {
        self.last_probed.insert(pid, target::monotonic_time());
        self.log.detail(&format!("process {pid} is probed"));
        if !held && self.program.is_tracing() {
            self.joined_late(pid);
        }
    }

    pub fn end(&mut self) {
        self.probes.detach_all();
        if let Some(stubs) = &mut self.stubs {
            stubs.end();
        }
        self.claims.clear();
    }

    /// For the files that are new in a process. One of them can make it unsafe to probe any.
    pub fn probe_all(&mut self, pid: i32, files: Vec<(Arc<Object>, Mapped<'_>)>, held: bool) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        if self.stubs.is_none() {
            let guard = self.guards.entry(pid).or_default();
            for (object, mapped) in &files {
                guard.note(object, mapped);
            }
            if let Err(error) = guard.protect(pid, &self.holds) {
                return self.give_up_probing(pid, error, held);
            }
        }
        for (object, mapped) in files {
            self.probe(pid, &object, mapped, held)?;
        }
        // A tool that sees another mount of /proc does not see our claim. Each side looks again once its own
        // work shows in the process, so at least one of them finds the other.
        if self.stubs.is_none() && stub::is_in_use(pid) {
            return self.give_up_probing(pid, patched_by_another(pid), held);
        }
        Ok(())
    }

    fn give_up_probing(&mut self, pid: i32, error: anyhow::Error, held: bool) -> Result<()> {
        self.probes.detach(pid);
        // It has one, and the warning says why that is not probed.
        self.with_allocator.insert(pid);
        self.refuse(error, format!("process {pid} is not probed"), held && !self.has_found_any)
    }

    fn probe(&mut self, pid: i32, object: &Arc<Object>, mapped: Mapped<'_>, held: bool) -> Result<()> {
        self.note_gaps(pid, object);
        if let Some(ambiguity) = &object.plan.ambiguity {
            let what = format!("{} is not probed", from_bytes(&object.path));
            return self.refuse(anyhow!("{ambiguity}"), what, held && !self.has_found_any);
        }
        if object.plan.probes.is_empty() {
            return Ok(());
        }
        if self.stubs.is_some() {
            self.queue_for_patching(pid, object, mapped.mapping.range.start.wrapping_sub(mapped.mapping.offset));
            return Ok(());
        }
        let path = from_bytes(&object.path);
        match check_safety(pid, object).and_then(|()| self.probes.attach(pid, mapped.file, &object.plan)) {
            Ok(is_new) => {
                self.note_found(pid, object);
                if is_new {
                    self.note_probed(pid, held);
                }
            }
            Err(_) if target::live_thread(pid, 0).is_none() => {}
            // The notice of the exec brings another look.
            Err(_) if self.has_executed(pid) && self.program.is_tracing() => self.joined_late(pid),
            Err(_) if self.has_executed(pid) => {}
            Err(error) => {
                let denied = error
                    .downcast_ref::<libbpf_rs::Error>()
                    .is_some_and(|it| it.kind() == libbpf_rs::ErrorKind::PermissionDenied);
                let cure = if denied { "; on this kernel, user probes need CAP_SYS_ADMIN" } else { "" };
                let error = anyhow!("cannot probe {path} in process {pid}: {error:#}{cure}");
                self.refuse(error, format!("{path} is not probed"), held && !self.has_found_any)?;
                self.joined_late(pid);
            }
        }
        Ok(())
    }

    pub fn move_anchor(&mut self, pid: i32) {
        if let Err(error) = self.probes.move_anchor(pid)
            && target::live_thread(pid, 0).is_some()
        {
            self.late_count += 1;
            self.log.warn(format!(
                "the probes of process {pid} went with its main thread, and cannot be put back: {error:#}"
            ));
        }
    }

    /// For a thread that was not held on its way out.
    pub fn thread_gone(&mut self, pid: i32, tid: i32) {
        if !self.probes.is_anchor(pid, tid) {
            return;
        }
        self.move_anchor(pid);
        if self.probes.die_with_anchor() {
            self.late_count += 1;
            self.log.warn(format!(
                "on this kernel the probes of process {pid} went with its thread {tid}, and calls were missed until they \
                 were back; --follow holds the process meanwhile"
            ));
        }
    }

    pub fn forget(&mut self, pid: i32) {
        self.probes.detach(pid);
        self.last_probed.remove(&pid);
        self.retries.remove(pid);
        self.claims.remove(&pid);
        self.guards.remove(&pid);
        self.with_allocator.remove(&pid);
    }

    /// Lets go of these files, and of what it knows of processes that are gone.
    pub fn release(&mut self, released: &[Arc<Object>], processes: &ProcessTable) {
        self.found.retain(|object| !released.iter().any(|gone| Arc::ptr_eq(gone, object)));
        self.late.retain(|&pid| processes.get(pid).is_some());
    }

    /// Names the allocators and their files. If `certain`, finding none is an error.
    pub fn describe(&self, certain: bool) -> Result<String> {
        let missing = self.wanted.iter().find(|name| !self.found.iter().any(|object| object.plan.own.contains(name)));
        if certain && let Some(name) = missing {
            bail!("the target has no function {name}; give --allocator the name as `nm` or `nm -C` prints it");
        }
        let mut named: Vec<_> =
            self.found.iter().filter_map(|object| Some((object.plan.allocator?, from_bytes(&object.path)))).collect();
        named.sort();
        ensure!(
            !named.is_empty() || !certain,
            "no allocator was found in the target; it may be 32-bit, static and stripped with no debug file, or have a \
             runtime with its own heap, as Go does. `malloc-stacks` with its default source, or with --source faults, needs none"
        );
        let list: Vec<String> = named.iter().map(|((_, family), path)| format!("{family} in {path}")).collect();
        Ok(if list.is_empty() { "each process's allocator, once it is seen".into() } else { list.join(", ") })
    }

    pub fn add_losses(&self, losses: &mut Losses) {
        losses.late = self.late_count;
        losses.unwatched.clone_from(&self.unwatched);
        let what = "or more calls went unseen, since the stub lost a jump to another tracer or a debugger; trace again \
                    without that";
        losses.add(Loss::Events, self.stubs.as_ref().is_some_and(|stubs| stubs.has_lost_jump).into(), what);
        let what = "freed a whole heap, as mi_heap_destroy does; the blocks that were in it stay in the report";
        losses.tally(self.program.wholesale_releases(), Some("call"), what);
        let cure = if self.has_missed {
            "the tool was stopped or too slow, and a held process waits for it no longer than --max-hold"
        } else if self.holds.holding == Holding::Never {
            "with --no-hold, a new process does not wait for its probes"
        } else {
            "-c and --follow hold a new process until its probes are in"
        };
        let what = format!("joined late, so some allocator calls were not seen; {cure}");
        losses.tally(self.late_count, Some("process"), &what);
    }
}

fn patched_by_another(pid: i32) -> anyhow::Error {
    anyhow!(
        "process {pid} has been patched by --in-process; stop that trace, or if its tool was killed, run \
         `mem-leak --restore -p {pid}`"
    )
}

fn check_safety(pid: i32, object: &Object) -> Result<()> {
    if let Some(function) = object.plan.unsafe_functions.first() {
        bail!(
            "{function} leaves by a jump that cannot be followed, so its result cannot be read; name the function \
             that it jumps to, or use --in-process"
        );
    }
    ensure!(
        !arch::has_shadow_stack(pid),
        "it runs with a shadow stack, which probes can break; start it with {}",
        arch::NO_SHADOW_STACK
    );
    Ok(())
}

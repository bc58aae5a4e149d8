//! Captures every call by probes, at the entries and exits of the allocator's functions.

mod attached;
mod guards;
mod neighbours;
mod refusal;

pub use refusal::Unprobeable;

use super::capture::Capture;
use super::claims::Claim;
use super::cost::Costs;
use super::coverage::Coverage;
use super::links::Closer;
use super::loader::Loader;
use super::look::{Look, Mapped, Moved, NewCode};
use super::ptracing::Ptracing;
use super::stub;
use crate::arch;
use crate::bpf::Program;
use crate::log::Log;
use crate::model::HeapEvent;
use crate::objects::Object;
use crate::target::{self, Mapping};
use crate::text::from_bytes;
use anyhow::{Result, anyhow, bail, ensure};
use attached::Probes;
pub use attached::Removal;
use foldhash::HashMap;
use guards::Guard;
use std::rc::Rc;
use std::sync::Arc;

pub struct ProbeCapture {
    probes: Probes,
    /// By process. These are dropped after the probes.
    claims: HashMap<i32, Claim>,
    guards: HashMap<i32, Guard>,
    /// The live processes that are traced no longer. Each stays held until its probes are out.
    leaving: HashMap<i32, Removal>,
    ptracing: Rc<Ptracing>,
    program: Rc<Program>,
    log: Log,
}

impl ProbeCapture {
    pub fn new(
        costs: Costs,
        program: Rc<Program>,
        ptracing: Rc<Ptracing>,
        log: &Log,
    ) -> Result<Self> {
        let probes = Probes::new(
            program.clone(),
            costs,
            Closer::new(),
            ptracing.busy.clone(),
            log,
        )?;
        Ok(Self {
            probes,
            claims: HashMap::default(),
            guards: HashMap::default(),
            leaving: HashMap::default(),
            ptracing,
            program,
            log: log.clone(),
        })
    }

    /// Takes the probes out of a process that now has the stub, and stays held.
    pub fn hand_over(&mut self, pid: i32) -> Removal {
        self.probes.detach(pid)
    }

    /// Why probes would be unsafe or blind in a process that has none yet.
    pub fn objection(&mut self, code: &NewCode<'_>) -> Option<&'static str> {
        let uses_ptrace = |it: &Mapped<'_>| it.object.uses_ptrace(it.is_program);
        let has_probes = |it: &&Mapped<'_>| !it.object.plan.probes.is_empty();
        let mut allocators = code.mapped.iter().filter(has_probes);
        if code.mapped.iter().any(uses_ptrace) {
            Some("it uses ptrace itself, and so cannot be held for them")
        } else if code.moved.iter().any(Moved::has_probed_code) {
            Some("it has moved its allocator's code")
        } else if allocators.any(|it| self.probes.is_blocked(it.mapping.inode)) {
            Some("another process with its allocator's file is stuck")
        } else {
            None
        }
    }

    pub fn is_congested(&self) -> bool {
        self.probes.is_congested()
    }

    pub fn has(&self, pid: i32) -> bool {
        self.probes.has(pid)
    }

    pub fn give_up_claim(&mut self, pid: i32) {
        self.claims.remove(&pid);
    }

    /// Returns once they are out.
    pub fn remove_now(&mut self, pid: i32) {
        self.probes.detach_now(pid);
        self.give_up_claim(pid);
    }

    fn note_found(&self, pid: i32, object: &Arc<Object>, coverage: &mut Coverage) {
        if coverage.note_found(pid, object) {
            for probe in &object.plan.probes {
                self.log
                    .detail(&format!("{}: {probe}", from_bytes(&object.path)));
            }
        }
    }

    /// A probe works only in the file's own code.
    fn warn_of_moved(&self, pid: i32, moved: &Moved, coverage: &mut Coverage) {
        let object = &moved.object;
        coverage.note_gaps(pid, object);
        if !moved.has_probed_code() {
            return;
        }
        self.note_found(pid, object, coverage);
        let what = format!(
            "the allocator in {} cannot be probed",
            from_bytes(&object.path)
        );
        self.log.warn(format!(
            "{what}, because the program has moved its code to other memory, as for huge pages; \
             its calls are not counted from then on; use --in-process, or turn that off in the \
             program"
        ));
        coverage.note_unwatched(what);
    }

    fn give_up(
        &mut self,
        look: &Look<'_>,
        error: anyhow::Error,
        coverage: &mut Coverage,
    ) -> Result<()> {
        let pid = look.process.pid;
        // It may be let go next, and must have no breakpoints by then.
        self.probes.detach_now(pid);
        // Another look follows.
        if look.was_cut() {
            if self.program.is_tracing() {
                coverage.joined_late(pid);
            }
            return Ok(());
        }
        // The warning says why that is not probed.
        coverage.note_has_allocator(pid);
        coverage.refuse(
            error,
            format!("process {pid} is not probed"),
            coverage.is_first(look),
        )
    }

    fn probe(
        &mut self,
        look: &Look<'_>,
        Mapped { object, file, .. }: Mapped<'_>,
        coverage: &mut Coverage,
    ) -> Result<()> {
        let pid = look.process.pid;
        if !coverage.is_worth_capturing(look, &object)? {
            return Ok(());
        }
        let path = from_bytes(&object.path);
        match check_safety(pid, &object).and_then(|()| self.probes.attach(pid, file, &object.plan))
        {
            Ok(is_new) => {
                self.note_found(pid, &object, coverage);
                if is_new {
                    coverage.note_captured(look);
                }
            }
            Err(_) if target::live_thread(pid, 0).is_none() => {}
            // Another look follows.
            Err(_) if look.was_cut() => {
                if self.program.is_tracing() {
                    coverage.joined_late(pid);
                }
            }
            Err(error) => {
                let denied = error
                    .downcast_ref::<std::io::Error>()
                    .is_some_and(|it| it.kind() == std::io::ErrorKind::PermissionDenied);
                let cure = if denied {
                    "; on this kernel, user probes need CAP_SYS_ADMIN"
                } else {
                    ""
                };
                let error = if error.is::<Unprobeable>() {
                    error.context(format!("cannot probe {path} in process {pid}"))
                } else {
                    anyhow!("cannot probe {path} in process {pid}: {error:#}{cure}")
                };
                // The warning says why that is not probed.
                coverage.note_has_allocator(pid);
                coverage.refuse(
                    error,
                    format!("{path} is not probed"),
                    coverage.is_first(look),
                )?;
                coverage.joined_late(pid);
            }
        }
        Ok(())
    }
}

impl Capture for ProbeCapture {
    fn claim(&mut self, look: &Look<'_>, mappings: &[Mapping]) -> Result<()> {
        let pid = look.process.pid;
        self.leaving.remove(&pid);
        let claim = self
            .claims
            .remove(&pid)
            .map_or_else(|| Claim::take(pid, false), Ok)?;
        ensure!(
            !stub::is_patched(look.tid, mappings),
            patched_by_another(pid)
        );
        self.claims.insert(pid, claim);
        self.guards.entry(pid).or_default().note_mappings(mappings);
        Ok(())
    }

    fn add(
        &mut self,
        look: &Look<'_>,
        code: NewCode<'_>,
        coverage: &mut Coverage,
        _loader: &mut Loader,
    ) -> Result<()> {
        let pid = look.process.pid;
        for moved in &code.moved {
            self.warn_of_moved(pid, moved, coverage);
        }
        if code.mapped.is_empty() {
            return Ok(());
        }
        // One file can make it unsafe to probe any.
        let guard = self.guards.entry(pid).or_default();
        for mapped in &code.mapped {
            guard.note(mapped);
        }
        let mut files = code.mapped.iter();
        if let Err(cause) = files.try_for_each(|mapped| guard.check_unchanged(look.tid, mapped)) {
            let error = if stub::is_in_use(pid) {
                patched_by_another(pid)
            } else {
                anyhow!(cause).context(format!("cannot probe process {pid}"))
            };
            return self.give_up(look, error, coverage);
        }
        if let Err(error) = guard.protect(pid, &self.ptracing, &self.log) {
            return self.give_up(look, error, coverage);
        }
        for mapped in code.mapped {
            self.probe(look, mapped, coverage)?;
        }
        // A tool that sees another mount of /proc does not see our claim. Each side looks again
        // once its own work shows in the process, so at least one of them finds the other.
        if stub::is_in_use(pid) {
            return self.give_up(look, patched_by_another(pid), coverage);
        }
        Ok(())
    }

    fn forget(&mut self, pid: i32) {
        let removal = self.probes.detach(pid);
        if self.ptracing.can_leave && target::live_thread(pid, 0).is_some() {
            self.leaving.insert(pid, removal);
        }
        self.claims.remove(&pid);
        self.guards.remove(&pid);
    }

    fn end(&mut self) {
        self.leaving.extend(self.probes.detach_all());
        self.guards.clear();
        self.claims.clear();
    }

    fn is_ending(&self) -> bool {
        let needs_hold =
            |(&pid, removal): (&i32, &Removal)| !removal.is_done() && self.ptracing.holds(pid);
        self.leaving.iter().any(needs_hold)
    }

    fn tick(&mut self) -> Vec<HeapEvent> {
        for (pid, _) in self.leaving.extract_if(|_, removal| removal.is_done()) {
            if let Some(ptracer) = self.ptracing.ptracer() {
                ptracer.release(pid);
            }
        }
        for (&pid, guard) in &mut self.guards {
            guard.try_again(pid, &self.ptracing);
        }
        Vec::new()
    }

    fn outlasts_exec(&self, pid: i32) -> bool {
        self.probes.has(pid)
    }

    fn executed(&mut self, pid: i32, by_other_thread: bool) {
        self.guards.remove(&pid);
        if by_other_thread {
            self.probes.detach_now(pid);
        }
    }

    fn depends_on(&self, pid: i32, tid: i32) -> bool {
        self.probes.is_anchor(pid, tid)
    }

    fn replace_thread(&mut self, pid: i32, coverage: &mut Coverage) {
        if let Err(error) = self.probes.move_anchor(pid)
            && target::live_thread(pid, 0).is_some()
        {
            coverage.note_interruption();
            self.log.warn(format!(
                "the probes of process {pid} went with its main thread, and cannot be put back: \
                 {error:#}"
            ));
        }
    }

    fn thread_gone(&mut self, pid: i32, tid: i32, coverage: &mut Coverage) {
        if !self.depends_on(pid, tid) {
            return;
        }
        self.replace_thread(pid, coverage);
        if self.probes.die_with_anchor() {
            coverage.note_interruption();
            self.log.warn(format!(
                "on this kernel the probes of process {pid} went with its thread {tid}, and calls \
                 were missed until they were back; --follow holds the process meanwhile"
            ));
        }
    }
}

fn patched_by_another(pid: i32) -> anyhow::Error {
    anyhow!(
        "process {pid} has been patched with a stub; stop that trace, or if its tool was \
         killed, run `mem-leak --restore -p {pid}`"
    )
}

fn check_safety(pid: i32, object: &Object) -> Result<()> {
    if let Some(function) = object.plan.unsafe_functions.first() {
        bail!(
            "{function} leaves by a jump that cannot be followed, so its result cannot be read; \
             name the function that it jumps to, or use --in-process"
        );
    }
    ensure!(
        !arch::has_shadow_stack(pid),
        "it runs with a shadow stack, which probes can break; start it with {}",
        arch::NO_SHADOW_STACK
    );
    Ok(())
}

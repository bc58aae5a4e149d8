//! Probes the allocators as they are found, and keeps count of what was probed too late.

use super::{Object, Space};
use crate::bpf::{Losses, Program};
use crate::notes::Notes;
use crate::probes::{Costs, Policy, Probes};
use crate::session::Context;
use crate::target::{self, Status};
use crate::text::{counted, from_bytes};
use anyhow::{Result, anyhow, bail, ensure};
use foldhash::HashSet;
use std::fs::File;
use std::rc::Rc;

pub struct Allocators {
    pub(super) probes: Probes,
    program: Rc<Program>,
    notes: Notes,
    /// The files that have been probed.
    found: Vec<Rc<Object>>,
    /// The user's own functions, all of which must be found.
    wanted: Vec<String>,
    /// The serial numbers of the live processes that ran for a while with no probes.
    late: HashSet<u32>,
    late_count: u64,
}

impl Allocators {
    pub(super) fn new(context: &Context, policy: &Policy) -> Result<Self> {
        let costs = if policy.measure_costs { Costs::measure(&context.program)? } else { Costs::default() };
        Ok(Self {
            probes: Probes::new(context.program.clone(), costs)?,
            program: context.program.clone(),
            notes: context.notes.clone(),
            found: Vec::new(),
            wanted: policy.catalog.own.iter().map(|function| function.name.clone()).collect(),
            late: HashSet::default(),
            late_count: 0,
        })
    }

    pub(super) fn joined_late(&mut self, serial: u32) {
        self.late_count += u64::from(self.late.insert(serial));
    }

    pub(super) fn probe(
        &mut self,
        (pid, serial): (i32, u32),
        space: &Space,
        object: &Rc<Object>,
        file: File,
        held: bool,
    ) -> Result<()> {
        if object.plan.probes.is_empty() {
            return Ok(());
        }
        let path = from_bytes(&object.path);
        match check_safety(pid, object).and_then(|()| self.probes.attach(pid, file, &object.plan)) {
            Ok(is_new) => {
                if is_new && !held && self.program.is_tracing() {
                    self.joined_late(serial);
                }
                space.has_allocator.set(space.has_allocator.get() || object.plan.allocator.is_some());
                if !self.found.iter().any(|known| Rc::ptr_eq(known, object)) {
                    object.plan.probes.iter().for_each(|probe| self.notes.detail(&format!("{path}: {probe}")));
                    self.found.push(object.clone());
                }
            }
            Err(_) if target::live_thread(pid, 0).is_none() => {}
            Err(error) => {
                let denied = error
                    .downcast_ref::<libbpf_rs::Error>()
                    .is_some_and(|it| it.kind() == libbpf_rs::ErrorKind::PermissionDenied);
                let cure = if denied { "; on this kernel, user probes need CAP_SYS_ADMIN" } else { "" };
                let error = anyhow!("cannot probe {path} in process {pid}: {error:#}{cure}");
                // Before anything has been gathered, it is better not to start.
                if !self.program.is_tracing() || (held && self.found.is_empty()) {
                    return Err(error);
                }
                self.notes.warn(error.to_string());
                self.joined_late(serial);
            }
        }
        Ok(())
    }

    pub(super) fn move_anchor(&mut self, pid: i32) {
        if let Err(error) = self.probes.move_anchor(pid)
            && target::live_thread(pid, 0).is_some()
        {
            self.late_count += 1;
            self.notes.warn(format!(
                "the probes of process {pid} went with its main thread, and cannot be put back: {error:#}"
            ));
        }
    }

    /// For a thread that was not held on its way out.
    pub(super) fn thread_gone(&mut self, pid: i32, tid: i32) {
        if !self.probes.is_anchor(pid, tid) {
            return;
        }
        self.move_anchor(pid);
        if self.probes.die_with_anchor() {
            self.late_count += 1;
            self.notes.warn(format!(
                "on this kernel the probes of process {pid} went with its thread {tid}, and calls were missed until they \
                 were back; --follow holds the process meanwhile"
            ));
        }
    }

    pub(super) fn forget(&mut self, pid: i32, serial: u32) {
        self.probes.detach(pid);
        self.late.remove(&serial);
    }

    /// Names the allocators and their files. If `certain`, finding none is an error.
    pub fn describe(&self, certain: bool) -> Result<String> {
        let missing = self.wanted.iter().find(|name| !self.found.iter().any(|object| object.plan.own.contains(name)));
        if let Some(name) = missing.filter(|_| certain) {
            bail!("the target has no function {name}; give --allocator the name as `nm` prints it");
        }
        let mut named: Vec<_> =
            self.found.iter().filter_map(|object| Some((object.plan.allocator?, from_bytes(&object.path)))).collect();
        named.sort();
        ensure!(
            !named.is_empty() || !certain,
            "no allocator was found in the target; it may be 32-bit, static and stripped, or have a runtime with its own \
             heap, as Go does. `malloc-stacks` with its default source, or with --source faults, needs none"
        );
        let list: Vec<String> = named.iter().map(|((_, family), path)| format!("{family} in {path}")).collect();
        Ok(if list.is_empty() { "each process's allocator, once it is seen".into() } else { list.join(", ") })
    }

    pub(super) fn add_losses(&self, losses: &mut Losses) {
        losses.late = self.late_count;
        if self.late_count > 0 {
            losses.warnings.push(format!(
                "{} joined late, so some allocator calls were not seen; -c and --follow hold a new process until its probes are in",
                counted(self.late_count, "process")
            ));
        }
    }
}

fn check_safety(pid: i32, object: &Object) -> Result<()> {
    if let Some(function) = object.plan.unsafe_functions.first() {
        bail!(
            "{function} may throw, so a return probe could kill the target, and it leaves by a jump that cannot be \
             followed; `malloc-stacks --source calls` needs neither"
        );
    }
    let has_shadow_stack = Status::of(pid)
        .is_some_and(|status| status.field("x86_Thread_features").is_some_and(|on| on.contains("shstk")));
    ensure!(
        !has_shadow_stack,
        "it runs with a shadow stack, which probes can break; start it with GLIBC_TUNABLES=glibc.cpu.hwcaps=-SHSTK"
    );
    Ok(())
}

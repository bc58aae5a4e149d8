//! Probes the allocators as they are found, and keeps count of what was probed too late.

use super::attach::Probes;
use super::cost::Costs;
use crate::log::Log;
use crate::model::Losses;
use crate::objects::Object;
use crate::objects::allocators::Policy;
use crate::source::bpf::Program;
use crate::target::{self, Status};
use crate::text::{counted, from_bytes};
use anyhow::{Result, anyhow, bail, ensure};
use foldhash::HashSet;
use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;

pub struct Coverage {
    pub probes: Probes,
    program: Rc<Program>,
    log: Log,
    /// The files that have been probed.
    found: Vec<Arc<Object>>,
    /// The user's own functions, all of which must be found.
    wanted: Vec<String>,
    /// The live processes in whose current program an allocator is probed.
    with_allocator: HashSet<i32>,
    /// The live processes that ran for a while with no probes.
    late: HashSet<i32>,
    late_count: u64,
}

impl Coverage {
    pub fn new(program: Rc<Program>, policy: &Policy, timed: bool, log: &Log) -> Result<Self> {
        let costs = if timed { Costs::measure(&program)? } else { Costs::default() };
        Ok(Self {
            probes: Probes::new(program.clone(), costs)?,
            program,
            log: log.clone(),
            found: Vec::new(),
            wanted: policy.catalog.own.iter().map(|function| function.name.clone()).collect(),
            with_allocator: HashSet::default(),
            late: HashSet::default(),
            late_count: 0,
        })
    }

    /// The process is new to us, or runs a new program.
    pub fn begin(&mut self, pid: i32, runs_unprobed: bool) {
        self.with_allocator.remove(&pid);
        if runs_unprobed && self.program.is_tracing() {
            self.joined_late(pid);
        }
    }

    pub fn has_allocator(&self, pid: i32) -> bool {
        self.with_allocator.contains(&pid)
    }

    fn joined_late(&mut self, pid: i32) {
        if self.late.insert(pid) {
            self.late_count += 1;
        }
    }

    pub fn probe(&mut self, pid: i32, object: &Arc<Object>, file: File, held: bool) -> Result<()> {
        if object.plan.probes.is_empty() {
            return Ok(());
        }
        let path = from_bytes(&object.path);
        match check_safety(pid, object).and_then(|()| self.probes.attach(pid, file, &object.plan)) {
            Ok(is_new) => {
                if is_new && !held && self.program.is_tracing() {
                    self.joined_late(pid);
                }
                if object.plan.allocator.is_some() {
                    self.with_allocator.insert(pid);
                }
                if !self.found.iter().any(|known| Arc::ptr_eq(known, object)) {
                    for probe in &object.plan.probes {
                        self.log.detail(&format!("{path}: {probe}"));
                    }
                    self.found.push(object.clone());
                }
                if is_new {
                    self.log.detail(&format!("process {pid} is probed"));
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
                self.log.warn(error.to_string());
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
        self.late.remove(&pid);
        self.with_allocator.remove(&pid);
    }

    /// Names the allocators and their files. If `certain`, finding none is an error.
    pub fn describe(&self, certain: bool) -> Result<String> {
        let missing = self.wanted.iter().find(|name| !self.found.iter().any(|object| object.plan.own.contains(name)));
        if certain && let Some(name) = missing {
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

    pub fn add_losses(&self, losses: &mut Losses) {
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

//! Keeps a process from dying of our breakpoints in a copy of its code.
//!
//! The ptracer repairs such a copy. Nothing in a program's files shows that it will never make one:
//! `mmap` is all that it takes, and it may load or exec the code that does. So every probed process
//! is held. One that cannot be is probed only if none of its files shows a sign of moving code.

use crate::log::Log;
use crate::objects::Object;
use crate::objects::allocators::Probe;
use crate::source::PtracePolicy;
use crate::source::look::Mapped;
use crate::source::ptracing::Ptracing;
use crate::target::ptracer::Breakpoint;
use crate::target::{live_thread, tracer_of};
use crate::text::from_bytes;
use anyhow::{Result, bail, ensure};
use std::sync::{Arc, Weak};

/// What is known of the program that one process runs.
#[derive(Default)]
pub struct Guard {
    /// Where the breakpoints are, or are about to be.
    breakpoints: Vec<Breakpoint>,
    /// The files that have not been searched for signs of moving code, and whether each is the
    /// program.
    unsearched: Vec<(Weak<Object>, bool)>,
    /// The path of one that has such signs.
    mover: Option<String>,
    uses_ptrace: bool,
    /// It has probes, and something that may not last keeps it from being held.
    awaits_hold: bool,
}

impl Guard {
    pub fn note(&mut self, mapped: &Mapped<'_>) {
        let object = &mapped.object;
        self.uses_ptrace |= object.uses_ptrace(mapped.is_program);
        self.unsearched.retain(|it| it.0.strong_count() > 0);
        // A sanitizer imports every function that it intercepts.
        let is_known = self
            .unsearched
            .iter()
            .any(|it| it.0.as_ptr() == Arc::as_ptr(object));
        if !object.has_leak_sanitizer && !is_known {
            self.unsearched
                .push((Arc::downgrade(object), mapped.is_program));
        }
        let Some(image) = &object.image else { return };
        let bias = mapped
            .mapping
            .range
            .start
            .wrapping_sub(mapped.mapping.offset);
        let breakpoint = |probe: &Probe| {
            let original = *image
                .bytes(image.address_of(probe.offset)?, 4)
                .first_chunk()?;
            Some(Breakpoint {
                address: bias.wrapping_add(probe.offset),
                original,
                inode: mapped.mapping.inode,
                offset: probe.offset,
            })
        };
        for new in object.plan.probes.iter().filter_map(breakpoint) {
            self.breakpoints
                .retain(|known| known.address != new.address);
            self.breakpoints.push(new);
        }
    }

    /// Call it before the breakpoints are placed. If it fails, they must not be.
    pub fn protect(&mut self, pid: i32, ptracing: &Ptracing, log: &Log) -> Result<()> {
        if self.breakpoints.is_empty() {
            return Ok(());
        }
        let held = self.hold(pid, ptracing);
        let may_hold = ptracing.policy != PtracePolicy::Never;
        self.awaits_hold = held.is_err() && may_hold && !self.uses_ptrace;
        let Err(cause) = held else { return Ok(()) };
        if let Some(mover) = ptracing.busy.during(|| self.find_mover()) {
            self.awaits_hold = false;
            bail!(
                "process {pid} has to be held to be probed, since {mover} can move code, as for \
                 huge pages, and a breakpoint in the copy would kill it: {cause:#}"
            );
        }
        if self.awaits_hold {
            log.warn(format!(
                "cannot hold process {pid}: {cause:#}; it shows no sign of copying its code, which \
                 it would not survive, so it is probed all the same"
            ));
        }
        Ok(())
    }

    /// Takes hold of the process if its other tracer has gone.
    pub fn try_again(&mut self, pid: i32, ptracing: &Ptracing) {
        let is_free = || live_thread(pid, 0).is_some_and(|tid| tracer_of(tid).is_none());
        if self.awaits_hold && is_free() {
            // If ptrace is refused altogether, more tries would be in vain.
            self.awaits_hold = self.hold(pid, ptracing).is_err() && !is_free();
        }
    }

    fn find_mover(&mut self) -> Option<String> {
        while self.mover.is_none() {
            let (object, is_program) = self.unsearched.pop()?;
            let Some(object) = object.upgrade() else {
                continue;
            };
            if object.can_move_code(is_program) || object.has_own_calls_to_move_code() {
                self.mover = Some(from_bytes(&object.path));
            }
        }
        self.mover.clone()
    }

    fn hold(&self, pid: i32, ptracing: &Ptracing) -> Result<()> {
        ensure!(
            ptracing.policy != PtracePolicy::Never,
            "leave out --no-hold"
        );
        let must_let_go = self.uses_ptrace && ptracing.policy != PtracePolicy::Always;
        if !must_let_go && !ptracing.holds(pid) {
            ptracing.seize(pid, ptracing.selects_children)?;
        }
        // One that has to be let go may be held until it is loaded.
        if let Some(ptracer) = ptracing.ptracer() {
            ptracer.guard(pid, self.breakpoints.clone())?;
        }
        ensure!(!must_let_go, "it uses ptrace itself, so use --in-process");
        Ok(())
    }
}

//! Keeps a process from dying of our breakpoints in a copy of its code.
//!
//! The ptracer repairs such a copy. Nothing in a program's files shows that it will never make one:
//! `mmap` is all that it takes, and it may load or exec the code that does. So every probed process
//! is held, by us or by another run. One that is not is probed only if the user has asked for that,
//! and none of its files shows a sign of moving code.

use super::Unprobeable;
use crate::arch::BREAKPOINT;
use crate::log::Log;
use crate::objects::Object;
use crate::objects::allocators::{Probe, SiteRole};
use crate::objects::elf::Image;
use crate::source::PtracePolicy;
use crate::source::look::Mapped;
use crate::source::ptracing::Ptracing;
use crate::target::ptracer::Breakpoint;
use crate::target::{self, Mapping, Memory, live_thread, tracer_of};
use crate::text::from_bytes;
use anyhow::{Result, ensure};
use rangemap::RangeSet;
use std::sync::{Arc, Weak};
use std::time::UNIX_EPOCH;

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
    /// What it had mapped before its first breakpoint. A copy of code needs memory of its own, so
    /// that is searched for one only if the process has the usual means to move code.
    older_memory: RangeSet<u64>,
    can_move_code: bool,
}

impl Guard {
    pub fn note_mappings(&mut self, mappings: &[Mapping]) {
        if self.breakpoints.is_empty() {
            self.older_memory = mappings.iter().map(|it| it.range.clone()).collect();
        }
    }

    /// Fails if the process has changed the code that leads to one of the file's probes. Call it
    /// after `note`.
    pub fn check_unchanged(&self, tid: i32, mapped: &Mapped<'_>) -> Result<(), Unprobeable> {
        let probes = &mapped.object.plan.probes;
        let Some(memory) = probes.first().and_then(|_| Memory::of(tid).ok()) else {
            return Ok(());
        };
        let is_changed = |probe: &&Probe| {
            let address = address_of(probe, mapped.mapping);
            let Some(known) = self.breakpoints.iter().find(|it| it.address == address) else {
                return false;
            };
            // A process may have mapped only a part of the file.
            known.first_change(&memory).is_some()
                && target::mappings(tid).is_ok_and(|all| all.iter().any(|it| known.is_in(it)))
        };
        match probes.iter().find(is_changed) {
            Some(probe) => Err(Unprobeable::Hooked(probe.function.clone())),
            None => Ok(()),
        }
    }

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
        self.can_move_code |= !object.has_leak_sanitizer && object.can_move_code(mapped.is_program);
        let Some(image) = &object.image else { return };
        for probe in &object.plan.probes {
            let Some(new) = breakpoint(probe, image, mapped.mapping) else {
                continue;
            };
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
            return Err(cause.context(format!(
                "process {pid} has to be held to be probed, since {mover} can move code, as for \
                 huge pages, and a breakpoint in the copy would kill it"
            )));
        }
        if !self.awaits_hold {
            return Ok(());
        }
        if is_held_by_another_run(pid) {
            log.warn(format!(
                "cannot hold process {pid}: {cause:#}; that is another run of memtap, so it is \
                 probed all the same"
            ));
            return Ok(());
        }
        // Its tracer may have gone just now.
        self.awaits_hold = false;
        self.hold(pid, ptracing).map_err(|cause| {
            cause.context(format!(
                "process {pid} would not survive a copy of its probed code unless it is held; if \
                 it makes none, add --no-hold; cannot hold it"
            ))
        })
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
            ptracing
                .seize(pid, ptracing.selects_children)
                .map_err(|cause| Unprobeable::NotHeld(format!("{cause:#}")))?;
        }
        // One that has to be let go may be held until it is loaded.
        if let Some(ptracer) = ptracing.ptracer() {
            let spared = self.older_memory.iter().filter(|_| !self.can_move_code);
            ptracer.guard(pid, self.breakpoints.clone(), spared.cloned().collect())?;
        }
        ensure!(!must_let_go, Unprobeable::UsesPtrace);
        Ok(())
    }
}

fn is_held_by_another_run(pid: i32) -> bool {
    let tracer = live_thread(pid, 0).and_then(tracer_of);
    tracer.and_then(target::comm).as_deref() == Some(b"memtap-holder")
}

fn address_of(probe: &Probe, mapping: &Mapping) -> u64 {
    let start_of_file = mapping.range.start.wrapping_sub(mapping.offset);
    start_of_file.wrapping_add(probe.offset)
}

fn breakpoint(probe: &Probe, image: &Image, mapping: &Mapping) -> Option<Breakpoint> {
    let mut segments = image.segments.iter();
    let segment = segments.find(|it| probe.offset.wrapping_sub(it.offset) < it.size)?;
    let mut breakpoint = Breakpoint {
        address: address_of(probe, mapping),
        end_of_code: segment.offset + segment.size,
        inode: mapping.inode,
        offset: probe.offset,
        // The clock of file systems is a little behind.
        absent_at: UNIX_EPOCH
            .elapsed()
            .map_or(0, |now| now.as_secs() as i64 - 1),
        is_at_entry: matches!(probe.site.role, SiteRole::Entry(_) | SiteRole::Forward),
        entry_distance: probe.site.entry_distance,
        ..Breakpoint::default()
    };
    let Breakpoint { before, after, .. } = &mut breakpoint;
    let into_segment = probe.offset - segment.offset;
    let back = before.len().min(into_segment as usize);
    let start = segment.address + into_segment - back as u64;
    let code = image.bytes(start, (back + after.len()) as u64);
    let (earlier, later) = code.split_at_checked(back)?;
    let missing = before.len() - back;
    before[missing..].copy_from_slice(earlier);
    after[..later.len()].copy_from_slice(later);
    (later.len() >= BREAKPOINT.len()).then_some(breakpoint)
}

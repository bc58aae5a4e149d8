//! Keeps a process from dying of our breakpoints in a copy of its code.
//!
//! The ptracer repairs such a copy, so a process that may make one is held. If it cannot be, it is
//! not probed.

use crate::objects::allocators::Probe;
use crate::source::PtracePolicy;
use crate::source::look::Mapped;
use crate::source::ptracing::Ptracing;
use crate::target::ptracer::Breakpoint;
use crate::text::from_bytes;
use anyhow::{Context, Result, bail, ensure};

/// What is known of the program that one process runs.
#[derive(Default)]
pub struct Guard {
    /// Where the breakpoints are, or are about to be.
    breakpoints: Vec<Breakpoint>,
    /// The path of a file that has the means to move code.
    mover: Option<String>,
    /// That is the code that programs most often move, so it is worth a hold even with no sign of
    /// the means.
    is_program_probed: bool,
    uses_ptrace: bool,
    /// Its own records of the address space rule out a move.
    has_sanitizer: bool,
}

impl Guard {
    pub fn note(&mut self, mapped: &Mapped<'_>) {
        let object = &mapped.object;
        self.uses_ptrace |= object.uses_ptrace(mapped.is_program);
        self.has_sanitizer |= object.has_leak_sanitizer;
        self.is_program_probed |= mapped.is_program && !object.plan.probes.is_empty();
        if self.mover.is_none() && object.can_move_code(mapped.is_program) {
            self.mover = Some(from_bytes(&object.path));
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
            })
        };
        for new in object.plan.probes.iter().filter_map(breakpoint) {
            self.breakpoints
                .retain(|known| known.address != new.address);
            self.breakpoints.push(new);
        }
    }

    /// Call it before the breakpoints are placed. If it fails, they must not be.
    pub fn protect(&self, pid: i32, ptracing: &Ptracing) -> Result<()> {
        if self.breakpoints.is_empty() {
            return Ok(());
        }
        let mover = self.mover.as_ref().filter(|_| !self.has_sanitizer);
        if mover.is_some() || self.is_program_probed {
            let held = self.hold(pid, ptracing);
            if let Some(mover) = mover {
                held.with_context(|| {
                    format!(
                        "process {pid} has to be held to be probed, since {mover} can move code, \
                         as for huge pages, and a breakpoint in the copy would kill it"
                    )
                })?;
            }
        }
        if let Some(ptracer) = ptracing.ptracer() {
            ptracer.guard(pid, self.breakpoints.clone());
        }
        Ok(())
    }

    fn hold(&self, pid: i32, ptracing: &Ptracing) -> Result<()> {
        ensure!(
            ptracing.policy != PtracePolicy::Never,
            "leave out --no-hold"
        );
        if self.uses_ptrace && ptracing.policy != PtracePolicy::Always {
            bail!("it uses ptrace itself, so use --in-process");
        }
        if ptracing.holds(pid) {
            Ok(())
        } else {
            ptracing.seize(pid, false)
        }
    }
}

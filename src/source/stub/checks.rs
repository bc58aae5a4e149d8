//! Refuses what cannot be proved safe, before anything is written.

use super::install::{Allocator, file_of};
use super::restore::Found;
use crate::arch::{BREAKPOINT, NO_SHADOW_STACK, has_shadow_stack};
use crate::objects::allocators::Throws;
use crate::objects::{Object, Objects};
use crate::target::{self, Mapping, Memory};
use crate::text::from_bytes;
use anyhow::{Context, Result, bail, ensure};
use std::fs::File;

/// Another tracer's probe on a function is within this many bytes of its start.
const PROBED_BYTES: u64 = 256;

pub fn check_process(tid: i32) -> Result<()> {
    let policy = std::fs::read_to_string("/proc/sys/vm/memfd_noexec").unwrap_or_default();
    ensure!(
        policy.trim() != "2",
        "vm.memfd_noexec is 2, which forbids code like the stub's; lower it, or leave out --in-process"
    );
    let own = target::mappings(std::process::id() as i32)?;
    if let Some(mapping) = own.iter().find(|mapping| mapping.inode != 0) {
        File::open(file_of(std::process::id() as i32, mapping))
            .context("the stub is written through /proc/PID/map_files, which needs CAP_CHECKPOINT_RESTORE")?;
    }
    ensure!(!has_shadow_stack(tid), "it runs with a shadow stack; start it with {NO_SHADOW_STACK}");
    Ok(())
}

/// Fails if any of its functions cannot be patched safely, in this process as it now is.
pub fn check_allocator(
    allocator: &Allocator,
    memory: &Memory,
    stubs: &[Found],
    mappings: &[Mapping],
    objects: &Objects,
) -> Result<()> {
    const CURE: &str = "leave out --in-process";
    let (plan, path) = (&allocator.object.plan, from_bytes(&allocator.object.path));
    if let Some(cause) = plan.unpatchable.first() {
        bail!("in {path}, {cause}; {CURE}");
    }
    let image = allocator.object.image.as_ref().context("its file cannot be read")?;
    for patch in &plan.patches {
        let name = &patch.name;
        if patch.throws == Throws::Maybe {
            let is_mapped = |object: &Object| mappings.iter().any(|it| object.is_mapped_by(&it.path, it.inode));
            ensure!(
                !objects.values().any(|object| object.catches_exceptions() && is_mapped(object)),
                "{name} in {path} may throw, and an exception cannot pass the stub; give it a nothrow form, or {CURE}"
            );
        }
        let original = image.bytes(patch.entry, PROBED_BYTES);
        let mut now = vec![0; original.len()];
        memory.read(patch.entry.wrapping_add(allocator.bias), &mut now)?;
        let mut pairs = now.chunks(BREAKPOINT.len()).zip(original.chunks(BREAKPOINT.len()));
        ensure!(
            !pairs.any(|(now, original)| now == BREAKPOINT && original != BREAKPOINT),
            "another tracer or a debugger has a breakpoint in {name}; stop that first"
        );
        let address = patch.prologue.address.wrapping_add(allocator.bias);
        let has_jump = stubs.iter().flat_map(|stub| &stub.jumps).any(|jump| jump.address == address);
        ensure!(
            has_jump || memory.has(address, &patch.prologue.bytes),
            "something else has changed the first instructions of {name} in {path}; {CURE}"
        );
    }
    Ok(())
}

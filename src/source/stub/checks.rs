//! Refuses what cannot be proved safe, before anything is written.

use super::Allocator;
use super::file_of;
use super::restore::{Found, find_stubs};
use crate::arch::{BREAKPOINT, Code, NO_SHADOW_STACK, has_shadow_stack, jump_target};
use crate::bpf::StubData;
use crate::objects::{Object, Objects};
use crate::target::{self, Mapping, Memory, Status, proc_path};
use crate::text::from_bytes;
use anyhow::{Context, Result, bail, ensure};
use procfs::FromRead;
use procfs::process::{LimitValue, Limits};
use std::fs::File;

/// Another tracer's probe on a function is within this many bytes of its start.
const PROBED_BYTES: u64 = 256;

pub fn check_process(tid: i32) -> Result<()> {
    let policy = std::fs::read_to_string("/proc/sys/vm/memfd_noexec").unwrap_or_default();
    ensure!(
        policy.trim() != "2",
        "vm.memfd_noexec is 2, which forbids code like the stub's; lower it, or leave out \
         --in-process"
    );
    let own = target::mappings(std::process::id() as i32)?;
    if let Some(mapping) = own.iter().find(|mapping| mapping.inode != 0) {
        File::open(file_of(std::process::id() as i32, mapping)).context(
            "the stub is written through /proc/PID/map_files, which needs CAP_CHECKPOINT_RESTORE",
        )?;
    }
    ensure!(
        !has_shadow_stack(tid),
        "it runs with a shadow stack; start it with {NO_SHADOW_STACK}"
    );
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
    let plan = &allocator.object.plan;
    let path = from_bytes(&allocator.object.path);
    if let Some(cause) = plan.unpatchable.first() {
        bail!("in {path}, {cause}; {CURE}");
    }
    let image = allocator
        .object
        .image
        .as_ref()
        .context("its file cannot be read")?;
    for patch in &plan.patches {
        let name = &patch.name;
        if patch.signature.may_throw
            && patch.signature.role.allocates()
            && allocator.frame.is_none()
        {
            let is_mapped = |object: &Object| {
                mappings
                    .iter()
                    .any(|it| object.is_mapped_by(&it.path, it.inode))
            };
            let has_exceptions = objects
                .values()
                .any(|object| object.catches_exceptions() && is_mapped(object));
            ensure!(
                patch.named_by_user && !has_exceptions,
                "{name} in {path} may throw, and the process has no frame by which an exception \
                 could pass the stub; {CURE}"
            );
        }
        let original = image.bytes(patch.entry, PROBED_BYTES);
        let mut now = vec![0; original.len()];
        memory.read(patch.entry.wrapping_add(allocator.bias), &mut now)?;
        let mut pairs = now
            .chunks(BREAKPOINT.len())
            .zip(original.chunks(BREAKPOINT.len()));
        ensure!(
            !pairs.any(|(now, original)| now == BREAKPOINT && original != BREAKPOINT),
            "another tracer or a debugger has a breakpoint in {name}; stop that first"
        );
        let changed = format!(
            "something else has changed the first instructions of {name} in {path}; {CURE}"
        );
        let sites: Vec<u64> = patch
            .prologue
            .replaced()
            .iter()
            .map(|it| it.address.wrapping_add(allocator.bias))
            .collect();
        for (Code { bytes, .. }, &address) in patch.prologue.replaced().into_iter().zip(&sites) {
            let has_jump = stubs
                .iter()
                .flat_map(|stub| &stub.jumps)
                .any(|jump| jump.address == address);
            ensure!(has_jump || memory.has(address, bytes), "{changed}");
        }
        // Such as the jump of a hooking library, which would take every call before the stub could.
        for Code { address, bytes } in patch.prologue.passed() {
            ensure!(
                memory.has(address.wrapping_add(allocator.bias), bytes),
                "{changed}"
            );
        }
        // A thread may still be on its way through an earlier trace's relay, so that can serve only
        // the same site again.
        for Code { address, bytes } in patch.prologue.padding() {
            let address = address.wrapping_add(allocator.bias);
            let mut earlier = stubs
                .iter()
                .flat_map(|stub| &stub.header.jumps)
                .filter(|it| sites.contains(&it.address));
            let was_ours =
                earlier.any(|jump| jump_target(&jump.bytes, jump.address) == Some(address));
            ensure!(was_ours || memory.has(address, bytes), "{changed}");
        }
    }
    Ok(())
}

/// A stub stays mapped for good, and counts toward two of the process's limits. If it took the last
/// of either, the program's own next allocation would fail.
pub fn check_room(tid: i32, bytes: u64) -> Result<()> {
    /// The stub takes at most one part in this many of what is left.
    const PARTS: u64 = 10;
    let limits = Limits::from_file(proc_path(tid, "limits")).context("cannot read its limits")?;
    let status = Status::of(tid).context("it has exited")?;
    for (name, limit, usage) in [
        ("RLIMIT_AS", limits.max_address_space, "VmSize"),
        ("RLIMIT_DATA", limits.max_data_size, "VmData"),
    ] {
        let LimitValue::Value(limit) = limit.soft_limit else {
            continue;
        };
        let left = limit.saturating_sub(1024 * status.number(usage).unwrap_or(0) as u64);
        ensure!(
            left >= PARTS * bytes,
            "it has only {} KiB left under its {name}, and the stub would keep {} KiB of that; \
             raise the limit with prlimit, or leave out --in-process",
            left / 1024,
            bytes / 1024
        );
    }
    Ok(())
}

/// Whether a tool is sampling the process through a stub, or is just about to.
pub fn is_in_use(pid: i32) -> bool {
    let Some(tid) = target::live_thread(pid, 0) else {
        return false;
    };
    let Ok(memory) = Memory::of(tid) else {
        return false;
    };
    let stubs = find_stubs(&memory, &target::mappings(tid).unwrap_or_default());
    // A relative's stub is probed here too, but a fork wipes the data.
    stubs
        .iter()
        .find(|stub| stub.is_probed)
        .is_some_and(|stub| {
            StubData {
                memory,
                address: stub.header.data,
            }
            .state()
            .is_ok_and(|state| state.interval != 0)
        })
}

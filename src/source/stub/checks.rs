//! Refuses what cannot be proved safe, before anything is written.

use super::Allocator;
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
use std::sync::Arc;

/// Another tracer's probe on a function is within this many bytes of its start.
const PROBED_BYTES: u64 = 256;

/// `borrows_files` is whether the tool gets the stub's files from the ptracer.
pub fn check_process(tid: i32, borrows_files: bool) -> Result<()> {
    let policy = std::fs::read_to_string("/proc/sys/vm/memfd_noexec").unwrap_or_default();
    ensure!(
        policy.trim() != "2",
        "vm.memfd_noexec is 2, which forbids code like the stub's; lower it, or leave out \
         --in-process"
    );
    let own = target::mappings(std::process::id() as i32)?;
    if let Some(mapping) = own.iter().find(|it| it.inode != 0 && !borrows_files) {
        File::open(target::mapped_path(
            std::process::id() as i32,
            &mapping.range,
        ))
        .context(
            "the stub is written through /proc/PID/map_files, which needs CAP_CHECKPOINT_RESTORE",
        )?;
    }
    ensure!(
        !has_shadow_stack(tid),
        "it runs with a shadow stack; start it with {NO_SHADOW_STACK}"
    );
    Ok(())
}

/// A process's code, as it will be once this tool's own probes are out.
pub struct CodeView<'a> {
    memory: &'a Memory,
    /// The address of each of those, and the file's bytes there.
    probes: Vec<(u64, Vec<u8>)>,
}

impl<'a> CodeView<'a> {
    /// `probed` are the allocators that have the tool's probes.
    pub fn new(memory: &'a Memory, probed: &'a [Allocator]) -> Self {
        let probes_of = |allocator: &'a Allocator| {
            allocator.object.plan.probes.iter().filter_map(|probe| {
                let image = allocator.object.image.as_ref()?;
                let address = image.address_of(probe.offset)?;
                let original = image.bytes(address, BREAKPOINT.len() as u64);
                Some((address.wrapping_add(allocator.bias), original))
            })
        };
        let probes = probed.iter().flat_map(probes_of).collect();
        Self { memory, probes }
    }

    pub fn is_probed_at(&self, address: u64) -> bool {
        self.probes.iter().any(|probe| probe.0 == address) && self.memory.has(address, &BREAKPOINT)
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> std::io::Result<()> {
        self.memory.read(address, bytes)?;
        for (probe, original) in &self.probes {
            let rest = bytes.get_mut(probe.wrapping_sub(address) as usize..);
            if let Some(rest) = rest.filter(|rest| rest.starts_with(&BREAKPOINT)) {
                rest[..original.len()].copy_from_slice(original);
            }
        }
        Ok(())
    }

    fn has(&self, address: u64, expected: &[u8]) -> bool {
        let mut bytes = vec![0; expected.len()];
        self.read(address, &mut bytes).is_ok() && bytes == expected
    }
}

/// Fails if any of its functions cannot be patched safely, in this process as it now is.
pub fn check_allocator(
    allocator: &Allocator,
    memory: &CodeView<'_>,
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

/// `mlockall` fails if all of a process's mappings together are over its limit for locked memory, so
/// the stub could make a later call of that fail.
pub fn check_future_locking(tid: i32, mappings: &[Mapping], objects: &Objects) -> Result<()> {
    const CAP_IPC_LOCK: u32 = 14;
    let limits = Limits::from_file(proc_path(tid, "limits")).context("cannot read its limits")?;
    let status = Status::of(tid).context("it has exited")?;
    let LimitValue::Value(limit) = limits.max_locked_memory.soft_limit else {
        return Ok(());
    };
    let kibibytes = |name| status.number(name).unwrap_or(0) as u64;
    let is_at_risk = status.mask("CapEff") >> CAP_IPC_LOCK & 1 == 0
        && kibibytes("VmLck") == 0
        && 1024 * kibibytes("VmSize") <= limit;
    let may_lock = |object: &&Arc<Object>| {
        object
            .image
            .as_ref()
            .is_some_and(|it| it.symbols.imports("mlockall"))
            && mappings
                .iter()
                .any(|it| object.is_mapped_by(&it.path, it.inode))
    };
    if is_at_risk && let Some(object) = objects.values().find(may_lock) {
        bail!(
            "{} may yet lock all its memory, and with the stub that could be over its \
             RLIMIT_MEMLOCK; lift the limit with prlimit, or leave out --in-process",
            from_bytes(&object.path)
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

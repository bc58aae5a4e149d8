//! Finds the stubs in a process, and takes their jumps out of its code.
//!
//! A stub stays mapped, because a thread, a signal frame or a suspended fiber may still be inside
//! it. For the same reason a relay stays in its padding.

use super::hooks;
use super::image::Template;
use crate::arch::{BREAKPOINT, Jump};
use crate::bpf::{StubData, StubHeader};
use crate::source::claims::Claim;
use crate::target::ptracer::{Busy, Edit, NoDeadlines, Ptracer, jumps_to_stub};
use crate::target::{self, Mapping, Memory};
use anyhow::{Context, Result, ensure};
use std::time::Duration;

/// A stub that has been written, and is mapped in a process.
pub struct Found {
    pub inode: u64,
    pub header: StubHeader,
    /// Those of its jumps and swaps that are in place now.
    pub jumps: Vec<Jump>,
    /// Whether a tool is listening to it. The kernel takes the breakpoint away when that tool dies.
    pub is_probed: bool,
}

pub fn find_stubs(memory: &Memory, mappings: &[Mapping]) -> Vec<Found> {
    let read = |mapping: &Mapping| {
        let header = StubHeader::read(memory, mapping.range.start)?;
        let jumps = (header.jumps.iter()).filter(|jump| is_in_place(jump, memory, mapping));
        let swaps = (header.swaps.iter()).filter(|swap| memory.has(swap.address, &swap.bytes));
        let jumps = jumps.chain(swaps).cloned().collect();
        Some(Found {
            inode: mapping.inode,
            is_probed: memory.has(header.trap, &BREAKPOINT),
            jumps,
            header,
        })
    };
    mappings
        .iter()
        .filter(|mapping| mapping.is_stub())
        .filter_map(read)
        .collect()
}

/// The kernel can fail to take its breakpoint away, if the tool is killed while it does. So a tool
/// that listens to a stub also keeps a shared lock on the stub's file.
pub fn is_abandoned(tid: i32, stub: &Found, mappings: &[Mapping]) -> bool {
    let mapping = mappings
        .iter()
        .find(|it| it.is_stub() && it.inode == stub.inode);
    let file = mapping.and_then(|it| std::fs::File::open(target::mapped_path(tid, &it.range)).ok());
    file.is_some_and(|file| file.try_lock().is_ok())
}

/// A closed free list looks the same for every stub. This leaves those that a stub of the present
/// trace has to that one, so that they are not undone as another's.
pub fn keep_own_changes(stubs: &mut [Found], is_own: impl Fn(u64) -> bool) {
    let own = stubs.iter().filter(|stub| is_own(stub.inode));
    let addresses: Vec<u64> = (own.flat_map(|stub| &stub.jumps).map(|it| it.address)).collect();
    for stub in stubs.iter_mut().filter(|stub| !is_own(stub.inode)) {
        stub.jumps.retain(|jump| !addresses.contains(&jump.address));
    }
}

/// A short jump is the same for every stub, so it is known by where its relay leads.
fn is_in_place(jump: &Jump, memory: &Memory, stub: &Mapping) -> bool {
    memory.has(jump.address, &jump.bytes)
        && jumps_to_stub(jump.address, memory, std::slice::from_ref(stub))
}

pub fn is_patched(tid: i32, mappings: &[Mapping]) -> bool {
    mappings.iter().any(Mapping::is_stub)
        && Memory::of(tid).is_ok_and(|memory| {
            find_stubs(&memory, mappings)
                .iter()
                .any(|stub| !stub.jumps.is_empty())
        })
}

/// Puts the original code back where any of these stubs has a jump. Returns the length of the
/// pause, if one was needed.
pub fn undo(ptracer: &Ptracer, pid: i32, stubs: &[&Found]) -> Result<Option<Duration>> {
    let edit = |jump: &Jump| Edit {
        address: jump.address,
        old: jump.bytes.clone(),
        new: jump.original.clone(),
        // Its library may be unloaded by now.
        is_optional: true,
    };
    let edits: Vec<Edit> = stubs
        .iter()
        .flat_map(|stub| &stub.jumps)
        .map(edit)
        .collect();
    if edits.is_empty() {
        Ok(None)
    } else {
        ptracer.edit(pid, edits).map(Some)
    }
}

/// The other processes that have jumps to one of this one's stubs, which no tool is listening to.
/// They got them by a fork.
pub fn relatives(pid: i32) -> Vec<i32> {
    let stubs_of = |pid: i32| {
        let tid = target::live_thread(pid, 0)?;
        Some(find_stubs(
            &Memory::of(tid).ok()?,
            &target::mappings(tid).ok()?,
        ))
    };
    let inodes: Vec<u64> = stubs_of(pid)
        .unwrap_or_default()
        .iter()
        .map(|stub| stub.inode)
        .collect();
    if inodes.is_empty() {
        return Vec::new();
    }
    let is_left =
        |stub: &Found| inodes.contains(&stub.inode) && !stub.jumps.is_empty() && !stub.is_probed;
    let others = target::all_pids().filter(|&other| other != pid);
    others
        .filter(|&other| stubs_of(other).is_some_and(|stubs| stubs.iter().any(is_left)))
        .collect()
}

/// `--restore`. Returns the number of functions that were patched. It needs no BPF.
pub fn restore_process(pid: i32) -> Result<usize> {
    let tid = target::live_thread(pid, 0).with_context(|| format!("there is no process {pid}"))?;
    // No tool may take the stub over meanwhile.
    let _claim = Claim::take(pid, false)?;
    target::check_map_lock(tid, target::MapUse::Read)
        .with_context(|| format!("cannot restore process {pid} now"))?;
    let cannot_look = || format!("cannot look inside process {pid}: that needs CAP_SYS_PTRACE");
    let memory = Memory::writable(tid).with_context(cannot_look)?;
    let stubs = find_stubs(&memory, &target::mappings(tid).with_context(cannot_look)?);
    let patched: Vec<&Found> = stubs.iter().filter(|stub| !stub.jumps.is_empty()).collect();
    ensure!(
        !patched.iter().any(|stub| stub.is_probed),
        "a tool is still tracing process {pid} with a stub; stop that one, and it restores \
         the code itself"
    );
    let Some(stub) = patched.first() else {
        return Ok(0);
    };
    if stub.header.version == Template::new()?.version {
        StubData {
            memory: Memory::writable(tid)?,
            address: stub.header.data,
        }
        .stop()?;
    }
    let ptracer = Ptracer::start(
        Duration::from_millis(200),
        Box::new(NoDeadlines),
        Busy::default(),
    )?;
    let repaired = hooks::repair_unwatched(&ptracer, pid, &memory, &patched);
    let undone = repaired.and_then(|()| undo(&ptracer, pid, &patched));
    ptracer.let_go();
    undone.with_context(|| format!("cannot restore process {pid}"))?;
    Ok(patched.iter().map(|stub| stub.jumps.len()).sum())
}

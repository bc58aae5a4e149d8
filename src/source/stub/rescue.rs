//! Puts the original code back when the thread that traces is stuck, and the tool gives up.

use super::restore::{find_stubs, undo};
use crate::sync::lock;
use crate::target::ptracer::Ptracer;
use crate::target::{self, Memory};
use foldhash::HashSet;
use std::sync::Mutex;

/// The way to the trace's ptracer, and the inodes of the stubs that the trace has used.
static IN_USE: Mutex<Option<(Ptracer, HashSet<u64>)>> = Mutex::new(None);

pub fn note(ptracer: &Ptracer, used: &HashSet<u64>) {
    *lock(&IN_USE) = Some((ptracer.second_handle(), used.clone()));
}

/// The trace has put everything back by itself.
pub fn forget() {
    *lock(&IN_USE) = None;
}

/// Returns the processes that may still have jumps to a stub.
pub fn rescue() -> Vec<i32> {
    let Some((ptracer, used)) = lock(&IN_USE).take() else {
        return Vec::new();
    };
    let restore = |pid: i32| -> anyhow::Result<()> {
        let Some(tid) = target::live_thread(pid, 0) else {
            return Ok(());
        };
        let mut mappings = match target::mappings(tid) {
            Err(error) if error.kind() == std::io::ErrorKind::TimedOut => return Err(error.into()),
            mappings => mappings.unwrap_or_default(),
        };
        mappings.retain(|mapping| mapping.is_stub() && used.contains(&mapping.inode));
        if !mappings.is_empty() {
            let stubs = find_stubs(&Memory::of(tid)?, &mappings);
            undo(&ptracer, pid, &stubs.iter().collect::<Vec<_>>())?;
        }
        Ok(())
    };
    target::all_pids()
        .filter(|&pid| restore(pid).is_err())
        .collect()
}

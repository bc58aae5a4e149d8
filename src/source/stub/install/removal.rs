//! Takes the stubs' jumps out of the processes again.

use super::Stubs;
use crate::model::SpaceId;
use crate::source::stub::restore::{Found, find_stubs, undo};
use crate::source::stub::{hooks, rescue};
use crate::target::{self, Memory};
use foldhash::HashSet;

impl Stubs {
    /// The space has gone, or its process has left the selection.
    pub fn close(&mut self, space: SpaceId) {
        self.repair_for_later_hooks(space);
        self.withdraw(space);
        self.own_memory.remove(&space);
        self.steering.journals.remove(space);
    }

    /// Takes the jumps out of a process that has got them by a fork, and has not been steered.
    pub fn withdraw_inherited(&self, pid: i32) {
        self.restore_unwatched(pid);
    }

    /// For a process that is about to write over the start of a patched function.
    pub fn make_way_for_hook(&mut self, space: SpaceId) {
        self.repair_copies(space);
        self.withdraw(space);
    }

    fn repair_for_later_hooks(&self, space: SpaceId) {
        let Some(steered) = self.steering.spaces.get(&space) else {
            return;
        };
        let (memory, watch) = (&steered.data.memory, &steered.watch);
        // After an exit or an exec, none of the space's memory can be read.
        if memory.words(steered.data.address, 1).is_err() {
            return;
        }
        if hooks::may_be_prepared(steered.pid, memory, watch) {
            self.repair_copies(space);
        }
    }

    fn repair_copies(&self, space: SpaceId) {
        if let Some(steered) = self.steering.spaces.get(&space)
            && let Ok(ptracer) = self.ptracing.start()
        {
            let memory = &steered.data.memory;
            let repair = || hooks::repair_copies(ptracer, steered.pid, memory, &steered.watch);
            // It fails only for a process that has gone, or is stuck.
            let _ = self.ptracing.busy.during(repair);
        }
    }

    /// Stops the space's stubs, and takes their jumps out.
    pub fn withdraw(&mut self, space: SpaceId) {
        self.waiting.forget(space);
        self.steering.look_at_jumps(space);
        let Some((steered, exists)) = self.steering.stop(space) else {
            return;
        };
        if exists {
            self.restore(steered.pid, &steered.stubs);
        }
        let is_shared = |inode: &u64| {
            self.steering
                .spaces
                .values()
                .any(|other| other.stubs.contains(inode))
        };
        let unused: Vec<u64> = steered
            .stubs
            .iter()
            .copied()
            .filter(|inode| !is_shared(inode))
            .collect();
        self.closer.close(
            unused
                .iter()
                .filter_map(|inode| self.probes.remove(inode))
                .collect(),
        );
    }

    fn restore_unwatched(&self, pid: i32) -> bool {
        let Some((memory, stubs)) = stubs_in(pid, &self.used) else {
            return false;
        };
        if let Ok(ptracer) = self.ptracing.start() {
            let repair = || hooks::repair_unwatched(ptracer, pid, &memory, &Vec::from_iter(&stubs));
            // It fails only for a process that has gone, or is stuck.
            let _ = self.ptracing.busy.during(repair);
        }
        self.take_jumps_out(pid, &stubs)
    }

    fn restore(&self, pid: i32, inodes: &HashSet<u64>) {
        if let Some((_, stubs)) = stubs_in(pid, inodes) {
            self.take_jumps_out(pid, &stubs);
        }
    }

    /// Returns whether the process had jumps to any of these stubs.
    fn take_jumps_out(&self, pid: i32, stubs: &[Found]) -> bool {
        match self
            .ptracing
            .start()
            .and_then(|ptracer| undo(ptracer, pid, &stubs.iter().collect::<Vec<_>>()))
        {
            Ok(None) => false,
            Ok(Some(paused)) => {
                self.log.detail(&format!(
                    "paused process {pid} for {:.2} ms to restore it",
                    paused.as_secs_f64() * 1e3
                ));
                true
            }
            Err(_) if target::live_thread(pid, 0).is_none() => false,
            Err(error) => {
                self.warn_not_restored(pid, &error);
                false
            }
        }
    }

    fn warn_not_restored(&self, pid: i32, error: &anyhow::Error) {
        self.log.warn(format!(
            "cannot restore the code of process {pid}: {error:#}; it runs on correctly, and \
             `mem-leak --restore -p {pid}` tries again"
        ));
    }

    /// Puts back the code of every process that has one of this trace's stubs.
    pub fn end(&mut self) {
        self.steering.journals.cut_all();
        self.steering.tick(&Default::default());
        let spaces = self.steering.spaces.iter();
        for (space, pid) in spaces.map(|(&id, it)| (id, it.pid)).collect::<Vec<_>>() {
            let tid = target::live_thread(pid, 0).unwrap_or(pid);
            if let Err(cause) = target::check_map_lock(tid, target::MapUse::Write) {
                self.warn_not_restored(pid, &cause.into());
                // To remove the stub's probe, the kernel would wait for that lock too.
                crate::files::leave_links_to_child(&target::proc_path(tid, "mem"));
                self.steering.spaces.remove(&space);
            } else {
                self.repair_for_later_hooks(space);
                self.steering.look_at_jumps(space);
                self.steering.stop(space);
                self.restore(pid, &self.used);
            }
        }
        // A child has its parent's jumps, traced or not, and may have children of its own until it
        // is restored.
        let Some(since) = self.first_used.take() else {
            return;
        };
        let mut seen = HashSet::default();
        loop {
            let is_recent =
                |&pid: &i32| target::stat(pid).is_some_and(|stat| stat.starttime >= since);
            let candidates: Vec<i32> = target::all_pids()
                .filter(|&pid| seen.insert(pid))
                .filter(is_recent)
                .collect();
            let restored = candidates
                .into_iter()
                .filter(|&pid| self.restore_unwatched(pid))
                .count();
            if restored == 0 {
                break;
            }
        }
        rescue::forget();
        self.closer
            .close(std::mem::take(&mut self.probes).into_values().collect());
    }
}

/// None if the process has none of these.
fn stubs_in(pid: i32, inodes: &HashSet<u64>) -> Option<(Memory, Vec<Found>)> {
    let tid = target::live_thread(pid, 0)?;
    let mut mappings = target::mappings(tid).ok()?;
    mappings.retain(|mapping| mapping.is_stub() && inodes.contains(&mapping.inode));
    let memory = mappings.first().and_then(|_| Memory::of(tid).ok())?;
    let stubs = find_stubs(&memory, &mappings);
    Some((memory, stubs))
}

impl Drop for Stubs {
    fn drop(&mut self) {
        self.end();
    }
}

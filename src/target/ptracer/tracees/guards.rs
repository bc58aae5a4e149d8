//! What has to be known of a process's breakpoints, in order to repair its copies of them.

use super::{Process, Tracees};
use crate::arch::BREAKPOINT;
use crate::target::ptracer::copies::{Signs, Sweep, search};
use crate::target::ptracer::{Breakpoint, Edit, breakpoints};
use crate::target::{Memory, mappings_of_stopped, stat};
use rangemap::RangeSet;

/// It is void after an exec.
#[derive(Clone, Default)]
pub(super) struct Guard {
    pub breakpoints: Vec<Breakpoint>,
    /// Where copies of them were, away from their originals.
    pub repaired: Vec<u64>,
    signs: Signs,
    /// Memory that is searched only where it is executable.
    spared: RangeSet<u64>,
    is_swept: bool,
}

impl Guard {
    /// For a thread that has just made some code writable. The process may protect it again before
    /// it is swept.
    pub fn look_for_hooks(&mut self, tid: i32) {
        if !self.breakpoints.is_empty()
            && let (Ok(mappings), Ok(memory)) = (mappings_of_stopped(tid), Memory::of(tid))
        {
            self.signs.look(&self.breakpoints, &memory, &mappings);
        }
    }

    fn needs_sweep(&self) -> bool {
        !self.breakpoints.is_empty() && !self.is_swept
    }

    fn sweep(&self, pid: i32, spared: RangeSet<u64>) -> Sweep {
        Sweep {
            pid,
            breakpoints: self.breakpoints.clone(),
            signs: self.signs.clone(),
            spared,
        }
    }
}

impl Process {
    fn add_breakpoints(&mut self, new: Vec<Breakpoint>) {
        let guard = &mut self.guard;
        let stays = |known: &Breakpoint| new.iter().all(|it| it.address != known.address);
        guard.breakpoints.retain(stays);
        for new in &new {
            if !self.probed.iter().any(|known| known.is_same_probe(new)) {
                self.probed.push(*new);
            }
        }
        guard.breakpoints.extend(new);
        guard.is_swept = false;
    }
}

impl Tracees {
    pub fn guard(&mut self, pid: i32, breakpoints: Vec<Breakpoint>, spared: RangeSet<u64>) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.add_breakpoints(breakpoints);
            process.guard.spared = spared;
        }
    }

    /// For new code that the tool has not looked at. The kernel puts the breakpoints back into a
    /// file that was probed before.
    pub fn guard_new_code(&mut self, pid: i32, tid: i32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.add_breakpoints(breakpoints::where_mapped(tid, &process.probed));
        }
    }

    /// A thread may have run into a breakpoint that one of these is about to replace, and have yet
    /// to take its signal.
    pub fn note_edits(&mut self, pid: i32, edits: &[Edit]) {
        if let Some(process) = self.processes.get_mut(&pid) {
            let repairs = edits.iter().filter(|it| it.old.starts_with(&BREAKPOINT));
            process.guard.repaired.extend(repairs.map(|it| it.address));
        }
    }

    /// The held processes that may have copies.
    pub fn unswept(&self) -> impl Iterator<Item = i32> {
        let all = self.processes.iter();
        all.filter(|(_, it)| !it.released && it.guard.needs_sweep())
            .map(|(&pid, _)| pid)
    }

    /// None if the process needs none.
    pub fn sweep_of(&self, pid: i32) -> Option<Sweep> {
        let guard = &self.processes.get(&pid).filter(|it| !it.released)?.guard;
        (guard.needs_sweep()).then(|| guard.sweep(pid, guard.spared.clone()))
    }

    pub fn note_swept(&mut self, pid: i32) {
        if let Some(process) = self.processes.get_mut(&pid) {
            process.guard.is_swept = true;
        }
    }

    /// A child that is not followed has its parent's breakpoints and its copies of them, and nobody
    /// would repair those later. They are of no use there, so they go before it runs. A child that
    /// shares its parent's memory keeps them.
    pub(super) fn clean_child(&mut self, pid: i32) {
        let Some(child) = self.processes.get_mut(&pid) else {
            return;
        };
        let guard = &mut child.guard;
        if guard.breakpoints.is_empty() || !has_own_memory(pid) {
            return;
        }
        let (Ok(mappings), Ok(memory)) = (mappings_of_stopped(pid), Memory::writable(pid)) else {
            return;
        };
        for breakpoint in &guard.breakpoints {
            breakpoint.erase(&memory, &mappings);
        }
        guard.signs.look(&guard.breakpoints, &memory, &mappings);
        // To read a large heap at every fork would be a harm too, so that takes a sign of a hook.
        let has_sign = !guard.signs.is_empty() || mappings.iter().any(search::may_have_copied_code);
        if has_sign && guard.needs_sweep() {
            let sweep = guard.sweep(pid, search::all_memory());
            self.sweeps_of_children.push(sweep);
            child.awaits_sweep = true;
        }
    }

    pub fn awaits_sweep(&self, pid: i32) -> bool {
        self.processes.get(&pid).is_some_and(|it| it.awaits_sweep)
    }

    /// The child runs on, and stays held for the rest of its sweep.
    pub fn let_child_run_held(&mut self, pid: i32) {
        if let Some(child) = self.processes.get_mut(&pid).filter(|it| it.awaits_sweep) {
            child.released = false;
            child.scope.children = false;
            self.let_child_run(pid);
        }
    }

    pub fn let_child_run(&mut self, pid: i32) {
        let child = self.processes.get_mut(&pid);
        if child.is_some_and(|it| std::mem::take(&mut it.awaits_sweep)) {
            self.go_on(pid);
        }
    }
}

fn has_own_memory(child: i32) -> bool {
    const KCMP_VM: i32 = 1;
    let parent = stat(child).map_or(0, |it| it.ppid);
    // SAFETY: no pointers.
    unsafe { libc::syscall(libc::SYS_kcmp, parent, child, KCMP_VM, 0, 0) > 0 }
}

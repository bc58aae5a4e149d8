//! Watches what code the targets have mapped, so that its tables are loaded and its allocators probed.

use super::bpf::{CodeFile, Program};
use super::loader::Loader;
use super::probes::Coverage;
use crate::files::Root;
use crate::log::Log;
use crate::model::{Process, ProcessTable, SeenFile, Transition, View};
use crate::target::{self, Status, proc_path};
use crate::text::from_bytes;
use anyhow::{Result, bail};
use foldhash::{HashMap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::{Arc, Weak};

pub struct CodeWatcher {
    pub loader: Loader,
    /// None if no allocator is probed.
    pub coverage: Option<Coverage>,
    /// Processes whose mappings have changed, and whether each waits for us.
    changed: HashMap<i32, bool>,
    /// For each process, the devices and inodes of the files that have been looked at since its exec.
    looked_at: HashMap<i32, HashSet<(Vec<u8>, u64)>>,
    roots: Roots,
    program: Rc<Program>,
    log: Log,
    ended: bool,
}

impl CodeWatcher {
    pub fn new(program: Rc<Program>, loader: Loader, coverage: Option<Coverage>, log: &Log) -> Self {
        let (changed, looked_at, roots) = Default::default();
        Self { loader, coverage, changed, looked_at, roots, program, log: log.clone(), ended: false }
    }

    pub fn follow(&mut self, transition: &Transition, processes: &ProcessTable) {
        match *transition {
            Transition::Joined { pid } => self.begin(processes.get(pid), false, false),
            Transition::Forked { pid } => self.begin(processes.get(pid), target::is_held_by_us(pid), false),
            Transition::Executed { pid, by_other_thread, .. } => {
                if by_other_thread && let Some(coverage) = &mut self.coverage {
                    coverage.probes.detach_now(pid);
                }
                self.begin(processes.get(pid), target::is_held_by_us(pid), true);
            }
            Transition::ThreadExited { pid, tid } => {
                if !self.ended
                    && let Some(coverage) = &mut self.coverage
                {
                    coverage.thread_gone(pid, tid);
                }
            }
            Transition::Gone { pid } => {
                self.changed.remove(&pid);
                self.looked_at.remove(&pid);
                if let Some(coverage) = &mut self.coverage {
                    coverage.forget(pid);
                }
            }
            Transition::Space(_) => {}
        }
    }

    fn begin(&mut self, process: Option<&Process>, held: bool, after_exec: bool) {
        let Some(&Process { pid, ref space, .. }) = process else { return };
        if space.pid == pid {
            space.set_view(View { identity: identity(pid), ..space.view() });
        }
        if held && after_exec {
            space.set_traced_from_start(true);
        }
        if let Some(coverage) = &mut self.coverage {
            coverage.begin(pid, !held && !after_exec);
        }
        self.looked_at.remove(&pid);
        self.changed.insert(pid, held);
    }

    pub fn code_mapped(&mut self, pid: i32, stopping: bool) {
        *self.changed.entry(pid).or_insert(true) &= stopping;
    }

    pub fn file_seen(&mut self, seen: &SeenFile, code: &CodeFile, processes: &ProcessTable) {
        let root = processes.get(code.pid).and_then(|process| process.space.view().root);
        self.loader.add_reported(seen, code, root);
    }

    /// Looks at every process whose mappings have changed.
    pub fn catch_up(&mut self, processes: &ProcessTable) -> Result<()> {
        for (pid, held) in std::mem::take(&mut self.changed) {
            if let Some(process) = processes.get(pid) {
                self.look_at(process, held)?;
            }
        }
        Ok(())
    }

    /// Loads the tables of the process's code, and probes any allocator in it.
    pub fn look_at(&mut self, &Process { pid, ref space, .. }: &Process, held: bool) -> Result<()> {
        if self.ended {
            return Ok(());
        }
        let Some(tid) = target::live_thread(pid, 0) else { return Ok(()) };
        let mappings = match target::mappings(tid) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                let message = format!(
                    "cannot look inside process {pid}: that needs CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH, or its own user"
                );
                if !self.program.is_tracing() {
                    bail!(message);
                }
                self.log.warn(message);
                return Ok(());
            }
            mappings => mappings.unwrap_or_default(),
        };
        if let Some(root) = self.roots.of(tid) {
            space.set_view(View { root: Some(root), ..space.view() });
        }
        let looked_at = self.looked_at.entry(pid).or_default();
        for mapping in mappings.iter().filter(|mapping| mapping.allows(b'x') && mapping.inode != 0) {
            let identity = (mapping.device.clone(), mapping.inode);
            if looked_at.contains(&identity) {
                continue;
            }
            match self.loader.add_mapped(tid, mapping, space.view().root) {
                Ok((object, file)) => {
                    if let Some(coverage) = &mut self.coverage {
                        coverage.probe(pid, &object, file, held)?;
                    }
                    looked_at.insert(identity);
                }
                // The process may have moved on since its mappings were read.
                Err(_) if !target::mappings(tid).is_ok_and(|now| now.iter().any(|it| it.range == mapping.range)) => {}
                Err(error) => self.log.warn(format!(
                    "cannot open {}: {error:#}; an allocator in it would go untraced (a deleted file needs CAP_CHECKPOINT_RESTORE)",
                    from_bytes(&mapping.path)
                )),
            }
        }
        Ok(())
    }

    pub fn warn_if_unprobed(&self, process: &Process) {
        let was_looked_at = self.looked_at.get(&process.pid).is_some_and(|files| !files.is_empty());
        if was_looked_at && self.coverage.as_ref().is_some_and(|coverage| !coverage.has_allocator(process.pid)) {
            self.log.warn(format!(
                "no allocator was found in {}, so nothing is counted for it; try malloc-stacks --source faults",
                process.space.comm()
            ));
        }
    }

    /// Removes the probes.
    pub fn end(&mut self, processes: &ProcessTable) {
        for process in processes.live() {
            self.warn_if_unprobed(process);
        }
        self.ended = true;
        if let Some(coverage) = &mut self.coverage {
            coverage.probes.detach_all();
        }
    }
}

fn identity(pid: i32) -> Option<(i64, u64)> {
    let started = procfs::boot_time_secs().ok()? + target::stat(pid)?.starttime / procfs::ticks_per_second();
    Some((Status::of(pid)?.number("NSpid")?, started))
}

/// Processes with the same mount namespace and root share one descriptor.
#[derive(Default)]
struct Roots(HashMap<(PathBuf, (u64, u64)), Weak<Root>>);

impl Roots {
    fn of(&mut self, tid: i32) -> Option<Arc<Root>> {
        let root = Root::at(proc_path(tid, "root")).ok()?;
        let key = (std::fs::read_link(proc_path(tid, "ns/mnt")).ok()?, root.identity().ok()?);
        if let Some(known) = self.0.get(&key).and_then(Weak::upgrade) {
            return Some(known);
        }
        let root = Arc::new(root);
        self.0.retain(|_, root| root.strong_count() > 0);
        self.0.insert(key, Arc::downgrade(&root));
        Some(root)
    }
}

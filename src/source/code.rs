//! Watches what code the targets have mapped, so that its tables are loaded and its allocators probed.

use super::Holding;
use super::bpf::{CodeFile, Program};
use super::coverage::{Coverage, Mapped};
use super::holding::Holds;
use super::loader::Loader;
use super::roots::Roots;
use super::runtimes;
use crate::log::Log;
use crate::model::{Process, ProcessTable, Region, SeenFile, SpaceEvent, Transition, View};
use crate::objects::Object;
use crate::target::hold::Missed;
use crate::target::{self, Mapping, Status};
use crate::text::from_bytes;
use anyhow::{Result, bail};
use foldhash::{HashMap, HashSet};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::sync::Arc;

/// What is known of the program that a process runs now.
#[derive(Default)]
struct Watched {
    /// The device, inode and address of each file that has been looked at.
    files: HashSet<(Vec<u8>, u64, u64)>,
    needs_ptrace: bool,
    /// Its name when its files were last looked at.
    comm: String,
}

pub struct CodeWatcher {
    pub loader: Loader,
    /// None if no allocator is probed.
    pub coverage: Option<Coverage>,
    /// Processes whose mappings have to be read, and whether each waits for us.
    changed: HashMap<i32, bool>,
    watched: HashMap<i32, Watched>,
    roots: Roots,
    holds: Rc<Holds>,
    program: Rc<Program>,
    log: Log,
    ended: bool,
}

impl CodeWatcher {
    pub fn new(program: Rc<Program>, holds: Rc<Holds>, loader: Loader, coverage: Option<Coverage>, log: &Log) -> Self {
        let (changed, watched, roots) = Default::default();
        Self { loader, coverage, changed, watched, roots, holds, program, log: log.clone(), ended: false }
    }

    pub fn follow(&mut self, transition: &Transition, processes: &ProcessTable) {
        let (pid, held) = match *transition {
            Transition::Joined { pid } => (pid, false),
            Transition::Forked { pid, held } | Transition::Executed { pid, held, .. } => (pid, held),
            Transition::ThreadExited { pid, tid } => {
                if !self.ended
                    && let Some(coverage) = &mut self.coverage
                {
                    coverage.thread_gone(pid, tid);
                }
                return;
            }
            Transition::Gone { pid } => return self.forget(pid),
            Transition::Space(SpaceEvent::Closed { space, .. }) => {
                if let Some(stubs) = self.coverage.as_mut().and_then(|coverage| coverage.stubs.as_mut()) {
                    stubs.close(space);
                }
                return;
            }
            Transition::Space(SpaceEvent::Retired(space)) => return self.program.remove_python(space),
            Transition::Space(_) => return,
        };
        let Some(Process { space, .. }) = processes.get(pid) else { return };
        if space.pid == pid {
            space.set_view(View { identity: identity(pid), ..space.view() });
        }
        if let Some(coverage) = &mut self.coverage {
            match *transition {
                Transition::Executed { is_new, by_other_thread, .. } => {
                    space.set_traced_from_start(held);
                    coverage.executed(pid, is_new, by_other_thread);
                }
                _ => coverage.started(pid, held),
            }
        }
        self.watched.insert(pid, Watched::default());
        self.changed.insert(pid, held);
    }

    fn forget(&mut self, pid: i32) {
        let was_looked_at = self.changed.remove(&pid).is_none_or(|held| held);
        let watched = self.watched.remove(&pid).filter(|watched| !watched.files.is_empty());
        if let Some(coverage) = &mut self.coverage {
            // It had new code, and was gone before anyone could see whether that needed probes.
            if !was_looked_at && !self.ended && !coverage.probes.has(pid) {
                coverage.joined_late(pid);
            }
            // One that was late may have had an allocator by the time that it went.
            if let Some(watched) = watched
                && !self.ended
                && !coverage.is_late(pid)
            {
                coverage.expect_allocator(pid, &watched.comm);
            }
            coverage.forget(pid);
        }
    }

    /// A process has mapped this file's code. Its table is loaded by now, so most files need no more.
    pub fn code_mapped(&mut self, pid: i32, file: Region, held: bool) {
        if self.loader.objects.get(&file).is_none_or(|object| object.needs_tool()) {
            *self.changed.entry(pid).or_insert(true) &= held;
            // It may be back at an address where it was before.
            self.watched.entry(pid).or_default().files.clear();
        }
    }

    pub fn code_moved(&mut self, pid: i32) {
        self.changed.entry(pid).or_insert(false);
    }

    pub fn file_seen(&mut self, seen: &SeenFile, code: &CodeFile, processes: &ProcessTable) {
        let root = processes.get(code.pid).and_then(|process| process.space.view().root);
        self.loader.add_reported(seen, code, root);
    }

    /// The holder let the process go on, where the tool took it to be waiting.
    pub fn missed(&mut self, missed: &Missed, processes: &ProcessTable) -> Result<()> {
        let process = processes.get(missed.pid);
        if let Some(process) = process {
            process.space.set_traced_from_start(false);
            self.look_at(process, false)?;
        }
        if let Some(coverage) = &mut self.coverage {
            coverage.missed(missed, process.is_some());
        }
        Ok(())
    }

    /// Looks at every process whose mappings have changed.
    pub fn catch_up(&mut self, processes: &ProcessTable) -> Result<()> {
        for pid in self.coverage.as_mut().map(|coverage| coverage.retries.take_due()).unwrap_or_default() {
            self.watched.entry(pid).or_default().files.clear();
            self.changed.entry(pid).or_insert(false);
        }
        for (pid, held) in std::mem::take(&mut self.changed) {
            if let Some(process) = processes.get(pid) {
                self.look_at(process, held)?;
            }
        }
        Ok(())
    }

    /// Loads the tables of the process's code, and probes any allocator in it.
    fn look_at(&mut self, process: &Process, held: bool) -> Result<()> {
        let (pid, space) = (process.pid, &process.space);
        let Some(tid) = target::live_thread(pid, 0) else { return Ok(()) };
        if self.ended {
            return Ok(());
        }
        if let Some(coverage) = &mut self.coverage {
            coverage.begin_look(pid);
        }
        let mappings = self.read_mappings(pid, tid)?;
        if let Some(root) = self.roots.of(tid) {
            space.set_view(View { root: Some(root), ..space.view() });
        }
        if let Some(coverage) = &mut self.coverage
            && !coverage.can_trace(pid, tid, &mappings)?
        {
            return Ok(());
        }
        self.watched.entry(pid).or_default().comm = space.comm().to_string();
        let program = target::stat(tid).map_or(0..0, |stat| stat.startcode..stat.endcode);
        let mut new_files = Vec::new();
        for mapping in mappings.iter().filter(|mapping| mapping.allows(b'x')) {
            let is_program = mapping.range.start < program.end && program.start < mapping.range.end;
            // A program that has been upgraded has no name either.
            let is_original =
                || target::proc_path(tid, "exe").metadata().is_ok_and(|exe| exe.ino() as u32 == mapping.inode as u32);
            if is_program && mapping.may_be_copied_code() && !is_original() {
                self.look_at_moved(process, tid, &mapping.range, program.start);
            } else if mapping.inode != 0 {
                new_files.extend(self.look_at_file(process, tid, mapping, is_program));
            }
        }
        for (index, copy) in mappings.iter().enumerate() {
            if !(copy.range.start < program.end && program.start < copy.range.end)
                && let Some(rest) = rest_of_copied_file(&mappings[..index], copy, &mappings[index + 1..])
            {
                self.look_at_moved_library(process, tid, rest, &copy.range);
            }
        }
        let Some(coverage) = &mut self.coverage else { return Ok(()) };
        coverage.probe_all(pid, new_files, held)?;
        coverage.patch(process, tid, &mut self.loader, held)
    }

    fn read_mappings(&mut self, pid: i32, tid: i32) -> Result<Vec<Mapping>> {
        match target::mappings(tid) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                let message = format!(
                    "cannot look inside process {pid}: that needs CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH, or its own user"
                );
                if !self.program.is_tracing() {
                    bail!(message);
                }
                self.log.warn(message);
                self.note_unwatched(format!("process {pid} cannot be looked into"));
                Ok(Vec::new())
            }
            mappings => Ok(mappings.unwrap_or_default()),
        }
    }

    /// Returns the file if it is new in this process.
    fn look_at_file<'a>(
        &mut self,
        process: &Process,
        tid: i32,
        mapping: &'a Mapping,
        is_program: bool,
    ) -> Option<(Arc<Object>, Mapped<'a>)> {
        let identity = (mapping.device.clone(), mapping.inode, mapping.range.start.wrapping_sub(mapping.offset));
        if self.watched.get(&process.pid).is_some_and(|watched| watched.files.contains(&identity)) {
            return None;
        }
        match self.loader.add_mapped(tid, mapping, process.space.view().root) {
            Ok((object, file)) => {
                self.watched.entry(process.pid).or_default().files.insert(identity);
                self.note_use_of_ptrace(process, &object, is_program);
                runtimes::note(process, tid, &object, mapping, is_program, &self.program, &self.log);
                return Some((object, Mapped { file, mapping, is_program }));
            }
            // The process may have moved on since its mappings were read.
            Err(_) if !target::mappings(tid).is_ok_and(|now| now.iter().any(|it| it.range == mapping.range)) => {}
            Err(error) => {
                let path = from_bytes(&mapping.path);
                self.log.warn(format!(
                    "cannot open {path}: {error:#}; an allocator in it would go untraced (a deleted file needs \
                     CAP_CHECKPOINT_RESTORE)"
                ));
                self.note_unwatched(format!("{path} cannot be opened"));
            }
        }
        None
    }

    fn note_unwatched(&mut self, what: String) {
        if let Some(coverage) = &mut self.coverage {
            coverage.note_unwatched(what);
        }
    }

    /// `range` holds a copy of a part of a library, of which `rest` is still mapped.
    fn look_at_moved_library(&mut self, process: &Process, tid: i32, rest: &Mapping, range: &Range<u64>) {
        let Some(coverage) = &mut self.coverage else { return };
        let Ok((object, _)) = self.loader.add_mapped(tid, rest, process.space.view().root) else { return };
        let start = rest.range.start.wrapping_sub(rest.offset);
        coverage.moved(process.pid, &object, range.start.wrapping_sub(start)..range.end.wrapping_sub(start), start);
    }

    /// `range` holds a copy of the program's code, whose first byte of all is at `start`.
    fn look_at_moved(&mut self, process: &Process, tid: i32, range: &Range<u64>, start: u64) {
        let Ok(object) = self.loader.add_program(tid, process.space.view().root) else { return };
        self.note_use_of_ptrace(process, &object, true);
        if let Some(coverage) = &mut self.coverage {
            let offset_of = |address: u64| address.saturating_sub(start) + object.code_offset();
            coverage.moved(
                process.pid,
                &object,
                offset_of(range.start)..offset_of(range.end),
                start.wrapping_sub(object.code_offset()),
            );
        }
    }

    fn note_use_of_ptrace(&mut self, process: &Process, object: &Object, is_program: bool) {
        let holding = self.holds.holding;
        if holding < Holding::Children || !object.uses_ptrace(is_program) || !self.holds.holds(process.pid) {
            return;
        }
        self.watched.entry(process.pid).or_default().needs_ptrace = true;
        let consequence = if holding == Holding::Always {
            "which fails while --unreachable holds it; leave that out, and add --no-hold"
        } else {
            "so it is held only until its probes are in, and its children join late; --no-hold holds nothing"
        };
        self.log.warn(format!(
            "{} uses ptrace itself, as debuggers and leak sanitizers do, {consequence}",
            process.space.comm()
        ));
    }

    pub fn needs_ptrace(&self, pid: i32) -> bool {
        self.watched.get(&pid).is_some_and(|watched| watched.needs_ptrace)
    }

    pub fn warn_if_unprobed(&mut self, process: &Process) {
        if let Some(watched) = self.watched.get(&process.pid).filter(|watched| !watched.files.is_empty())
            && let Some(coverage) = &mut self.coverage
        {
            coverage.expect_allocator(process.pid, &watched.comm);
        }
    }

    /// Removes the probes, and takes the stubs out of use.
    pub fn end(&mut self) {
        self.ended = true;
        if let Some(coverage) = &mut self.coverage {
            coverage.end();
        }
    }
}

/// If other code has taken the place of the middle of a mapped file, or of its start: a mapping of that file.
fn rest_of_copied_file<'a>(below: &'a [Mapping], copy: &Mapping, above: &'a [Mapping]) -> Option<&'a Mapping> {
    let is_next = |after: &&Mapping| ![0, copy.inode].contains(&after.inode) && after.range.start == copy.range.end;
    let after = above.first().filter(is_next).filter(|_| copy.may_be_copied_code())?;
    let is_same_file = |before: &&Mapping| {
        (before.inode, &before.device, before.range.end) == (after.inode, &after.device, copy.range.start)
    };
    below.last().filter(is_same_file).or((after.offset == copy.range.end - copy.range.start).then_some(after))
}

/// The process's PID in its own namespace, and its start in seconds since 1970.
fn identity(pid: i32) -> Option<(i64, u64)> {
    let started = procfs::boot_time_secs().ok()? + target::stat(pid)?.starttime / procfs::ticks_per_second();
    Some((Status::of(pid)?.number("NSpid")?, started))
}

//! Watches what code the targets have mapped, so that its tables are loaded and its allocators
//! probed.

mod checkpoints;
mod files;

pub use files::is_copy_of_program;

use super::capture::Allocators;
use super::coverage::Coverage;
use super::loader::Loader;
use super::look::{Look, NewCode};
use super::profiles::Profiles;
use super::ptracing::Ptracing;
use super::roots::Roots;
use crate::bpf::{CodeFile, Program};
use crate::log::Log;
use crate::model::{Process, ProcessTable, Region, SeenFile, SpaceEvent, Transition};
use crate::runtimes::Watchers;
use crate::target::ptracer::Missed;
use crate::target::{self, MapUse, Mapping, ProgramId, Status};
use anyhow::{Result, bail};
use foldhash::{HashMap, HashSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// How long after an exec a program may be taken to be loading its libraries still.
const LONGEST_LOADING: Duration = Duration::from_secs(1);

/// What is known of the program that a process runs now.
#[derive(Default)]
struct Watched {
    /// The device, inode and address of each file that has been looked at.
    files: HashSet<(Vec<u8>, u64, u64)>,
    needs_ptrace: bool,
    has_loader: bool,
    /// Its name when its files were last looked at.
    comm: String,
    /// When the tool heard of its exec, and whether it was held then. None if it was running.
    exec: Option<(Instant, bool)>,
    /// The last look was cut short, so another is to come.
    was_cut: bool,
}

pub struct CodeWatcher {
    pub loader: Loader,
    /// None if no allocator is probed.
    pub allocators: Option<Allocators>,
    pub runtimes: Watchers,
    /// None unless collected heaps are traced too.
    pub profiles: Option<Profiles>,
    /// Processes whose mappings have to be read, and whether each waits for us.
    changed: HashMap<i32, bool>,
    watched: HashMap<i32, Watched>,
    /// Whether a look has found no allocator, since `take_doubts` was last called.
    has_looked_in_vain: bool,
    pub roots: Roots,
    ptracing: Rc<Ptracing>,
    program: Rc<Program>,
    log: Log,
    ended: bool,
}

impl CodeWatcher {
    pub fn new(
        program: Rc<Program>,
        ptracing: Rc<Ptracing>,
        loader: Loader,
        allocators: Option<Allocators>,
        log: &Log,
    ) -> Self {
        Self {
            loader,
            allocators,
            runtimes: Watchers::new(&program, log),
            profiles: None,
            changed: HashMap::default(),
            watched: HashMap::default(),
            has_looked_in_vain: false,
            roots: Roots::default(),
            ptracing,
            program,
            log: log.clone(),
            ended: false,
        }
    }

    pub fn follow(&mut self, transition: &Transition, processes: &mut ProcessTable) {
        match (transition, &mut self.allocators) {
            (&Transition::Joined { pid }, _) => {
                self.begin_program(pid, false, transition, processes)
            }
            (&(Transition::Forked { pid, held } | Transition::Executed { pid, held, .. }), _) => {
                self.begin_program(pid, held, transition, processes);
            }
            (&Transition::ThreadExited { pid, tid }, Some(Allocators { capture, coverage }))
                if !self.ended =>
            {
                capture.thread_gone(pid, tid, coverage);
            }
            (&Transition::Gone { pid }, _) => self.forget(pid),
            (&Transition::Space(SpaceEvent::Closed { space, .. }), Some(allocators)) => {
                self.profiles.iter_mut().for_each(|it| it.close(space));
                allocators.capture.close(space)
            }
            (&Transition::Space(SpaceEvent::Retired(space)), allocators) => {
                self.runtimes.forget(space);
                if let Some(allocators) = allocators {
                    allocators.coverage.forget_space(space);
                }
            }
            _ => {}
        }
    }

    fn begin_program(
        &mut self,
        pid: i32,
        held: bool,
        transition: &Transition,
        processes: &mut ProcessTable,
    ) {
        let Some(Process { space, .. }) = processes.get(pid).cloned() else {
            return;
        };
        if space.pid == pid {
            processes.describe(space.id, |description| description.identity = identity(pid));
        }
        if let Some(Allocators { capture, coverage }) = &mut self.allocators {
            match *transition {
                Transition::Executed {
                    is_new,
                    by_other_thread,
                    ..
                } => {
                    processes.describe(space.id, |description| {
                        description.is_traced_from_start = held
                    });
                    coverage.executed(pid, is_new);
                    capture.executed(pid, by_other_thread);
                }
                _ => coverage.started(pid, held),
            }
        }
        let is_exec = matches!(transition, Transition::Executed { .. });
        let watched = Watched {
            exec: is_exec.then(|| (Instant::now(), held)),
            ..Watched::default()
        };
        self.watched.insert(pid, watched);
        self.changed.insert(pid, held);
    }

    fn forget(&mut self, pid: i32) {
        let watched = self.watched.remove(&pid);
        let was_looked_at = self.changed.remove(&pid).is_none_or(|held| held)
            && !watched.as_ref().is_some_and(|watched| watched.was_cut);
        let watched = watched.filter(|watched| !watched.files.is_empty());
        let Some(Allocators { capture, coverage }) = &mut self.allocators else {
            return;
        };
        // It had new code, and was gone before anyone could see whether that needed probes.
        if !was_looked_at && !self.ended && !capture.outlasts_exec(pid) {
            coverage.joined_late(pid);
        }
        // One that was late may have had an allocator by the time that it went.
        if let Some(watched) = watched
            && was_looked_at
            && !self.ended
            && !coverage.is_late(pid)
        {
            coverage.expect_allocator(pid, &watched.comm);
        }
        capture.forget(pid);
        coverage.forget(pid);
    }

    /// A process has mapped this file's code. Its table is loaded by now, so most files need no
    /// more.
    pub fn code_mapped(&mut self, pid: i32, file: Region, held: bool) {
        if self
            .loader
            .objects
            .get(&file)
            .is_none_or(|object| object.needs_tool())
        {
            *self.changed.entry(pid).or_insert(true) &= held;
            // It may be back at an address where it was before.
            self.watched.entry(pid).or_default().files.clear();
        }
    }

    pub fn code_moved(&mut self, pid: i32) {
        self.changed.entry(pid).or_insert(false);
    }

    pub fn file_seen(&mut self, seen: &SeenFile, code: &CodeFile, processes: &ProcessTable) {
        let root = processes
            .get(code.pid)
            .and_then(|process| processes.description(process.space.id).root.clone());
        self.loader.add_reported(seen, code, root);
    }

    /// The ptracer let the process go on, where the tool took it to be waiting.
    pub fn missed(&mut self, missed: &Missed, processes: &mut ProcessTable) -> Result<()> {
        let space = processes.get(missed.pid).map(|process| process.space.id);
        if let Some(space) = space {
            processes.describe(space, |description| {
                description.is_traced_from_start = false
            });
            self.look_at(missed.pid, false, processes)?;
        }
        if let Some(allocators) = &mut self.allocators {
            allocators.coverage.missed(missed, space.is_some());
        }
        Ok(())
    }

    /// Looks at every process whose mappings have changed.
    pub fn catch_up(&mut self, processes: &mut ProcessTable) -> Result<()> {
        for pid in self
            .allocators
            .as_mut()
            .map(|allocators| allocators.capture.take_retries())
            .unwrap_or_default()
        {
            self.watched.entry(pid).or_default().files.clear();
            self.changed.entry(pid).or_insert(false);
        }
        for (pid, held) in std::mem::take(&mut self.changed) {
            self.look_at(pid, held, processes)?;
        }
        Ok(())
    }

    /// Loads the tables of the process's code, and captures the calls of any allocator in it.
    fn look_at(&mut self, pid: i32, held: bool, processes: &mut ProcessTable) -> Result<()> {
        target::without_deputy(|| self.look_now(pid, held, processes))
    }

    fn look_now(&mut self, pid: i32, held: bool, processes: &mut ProcessTable) -> Result<()> {
        let Some(process) = processes.get(pid).cloned().filter(|_| !self.ended) else {
            return Ok(());
        };
        let Some(tid) = target::live_thread(pid, 0) else {
            return Ok(());
        };
        if !held && self.skips_if_locked(pid, tid) {
            return Ok(());
        }
        let program = if self.allocators.is_some() {
            ProgramId::of(pid)
        } else {
            ProgramId::default()
        };
        let look = Look {
            process: &process,
            tid,
            held,
            is_traced_from_start: processes.description(process.space.id).is_traced_from_start,
            program,
        };
        let mappings = self.read_mappings(pid, tid)?;
        self.look_through(&look, mappings.as_deref().unwrap_or_default(), processes)?;
        if self
            .allocators
            .as_ref()
            .is_some_and(|it| it.capture.wants_second_look(pid))
        {
            self.watched.entry(pid).or_default().files.clear();
            self.look_through(&look, mappings.as_deref().unwrap_or_default(), processes)?;
        }
        self.note_outcome(&look, mappings.is_some_and(|mappings| mappings.is_empty()));
        Ok(())
    }

    /// Sees to it that a look that was cut short is followed by another.
    fn note_outcome(&mut self, look: &Look<'_>, saw_nothing: bool) {
        let pid = look.process.pid;
        let Some(Allocators { coverage, .. }) = &self.allocators else {
            return;
        };
        let is_in_vain = !coverage.has_allocator(pid);
        self.has_looked_in_vain |= is_in_vain;
        let watched = self.watched.entry(pid).or_default();
        // A process that waits for us, and has shown its allocator, is spared the time to check.
        watched.was_cut = (is_in_vain || !look.held) && (saw_nothing || look.was_cut());
        if watched.was_cut {
            watched.files.clear();
            if !look.has_new_program() {
                self.changed.insert(pid, false);
            }
        }
    }

    /// Whether a process may have an allocator that has not been found yet: a look has found none
    /// since the last call, or one that was cut short has yet to be repeated.
    pub fn take_doubts(&mut self) -> bool {
        let awaits_look = self.allocators.as_ref().is_some_and(|allocators| {
            self.watched
                .iter()
                .any(|(&pid, watched)| watched.was_cut && !allocators.coverage.has_allocator(pid))
        });
        std::mem::take(&mut self.has_looked_in_vain) || awaits_look
    }

    fn look_through(
        &mut self,
        look: &Look<'_>,
        mappings: &[Mapping],
        processes: &mut ProcessTable,
    ) -> Result<()> {
        let &Look { process, tid, .. } = look;
        let pid = process.pid;
        if let Some(root) = self.roots.of(tid) {
            processes.describe(process.space.id, |description| {
                description.root = Some(root)
            });
        }
        if let Some(allocators) = &mut self.allocators
            && mappings.iter().any(checkpoints::is_checkpointer)
        {
            return checkpoints::leave_alone(look, allocators);
        }
        if let Some(Allocators { capture, coverage }) = &mut self.allocators
            && let Err(error) = capture.claim(look, mappings)
        {
            return coverage.refuse(
                error,
                format!("process {pid} is in the hands of another trace"),
                false,
            );
        }
        let mut code = NewCode::default();
        processes.describe(process.space.id, |description| {
            code = self.find_new_code(look, mappings, description)
        });
        let Some(Allocators { capture, coverage }) = &mut self.allocators else {
            return Ok(());
        };
        capture.add(look, code, coverage, &mut self.loader)?;
        let sees_pools = capture.sees_pools(process.space.id);
        processes.describe(process.space.id, |description| {
            description.are_pools_seen = sees_pools
        });
        Ok(())
    }

    /// Returns whether the process cannot be looked at now. It is then tried again.
    fn skips_if_locked(&mut self, pid: i32, tid: i32) -> bool {
        let map_use = match self.allocators {
            Some(_) => MapUse::Write,
            None => MapUse::Read,
        };
        let Err(cause) = target::check_map_lock(tid, map_use) else {
            return false;
        };
        self.log
            .warn(format!("process {pid} is skipped for now: {cause}"));
        if let Some(allocators) = &mut self.allocators {
            allocators.coverage.note_skipped(pid);
        }
        self.changed.insert(pid, false);
        true
    }

    /// None if they are closed to us. A thread that has ended shows an empty list.
    fn read_mappings(&mut self, pid: i32, tid: i32) -> Result<Option<Vec<Mapping>>> {
        match target::mappings_of_stopped(tid) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                let message = format!(
                    "cannot look inside process {pid}: that needs CAP_SYS_PTRACE and \
                     CAP_DAC_READ_SEARCH, or its own user"
                );
                if !self.program.is_tracing() {
                    bail!(message);
                }
                self.log.warn(message);
                self.note_unwatched(format!("process {pid} cannot be looked into"));
                Ok(None)
            }
            mappings => Ok(Some(mappings.unwrap_or_default())),
        }
    }

    pub fn profiles_and_coverage(&mut self) -> Option<(&mut Profiles, &mut Coverage)> {
        Some((
            self.profiles.as_mut()?,
            &mut self.allocators.as_mut()?.coverage,
        ))
    }

    fn note_unwatched(&mut self, what: String) {
        if let Some(allocators) = &mut self.allocators {
            allocators.coverage.note_unwatched(what);
        }
    }

    pub fn needs_ptrace(&self, pid: i32) -> bool {
        self.watched
            .get(&pid)
            .is_some_and(|watched| watched.needs_ptrace)
    }

    pub fn has_loader(&self, pid: i32) -> bool {
        self.watched
            .get(&pid)
            .is_some_and(|watched| watched.has_loader)
    }

    pub fn warn_if_unprobed(&mut self, process: &Process) {
        let pid = process.pid;
        let Some(Allocators { capture, coverage }) = &mut self.allocators else {
            return;
        };
        let Some(watched) = self.watched.get(&pid) else {
            return;
        };
        let recent_exec = watched
            .exec
            .filter(|(time, _)| watched.has_loader && time.elapsed() < LONGEST_LOADING);
        match recent_exec {
            _ if watched.files.is_empty() || coverage.has_allocator(pid) => {}
            // It would have waited for us if it had come as far as its allocator.
            Some((_, true)) if target::is_awake(pid) => {}
            // It may have loaded one since the last look.
            Some((_, false)) if capture.outlasts_exec(pid) => {}
            Some((_, false)) => coverage.joined_late(pid),
            _ => coverage.expect_allocator(pid, &watched.comm),
        }
    }

    /// Removes the probes, and takes the stubs out of use.
    pub fn end(&mut self) {
        self.ended = true;
        self.profiles.iter_mut().for_each(Profiles::end);
        if let Some(allocators) = &mut self.allocators {
            allocators.capture.end();
        }
    }
}

/// The process's PID in its own namespace, and its start in seconds since 1970.
fn identity(pid: i32) -> Option<(i64, u64)> {
    let started =
        procfs::boot_time_secs().ok()? + target::stat(pid)?.starttime / procfs::ticks_per_second();
    Some((Status::of(pid)?.number("NSpid")?, started))
}

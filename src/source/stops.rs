//! What is done while a held process is stopped.

use super::capture::Allocators;
use super::ptracing::Ptracing;
use super::reader::Reader;
use super::{Observer, Pause, PtracePolicy};
use crate::log::Log;
use crate::model::{Event, Process, SpaceEvent};
use crate::target::ptracer::{Failure, News, Reason, Stop, Then};
use crate::target::{self, MapUse};
use anyhow::Result;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A build can keep `serve` busy for ever, and its caller has a clock and signals to mind.
const LONGEST_TURN: Duration = Duration::from_millis(50);

/// How far a started command that is held has come.
enum Start {
    Loading(i32),
    /// It stays stopped until the tool has said what it traces, or has refused.
    Loaded(Stop),
    Running,
}

pub struct Stops {
    ptracing: Rc<Ptracing>,
    start: Start,
    /// Without BPF, a child can stop before the news of its fork has come.
    unannounced: Vec<Stop>,
    log: Log,
}

impl Stops {
    pub fn new(ptracing: Rc<Ptracing>, log: &Log) -> Self {
        Self {
            ptracing,
            start: Start::Running,
            unannounced: Vec::new(),
            log: log.clone(),
        }
    }

    pub fn hold_first(&mut self, existing: &[i32], command: Option<i32>) -> Result<()> {
        let policy = self.ptracing.policy;
        if let Some(pid) = command
            && policy != PtracePolicy::Never
            && self
                .ptracing
                .try_seize(pid, policy >= PtracePolicy::Children)?
        {
            self.start = Start::Loading(pid);
        }
        let follows = self.ptracing.follows;
        if policy >= PtracePolicy::Children && (follows || self.ptracing.is_witness()) {
            for &pid in existing {
                self.ptracing.try_seize(pid, follows)?;
            }
        }
        Ok(())
    }

    /// Whether a started command is held, and has libraries yet to map.
    pub fn is_loading(&self) -> bool {
        matches!(self.start, Start::Loading(_))
    }

    /// Lets a command that is loaded run.
    pub fn release_command(&mut self, reader: &Reader) {
        let Start::Loaded(stop) = std::mem::replace(&mut self.start, Start::Running) else {
            return;
        };
        if self.ptracing.policy == PtracePolicy::UntilLoaded {
            return self.ptracing.let_go();
        }
        self.resume(stop, reader);
    }

    /// Deals with the threads that have stopped for us.
    pub fn serve(&mut self, reader: &mut Reader, observer: &mut dyn Observer) -> Result<()> {
        let deadline = Instant::now() + LONGEST_TURN;
        while let Some(news) = self.ptracing.next_news()? {
            // The last look at a process has no second chance, and to work through the events before
            // it is a part of it. No other stop has to wait for the entries of the journals.
            let is_exit = matches!(
                news,
                News::Stopped(Stop {
                    reason: Reason::Exit,
                    ..
                })
            );
            if is_exit
                && (self.ptracing.policy == PtracePolicy::Always || reader.journals().is_some())
            {
                self.ptracing
                    .busy
                    .clone()
                    .during(|| reader.catch_up(observer))?;
            } else {
                reader.catch_up_with_ring(observer)?;
            }
            match news {
                News::Stopped(_) if self.ptracing.ptracer().is_none() => {}
                News::Stopped(stop) if reader.stopped.is_some() => self.resume(stop, reader),
                News::Stopped(stop) => self.serve_stop(stop, reader, observer)?,
                News::Missed(missed) => {
                    if matches!(self.start, Start::Loading(pid) if pid == missed.pid) {
                        self.start = Start::Running;
                    }
                    if let Some(code) = &mut reader.code {
                        code.missed(&missed, &mut reader.processes)?;
                    }
                    reader.tell_descriptions(observer);
                }
            }
            if Instant::now() > deadline && self.ptracing.ptracer().is_some() {
                std::thread::current().unpark();
                break;
            }
        }
        if !self.unannounced.is_empty() {
            reader.catch_up_with_ring(observer)?;
            for stop in std::mem::take(&mut self.unannounced) {
                self.serve_stop(stop, reader, observer)?;
            }
        }
        if self.ptracing.policy == PtracePolicy::UntilLoaded && matches!(self.start, Start::Running)
        {
            self.ptracing.let_go();
        }
        Ok(())
    }

    /// The events until the stop have been read by now, so the process's new code has been dealt
    /// with.
    fn serve_stop(
        &mut self,
        stop: Stop,
        reader: &mut Reader,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let ptracing = self.ptracing.clone();
        let (Some(ptracer), Some(process)) =
            (ptracing.ptracer(), reader.processes.get(stop.pid).cloned())
        else {
            if stop.reason == Reason::Born && ptracing.is_witness() && target::is_alive(stop.pid) {
                self.unannounced.push(stop);
            } else {
                self.resume(stop, reader);
            }
            return Ok(());
        };
        reader.look_out_at(&stop, &process, observer)?;
        let is_command = matches!(self.start, Start::Loading(pid) if pid == stop.pid);
        match stop.reason {
            Reason::Loaded if is_command => {
                self.start = Start::Loaded(stop);
                return Ok(());
            }
            Reason::NewCode if is_command => {
                let then = until_loaded(stop.pid, reader);
                ptracer.resume(stop, then);
                return Ok(());
            }
            Reason::ThreadExit => {
                if let Some(Allocators { capture, coverage }) = reader.allocators_mut()
                    && capture.depends_on(stop.pid, stop.tid)
                {
                    ptracer.pause(process.pid);
                    ptracing
                        .busy
                        .during(|| capture.replace_thread(process.pid, coverage));
                    ptracer.resume(stop, Then::FinishExit);
                    ptracer.unpause(process.pid);
                    return Ok(());
                }
            }
            // BPF notices only the move of a program's own code.
            Reason::CodeMoved => {
                if let Some(code) = &mut reader.code {
                    code.code_moved(process.pid);
                }
                reader.look_at_changed_code(observer)?;
            }
            Reason::CodeCopied => {
                if let Some(Allocators { coverage, .. }) = reader.allocators_mut() {
                    coverage.note_copied(process.pid);
                }
            }
            Reason::Exit => {
                if let Some(code) = &mut reader.code {
                    code.warn_if_unprobed(&process);
                }
                // A vfork child's exit is nothing to the space that it has borrowed.
                if process.space.pid == process.pid {
                    if let Some(allocators) = reader.allocators_mut() {
                        allocators.capture.exiting(process.space.id);
                    }
                    reader.tell_profiles(
                        |profiles, coverage| profiles.read_last(process.space.id, coverage),
                        observer,
                    );
                    reader.tell(
                        Event::Space(SpaceEvent::Exiting {
                            space: process.space.id,
                            held: stop.tid,
                        }),
                        observer,
                    );
                }
                if ptracing.policy == PtracePolicy::Always {
                    self.pause(&process, true, false, reader, observer)?;
                }
            }
            Reason::Born | Reason::Forking | Reason::NewCode | Reason::Loaded | Reason::Mapping => {
            }
        }
        self.resume(stop, reader);
        Ok(())
    }

    /// A process that needs ptrace for itself is let go, once its probes are in.
    fn resume(&self, stop: Stop, reader: &Reader) {
        let Some(ptracer) = self.ptracing.ptracer() else {
            return;
        };
        let needs_ptrace = reader
            .code
            .as_ref()
            .is_some_and(|code| code.needs_ptrace(stop.pid));
        // It is the child of a process that has left the selection, and is yet to be let go.
        let is_stray = self.ptracing.can_leave
            && stop.reason == Reason::Born
            && reader.processes.get(stop.pid).is_none();
        let then = match stop.reason {
            _ if is_stray => Then::Disown,
            _ if !needs_ptrace || self.ptracing.policy == PtracePolicy::Always => Then::Run,
            Reason::NewCode => until_loaded(stop.pid, reader),
            _ => Then::Release,
        };
        ptracer.resume(stop, then);
    }

    /// Returns false if another pause is needed.
    fn pause(
        &mut self,
        process: &Process,
        exiting: bool,
        may_retry: bool,
        reader: &mut Reader,
        observer: &mut dyn Observer,
    ) -> Result<bool> {
        let ptracing = self.ptracing.clone();
        let pid = process.pid;
        let space = process.space.id;
        let Some(ptracer) = ptracing.ptracer() else {
            return Ok(true);
        };
        if process.space.pid != pid {
            return Ok(true);
        }
        if let Some(tid) = target::live_thread(pid, 0).filter(|_| !exiting)
            && let Err(cause) = target::check_map_lock(tid, MapUse::Read)
        {
            self.log
                .warn(format!("process {pid} is not scanned: {cause}"));
            return Ok(true);
        }
        let since = Instant::now();
        let threads = ptracer.pause(pid);
        // Its registers may have the only pointer to a block. At an exit they no longer matter.
        if !exiting && let Some(thread) = threads.iter().find(|thread| thread.state.is_none()) {
            ptracer.unpause(pid);
            let is_only_slow = target::stat(thread.tid).is_none_or(|stat| stat.state != 'D');
            if is_only_slow && may_retry {
                return Ok(false);
            }
            self.log
                .warn(format!("process {pid} is not scanned: {}", Failure::Stuck));
            return Ok(true);
        }
        let used = ptracing.busy.during(|| -> Result<bool> {
            reader.catch_up(observer)?;
            let mut losses = reader.program.losses();
            if let Some(allocators) = reader.allocators() {
                allocators.capture.add_losses(&mut losses);
            }
            let lossless = losses.lost.events == losses.skipped;
            let is_empty = threads.is_empty();
            let pause = Pause {
                pid,
                space,
                threads,
                exiting,
                may_retry,
                lossless,
                since,
            };
            Ok(is_empty || observer.paused(&pause, reader.objects()))
        });
        if !ptracer.unpause(pid) {
            reader.tell(Event::Space(SpaceEvent::RanWhilePaused(space)), observer);
            return used.map(|_| false);
        }
        used
    }

    /// With `PtracePolicy::Always`, pauses each process in turn.
    pub fn pause_all(&mut self, reader: &mut Reader, observer: &mut dyn Observer) -> Result<()> {
        if self.ptracing.policy != PtracePolicy::Always {
            return Ok(());
        }
        for process in reader.processes.live().cloned().collect::<Vec<_>>() {
            for tries_left in (0..10).rev() {
                self.serve(reader, observer)?;
                let is_there = target::live_thread(process.pid, 0).is_some()
                    && self.ptracing.holds(process.pid);
                if !is_there || self.pause(&process, false, tries_left > 0, reader, observer)? {
                    break;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }
}

/// For a thread that has just called exec or mapped a library. If its process has a loader, the
/// thread is in it.
fn until_loaded(pid: i32, reader: &Reader) -> Then {
    Then::StopWhenLoaded {
        is_in_loader: reader
            .code
            .as_ref()
            .is_some_and(|code| code.has_loader(pid)),
    }
}

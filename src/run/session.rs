//! One trace, from loading to detaching. It feeds a tool from a source, and prints no report.

use super::Tool;
use crate::bpf::Kernel;
use crate::limits::Limits;
use crate::log::Log;
use crate::model::{Losses, Recall, Summary};
use crate::source::{Request, Stacks, Tracer};
use crate::target::{self, Child, Selection, Target};
use anyhow::{Result, anyhow, ensure};
use std::time::{Duration, Instant, SystemTime};

/// How often a tool gets to take its own measurements.
pub const TICK: Duration = Duration::from_millis(50);

/// A stub's journal takes a few times this long to fill.
const BUSY_WAIT: Duration = Duration::from_micros(700);

/// A tool's options, from which a session makes the source and the tool.
pub trait Blueprint {
    type Tool: Tool;

    fn request(&self, kernel: &Kernel) -> Result<Request>;

    /// If not, a kernel of the basic tier counts as one without BPF.
    fn suits_basic_kernel(&self) -> bool {
        true
    }

    /// The error is what needs BPF, for a sentence.
    fn request_without_bpf(&self) -> Result<Request, &'static str> {
        Err("this tool")
    }

    fn build(&self, tracer: &Tracer, limits: &Limits, log: &Log) -> Result<Self::Tool>;
}

fn request_without_bpf(
    blueprint: &impl Blueprint,
    selection: &Selection,
) -> Result<Request, &'static str> {
    let request = blueprint.request_without_bpf()?;
    match selection {
        Selection::All => Err("a trace of all processes"),
        _ => Ok(request),
    }
}

pub struct Session<T> {
    pub tool: T,
    pub tracer: Tracer,
    pub child: Option<Child>,
    /// Set by the brake.
    pub stopped_early: bool,
    /// Whether the trace has ended only because the output's reader has gone.
    pub lost_its_reader: bool,
    selection: Selection,
    target: String,
    /// Of the time that the next report covers.
    start_time: SystemTime,
    /// The time and the losses that reports of intervals have had.
    reported: (Duration, Losses),
    last_tick: Instant,
    /// The descendants that had outlived the command when tracing stopped, by name and PID.
    left_running: Vec<String>,
}

impl<T: Tool> Session<T> {
    /// Loads and attaches. Nothing is counted, and no command runs, until `begin`.
    pub fn attach(
        blueprint: &impl Blueprint<Tool = T>,
        target: &Target,
        limits: &Limits,
        log: &Log,
    ) -> Result<Self> {
        target::check_proc_is_own()?;
        let kernel = Kernel::probe().and_then(|kernel| {
            if !blueprint.suits_basic_kernel() {
                kernel.check_is_full()?;
            }
            Ok(kernel)
        });
        let (kernel, request) = match kernel {
            Ok(kernel) => {
                let request = blueprint.request(&kernel)?;
                (Some(kernel), request)
            }
            Err(cause) => {
                let request = request_without_bpf(blueprint, &target.selection)
                    .map_err(|what| anyhow!("{what} cannot work here: {cause:#}"))?;
                log.detail(&format!("BPF is not used: {cause:#}"));
                (None, request)
            }
        };
        target.selection.check(matches!(
            request.stacks,
            Stacks::User | Stacks::OfAllocators(..)
        ))?;
        let existing = match target.selection {
            // Their unwind tables are then loaded before their first event.
            Selection::All if request.setup.user_stacks => target::all_pids()
                .filter(|&pid| !target::is_closed(pid))
                .collect(),
            _ => target.selection.existing(),
        };
        let tracer = Tracer::load(
            request,
            kernel.as_ref(),
            &target.selection,
            existing.len(),
            limits,
            log,
        )?;
        drop(kernel);

        let mut session = Self {
            tool: blueprint.build(&tracer, limits, log)?,
            tracer,
            child: target
                .command
                .as_ref()
                .map(|command| command.spawn())
                .transpose()?,
            stopped_early: false,
            lost_its_reader: false,
            selection: target.selection.clone(),
            target: target.describe(),
            start_time: SystemTime::now(),
            reported: Default::default(),
            last_tick: Instant::now(),
            left_running: Vec::new(),
        };
        session.select(&existing, log)?;
        Ok(session)
    }

    fn select(&mut self, existing: &[i32], log: &Log) -> Result<()> {
        let command = match (&self.selection, &self.child) {
            (Selection::Command, Some(child)) => Some(child.pid.as_raw()),
            _ => None,
        };
        self.tracer.select(existing, command, &mut self.tool)?;
        if !self.selection.is_finite() {
            return Ok(());
        }
        self.tracer
            .drop_processes(|pid| target::live_thread(pid, 0).is_none(), &mut self.tool)?;
        ensure!(
            !self.tracer.processes().is_empty(),
            "{} exited while the tool was attaching; start it with -c to trace it whole",
            self.target
        );
        for &pid in existing {
            if self.tracer.processes().get(pid).is_none() {
                log.warn(format!("process {pid} exited while the tool was attaching"));
            }
        }
        Ok(())
    }

    /// Starts counting, and lets a held command run up to its first instruction outside the loader.
    /// Returns what is being traced.
    pub fn begin(&mut self, cancelled: impl Fn() -> bool) -> Result<String> {
        if self.selection != Selection::Command {
            self.describe()?;
        }
        self.tool.begin(target::monotonic_time());
        self.tracer.start()?;
        // With the duration, this has to give the moment at which the trace ends.
        self.start_time = SystemTime::now() - self.tracer.elapsed();
        if self.tracer.is_loading() {
            self.child.as_mut().map_or(Ok(()), Child::release)?;
            self.serve()?;
        }
        while self.tracer.is_loading() && !self.command_has_exited() && !cancelled() {
            std::thread::park_timeout(TICK);
            self.serve()?;
        }
        self.describe()
    }

    /// Lets a command run. Call it once the `Tracing` line is out.
    pub fn release(&mut self) -> Result<()> {
        self.tracer.release_command();
        self.child.as_mut().map_or(Ok(()), Child::release)
    }

    pub fn describe(&self) -> Result<String> {
        let command_is_loaded = self.selection == Selection::Command
            && self
                .child
                .as_ref()
                .is_some_and(|child| child.status.is_none() && !child.command.uses_shell)
            && !self.tracer.processes().is_empty()
            && !self.tracer.is_loading();
        let certain = self.selection.is_finite() || command_is_loaded;
        let way = if self.tracer.program.is_absent() {
            ", by the stub and without BPF"
        } else {
            ""
        };
        Ok(format!(
            "{}: {}{way}",
            self.target,
            self.tool.describe(&self.tracer, certain)?
        ))
    }

    /// Does what is due, then waits for more, for `patience` at most.
    pub fn step(&mut self, patience: Duration) -> Result<()> {
        self.serve()?;
        self.tracer.tidy(&mut self.tool)?;
        if self.tracer.read_some(&mut self.tool)? {
            return Ok(());
        }
        if self.last_tick.elapsed() >= TICK {
            self.last_tick = Instant::now();
            self.tracer.tick(&mut self.tool)?;
            self.tool.tick(self.tracer.elapsed());
            // Should the notice of an exit be lost, the trace still ends.
            let is_gone = |pid| target::stat(pid).is_none();
            if self.ends_with_last_process()
                && self
                    .tracer
                    .processes()
                    .live()
                    .all(|process| is_gone(process.pid))
            {
                self.tracer.drop_processes(is_gone, &mut self.tool)?;
            }
        }
        if !self.is_over() {
            let longest = if self.tracer.is_busy() {
                BUSY_WAIT
            } else {
                TICK
            };
            std::thread::park_timeout(patience.min(longest));
        }
        Ok(())
    }

    pub fn is_over(&self) -> bool {
        if self.ends_with_last_process() {
            self.tracer.processes().is_empty() || self.timer_has_exited()
        } else {
            self.command_has_exited()
        }
    }

    fn ends_with_last_process(&self) -> bool {
        let waits_for_all = self
            .child
            .as_ref()
            .is_some_and(|child| child.command.waits_for_all);
        self.selection.is_finite() || (waits_for_all && self.command_has_exited())
    }

    /// A command that is not traced only sets how long to trace.
    fn timer_has_exited(&self) -> bool {
        self.selection != Selection::Command && self.command_has_exited()
    }

    fn serve(&mut self) -> Result<()> {
        self.tracer.serve(&mut self.tool)?;
        self.child.as_mut().map_or(Ok(()), Child::check_exit)
    }

    fn command_has_exited(&self) -> bool {
        self.child
            .as_ref()
            .is_some_and(|child| child.status.is_some())
    }

    /// Brings the tool up to date for a report.
    pub fn prepare_report(&mut self) -> Result<()> {
        self.tool.read_counts()?;
        self.tracer.catch_up(&mut self.tool)?;
        self.tracer.pause_all(&mut self.tool)
    }

    /// Ends the trace and lets every process go. The tool keeps what it has.
    pub fn stop(&mut self) -> Result<()> {
        let noted = self.note_left_running();
        let scanned = noted.and(self.tracer.pause_all(&mut self.tool));
        self.tracer.stop()?;
        self.tool.end(self.tracer.elapsed());
        self.tracer.let_go(&mut self.tool)?;
        self.tool.read_counts()?;
        self.tracer.catch_up(&mut self.tool)?;
        while self.tool.settle(&self.tracer) {
            self.tracer.catch_up(&mut self.tool)?;
        }
        self.tool.tick(self.tracer.elapsed());
        scanned
    }

    fn note_left_running(&mut self) -> Result<()> {
        if self.selection != Selection::Command || !self.command_has_exited() {
            return Ok(());
        }
        self.tracer.catch_up(&mut self.tool)?;
        // One that has gone since may have started another, whose notice is still on its way. So
        // the table decides.
        let command = self.child.as_ref().map(|child| child.pid.as_raw());
        let mut live: Vec<_> = self
            .tracer
            .processes()
            .live()
            .filter(|process| Some(process.pid) != command)
            .collect();
        live.sort_by_key(|process| process.pid);
        self.left_running = live
            .iter()
            .map(|process| {
                format!(
                    "{} ({})",
                    self.tracer.processes().description(process.space.id).comm,
                    process.pid
                )
            })
            .collect();
        Ok(())
    }

    pub fn losses(&self) -> Losses {
        let mut losses = self.tracer.losses();
        self.tool.add_losses(&mut losses);
        if let [first, others @ ..] = &self.left_running[..] {
            let more = if others.is_empty() {
                String::new()
            } else {
                format!(", with {} more,", others.len())
            };
            let what = format!(
                "the command's descendant {first}{more} was still running when tracing ended"
            );
            let cure = if self.ends_with_last_process() {
                "trace for longer"
            } else {
                "--wait-all waits for it"
            };
            losses.warnings.push(format!(
                "{what}, and what it does from then on is not seen; {cure}"
            ));
            losses.unwatched.push(what);
        }
        if self.lost_its_reader {
            losses
                .unwatched
                .push("the output's reader went before the trace was over".into());
        }
        if self.tracer.has_stopped() && !self.has_matched() {
            losses
                .unwatched
                .push(format!("no process was found for {}", self.target));
        }
        losses
    }

    fn has_matched(&self) -> bool {
        self.tracer.processes().has_matched() || self.selection == Selection::All
    }

    fn has_no_target_left(&self) -> bool {
        self.tracer.processes().is_empty()
            && (self.selection.is_finite() || self.selection == Selection::Command)
    }

    /// For the next report. If that is of an interval, the one after begins now.
    pub fn summary(&mut self, recall: Recall) -> Summary {
        // A report can fall between the last exit and the end of the trace. If it forgot, the last
        // one would be empty.
        let forgets_the_dead = recall >= Recall::Living && !self.has_no_target_left();
        let now = self.tracer.elapsed();
        let end_time = SystemTime::now();
        let losses = self.losses();
        let last = self.tracer.has_stopped();
        let summary = Summary {
            target: self.target.clone(),
            recall,
            forgets_the_dead,
            start_time: self.start_time,
            duration: now - self.reported.0,
            end_time,
            is_one_of_several: !last,
            occasion: None,
            overhead: 0.0,
            losses: losses.since(&self.reported.1),
            sample: self.tracer.sparsest_sampling(),
            stopped_early: self.stopped_early,
            matched: self.has_matched(),
            last,
        };
        if recall >= Recall::Living {
            self.tracer.note_forgetting();
        }
        if summary.is_delta() {
            self.start_time = summary.end_time;
            self.reported = (now, losses);
        }
        summary
    }
}

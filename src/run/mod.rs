//! The one run loop of all five tools: start, ready, intervals, signals, stop, report.

mod blind_spots;
mod destination;
mod overhead;
mod pace;
mod repeat;
mod session;
mod settings;
mod signals;
mod size_watch;
mod tool;
mod watchdog;
mod writer;

pub use crate::live::{Moment, Terminal};
pub use destination::Destination;
pub use repeat::{Round, repeat, repeat_live};
pub use session::{Blueprint, Session, TICK};
pub use settings::{Output, Run};
pub use signals::hurry_flag;
pub use tool::{Finished, Presenter, Tool};
pub use watchdog::Watchdog;

use crate::error::{FAILED, status_of};
use crate::live::{Feed, Live};
use crate::log::Level;
use crate::model::Summary;
use crate::target::{OffTerminal, Selection};
use anyhow::Result;
use blind_spots::{BlindSpots, signal_of};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use overhead::Overhead;
use pace::Pace;
use signals::Signals;
use size_watch::SizeWatch;
use std::time::{Duration, Instant};
use writer::{Job, Writer};

const STATUS_PERIOD: Duration = Duration::from_millis(500);

struct Runner<'a, T: Tool> {
    run: &'a Run,
    session: Session<T>,
    writer: Writer<T::Snapshot>,
    signals: Signals,
    watchdog: &'a Watchdog,
    size_watch: Option<SizeWatch>,
    /// None unless the reports can be judged.
    blind_spots: Option<BlindSpots>,
    has_reported: bool,
    /// None without `--live`.
    screen: Option<(Feed, Pace)>,
    /// The share of the targets' time that tracing took when it was last measured.
    overhead: f64,
}

/// The status line as it was last shown.
#[derive(Default)]
struct Shown {
    at: Duration,
    events: u64,
}

/// `--check`, for a tool that has made no presenter: attaches as a trace would, and says which
/// hooks are in use.
pub fn check(run: Run, blueprint: &impl Blueprint) -> Result<u8> {
    struct NoReports;

    impl<Snapshot> Presenter<Snapshot> for NoReports {
        fn present(&mut self, _snapshot: Snapshot, _summary: Summary) -> Finished<'_> {
            Finished {
                render: None,
                verdict: Ok(()),
            }
        }

        fn glance(&mut self, _snapshot: Snapshot, _summary: Summary) -> Result<Moment> {
            anyhow::bail!("--check has no live view")
        }
    }

    trace(&Run { check: true, ..run }, blueprint, NoReports)
}

/// Returns the exit status.
pub fn trace<T: Tool>(
    run: &Run,
    blueprint: &impl Blueprint<Tool = T>,
    presenter: impl Presenter<T::Snapshot>,
) -> Result<u8> {
    let terminal = run.is_live.then(Terminal::claim).transpose()?;
    let destination = Destination::open(run)?;
    let signals = Signals::install()?;
    let watchdog = Watchdog::start(run.duration, &run.log)?;
    // There is a descriptor for each probed file of each process.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    let mut target = run.target.clone();
    if let Some(command) = target.command.as_mut().filter(|_| run.is_live) {
        let files = OffTerminal::new()?;
        let path = files.path.display();
        run.log.say(&format!("the command's output goes to {path}"));
        command.off_terminal = Some(files.into());
    }
    let session = Session::attach(blueprint, &target, &run.limits, &run.log)?;
    crate::sync::set_thread_priority(-10);

    let header = presenter.header(&match (&run.target.selection, &session.child) {
        (Selection::Command, Some(child)) => vec![child.pid.as_raw()],
        (Selection::Pids { pids, .. }, _) => pids.clone(),
        _ => Vec::new(),
    });
    let writer = Writer::start(presenter, destination, run.log.clone())?;
    let size_watch = run.when_rss.map(SizeWatch::new);
    let mut runner = Runner {
        run,
        session,
        writer,
        signals,
        watchdog: &watchdog,
        size_watch,
        blind_spots: None,
        has_reported: false,
        screen: None,
        overhead: 0.0,
    };
    let status = if run.check {
        runner.check()
    } else {
        runner.work(header, terminal)
    };
    runner.end_command();
    status
}

impl<T: Tool> Runner<'_, T> {
    fn write_now(&mut self, job: Job<T::Snapshot>) -> Result<()> {
        let earlier = self.writer.send(job);
        earlier.and(self.writer.flush())
    }

    fn check(&mut self) -> Result<u8> {
        let what = self.session.describe()?;
        let hooks: String = self
            .session
            .tracer
            .program
            .hooks()
            .iter()
            .map(|hook| format!("  {hook}\n"))
            .collect();
        let text = format!(
            "Ready to trace {}\nHooks in use:\n{hooks}",
            crate::text::printable(&what)
        );
        self.write_now(Job::Rows(text.into()))?;
        Ok(0)
    }

    fn work(&mut self, header: String, terminal: Option<Terminal>) -> Result<u8> {
        let what = self.session.begin(|| self.signals.stop_requested())?;
        if self.run.can_be_judged {
            let mut blind_spots = BlindSpots::new(&self.run.target.selection);
            self.session.tracer.catch_up(&mut self.session.tool)?;
            blind_spots.forget_followed(&self.session.tracer);
            self.blind_spots = Some(blind_spots);
        }
        self.write_now(Job::GoLive)?;
        let hint = if self.session.child.is_some() || self.run.duration.is_some() {
            ""
        } else {
            ". Ctrl-C ends."
        };
        self.run
            .log
            .print(Level::Normal, &format!("Tracing {what}{hint}"));
        self.write_now(Job::Rows(header.into()))?;
        self.session.release()?;
        let live = terminal.map(|terminal| self.open_screen(terminal));

        // Whatever goes wrong from here on, what was gathered is still reported.
        let (live, watched) = match live.transpose() {
            Ok(live) => (live, self.watch()),
            Err(error) => (None, Err(error)),
        };
        self.watchdog.end_is_due();
        let mut status = self.command_status();
        if watched.is_err() && status == Some(127) {
            // It never started, so there is nothing to report.
            live.map(Live::close);
            return watched.map(|()| 127);
        }
        let time_left = self
            .run
            .duration
            .map(|duration| duration.saturating_sub(self.session.tracer.elapsed()));
        let end = time_left.map(|left| Instant::now() + left);
        let stopped = self.session.stop();
        self.note_interruption(time_left);
        if !self.session.stopped_early {
            self.terminate_command();
        }
        let reported = self.report_last(live);
        if self.session.stopped_early && status.is_none() && self.session.child.is_some() {
            // The brake is there to spare the target, so a command goes on to the end that it would
            // have had.
            self.session.tracer.program.detach();
            self.run.log.say("the command runs on, untraced");
            self.await_command(|runner| {
                runner.signals.stop_requested() || end.is_some_and(|end| Instant::now() >= end)
            });
            status = self.command_status();
        }
        watched.and(stopped)?;
        match (reported, status) {
            // That the command has crashed says more than that the gate cannot vouch for it.
            (Err(error), Some(status))
                if status_of(&error) == FAILED && signal_of(status).is_some() =>
            {
                self.run.log.error(&format!("{error:#}"));
                Ok(status)
            }
            (reported, _) => reported.map(|()| status.unwrap_or(0)),
        }
    }

    fn report_last(&mut self, mut live: Option<Live>) -> Result<()> {
        if live.is_some() {
            // What the writer has to say of a moment is not to be printed.
            let _ = self.writer.flush();
        }
        // A file need not wait for a terminal that is blocked.
        let is_for_terminal = matches!(self.run.output, Output::Stdout);
        live.take_if(|live| is_for_terminal || live.try_to_close())
            .map(Live::close);
        let reported = self.report(None).and(self.writer.flush());
        live.map(Live::close);
        reported
    }

    fn open_screen(&mut self, terminal: Terminal) -> Result<Live> {
        let feed = Feed::default();
        self.screen = Some((feed.clone(), Pace::new(self.run.interval)));
        Live::open(terminal, self.run.tool, feed)
    }

    /// Without a command or `-d`, a signal is the usual way to end a trace. With either, it has
    /// come too soon. That holds even if the command has exited by now, since Ctrl-C reaches it
    /// too, and it may take that for a success.
    fn note_interruption(&mut self, time_left: Option<Duration>) {
        let had_an_end =
            self.session.child.is_some() || time_left.is_some_and(|left| !left.is_zero());
        if let Some(blind_spots) = &mut self.blind_spots {
            blind_spots.is_interrupted = had_an_end && self.signals.stop_requested();
        }
    }

    /// If the tool stops first, the command's end is not its failure.
    fn command_status(&self) -> Option<u8> {
        if self.signals.stop_requested() {
            return None;
        }
        self.session.child.as_ref()?.status
    }

    fn watch(&mut self) -> Result<()> {
        let run = self.run;
        let mut next_report = run.report_interval();
        let mut shown = (run.log.shows_status() || run.is_live).then(Shown::default);
        let mut overhead = Overhead::new(&self.session.tracer);
        loop {
            self.writer.poll()?;
            let now = self.session.tracer.elapsed();
            let timed_out = run.duration.is_some_and(|end| now >= end);
            if timed_out || self.session.is_over() || self.signals.stop_requested() {
                return Ok(());
            }
            if self.writer.is_closed() {
                self.session.lost_its_reader = true;
                return Ok(());
            }
            if let Some(over) = self.session.tracer.over_budget() {
                self.overhead = over.share.min(1.0);
                self.brake(&overhead::explain(over));
                return Ok(());
            }
            if overhead.update(&self.session.tracer) {
                self.overhead = overhead.share.min(1.0);
                if let Some(limit) = run.max_overhead.filter(|&limit| overhead.share > limit) {
                    self.brake(&overhead.beyond(limit));
                    return Ok(());
                }
            }
            // While the last report is still being written, the next one waits.
            let mut deadline = run.duration;
            if self.writer.is_idle() || run.streams {
                if run.is_live {
                    self.glance_if_due()?;
                } else {
                    next_report = self.report_if_due(next_report)?;
                }
                deadline = deadline.into_iter().chain(next_report).min();
                if let Some(shown) = &mut shown {
                    self.show_status(shown, &overhead)?;
                }
            }
            self.session.step(
                deadline.map_or(TICK, |it| it.saturating_sub(self.session.tracer.elapsed())),
            )?;
            self.write_rows()?;
        }
    }

    fn brake(&mut self, why: &str) {
        self.run.log.warn(format!(
            "detached after {:.1} s, and the report covers the time until then, because {why}",
            self.session.tracer.elapsed().as_secs_f64(),
        ));
        self.session.stopped_early = true;
    }

    fn glance_if_due(&mut self) -> Result<()> {
        let Some((feed, pace)) = &mut self.screen else {
            return Ok(());
        };
        if !pace.is_due() && !self.signals.take_report_request() {
            return Ok(());
        }
        let begun = Instant::now();
        self.session.prepare_report()?;
        let summary = self.session.summary(self.run.recall);
        let snapshot = self.session.tool.snapshot(&self.session.tracer, &summary)?;
        pace.note_snapshot(begun);
        self.writer
            .send(Job::Glance(snapshot, summary.into(), begun, feed.clone()))
    }

    /// Returns when the next report is due.
    fn report_if_due(&mut self, due: Option<Duration>) -> Result<Option<Duration>> {
        let is_due = due.is_some_and(|due| self.session.tracer.elapsed() >= due);
        let growth = self
            .size_watch
            .as_mut()
            .and_then(|watch| watch.look(self.session.tracer.processes()));
        if self.signals.take_report_request() || is_due || growth.is_some() {
            self.session.prepare_report()?;
            self.report(growth)?;
        }
        let (true, Some(due), Some(interval)) = (is_due, due, self.run.interval) else {
            return Ok(due);
        };
        // A report that takes longer than the interval must leave time for tracing.
        let now = self.session.tracer.elapsed();
        Ok(Some(if due + interval > now {
            due + interval
        } else {
            now + interval
        }))
    }

    fn show_status(&mut self, shown: &mut Shown, overhead: &Overhead) -> Result<()> {
        let now = self.session.tracer.elapsed();
        if now < shown.at + STATUS_PERIOD {
            return Ok(());
        }
        let events = self.session.tracer.activity().events;
        let lost = self.session.losses().lost;
        let rate = events.saturating_sub(shown.events) as f64 / (now - shown.at).as_secs_f64();
        *shown = Shown { at: now, events };
        let line = format!(
            "{} s, {events} events ({rate:.0}/s), {} lost, costing about {}",
            now.as_secs(),
            lost.events + lost.stacks,
            overhead.percent()
        );
        if let Some((feed, _)) = &self.screen {
            feed.set_status(line);
            return Ok(());
        }
        self.writer.send(Job::Status(line))
    }

    fn write_rows(&mut self) -> Result<()> {
        let rows = self.session.tool.take_rows();
        if rows.is_empty() {
            Ok(())
        } else {
            self.writer.send(Job::Rows(rows))
        }
    }

    fn report(&mut self, occasion: Option<String>) -> Result<()> {
        let rows_written = self.write_rows();
        let mut summary = Summary {
            occasion,
            overhead: self.overhead,
            ..self.session.summary(self.run.recall)
        };
        summary.is_one_of_several |=
            std::mem::replace(&mut self.has_reported, true) || self.run.report_interval().is_some();
        if let Some(blind_spots) = &self.blind_spots {
            let command = self
                .session
                .child
                .as_ref()
                .filter(|_| self.run.target.selection == Selection::Command);
            blind_spots.add_to(&mut summary.losses, command, &self.session.tracer);
        }
        let snapshot = self.session.tool.snapshot(&self.session.tracer, &summary)?;
        rows_written.and(self.writer.send(Job::Report(snapshot, summary.into())))
    }

    fn terminate_command(&mut self) {
        if let Some(child) = &mut self.session.child {
            child.terminate();
        }
    }

    /// Gives a command that is still running a moment to act on SIGTERM.
    fn end_command(&mut self) {
        self.terminate_command();
        let _ = self.session.tracer.let_go(&mut self.session.tool);
        let deadline = Instant::now() + Duration::from_secs(2);
        self.await_command(|_| Instant::now() > deadline);
    }

    fn await_command(&mut self, give_up: impl Fn(&Self) -> bool) {
        loop {
            let Some(child) = &mut self.session.child else {
                return;
            };
            if child.check_exit().is_err() || child.status.is_some() || give_up(self) {
                return;
            }
            std::thread::park_timeout(TICK);
        }
    }
}

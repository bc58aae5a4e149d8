//! `--live`: a screen like that of `top`.
//!
//! It has a thread of its own, and is handed only the latest of each thing. So a terminal that is
//! blocked keeps nothing else waiting.

mod draw;
mod reading;
mod save;
mod terminal;
mod view;

pub use terminal::Terminal;

use crate::log;
use crate::report::format::Format;
use crate::report::overview::Overview;
use crate::sync::{lock, spawn};
use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use ratatui::backend::CrosstermBackend;
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use view::{Outcome, View};

/// The screen is drawn this often, and so follows a resize.
const REDRAW: Duration = Duration::from_millis(100);

type WriteReport = dyn Fn(Format, &mut dyn Write) -> Result<()> + Send;

/// A report as it would be if the run ended now.
pub struct Moment {
    overview: Overview,
    at: Instant,
    write: Box<WriteReport>,
}

impl Moment {
    /// `write` must know JSON, and the format of the run.
    pub fn new(
        overview: Overview,
        write: impl Fn(Format, &mut dyn Write) -> Result<()> + Send + 'static,
    ) -> Self {
        Self {
            overview,
            at: Instant::now(),
            write: Box::new(write),
        }
    }

    pub fn write(&self, format: Format, out: &mut dyn Write) -> Result<()> {
        (self.write)(format, out)
    }

    /// For one whose figures were taken a while before it was made.
    pub fn taken_at(self, at: Instant) -> Self {
        Self { at, ..self }
    }
}

#[derive(Default)]
struct Latest {
    moment: Option<Moment>,
    status: Option<String>,
    is_over: bool,
}

/// The way to the screen, from any thread.
#[derive(Clone, Default)]
pub struct Feed(Arc<Mutex<Latest>>);

impl Feed {
    pub fn show(&self, moment: Moment) {
        lock(&self.0).moment = Some(moment);
    }

    /// The time, the cost and the losses.
    pub fn set_status(&self, status: String) {
        lock(&self.0).status = Some(status);
    }
}

/// The screen is there for as long as this is.
pub struct Live {
    feed: Feed,
    thread: JoinHandle<Option<Moment>>,
}

impl Live {
    /// `tool` names the files that it saves. Its `q` ends the run as Ctrl-C would.
    pub fn open(terminal: Terminal, tool: &'static str, feed: Feed) -> Result<Self> {
        let inbox = feed.clone();
        log::divert(terminal::LEAVE);
        let work = move || {
            let mut view = View::new(tool);
            let shown = show(terminal, &mut view, &inbox);
            log::resume();
            if let Err(error) = &shown {
                log::to_stderr(&format!(
                    "{tool}: warning: the live view has failed: {error}\n"
                ));
            }
            if !lock(&inbox.0).is_over {
                let _ = kill(nix::unistd::getpid(), Signal::SIGINT);
            }
            view.into_latest()
        };
        let thread = spawn("memtap-live", work).inspect_err(|_| log::resume())?;
        Ok(Self { feed, thread })
    }

    /// Returns false if the terminal seems to be blocked.
    pub fn try_to_close(&self) -> bool {
        lock(&self.feed.0).is_over = true;
        let deadline = Instant::now() + 10 * REDRAW;
        while !self.thread.is_finished() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.thread.is_finished()
    }

    /// Waits until the terminal is as it was, and returns the last moment that it was given.
    pub fn close(self) -> Option<Moment> {
        lock(&self.feed.0).is_over = true;
        // The library never returns from reading a terminal that has just hung up.
        while !self.thread.is_finished() && !terminal::has_hung_up() {
            std::thread::sleep(Duration::from_millis(5));
        }
        log::resume();
        let shown = self.thread.is_finished().then(|| self.thread.join().ok());
        lock(&self.feed.0)
            .moment
            .take()
            .or(shown.flatten().flatten())
    }
}

fn show(mut terminal: Terminal, view: &mut View, inbox: &Feed) -> Result<()> {
    // Signals are another thread's.
    nix::sys::signal::SigSet::all().thread_block()?;
    terminal.enter()?;
    let mut screen = ratatui::Terminal::new(CrosstermBackend::new(std::io::BufWriter::new(
        terminal::Output,
    )))?;
    loop {
        let (moment, status) = {
            let mut latest = lock(&inbox.0);
            if latest.is_over {
                return Ok(());
            }
            (latest.moment.take(), latest.status.take())
        };
        view.update(moment, status);
        screen.draw(|frame| draw::draw(frame, view))?;
        let mut patience = REDRAW;
        while let Some(key) = terminal::next_key(std::mem::take(&mut patience))? {
            match view.press(key) {
                Outcome::Stay => {}
                Outcome::Repaint => screen.resize(screen.size()?.into())?,
                Outcome::Quit => return Ok(()),
            }
        }
    }
}

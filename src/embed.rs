//! The public interface: a leak check inside another program.

use crate::limits::Limits;
use crate::log::Log;
use crate::model::{Frame, Recall, Summary};
use crate::report::format::{self, Format, TextOptions};
use crate::report::{Filter, Report, Stack};
use crate::run::{Session, TICK, Tool};
use crate::sync::{lock, spawn};
use crate::target::{Selection, Target};
use crate::tools::common::stack_options::Means;
use crate::tools::mem_leak::{LeakSnapshot, LeakTool, Options, Reporter};
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::thread::JoinHandle;

/// Why a check could not start or go on. The message names the cause and the cure.
#[derive(Debug)]
pub struct Error(anyhow::Error);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for Error {}

struct Request {
    last: bool,
    reply: Sender<anyhow::Result<(LeakSnapshot, Summary)>>,
}

/// Tracks the blocks that another process allocates and frees, until it is dropped.
///
/// It needs the same privileges as `mem-leak`. It runs on threads of its own, installs no
/// signal handler, and prints nothing.
///
/// It needs ptrace, and starts one helper process for that, which lasts as long as the check. The
/// helper is a new run of your program, which this library takes over before `main` and before the
/// program's own constructors, so the library has to be linked into the program and not into a
/// shared library. [`attach`](Self::attach) holds the target with ptrace for the whole check, so
/// no debugger can attach to it meanwhile.
pub struct LeakCheck {
    requests: Option<Sender<Request>>,
    thread: Option<JoinHandle<()>>,
    /// Reports are made on the caller's thread, so that events go on being read meanwhile.
    reporter: Mutex<Reporter>,
}

impl LeakCheck {
    /// Counts every block, as `mem-leak --exact` does, and returns once that has begun. The process
    /// must have loaded its allocator by now. Where it can be, its code is changed until the end.
    pub fn attach(pid: u32) -> Result<Self, Error> {
        Self::with_options(pid, Options::default())
    }

    /// The same for a busy process, as `mem-leak --in-process` does it. It costs the process a few
    /// percent of its CPU, and the totals are estimates if it allocates much. The process is paused
    /// for a moment and its code is changed, and again at the end to change it back.
    pub fn attach_in_process(pid: u32) -> Result<Self, Error> {
        let mut options = Options::default();
        options.stacks.means = Means::Stub { is_exact: false };
        Self::with_options(pid, options)
    }

    fn with_options(pid: u32, options: Options) -> Result<Self, Error> {
        let (requests, inbox) = channel();
        let (ready, readiness) = channel();
        let log = Log::default();
        let reporter = Mutex::new(Reporter::new(&options, &log));
        let work = move || match start(pid, &options, &log) {
            Ok(session) => {
                let _ = ready.send(Ok(()));
                serve(session, &inbox);
            }
            Err(error) => {
                let _ = ready.send(Err(error));
            }
        };
        let check = Self {
            requests: Some(requests),
            thread: Some(spawn("memtap", work).map_err(Error)?),
            reporter,
        };
        receive(&readiness)?;
        Ok(check)
    }

    /// What is outstanding now. For a process that has exited, what was outstanding then.
    pub fn report(&self) -> Result<LeakReport, Error> {
        self.ask(false)
    }

    /// Removes the probes, and reports.
    pub fn finish(self) -> Result<LeakReport, Error> {
        self.ask(true)
    }

    fn ask(&self, last: bool) -> Result<LeakReport, Error> {
        let (reply, answer) = channel();
        if let (Some(requests), Some(thread)) = (&self.requests, &self.thread) {
            let _ = requests.send(Request { last, reply });
            thread.thread().unpark();
        }
        let (snapshot, summary) = receive(&answer)?;
        let mut report = lock(&self.reporter).report(snapshot, &summary);
        Filter::default().apply(&mut report);
        Ok(LeakReport(report))
    }
}

impl Drop for LeakCheck {
    fn drop(&mut self) {
        self.requests = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn receive<T>(from: &Receiver<anyhow::Result<T>>) -> Result<T, Error> {
    from.recv()
        .unwrap_or_else(|_| Err(anyhow::anyhow!("the leak check has stopped")))
        .map_err(Error)
}

fn start(pid: u32, options: &Options, log: &Log) -> anyhow::Result<Session<LeakTool>> {
    let target = Target {
        selection: Selection::Pids {
            pids: vec![pid.try_into()?],
            follow: false,
        },
        command: None,
    };
    let mut session = Session::attach(options, &target, &Limits::default(), log)?;
    session.begin(|| false)?;
    Ok(session)
}

fn serve(mut session: Session<LeakTool>, inbox: &Receiver<Request>) {
    // A failure between requests is the answer to the next.
    let mut failure = None;
    loop {
        match inbox.try_recv() {
            Ok(Request { last, reply }) => {
                let ready = match failure.take() {
                    Some(error) => Err(error),
                    None if last => session.stop(),
                    None => session.prepare_report(),
                };
                let _ = reply.send(ready.and_then(|()| {
                    let summary = Summary {
                        is_one_of_several: false,
                        ..session.summary(Recall::Everything)
                    };
                    Ok((session.tool.snapshot(&session.tracer, &summary)?, summary))
                }));
            }
            Err(TryRecvError::Empty) => failure = failure.or(session.step(TICK).err()),
            Err(TryRecvError::Disconnected) => return,
        }
        if session.is_over() {
            std::thread::park_timeout(TICK);
        }
    }
}

/// What was allocated during a check and not freed. It displays as `mem-leak` prints it.
#[derive(Clone, Debug)]
pub struct LeakReport(Report);

impl LeakReport {
    /// The outstanding bytes, as they were requested.
    pub fn bytes(&self) -> u64 {
        self.0.totals.bytes
    }

    /// The 95% interval of `bytes`, if that is an estimate.
    pub fn bytes_interval(&self) -> Option<RangeInclusive<u64>> {
        Some(self.0.totals.bytes_low?..=self.0.totals.bytes_high?)
    }

    /// The outstanding blocks.
    pub fn count(&self) -> u64 {
        self.0.totals.count
    }

    /// False if any event was missed or calls were sampled, in which case the figures may be off
    /// either way.
    pub fn is_exact(&self) -> bool {
        self.0.lost.events == 0
            && self.0.joined_late == 0
            && self.0.unwatched.is_empty()
            && !self.0.estimated
    }

    /// What was lost or could not be read, and how to prevent it.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// Largest first.
    pub fn stacks(&self) -> impl Iterator<Item = LeakStack<'_>> {
        self.0.stacks.iter().map(LeakStack)
    }

    /// One line, which `mem-leak --input` renders in any format.
    pub fn to_json(&self) -> String {
        self.render(Format::Json)
    }

    fn render(&self, format: Format) -> String {
        let mut text = Vec::new();
        // Writing text or JSON to memory cannot fail.
        let _ = format::render(&self.0, format, &TextOptions::default(), &mut text);
        String::from_utf8_lossy(&text).into()
    }
}

impl fmt::Display for LeakReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(Format::Text))
    }
}

/// The outstanding blocks that one path through the code allocated.
#[derive(Clone, Copy, Debug)]
pub struct LeakStack<'a>(&'a Stack);

impl<'a> LeakStack<'a> {
    /// The outstanding bytes.
    pub fn bytes(self) -> u64 {
        self.0.bytes
    }

    /// The 95% interval of `bytes`, if that is an estimate.
    pub fn bytes_interval(self) -> Option<RangeInclusive<u64>> {
        Some(self.0.bytes_low?..=self.0.bytes_high?)
    }

    /// The outstanding blocks.
    pub fn count(self) -> u64 {
        self.0.count
    }

    /// Whether the frames reach the thread's outermost one.
    pub fn is_complete(self) -> bool {
        self.0.complete
    }

    /// Innermost first, starting with the allocator's function. An inlined call is a frame.
    pub fn frames(self) -> impl Iterator<Item = LeakFrame<'a>> {
        self.0.frames.iter().map(|frame| LeakFrame(frame))
    }
}

/// One call in a stack.
#[derive(Clone, Copy, Debug)]
pub struct LeakFrame<'a>(&'a Frame);

impl<'a> LeakFrame<'a> {
    /// Demangled. None in stripped code.
    pub fn function(self) -> Option<&'a str> {
        self.0.function.as_deref()
    }

    /// The path of the program or library.
    pub fn module(self) -> Option<&'a str> {
        self.0.module.as_deref()
    }

    /// The source file, if there is debug information.
    pub fn file(self) -> Option<&'a str> {
        self.0.file.as_deref()
    }

    /// The line of the call, if there is debug information.
    pub fn line(self) -> Option<u32> {
        self.0.line
    }
}

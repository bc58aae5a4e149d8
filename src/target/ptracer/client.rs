//! The tool's side of the ptracer.

use super::protocol::{
    Boot, Breakpoint, Edit, Line, Message, News, Order, Reply, Scope, Stop, Then, Thread, encode,
};
use super::{Deadlines, Lineage, launch};
use crate::sync::{lock, set_thread_priority, spawn};
use crate::target::{ProgramId, proc_path};
use anyhow::{Context, Result, anyhow, bail};
use nix::time::ClockId;
use nix::unistd::Pid;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How often the ptracer is told that a long job is still going.
const HEARTBEAT: Duration = Duration::from_millis(25);

const DEAD: &str = "the process that holds the targets has died";

/// Marks the jobs that held processes have to wait for, however long they take.
#[derive(Clone, Default)]
pub struct Busy(Arc<AtomicUsize>);

impl Busy {
    pub fn during<T>(&self, job: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, Relaxed);
        let result = job();
        self.0.fetch_sub(1, Relaxed);
        result
    }
}

impl Thread {
    /// For pages that only the thread's tracer may read. None unless all the words can be. Call it
    /// during the pause.
    pub fn peek(&self, address: u64, count: usize) -> Option<Vec<u64>> {
        match self.line.as_ref()?.ask(&Order::Peek {
            tid: self.tid,
            address,
            count,
        })? {
            Reply::Peeked(words) => words,
            _ => None,
        }
    }
}

pub struct Ptracer {
    pub pid: Pid,
    line: Arc<Line>,
    news: Receiver<News>,
    lineage: Receiver<Lineage>,
}

impl Ptracer {
    /// No process waits for the tool longer than `patience`. The calling thread is unparked
    /// whenever there is news, and it is the one whose jobs `busy` marks.
    pub fn start(patience: Duration, deadlines: Box<dyn Deadlines>, busy: Busy) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let pid = launch::start(theirs, patience, deadlines)
            .context("cannot start the process that holds the targets")?;
        let (news_in, news) = channel();
        let (lineage_in, lineage) = channel();
        let (replies_in, replies) = channel();
        let orders = Arc::new(Mutex::new(ours.try_clone()?));
        let listener = Listener {
            orders: orders.clone(),
            news: news_in,
            lineage: lineage_in,
            replies: replies_in,
            caller: std::thread::current(),
            callers_id: nix::unistd::gettid(),
            callers_cpu_time: own_cpu_clock()?,
            busy,
        };
        ours.set_read_timeout(Some(HEARTBEAT))?;
        spawn("memtap-news", move || listener.run(ours))?;
        Ok(Self {
            pid,
            line: Arc::new(Line {
                orders,
                replies: Mutex::new(replies),
            }),
            news,
            lineage,
        })
    }

    /// Takes hold of every thread, present and future, without stopping any.
    pub fn seize(&self, pid: i32, scope: Scope) -> Result<()> {
        match self.line.ask(&Order::Seize { pid, scope }) {
            Some(Reply::Seized(result)) => result.map_err(|cause| anyhow!(cause)),
            _ => bail!(DEAD),
        }
    }

    pub fn holds(&self, pid: i32) -> bool {
        let tracer = crate::target::live_thread(pid, 0).and_then(crate::target::tracer_of);
        tracer == Some(self.pid.as_raw())
    }

    /// For another thread. It gets no news.
    pub fn second_handle(&self) -> Self {
        Self {
            pid: self.pid,
            line: self.line.clone(),
            news: channel().1,
            lineage: channel().1,
        }
    }

    /// Fails once the ptracer has gone, and all its news has been read.
    pub fn next(&self) -> Result<Option<News>> {
        match self.news.try_recv() {
            Err(TryRecvError::Disconnected) => bail!(DEAD),
            news => Ok(news.ok()),
        }
    }

    /// All that came before the last news or reply is among it.
    pub fn take_lineage(&self) -> Vec<Lineage> {
        self.lineage.try_iter().collect()
    }

    pub fn sync(&self) {
        self.line.ask(&Order::Sync);
    }

    /// After a routine that `lends_file`.
    pub fn borrow_file(&self) -> Result<File> {
        let Some(Reply::Lent(Some(descriptor))) = self.line.ask(&Order::LendFile) else {
            bail!(DEAD)
        };
        let path = proc_path(self.pid.as_raw(), &format!("fd/{descriptor}"));
        let file = File::options().read(true).write(true).open(path);
        file.context("cannot open the stub's memfd")
    }

    pub fn resume(&self, stop: Stop, then: Then) {
        self.line.order(&Order::Resume {
            serial: stop.serial,
            then,
        });
    }

    /// Stops every thread of a process. The list is empty if the process is not held. Without
    /// deadlines, a wait's time-out then starts again. However many pauses and runs follow, the wait
    /// ends at the first of them that finds this second time-out over.
    pub fn pause(&self, pid: i32) -> Vec<Thread> {
        self.stop_threads(&Order::Pause { pid })
    }

    /// Stops only these threads, and waits no more than half of the patience for them. One that
    /// sleeps in a wait with a time-out is left asleep, unless `wakes_sleepers`.
    pub fn pause_some(&self, pid: i32, tids: &[i32], wakes_sleepers: bool) -> Vec<Thread> {
        self.stop_threads(&Order::PauseSome {
            pid,
            tids: tids.to_vec(),
            wakes_sleepers,
        })
    }

    fn stop_threads(&self, order: &Order) -> Vec<Thread> {
        match self.line.ask(order) {
            Some(Reply::Paused(threads)) => {
                let with_line = |thread: Thread| Thread {
                    line: thread.state.as_ref().map(|_| self.line.clone()),
                    ..thread
                };
                threads.into_iter().map(with_line).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Returns false if the process has run meanwhile, because the ptracer had to let it go on.
    pub fn unpause(&self, pid: i32) -> bool {
        matches!(
            self.line.ask(&Order::Unpause { pid }),
            Some(Reply::Unpaused(true))
        )
    }

    /// Returns once the ptracer knows them, so that none can be hit before.
    pub fn guard(
        &self,
        pid: i32,
        breakpoints: Vec<Breakpoint>,
        spared: Vec<Range<u64>>,
    ) -> Result<()> {
        let order = Order::Guard {
            pid,
            breakpoints,
            spared,
        };
        self.line.ask(&order).map(drop).context(DEAD)
    }

    pub fn release(&self, pid: i32) {
        self.line.order(&Order::Release { pid });
    }

    /// These three return how long the process was paused. The error can be a `Failure`.
    pub fn run_routine(&self, pid: i32, boot: Boot) -> Result<Duration> {
        self.change(&Order::RunRoutine { pid, boot })
    }

    pub fn edit(&self, pid: i32, edits: Vec<Edit>) -> Result<Duration> {
        self.change(&Order::Edit {
            pid,
            program: None,
            edits,
        })
    }

    /// For edits that lead into a stub, which is gone if the process has called exec.
    pub fn edit_program(&self, pid: i32, program: ProgramId, edits: Vec<Edit>) -> Result<Duration> {
        self.change(&Order::Edit {
            pid,
            program: Some(program),
            edits,
        })
    }

    fn change(&self, order: &Order) -> Result<Duration> {
        match self.line.ask(order) {
            Some(Reply::Changed(result)) => Ok(result?),
            _ => bail!(DEAD),
        }
    }

    /// Ends the ptracer. What it had missed until then can still be read with `next`.
    pub fn let_go(&self) {
        let lingers = matches!(
            self.line.ask(&Order::LetGo),
            Some(Reply::LetGo { lingers: true })
        );
        let _ = nix::sys::wait::waitpid(
            self.pid,
            lingers.then_some(nix::sys::wait::WaitPidFlag::WNOHANG),
        );
    }
}

fn own_cpu_clock() -> Result<ClockId> {
    let mut clock = 0;
    // SAFETY: the pointer is to a local.
    let error = unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
    if error == 0 {
        Ok(ClockId::from_raw(clock))
    } else {
        Err(std::io::Error::from_raw_os_error(error).into())
    }
}

/// The thread that reads what the ptracer says, and sends the heartbeat.
struct Listener {
    orders: Arc<Mutex<UnixStream>>,
    news: Sender<News>,
    lineage: Sender<Lineage>,
    replies: Sender<Reply>,
    caller: std::thread::Thread,
    callers_id: Pid,
    callers_cpu_time: ClockId,
    busy: Busy,
}

impl Listener {
    fn run(self, stream: UnixStream) {
        set_thread_priority(-20);
        let mut reader = BufReader::new(stream);
        let mut line = Vec::new();
        let mut last_beat = Instant::now();
        let mut last_cpu_time = None;
        loop {
            match reader.read_until(b'\n', &mut line) {
                Ok(1..) => self.deliver(&std::mem::take(&mut line)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return,
            }
            if self.busy.0.load(Relaxed) > 0 && last_beat.elapsed() >= HEARTBEAT / 2 {
                // A job that wants no CPU is stuck, perhaps on a file system, and nobody should
                // wait for it.
                let cpu_time = self.callers_cpu_time.now().ok();
                let is_runnable = || {
                    crate::target::stat(self.callers_id.as_raw()).is_some_and(|it| it.state == 'R')
                };
                if cpu_time != last_cpu_time || is_runnable() {
                    let _ = lock(&self.orders).write_all(&encode(&Order::StillBusy));
                }
                last_beat = Instant::now();
                last_cpu_time = cpu_time;
            }
        }
    }

    fn deliver(&self, line: &[u8]) {
        match serde_json::from_slice(line) {
            Ok(Message::News(news)) => {
                let _ = self.news.send(news);
                self.caller.unpark();
            }
            Ok(Message::Lineage(lineage)) => {
                let _ = self.lineage.send(lineage);
                self.caller.unpark();
            }
            Ok(Message::Reply(reply)) => {
                let _ = self.replies.send(reply);
            }
            Err(_) => {}
        }
    }
}

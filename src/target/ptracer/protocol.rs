//! What the tool and the ptracer say to each other, one line of JSON at a time.

use super::{Lineage, MappingCall, Witness};
use crate::arch::{BREAKPOINT, StubPlace};
use crate::image::ThreadState;
use crate::sync::lock;
use crate::target::ProgramId;
use serde::{Deserialize, Serialize};
use std::io::Write;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// What a process is held for. Its children inherit this, if they are held.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Scope {
    pub children: bool,
    /// It will be scanned: at its exit all its threads stay stopped.
    pub scans: bool,
    pub witness: Witness,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reason {
    /// It has just been forked, and has not run yet.
    Born,
    /// It has forked while many others wait. This keeps it from making more than the tool can
    /// serve.
    Forking,
    /// It has called exec, or has mapped a library.
    NewCode,
    /// All the libraries that it starts with are mapped. This comes only after
    /// `Then::StopWhenLoaded`.
    Loaded,
    /// It has run into a copy of a breakpoint, so the probes no longer see that code.
    CodeMoved,
    /// The same, in a copy at another address, as a library that hooks a function makes.
    CodeCopied,
    /// It is at a system call that its `Witness` covers.
    Mapping,
    /// One thread is exiting, and others go on.
    ThreadExit,
    Exit,
}

/// A thread that waits for the tool.
#[derive(Serialize, Deserialize)]
pub struct Stop {
    pub pid: i32,
    pub tid: i32,
    pub reason: Reason,
    /// If the thread is at one that its `Witness` covers, whatever the reason.
    pub call: Option<MappingCall>,
    pub(super) serial: u64,
}

/// How a thread goes on from a stop.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Then {
    Run,
    /// `is_in_loader` if the tool knows that the thread runs glibc's loader, whatever its name.
    StopWhenLoaded {
        is_in_loader: bool,
    },
    /// It is exiting. Take no further order until it has left its address space.
    FinishExit,
    /// Hold its process no longer.
    Release,
    /// Release a new child as one that is not followed, without its parent's breakpoints.
    Disown,
}

/// A process that went on without the tool.
#[derive(Serialize, Deserialize)]
pub struct Missed {
    pub pid: i32,
    /// Whether calls went unseen even if it has needed no probes since.
    pub is_loss: bool,
    /// When it first stopped in vain, on the monotonic clock.
    pub since: Duration,
}

/// Where a probe has replaced some code, and that code.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Breakpoint {
    pub address: u64,
    /// The file's code up to that address, and from it on.
    pub before: [u8; super::copies::BEFORE],
    pub after: [u8; super::copies::AFTER],
    /// The offset in the file at which its code ends. The rest of that page is never run.
    pub end_of_code: u64,
    /// Of the file that is mapped there, and the place in that file.
    pub inode: u64,
    pub offset: u64,
    /// A time before it was placed, in seconds since 1970.
    pub absent_at: i64,
    /// Whether it stands for its function's entry, and if so how far that is before it.
    pub is_at_entry: bool,
    pub entry_distance: u8,
}

impl Breakpoint {
    pub fn original(&self) -> &[u8] {
        &self.after[..BREAKPOINT.len()]
    }

    /// Executable bytes near it that nothing uses.
    pub(super) fn spare(&self) -> Range<u64> {
        let start = self.address + self.end_of_code.saturating_sub(self.offset);
        start..start.next_multiple_of(procfs::page_size())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Thread {
    pub tid: i32,
    /// None if it would not stop, or was left asleep.
    pub state: Option<ThreadState>,
    /// To the ptracer that has stopped it.
    #[serde(skip)]
    pub(super) line: Option<Arc<Line>>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Errand {
    Map,
    /// Gives a stub that is there a journal which no other process shares.
    RenewJournal,
    /// The same with a memfd, for a tool that cannot open anonymous memory. Its place is the
    /// journal's alone.
    ShareJournal,
    /// Only for a stub that nothing has ever led into.
    Unmap,
}

/// How a stub is to be mapped or unmapped.
#[derive(Clone, Serialize, Deserialize)]
pub struct Boot {
    pub errand: Errand,
    pub program: ProgramId,
    pub place: StubPlace,
    /// Places with executable bytes that the routine can borrow, the best first.
    pub spares: Vec<u64>,
    /// The mappings of stubs that the tool has seen. A thread that was left in the routine may have
    /// gone on since, and then its stub is to be used.
    pub stubs: Vec<Range<u64>>,
    /// Whether the ptracer opens the memfd, to lend it to the tool.
    pub lends_file: bool,
}

/// A change to a process's code.
#[derive(Serialize, Deserialize)]
pub struct Edit {
    pub address: u64,
    /// What has to be there, if that matters, and what is then written.
    pub old: Vec<u8>,
    pub new: Vec<u8>,
    /// If something else is there, this edit is left out. Otherwise none is made.
    pub is_optional: bool,
}

/// Why a process was not changed.
#[derive(Debug, Serialize, Deserialize)]
pub enum Failure {
    /// It may work later.
    Stuck,
    /// So may this: each of its threads is at a place from which it cannot be sent elsewhere.
    NoThread,
    /// The process runs another program by now.
    Executed,
    Other(String),
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Stuck => "it is frozen, stuck in the kernel, or starved of CPU",
            Self::NoThread => "none of its threads is at a place from which it can map the stub",
            Self::Executed => "it has just called exec",
            Self::Other(cause) => cause,
        })
    }
}

impl std::error::Error for Failure {}

/// From the tool.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Seize {
        pid: i32,
        scope: Scope,
    },
    Resume {
        serial: u64,
        then: Then,
    },
    Pause {
        pid: i32,
    },
    PauseSome {
        pid: i32,
        tids: Vec<i32>,
        /// Whether to stop even those that sleep in a wait with a time-out.
        wakes_sleepers: bool,
    },
    Unpause {
        pid: i32,
    },
    /// Reads words of a paused process.
    Peek {
        tid: i32,
        address: u64,
        count: usize,
    },
    /// These breakpoints are about to be placed. Take them out of any copy that the process makes
    /// of its code. `spared` need be searched for one only where it is executable.
    Guard {
        pid: i32,
        breakpoints: Vec<Breakpoint>,
        spared: Vec<Range<u64>>,
    },
    /// Hold the process no longer. Its probes have to be out.
    Release {
        pid: i32,
    },
    /// These two hold a process that is not held for just as long as they take.
    RunRoutine {
        pid: i32,
        boot: Boot,
    },
    Edit {
        pid: i32,
        program: Option<ProgramId>,
        edits: Vec<Edit>,
    },
    /// Asks for the memfd that the last routine has made.
    LendFile,
    /// Its reply comes after all the lineage until now.
    Sync,
    /// The tool is at a long job that processes have to wait for.
    StillBusy,
    LetGo,
}

impl Order {
    /// The process that it is about.
    pub fn pid(&self) -> Option<i32> {
        match *self {
            Self::Seize { pid, .. }
            | Self::Pause { pid }
            | Self::PauseSome { pid, .. }
            | Self::Unpause { pid }
            | Self::Guard { pid, .. }
            | Self::Release { pid }
            | Self::RunRoutine { pid, .. }
            | Self::Edit { pid, .. } => Some(pid),
            Self::Resume { .. }
            | Self::Peek { .. }
            | Self::LendFile
            | Self::Sync
            | Self::StillBusy
            | Self::LetGo => None,
        }
    }
}

/// From the ptracer, unasked.
#[derive(Serialize, Deserialize)]
pub enum News {
    Stopped(Stop),
    Missed(Missed),
}

/// From the ptracer, in answer to an order.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Seized(Result<(), String>),
    Guarded,
    Paused(Vec<Thread>),
    Peeked(Option<Vec<u64>>),
    /// Whether the process had stayed paused until then.
    Unpaused(bool),
    /// How long the process was paused for the change.
    Changed(Result<Duration, Failure>),
    /// A descriptor of the ptracer's.
    Lent(Option<i32>),
    Synced,
    /// The ptracer exits, unless it `lingers` to finish a system call for a thread.
    LetGo {
        lingers: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    News(News),
    Lineage(Lineage),
    Reply(Reply),
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    // These types have nothing that JSON cannot hold.
    let mut line = serde_json::to_vec(value).unwrap_or_default();
    line.push(b'\n');
    line
}

/// The way to give the ptracer an order, and to get its reply.
pub(super) struct Line {
    pub orders: Arc<Mutex<UnixStream>>,
    pub replies: Mutex<Receiver<Reply>>,
}

impl Line {
    pub fn order(&self, order: &Order) {
        // If the ptracer has died, the kernel has let everything go.
        let _ = lock(&self.orders).write_all(&encode(order));
    }

    pub fn ask(&self, order: &Order) -> Option<Reply> {
        let replies = lock(&self.replies);
        self.order(order);
        replies.recv().ok()
    }
}

//! Holds processes with ptrace, so that the tool can act before they run on.
//!
//! The tracer is not the tool but the *holder*, a small process in a session of its own. The tool can be
//! suspended, blocked or slow, and the holder then lets a waiting process go on and says so afterwards.
//! If the holder dies, the kernel lets every process go.

mod breakpoints;
mod client;
mod patching;
mod protocol;
mod ptrace;
mod seccomp;
mod server;
mod tracees;
mod transfers;
mod waits;

pub use client::{Busy, Holder};
pub use protocol::{Boot, Breakpoint, Edit, Missed, News, Reason, Scope, Stop, Then, Thread, ThreadState};
pub use waits::{Deadlines, NoDeadlines};

//! Holds processes with ptrace, so that the tool can act before they run on.
//!
//! The tracer is not the tool but the *ptracer*, a small process in a session of its own. The tool
//! can be suspended, blocked or slow, and the ptracer then lets a waiting process go on and says so
//! afterwards. If the ptracer dies, the kernel lets every process go.

mod alarm;
mod boot;
mod breakpoints;
mod client;
mod copies;
mod dead_man;
mod descriptors;
mod handover;
mod launch;
mod loans;
mod patching;
mod protocol;
mod ptrace;
mod seccomp;
mod server;
mod sleepers;
mod time_outs;
mod tracees;
mod transfers;
mod trial;
mod waits;
mod witness;

pub use client::{Busy, Ptracer};
pub use copies::{is_verbatim_trampoline, jumps_to_stub, saved, search};
pub use launch::allow_fork;
pub use protocol::{
    Boot, Breakpoint, Edit, Errand, Failure, Missed, News, Reason, Scope, Stop, Then, Thread,
};
pub use waits::{Deadlines, NoDeadlines, WaitDeadlines};
pub use witness::{Lineage, MappingCall, Witness};

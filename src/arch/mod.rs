//! What differs between processors: registers, instructions, and how a frame leads to its caller.
//!
//! Each processor's folder gives the same names, and has a twin in `bpf/arch`. The files here are
//! built on either.

mod boot;
mod calls;
mod dataflow;
mod findings;
mod fixed_uses;
mod flow;
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
mod native;
mod patch;
mod saved;
mod simple_step;
mod words;

pub use boot::{
    BootCall, RENEW_ENTRY, SHARED_FLAGS, SHARED_PROTECTION, STUB_FILE, StubPlace, UNMAP_ENTRY,
    boot_routine,
};
pub use calls::{ERESTARTNOHAND, TimeOut, counts_events, is_broken_by_stops, time_out_of};
pub use dataflow::{Value, follow_paths};
pub use findings::{Exit, Reference, Spot};
pub use flow::{Body, CodeFile, Destination, Disassembly};
pub use native::*;
pub use patch::{
    CapacityTest, Code, Glue, GlueSpec, HookSpec, Jump, Needs, Neighbours, Routines, addresses_in,
    calls_by_register, jump_target, loops_to_entry,
};
pub use saved::Saved;
pub use simple_step::{SimpleFrame, SimpleStep};
pub use words::{Words, as_bytes};

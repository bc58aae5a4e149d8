//! Finds what is eating memory in a running Linux process or kernel.
//!
//! This is the library behind `malloc-stacks`, `mem-leak`, `kmalloc-top`, `pfaults` and
//! `mmfilepage`. Its public part is [`LeakCheck`], which puts `mem-leak` into another program,
//! such as a test harness:
//!
//! ```no_run
//! # fn main() -> Result<(), memtap::Error> {
//! # let server_pid = 812;
//! let check = memtap::LeakCheck::attach(server_pid)?;
//! // Put the server to work here.
//! let report = check.finish()?;
//! assert!(report.is_exact(), "{:?}", report.warnings());
//! assert!(report.bytes() < 4096, "{report}");
//! # Ok(())
//! # }
//! ```
#![warn(missing_docs)]

mod allocators;
mod analysis;
mod apart;
mod arch;
mod bpf;
mod embed;
mod error;
mod files;
mod http;
mod image;
mod limits;
mod live;
mod log;
mod model;
mod objects;
mod report;
mod run;
mod runtimes;
mod source;
mod sync;
mod target;
mod task;
mod text;
mod tools;

/// For the five binaries only. It is not part of the public interface, and may change.
#[doc(hidden)]
pub mod cli;

pub use embed::{Error, LeakCheck, LeakFrame, LeakReport, LeakStack};

/// Property tests fail or pass the same way on every run. `PROPTEST_CASES` asks for more.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

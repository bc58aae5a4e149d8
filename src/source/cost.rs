//! What a probe costs the target on this machine. It varies tenfold between machines.

use super::links::{self, Closer};
use crate::arch;
use crate::bpf::{Hook, Program, Uprobes};
use crate::objects::allocators::Probe;
use anyhow::{Context, Result};
use std::time::{Duration, Instant};

/// Roughly what the program itself adds to an entry: recognising the stack, and the record.
const PROGRAM_NS: u32 = 300;
/// The same for a sample, whose stack mostly has to be walked, with cold caches.
const SAMPLE_NS: u32 = 2500;
/// At each trap, the kernel asks every process's link to that probe whether the trap is for it.
const OTHER_LINK_NS: u32 = 30;
const OTHER_PERF_EVENT_NS: u32 = 60;

#[derive(Clone, Copy, Default)]
pub struct Costs {
    emulated_ns: u32,
    stepped_ns: u32,
    other_process_ns: u32,
}

impl Costs {
    /// A stub's question takes about this long while the clerk is awake.
    pub const WITHOUT_BPF: Self = Self {
        emulated_ns: 30_000,
        stepped_ns: 0,
        other_process_ns: 0,
    };

    /// Times probes that run `hook` on two functions of our own.
    pub fn measure(program: &Program, hook: Hook, closer: &mut Closer) -> Result<Self> {
        let pid = std::process::id() as i32;
        let mappings = crate::target::mappings(pid)?;
        let exe = std::fs::File::open("/proc/self/exe")?;
        let mut time = |function: extern "C" fn()| -> Result<u32> {
            let address = function as usize as u64;
            let mapping = mappings
                .iter()
                .find(|it| it.range.contains(&address))
                .context("no code mapped")?;
            let point = (address - mapping.range.start + mapping.offset, 0);
            let links = links::link(program, hook, pid, &exe, &[point])?;
            let round = || {
                let start = Instant::now();
                for _ in 0..20 {
                    std::hint::black_box(function)();
                }
                start.elapsed().as_nanos() / 20
            };
            let least = std::iter::repeat_with(round).take(9).min().unwrap_or(0);
            closer.close(links);
            Ok(least as u32)
        };
        Ok(Self {
            emulated_ns: time(arch::starts_emulated)?,
            stepped_ns: time(arch::starts_stepped)?,
            other_process_ns: if program.uprobes == Uprobes::PerfEvents {
                OTHER_PERF_EVENT_NS
            } else {
                OTHER_LINK_NS
            },
        })
    }

    /// With the same probe in this many other processes.
    pub fn of(&self, probe: &Probe, others: u32) -> u32 {
        let asking = others.saturating_mul(self.other_process_ns);
        PROGRAM_NS
            + asking
            + if probe.emulated {
                self.emulated_ns
            } else {
                self.stepped_ns
            }
    }

    /// Of a trap in the stub.
    pub fn of_stub(&self) -> Duration {
        Duration::from_nanos((self.emulated_ns + SAMPLE_NS).into())
    }
}

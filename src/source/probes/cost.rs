//! What a probe costs the target on this machine. It varies tenfold between machines.

use super::links;
use crate::arch;
use crate::objects::allocators::Probe;
use crate::source::bpf::Program;
use anyhow::{Context, Result};
use std::time::Instant;

/// Roughly what the program itself adds to an entry: the walk and the record.
const PROGRAM_NS: u32 = 300;

#[derive(Clone, Copy, Default)]
pub struct Costs {
    emulated_ns: u32,
    stepped_ns: u32,
}

impl Costs {
    /// Times probes on two functions of our own.
    pub fn measure(program: &Program) -> Result<Self> {
        let maps = procfs::process::Process::myself()?.maps()?;
        let exe = std::fs::File::open("/proc/self/exe")?;
        let time = |function: extern "C" fn()| -> Result<u32> {
            let address = function as usize as u64;
            let map =
                maps.iter().find(|map| (map.address.0..map.address.1).contains(&address)).context("no code mapped")?;
            let point = ((address - map.address.0 + map.offset) as usize, 0);
            let _links = links::attach(program, std::process::id() as i32, &exe, &[point], &[])?;
            let round = || {
                let start = Instant::now();
                for _ in 0..100 {
                    std::hint::black_box(function)();
                }
                start.elapsed().as_nanos() / 100
            };
            Ok(std::iter::repeat_with(round).take(9).min().unwrap_or(0) as u32)
        };
        Ok(Self { emulated_ns: time(arch::starts_emulated)?, stepped_ns: time(arch::starts_stepped)? })
    }

    pub fn of(&self, probe: &Probe) -> u32 {
        let entry = if probe.emulated { self.emulated_ns } else { self.stepped_ns };
        entry + PROGRAM_NS + if probe.with_return { self.emulated_ns } else { 0 }
    }
}

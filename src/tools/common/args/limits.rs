//! The options that cap the tool's memory and size its maps.

use super::LIMITS;
use crate::error::usage;
use crate::limits::Limits;
use crate::tools::common::units;
use anyhow::Result;
use clap::builder::TypedValueParser;
use clap::{Args, value_parser};

#[derive(Args)]
pub struct MemoryCapArgs {
    /// The tool's memory; at the cap it goes on, and says what it no longer tracks [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = LIMITS)]
    max_memory: Option<u64>,
}

impl MemoryCapArgs {
    pub fn checked(&self) -> Result<u64> {
        match self.max_memory.unwrap_or(Limits::default().memory) {
            ..0x10_0000 => Err(usage("--max-memory is at least 1M")),
            memory => Ok(memory),
        }
    }
}

#[derive(Args)]
pub struct LimitArgs {
    #[command(flatten)]
    pub memory: MemoryCapArgs,
    /// The ring buffer from the kernel [default: 2M a CPU, from 4M to 64M; on old kernels, from 32M]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = LIMITS)]
    buffer_size: Option<u64>,
    /// Processes that can be traced at once
    #[arg(long, value_name = "N", default_value_t = Limits::default().processes, value_parser = capacity(), help_heading = LIMITS)]
    max_processes: u32,
    /// Threads that can be traced at once
    #[arg(long, value_name = "N", default_value_t = Limits::default().threads, value_parser = capacity(), help_heading = LIMITS)]
    max_threads: u32,
    /// Files that can be told apart
    #[arg(long, value_name = "N", default_value_t = Limits::default().files, value_parser = capacity(), help_heading = LIMITS)]
    max_files: u32,
}

pub fn capacity() -> impl TypedValueParser<Value = u32> {
    value_parser!(u32).range(1..=1 << 24)
}

impl LimitArgs {
    pub fn limits(&self) -> Result<Limits> {
        let default = Limits::default();
        let memory = self.memory.checked()?;
        let buffer = self.buffer_size;
        if buffer.is_some_and(|bytes| !(4096..=1 << 30).contains(&bytes)) {
            return Err(usage("--buffer-size is from 4k to 1G"));
        }
        let processes = self.max_processes;
        let threads = self.max_threads;
        let files = self.max_files;
        Ok(Limits {
            memory,
            buffer: buffer.map(|bytes| bytes.next_power_of_two().max(procfs::page_size())),
            processes,
            threads,
            files,
            ..default
        })
    }
}

//! The sizes of the maps and buffers, and how the memory cap is shared out.

use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Limits {
    /// Bytes of ring buffer, if the user has chosen them; a power of two.
    pub buffer: Option<u64>,
    pub memory: u64,
    pub processes: u32,
    pub threads: u32,
    pub files: u32,
    pub stacks: u32,
    pub depth: u32,
    /// The longest that a held process waits for the tool.
    pub hold: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            buffer: None,
            memory: 2 << 30,
            processes: 16_384,
            threads: 65_536,
            files: 65_536,
            stacks: 131_072,
            depth: 256,
            hold: Duration::from_millis(200),
        }
    }
}

impl Limits {
    /// `carries_stacks` is whether each event may come with a copy of its stack. That is a hundred
    /// times the event's size, and would fill a small ring while the tool waits for a processor.
    pub fn ring_bytes(&self, carries_stacks: bool) -> u64 {
        // SAFETY: no pointers. The targets run on every CPU, whatever the tool's own affinity.
        let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.clamp(2, 32) as u64;
        let least = if carries_stacks { 32 << 20 } else { 0 };
        self.buffer
            .unwrap_or((cpus << 21).next_power_of_two().max(least))
    }

    /// Records that wait to be processed.
    pub fn queue_bytes(&self) -> usize {
        (self.memory / 16) as usize
    }

    /// A block takes 25 bytes in a table that is at least 7/16 full, and half as much again while
    /// it grows.
    pub fn blocks(&self) -> usize {
        (self.memory / 2 / 86) as usize
    }

    pub fn stack_bytes(&self) -> usize {
        (self.memory / 8) as usize
    }

    /// What may be read of one file at a time, and what all files' tables may take together.
    /// The floor keeps libc's rules and names under any cap.
    pub fn file_bytes(&self) -> u64 {
        (self.memory / 4).max(32 << 20)
    }
}

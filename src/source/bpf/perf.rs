//! The software counters that fire when a page fault has been serviced.

use anyhow::{Context, Result};
use nix::errno::Errno;
use perf_event_open_sys::bindings::{self, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};

pub const MINOR_FAULTS: u32 = bindings::PERF_COUNT_SW_PAGE_FAULTS_MIN;
pub const MAJOR_FAULTS: u32 = bindings::PERF_COUNT_SW_PAGE_FAULTS_MAJ;
/// This one fires at the start.
pub const ALL_FAULTS: u32 = bindings::PERF_COUNT_SW_PAGE_FAULTS;
const KINDS: u64 = if crate::arch::HAS_FAULT_TRACEPOINTS { 2 } else { 3 };

/// A tool's counters, if it has any: one of each kind on each CPU that was online at the start.
#[derive(Default)]
pub struct FaultCounters {
    counters: Vec<Counter>,
    /// Set when they are stopped, after which all look dead.
    blind_at_end: Cell<Option<u64>>,
}

impl FaultCounters {
    /// Runs `program` on every event of this kind.
    pub fn add(&mut self, event: u32, program: i32) -> Result<()> {
        for cpu in 0..libbpf_rs::num_possible_cpus()? {
            match Counter::open(event, cpu, program) {
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
                counter => self.counters.push(counter.context(
                    "cannot open the page fault counters; if kernel.perf_event_paranoid is above 2, that needs CAP_SYS_ADMIN",
                )?),
            }
        }
        Ok(())
    }

    pub fn stop(&self) {
        self.blind_at_end.set(Some(self.blind_cpus()));
        for counter in &self.counters {
            // SAFETY: this request takes an integer.
            unsafe { ioctls::DISABLE(counter.0.as_raw_fd(), 0) };
        }
    }

    /// Counts even the events for which the kernel skipped the program, but none whose program may be about to run.
    pub fn events(&self) -> u64 {
        let under_way = if self.blind_at_end.get().is_none() { self.counters.len() as u64 } else { 0 };
        self.counters.iter().map(|counter| counter.read().events).sum::<u64>().saturating_sub(under_way)
    }

    /// CPUs with no counter that works. One that goes offline, as most do in a suspend, loses its counters for good.
    pub fn blind_cpus(&self) -> u64 {
        let count = || {
            // The time for which a dead one has been enabled stands still. So can a coarse clock, for a moment.
            let readings = self.counters.iter().map(|counter| (counter, counter.read().enabled_ns));
            let is_still = |(counter, before): &(&Counter, u64)| counter.read().enabled_ns == *before;
            let mut still: Vec<_> = readings.filter(is_still).collect();
            if !still.is_empty() {
                std::thread::sleep(std::time::Duration::from_millis(5));
                still.retain(is_still);
            }
            let dead = still.len() as u64 / KINDS;
            // SAFETY: no pointers.
            let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(0) as u64;
            dead + online.saturating_sub(self.counters.len() as u64 / KINDS)
        };
        if self.counters.is_empty() { 0 } else { self.blind_at_end.get().unwrap_or_else(count) }
    }
}

/// For one thread on any CPU, or for any thread on one CPU; -1 stands for any.
pub fn open_event(attr: &mut perf_event_attr, tid: i32, cpu: i32) -> std::io::Result<File> {
    attr.size = size_of::<perf_event_attr>() as u32;
    // SAFETY: `attr` is whole, and the descriptor returned is new.
    unsafe {
        let fd = perf_event_open(attr, tid, cpu, -1, bindings::PERF_FLAG_FD_CLOEXEC.into());
        Ok(File::from_raw_fd(Errno::result(fd)?))
    }
}

struct Counter(File);

struct Reading {
    events: u64,
    enabled_ns: u64,
}

impl Counter {
    fn open(event: u32, cpu: usize, program: i32) -> std::io::Result<Self> {
        let mut attr =
            perf_event_attr { type_: bindings::PERF_TYPE_SOFTWARE, config: event.into(), ..Default::default() };
        attr.sample_period = 1;
        attr.sample_type = bindings::PERF_SAMPLE_ADDR.into();
        attr.read_format = bindings::PERF_FORMAT_TOTAL_TIME_ENABLED.into();
        attr.set_disabled(1);
        let counter = open_event(&mut attr, -1, cpu as i32)?;
        // SAFETY: these requests take an integer.
        unsafe {
            Errno::result(ioctls::SET_BPF(counter.as_raw_fd(), program as u32))?;
            Errno::result(ioctls::ENABLE(counter.as_raw_fd(), 0))?;
        }
        Ok(Self(counter))
    }

    fn read(&self) -> Reading {
        let mut words = [[0; 8]; 2];
        let _ = (&self.0).read_exact(words.as_flattened_mut());
        let [events, enabled_ns] = words.map(u64::from_ne_bytes);
        Reading { events, enabled_ns }
    }
}

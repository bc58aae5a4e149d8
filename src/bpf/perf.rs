//! The software counters that fire when a page fault has been serviced.

use anyhow::{Context, Result};
use nix::errno::Errno;
use perf_event_open_sys::bindings::{self, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};

pub const MINOR_FAULTS: u32 = bindings::PERF_COUNT_SW_PAGE_FAULTS_MIN;
pub const MAJOR_FAULTS: u32 = bindings::PERF_COUNT_SW_PAGE_FAULTS_MAJ;
/// This one fires at the start.
pub const ALL_FAULTS: u32 = bindings::PERF_COUNT_SW_PAGE_FAULTS;

/// A tool's counters, if it has any: one of each kind on each CPU that is online.
#[derive(Default)]
pub struct FaultCounters {
    /// Each event, and the descriptor of the program that runs on it.
    kinds: Vec<(u32, i32)>,
    cpus: RefCell<Vec<Cpu>>,
    is_stopped: Cell<bool>,
}

#[derive(Default)]
struct Cpu {
    counters: Vec<Counter>,
    /// What its earlier counters had counted when they died.
    earlier_events: u64,
    /// Whether it has been online with no counters that work.
    was_blind: bool,
}

impl Cpu {
    fn events(&self) -> u64 {
        self.earlier_events
            + self
                .counters
                .iter()
                .map(|counter| counter.read().events)
                .sum::<u64>()
    }

    /// One that goes offline, as most do in a suspend, loses its counters for good.
    fn is_counting(&self) -> bool {
        let Some(counter) = self.counters.first() else {
            return false;
        };
        // The time for which a dead one has been enabled stands still. So can a coarse clock, for a
        // moment.
        let before = counter.read().enabled_ns;
        if counter.read().enabled_ns == before {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        counter.read().enabled_ns != before
    }

    /// Leaves it with none if it is offline.
    fn open(&mut self, number: usize, kinds: &[(u32, i32)]) -> Result<()> {
        self.earlier_events = self.events();
        self.counters.clear();
        match kinds
            .iter()
            .map(|&(event, program)| Counter::open(event, number, program))
            .collect()
        {
            Ok(counters) => self.counters = counters,
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
            Err(error) => return Err(error).context(
                "cannot open the page fault counters; if kernel.perf_event_paranoid is above 2, \
                 that needs CAP_SYS_ADMIN",
            ),
        }
        Ok(())
    }
}

impl FaultCounters {
    /// Runs each program on every event of its kind. The programs must outlive this.
    pub fn open(kinds: Vec<(u32, i32)>) -> Result<Self> {
        let mut cpus = Vec::new();
        if !kinds.is_empty() {
            cpus.resize_with(libbpf_rs::num_possible_cpus()?, Cpu::default);
        }
        for (number, cpu) in cpus.iter_mut().enumerate() {
            cpu.open(number, &kinds)?;
        }
        Ok(Self {
            kinds,
            cpus: cpus.into(),
            is_stopped: false.into(),
        })
    }

    /// Gives counters to the CPUs that have come online. The kernel opens none for a CPU before
    /// that.
    pub fn renew(&self) {
        if self.is_stopped.get() {
            return;
        }
        for (number, cpu) in self
            .cpus
            .borrow_mut()
            .iter_mut()
            .enumerate()
            .filter(|(_, cpu)| !cpu.is_counting())
        {
            let has_failed = cpu.open(number, &self.kinds).is_err();
            cpu.was_blind |= has_failed || !cpu.counters.is_empty();
        }
    }

    pub fn stop(&self) {
        self.renew();
        self.is_stopped.set(true);
        for counter in self.cpus.borrow().iter().flat_map(|cpu| &cpu.counters) {
            // SAFETY: this request takes an integer.
            unsafe { ioctls::DISABLE(counter.0.as_raw_fd(), 0) };
        }
    }

    /// Counts even the events for which the kernel skipped the program, but none whose program may
    /// be about to run.
    pub fn events(&self) -> u64 {
        let cpus = self.cpus.borrow();
        let under_way = if self.is_stopped.get() {
            0
        } else {
            cpus.iter().map(|cpu| cpu.counters.len() as u64).sum()
        };
        cpus.iter()
            .map(Cpu::events)
            .sum::<u64>()
            .saturating_sub(under_way)
    }

    /// The CPUs that have had no counters for some of their time online.
    pub fn blind_cpus(&self) -> u64 {
        self.renew();
        self.cpus
            .borrow()
            .iter()
            .filter(|cpu| cpu.was_blind)
            .count() as u64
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
        let mut attr = perf_event_attr {
            type_: bindings::PERF_TYPE_SOFTWARE,
            config: event.into(),
            ..Default::default()
        };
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

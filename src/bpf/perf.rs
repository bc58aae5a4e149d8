//! The software counters that fire when a page fault has been serviced.

use anyhow::{Context, Result};
use libbpf_rs::libbpf_sys::{self, perf_event_attr};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};

pub const MINOR_FAULTS: u32 = libbpf_sys::PERF_COUNT_SW_PAGE_FAULTS_MIN;
pub const MAJOR_FAULTS: u32 = libbpf_sys::PERF_COUNT_SW_PAGE_FAULTS_MAJ;

const ENABLE: libc::Ioctl = 0x2400;
const DISABLE: libc::Ioctl = 0x2401;
const SET_BPF: libc::Ioctl = 0x4004_2408;

pub struct Counter(File);

impl Counter {
    /// Runs `program` on every event, with one counter for each CPU that is online.
    pub fn on_each_cpu(event: u32, program: i32) -> Result<Vec<Self>> {
        let mut counters = Vec::new();
        for cpu in 0..libbpf_rs::num_possible_cpus()? {
            match Self::open(event, cpu, program) {
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
                counter => counters.push(counter.context(
                    "cannot open the page fault counters; if kernel.perf_event_paranoid is above 2, that needs CAP_SYS_ADMIN",
                )?),
            }
        }
        Ok(counters)
    }

    fn open(event: u32, cpu: usize, program: i32) -> std::io::Result<Self> {
        let mut attr = perf_event_attr {
            type_: libbpf_sys::PERF_TYPE_SOFTWARE,
            size: size_of::<perf_event_attr>() as u32,
            config: event.into(),
            sample_type: libbpf_sys::PERF_SAMPLE_ADDR.into(),
            ..Default::default()
        };
        attr.__bindgen_anon_1.sample_period = 1;
        attr.set_disabled(1);
        let close_on_exec = libbpf_sys::PERF_FLAG_FD_CLOEXEC as libc::c_ulong;
        // SAFETY: `attr` is whole, and the descriptor returned is new.
        let counter = unsafe {
            let fd = libc::syscall(libc::SYS_perf_event_open, &attr, -1, cpu, -1, close_on_exec);
            Self(File::from_raw_fd(nix::errno::Errno::result(fd)? as i32))
        };
        counter.control(SET_BPF, program)?;
        counter.control(ENABLE, 0)?;
        Ok(counter)
    }

    fn control(&self, request: libc::Ioctl, argument: i32) -> nix::Result<i32> {
        // SAFETY: these requests take an integer.
        nix::errno::Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request, argument) })
    }

    pub fn stop(&self) {
        let _ = self.control(DISABLE, 0);
    }

    /// Counts even the events for which the kernel skipped the program.
    pub fn events(&self) -> u64 {
        let mut count = [0; 8];
        (&self.0).read_exact(&mut count).map_or(0, |()| u64::from_ne_bytes(count))
    }
}

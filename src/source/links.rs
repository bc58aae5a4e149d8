//! Makes and closes the kernel's links for user probes.

use crate::bpf::{Hook, Program, Uprobes, open_event};
use anyhow::Result;
use libbpf_rs::{Link, UprobeMultiOpts, UprobeOpts};
use perf_event_open_sys::bindings::perf_event_attr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

/// A probe's offset in its file, and its cookie.
pub type Point = (usize, u64);

/// Closing one removes its probes.
pub type Handle = Box<dyn Send>;

fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Has `hook` run at these points in one process, or in every process if the PID is -1.
pub fn link(
    program: &Program,
    hook: Hook,
    pid: i32,
    file: &File,
    points: &[Point],
) -> Result<Vec<Handle>> {
    let mut links: Vec<Link> = Vec::new();
    if program.uprobes == Uprobes::PerfEvents {
        for &(offset, cookie) in points {
            let options = UprobeOpts {
                cookie,
                ..Default::default()
            };
            links.push(program.program(hook)?.attach_uprobe_with_opts(
                pid,
                path_of(file),
                offset,
                options,
            )?);
        }
    } else if !points.is_empty() {
        let (offsets, cookies) = points.iter().copied().unzip();
        let options = UprobeMultiOpts {
            offsets,
            cookies,
            ..Default::default()
        };
        links.push(program.program(hook)?.attach_uprobe_multi_with_opts(
            pid,
            path_of(file),
            "",
            options,
        )?);
    }
    Ok(links
        .into_iter()
        .map(|link| Box::new(link) as Handle)
        .collect())
}

/// Only a target and its children have the stub's file, so one link with no PID serves them all.
pub fn attach_to_stub(program: &Program, file: &File, point: Point) -> Result<Handle> {
    Ok(Box::new(link(program, Hook::Stub, -1, file, &[point])?))
}

/// A link finds its address space through the main thread. Once that has exited, a probe
/// with no program, opened on a live thread, keeps the breakpoint in place for it.
pub fn keep_breakpoint(tid: i32, file: &File, offset: usize) -> Result<Handle> {
    let path = std::ffi::CString::new(path_of(file))?;
    let type_ = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")?
        .trim()
        .parse()?;
    let mut attr = perf_event_attr {
        type_,
        ..Default::default()
    };
    attr.uprobe_path = path.as_ptr() as u64;
    attr.probe_offset = offset as u64;
    Ok(Box::new(open_event(&mut attr, tid, -1)?))
}

/// Each close waits for a grace period of tens of milliseconds, so many are closed at once.
pub struct Closer {
    queue: Option<SyncSender<Handle>>,
    shared: Arc<Mutex<Receiver<Handle>>>,
    threads: Vec<std::thread::JoinHandle<()>>,
}

impl Closer {
    pub fn new() -> Self {
        let (queue, shared) = sync_channel(256);
        Self {
            queue: Some(queue),
            shared: Arc::new(Mutex::new(shared)),
            threads: Vec::new(),
        }
    }

    pub fn close(&mut self, handles: Vec<Handle>) {
        for handle in handles {
            if self.threads.len() < 32 {
                let shared = self.shared.clone();
                let next = move || shared.lock().ok()?.recv().ok();
                let work = move || std::iter::from_fn(next).for_each(drop);
                self.threads
                    .extend(std::thread::Builder::new().stack_size(1 << 16).spawn(work));
            }
            // With no thread to close it, it is dropped here.
            if !self.threads.is_empty()
                && let Some(queue) = &self.queue
            {
                let _ = queue.send(handle);
            }
        }
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        self.queue = None;
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

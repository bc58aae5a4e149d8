//! Makes and closes the kernel's links for user probes.
//!
//! The kernel cannot write to a target's code on behalf of a thread that has SIGKILL pending. If
//! that comes while it places or removes a link's breakpoints, it logs `leaking uprobe` and leaves
//! them in for good. So a child process does both, which the tool's death does not cut short.

use crate::apart::{awaiting, see_through};
use crate::bpf::{Hook, Program, Uprobes, open_event};
use anyhow::Result;
use libbpf_rs::libbpf_sys::{self, bpf_attach_type, bpf_link_create_opts};
use perf_event_open_sys::bindings::perf_event_attr;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

const CHILD_NAME: &CStr = c"memtap-probes";

/// A probe's offset in its file, and its cookie.
pub type Point = (u64, u64);

/// Closing one removes its probes.
pub type Handle = Box<dyn Send>;

/// A BPF link or a perf event, which keeps breakpoints in place.
struct Link(Option<OwnedFd>);

impl Link {
    /// `open` may neither allocate nor lock.
    fn open(open: impl FnMut() -> io::Result<OwnedFd>) -> Result<Handle> {
        Ok(Box::new(Self(Some(see_through(CHILD_NAME, open)?))))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        see_through(CHILD_NAME, || drop(self.0.take()));
    }
}

fn path_of(file: &File) -> Result<CString> {
    Ok(CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?)
}

/// Has `hook` run at these points in one process, or in every process if the PID is -1.
pub fn link(
    program: &Program,
    hook: Hook,
    pid: i32,
    file: &File,
    points: &[Point],
) -> Result<Vec<Handle>> {
    let hook = program.program(hook)?;
    let path = path_of(file)?;
    match program.uprobes {
        _ if points.is_empty() => Ok(Vec::new()),
        Uprobes::Multi => Ok(vec![link_all(hook.as_fd(), pid, &path, points)?]),
        Uprobes::PerfEvents => {
            let link = |&point| link_one(hook.as_fd(), pid, &path, point);
            points.iter().map(link).collect()
        }
    }
}

fn link_all(hook: BorrowedFd<'_>, pid: i32, path: &CStr, points: &[Point]) -> Result<Handle> {
    let (offsets, cookies): (Vec<u64>, Vec<u64>) = points.iter().copied().unzip();
    let mut options = bpf_link_create_opts::default();
    let probes = &mut options.__bindgen_anon_1;
    probes.uprobe_multi.cnt = points.len() as u32;
    probes.uprobe_multi.path = path.as_ptr();
    probes.uprobe_multi.offsets = offsets.as_ptr();
    probes.uprobe_multi.cookies = cookies.as_ptr();
    // Here it is 0 that stands for every process.
    probes.uprobe_multi.pid = pid.max(0) as u32;
    Link::open(|| create_link(hook, 0, libbpf_sys::BPF_TRACE_UPROBE_MULTI, options))
}

fn link_one(hook: BorrowedFd<'_>, tid: i32, path: &CStr, point: Point) -> Result<Handle> {
    let (offset, cookie) = point;
    let mut attr = uprobe_event(path, offset)?;
    // An event of every process needs a CPU, though its program runs on all of them.
    let cpu = if tid == -1 { 0 } else { -1 };
    let mut options = bpf_link_create_opts::default();
    options.__bindgen_anon_1.perf_event.bpf_cookie = cookie;
    Link::open(|| {
        // The link keeps the event open.
        let event = open_event(&mut attr, tid, cpu)?;
        create_link(hook, event.as_raw_fd(), libbpf_sys::BPF_PERF_EVENT, options)
    })
}

/// libbpf's own ways to attach a probe allocate.
fn create_link(
    hook: BorrowedFd<'_>,
    target: RawFd,
    kind: bpf_attach_type,
    mut options: bpf_link_create_opts,
) -> io::Result<OwnedFd> {
    options.sz = size_of_val(&options) as _;
    // SAFETY: what the options point to outlives the call, and the descriptor returned is new.
    unsafe {
        match libbpf_sys::bpf_link_create(hook.as_raw_fd(), target, kind, &options) {
            error @ ..0 => Err(io::Error::from_raw_os_error(-error)),
            link => Ok(OwnedFd::from_raw_fd(link)),
        }
    }
}

/// It points to `path`.
fn uprobe_event(path: &CStr, offset: u64) -> Result<perf_event_attr> {
    let type_ = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")?;
    let mut attr = perf_event_attr {
        type_: type_.trim().parse()?,
        ..Default::default()
    };
    attr.uprobe_path = path.as_ptr() as u64;
    attr.probe_offset = offset;
    Ok(attr)
}

/// Only a target and its children have the stub's file, so one link with no PID serves them all.
pub fn attach_to_stub(program: &Program, file: &File, point: Point) -> Result<Handle> {
    Ok(Box::new(link(program, Hook::Stub, -1, file, &[point])?))
}

/// A link finds its address space through the main thread. Once that has exited, a probe
/// with no program, opened on a live thread, keeps the breakpoint in place for it.
pub fn keep_breakpoint(tid: i32, file: &File, offset: u64) -> Result<Handle> {
    let path = path_of(file)?;
    let mut attr = uprobe_event(&path, offset)?;
    Link::open(|| Ok(open_event(&mut attr, tid, -1)?.into()))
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
                let _ = awaiting(|| queue.send(handle));
            }
        }
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        self.queue = None;
        for thread in self.threads.drain(..) {
            let _ = awaiting(|| thread.join());
        }
    }
}

//! An address space: one program run by one process. It outlives both.

use crate::bpf::types::process;
use crate::elf::Root;
use crate::target::{self, Status, proc_path};
use crate::text::from_c_string;
use foldhash::{HashMap, HashSet};
use rangemap::RangeMap;
use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

pub struct Space {
    pub id: u32,
    /// Of the process that owns it. A vfork child only borrows its parent's.
    pub pid: i32,
    pub serial: u32,
    pub comm: RefCell<String>,
    /// The PID that the process sees, and its start in seconds since 1970; for its perf map.
    pub own_view: Option<(i64, u64)>,
    pub root: RefCell<Option<Rc<Root>>>,
    /// Every allocator call since its exec has been seen.
    pub traced_from_start: Cell<bool>,
    pub(super) has_allocator: Cell<bool>,
    /// For each range of code, its file, and what to add to an address to get the offset.
    pub(super) code: RefCell<RangeMap<u64, (u32, u64)>>,
    /// The devices and inodes of the files that have been looked at.
    pub(super) scanned: RefCell<HashSet<(Vec<u8>, u64)>>,
}

impl Space {
    pub(super) fn new(process: &process, root: Option<Rc<Root>>) -> Self {
        let pid = process.pid as i32;
        let own_view = || {
            let started = procfs::boot_time_secs().ok()? + target::stat(pid)?.starttime / procfs::ticks_per_second();
            Some((Status::of(pid)?.number("NSpid")?, started))
        };
        Self {
            id: process.space,
            pid,
            serial: process.serial,
            comm: from_c_string(&process.comm).into(),
            own_view: own_view(),
            root: root.into(),
            traced_from_start: false.into(),
            has_allocator: false.into(),
            code: RefCell::default(),
            scanned: RefCell::default(),
        }
    }
}

/// Processes with the same root share one descriptor.
#[derive(Default)]
pub struct Roots(HashMap<(std::path::PathBuf, (u64, u64)), Weak<Root>>);

impl Roots {
    pub fn of(&mut self, tid: i32) -> Option<Rc<Root>> {
        let root = Root::at(proc_path(tid, "root")).ok()?;
        let key = (std::fs::read_link(proc_path(tid, "ns/mnt")).ok()?, root.identity().ok()?);
        if let Some(known) = self.0.get(&key).and_then(Weak::upgrade) {
            return Some(known);
        }
        let root = Rc::new(root);
        self.0.retain(|_, root| root.strong_count() > 0);
        self.0.insert(key, Rc::downgrade(&root));
        Some(root)
    }
}

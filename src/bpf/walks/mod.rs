//! Runs the walks of `bpf/walks/`, whose `walk.h` explains how. They are in two tools' programs,
//! and are loaded without anything that traces.

mod descriptors;
mod files;
mod trail;

pub use descriptors::{BpfMap, Descriptor, DescriptorKind, Socket};
pub use files::{Device, FileSystem, Inode};

use super::failures::{explain, keep_log};
use super::map::Map;
use super::program::find_handle;
use super::setup::{Loaded, load};
use super::types::{self, progress};
use super::{Kernel, bytes_of, from_bytes, full};
use anyhow::{Context, Result};
use libbpf_rs::{OpenObject, PrintLevel, ProgramInput, ProgramMut};
use libbpf_rs::{RingBuffer, RingBufferBuilder};
use plain::Plain;
use std::cell::{Cell, RefCell};
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;

/// One run's records always fit: it has under 140 steps, and each sends at most an inode with its
/// name.
const RING_BYTES: u32 = 1 << 17;

macro_rules! plain {
    ($($name:ident),*) => {$(
        // SAFETY: a C struct of integers, valid for any bits.
        unsafe impl Plain for types::$name {}
    )*};
}
plain!(progress, found_super, found_inode, found_task);
plain!(
    found_descriptor,
    found_socket,
    found_buffer,
    found_connection,
    found_map
);

/// The programs that are loaded together.
#[derive(Clone, Copy, PartialEq)]
pub enum Walks {
    /// Every file system's inodes.
    Inodes,
    /// The processes, their descriptors, and the names of files.
    Descriptors,
    Mappings,
    /// Which of a file's pages are dirty, or are charged to a cgroup.
    Pages,
    /// The rest are only in mem-leak.
    NegativeDentries,
    /// What pipes, sockets, epoll, inotify and BPF maps hold.
    Buffers,
}

impl Walks {
    fn programs(self) -> &'static [&'static str] {
        match self {
            Self::Inodes => &["walk_supers", "walk_inodes", "describe_dentry"],
            Self::Descriptors => &[
                "list_tasks",
                "walk_descriptors",
                "walk_supers",
                "describe_inode",
                "describe_dentry",
            ],
            Self::Mappings => &["describe_mapped"],
            Self::Pages => &["count_pages"],
            Self::NegativeDentries => &["count_negative"],
            Self::Buffers => &[
                "measure_pipe",
                "measure_socket",
                "walk_buffers",
                "walk_unaccepted",
                "count_epoll_items",
                "count_watches",
                "count_events",
                "list_maps",
            ],
        }
    }
}

/// What a walk that sends no records has added up. Each program says what they mean.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    pub count: u64,
    pub amount: u64,
}

pub struct Walker {
    ring: RingBuffer<'static>,
    /// The records of the run that is under way, end to end.
    received: Rc<RefCell<Vec<u8>>>,
    abandoned: Cell<u64>,
    skeleton: Loaded,
}

fn keep_only(object: &mut OpenObject, walks: &[Walks]) -> Result<()> {
    for mut program in object.progs_mut() {
        let mut wanted = walks.iter().flat_map(|walk| walk.programs());
        program.set_autoload(wanted.any(|name| program.name() == *name));
    }
    for mut map in object.maps_mut() {
        // The maps of global variables have the names of their sections.
        if map.name() == "ring" {
            map.set_max_entries(RING_BYTES)?;
        } else if map.name() != "walks" && !map.name().to_string_lossy().contains('.') {
            map.set_autocreate(false)?;
        }
    }
    Ok(())
}

fn loaded(skeleton: &Loaded) -> impl Iterator<Item = ProgramMut<'_>> {
    skeleton.object().progs_mut().filter(|it| it.autoload())
}

impl Walker {
    pub fn of_mem_leak(walks: &[Walks]) -> Result<Self> {
        Self::new(|| load::<full::MemLeakSkelBuilder>(&|object| keep_only(object, walks)))
    }

    pub fn of_mmfilepage(walks: &[Walks]) -> Result<Self> {
        Self::new(|| load::<full::MmfilepageSkelBuilder>(&|object| keep_only(object, walks)))
    }

    fn new(load: impl FnOnce() -> Result<Loaded>) -> Result<Self> {
        Kernel::probe()?.check_is_full()?;
        libbpf_rs::set_print(Some((PrintLevel::Warn, keep_log)));
        let skeleton = load()?;
        let walks = Map::<u32, i32>::new(find_handle(&skeleton, "walks")?);
        for (program, place) in loaded(&skeleton).zip(0..) {
            if program.section() == "raw_tp" {
                walks.set(&place, &program.as_fd().as_raw_fd())?;
            }
        }
        let map = find_handle(&skeleton, "ring")?;
        let received = Rc::<RefCell<Vec<u8>>>::default();
        let sink = received.clone();
        let mut builder = RingBufferBuilder::new();
        builder.add(&map, move |record| {
            sink.borrow_mut().extend_from_slice(record);
            0
        })?;
        Ok(Self {
            ring: builder.build()?,
            received,
            abandoned: Cell::default(),
            skeleton,
        })
    }

    /// How many walks were given up, because their lists changed faster than they could be read.
    pub fn abandoned(&self) -> u64 {
        self.abandoned.get()
    }

    /// With its place in the map `walks`.
    fn program(&self, name: &str) -> Result<(ProgramMut<'_>, u64)> {
        let mut programs = loaded(&self.skeleton).zip(0..);
        let found = programs.find(|(program, _)| program.name() == name);
        found.with_context(|| format!("no BPF program {name}"))
    }

    fn run(&self, program: &ProgramMut<'_>, from: &progress) -> Result<(progress, Vec<u8>)> {
        let mut arguments = bytes_of(from).to_vec();
        let input = ProgramInput {
            context_in: Some(&mut arguments),
            ..ProgramInput::default()
        };
        let failed = || format!("cannot run the BPF program {}", program.name().display());
        program.test_run(input).with_context(failed)?;
        self.ring.consume().with_context(failed)?;
        let mut received = self.received.borrow_mut();
        let end = received.len().checked_sub(size_of::<progress>());
        let (records, reached) = received.split_at(end.with_context(failed)?);
        let result = (from_bytes(reached), records.to_vec());
        received.clear();
        Ok(result)
    }

    /// `each` gets the records of one run at a time, and may start other walks.
    fn walk(
        &self,
        name: &str,
        subject: u64,
        detail: u64,
        each: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Sums> {
        let (program, place) = self.program(name)?;
        let start = progress {
            subject,
            detail,
            program: place,
            ..progress::default()
        };
        let end = trail::follow(start, |from| self.run(&program, from), each)?;
        self.abandoned
            .set(self.abandoned.get() + u64::from(!end.is_whole));
        Ok(end.sums)
    }

    fn add_up(&self, name: &str, subject: u64, detail: u64) -> Result<Sums> {
        self.walk(name, subject, detail, |_| Ok(()))
    }

    /// For a walk whose records all have one size.
    fn collect<T: Plain>(&self, name: &str, subject: u64, detail: u64) -> Result<Vec<T>> {
        let mut found = Vec::new();
        self.walk(name, subject, detail, |records| {
            found.extend(records.chunks_exact(size_of::<T>()).map(from_bytes::<T>));
            Ok(())
        })?;
        Ok(found)
    }

    /// For one of the kernel's own iterators.
    fn iterate<T: Plain>(&self, name: &str) -> Result<Vec<T>> {
        let link = self.program(name)?.0.attach();
        let link = link.map_err(|error| explain(error, "attach a BPF iterator"))?;
        let mut iterator = libbpf_rs::Iter::new(&link)?;
        let mut records = Vec::new();
        while let Err(error) = iterator.read_to_end(&mut records) {
            // The kernel pauses after a million objects that send nothing.
            if error.kind() != ErrorKind::WouldBlock {
                return Err(error).with_context(|| format!("cannot run the BPF program {name}"));
            }
        }
        Ok(records
            .chunks_exact(size_of::<T>())
            .map(from_bytes)
            .collect())
    }
}

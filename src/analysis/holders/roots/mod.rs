//! All the memory outside the heaps, cut into pieces that each belong to one holder.

mod frames;
mod shared;
mod storage;
mod variables;

use super::modules::{ModuleId, Modules};
use super::stack_copies::Threads;
use super::sweep::{Sight, Sweep, has_data};
use super::table::Table;
use crate::analysis::heaps::{Blocks, RuntimeHeaps};
use crate::analysis::threads;
use crate::image::{self, ProcessImage, WordReader};
use crate::model::HolderKind;
use crate::objects::variables::Address;
use anyhow::Result;
use indexmap::IndexSet;
use procfs::process::{MMapPath, MemoryMap};
use rangemap::RangeMap;
use std::ops::Range;
use std::sync::Arc;

/// A block goes to a root of the first of these that reaches it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// Thread-local ones too.
    Variable,
    /// A stack is full of pointers that a function has only borrowed.
    Stack,
    /// No root has this rank. It is the turn of pointers into the middle of a list or a tree.
    Cursor,
    Mapping,
    /// An allocator's own variables, and pointers that are probably not meant for their target.
    Weak,
    /// Memory that may well be dead. What only this points to is neither held nor lost.
    Doubtful,
}

impl Rank {
    pub const ALL: [Self; 6] = [
        Self::Variable,
        Self::Stack,
        Self::Cursor,
        Self::Mapping,
        Self::Weak,
        Self::Doubtful,
    ];
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct HolderName {
    pub kind: HolderKind,
    pub name: Arc<str>,
    /// Where to look for its declaration.
    pub variable: Option<(ModuleId, Address)>,
    /// It is a single pointer.
    pub is_scalar: bool,
}

/// A holder can have many roots, such as one in each thread. It keeps its number from look to look.
pub type HolderNames = IndexSet<HolderName, foldhash::fast::RandomState>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Root {
    pub holder: u32,
    pub rank: Rank,
    /// Offsets in it count from here.
    pub start: u64,
    /// From 0 to 3. It settles which of two roots has a list that is linked both ways.
    pub likeness_to_a_cursor: u8,
}

pub struct Piece {
    pub root: Root,
    contents: Contents,
}

enum Contents {
    Memory(Range<u64>),
    /// Registers, or a part of a frame as it was during the pause, with its address.
    Copy(u64, Vec<u64>),
}

impl Piece {
    pub fn read(&self, sweep: &mut Sweep, mut visit: impl FnMut(u64, &[u64])) -> Result<Sight> {
        match &self.contents {
            Contents::Memory(range) => sweep.read(range.clone(), visit),
            Contents::Copy(address, words) => {
                visit(*address, words);
                Ok(Sight::Whole)
            }
        }
    }
}

/// How far the copies of the threads can be trusted to say which part of a stack is dead.
#[derive(Clone, Copy, PartialEq)]
pub enum Copies {
    /// Any mistake is for a later look to find.
    Current,
    /// They are a second set, or not much hangs on them.
    Recent,
    /// The first reading has used the same, and would have made the same mistake.
    Old,
}

/// What the roots are worked out from.
pub struct Scene<'a> {
    pub process: &'a dyn ProcessImage,
    pub mappings: &'a [MemoryMap],
    pub modules: &'a Modules,
    pub threads: &'a Threads,
    pub copies: Copies,
    /// Its list is not used.
    pub heaps: &'a Blocks,
    pub runtime_heaps: &'a RuntimeHeaps,
    pub table: &'a Table,
}

pub struct Roots {
    /// Of two that are equally near to a block, the first has it.
    pub pieces: Vec<Piece>,
}

/// Each area that is added covers whatever was there.
struct Builder<'a> {
    names: &'a mut HolderNames,
    areas: RangeMap<u64, Root>,
    copies: Vec<Piece>,
}

impl Roots {
    pub fn of(scene: &Scene<'_>, sweep: &mut Sweep, names: &mut HolderNames) -> Result<Self> {
        let mut roots = Builder {
            names,
            areas: RangeMap::new(),
            copies: Vec::new(),
        };
        for mapping in image::without_stubs(scene.mappings)
            .iter()
            .filter(|it| has_data(it))
        {
            let whole = image::range_of(mapping);
            roots.add_area(whole.clone(), name_of(mapping), Rank::Mapping);
            for (range, name) in scene.runtime_heaps.overlapping(&whole) {
                let part = range.start.max(whole.start)..range.end.min(whole.end);
                roots.add_area(part, plain(HolderKind::Mapping, name), Rank::Mapping);
            }
            shared::add(&mut roots, scene, mapping);
        }
        let reader = &mut WordReader::of(scene.process)?;
        let pointers = scene.threads.thread_pointers();
        let stacks = threads::stacks(
            scene.process,
            reader,
            scene.mappings,
            &scene.heaps.memory,
            &pointers,
        );
        frames::add(&mut roots, scene, &stacks, reader)?;
        variables::add(&mut roots, scene, sweep)?;
        storage::add(&mut roots, scene.modules, &pointers, reader);
        let events = plain(HolderKind::Mapping, "epoll's events, in the kernel");
        roots.add_copy(
            0,
            &scene.process.words_left_with_kernel(),
            events,
            Rank::Mapping,
        );

        for range in scene.heaps.memory.iter() {
            roots.areas.remove(range.clone());
        }
        for range in scene.heaps.unknown.iter() {
            roots.add_doubtful(range.clone());
        }
        let mut pieces = roots.copies;
        pieces.extend(roots.areas.into_iter().map(|(range, root)| Piece {
            root,
            contents: Contents::Memory(range),
        }));
        Ok(Self { pieces })
    }
}

impl Builder<'_> {
    fn root(&mut self, start: u64, name: HolderName, rank: Rank) -> Root {
        Root {
            likeness_to_a_cursor: variables::likeness_to_a_cursor(&name),
            holder: self.names.insert_full(name).0 as u32,
            rank,
            start,
        }
    }

    fn add_area(&mut self, range: Range<u64>, name: HolderName, rank: Rank) {
        if !range.is_empty() {
            let root = self.root(range.start, name, rank);
            self.areas.insert(range, root);
        }
    }

    fn add_doubtful(&mut self, range: Range<u64>) {
        self.add_area(range, plain(HolderKind::Mapping, ""), Rank::Doubtful);
    }

    /// A frame can have a large buffer that has never been touched.
    fn add_copy(&mut self, start: u64, words: &[u64], name: HolderName, rank: Rank) {
        const WORDS: usize = 512;
        let root = self.root(start / 8 * 8, name, rank);
        for (address, words) in (root.start..).step_by(8 * WORDS).zip(words.chunks(WORDS)) {
            if words.iter().any(|&word| word != 0) {
                let contents = Contents::Copy(address, words.to_vec());
                self.copies.push(Piece { root, contents });
            }
        }
    }
}

fn plain(kind: HolderKind, name: &str) -> HolderName {
    HolderName {
        kind,
        name: name.into(),
        variable: None,
        is_scalar: false,
    }
}

/// With no address, so that it is the same in another run of the program.
fn name_of(mapping: &MemoryMap) -> HolderName {
    let name = match &mapping.pathname {
        MMapPath::Path(path) if path.starts_with("/dev/zero (deleted)") => "[shmem]".into(),
        MMapPath::Path(path) => path.to_string_lossy().into_owned(),
        MMapPath::Other(name) => format!("[{name}]"),
        _ => "unnamed mappings".into(),
    };
    plain(HolderKind::Mapping, &name)
}

//! Gives each object to the first holder that reaches it.
//!
//! The walk goes a level at a time, so that an object has the shortest path. Each level is sorted
//! by address, so that the process is read in a few sweeps, and no copy of its heap is needed.

use super::blocks::{Block, Blocks};
use super::frames::Code;
use super::names::{ITEM, NOTHING, Word};
use super::tree::{Place, Tree};
use super::types::{Kind, Objects};
use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};
use std::rc::Rc;

/// A pointer that leads further into a block than any header is long is taken for a stale one.
const DEEPEST_INSET: u64 = 64;
const MOST_UNLISTED: usize = 1 << 22;

/// An object or a buffer that has been claimed, and has yet to be read.
pub struct Pending {
    address: u64,
    from: Place,
    step: Word,
}

pub struct Walk<'a> {
    pub objects: Objects<'a>,
    pub blocks: Blocks<'a>,
    pub tree: Tree,
    /// The next level.
    pub pending: Vec<Pending>,
    /// Buffers whose contents are not known. Any word in them may be stale, so they are searched
    /// last.
    buffers: Vec<(u64, Place)>,
    /// The same goes for these words, from the stacks on which frames compute.
    pub temporaries: Vec<(u64, Place)>,
    /// The objects met that are in no block of the list: static ones, and those that are newer.
    unlisted: HashSet<u64>,
    pub codes: HashMap<u64, Option<Rc<Code>>>,
    most_pending: usize,
}

impl<'a> Walk<'a> {
    /// `room` is for the objects of two levels, and for the buffers.
    pub fn new(objects: Objects<'a>, blocks: Blocks<'a>, room: u64) -> Self {
        Self {
            objects,
            blocks,
            tree: Tree::default(),
            pending: Vec::new(),
            buffers: Vec::new(),
            temporaries: Vec::new(),
            unlisted: HashSet::default(),
            codes: HashMap::default(),
            most_pending: room as usize / size_of::<Pending>(),
        }
    }

    #[inline]
    pub fn field(&mut self, start: u64, offset: u64) -> u64 {
        self.objects.reader.memory.field(start, offset)
    }

    /// Returns false if the object has been claimed before.
    #[inline]
    pub fn claim(&mut self, address: u64) -> bool {
        match self.blocks.find(address) {
            Some(block) => self.blocks.claim(block),
            None => {
                address != 0 && self.unlisted.len() < MOST_UNLISTED && self.unlisted.insert(address)
            }
        }
    }

    /// For a word that is known to be a reference, or null.
    #[inline]
    pub fn follow(&mut self, address: u64, from: Place, step: Word) {
        if self.claim(address) {
            self.add_claimed(address, from, step);
        }
    }

    /// For any other word.
    #[inline]
    pub fn try_to_follow(&mut self, word: u64, from: Place, step: Word) {
        if let Some(block) = self.block_near(word)
            && self.blocks.claim(block)
        {
            self.add_claimed(word, from, step);
        }
    }

    #[inline]
    fn block_near(&self, word: u64) -> Option<Block> {
        let block = self.blocks.find(word).filter(|_| word.is_multiple_of(8))?;
        (word - block.start <= DEEPEST_INSET).then_some(block)
    }

    #[inline]
    pub fn add_claimed(&mut self, address: u64, from: Place, step: Word) {
        // The walk fails at its next step if this is full.
        if self.pending.len() < self.most_pending {
            self.pending.push(Pending {
                address,
                from,
                step,
            });
        }
    }

    /// Counts a block that belongs to an object, and that is not to be searched.
    #[inline]
    pub fn add_storage(&mut self, address: u64, owner: Place) {
        if let Some(block) = self.blocks.find(address)
            && self.blocks.claim(block)
        {
            self.tree.add_buffer(owner, self.blocks.bytes(block));
        }
    }

    /// Counts an object that has been claimed as a part of its owner, and returns its place.
    pub fn add_part(&mut self, address: u64, owner: Place) -> Place {
        match self
            .blocks
            .find(address)
            .zip(self.objects.at(address, &self.blocks))
        {
            Some((block, object)) => {
                let bytes = self.blocks.bytes(block);
                self.tree.add_part(owner, object.class.name, bytes)
            }
            None => owner,
        }
    }

    /// Follows all that is pending, and all that it leads to.
    pub fn go_on(&mut self) -> Result<()> {
        while !self.pending.is_empty() {
            let mut level = std::mem::take(&mut self.pending);
            level.sort_unstable_by_key(|it| it.address);
            for pending in &level {
                let waiting = level.len() + self.pending.len() + self.buffers.len();
                ensure!(
                    waiting < self.most_pending,
                    "it has too many objects for the memory that can be spared; raise \
                     --max-memory, or explain a core on another machine"
                );
                self.visit(pending);
            }
        }
        Ok(())
    }

    /// The same, through the words that may be stale too.
    pub fn finish(&mut self) -> Result<()> {
        self.go_on()?;
        while !(self.buffers.is_empty() && self.temporaries.is_empty()) {
            if self.buffers.is_empty() {
                for (word, place) in std::mem::take(&mut self.temporaries) {
                    let block = self.blocks.find(word);
                    let object = block.and_then(|it| self.objects.in_block(it, &self.blocks));
                    if object.is_some_and(|it| it.address == word) {
                        self.follow(word, place, NOTHING);
                    }
                }
            }
            for (start, owner) in std::mem::take(&mut self.buffers) {
                self.search(start, owner);
            }
            self.go_on()?;
        }
        Ok(())
    }

    fn search(&mut self, buffer: u64, owner: Place) {
        let parts = self
            .blocks
            .find(buffer)
            .map(|it| self.blocks.resident_parts(it));
        for part in parts.unwrap_or_default() {
            for address in part.step_by(8) {
                let word = self.objects.reader.memory.word(address);
                self.try_to_follow(word, owner, ITEM);
            }
        }
    }

    #[inline]
    fn visit(&mut self, pending: &Pending) {
        let Some(block) = self.blocks.find(pending.address) else {
            return self.visit_unlisted(pending);
        };
        let bytes = self.blocks.bytes(block);
        let Some(object) = self.objects.in_block(block, &self.blocks) else {
            self.tree.add_buffer(pending.from, bytes);
            if !self.objects.has_dead_object(block) {
                self.buffers.push((block.start, pending.from));
            }
            return;
        };
        let place = self
            .tree
            .step(pending.from, pending.step, object.class.name);
        self.tree.add_object(place, bytes);
        self.follow_references(&object, block.start + block.size, place);
    }

    /// It is not counted, as it is not in the heap in use. But it can be the way to much that is.
    fn visit_unlisted(&mut self, pending: &Pending) {
        let object = self.objects.at(pending.address, &self.blocks);
        if let Some(object) = object.filter(|it| it.class.kind != Kind::Type) {
            let place = self
                .tree
                .step(pending.from, pending.step, object.class.name);
            self.follow_references(&object, u64::MAX, place);
        }
    }
}

//! All the blocks in use, of pymalloc and of `malloc`, and which of them have a holder.

use super::arenas::{POOL_SIZE, Pool};
use super::memory::Memory;
use crate::runtimes::MallocHeap;
use foldhash::HashMap;
use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Free,
    Unclaimed,
    Claimed,
    Aside,
}

#[derive(Clone, Copy)]
pub struct Block {
    pub start: u64,
    pub size: u64,
    /// They are numbered from 0 to `Blocks::count`.
    pub number: usize,
    /// Which of `malloc`'s heaps has it, and where in the list.
    listed: Option<(usize, usize)>,
}

pub struct Blocks<'a> {
    /// Each of these has the number of its first block.
    pools: Vec<(Pool, usize)>,
    heaps: Vec<(&'a MallocHeap<'a>, usize)>,
    /// By the pool's address.
    pool_indexes: HashMap<u64, usize>,
    states: Vec<State>,
    /// Most words that are not pointers are outside this.
    span: Range<u64>,
    pub pool_bytes_in_use: u64,
}

impl<'a> Blocks<'a> {
    pub fn new(pools: &[Pool], heaps: &'a [MallocHeap<'a>], memory: &mut Memory<'_>) -> Self {
        let of_heaps = heaps.iter().flat_map(|heap| heap.memory.iter().cloned());
        let ranges = of_heaps.chain(pools.iter().map(|it| it.start..it.start + POOL_SIZE));
        let span = ranges.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end));
        let mut blocks = Self {
            pools: Vec::new(),
            heaps: Vec::new(),
            pool_indexes: HashMap::default(),
            states: Vec::new(),
            span: span.unwrap_or_default(),
            pool_bytes_in_use: 0,
        };
        for mut pool in pools.iter().copied() {
            let usage = pool.usage(memory);
            let used = usage.iter().filter(|&&is_used| is_used).count();
            blocks.pool_bytes_in_use += used as u64 * pool.block_size;
            blocks.pool_indexes.insert(pool.start, blocks.pools.len());
            blocks.pools.push((pool, blocks.states.len()));
            let state = |is_used| {
                if is_used {
                    State::Unclaimed
                } else {
                    State::Free
                }
            };
            blocks.states.extend(usage.into_iter().map(state));
        }
        for heap in heaps {
            let first = blocks.states.len();
            blocks.heaps.push((heap, first));
            blocks
                .states
                .resize(first + heap.blocks.len(), State::Unclaimed);
        }
        blocks
    }

    #[inline]
    fn pool_at(&self, address: u64) -> Option<usize> {
        let start = address - address % POOL_SIZE;
        self.pool_indexes.get(&start).copied()
    }

    pub fn count(&self) -> usize {
        self.states.len()
    }

    pub fn is_in_pool(&self, address: u64) -> bool {
        self.pool_at(address).is_some()
    }

    /// The one that was in use at the address when they were listed.
    #[inline]
    pub fn find(&self, address: u64) -> Option<Block> {
        if !self.span.contains(&address) {
            return None;
        }
        if let Some(pool) = self.pool_at(address) {
            let block = self.in_pool(pool, self.pools[pool].0.index_of(address)?);
            return (self.states[block.number] != State::Free).then_some(block);
        }
        (0..self.heaps.len()).find_map(|heap| {
            let list = self.heaps[heap].0.blocks;
            let index = list.first_after(0..list.len(), address).checked_sub(1)?;
            let block = self.in_heap(heap, index);
            (address - block.start < block.size).then_some(block)
        })
    }

    #[inline]
    fn in_pool(&self, pool: usize, index: usize) -> Block {
        let (pool, first) = &self.pools[pool];
        Block {
            start: pool.block(index),
            size: pool.block_size,
            number: first + index,
            listed: None,
        }
    }

    fn in_heap(&self, heap: usize, index: usize) -> Block {
        let (malloc, first) = self.heaps[heap];
        let place = malloc.blocks.get(index);
        Block {
            start: place.start,
            size: place.size(),
            number: first + index,
            listed: Some((heap, index)),
        }
    }

    /// Returns false if it has a holder already.
    #[inline]
    pub fn claim(&mut self, block: Block) -> bool {
        let is_new = !self.is_claimed(block);
        if is_new {
            self.states[block.number] = State::Claimed;
        }
        is_new
    }

    pub fn is_claimed(&self, block: Block) -> bool {
        self.states[block.number] != State::Unclaimed
    }

    /// Nothing here will claim it, and it is left to the holders of `malloc`'s heap.
    pub fn set_aside(&mut self, block: Block) {
        self.states[block.number] = State::Aside;
    }

    /// As the parts count them: what is resident, with `malloc`'s header.
    #[inline]
    pub fn bytes(&self, block: Block) -> u64 {
        let Some((heap, index)) = block.listed else {
            return block.size;
        };
        let (heap, _) = self.heaps[heap];
        heap.resident.bytes_in(&heap.blocks.get(index).extent())
    }

    /// The parts of it that are worth reading. A vast buffer may have few pages.
    pub fn resident_parts(&self, block: Block) -> Vec<Range<u64>> {
        let whole = block.start..block.start + block.size;
        match block.listed {
            Some((heap, _)) => self.heaps[heap].0.resident.runs_in(&whole).collect(),
            None => vec![whole],
        }
    }

    fn of_malloc(&self) -> impl Iterator<Item = Block> {
        (0..self.heaps.len()).flat_map(move |heap| {
            (0..self.heaps[heap].0.blocks.len()).map(move |index| self.in_heap(heap, index))
        })
    }

    pub fn unclaimed(&self) -> impl Iterator<Item = Block> {
        let of_pools = (0..self.pools.len()).flat_map(move |pool| {
            (0..self.pools[pool].0.capacity()).map(move |index| self.in_pool(pool, index))
        });
        let all = of_pools.chain(self.of_malloc());
        all.filter(|block| self.states[block.number] == State::Unclaimed)
    }

    /// The addresses of `malloc`'s blocks that have a holder.
    pub fn claimed_of_malloc(&self) -> impl Iterator<Item = u64> {
        let blocks = self.of_malloc();
        let claimed = blocks.filter(|block| self.states[block.number] == State::Claimed);
        claimed.map(|block| block.start)
    }
}

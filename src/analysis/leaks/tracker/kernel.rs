//! What only the kernel's memory needs: pages that are freed in other portions than they came in,
//! and objects that are freed with no event.

#[cfg(test)]
mod tests;

use super::Tracker;
use crate::analysis::leaks::{Block, Heap, Usage};
use crate::analysis::stacks::StackStore;
use crate::model::{KERNEL_SPACE, KernelKind, SlabCensus, SlabPage};
use foldhash::{HashMap, HashSet};
use std::ops::Range;

/// None if there was no room for the block's stack.
pub(super) fn kind_of(stacks: &StackStore, block: Block) -> Option<KernelKind> {
    Some(stacks.get(block.stack)?.memory.as_ref()?.kind)
}

/// The powers of two from `least` to `most`.
fn doublings(least: u64, most: u64) -> impl Iterator<Item = u64> {
    std::iter::successors(Some(least), |size| size.checked_mul(2))
        .take_while(move |&size| size <= most)
}

impl Tracker {
    fn change_kernel(&mut self, change: impl FnOnce(&mut Heap, &mut Usage, &StackStore)) {
        if let Some(live) = self.live.get_mut(&KERNEL_SPACE) {
            std::mem::swap(&mut self.usage.space, &mut live.usage);
            change(&mut live.heap, &mut self.usage, &self.stacks);
            std::mem::swap(&mut self.usage.space, &mut live.usage);
        }
    }

    /// The page allocator deals only in powers of two that are aligned to their size. So the range
    /// either has whole blocks, or lies inside one, whose start is found by rounding down.
    pub(super) fn free_pages(&mut self, range: Range<u64>) {
        let page_size = self.page_size;
        let largest = self.largest_pages;
        let freed = range.end - range.start;
        self.change_kernel(|heap, usage, stacks| {
            let around = doublings(2 * freed.max(page_size), largest).find_map(|size| {
                let start = range.start & !(size - 1);
                let (block, weight) = heap.block_at(start)?;
                let is_pages = kind_of(stacks, block)?.is_whole_pages();
                (is_pages && block.size() == size).then_some((start, block, weight))
            });
            if let Some((start, block, weight)) = around {
                heap.free(start, usage);
                // What is left is one neighbour of each size.
                for size in doublings(freed, block.size() / 2) {
                    let piece = Block::new(size, 0, block.stack, block.born);
                    heap.allocate(
                        (range.start & !(size - 1)) ^ size,
                        Some((piece, weight)),
                        usage,
                    );
                }
            }
            for address in range.step_by(page_size as usize) {
                heap.free(address, usage);
            }
        });
    }

    /// The address of each block that is in a slab, as the largest of kmalloc are not. A vmalloc area
    /// goes by the object that describes it.
    fn slab_objects(&self) -> impl Iterator<Item = u64> {
        let blocks = self.live.get(&KERNEL_SPACE).map(|live| live.heap.settled());
        let is_object = |block: Block| {
            let memory = self.stacks.get(block.stack)?.memory.as_ref()?;
            Some(memory.cache.is_some() || memory.kind == KernelKind::Vmalloc)
        };
        let blocks = blocks.into_iter().flatten();
        blocks.filter_map(move |(address, block)| is_object(block)?.then_some(address))
    }

    /// The addresses of the pages that have tracked slab objects, in order.
    pub fn slab_pages(&self) -> Vec<u64> {
        let pages = self
            .slab_objects()
            .map(|address| address & !(self.page_size - 1));
        let mut pages = Vec::from_iter(pages.collect::<HashSet<_>>());
        pages.sort_unstable();
        pages
    }

    /// Drops the objects that the census shows to be free. It must have been taken since the last
    /// event was applied. Those that are still waiting do no harm, since an address that is handed
    /// out again gets a new block.
    pub fn drop_freed(&mut self, census: &SlabCensus) {
        let is_freed = |address: &u64| match census.pages.get(&(address & !(self.page_size - 1))) {
            None => false,
            Some(SlabPage::NoSlab) => true,
            // The page may have gone to another cache, which has no object at this address.
            Some(&SlabPage::Objects { first, stride }) => {
                census.free_objects.contains(address)
                    || address
                        .checked_sub(first)
                        .is_none_or(|offset| offset % stride != 0)
            }
        };
        let freed: Vec<u64> = self.slab_objects().filter(is_freed).collect();
        self.change_kernel(|heap, usage, _| {
            for address in freed {
                heap.free(address, usage);
            }
        });
    }

    /// The kernel's outstanding bytes, of any age.
    pub fn kernel_bytes(&self) -> u64 {
        let live = self.live.get(&KERNEL_SPACE);
        live.map_or(0, |live| live.usage.total.present())
    }

    /// The same by the kinds that the kernel has counters for.
    pub fn kernel_bytes_by_kind(&self) -> HashMap<KernelKind, u64> {
        let mut totals = HashMap::default();
        let blocks = self.live.get(&KERNEL_SPACE).map(|live| live.heap.blocks());
        for (block, weight) in blocks.into_iter().flatten() {
            let kind =
                kind_of(&self.stacks, block).map_or(KernelKind::Pages, KernelKind::counted_as);
            *totals.entry(kind).or_default() += weight.bytes(block.size());
        }
        totals
    }
}

//! Applies each allocation, release and mapping to the heap of its address space.

use super::Tracker;
use super::kernel::kind_of;
use crate::analysis::leaks::space::LiveSpace;
use crate::analysis::leaks::{Block, Owner, time_of};
use crate::model::{Allocation, HeapChange, KernelKind, Mapped, RawFrame, SpaceId};
use crate::objects::Objects;
use crate::objects::unwind::Mark;
use foldhash::quality::FixedState;
use std::hash::BuildHasher;
use std::time::Duration;

/// How far below `mmap` an allocator library's own frames may begin.
const WRAPPERS: usize = 3;

impl Tracker {
    pub fn change_heap(
        &mut self,
        space: SpaceId,
        changes: &[HeapChange],
        at: Duration,
        objects: &Objects,
    ) {
        let Some(live) = self.live.get_mut(&space) else {
            return;
        };
        let LiveSpace {
            heap, description, ..
        } = live;
        let usage = &mut self.usage;
        let now = time_of(at);
        std::mem::swap(&mut usage.space, &mut live.usage);
        usage.now = now;
        heap.warm(changes.iter().filter_map(|change| match *change {
            HeapChange::Freed { address } | HeapChange::Allocated { address, .. } => Some(address),
            _ => None,
        }));
        for change in changes {
            if let HeapChange::Resized { tid, old, kept, .. } = *change {
                heap.end_resize(tid, old, kept, usage);
            }
            match *change {
                HeapChange::Freed { address } => heap.free(address, usage),
                HeapChange::Allocated { address, block }
                | HeapChange::Resized { address, block, .. } => {
                    let block = block.map(
                        |Allocation {
                             size,
                             slack,
                             stack,
                             weight,
                         }| {
                            let weight = weight.dealt(|| {
                                self.samples += 1;
                                FixedState::default().hash_one((self.samples, address))
                            });
                            (
                                Block::new(size, slack.into(), self.stacks.index_of(stack), now),
                                weight,
                            )
                        },
                    );
                    if let Some((block, _)) = block
                        && self.options.kernel
                        && kind_of(&self.stacks, block).is_some_and(KernelKind::is_whole_pages)
                    {
                        self.largest_pages = self.largest_pages.max(block.size());
                    }
                    if address != 0 {
                        heap.allocate(address, block, usage);
                    }
                }
                // `free_pages` takes these.
                HeapChange::PagesFreed { .. } => {}
                HeapChange::Resizing { tid, address } => heap.begin_resize(tid, address, usage),
                HeapChange::Thinned { floor } => heap.thin(floor, usage),
                HeapChange::Measured { address, usable } => heap.set_usable_size(address, usable),
                HeapChange::Unmapping { tid, ref range } => {
                    heap.begin_unmap(tid, range.clone(), usage)
                }
                HeapChange::Unmapped { tid, kept } => {
                    heap.end_unmap(tid, kept, usage);
                }
                HeapChange::Replaced { ref range } => {
                    heap.map(range.clone(), Owner::Other, now, usage)
                }
                HeapChange::Mapped {
                    tid,
                    ref range,
                    how,
                    stack,
                    in_allocator,
                } => {
                    let stack = self.stacks.index_of(stack);
                    // What mremap moves is reported only if it was before, since it may be a file.
                    let is_reportable = how == Mapped::Anonymous
                        || heap.end_unmap(tid, how == Mapped::Copied, usage);
                    let from_start = description.is_traced_from_start;
                    let frames = self.stacks.get(stack).map_or(&[][..], |stack| &stack.user);
                    let owner = match maker(frames, objects) {
                        _ if in_allocator => Owner::Allocator,
                        // Memory that the allocator mapped unseen may hold blocks that are not tracked.
                        Maker::Allocator if from_start => Owner::Allocator,
                        Maker::Program if is_reportable && self.options.mmap => {
                            Owner::Program(stack)
                        }
                        _ => Owner::Other,
                    };
                    heap.map(range.clone(), owner, now, usage);
                }
            }
        }
        std::mem::swap(&mut usage.space, &mut live.usage);
    }
}

/// Whose code has made a mapping.
enum Maker {
    Allocator,
    Loader,
    Program,
}

fn maker(frames: &[RawFrame], objects: &Objects) -> Maker {
    for (depth, frame) in frames.iter().enumerate() {
        let Some(object) = objects.get(&frame.region) else {
            continue;
        };
        // tcmalloc has an mmap of its own, which the program's calls pass through too.
        let is_its_library = object.is_allocator_library() && depth == WRAPPERS - 1;
        if is_its_library || object.table.row_at(frame.offset).mark == Some(Mark::Allocator) {
            return Maker::Allocator;
        }
    }
    match frames.first().and_then(|frame| objects.get(&frame.region)) {
        Some(object) if object.is_loader() => Maker::Loader,
        _ => Maker::Program,
    }
}

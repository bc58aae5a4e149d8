//! Enters each block and mapping event in the books.

use super::MemLeak;
use crate::bpf::types::{block_event as Event, block_record, frame, frame_flag};
use crate::leaks::{Block, Owner, time_of};
use crate::stacks::{Recorder, StackIndex};
use std::time::Duration;

/// How far below `mmap` an allocator library's own frames may begin.
const WRAPPERS: usize = 3;

impl MemLeak {
    pub(super) fn note_block(&mut self, record: &block_record, at: Duration) {
        let Some(books) = self.books.get_mut(&record.space) else { return };
        let (heap, ledger, event) = (&mut books.heap, &mut self.ledger, Event(record.event.into()));
        let (address, tid, now) = (record.address, record.tid, time_of(at));
        let range = address..address.saturating_add(record.size);
        match event {
            Event::BLOCK_FREED => heap.free(address, ledger),
            Event::BLOCK_ALLOCATED | Event::BLOCK_RESIZED | Event::BLOCK_KEPT => {
                let stack = self.recorder.store.index_of(record.stack);
                if event != Event::BLOCK_ALLOCATED {
                    heap.end_resize(tid, record.old_address, event == Event::BLOCK_KEPT, ledger);
                }
                if address != 0 {
                    let block = stack.map(|stack| Block::new(record.size, record.slack.into(), stack, now));
                    let stale = heap.allocate(address, block, ledger);
                    self.freed_unseen.extend(stale.filter(|_| self.options.kernel).map(|block| block.stack));
                }
            }
            Event::BLOCK_RESIZING => heap.begin_resize(tid, address, ledger),
            Event::BLOCK_MEASURED => heap.set_usable_size(address, record.size),
            Event::RANGE_LEAVING => heap.begin_unmap(tid, range, ledger),
            Event::RANGE_LEFT | Event::RANGE_KEPT => drop(heap.end_unmap(tid, event == Event::RANGE_KEPT, ledger)),
            Event::RANGE_REPLACED => heap.map(range, Owner::Other, now, ledger),
            _ => {
                let Some(stack) = self.recorder.store.index_of(record.stack) else { return };
                // What mremap moves is reported only if it was before, since it may be a file.
                let is_anonymous =
                    event == Event::RANGE_MAPPED || heap.end_unmap(tid, event == Event::RANGE_COPIED, ledger);
                let from_start = books.space.as_ref().is_some_and(|space| space.traced_from_start.get());
                let owner = match maker(&self.recorder, stack) {
                    // Memory that the allocator mapped unseen may hold blocks that are not tracked.
                    _ if record.slack != 0 => Owner::Allocator,
                    Maker::Allocator if from_start => Owner::Allocator,
                    Maker::Program if is_anonymous && self.options.mmap => Owner::Program(stack),
                    _ => Owner::Other,
                };
                heap.map(range, owner, now, ledger);
            }
        }
    }
}

enum Maker {
    Allocator,
    Loader,
    Program,
}

fn maker(recorder: &Recorder, stack: StackIndex) -> Maker {
    let frames = recorder.store.get(stack).map_or(&[][..], |stack| &stack.user);
    let object = |frame: &frame| recorder.objects.as_ref()?.get(frame.file);
    let is_allocators = |(depth, frame): (usize, &frame)| {
        object(frame).is_some_and(|object| {
            // tcmalloc has an mmap of its own, which the program's calls pass through too.
            let is_its_library = object.is_allocator_library() && depth == WRAPPERS - 1;
            is_its_library || object.table.rule_at(frame.offset & !frame_flag::FRAME_EXACT.0).is_in_allocator()
        })
    };
    if frames.iter().enumerate().any(is_allocators) {
        Maker::Allocator
    } else if frames.first().and_then(object).is_some_and(|object| object.is_loader()) {
        Maker::Loader
    } else {
        Maker::Program
    }
}

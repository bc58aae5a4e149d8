//! Finds what glibc keeps of threads that have exited. It saves their stacks for new threads, and
//! each of those still holds its last frames, its thread-local storage, and its descriptor with the
//! argument and the result.

use crate::analysis::threads::{EXITING, is_listed, stack_block};
use crate::arch::descriptor::{self, FLAGS, STORAGE_TABLE};
use crate::image::WordReader;
use std::ops::Range;

/// Set once the thread has been joined, or has exited while detached.
const TERMINATED: u64 = 0x20;

pub struct ExitedThread {
    pub thread_pointer: u64,
    /// Either may be empty.
    pub dead: [Range<u64>; 2],
    /// glibc's table of the thread's dynamic storage. It keeps both for the next thread, so they
    /// are not lost.
    pub storage_table: u64,
}

/// None if it is no descriptor, or is not that of a thread that has exited.
pub fn examine(reader: &mut WordReader, descriptor: u64) -> Option<ExitedThread> {
    let flags = reader.word(descriptor + FLAGS).ok()? & u64::from(u32::MAX);
    // A stack that the program had supplied is taken off glibc's lists, and is then the program's
    // to use again.
    if flags & EXITING == 0 || flags > 0xff || !is_listed(reader, descriptor) {
        return None;
    }
    let thread_pointer = descriptor::thread_pointer(reader, descriptor)?;
    let block = stack_block(reader, thread_pointer)?;
    // Until the thread is joined, the result in its descriptor can still be had.
    let end = if flags & TERMINATED == 0 {
        descriptor
    } else {
        block.end
    };
    let dead = [
        block.start..end,
        descriptor::storage_above(thread_pointer, block.end),
    ];
    Some(ExitedThread {
        thread_pointer,
        dead,
        storage_table: reader.word(thread_pointer + STORAGE_TABLE).ok()?,
    })
}

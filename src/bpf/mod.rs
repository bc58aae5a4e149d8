//! The edge between Rust and the BPF programs: loading, maps, and the ring buffer.

mod kernel;
mod losses;
mod map;
mod perf;
mod program;
mod record;
mod ring;

pub use kernel::{Kernel, Uprobes, kernel_depth};
pub use losses::{Loss, Losses};
pub use map::Map;
pub use program::{Program, Setup, Skeleton};
pub use record::Record;
pub use ring::Ring;

macro_rules! skeletons {
    ($($name:ident),*) => {$(
        #[allow(clippy::all, clippy::undocumented_unsafe_blocks, dead_code, unused_imports)]
        mod $name {
            include!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".skel.rs"));
        }
    )*};
}
skeletons!(malloc_stacks, mem_leak, kmalloc_top, pfaults, mmfilepage);

/// The types of `bpf/records.h`. Every skeleton has the records; this one has every map's too.
pub mod types {
    pub use super::mem_leak::types::*;
    pub use super::mmfilepage::types::file_pages;

    macro_rules! plain {
        ($($name:ty),*) => {$(
            // SAFETY: a C struct of integers, valid for any bits.
            unsafe impl plain::Plain for $name {}
        )*};
    }
    plain!(settings, gate, counters, process, process_record, file_key, file_entry, file_record, code_record);
    plain!(chunk_key, chunk, frames_record, bytes_record, stack_record, stack_value, site);
    plain!(block_record, fault_record, file_pages);
}

fn bytes_of<T: plain::Plain>(value: &T) -> &[u8] {
    // SAFETY: the types in records.h spell out their padding, so every byte is initialised.
    unsafe { plain::as_bytes(value) }
}

/// A value from bytes at any alignment. What they do not cover is zero.
fn from_bytes<T: plain::Plain>(bytes: &[u8]) -> T {
    let mut value = std::mem::MaybeUninit::<T>::zeroed();
    // SAFETY: the copy stays within both, and a Plain type is valid for any bits.
    unsafe {
        std::ptr::copy_nonoverlapping(bytes.as_ptr(), value.as_mut_ptr().cast(), bytes.len().min(size_of::<T>()));
        value.assume_init()
    }
}

//! The edge between Rust and the BPF programs. Records are decoded here, and maps are read and
//! written through typed views. Only a runtime that has BPF code of its own uses the programs'
//! types elsewhere.

mod absent;
mod decode;
mod failures;
mod hook;
mod journal;
mod kernel;
mod landmarks;
mod losses;
mod map;
mod maps;
mod pages;
mod perf;
mod program;
mod record;
mod ring;
mod setup;
mod skips;
mod slabs;
mod stub;
pub mod walks;

pub use absent::Tally;
pub use hook::Hook;
pub use journal::{Call, Entry, Journal, Lanes, Lessons, StackOfCall, Trap, TrappedCall};
pub use kernel::{Kernel, Uprobes, kernel_depth};
pub use landmarks::Landmarks;
pub use maps::{FileKey, Sites, StackTable, Tables};
pub use pages::{FileCounts, FileNames, FileNumbers, PageCounts};
pub use perf::open_event;
pub use program::{Activity, Program};
pub use record::{CodeFile, CodeRange, Ending, FIRST_STACK_ID, Record, StackHead, Ticket};
pub use ring::Ring;
pub use setup::{PageOptions, Setup, SizeFilter};
pub use slabs::Slabs;
pub use stub::{StubData, StubFunction, StubHeader, StubSettings, StubState};

/// One module for each file `bpf/NAME.bpf.c` that is compiled for the tier, and the builder that opens
/// it.
macro_rules! skeletons {
    ($tier:ident, $($name:ident: $builder:ident),*) => {
        pub mod $tier {
            $(
                #[allow(clippy::all, clippy::undocumented_unsafe_blocks, dead_code, unused_imports)]
                pub(super) mod $name {
                    include!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".", stringify!($tier), ".skel.rs"));
                }
                pub use $name::$builder;
            )*
        }
    };
}
skeletons!(
    full,
    malloc_stacks: MallocStacksSkelBuilder,
    mem_leak: MemLeakSkelBuilder,
    kmalloc_top: KmallocTopSkelBuilder,
    pfaults: PfaultsSkelBuilder,
    mmfilepage: MmfilepageSkelBuilder
);
skeletons!(
    basic,
    malloc_stacks: MallocStacksSkelBuilder,
    kmalloc_top: KmallocTopSkelBuilder,
    pfaults: PfaultsSkelBuilder,
    mmfilepage: MmfilepageSkelBuilder
);

/// The types of `bpf/records.h`. Every skeleton has the records; this one has every map's too.
pub mod types {
    pub use super::full::mem_leak::types::*;
    pub use super::full::mmfilepage::types::{command, file_and_command, file_name, file_pages};

    macro_rules! plain {
        ($($name:ty),*) => {$(
            // SAFETY: a C struct of integers, valid for any bits.
            unsafe impl plain::Plain for $name {}
        )*};
    }
    plain!(
        settings,
        gate,
        counters,
        process,
        process_record,
        file_key,
        file_entry,
        file_record,
        code_record
    );
    plain!(
        chunk_key,
        chunk,
        frames_record,
        bytes_record,
        displaced_record,
        registers_record,
        stack_record,
        stack_value,
        site
    );
    plain!(
        block_record,
        range_record,
        ticket_record,
        journal_record,
        stub_header,
        stub_control,
        stub_trap,
        fault_record
    );
    plain!(landmarks, slab_audit);
    plain!(command, file_pages, file_and_command, file_name, skips);
}

fn bytes_of<T: plain::Plain>(value: &T) -> &[u8] {
    // SAFETY: the types in records.h spell out their padding, so every byte is initialised.
    unsafe { plain::as_bytes(value) }
}

/// A value from bytes at any alignment. What they do not cover is zero.
pub fn from_bytes<T: plain::Plain>(bytes: &[u8]) -> T {
    let mut value = std::mem::MaybeUninit::<T>::zeroed();
    // SAFETY: the copy stays within both, and a Plain type is valid for any bits.
    unsafe {
        std::ptr::copy_nonoverlapping(
            bytes.as_ptr(),
            value.as_mut_ptr().cast(),
            bytes.len().min(size_of::<T>()),
        );
        value.assume_init()
    }
}

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;

//! Leaks 3 blocks of 6,256 bytes in all, with the system's allocator or jemalloc.

use std::hint::black_box;

#[cfg(feature = "tikv-jemallocator")]
#[global_allocator]
static JEMALLOC: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

#[repr(align(256))]
struct Aligned(#[allow(dead_code)] [u8; 256]);

#[inline(never)]
fn forgetful() {
    let mut grown = black_box(Vec::<u8>::with_capacity(10));
    grown.reserve_exact(5000);
    drop(black_box(Box::new(Aligned([1; 256]))));
    drop(black_box(vec![1u8; 300]));
    std::mem::forget(black_box((grown, vec![0u8; 1000], Box::new(Aligned([0; 256])))));
}

fn main() {
    forgetful();
    black_box(());
}

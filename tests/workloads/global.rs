//! Leaks 100 blocks of 1,000 bytes and one of 5,000 through a global allocator of its own. With `counting`, that is
//! only a limit in front of the system's, or with `prefixed` too, in front of a shared tcmalloc.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const ROOM: usize = 4 << 20;

#[repr(align(4096))]
struct Space(#[allow(dead_code)] [u8; ROOM]);

static mut SPACE: Space = Space([0; ROOM]);
static TAKEN: AtomicUsize = AtomicUsize::new(0);
static LAST_FREED: AtomicUsize = AtomicUsize::new(0);

#[cfg(prefixed)]
#[link(name = "tcmalloc_minimal")]
extern "C" {
    fn tc_memalign(alignment: usize, size: usize) -> *mut u8;
}

struct Own;

unsafe impl GlobalAlloc for Own {
    #[cfg_attr(never_inline, inline(never))]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let start = TAKEN.fetch_add(layout.size() + layout.align(), Relaxed);
        if start + layout.size() + layout.align() > ROOM {
            std::ptr::null_mut()
        } else if cfg!(counting) {
            #[cfg(prefixed)]
            return tc_memalign(layout.align(), layout.size());
            #[cfg(not(prefixed))]
            System.alloc(layout)
        } else {
            (&raw mut SPACE).cast::<u8>().add((start + layout.align() - 1) & !(layout.align() - 1))
        }
    }

    #[cfg_attr(never_inline, inline(never))]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        black_box(LAST_FREED.swap(block as usize, Relaxed));
        if cfg!(counting) {
            System.dealloc(block, layout);
        }
    }
}

#[global_allocator]
static OWN: Own = Own;

#[inline(never)]
fn forgetful() {
    for _ in 0..50 {
        drop(black_box(vec![1u8; 300]));
        std::mem::forget(black_box((vec![1u8; 1000], vec![0u8; 1000])));
    }
    let mut grown = black_box(Vec::<u8>::with_capacity(10));
    grown.reserve_exact(5000);
    std::mem::forget(black_box(grown));
}

fn main() {
    forgetful();
    black_box(());
}

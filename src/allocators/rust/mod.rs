//! A Rust program's global allocator. Its functions have no fixed names, so `objects` finds them by
//! their code.

use super::interface::Allocator;
use crate::objects::allocators::Family;

pub struct RustGlobal;

impl Allocator for RustGlobal {
    fn family(&self) -> Family {
        Family {
            name: "a Rust global allocator",
            symbols: &["*__rust_alloc"],
            ..Family::default()
        }
    }

    /// It is mostly a way in to another allocator.
    fn is_named_if_present(&self) -> bool {
        false
    }
}

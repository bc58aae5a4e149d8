//! musl's malloc.

use super::interface::Allocator;
use crate::objects::allocators::Family;

pub struct Musl;

impl Allocator for Musl {
    fn family(&self) -> Family {
        Family {
            name: "musl",
            symbols: &[
                "__libc_malloc_impl",
                "_dlstart",
                "__dls2b",
                "__simple_malloc",
            ],
            is_c_library: true,
            ..Family::default()
        }
    }

    fn library(&self) -> Option<&'static str> {
        Some("ld-musl")
    }

    fn telltale_string(&self) -> Option<&'static str> {
        Some("No error information")
    }
}

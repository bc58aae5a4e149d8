//! rpmalloc, which is known only by the prefix of its functions.

use super::interface::Allocator;
use crate::objects::allocators::Family;

pub struct Rpmalloc;

impl Allocator for Rpmalloc {
    fn family(&self) -> Family {
        Family {
            name: "rpmalloc",
            prefixes: &["rp"],
            ..Family::default()
        }
    }
}

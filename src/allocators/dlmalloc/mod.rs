//! Doug Lea's malloc, which is known only by the prefix of its functions.

use super::interface::Allocator;
use crate::objects::allocators::Family;

pub struct Dlmalloc;

impl Allocator for Dlmalloc {
    fn family(&self) -> Family {
        Family {
            name: "dlmalloc",
            prefixes: &["dl"],
            ..Family::default()
        }
    }
}

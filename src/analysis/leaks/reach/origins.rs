//! What the innermost frames of a block's stack say about the block.

use crate::allocators::{self, ALLOCATORS, Links};
use crate::analysis::stacks::{StackIndex, StackStore};
use crate::model::{RawFrame, Region};
use crate::objects::{Object, Objects};
use foldhash::HashMap;
use std::ops::Range;

#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub allocator: Option<&'static str>,
    pub links: Links,
    /// Its first word was a plain address of another free block, and has not been cleared.
    pub may_keep_link: bool,
    /// It is from C++'s `new[]`, or from a `new` that cannot be told from that.
    pub may_be_array: bool,
    /// The allocator has taken it for itself.
    pub is_allocators: bool,
}

/// Remembers what takes a pass over a file's symbols to find out.
#[derive(Default)]
pub struct Origins {
    array_functions: HashMap<Region, Vec<Range<u64>>>,
    is_old_glibc: HashMap<Region, bool>,
}

impl Origins {
    pub fn keep_only(&mut self, objects: &Objects) {
        self.array_functions
            .retain(|file, _| objects.contains_key(file));
        self.is_old_glibc
            .retain(|file, _| objects.contains_key(file));
    }

    pub fn of(&mut self, stack: StackIndex, stacks: &StackStore, objects: &Objects) -> Origin {
        let frames = stacks.get(stack).map_or(&[][..], |stack| &stack.user);
        let allocator = frames
            .first()
            .and_then(|frame| objects.get(&frame.region)?.plan.allocator)
            .map(|(_, name)| name);
        // The C++ library's `new` calls malloc, and an allocator's own is the first frame.
        let may_be_array = frames
            .iter()
            .take(2)
            .any(|frame| self.serves_arrays(frame, objects));
        let links = allocator
            .and_then(allocators::named)
            .map_or(Links::None, |allocator| allocator.links());
        let may_keep_link = frames.first().is_some_and(|frame| {
            !clears_blocks(frame, objects) && self.has_plain_links(links, frame, objects)
        });
        Origin {
            allocator,
            links,
            may_keep_link,
            may_be_array,
            is_allocators: is_allocators(frames, objects),
        }
    }

    fn has_plain_links(&mut self, links: Links, frame: &RawFrame, objects: &Objects) -> bool {
        let is_old = || {
            objects
                .get(&frame.region)
                .is_some_and(|it| is_old_glibc(it))
        };
        match links {
            Links::None => false,
            Links::Paired => *self.is_old_glibc.entry(frame.region).or_insert_with(is_old),
            Links::Single => true,
        }
    }

    fn serves_arrays(&mut self, frame: &RawFrame, objects: &Objects) -> bool {
        let Some(object) = objects.get(&frame.region) else {
            return false;
        };
        let functions = self
            .array_functions
            .entry(frame.region)
            .or_insert_with(|| array_functions(object));
        functions
            .iter()
            .any(|code| code.contains(&frame.offset.into()))
    }
}

/// From 2.32, glibc scrambles the links of its small blocks. That release also added the second of
/// these functions. A static program has neither unless it calls them.
fn is_old_glibc(object: &Object) -> bool {
    object.image.as_ref().is_some_and(|image| {
        let defines = |name: &[u8]| image.symbols.iter().any(|it| it.name == name);
        image.symbols.has_imports
            && defines(b"gnu_get_libc_version")
            && !defines(b"strerrorname_np")
    })
}

fn function_of<'a>(frame: &RawFrame, objects: &'a Objects) -> Option<&'a [u8]> {
    let image = objects.get(&frame.region)?.image.as_ref()?;
    let address = image.address_of(frame.offset.into())?;
    Some(image.symbols.find(address)?.name)
}

fn clears_blocks(frame: &RawFrame, objects: &Objects) -> bool {
    let name = function_of(frame, objects).unwrap_or_default();
    name.windows(6).any(|it| it == b"calloc" || it == b"zalloc")
}

/// The offsets of the functions that a `new[]` ends up in.
fn array_functions(object: &Object) -> Vec<Range<u64>> {
    const LONGEST_JUMP: u64 = 16;
    let Some(image) = &object.image else {
        return Vec::new();
    };
    // Most forms of `new[]` only jump to the plain `new`, or to an allocator's own.
    let jumps = image
        .symbols
        .iter()
        .any(|symbol| symbol.name == b"_Znam" && symbol.size <= LONGEST_JUMP);
    let is_wanted = |name: &[u8]| {
        name.starts_with(b"_Zna")
            || (jumps
                && (name.starts_with(b"_Znw")
                    || ALLOCATORS.iter().any(|it| it.is_behind_new(name))))
    };
    let symbols = image.symbols.iter().filter(|symbol| is_wanted(symbol.name));
    symbols
        .filter_map(|it| {
            image
                .offset_of(it.address)
                .map(|offset| offset..offset + it.size.max(1))
        })
        .collect()
}

/// An allocator's library calls itself for the program too, as in its own `strdup`. So this is true
/// only if the loader is what called the library, or for a function that the allocator names.
fn is_allocators(frames: &[RawFrame], objects: &Objects) -> bool {
    let object = |frame: &RawFrame| objects.get(&frame.region);
    let own = frames
        .iter()
        .take_while(|frame| object(frame).is_some_and(|it| it.is_allocator_library()))
        .count();
    let is_starting = own > 1
        && frames
            .get(own)
            .and_then(object)
            .is_some_and(|it| it.is_loader());
    let caller = frames.get(1).and_then(|frame| function_of(frame, objects));
    is_starting
        || caller.is_some_and(|name| ALLOCATORS.iter().any(|it| it.allocates_for_itself_in(name)))
}

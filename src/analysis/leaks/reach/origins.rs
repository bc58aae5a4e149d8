//! What the innermost frames of a block's stack say about the block.

use crate::analysis::stacks::{StackIndex, StackStore};
use crate::model::{RawFrame, Region};
use crate::objects::{Object, Objects};
use foldhash::HashMap;

#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub is_of_glibc: bool,
    /// It is from C++'s `new[]`, or from a `new` that cannot be told from that.
    pub may_be_array: bool,
    /// The allocator has taken it for itself.
    pub is_allocators: bool,
}

/// Where a file's forms of `operator new` are: the offset of each, and whether it is one for arrays.
type Operators = Vec<(std::ops::Range<u64>, bool)>;

/// Remembers each file's operators, since to find them takes a pass over its symbols.
#[derive(Default)]
pub struct Origins(HashMap<Region, Operators>);

impl Origins {
    pub fn of(&mut self, stack: StackIndex, stacks: &StackStore, objects: &Objects) -> Origin {
        let frames = stacks.get(stack).map_or(&[][..], |stack| &stack.user);
        let allocator = frames.first().and_then(|frame| objects.get(&frame.region)?.plan.allocator);
        // The C++ library's `new[]` jumps to its `new`, which calls malloc. An allocator's own two stay apart.
        let may_be_array = self.operators_at(frames.first(), objects).contains(&true)
            || !self.operators_at(frames.get(1), objects).is_empty();
        Origin {
            is_of_glibc: allocator.is_some_and(|(_, family)| family == "glibc"),
            may_be_array,
            is_allocators: is_allocators(frames, objects),
        }
    }

    /// For each name of `operator new` that the frame's function has, whether it is for arrays.
    fn operators_at(&mut self, frame: Option<&RawFrame>, objects: &Objects) -> Vec<bool> {
        let Some((frame, object)) = frame.and_then(|frame| Some((frame, objects.get(&frame.region)?))) else {
            return Vec::new();
        };
        let operators = self.0.entry(frame.region).or_insert_with(|| operators_of(object));
        operators.iter().filter(|(code, _)| code.contains(&frame.offset.into())).map(|it| it.1).collect()
    }
}

fn operators_of(object: &Object) -> Operators {
    let Some(image) = &object.image else { return Vec::new() };
    let mut operators = Vec::new();
    for symbol in image.symbols.iter() {
        // mimalloc's operators all jump to these.
        let is_for_arrays = symbol.name.starts_with(b"_Zna") || symbol.name.starts_with(b"mi_new");
        if (is_for_arrays || symbol.name.starts_with(b"_Znw"))
            && let Some(offset) = image.offset_of(symbol.address)
        {
            operators.push((offset..offset + symbol.size.max(1), is_for_arrays));
        }
    }
    operators
}

/// An allocator's library calls itself for the program too, as in its own `strdup`. So this is true only if the
/// loader is what called the library, or for a function of tcmalloc's that runs as it starts.
fn is_allocators(frames: &[RawFrame], objects: &Objects) -> bool {
    let object = |frame: &RawFrame| objects.get(&frame.region);
    let own = frames.iter().take_while(|frame| object(frame).is_some_and(|it| it.is_allocator_library())).count();
    let is_starting = own > 1 && frames.get(own).and_then(object).is_some_and(|it| it.is_loader());
    let caller = frames.get(1).and_then(|frame| {
        let image = object(frame)?.image.as_ref()?;
        Some(image.symbols.find(image.address_of(frame.offset.into())?)?.name)
    });
    is_starting || caller.is_some_and(|name| name.starts_with(b"_ZN15MallocExtension8Register"))
}

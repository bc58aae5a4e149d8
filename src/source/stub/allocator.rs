//! A file with allocator functions, as one process has it loaded.

use crate::model::SpaceId;
use crate::objects::allocators::Pools;
use crate::objects::unwind::BorrowedFrame;
use crate::objects::{Object, Objects};
use crate::target::Mapping;
use foldhash::HashMap;
use std::ops::Range;
use std::sync::Arc;

pub struct Allocator {
    pub object: Arc<Object>,
    /// What to add to the file's own addresses.
    pub bias: u64,
    /// The frame that its stub borrows, at the target's address. None if no file can lend one.
    pub frame: Option<BorrowedFrame>,
    /// The code of the process's dynamic loader, if that can unload a library.
    pub loader: Range<u64>,
    /// Those of a runtime in the file, if the stub is to see them.
    pub pools: Option<Arc<Pools>>,
}

impl Allocator {
    pub fn new(object: Arc<Object>, bias: u64, pools: Option<Arc<Pools>>) -> Self {
        Self {
            frame: object.plan.frame.as_ref().map(|frame| frame.at(bias)),
            object,
            bias,
            loader: 0..0,
            pools,
        }
    }

    pub fn patched_functions(&self) -> impl Iterator<Item = u64> {
        let patches = self.object.plan.patches.iter();
        patches.map(|patch| patch.entry.wrapping_add(self.bias))
    }

    /// The address of one of the functions that its stub has to reach.
    pub fn some_function(&self) -> Option<u64> {
        let hooked = self.pools.iter().flat_map(|pools| &pools.hooks);
        let hooked = hooked.map(|hook| hook.function.wrapping_add(self.bias));
        self.patched_functions().chain(hooked).next()
    }
}

/// The allocators whose own file has no frame to lend, in processes that have yet to load glibc. It
/// has one, and is never unloaded. No allocator is called before it is there.
#[derive(Default)]
pub struct Waiting(HashMap<SpaceId, Vec<Allocator>>);

impl Waiting {
    /// Of those that have just been found and those that have waited, returns the ones that can be
    /// patched now.
    pub fn ready(
        &mut self,
        space: SpaceId,
        mut found: Vec<Allocator>,
        mappings: &[Mapping],
        objects: &Objects,
    ) -> Vec<Allocator> {
        for earlier in self.0.remove(&space).into_iter().flatten() {
            if !found
                .iter()
                .any(|it| Arc::ptr_eq(&it.object, &earlier.object))
            {
                found.push(earlier);
            }
        }
        let bias_of = |object: &Object| {
            let code = mappings
                .iter()
                .find(|it| it.allows(b'x') && object.is_mapped_by(&it.path, it.inode))?;
            object.bias_of(code.range.start, code.offset)
        };
        if let Some(loader) = code_of_loader(mappings, objects) {
            for allocator in &mut found {
                allocator.loader = loader.clone();
            }
        }
        let mut glibcs = objects
            .values()
            .filter(|object| matches!(object.plan.allocator, Some((_, "glibc"))));
        if let Some((glibc, bias)) = glibcs.find_map(|object| Some((object, bias_of(object)?))) {
            for allocator in found
                .iter_mut()
                .filter(|allocator| allocator.frame.is_none())
            {
                allocator.frame = glibc.plan.frame.as_ref().map(|frame| frame.at(bias));
            }
        } else if objects
            .values()
            .any(|object| object.is_loader() && bias_of(object).is_some())
        {
            self.0.insert(
                space,
                found
                    .extract_if(.., |allocator| allocator.frame.is_none())
                    .collect(),
            );
        }
        found
    }

    pub fn forget(&mut self, space: SpaceId) {
        self.0.remove(&space);
    }
}

/// It is taken from the file, since a library that hooks the loader cuts its mapping into pieces.
fn code_of_loader(mappings: &[Mapping], objects: &Objects) -> Option<Range<u64>> {
    let loaders: Vec<_> = objects.values().filter(|it| it.is_loader()).collect();
    let mut code = mappings.iter().rev().filter(|it| it.allows(b'x'));
    code.find_map(|mapping| {
        let mut loaders = loaders.iter();
        let loader = loaders.find(|it| it.is_mapped_by(&mapping.path, mapping.inode))?;
        let bias = loader.bias_of(mapping.range.start, mapping.offset)?;
        let code = &loader.image.as_ref()?.code;
        Some(code.first()?.start.wrapping_add(bias)..code.last()?.end.wrapping_add(bias))
    })
}

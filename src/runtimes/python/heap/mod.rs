//! What `--explain` says of a Python heap: its arenas, its objects by type, and who holds them.
//!
//! The `blocks` in use come from pymalloc's `arenas` and from `malloc`. `types` tells which of them
//! are objects. The `walk` follows their `references` from the `roots`, and counts each in the
//! `tree` of paths. The process runs meanwhile, so nothing that is read is trusted to make sense.

mod advice;
mod arenas;
mod blocks;
mod census;
mod containers;
mod frames;
mod memory;
mod names;
mod references;
mod roots;
mod tree;
mod types;
mod walk;

pub use advice::advice;

use super::layout::Layout;
use super::{Build, NAME};
use crate::model::{PartKind, RuntimeTable};
use crate::runtimes::{Area, Subject, Survey};
use anyhow::{Context, Result, anyhow};
use arenas::POOL_SIZE;
use blocks::Blocks;
use containers::Reader;
use memory::Memory;
use names::Names;
use types::Objects;
use walk::Walk;

const TABLE: &str = "objects";

pub fn survey(subject: &Subject<'_>, survey: &mut Survey) -> Result<()> {
    let build: &Build = subject.build.downcast_ref().context("it is not Python")?;
    let layout = build
        .clone()
        .map_err(|reason| anyhow!("Python's heap is not read, because {reason}"))?;
    survey.version = Some(format!("3.{}", layout.minor));
    read(subject, layout, survey).context("cannot say what holds Python's objects")
}

fn read(subject: &Subject<'_>, layout: Layout, survey: &mut Survey) -> Result<()> {
    let mut memory = Memory::new(subject.process, subject.mappings, subject.memory / 2)?;
    // A program can be linked with Python, and never start it.
    if memory.field(layout.interpreters, subject.bias) == 0 {
        return Ok(());
    }
    let pools = arenas::find_pools(subject)?;
    let blocks = Blocks::new(&pools, subject.malloc, &mut memory);
    let ranges = pools.iter().map(|pool| pool.start..pool.start + POOL_SIZE);
    survey.heap_used_bytes = blocks.pool_bytes_in_use;
    survey.areas.push(Area {
        used_bytes: Some(blocks.pool_bytes_in_use),
        ..Area::new(PartKind::RuntimeHeap, NAME, ranges.collect())
    });

    let objects = Objects {
        reader: Reader { memory, layout },
        names: Names::new(),
        types: Default::default(),
    };
    let mut walk = Walk::new(objects, blocks, subject.memory / 2);
    roots::walk_from_all(&mut walk, subject.bias, subject.is_running)?;
    survey.holders = walk.tree.holders(&walk.objects.names);
    survey.held_blocks = walk.blocks.claimed_of_malloc().collect();
    survey.tables.push(RuntimeTable {
        name: TABLE.into(),
        title: "Python's objects by type, with the buffers that they own".into(),
        is_drawn: false,
        rows: walk.tree.types(&walk.objects.names),
    });
    Ok(())
}

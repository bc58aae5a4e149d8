//! Thread-local variables.
//!
//! The storage of the program and of the libraries that it started with lies beside the thread
//! pointer, at the same distances in every thread. The C library has a table of where each starts,
//! in an order that is not known here. So a module's storage is recognised by its size.

use super::{Builder, HolderName, Rank, plain};
use crate::analysis::holders::modules::{Module, ModuleId, Modules};
use crate::arch::descriptor::{FIELDS, STORAGE_TABLE};
use crate::image::WordReader;
use crate::model::HolderKind;
use crate::objects::variables::Address;
use std::ops::Range;

/// Of the table. It may have two words for each module.
const MOST_WORDS: usize = 256;
const MOST_MODULES: u64 = 4096;

pub fn add(
    roots: &mut Builder<'_>,
    modules: &Modules,
    thread_pointers: &[u64],
    reader: &mut WordReader,
) {
    let layouts = thread_pointers
        .iter()
        .map(|&pointer| layout(modules, pointer, reader));
    let layout = layouts.take(4).max_by_key(Vec::len).unwrap_or_default();
    for &pointer in thread_pointers {
        let around = |range: Range<i64>| {
            pointer.saturating_add_signed(range.start)..pointer.saturating_add_signed(range.end)
        };
        let keys = plain(
            HolderKind::ThreadLocal,
            "pthread keys, and libraries loaded later",
        );
        roots.add_area(
            around(FIELDS.start..FIELDS.end.max(8)),
            keys.clone(),
            Rank::Variable,
        );
        // glibc's table has its length before it. The first thread's is in no block.
        let table = reader
            .word(pointer.wrapping_add(STORAGE_TABLE))
            .unwrap_or(0);
        if let Ok(length @ 1..MOST_MODULES) = reader.word(table.wrapping_sub(16)) {
            roots.add_area(
                table..table.saturating_add(16 * (length + 1)),
                keys,
                Rank::Variable,
            );
        }
        for &(id, module, distance) in &layout {
            let rank = if module.is_allocator() {
                Rank::Weak
            } else {
                Rank::Variable
            };
            let within = |range: &Range<u64>| {
                around(distance + range.start as i64..distance + range.end as i64)
            };
            let rest = plain(
                HolderKind::ThreadLocal,
                &format!("the storage of {}", module.name),
            );
            roots.add_area(within(&(0..size_of_storage(module))), rest, rank);
            let variables = module.variables.thread_local.iter();
            for variable in variables.filter(|it| it.range.end <= size_of_storage(module)) {
                let name = HolderName {
                    kind: HolderKind::ThreadLocal,
                    name: variable.name.clone(),
                    variable: Some((id, Address::ThreadLocal(variable.range.start))),
                    is_scalar: variable.range.end - variable.range.start == 8,
                };
                roots.add_area(within(&variable.range), name, rank);
            }
        }
    }
}

fn size_of_storage(module: &Module) -> u64 {
    module
        .variables
        .storage
        .as_ref()
        .map_or(0, |it| it.size.min(1 << 40))
}

/// The modules whose storage can be told, each with its distance from the thread pointer.
fn layout<'a>(
    modules: &'a Modules,
    pointer: u64,
    reader: &mut WordReader,
) -> Vec<(ModuleId, &'a Module, i64)> {
    let mut unplaced: Vec<_> = modules
        .iter()
        .filter(|(_, it)| size_of_storage(it) > 0)
        .collect();
    let alignments = unplaced
        .iter()
        .filter_map(|(_, it)| Some(it.variables.storage.as_ref()?.alignment));
    let padding = alignments.max().unwrap_or(0).clamp(16, 4096);
    let reach: u64 = unplaced
        .iter()
        .map(|(_, it)| size_of_storage(it) + padding)
        .sum();
    let table = reader
        .word(pointer.wrapping_add(STORAGE_TABLE))
        .unwrap_or(0);
    let words = reader.words(table, MOST_WORDS).unwrap_or_default();
    let entries = 2 * unplaced.len() + 2;
    let distances = words
        .iter()
        .take(entries)
        .map(|word| word.wrapping_sub(pointer) as i64);
    let mut starts: Vec<_> = distances
        .filter(|it| (1..=reach).contains(&it.unsigned_abs()))
        .collect();
    starts.sort_unstable_by_key(|distance| distance.unsigned_abs());
    starts.dedup();

    let mut layout = Vec::new();
    for (index, &start) in starts.iter().enumerate() {
        // Below the thread pointer, its room ends where that of a nearer module starts.
        let end = match start < 0 {
            true => Some(index.checked_sub(1).map_or(0, |nearer| starts[nearer])),
            false => starts.get(index + 1).copied(),
        };
        let fits = |module: &Module| {
            let slack = end.map(|end| end.abs_diff(start).wrapping_sub(size_of_storage(module)));
            slack.is_none_or(|slack| slack < padding)
        };
        // The program's own is always the nearest.
        let program = unplaced.iter().position(|(_, it)| it.is_program);
        let mut fitting = (0..unplaced.len()).filter(|&it| fits(unplaced[it].1));
        let only = fitting.next().filter(|_| fitting.next().is_none());
        if let Some(found) = program.or(only) {
            let (id, module) = unplaced.swap_remove(found);
            layout.push((id, module, start));
        }
    }
    layout
}

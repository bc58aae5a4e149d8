//! The threads' stacks, frame by frame, and their registers.

use super::{Builder, Copies, HolderName, Rank, Scene, plain};
use crate::analysis::holders::modules::Modules;
use crate::analysis::holders::stack_copies::Thread;
use crate::analysis::thread_stacks::{Revival, ThreadStacks};
use crate::analysis::threads::Stacks;
use crate::arch::{RED_ZONE, descriptor};
use crate::image::WordReader;
use crate::model::{HolderKind, RawFrame, StackEnd};
use anyhow::Result;
use std::collections::BTreeSet;

const UNNAMED: &str = "a thread's stack";

pub fn add(
    roots: &mut Builder<'_>,
    scene: &Scene<'_>,
    stacks: &Stacks,
    reader: &mut WordReader,
) -> Result<()> {
    for range in stacks.live.iter() {
        roots.add_area(
            range.clone(),
            plain(HolderKind::Stack, UNNAMED),
            Rank::Stack,
        );
    }
    for &(pointer, ref pages) in &stacks.unused {
        if stacks.live.overlaps(pages) {
            continue;
        }
        roots.areas.remove(pages.clone());
        // glibc keeps an ended thread's result there, and a table for the next thread.
        let fields = descriptor::FIELDS;
        let end = pointer
            .saturating_add_signed(fields.end)
            .max(pointer + descriptor::STORAGE_TABLE + 8);
        let name = plain(HolderKind::ThreadLocal, "threads that have ended");
        roots.add_area(
            pointer.saturating_add_signed(fields.start)..end,
            name,
            Rank::Weak,
        );
    }

    let objects = scene.modules.objects();
    let unwinder = ThreadStacks::new(scene.process, scene.threads, &objects)?;
    let tids = Some(scene.process)
        .filter(|_| scene.copies != Copies::Current)
        .map(|it| it.thread_ids());
    let waiting = tids
        .into_iter()
        .flatten()
        .filter_map(|tid| scene.process.waiting_stack_pointer(tid));
    let waiting: BTreeSet<u64> = waiting.collect();
    for thread in &scene.threads.list {
        add_thread(roots, scene, &unwinder, thread);
        let Some(unused) = unwinder.unused(reader, &thread.state, false) else {
            continue;
        };
        // If it runs a coroutine whose stack is an array in its own, its own frames wait below.
        let may_be_in_coroutine = unused.revival == Revival::ByAnyPointer && thread.was_stopped;
        let mut dead = unused.range;
        let deeper = waiting.range(dead.start..dead.end.max(dead.start)).next();
        let is_known = deeper.is_some() || waiting.contains(&thread.state.cursor.sp);
        dead.end = deeper.map_or(dead.end, |sp| sp.saturating_sub(RED_ZONE));
        if may_be_in_coroutine || (scene.copies == Copies::Old && !is_known) {
            roots.add_doubtful(dead);
        } else if !dead.is_empty() {
            roots.areas.remove(dead);
        }
    }
    Ok(())
}

/// The outermost frame comes first, because a function mostly owns what it has lent to others.
fn add_thread(
    roots: &mut Builder<'_>,
    scene: &Scene<'_>,
    unwinder: &ThreadStacks<'_>,
    thread: &Thread,
) {
    let cursor = thread.state.cursor;
    let mut words = scene.threads.copied_from(cursor.sp).to_vec();
    let (frames, end) = unwinder.unwind(cursor, &mut words);
    let mut owner = plain(HolderKind::Stack, UNNAMED);
    let mut is_programs = false;
    // A fiber's stack can be a block, and the copy then goes on into its neighbours.
    let block = scene.table.find(cursor.sp);
    let mut above = block.map_or(u64::MAX, |(_, place)| place.usable().end);
    for (index, (frame, sp)) in frames.iter().enumerate().rev() {
        // The C library saves its caller's registers, and has little of its own.
        let in_library = is_in_c_library(scene.modules, frame);
        if !(in_library && is_programs) {
            let has_callers_too = index + 1 == frames.len() && end != StackEnd::Complete;
            owner = name_of(scene.modules, frame, has_callers_too);
            is_programs = !in_library;
        }
        let start = if index == 0 {
            sp.saturating_sub(RED_ZONE)
        } else {
            *sp
        };
        let words = scene.threads.copied_from(start);
        let count = words.len().min((above.saturating_sub(start) / 8) as usize);
        roots.add_copy(start, &words[..count], owner.clone(), Rank::Stack);
        above = start;
    }
    let registers = unwinder.live_registers(&thread.state);
    roots.add_copy(0, registers, owner, Rank::Stack);
}

fn is_in_c_library(modules: &Modules, frame: &RawFrame) -> bool {
    modules
        .of_region(frame.region)
        .is_some_and(|module| module.is_c_library())
}

fn name_of(modules: &Modules, frame: &RawFrame, has_callers_too: bool) -> HolderName {
    let module = modules.of_region(frame.region);
    let name = match module.and_then(|module| module.function_at(frame.offset)) {
        None => UNNAMED.into(),
        Some(function) if has_callers_too && function != "main" => {
            format!("{function} or its callers")
        }
        Some(function) => function,
    };
    plain(HolderKind::Stack, &name)
}

//! Names the frames of a saved report that its own host had no debug files for.

use crate::log::Log;
use crate::model::{Frame, FrameKind, Hex, Source};
use crate::objects::symbols::{NamerById, Naming};
use crate::report::data::Report;
use crate::text::file_name;
use foldhash::HashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// A module and its build id.
type Module = (Arc<str>, Arc<str>);

/// If the frame has no line yet: its module, and the address that names it. That is the byte before
/// a return address.
fn place_of(frame: &Frame, is_innermost: bool) -> Option<(Module, u64)> {
    if frame.file.is_some() || frame.inlined {
        return None;
    }
    let Hex(offset) = frame.offset?;
    Some((
        (frame.module.clone()?, frame.build_id.clone()?),
        offset.checked_sub(u64::from(!is_innermost))?,
    ))
}

/// Each frame, and whether it is the innermost of the process's.
fn with_innermost(frames: &[Arc<Frame>]) -> impl Iterator<Item = (&Arc<Frame>, bool)> {
    let innermost = frames
        .iter()
        .position(|frame| frame.kind != FrameKind::Kernel);
    frames
        .iter()
        .enumerate()
        .map(move |(index, frame)| (frame, Some(index) == innermost))
}

/// `found` is one of the calls at the place of `old`.
fn renamed(old: &Frame, found: &Frame, is_innermost: bool) -> Arc<Frame> {
    let symbol_offset = found
        .symbol_offset
        .map(|Hex(offset)| Hex(offset + u64::from(!is_innermost)));
    Arc::new(Frame {
        function: found.function.clone().or(old.function.clone()),
        file: found.file.clone(),
        line: found.line,
        inlined: found.inlined,
        symbol_offset: symbol_offset.or(old.symbol_offset),
        symbol_size: found.symbol_size.or(old.symbol_size),
        ..old.clone()
    })
}

/// All the reports are named together, so that each debug file is read once.
pub fn name_saved(reports: &mut [Report], naming: &Naming, log: &Log) {
    let mut wanted = BTreeMap::<Module, BTreeSet<u64>>::new();
    let mut nameless = BTreeSet::new();
    let stacks = reports.iter().flat_map(|report| &report.stacks);
    for (frame, is_innermost) in stacks.flat_map(|stack| with_innermost(&stack.frames)) {
        if let Some((module, address)) = place_of(frame, is_innermost) {
            nameless.extend(frame.function.is_none().then(|| module.clone()));
            wanted.entry(module).or_default().insert(address);
        }
    }
    let mut namer = NamerById::new(naming, log);
    let mut names = HashMap::default();
    for (module, addresses) in wanted {
        let in_module = Frame {
            module: Some(module.0.clone()),
            build_id: Some(module.1.clone()),
            ..Frame::default()
        };
        let addresses = Vec::from_iter(addresses);
        if let Some(found) = namer.name(&in_module, &addresses) {
            nameless.remove(&module);
            names.extend(
                addresses
                    .into_iter()
                    .map(|address| (module.clone(), address))
                    .zip(found),
            );
        }
    }
    for (module, id) in nameless.iter().filter(|_| !naming.debug_dirs.is_empty()) {
        let name = file_name(module);
        log.warn(format!(
            "no debug file was found for {module}; put the one with build id {id} in a \
             --debug-dir, as {name}.debug"
        ));
    }
    for report in reports {
        replace_frames(report, &names);
    }
}

fn replace_frames(report: &mut Report, names: &HashMap<(Module, u64), Vec<Frame>>) {
    let is_at_entry = matches!(report.source(), Source::Calls | Source::Heap);
    // Stacks share their frames, and go on doing so.
    let mut replacements = HashMap::<(Arc<Frame>, bool), Vec<Arc<Frame>>>::default();
    for stack in &mut report.stacks {
        let mut frames = Vec::with_capacity(stack.frames.len());
        for (old, is_innermost) in with_innermost(&stack.frames) {
            let new = replacements
                .entry((old.clone(), is_innermost))
                .or_insert_with(|| {
                    let Some(calls) =
                        place_of(old, is_innermost).and_then(|place| names.get(&place))
                    else {
                        return vec![old.clone()];
                    };
                    // Whatever is inlined at a probed function's entry has not been called yet.
                    let skipped = if is_innermost && is_at_entry {
                        calls.len() - 1
                    } else {
                        0
                    };
                    calls[skipped..]
                        .iter()
                        .map(|found| renamed(old, found, is_innermost))
                        .collect()
                });
            frames.extend_from_slice(new);
        }
        stack.frames = frames;
    }
}

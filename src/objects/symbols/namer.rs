//! Names whole stacks. Each file's debug information is read once for a report, and dropped.

use super::debug_files::DebugFiles;
use super::demangle::demangle;
use super::dwarf::{self, Call};
use super::kernel::{KernelSymbols, machinery};
use super::perf_map::{self, JitFunction};
use crate::log::Log;
use crate::model::{Frame, Hex, RawFrame, RawStack, Region, Space, SpaceId};
use crate::objects::elf::Image;
use crate::objects::{Object, Objects};
use crate::text::{from_bytes, hex};
use foldhash::{HashMap, HashSet};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

#[derive(Clone, Default)]
pub struct Naming {
    pub debug_dirs: Vec<PathBuf>,
    /// Once set, only the symbols already in memory are used.
    pub hurry: Arc<AtomicBool>,
}

#[derive(Default)]
struct Named {
    /// The separate debug file and its supplement, once they have been looked for.
    debug: Option<(Option<Image>, Option<Image>)>,
    /// By offset in the file. Addresses and offsets are those of the call, not the return.
    frames: HashMap<u32, Vec<Frame>>,
}

pub struct Namer {
    files: DebugFiles,
    objects: HashMap<Region, Named>,
    kernel: Option<KernelSymbols>,
    kernel_frames: HashMap<u64, Arc<Frame>>,
    hurry: Arc<AtomicBool>,
    log: Log,
}

impl Namer {
    pub fn new(naming: &Naming, log: Log) -> Self {
        let files = DebugFiles::new(&naming.debug_dirs, log.clone());
        Self {
            files,
            objects: HashMap::default(),
            kernel: None,
            kernel_frames: HashMap::default(),
            hurry: naming.hurry.clone(),
            log,
        }
    }

    /// Each stack's frames: innermost first, the kernel's before the process's.
    pub fn name(&mut self, stacks: &[&RawStack], objects: &Objects) -> Vec<Vec<Arc<Frame>>> {
        let object = |frame: &RawFrame| objects.get(&frame.region).map(|object| &**object);
        let mut in_files: HashMap<Region, (&Object, HashSet<u32>)> = HashMap::default();
        let mut in_jits: HashMap<SpaceId, (&Space, BTreeMap<u64, Option<JitFunction>>)> = HashMap::default();
        for stack in stacks {
            for frame in &stack.user {
                if let Some(object) = object(frame).filter(|object| object.image.is_some()) {
                    in_files.entry(frame.region).or_insert((object, HashSet::default())).1.insert(frame.offset);
                } else if let Some(space) = &stack.space {
                    in_jits
                        .entry(space.id)
                        .or_insert((space, BTreeMap::new()))
                        .1
                        .insert(frame.address - frame.kind.distance(), None);
                }
            }
        }
        in_files.into_iter().for_each(|(id, (object, offsets))| self.name_in_file(id, object, offsets));
        for (space, wanted) in in_jits.values_mut() {
            perf_map::look_up(space, wanted);
        }

        let mut made: HashMap<(RawFrame, SpaceId), Vec<Arc<Frame>>> = HashMap::default();
        let mut all = Vec::with_capacity(stacks.len());
        for stack in stacks {
            let mut frames = self.kernel_stack(&stack.kernel);
            let space = stack.space.as_ref().map_or(0, |space| space.id);
            for (depth, frame) in stack.user.iter().enumerate() {
                let known = self.objects.get(&frame.region).and_then(|named| named.frames.get(&frame.offset));
                let key = (*frame, if known.is_some() { 0 } else { space });
                let calls = made.entry(key).or_insert_with(|| {
                    let jit = || in_jits.get(&space)?.1.get(&(frame.address - frame.kind.distance()))?.as_ref();
                    let calls = known.cloned().unwrap_or_else(|| vec![outside_files(frame, object(frame), jit())]);
                    calls.into_iter().map(|call| Arc::new(at_return(call, frame))).collect()
                });
                // Whatever is inlined at a probed function's entry has not been called yet.
                let inlined = if depth == 0 && stack.at_entry { calls.len() - 1 } else { 0 };
                frames.extend_from_slice(&calls[inlined..]);
            }
            all.push(frames);
        }
        all
    }

    fn kernel_stack(&mut self, addresses: &[u64]) -> Vec<Arc<Frame>> {
        if addresses.is_empty() {
            return Vec::new();
        }
        let symbols = self.kernel.get_or_insert_with(KernelSymbols::load);
        if symbols.is_empty() {
            self.log.warn(
                "kernel frames are bare addresses, because /proc/kallsyms shows none; that needs CAP_SYSLOG, \
                 and kernel.kptr_restrict below 2",
            );
        }
        let named =
            |&address: &u64| self.kernel_frames.entry(address).or_insert_with(|| symbols.frame(address).into()).clone();
        let mut frames: Vec<Arc<Frame>> = addresses.iter().map(named).collect();
        frames.drain(..machinery(&frames));
        frames
    }

    fn name_in_file(&mut self, id: Region, object: &Object, offsets: HashSet<u32>) {
        let named = self.objects.entry(id).or_default();
        let mut offsets: Vec<u32> = offsets.into_iter().filter(|offset| !named.frames.contains_key(offset)).collect();
        let Some(image) = object.image.as_ref().filter(|_| !offsets.is_empty()) else { return };
        offsets.sort_unstable();
        let addresses: Vec<u64> =
            offsets.iter().map(|&offset| image.address_of(offset.into()).unwrap_or(offset.into())).collect();

        let hurry = || self.hurry.load(Ordering::Relaxed);
        let (debug, supplement) = named.debug.get_or_insert_with(|| {
            let debug = if hurry() { None } else { self.files.find(object, image) };
            let supplement =
                if hurry() { None } else { self.files.supplement(object, debug.as_ref().unwrap_or(image)) };
            (debug, supplement)
        });
        let module: Arc<str> = from_bytes(&object.path).into();
        let calls = if hurry() {
            Ok(Vec::new())
        } else {
            dwarf::calls_at(debug.as_ref().unwrap_or(image), supplement.as_ref(), &addresses, hurry)
        };
        let calls = calls.unwrap_or_else(|error| {
            // A damaged file has had its warning.
            if object.damage.is_none() {
                self.log.warn(format!("no lines for {module}: {error:#}"));
            }
            Vec::new()
        });

        let build_id: Option<Arc<str>> = (!image.build_id.is_empty()).then(|| hex(&image.build_id).into());
        let mut calls = calls.into_iter();
        for (offset, address) in offsets.into_iter().zip(addresses) {
            let symbol = image.symbols.find(address).or_else(|| debug.as_ref()?.symbols.find(address));
            let mut calls = calls.next().filter(|calls| !calls.is_empty()).unwrap_or_else(|| vec![Call::default()]);
            // A symbol has the public name, unless it is that of a compiler's copy, such as f.isra.0.
            if let (Some(symbol), Some(outermost)) = (symbol, calls.last_mut())
                && (outermost.function.is_none() || !symbol.name.contains(&b'.'))
            {
                outermost.function = Some(demangle(symbol.name));
            }
            let physical = calls.len() - 1;
            let frames = calls.into_iter().enumerate().map(|(index, Call { function, file, line })| Frame {
                function,
                module: Some(module.clone()),
                offset: Some(Hex(address)),
                file,
                line,
                inlined: index < physical,
                build_id: build_id.clone(),
                symbol_offset: symbol.map(|symbol| Hex(address - symbol.address)),
                symbol_size: symbol.map(|symbol| Hex(symbol.size)),
                ..Frame::default()
            });
            named.frames.insert(offset, frames.collect());
        }
    }
}

/// A frame in anonymous memory, or in a file that could not be read.
fn outside_files(frame: &RawFrame, object: Option<&Object>, jit: Option<&JitFunction>) -> Frame {
    Frame {
        function: jit.map(|function| function.name.clone()),
        module: object.map(|object| from_bytes(&object.path).into()).or(jit.map(|_| "[jit]".into())),
        offset: object.map(|_| Hex(frame.offset.into())),
        symbol_offset: jit.map(|function| Hex(frame.address - frame.kind.distance() - function.start)),
        symbol_size: jit.map(|function| Hex(function.size)),
        ..Frame::default()
    }
}

/// A frame is named by its call, but shown with its return address, as debuggers do.
fn at_return(named: Frame, frame: &RawFrame) -> Frame {
    let shift = |value: Option<Hex>| value.map(|Hex(value)| Hex(value + frame.kind.distance()));
    Frame {
        address: Some(Hex(frame.address)),
        offset: shift(named.offset),
        symbol_offset: shift(named.symbol_offset),
        ..named
    }
}

//! Names whole stacks. Each file's debug information is read once for a report, and dropped.

use super::debug_files::DebugFiles;
use super::demangle::demangle;
use super::dwarf::{self, Call};
use super::kernel::{KernelSymbols, count_tracing_frames};
use super::perf_map::{self, JitFunction};
use crate::log::Log;
use crate::model::{
    Descriptions, Frame, Hex, INTERPRETER, InterpretedFrame, JIT_MODULE, RawFrame, RawStack,
    Region, SpaceId,
};
use crate::objects::elf::Image;
use crate::objects::{Object, Objects};
use crate::text::{file_name, from_bytes, hex};
use foldhash::{HashMap, HashSet};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// Progress is shown once naming has taken this long, or for a file so large that it may by itself.
const QUICK: Duration = Duration::from_millis(300);
const LARGE_TABLES: u64 = 4 << 20;

#[derive(Clone, Default)]
pub struct Naming {
    pub debug_dirs: Vec<PathBuf>,
    /// Once set, only the symbols already in memory are used.
    pub hurry: Arc<AtomicBool>,
}

/// The debug information that is kept outside a file.
struct SeparateDebug {
    file: Option<Image>,
    /// What dwz has moved out of the DWARF, to be shared with other files.
    supplement: Option<Image>,
}

/// What is known of one file from earlier reports and this one.
#[derive(Default)]
struct FileNames {
    /// None until it has been looked for.
    debug: Option<SeparateDebug>,
    /// By offset in the file. Addresses and offsets are those of the call, not the return.
    frames: HashMap<u32, Vec<Frame>>,
}

/// The places in one file that stacks pass through.
struct WantedInFile<'a> {
    object: &'a Object,
    offsets: HashSet<u32>,
}

/// The addresses outside files that one process's stacks pass through, each with its JIT function
/// if it has one.
type JitNames = BTreeMap<u64, Option<JitFunction>>;

/// Whether a frame is an interpreter's own, given the name of the runtime that its file has, if it
/// has one.
pub type IsInterpreter = fn(&Frame, Option<&str>) -> bool;

pub struct Namer {
    debug_files: DebugFiles,
    files: HashMap<Region, FileNames>,
    /// None until a stack has kernel frames.
    kernel: Option<KernelSymbols>,
    kernel_frames: HashMap<u64, Arc<Frame>>,
    is_interpreter: IsInterpreter,
    hurry: Arc<AtomicBool>,
    log: Log,
}

impl Namer {
    pub fn new(naming: &Naming, is_interpreter: IsInterpreter, log: Log) -> Self {
        Self {
            debug_files: DebugFiles::new(&naming.debug_dirs, log.clone())
                .hurried_by(naming.hurry.clone()),
            files: HashMap::default(),
            kernel: None,
            kernel_frames: HashMap::default(),
            is_interpreter,
            hurry: naming.hurry.clone(),
            log,
        }
    }

    /// Each stack's frames: innermost first, the kernel's before the process's.
    pub fn name(
        &mut self,
        stacks: &[&RawStack],
        objects: &Objects,
        descriptions: &Descriptions,
    ) -> Vec<Vec<Arc<Frame>>> {
        self.files.retain(|region, _| objects.contains_key(region));
        self.look_up_in_files(stacks, objects);
        let jits = look_up_in_jits(stacks, objects, descriptions);

        // Stacks share their frames. One in a file is the same for every process, but any other has
        // its process in the key, because each JIT has its own code at an address.
        let mut shared: HashMap<(RawFrame, Option<SpaceId>), Vec<Arc<Frame>>> = HashMap::default();
        let mut interpreted_frames: HashMap<&InterpretedFrame, Arc<Frame>> = HashMap::default();
        let mut named_stacks = Vec::with_capacity(stacks.len());
        for stack in stacks {
            let mut frames = self.kernel_stack(&stack.kernel);
            let space = stack.space.as_ref().map(|space| space.id);
            let mut interpreted = stack.interpreted.iter().peekable();
            let mut name_interpreted = |frame| {
                interpreted_frames
                    .entry(frame)
                    .or_insert_with(|| of_interpreted(frame))
                    .clone()
            };
            for (depth, frame) in stack.user.iter().enumerate() {
                while let Some(frame) = interpreted.next_if(|frame| frame.before <= depth) {
                    frames.push(name_interpreted(frame));
                }
                if *frame == RawFrame::GENERATED {
                    continue;
                }
                let in_file = self
                    .files
                    .get(&frame.region)
                    .and_then(|file| file.frames.get(&frame.offset));
                let key = (*frame, if in_file.is_some() { None } else { space });
                let calls = shared.entry(key).or_insert_with(|| {
                    let calls = match in_file {
                        Some(calls) => calls.clone(),
                        None => {
                            let jit = space
                                .and_then(|id| jits.get(&id)?.get(&call_address(frame))?.as_ref());
                            let mut calls =
                                vec![outside_files(frame, object_of(frame, objects), jit)];
                            mark_interpreter(&mut calls, None, self.is_interpreter);
                            calls
                        }
                    };
                    calls
                        .into_iter()
                        .map(|call| Arc::new(at_return(call, frame)))
                        .collect()
                });
                // Whatever is inlined at a probed function's entry has not been called yet.
                let skipped = if depth == 0 && stack.at_entry {
                    calls.len() - 1
                } else {
                    0
                };
                frames.extend_from_slice(&calls[skipped..]);
            }
            frames.extend(interpreted.map(name_interpreted));
            named_stacks.push(frames);
        }
        named_stacks
    }

    /// Gathers each file's offsets first, so that its debug information is read only once.
    fn look_up_in_files(&mut self, stacks: &[&RawStack], objects: &Objects) {
        let mut wanted: HashMap<Region, WantedInFile<'_>> = HashMap::default();
        for frame in stacks.iter().flat_map(|stack| &stack.user) {
            if let Some(object) = readable_object_of(frame, objects) {
                let file = wanted.entry(frame.region).or_insert(WantedInFile {
                    object,
                    offsets: HashSet::default(),
                });
                file.offsets.insert(frame.offset);
            }
        }
        let files = wanted.len();
        let start = Instant::now();
        for (done, (region, WantedInFile { object, offsets })) in wanted.into_iter().enumerate() {
            if self.log.shows_status() && (start.elapsed() > QUICK || object.bytes() > LARGE_TABLES)
            {
                let name = from_bytes(&object.path);
                self.log.status(&format!(
                    "naming frames: file {} of {files}, {}",
                    done + 1,
                    file_name(&name)
                ));
            }
            self.look_up_in_file(region, object, offsets);
        }
        self.log.clear_status();
    }

    fn kernel_stack(&mut self, addresses: &[u64]) -> Vec<Arc<Frame>> {
        if addresses.is_empty() {
            return Vec::new();
        }
        let symbols = self.kernel.get_or_insert_with(KernelSymbols::load);
        if symbols.is_empty() {
            self.log.warn(
                "kernel frames are bare addresses, because /proc/kallsyms shows none; that needs \
                 CAP_SYSLOG, and kernel.kptr_restrict below 2",
            );
        }
        let named = |&address: &u64| {
            self.kernel_frames
                .entry(address)
                .or_insert_with(|| symbols.frame(address).into())
                .clone()
        };
        let mut frames: Vec<Arc<Frame>> = addresses.iter().map(named).collect();
        frames.drain(..count_tracing_frames(&frames));
        frames
    }

    fn look_up_in_file(&mut self, region: Region, object: &Object, offsets: HashSet<u32>) {
        let Some(image) = &object.image else { return };
        let file = self.files.entry(region).or_default();
        let mut offsets: Vec<u32> = offsets
            .into_iter()
            .filter(|offset| !file.frames.contains_key(offset))
            .collect();
        if offsets.is_empty() {
            return;
        }
        offsets.sort_unstable();
        let addresses: Vec<u64> = offsets
            .iter()
            .map(|&offset| image.address_of(offset.into()).unwrap_or(offset.into()))
            .collect();

        // Each step can be slow, and the request to hurry can come during any of them.
        let hurry = || self.hurry.load(Ordering::Relaxed);
        let debug = file.debug.get_or_insert_with(|| {
            let file = if hurry() {
                None
            } else {
                self.debug_files.find(object, image)
            };
            let supplement = if hurry() {
                None
            } else {
                self.debug_files
                    .supplement(object, file.as_ref().unwrap_or(image))
            };
            SeparateDebug { file, supplement }
        });
        let module: Arc<str> = from_bytes(&object.path).into();
        let mut calls_by_address = match object.code_tables().filter(|_| !hurry()) {
            Some(tables) => tables.calls_at(image, &addresses),
            None => vec![Vec::new(); addresses.len()],
        };
        // What neither those nor the DWARF were read for is named by its symbol alone.
        let (unknown_calls, unknown): (Vec<_>, Vec<u64>) = calls_by_address
            .iter_mut()
            .zip(addresses.iter().copied())
            .filter(|(calls, _)| calls.is_empty())
            .unzip();
        if !hurry() && !unknown.is_empty() {
            match dwarf::calls_at(
                debug.file.as_ref().unwrap_or(image),
                debug.supplement.as_ref(),
                &unknown,
                hurry,
            ) {
                Ok(found) => {
                    for (calls, found) in unknown_calls.into_iter().zip(found) {
                        *calls = found;
                    }
                }
                // A damaged file has had its warning.
                Err(_) if object.damage.is_some() => {}
                Err(error) => self.log.warn(format!("no lines for {module}: {error:#}")),
            }
        }

        let build_id = if image.build_id.is_empty() {
            None
        } else {
            Some(hex(&image.build_id).into())
        };
        let in_module = Frame {
            module: Some(module),
            build_id,
            ..Frame::default()
        };
        for ((offset, address), calls) in offsets.into_iter().zip(addresses).zip(calls_by_address) {
            let mut frames = frames_at(address, calls, image, debug.file.as_ref(), &in_module);
            mark_interpreter(
                &mut frames,
                object.runtime.as_ref().map(|build| build.name),
                self.is_interpreter,
            );
            file.frames.insert(offset, frames);
        }
    }
}

/// A frame for each call that is inlined at the address, and then one for the function that they
/// are in. `in_module` has the fields that all frames of the file share.
pub(super) fn frames_at(
    address: u64,
    mut calls: Vec<Call>,
    image: &Image,
    debug: Option<&Image>,
    in_module: &Frame,
) -> Vec<Frame> {
    if calls.is_empty() {
        calls.push(Call::default());
    }
    let outermost = calls.len() - 1;
    let symbol = image
        .symbols
        .find(address)
        .or_else(|| debug?.symbols.find(address));
    // A symbol has the public name, unless it is that of a compiler's copy, such as f.isra.0.
    if let Some(symbol) = symbol
        && (calls[outermost].function.is_none() || !symbol.name.contains(&b'.'))
    {
        calls[outermost].function = Some(demangle(symbol.name));
    }
    let frames = calls.into_iter().enumerate().map(
        |(
            index,
            Call {
                function,
                file,
                line,
            },
        )| Frame {
            function,
            offset: Some(Hex(address)),
            file,
            line,
            inlined: index < outermost,
            symbol_offset: symbol.map(|symbol| Hex(address - symbol.address)),
            symbol_size: symbol.map(|symbol| Hex(symbol.size)),
            ..in_module.clone()
        },
    );
    frames.collect()
}

fn of_interpreted(frame: &InterpretedFrame) -> Arc<Frame> {
    let InterpretedFrame {
        runtime,
        name,
        file,
        line,
        ..
    } = frame;
    let function = name.clone().or_else(|| Some("[unknown]".into()));
    Arc::new(Frame {
        function,
        file: file.clone(),
        line: *line,
        runtime: Some((*runtime).into()),
        ..Frame::default()
    })
}

/// The calls that are inlined at an address go by the function that they are in, which is the last.
fn mark_interpreter(calls: &mut [Frame], runtime: Option<&str>, is_interpreter: IsInterpreter) {
    if calls
        .last()
        .is_some_and(|frame| is_interpreter(frame, runtime))
    {
        for frame in calls {
            frame.runtime = Some(INTERPRETER.into());
        }
    }
}

/// Looks up the frames that are in no readable file. Each process's perf map is read only once.
fn look_up_in_jits(
    stacks: &[&RawStack],
    objects: &Objects,
    descriptions: &Descriptions,
) -> HashMap<SpaceId, JitNames> {
    let mut jits: HashMap<SpaceId, JitNames> = HashMap::default();
    for stack in stacks {
        let Some(space) = &stack.space else { continue };
        for frame in &stack.user {
            if readable_object_of(frame, objects).is_none() && *frame != RawFrame::GENERATED {
                jits.entry(space.id)
                    .or_default()
                    .insert(call_address(frame), None);
            }
        }
    }
    for (space, functions) in &mut jits {
        if let Some(description) = descriptions.get(space) {
            perf_map::look_up(description, functions);
        }
    }
    jits
}

fn object_of<'a>(frame: &RawFrame, objects: &'a Objects) -> Option<&'a Object> {
    objects.get(&frame.region).map(|object| &**object)
}

fn readable_object_of<'a>(frame: &RawFrame, objects: &'a Objects) -> Option<&'a Object> {
    object_of(frame, objects).filter(|object| object.image.is_some())
}

/// An address inside the instruction that the frame is at. A return address is already past it.
fn call_address(frame: &RawFrame) -> u64 {
    frame.address - frame.kind.distance()
}

/// A frame in anonymous memory, or in a file that could not be read.
fn outside_files(frame: &RawFrame, object: Option<&Object>, jit: Option<&JitFunction>) -> Frame {
    let mut named = Frame::default();
    if let Some(function) = jit {
        named.function = Some(function.name.clone());
        named.module = Some(JIT_MODULE.into());
        named.symbol_offset = Some(Hex(call_address(frame) - function.start));
        named.symbol_size = Some(Hex(function.size));
    }
    if let Some(object) = object {
        named.module = Some(from_bytes(&object.path).into());
        named.offset = Some(Hex(frame.offset.into()));
    }
    named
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

//! Names whole stacks. Each file's debug information is read once for a report, and dropped.

use super::debug_files::DebugFiles;
use super::demangle::demangle;
use super::dwarf::{self, Call};
use super::kernel::{KernelSymbols, count_tracing_frames};
use super::perf_map::{self, JitFunction};
use crate::log::Log;
use crate::model::{Frame, Hex, JIT_MODULE, PythonFrame, RawFrame, RawStack, Region, Script, Space, SpaceId};
use crate::objects::elf::Image;
use crate::objects::{Engine, Object, Objects};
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

/// The addresses outside files that one process's stacks pass through, each with its JIT function if it has one.
struct JitNames<'a> {
    space: &'a Space,
    functions: BTreeMap<u64, Option<JitFunction>>,
}

pub struct Namer {
    debug_files: DebugFiles,
    files: HashMap<Region, FileNames>,
    /// None until a stack has kernel frames.
    kernel: Option<KernelSymbols>,
    kernel_frames: HashMap<u64, Arc<Frame>>,
    hurry: Arc<AtomicBool>,
    log: Log,
}

impl Namer {
    pub fn new(naming: &Naming, log: Log) -> Self {
        Self {
            debug_files: DebugFiles::new(&naming.debug_dirs, log.clone()).hurried_by(naming.hurry.clone()),
            files: HashMap::default(),
            kernel: None,
            kernel_frames: HashMap::default(),
            hurry: naming.hurry.clone(),
            log,
        }
    }

    /// Each stack's frames: innermost first, the kernel's before the process's.
    pub fn name(&mut self, stacks: &[&RawStack], objects: &Objects) -> Vec<Vec<Arc<Frame>>> {
        self.files.retain(|region, _| objects.contains_key(region));
        self.look_up_in_files(stacks, objects);
        let jits = look_up_in_jits(stacks, objects);

        // Stacks share their frames. One in a file is the same for every process, but any other has
        // its process in the key, because each JIT has its own code at an address.
        let mut shared: HashMap<(RawFrame, Option<SpaceId>), Vec<Arc<Frame>>> = HashMap::default();
        let mut python_frames: HashMap<&PythonFrame, Arc<Frame>> = HashMap::default();
        let mut named_stacks = Vec::with_capacity(stacks.len());
        for stack in stacks {
            let mut frames = self.kernel_stack(&stack.kernel);
            let space = stack.space.as_ref().map(|space| space.id);
            let mut python = stack.python.iter().peekable();
            let mut name_python = |frame| python_frames.entry(frame).or_insert_with(|| of_python(frame)).clone();
            for (depth, frame) in stack.user.iter().enumerate() {
                while let Some(frame) = python.next_if(|frame| frame.before <= depth) {
                    frames.push(name_python(frame));
                }
                let in_file = self.files.get(&frame.region).and_then(|file| file.frames.get(&frame.offset));
                let key = (*frame, if in_file.is_some() { None } else { space });
                let calls = shared.entry(key).or_insert_with(|| {
                    let calls = match in_file {
                        Some(calls) => calls.clone(),
                        None => {
                            let jit = space.and_then(|id| jits.get(&id)?.functions.get(&call_address(frame))?.as_ref());
                            vec![outside_files(frame, object_of(frame, objects), jit)]
                        }
                    };
                    calls.into_iter().map(|call| Arc::new(at_return(call, frame))).collect()
                });
                // Whatever is inlined at a probed function's entry has not been called yet.
                let skipped = if depth == 0 && stack.at_entry { calls.len() - 1 } else { 0 };
                frames.extend_from_slice(&calls[skipped..]);
            }
            frames.extend(python.map(name_python));
            named_stacks.push(frames);
        }
        named_stacks
    }

    /// Gathers each file's offsets first, so that its debug information is read only once.
    fn look_up_in_files(&mut self, stacks: &[&RawStack], objects: &Objects) {
        let mut wanted: HashMap<Region, WantedInFile<'_>> = HashMap::default();
        for frame in stacks.iter().flat_map(|stack| &stack.user) {
            if let Some(object) = readable_object_of(frame, objects) {
                let file = wanted.entry(frame.region).or_insert(WantedInFile { object, offsets: HashSet::default() });
                file.offsets.insert(frame.offset);
            }
        }
        let (files, start) = (wanted.len(), Instant::now());
        for (done, (region, WantedInFile { object, offsets })) in wanted.into_iter().enumerate() {
            if self.log.shows_status() && (start.elapsed() > QUICK || object.bytes() > LARGE_TABLES) {
                let name = from_bytes(&object.path);
                self.log.status(&format!("naming frames: file {} of {files}, {}", done + 1, file_name(&name)));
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
                "kernel frames are bare addresses, because /proc/kallsyms shows none; that needs CAP_SYSLOG, \
                 and kernel.kptr_restrict below 2",
            );
        }
        let named =
            |&address: &u64| self.kernel_frames.entry(address).or_insert_with(|| symbols.frame(address).into()).clone();
        let mut frames: Vec<Arc<Frame>> = addresses.iter().map(named).collect();
        frames.drain(..count_tracing_frames(&frames));
        frames
    }

    fn look_up_in_file(&mut self, region: Region, object: &Object, offsets: HashSet<u32>) {
        let Some(image) = &object.image else { return };
        let file = self.files.entry(region).or_default();
        let mut offsets: Vec<u32> = offsets.into_iter().filter(|offset| !file.frames.contains_key(offset)).collect();
        if offsets.is_empty() {
            return;
        }
        offsets.sort_unstable();
        let addresses: Vec<u64> =
            offsets.iter().map(|&offset| image.address_of(offset.into()).unwrap_or(offset.into())).collect();

        // Each step can be slow, and the request to hurry can come during any of them.
        let hurry = || self.hurry.load(Ordering::Relaxed);
        let debug = file.debug.get_or_insert_with(|| {
            let file = if hurry() { None } else { self.debug_files.find(object, image) };
            let supplement =
                if hurry() { None } else { self.debug_files.supplement(object, file.as_ref().unwrap_or(image)) };
            SeparateDebug { file, supplement }
        });
        let module: Arc<str> = from_bytes(&object.path).into();
        let mut calls_by_address = Vec::new();
        if !hurry() {
            match dwarf::calls_at(debug.file.as_ref().unwrap_or(image), debug.supplement.as_ref(), &addresses, hurry) {
                Ok(calls) => calls_by_address = calls,
                // A damaged file has had its warning.
                Err(_) if object.damage.is_some() => {}
                Err(error) => self.log.warn(format!("no lines for {module}: {error:#}")),
            }
        }
        // The addresses that the DWARF was not read for are named by their symbols alone.
        calls_by_address.resize(addresses.len(), Vec::new());

        let build_id = if image.build_id.is_empty() { None } else { Some(hex(&image.build_id).into()) };
        let in_module = Frame { module: Some(module), build_id, ..Frame::default() };
        for ((offset, address), calls) in offsets.into_iter().zip(addresses).zip(calls_by_address) {
            let mut frames = frames_at(address, calls, image, debug.file.as_ref(), &in_module);
            if let Some(Engine::Python(_)) = object.engine {
                mark_interpreter(&mut frames);
            }
            file.frames.insert(offset, frames);
        }
    }
}

/// A frame for each call that is inlined at the address, and then one for the function that they are in.
/// `in_module` has the fields that all frames of the file share.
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
    let symbol = image.symbols.find(address).or_else(|| debug?.symbols.find(address));
    // A symbol has the public name, unless it is that of a compiler's copy, such as f.isra.0.
    if let Some(symbol) = symbol
        && (calls[outermost].function.is_none() || !symbol.name.contains(&b'.'))
    {
        calls[outermost].function = Some(demangle(symbol.name));
    }
    let frames = calls.into_iter().enumerate().map(|(index, Call { function, file, line })| Frame {
        function,
        offset: Some(Hex(address)),
        file,
        line,
        inlined: index < outermost,
        symbol_offset: symbol.map(|symbol| Hex(address - symbol.address)),
        symbol_size: symbol.map(|symbol| Hex(symbol.size)),
        ..in_module.clone()
    });
    frames.collect()
}

fn of_python(frame: &PythonFrame) -> Arc<Frame> {
    let PythonFrame { name, file, line, .. } = frame;
    let function = name.clone().or_else(|| Some("[unknown]".into()));
    Arc::new(Frame { function, file: file.clone(), line: *line, script: Some(Script::Python), ..Frame::default() })
}

/// Python can be linked into a larger program, whose own frames must stay in view.
fn mark_interpreter(frames: &mut [Frame]) {
    let is_its_own = frames.last().is_some_and(|frame| {
        let is_python_itself = frame.module.as_ref().is_some_and(|module| file_name(module).contains("python"));
        is_python_itself || frame.function.as_ref().is_some_and(|name| name.trim_start_matches('_').starts_with("Py"))
    });
    for frame in frames.iter_mut().filter(|_| is_its_own) {
        frame.script = Some(Script::Interpreter);
    }
}

/// Looks up the frames that are in no readable file. Each process's perf map is read only once.
fn look_up_in_jits<'a>(stacks: &[&'a RawStack], objects: &Objects) -> HashMap<SpaceId, JitNames<'a>> {
    let mut jits = HashMap::default();
    for stack in stacks {
        let Some(space) = &stack.space else { continue };
        for frame in &stack.user {
            if readable_object_of(frame, objects).is_none() {
                let jit = jits.entry(space.id).or_insert(JitNames { space, functions: BTreeMap::new() });
                jit.functions.insert(call_address(frame), None);
            }
        }
    }
    for jit in jits.values_mut() {
        perf_map::look_up(jit.space, &mut jit.functions);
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
        // Python's -X perf has one of these for each function that it calls.
        named.script = function.name.starts_with("py::").then_some(Script::Interpreter);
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

//! Tells the frames that a reader is looking for from those of allocators, libraries and start-up
//! code. These are guesses from names and paths, so they choose only what a terminal shows, and
//! change no figure.

use super::{callers, short};
use crate::model::{Frame, FrameKind};
use crate::report::data::Stack;
use crate::runtimes::{self, Author};
use crate::text::file_name;
use std::sync::Arc;

/// From each of these outwards, a stack says only how its thread began.
const STARTERS: [&str; 7] = [
    "_start",
    "__libc_start_main",
    "__libc_start_main_impl",
    "__libc_start_call_main",
    "libc_start_main_stage2",
    "runtime.main",
    "runtime.goexit",
];
/// The same, in whichever namespace.
const STARTER_ENDINGS: [&str; 2] = [
    "execute_native_thread_routine",
    "__rust_begin_short_backtrace",
];
const RUNTIME_FILES: [&str; 8] = [
    "libc.so",
    "libc-2",
    "ld-",
    "libstdc++",
    "libc++",
    "libgcc_s",
    "libpthread",
    "libjemalloc",
];
const STANDARD_NAMESPACES: [&str; 5] = ["std", "__gnu_cxx", "core", "alloc", "hashbrown"];
const STANDARD_SOURCES: [&str; 3] = ["/usr/include/", "/rustc/", "/.cargo/registry/"];
const LIBRARY_DIRECTORIES: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];

/// The likeliest to be the reader's own comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// The program, in a language that has a runtime.
    Application,
    ApplicationLibrary,
    Program,
    Library,
    Kernel,
    Unnamed,
    /// An allocator or its wrapper, an interpreter, or a language's own library.
    Plumbing,
}

fn is_in_runtime(frame: &Frame) -> bool {
    let file = file_name(frame.module.as_deref().unwrap_or_default());
    RUNTIME_FILES.iter().any(|start| file.starts_with(start))
}

fn is_in_system_library(frame: &Frame) -> bool {
    let Some((directory, _)) = frame
        .module
        .as_deref()
        .and_then(|module| module.rsplit_once('/'))
    else {
        return false;
    };
    LIBRARY_DIRECTORIES.contains(&directory) || directory.ends_with("-linux-gnu")
}

fn is_plumbing(frame: &Frame, name: &str) -> bool {
    let path = short::path_of(name);
    let function = path.last().copied().unwrap_or(name).to_lowercase();
    // `xmalloc`, `palloc0` and `AllocSetAlloc` hand on what `allocate_session` asks for.
    let stem = function.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_wrapper = ["alloc", "allocate", "strdup", "strndup", "memdup"]
        .iter()
        .any(|end| stem.ends_with(end))
        || [
            "malloc",
            "calloc",
            "realloc",
            "alloc_",
            "contextalloc",
            "setalloc",
        ]
        .iter()
        .any(|it| stem.contains(it));
    is_wrapper
        || frame.runtime.is_some()
        || frame.is_jit()
        || is_in_runtime(frame)
        || name.starts_with("operator new")
        || name.starts_with("runtime.")
        || (path.len() > 1 && STANDARD_NAMESPACES.contains(&path[0]))
        || frame
            .file
            .as_ref()
            .is_some_and(|file| STANDARD_SOURCES.iter().any(|part| file.contains(part)))
}

pub fn owner(frame: &Frame) -> Owner {
    match runtimes::author(frame) {
        Some(Author::Application) => return Owner::Application,
        Some(Author::Library) => return Owner::ApplicationLibrary,
        None => {}
    }
    match frame.function.as_deref() {
        Some(name) if is_plumbing(frame, name) => Owner::Plumbing,
        None if is_in_runtime(frame) => Owner::Plumbing,
        None => Owner::Unnamed,
        Some(_) if frame.kind == FrameKind::Kernel => Owner::Kernel,
        Some(_) if is_in_system_library(frame) => Owner::Library,
        Some(_) => Owner::Program,
    }
}

fn is_starter(frame: &Frame) -> bool {
    let name = frame.function.as_deref().unwrap_or_default();
    if frame.is_interpreted() {
        return runtimes::begins_thread(frame);
    }
    STARTERS.contains(&name)
        || STARTER_ENDINGS.iter().any(|ending| name.ends_with(ending))
        || (name == "start_thread" && is_in_runtime(frame))
}

/// For a frame that is taken without its stack.
pub fn is_start_up(frame: &Frame) -> bool {
    is_starter(frame)
        || matches!(
            frame.function.as_deref(),
            Some("clone" | "clone3" | "__clone" | "__clone3")
        )
}

/// The frames without those that began the thread.
pub fn without_start_up(stack: &Stack) -> &[Arc<Frame>] {
    let first_starter = stack.frames.iter().position(|frame| is_starter(frame));
    let mut frames = &stack.frames[..first_starter.unwrap_or(stack.frames.len())];
    // Without its debug file, the C library has no names for its own.
    while let [inner @ .., outermost] = frames
        && stack.complete
        && outermost.function.is_none()
        && is_in_runtime(outermost)
    {
        frames = inner;
    }
    if frames.len() > 1 {
        frames
    } else {
        &stack.frames
    }
}

/// The innermost of the frames that are likeliest to be the reader's own. `owner` may remember its
/// answers.
pub fn own_frame(
    stack: &Stack,
    mut owner: impl FnMut(&Arc<Frame>) -> Owner,
) -> Option<&Arc<Frame>> {
    let best = without_start_up(stack)
        .iter()
        .min_by_key(|frame| owner(frame))?;
    if owner(best) == Owner::Plumbing {
        callers(stack).first().or(Some(best))
    } else {
        Some(best)
    }
}

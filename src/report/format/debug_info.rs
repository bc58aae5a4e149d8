//! How to get a line for a frame that has none, by the kind of program that it is in.

use crate::model::{Frame, FrameKind};
use crate::report::{Stack, short};
use crate::text::file_name;

/// Where distributions put their programs and libraries.
const OF_PACKAGES: [&str; 6] = [
    "/usr/bin/",
    "/usr/sbin/",
    "/usr/lib",
    "/bin/",
    "/sbin/",
    "/lib",
];
const OF_RUST: [&str; 5] = [
    "std::rt::",
    "std::sys::",
    "core::ops::",
    "alloc::raw_vec::",
    "__rust_",
];

/// None if the frame has a line, or if nothing would give it one.
pub fn cure(frame: &Frame, stack: &Stack) -> Option<String> {
    if frame.line.is_some() || frame.is_interpreted() || frame.is_jit() {
        return None;
    }
    if frame.kind == FrameKind::Kernel {
        let place = format!("{}+{:#x}", frame.function.as_ref()?, frame.symbol_offset?.0);
        return Some(format!(
            "The kernel's frames have no lines; with its debug package, `faddr2line vmlinux \
             {place}` gives this one."
        ));
    }
    let module = frame.module.as_deref()?;
    let mut names = stack.frames.iter().filter_map(|it| it.function.as_deref());
    let is_rust = names.any(|name| OF_RUST.iter().any(|start| name.contains(start)));
    let cure = if OF_PACKAGES.iter().any(|start| module.starts_with(start)) {
        "install its -dbgsym or -debuginfo package, or set DEBUGINFOD_URLS"
    } else if is_rust {
        "give its debug file with --debug-dir, or build it with debug = \"line-tables-only\""
    } else {
        "give its debug file with --debug-dir, or build it with -g"
    };
    Some(format!(
        "{} has no line, as {} has no debug information; {cure}.",
        short::name(frame),
        file_name(module)
    ))
}

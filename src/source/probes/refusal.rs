//! Why probes would not be safe in a process.

use std::fmt;

/// It is the cause of an error that comes before any breakpoint is placed.
#[derive(Debug)]
pub enum Unprobeable {
    /// It needs ptrace for itself, so nothing would repair a copy of a breakpoint.
    UsesPtrace,
    /// The same, because it cannot be held for this cause.
    NotHeld(String),
    /// The kernel runs the file's instruction in a breakpoint's place, and would so undo half of
    /// what something else has written over the start of this function.
    Hooked(String),
    /// The kernel would wait for this other process, and keep all processes from forking meanwhile.
    StuckNeighbour(i32),
}

impl fmt::Display for Unprobeable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UsesPtrace => write!(f, "it uses ptrace itself, so use --in-process"),
            Self::NotHeld(cause) => write!(f, "{cause}"),
            Self::Hooked(function) => write!(
                f,
                "something has changed the first instructions of {function}, as a library that \
                 hooks it does, and a probe there would crash it; try `malloc-stacks --source \
                 faults`"
            ),
            Self::StuckNeighbour(pid) => write!(
                f,
                "process {pid} may have the same file mapped, and a thread that is stuck in the \
                 kernel has locked its memory map; use --in-process, which does not wait for that"
            ),
        }
    }
}

impl std::error::Error for Unprobeable {}

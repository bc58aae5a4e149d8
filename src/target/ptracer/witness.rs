//! What the ptracer tells a tool that has no BPF to hear it from.

use crate::arch::{Cursor, Registers};
use crate::target::Memory;
use serde::{Deserialize, Serialize};

/// How much it tells of a process. Each includes those before it.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Witness {
    #[default]
    Nothing,
    /// Forks, execs and exits, and the libraries that a program starts with.
    Lineage,
    /// Later libraries, and code that is made writable. A thread then stops at each system call.
    Code,
    /// Every change of its mappings.
    Mappings,
}

/// No thread waits for the tool to take one of these, and none is ever left out.
#[derive(Serialize, Deserialize)]
pub enum Lineage {
    Forked {
        parent: i32,
        child: i32,
        shares_memory: bool,
        is_held: bool,
    },
    Executed {
        pid: i32,
        by_other_thread: bool,
    },
    /// The status is as `wait` gives it.
    Exited {
        pid: i32,
        status: i32,
    },
}

/// A system call that changes a process's mappings.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct MappingCall {
    pub number: i64,
    pub arguments: [u64; 6],
    /// None if the call is about to be made.
    pub result: Option<i64>,
    pub cursor: Cursor,
}

impl MappingCall {
    /// For a thread that has stopped at a system call. None unless the tool is to hear of that.
    pub(super) fn of(registers: &Registers, arguments: [u64; 6], witness: Witness) -> Option<Self> {
        let call = Self {
            number: registers.syscall()?,
            arguments,
            result: (!registers.is_entering_syscall()).then(|| registers.result()),
            cursor: registers.cursor(),
        };
        let least = match call.number {
            _ if call.maps_code_of_file() || call.unprotects() => Witness::Code,
            // Another thread can be given the addresses before this one is back from the call.
            libc::SYS_munmap | libc::SYS_mremap => Witness::Mappings,
            libc::SYS_mmap | libc::SYS_brk if call.result.is_some() => Witness::Mappings,
            _ => return None,
        };
        (witness >= least).then_some(call)
    }

    pub fn has_succeeded(&self) -> bool {
        self.result.is_some_and(|result| result >= 0)
    }

    pub fn is_anonymous(&self) -> bool {
        self.arguments[3] & libc::MAP_ANONYMOUS as u64 != 0
    }

    pub fn maps_code_of_file(&self) -> bool {
        self.number == libc::SYS_mmap && self.has_given(libc::PROT_EXEC) && !self.is_anonymous()
    }

    pub fn unprotects(&self) -> bool {
        self.number == libc::SYS_mprotect && self.has_given(libc::PROT_WRITE)
    }

    fn has_given(&self, protection: i32) -> bool {
        self.has_succeeded() && self.arguments[2] & protection as u64 != 0
    }
}

/// For a thread that has stopped at this event, having just started a thread or a process.
pub(super) fn clone_flags(tid: i32, registers: &Registers, event: i32) -> i32 {
    let [first, ..] = registers.syscall_arguments();
    let in_memory = || Some(Memory::of(tid).ok()?.words(first, 1).ok()?[0]);
    let flags = match registers.syscall() {
        Some(libc::SYS_clone) => Some(first),
        Some(libc::SYS_clone3) => in_memory(),
        _ => None,
    };
    // Where they cannot be read, the event says what they usually are.
    match (flags, event) {
        (Some(flags), _) => flags as i32,
        (None, libc::PTRACE_EVENT_CLONE) => libc::CLONE_VM | libc::CLONE_THREAD,
        (None, libc::PTRACE_EVENT_VFORK) => libc::CLONE_VM,
        (None, _) => 0,
    }
}

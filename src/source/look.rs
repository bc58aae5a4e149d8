//! One look at a process's code, and what it finds.

use crate::files::KeptFile;
use crate::model::Process;
use crate::objects::Object;
use crate::target::ptracer::Failure;
use crate::target::{self, MapUse, Mapping, ProgramId};
use std::ops::Range;
use std::sync::Arc;

pub struct Look<'a> {
    pub process: &'a Process,
    /// One of its live threads.
    pub tid: i32,
    /// Whether it waits for the tool, so that no call is missed meanwhile.
    pub held: bool,
    /// Whether every allocator call since its exec has been seen.
    pub is_traced_from_start: bool,
    /// What it ran before its mappings were read.
    pub program: ProgramId,
}

impl Look<'_> {
    /// Whether the thread has ended or the program been replaced since the look began, as by an
    /// exec. If so, what the look did not find may be there all the same.
    pub fn was_cut(&self) -> bool {
        // The kernel notes where a program's code is only at the end of the exec.
        let is_in_exec = || target::stat(self.tid).is_none_or(|stat| stat.startcode == 0);
        !target::is_alive(self.tid) || is_in_exec() || self.has_new_program()
    }

    /// Whether `error` may have come of that alone.
    pub fn was_cut_with(&self, error: &anyhow::Error) -> bool {
        // A thread that calls exec takes over the first one's id some time before the process has
        // its new program. In between, only the error tells.
        target::has_lost_thread(error)
            || matches!(error.downcast_ref(), Some(Failure::Executed))
            || self.was_cut()
    }

    /// If so, a notice of the exec is on its way.
    pub fn has_new_program(&self) -> bool {
        // Reading a stuck process would never end, and such a one cannot finish an exec either.
        target::check_map_lock(self.tid, MapUse::Read).is_ok()
            && ProgramId::of(self.process.pid) != self.program
    }
}

/// A process's mapping of a file's code.
pub struct Mapped<'a> {
    pub object: Arc<Object>,
    pub file: KeptFile,
    pub mapping: &'a Mapping,
    /// As against a library.
    pub is_program: bool,
}

impl Mapped<'_> {
    /// The address at which the file would begin, if all of it were mapped as this code is.
    pub fn start(&self) -> u64 {
        self.mapping.range.start.wrapping_sub(self.mapping.offset)
    }
}

/// Code that a process has copied to other memory, as for huge pages.
pub struct Moved {
    pub object: Arc<Object>,
    /// Of the code that was copied, in its file.
    pub offsets: Range<u64>,
    /// The address at which the file would begin.
    pub start: u64,
}

impl Moved {
    pub fn has_probed_code(&self) -> bool {
        let mut probes = self.object.plan.probes.iter();
        probes.any(|probe| self.offsets.contains(&probe.offset))
    }
}

/// What a look has found that is new.
#[derive(Default)]
pub struct NewCode<'a> {
    pub mapped: Vec<Mapped<'a>>,
    pub moved: Vec<Moved>,
}

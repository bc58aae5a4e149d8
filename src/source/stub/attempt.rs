//! What one attempt to put stubs into a process has done so far, so that it can be taken back if a
//! later step fails.

use super::restore::{find_stubs, undo};
use crate::bpf::StubHeader;
use crate::source::look::Look;
use crate::target::ptracer::{Boot, Edit, Errand, Ptracer};
use crate::target::{self, Mapping, Memory, ProgramId};
use anyhow::{Result, ensure};
use foldhash::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

pub struct Attempt {
    pub pid: i32,
    pub program: ProgramId,
    /// How each new stub was mapped.
    pub mapped: Vec<Boot>,
    /// The files of those, by address, if the ptracer has lent them.
    pub files: HashMap<u64, File>,
    /// The inodes of the stubs that have got a probe.
    pub probed: Vec<u64>,
    /// Those that another tool uses in a relative of the process. At its end, it undoes every jump
    /// to them.
    pub taken: Vec<u64>,
    /// The process has this tool's probes on its allocators, and the stub takes over from them.
    pub has_probes: bool,
    pub is_traced_from_start: bool,
}

impl Attempt {
    pub fn new(look: &Look<'_>, has_probes: bool) -> Self {
        Self {
            pid: look.process.pid,
            program: look.program,
            is_traced_from_start: look.is_traced_from_start,
            mapped: Vec::new(),
            files: HashMap::default(),
            probed: Vec::new(),
            taken: Vec::new(),
            has_probes,
        }
    }

    /// The way to open the file of a stub.
    pub fn file_of(&self, tid: i32, stub: &Mapping) -> PathBuf {
        match self.files.get(&stub.range.start) {
            Some(file) => format!("/proc/self/fd/{}", file.as_raw_fd()).into(),
            None => target::mapped_path(tid, &stub.range),
        }
    }

    /// Unmaps the new stubs. An exec or an exit has done that already.
    pub fn take_back(&self, ptracer: &Ptracer) -> Result<()> {
        let Some(tid) = target::live_thread(self.pid, 0).filter(|_| !self.mapped.is_empty()) else {
            return Ok(());
        };
        let unmapped = self.unmap(tid, ptracer);
        let is_in_exec = unmapped.as_ref().is_err_and(target::has_lost_thread);
        if ProgramId::of(self.pid) == self.program && !is_in_exec {
            unmapped
        } else {
            Ok(())
        }
    }

    fn unmap(&self, tid: i32, ptracer: &Ptracer) -> Result<()> {
        let memory = Memory::writable(tid)?;
        let mut mappings = target::mappings(tid)?;
        ensure!(
            ProgramId::of(self.pid) == self.program,
            "it has called exec"
        );
        let boot_of = |mapping: &Mapping| {
            self.mapped
                .iter()
                .find(|boot| boot.place.address == mapping.range.start)
        };
        mappings.retain(|mapping| mapping.is_stub() && boot_of(mapping).is_some());
        let stubs = find_stubs(&memory, &mappings);
        let had_jumps = undo(ptracer, self.pid, &stubs.iter().collect::<Vec<_>>())?.is_some();
        ensure!(!had_jumps, "a thread may be inside it");

        for mapping in &mappings {
            self.spoil(tid, mapping, ptracer)?;
        }
        let data_alone = self.mapped.iter().filter(|it| it.place.code_bytes == 0);
        for boot in mappings.iter().filter_map(boot_of).chain(data_alone) {
            ptracer.run_routine(
                self.pid,
                Boot {
                    errand: Errand::Unmap,
                    stubs: Vec::new(),
                    ..boot.clone()
                },
            )?;
        }
        Ok(())
    }

    /// Keeps any tool from using the stub. If the ptracer is killed, the thread unmaps it by
    /// itself, at whatever time it runs.
    fn spoil(&self, tid: i32, mapping: &Mapping, ptracer: &Ptracer) -> Result<()> {
        let path = self.file_of(tid, mapping);
        if path.metadata()?.len() == 0 {
            return Ok(File::options().write(true).open(path)?.set_len(1)?);
        }
        let blank = Edit {
            address: mapping.range.start + StubHeader::OFFSET,
            old: Vec::new(),
            new: vec![0; 8],
            is_optional: false,
        };
        // The header is read-only, and some kernels let only a process's tracer override that. The
        // ptracer comes second because it needs a pause, which a frozen process does not allow.
        let written = Memory::writable(tid)?.write(blank.address, &blank.new);
        if written.is_err() {
            ptracer.edit_program(self.pid, self.program, vec![blank])?;
        }
        Ok(())
    }
}

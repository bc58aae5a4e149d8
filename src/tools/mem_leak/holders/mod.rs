//! Finds who holds a process's heap, for `--explain` and for `--holders`, within the memory that
//! can be spared.

mod of_trace;
mod work;

pub use of_trace::of_paused;
pub use work::Work;

use crate::analysis::classes::Classes;
use crate::analysis::heaps::Heaps;
use crate::analysis::holders::{
    self, Doubt, Files, Found, Modules, Reading, Running, Threads, TooLarge,
};
use crate::files::Root;
use crate::image::ProcessImage;
use crate::limits::Limits;
use crate::log::Log;
use crate::objects::symbols::DebugFiles;
use crate::target;
use crate::text::human_bytes;
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use std::sync::Arc;

/// A heap that has changed too much while it was read does not add up, and is read again.
const TRIES: usize = 3;

#[derive(Clone)]
pub struct Settings {
    pub limits: Limits,
    pub debug_dirs: Vec<PathBuf>,
    pub log: Log,
}

impl Settings {
    /// What may be taken now. The target may still be growing, and needs its share of what is left.
    pub fn memory(&self) -> u64 {
        self.limits.memory.min(target::spare_memory() / 2)
    }
}

pub struct Finder<'a> {
    pub process: &'a dyn ProcessImage,
    pub classes: Classes<'a>,
    settings: Settings,
    files: Files,
    pub memory: u64,
}

impl<'a> Finder<'a> {
    /// `root` is the process's own.
    pub fn new(
        process: &'a dyn ProcessImage,
        root: Option<Root>,
        settings: Settings,
    ) -> Result<Self> {
        let mappings = process
            .plain_mappings()
            .context("cannot read its mappings")?;
        let memory = settings.memory();
        Ok(Self {
            process,
            classes: Classes::new(process, &mappings),
            files: Files {
                debug_files: DebugFiles::new(&settings.debug_dirs, settings.log.clone()),
                root: root.map(Arc::new),
                budget: Limits {
                    memory,
                    ..settings.limits
                }
                .file_bytes(),
            },
            settings,
            memory,
        })
    }

    pub fn list_heaps(&self, is_running: bool) -> Result<Heaps> {
        let most_blocks = holders::most_blocks(self.memory);
        for _ in 1..TRIES {
            let heaps = Heaps::list(self.process, most_blocks)?;
            if !(is_running && heaps.is_torn()) {
                return Ok(heaps);
            }
        }
        Heaps::list(self.process, most_blocks)
    }

    pub fn modules(&mut self, threads: &Threads) -> Result<Modules> {
        let mappings = self.process.plain_mappings()?;
        Ok(Modules::of(
            self.process,
            &mappings,
            threads,
            &mut self.files,
        ))
    }

    /// This and `list_heaps` are all that a process has to stand still for, if it is to give one still picture.
    pub fn read(
        &mut self,
        heaps: Heaps,
        threads: Threads,
        modules: Modules,
        running: Option<&dyn Running>,
    ) -> Result<Reading<'a>> {
        ensure!(
            heaps.split().next().is_some(),
            "it has no heap that can be read"
        );
        let classes = &mut self.classes;
        Reading::take(
            self.process,
            heaps,
            threads,
            running,
            classes,
            modules,
            self.memory,
        )
    }

    /// Also returns the warning that is due, if any is. One is if there is no answer.
    pub fn finish(
        mut self,
        pid: i32,
        reading: Result<Reading<'_>>,
        running: Option<&mut dyn Running>,
    ) -> (Option<Found>, Option<String>) {
        let found = reading.and_then(|it| it.finish(running, &self.classes, &mut self.files));
        let warning = match &found {
            Ok(Found { doubt: None, .. }) => None,
            Ok(Found {
                doubt: Some(doubt), ..
            }) => Some(format!(
                "nothing was seen to point to some blocks of process {pid}, but they are not \
                 called lost, because {}",
                reason(*doubt)
            )),
            Err(error) => Some(format!(
                "cannot say who holds the heap of process {pid}: {error:#}{}",
                self.cure(error)
            )),
        };
        (found.ok(), warning)
    }

    fn cure(&self, error: &anyhow::Error) -> String {
        let size = human_bytes(self.memory);
        if !error.is::<TooLarge>() {
            String::new()
        } else if self.memory == self.settings.limits.memory {
            format!(" for {size}; raise --max-memory")
        } else {
            format!(
                " for {size}, which is half of what the machine or the tool's cgroup has left; \
                 run the tool in another cgroup, or explain a core on another machine"
            )
        }
    }
}

fn reason(doubt: Doubt) -> &'static str {
    match doubt {
        Doubt::HiddenPages => "some pages that may hold pointers are in swap, or cannot be read",
        Doubt::UnseenRegisters => {
            "the registers of some threads could not be seen; that takes ptrace"
        }
        Doubt::Unsettled => {
            "the process kept moving its pointers; --explain --pause gives one still picture"
        }
    }
}

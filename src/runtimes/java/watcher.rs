//! Tells BPF of each JVM's structures as soon as they can be known, and names its frames.

use super::layout::layout_of;
use super::methods::Methods;
use super::tables::{Exports, Tables};
use super::{Build, NAME};
use crate::bpf::Program;
use crate::bpf::types::{generating_runtime, java_layout};
use crate::image;
use crate::log::Log;
use crate::model::{RuntimeInUse, SpaceId};
use crate::runtimes::{Excerpts, GeneratedFrame, Loaded, Source, Watcher, generated};
use crate::target::Memory;
use anyhow::Result;
use foldhash::HashMap;
use std::rc::Rc;

const LAYOUTS: &str = "java_layouts";
/// How often to try for the tables. A program that links the JVM has all of its libraries mapped
/// before any is initialised.
const MOST_TRIES: u32 = 8;

/// Memory whose reader gives up if the process keeps its mappings locked.
struct Guarded(Memory);

impl image::Memory for Guarded {
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        self.0.read(address, bytes).map_or(0, |()| bytes.len())
    }
}

/// A JVM's library, in a process.
struct Library {
    pid: i32,
    exports: Exports,
    bias: u64,
    memory: Guarded,
}

enum Jvm {
    /// Its tables are read once both the library and the cue have been seen.
    Awaited {
        library: Option<Library>,
        has_cue: bool,
        tries: u32,
    },
    Known(Box<Methods>),
    Unknown,
}

pub struct JavaWatcher {
    jvms: HashMap<SpaceId, Jvm>,
    program: Rc<Program>,
    log: Log,
}

impl JavaWatcher {
    pub fn new(program: Rc<Program>, log: Log) -> Self {
        Self {
            jvms: HashMap::default(),
            program,
            log,
        }
    }

    /// Moves a JVM on from being awaited, if it can.
    fn try_to_enter(&self, space: SpaceId, jvm: Jvm) -> Jvm {
        let Jvm::Awaited {
            library: Some(library),
            has_cue: true,
            tries,
        } = jvm
        else {
            return jvm;
        };
        let tables = Tables::read(&library.memory, &library.exports, library.bias);
        if tables.is_err() && tries + 1 < MOST_TRIES && library.exports.has_any() {
            return Jvm::Awaited {
                library: Some(library),
                has_cue: true,
                tries: tries + 1,
            };
        }
        match tables.and_then(|tables| self.enter(space, &tables)) {
            Ok(layout) => Jvm::Known(Box::new(Methods::new(layout, Box::new(library.memory)))),
            Err(error) => {
                self.log.warn(format!(
                    "the JVM in process {} has no Java frames, because {error:#}",
                    library.pid
                ));
                Jvm::Unknown
            }
        }
    }

    fn enter(&self, space: SpaceId, tables: &Tables) -> Result<java_layout> {
        let layout = layout_of(tables)?;
        self.program.map(LAYOUTS)?.set(&space, &layout)?;
        generated::enable(&self.program)?;
        Ok(layout)
    }
}

impl Watcher for JavaWatcher {
    fn attach(&mut self, loaded: &Loaded<'_>) -> Option<RuntimeInUse> {
        let space = loaded.process.space.id;
        let build = loaded.object.runtime.as_ref()?;
        let build = build.details.downcast_ref::<Build>()?;
        let mut jvm = self.jvms.remove(&space).unwrap_or(Jvm::Awaited {
            library: None,
            has_cue: false,
            tries: 0,
        });
        if let Jvm::Awaited {
            library, has_cue, ..
        } = &mut jvm
        {
            *has_cue |= build.is_cue;
            if let Some(exports) = &build.exports
                && let Ok(memory) = Memory::of(loaded.tid)
            {
                *library = Some(Library {
                    pid: loaded.process.pid,
                    exports: exports.clone(),
                    bias: loaded.bias,
                    memory: Guarded(memory),
                });
            }
        }
        let jvm = self.try_to_enter(space, jvm);
        self.jvms.insert(space, jvm);
        Some(RuntimeInUse {
            name: NAME,
            shows_every_frame: self.has_generated_code(space),
            has_pools: false,
        })
    }

    fn has_generated_code(&self, space: SpaceId) -> bool {
        matches!(self.jvms.get(&space), Some(Jvm::Known(_)))
    }

    fn name_generated(
        &mut self,
        space: SpaceId,
        frame: &GeneratedFrame,
        excerpts: &Excerpts,
    ) -> Vec<Source> {
        match self.jvms.get_mut(&space) {
            Some(Jvm::Known(methods)) if frame.runtime == generating_runtime::RUNTIME_JAVA => {
                methods.name(frame, excerpts).into_iter().collect()
            }
            _ => Vec::new(),
        }
    }

    fn forget(&mut self, space: SpaceId) {
        if let Some(Jvm::Known(_)) = self.jvms.remove(&space)
            && let Ok(layouts) = self.program.map::<SpaceId, java_layout>(LAYOUTS)
        {
            layouts.take(&space);
        }
    }

    fn tidy(&mut self) -> Result<()> {
        for (space, jvm) in std::mem::take(&mut self.jvms) {
            let jvm = self.try_to_enter(space, jvm);
            self.jvms.insert(space, jvm);
        }
        Ok(())
    }
}

//! Tells BPF the layout of each process's V8, and names the frames that come back.

use super::names::{Namer, Scripts, Sources};
use super::{Build, Known, NAME};
use crate::bpf::Program;
use crate::bpf::types::{generating_runtime, v8_layout};
use crate::log::Log;
use crate::model::{RuntimeInUse, SpaceId};
use crate::runtimes::{Excerpts, GeneratedFrame, Loaded, Source, Watcher, generated};
use crate::target::Memory;
use crate::text::from_bytes;
use anyhow::Result;
use foldhash::HashMap;
use std::rc::Rc;
use std::sync::Arc;

const LAYOUTS: &str = "v8_layouts";

// SAFETY: a C struct of integers, valid for any bits.
unsafe impl plain::Plain for v8_layout {}

/// A process's mapping of node's file.
struct Mapped {
    build: Arc<Known>,
    pid: i32,
    bias: u64,
}

impl Sources for Mapped {
    fn read(&self, address: u64, bytes: u64, start: Option<&[u8]>) -> Option<Vec<u8>> {
        // node's own scripts are in its file, in pages that the process seldom has resident.
        let Known { file, segments, .. } = &*self.build;
        if let Some(whole) = segments.read(file, address.wrapping_sub(self.bias), bytes) {
            return Some(whole);
        }
        let start = start?;
        let memory = Memory::of(self.pid).ok()?;
        let mut whole = vec![0; bytes as usize];
        memory.read(address, &mut whole).ok()?;
        // A source this long does not move, but it can be freed, even during the read.
        (whole.starts_with(start) && memory.has(address, start)).then_some(whole)
    }
}

pub struct NodeWatcher {
    spaces: HashMap<SpaceId, (Mapped, Scripts)>,
    program: Rc<Program>,
    log: Log,
}

impl NodeWatcher {
    pub fn new(program: Rc<Program>, log: Log) -> Self {
        Self {
            spaces: HashMap::default(),
            program,
            log,
        }
    }

    fn enter(&mut self, loaded: &Loaded<'_>, build: &Arc<Known>) -> Result<()> {
        let space = loaded.process.space.id;
        self.program
            .map(LAYOUTS)?
            .set(&space, &build.layout.for_bpf)?;
        let mapped = Mapped {
            build: build.clone(),
            pid: loaded.process.pid,
            bias: loaded.bias,
        };
        self.spaces.insert(space, (mapped, Scripts::default()));
        generated::enable(&self.program)
    }
}

impl Watcher for NodeWatcher {
    fn attach(&mut self, loaded: &Loaded<'_>) -> Option<RuntimeInUse> {
        // V8 maps a part of the file a second time, beside the code that it compiles.
        if self.spaces.contains_key(&loaded.process.space.id) {
            return None;
        }
        let details = &loaded.object.runtime.as_ref()?.details;
        let outcome = match details.downcast_ref::<Build>()? {
            Ok(build) => self.enter(loaded, build).map_err(|it| format!("{it:#}")),
            Err(reason) => Err(reason.clone()),
        };
        if let Err(reason) = &outcome {
            self.log.warn(format!(
                "the node in {} has no JavaScript frames, because {reason}",
                from_bytes(&loaded.object.path)
            ));
        }
        Some(RuntimeInUse {
            name: NAME,
            shows_every_frame: outcome.is_ok(),
            has_pools: false,
        })
    }

    fn has_generated_code(&self, space: SpaceId) -> bool {
        self.spaces.contains_key(&space)
    }

    fn name_generated(
        &mut self,
        space: SpaceId,
        frame: &GeneratedFrame,
        excerpts: &Excerpts,
    ) -> Vec<Source> {
        let is_own = frame.runtime == generating_runtime::RUNTIME_V8;
        let Some((mapped, scripts)) = self.spaces.get_mut(&space).filter(|_| is_own) else {
            return Vec::new();
        };
        let mut namer = Namer {
            excerpts,
            scripts,
            sources: mapped,
            bytecode_sizes: &mapped.build.layout.bytecode_sizes,
        };
        namer.name(frame)
    }

    fn forget(&mut self, space: SpaceId) {
        if self.spaces.remove(&space).is_some()
            && let Ok(layouts) = self.program.map::<SpaceId, v8_layout>(LAYOUTS)
        {
            layouts.take(&space);
        }
    }
}

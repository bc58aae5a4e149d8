//! Every runtime's watcher in one trace.

use super::generated::{Generated, Source};
use super::{FrameReader, Loaded, RUNTIMES, Watcher};
use crate::bpf::{Program, StackHead};
use crate::log::Log;
use crate::model::{InterpretedFrame, RuntimeInUse, SpaceId};
use anyhow::Result;
use std::rc::Rc;
use std::sync::Arc;

pub struct Watchers {
    /// Each with its runtime's name.
    watchers: Vec<(&'static str, Box<dyn Watcher>)>,
    generated: Generated,
    program: Rc<Program>,
}

impl Watchers {
    pub fn new(program: &Rc<Program>, log: &Log) -> Self {
        let watchers = RUNTIMES
            .iter()
            .map(|runtime| (runtime.name(), runtime.watcher(program, log)));
        Self {
            watchers: watchers.collect(),
            generated: Generated::default(),
            program: program.clone(),
        }
    }

    pub fn attach(&mut self, loaded: &Loaded<'_>) -> Option<RuntimeInUse> {
        let build = loaded.object.runtime.as_ref()?;
        let mut watchers = self.watchers.iter_mut();
        let (_, watcher) = watchers.find(|(name, _)| *name == build.name)?;
        watcher.attach(loaded)
    }

    fn each(&mut self) -> impl Iterator<Item = &mut Box<dyn Watcher>> {
        self.watchers.iter_mut().map(|(_, watcher)| watcher)
    }

    /// A record that may be from a runtime's BPF code.
    pub fn take(&mut self, record: &[u8]) {
        if !self.generated.take(record) {
            self.each().for_each(|watcher| watcher.take(record));
        }
    }

    pub fn take_frame_readers(&mut self) -> Vec<(SpaceId, Arc<dyn FrameReader>)> {
        self.each().flat_map(|it| it.take_frame_readers()).collect()
    }

    pub fn has_generated_code(&self, space: SpaceId) -> bool {
        let mut watchers = self.watchers.iter();
        watchers.any(|(_, watcher)| watcher.has_generated_code(space))
    }

    /// The frames that have come for this stack, one runtime's after another's. `depths` has the
    /// stack pointer of each of the machine's frames, innermost first. `from_outside` is what a
    /// `FrameReader` has found.
    pub fn finish(
        &mut self,
        head: &StackHead,
        depths: &[u64],
        from_outside: Vec<InterpretedFrame>,
    ) -> Vec<InterpretedFrame> {
        let mut frames = self.name_generated(head, depths);
        frames.extend(from_outside);
        frames.extend(self.each().flat_map(|watcher| watcher.finish(head, depths)));
        frames
    }

    fn name_generated(&mut self, head: &StackHead, depths: &[u64]) -> Vec<InterpretedFrame> {
        let Some((frames, excerpts)) = self.generated.finish(head) else {
            return Vec::new();
        };
        let mut before = 0;
        let mut named = Vec::new();
        for frame in &frames {
            before = place_of(frame.sp, depths, before);
            for (runtime, watcher) in &mut self.watchers {
                let calls = watcher.name_generated(head.space, frame, excerpts);
                for Source { name, file, line } in calls {
                    named.push(InterpretedFrame {
                        runtime,
                        name,
                        file,
                        line,
                        before,
                    });
                }
            }
        }
        named
    }

    /// No event will name the space again.
    pub fn forget(&mut self, space: SpaceId) {
        self.generated.forget(space);
        self.each().for_each(|watcher| watcher.forget(space));
    }

    /// Call it about once a second, when every record until then has been taken.
    pub fn tidy(&mut self) -> Result<()> {
        self.generated.tidy(&self.program)?;
        self.each().try_for_each(|watcher| watcher.tidy())
    }
}

/// The index of the machine's frame that has this stack pointer, which is not below `from`. On
/// arm64 a function that has no frame yet shares its caller's, so it is the last of those.
fn place_of(sp: u64, depths: &[u64], from: usize) -> usize {
    let rest = depths.get(from..).unwrap_or_default();
    let Some(first) = rest.iter().position(|&depth| depth == sp) else {
        return from;
    };
    let sharing = rest[first..].iter().take_while(|&&depth| depth == sp);
    from + first + sharing.count() - 1
}

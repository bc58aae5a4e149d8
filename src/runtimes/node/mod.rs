//! node, whose JavaScript frames `bpf/v8.h` reads from V8's own objects.

mod advice;
mod constants;
mod heap;
mod layout;
mod maglev;
mod names;
mod positions;
mod text;
mod watcher;

use super::{Area, Author, Runtime, Situation, Subject, Survey, Watcher};
use crate::bpf::Program;
use crate::files::KeptFile;
use crate::image::WordReader;
use crate::log::Log;
use crate::model::{Advice, Frame, PartKind, RuntimeInUse};
use crate::objects::elf::Image;
use anyhow::{Result, bail};
use constants::{Constants, Segments};
use layout::Layout;
use std::any::Any;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

const NAME: &str = "node";
const SHORTFALL: &str = "a node whose records memtap cannot read names its JavaScript frames only \
                         if it is started with --perf-basic-prof --interpreted-frames-native-stack";
const YOUNG_GENERATION: &str = "node's young generation";
/// Where distributions keep the scripts that node's own build has in it, and their packages.
const LIBRARY_PATHS: [&str; 2] = ["/node_modules/", "/usr/share/nodejs/"];

/// A build whose V8 can be read.
struct Known {
    layout: Layout,
    file: KeptFile,
    segments: Segments,
}

/// The error says why it cannot.
type Build = Result<Arc<Known>, String>;

fn read_known(image: &Image) -> Result<Arc<Known>> {
    let constants = Constants::of(image)?;
    Ok(Arc::new(Known {
        layout: layout::layout_of(image, &constants)?,
        file: image.file.try_clone()?,
        segments: constants.segments,
    }))
}

pub struct Node;

impl Runtime for Node {
    fn name(&self) -> &'static str {
        NAME
    }

    fn symbol(&self) -> &'static [u8] {
        b"_ZN4node5StartEiPPc"
    }

    fn read_build(&self, image: &Image) -> Box<dyn Any + Send + Sync> {
        let build: Build = read_known(image).map_err(|error| format!("{error:#}"));
        Box::new(build)
    }

    fn generated_code(&self, image: &Image) -> Vec<Range<u64>> {
        layout::builtins(image).into_iter().collect()
    }

    fn watcher(&self, program: &Rc<Program>, log: &Log) -> Box<dyn Watcher> {
        Box::new(watcher::NodeWatcher::new(program.clone(), log.clone()))
    }

    fn author(&self, frame: &Frame) -> Option<Author> {
        if frame.runtime.as_deref() != Some(NAME) {
            return None;
        }
        let is_application = frame.file.as_deref().is_some_and(|file| {
            !file.starts_with("node:") && !LIBRARY_PATHS.iter().any(|part| file.contains(part))
        });
        Some(if is_application {
            Author::Application
        } else {
            Author::Library
        })
    }

    fn shortfall(&self, started: &RuntimeInUse, frames: &[Arc<Frame>]) -> Option<&'static str> {
        if started.shows_every_frame {
            return None;
        }
        let mut names = frames.iter().filter_map(|frame| frame.function.as_deref());
        let runs_javascript = names.any(|name| name.starts_with("v8::internal::Execution::"));
        // Every function that is interpreted has the same native frame.
        let lacks_name = |frame: &Arc<Frame>| match &frame.function {
            Some(name) => name.ends_with("InterpreterEntryTrampoline"),
            None => frame.module.is_none(),
        };
        let has_map = frames.iter().any(|frame| frame.is_jit());
        (frames.iter().any(lacks_name) || (runs_javascript && !has_map)).then_some(SHORTFALL)
    }

    fn survey(&self, subject: &Subject<'_>, survey: &mut Survey) -> Result<()> {
        let layout = match subject.build.downcast_ref::<Build>() {
            Some(Ok(known)) => &known.layout,
            Some(Err(reason)) => bail!("its JavaScript heap is not told apart, because {reason}"),
            None => return Ok(()),
        };
        survey.version = Some(layout.node.to_string());
        let memory = &mut WordReader::of(subject.process)?;
        let heap = heap::find(subject.mappings, &layout.page, memory);
        survey.areas = vec![
            Area::new(PartKind::RuntimeHeap, NAME, heap.old),
            Area::new(PartKind::RuntimeHeap, YOUNG_GENERATION, heap.young),
            Area::new(PartKind::CompiledCode, NAME, heap.code),
        ];
        Ok(())
    }

    fn advice(&self, situation: &Situation<'_>) -> Option<Advice> {
        advice::advice(situation)
    }
}

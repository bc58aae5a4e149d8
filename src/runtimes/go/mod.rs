//! Go. Its files have their own table of functions, and its runtime keeps a profile of its heap.

mod advice;
mod author;
mod blocks;
mod build;
mod goroutines;
mod profile;
mod rows;
mod rules;
mod spans;
mod survey;
mod table;
mod types;
mod variables;

use super::{Author, HeapProfile, Loaded, Runtime, Situation, Subject, Survey, Watcher};
use crate::arch::Rule;
use crate::bpf::Program;
use crate::log::Log;
use crate::model::{Advice, Frame, RuntimeInUse};
use crate::objects::elf::Image;
use crate::objects::symbols::Call;
use crate::objects::{CodeTables, Object};
use crate::text::from_bytes;
use anyhow::{Context, Result, anyhow};
use build::{Build, Layout};
use profile::Profile;
use std::any::Any;
use std::ops::Range;
use std::rc::Rc;
use variables::Variables;

pub struct Go;

impl Runtime for Go {
    fn name(&self) -> &'static str {
        "go"
    }

    fn symbol(&self) -> &'static [u8] {
        b"runtime.main"
    }

    fn is_in_stripped(&self, image: &Image) -> bool {
        build::is_go(image)
    }

    fn read_build(&self, image: &Image) -> Box<dyn Any + Send + Sync> {
        Box::new(Build::read(image))
    }

    fn code_tables(&self, build: &dyn Any) -> Option<Box<dyn CodeTables>> {
        Some(Box::new(layout_of(build)?.clone()))
    }

    fn heap_profile(&self, object: &Object, bias: u64) -> Option<Result<Box<dyn HeapProfile>>> {
        let build: &Build = object.runtime.as_ref()?.details.downcast_ref()?;
        let layout = match &build.layout {
            Ok(layout) if layout.is_plugin => return None,
            Ok(layout) => layout,
            Err(cause) => return Some(Err(anyhow!("Go's heap is not watched: {cause}"))),
        };
        let image = object.image.as_ref()?;
        let table = layout.table(image);
        let variables = Variables::new(&table, layout, image, bias);
        let profile = Profile::find(&variables, layout, bias);
        let profile = profile.context("Go's heap is not watched");
        Some(profile.map(|it| Box::new(it) as _))
    }

    fn watcher(&self, _program: &Rc<Program>, log: &Log) -> Box<dyn Watcher> {
        Box::new(VersionWatcher(log.clone()))
    }

    fn survey(&self, subject: &Subject<'_>, survey: &mut Survey) -> Result<()> {
        survey::survey(subject, survey)
    }

    fn advice(&self, situation: &Situation<'_>) -> Option<Advice> {
        advice::advice(situation)
    }

    fn author(&self, frame: &Frame) -> Option<Author> {
        author::of(frame.function.as_deref()?, frame.file.as_deref()?)
    }
}

fn layout_of(build: &dyn Any) -> Option<&Layout> {
    build.downcast_ref::<Build>()?.layout.as_ref().ok()
}

/// Warns of a file that cannot be read.
struct VersionWatcher(Log);

impl Watcher for VersionWatcher {
    fn attach(&mut self, loaded: &Loaded<'_>) -> Option<RuntimeInUse> {
        let build: &Build = loaded.object.runtime.as_ref()?.details.downcast_ref()?;
        if let Err(cause) = &build.layout {
            self.0.warn(format!(
                "{}: {cause}; its frames have only the names that its symbols give",
                from_bytes(&loaded.object.path)
            ));
        }
        None
    }
}

impl CodeTables for Layout {
    fn rules(&self, image: &Image, add: &mut dyn FnMut(Range<u64>, Vec<(u64, Rule)>) -> bool) {
        let table = self.table(image);
        for function in table.functions() {
            let rows = rules::of_function(&table, &function, image);
            if !rows.is_empty() && !add(function.code, rows) {
                break;
            }
        }
    }

    fn calls_at(&self, image: &Image, addresses: &[u64]) -> Vec<Vec<Call>> {
        let table = self.table(image);
        let call = |place: table::Place| Call {
            function: place.function.map(Into::into),
            file: place.file.map(Into::into),
            line: place.line,
        };
        let calls = |&address: &u64| table.places_at(address).into_iter().map(call).collect();
        addresses.iter().map(calls).collect()
    }
}

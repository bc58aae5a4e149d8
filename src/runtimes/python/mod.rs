//! CPython, whose frames are read from the interpreter's own structures.

mod heap;
mod layout;
mod lines;
mod names;
mod pools;
mod records;
mod threads;
mod watcher;

use super::{Author, Runtime, Situation, Subject, Survey, Watcher};
use crate::bpf::Program;
use crate::log::Log;
use crate::model::{Advice, Frame};
use crate::objects::allocators::Pools;
use crate::objects::elf::Image;
use crate::text::file_name;
use anyhow::Result;
use std::any::Any;
use std::rc::Rc;

const NAME: &str = "python";
const THREAD_STARTERS: [&str; 3] = ["_bootstrap_inner", "_bootstrap", "_run_code"];
const LIBRARY_PATHS: [&str; 4] = ["-packages/", "/lib/python3", "/lib64/python3", "<frozen "];

/// A file's layout, or why that is not known.
type Build = Result<layout::Layout, String>;

fn is_library(file: &str) -> bool {
    LIBRARY_PATHS.iter().any(|part| file.contains(part))
}

pub struct Python;

impl Runtime for Python {
    fn name(&self) -> &'static str {
        NAME
    }

    fn symbol(&self) -> &'static [u8] {
        b"PyEval_EvalFrameEx"
    }

    fn read_build(&self, image: &Image) -> Box<dyn Any + Send + Sync> {
        let build: Build = layout::layout_of(image).map_err(|error| format!("{error:#}"));
        Box::new(build)
    }

    fn watcher(&self, program: &Rc<Program>, log: &Log) -> Box<dyn Watcher> {
        Box::new(watcher::PythonWatcher::new(program.clone(), log.clone()))
    }

    fn survey(&self, subject: &Subject<'_>, survey: &mut Survey) -> Result<()> {
        heap::survey(subject, survey)
    }

    fn advice(&self, situation: &Situation<'_>) -> Option<Advice> {
        heap::advice(situation)
    }

    fn author(&self, frame: &Frame) -> Option<Author> {
        if frame.runtime.as_deref() != Some(NAME) {
            return None;
        }
        let file = frame.file.as_deref().unwrap_or_default();
        Some(if is_library(file) {
            Author::Library
        } else {
            Author::Application
        })
    }

    fn is_interpreter(&self, frame: &Frame, is_in_its_file: bool) -> bool {
        let name = frame.function.as_deref().unwrap_or_default();
        if !is_in_its_file {
            // -X perf has one of these for each function that it calls.
            return frame.is_jit() && name.starts_with("py::");
        }
        // Python can be linked into a larger program, whose own frames must stay in view.
        let is_python_itself = frame
            .module
            .as_ref()
            .is_some_and(|module| file_name(module).contains("python"));
        is_python_itself || name.trim_start_matches('_').starts_with("Py")
    }

    fn begins_thread(&self, frame: &Frame) -> bool {
        let name = frame.function.as_deref().unwrap_or_default();
        THREAD_STARTERS.contains(&name) && self.author(frame) == Some(Author::Library)
    }

    fn pools(&self, image: &Image, build: &dyn Any) -> Option<Result<Pools>> {
        let layout = build.downcast_ref::<Build>()?.as_ref().ok()?;
        Some(pools::pools_of(image, layout))
    }

    fn pools_warning(&self, target: &str) -> Option<String> {
        Some(format!(
            "Python keeps objects of up to 512 bytes in pools of its own, which are not in this \
             report; plain `mem-leak -p PID` sees them in most builds, `malloc-stacks --source \
             faults {target}` shows the lines that fill the pools, \
             and a restart with PYTHONMALLOC=malloc shows each object"
        ))
    }
}

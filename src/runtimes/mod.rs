//! The runtimes of languages. A folder has all that is known of one, and nothing outside this
//! module names any.

mod dotnet;
mod frameless;
mod generated;
mod go;
mod interpreted;
mod java;
mod launch;
mod node;
mod php;
mod profile;
mod python;
mod ruby;
mod survey;
mod watchers;

pub use interpreted::{FrameReader, Step, Visit, place};
pub use survey::{Area, MallocHeap, Situation, Subject, Survey};
pub use watchers::Watchers;

pub use profile::{
    HeapProfile, ProfileSite, ProfileStack, Progress, is_our_interval, our_interval,
};

use crate::bpf::{Program, StackHead};
use crate::log::Log;
use crate::model::{Advice, Frame, InterpretedFrame, Process, RuntimeInUse, SpaceId};
use crate::objects::allocators::Pools;
use crate::objects::elf::Image;
use crate::objects::{CodeTables, Object, RuntimeBuild};
use anyhow::Result;
use generated::{Excerpts, GeneratedFrame, Source};
use launch::Launch;
use std::any::Any;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

const RUNTIMES: [&dyn Runtime; 7] = [
    &python::Python,
    &node::Node,
    &java::Java,
    &go::Go,
    &ruby::Ruby,
    &php::Php,
    &dotnet::DotNet,
];

/// What holds for a runtime, whichever build and whichever process.
pub trait Runtime {
    /// In JSON, this is the `kind` of the frames that it interprets.
    fn name(&self) -> &'static str;

    /// A function that only this runtime defines.
    fn symbol(&self) -> &'static [u8];

    /// A function of another of its files. Its watcher is to see a process that maps that too.
    fn cue(&self) -> Option<&'static [u8]> {
        None
    }

    /// For a file that has no such function, as far as its symbols say.
    fn is_in_stripped(&self, _image: &Image) -> bool {
        false
    }

    /// What its watcher will have to know of a file that defines that function.
    fn read_build(&self, _image: &Image) -> Box<dyn Any + Send + Sync> {
        Box::new(())
    }

    /// The addresses in such a file of any code whose frames its BPF code steps through.
    fn generated_code(&self, _image: &Image) -> Vec<Range<u64>> {
        Vec::new()
    }

    /// `build` is what `read_build` has made.
    fn code_tables(&self, _build: &dyn Any) -> Option<Box<dyn CodeTables>> {
        None
    }

    /// None if it keeps no profile of its heap that can be read. `bias` is that of the file.
    fn heap_profile(&self, _object: &Object, _bias: u64) -> Option<Result<Box<dyn HeapProfile>>> {
        None
    }

    /// Makes what follows the runtime through one trace.
    fn watcher(&self, program: &Rc<Program>, log: &Log) -> Box<dyn Watcher>;

    /// None unless the frame is of code in this runtime's language.
    fn author(&self, frame: &Frame) -> Option<Author>;

    /// The part of a name in its language that a screen needs, if that is not all of it.
    fn short_name<'a>(&self, _frame: &'a Frame) -> Option<&'a str> {
        None
    }

    /// Whether a native frame is the interpreter's own. `is_in_its_file` if the frame's file has
    /// this runtime.
    fn is_interpreter(&self, _frame: &Frame, _is_in_its_file: bool) -> bool {
        false
    }

    /// Whether a stack, from this frame outwards, says only how its thread began.
    fn begins_thread(&self, _frame: &Frame) -> bool {
        false
    }

    /// A warning with the cure, if the stack is not all that it seems.
    fn shortfall(&self, _started: &RuntimeInUse, _frames: &[Arc<Frame>]) -> Option<&'static str> {
        None
    }

    /// Fills in what `--explain` is to say of a process. An error becomes a warning, and should say
    /// what could not be read and why.
    fn survey(&self, _subject: &Subject<'_>, _survey: &mut Survey) -> Result<()> {
        Ok(())
    }

    /// The likely cause and the next step. None leaves them to the advice for any program, which
    /// for anonymous memory is to trace page faults.
    fn advice(&self, _situation: &Situation<'_>) -> Option<Advice> {
        None
    }

    /// Whether it keeps its heap in the shared memory of this name.
    fn is_heap_file(&self, _name: &str) -> bool {
        false
    }

    /// How the stub can see the objects in its pools, or why it cannot. `build` is what `read_build`
    /// has given.
    fn pools(&self, _image: &Image, _build: &dyn Any) -> Option<Result<Pools>> {
        None
    }

    /// What to tell a user whose report lacks the objects in its pools. `target` is the options
    /// that choose the process.
    fn pools_warning(&self, _target: &str) -> Option<String> {
        None
    }
}

/// Who is likely to have written a function.
#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    Application,
    Library,
}

/// A process's mapping of a file that has a runtime.
pub struct Loaded<'a> {
    pub process: &'a Process,
    /// One of its live threads.
    pub tid: i32,
    pub object: &'a Object,
    /// What to add to the file's own addresses.
    pub bias: u64,
    /// As against a library.
    pub is_program: bool,
}

/// One runtime's state in a trace. Only one whose frames BPF reads needs more than `attach`.
pub trait Watcher {
    /// None if the process is to be described as it was.
    fn attach(&mut self, loaded: &Loaded<'_>) -> Option<RuntimeInUse>;

    /// A record that may be from this runtime's BPF code.
    fn take(&mut self, _record: &[u8]) {}

    /// The frames that have come for this stack. `depths` has the stack pointer of each native one,
    /// innermost first.
    fn finish(&mut self, _head: &StackHead, _depths: &[u64]) -> Vec<InterpretedFrame> {
        Vec::new()
    }

    /// Without BPF: what can read the frames of the interpreters that are new since the last call.
    fn take_frame_readers(&mut self) -> Vec<(SpaceId, Arc<dyn FrameReader>)> {
        Vec::new()
    }

    /// Whether its BPF code steps through generated code in this space.
    fn has_generated_code(&self, _space: SpaceId) -> bool {
        false
    }

    /// The calls that the frame stands for, innermost first. None if it is another runtime's.
    fn name_generated(
        &mut self,
        _space: SpaceId,
        _frame: &GeneratedFrame,
        _excerpts: &Excerpts,
    ) -> Vec<Source> {
        Vec::new()
    }

    /// No event will name the space again.
    fn forget(&mut self, _space: SpaceId) {}

    /// Called about once a second, when every record until then has been taken.
    fn tidy(&mut self) -> Result<()> {
        Ok(())
    }
}

pub fn recognise(image: &Image) -> Option<RuntimeBuild> {
    let runtime = image
        .symbols
        .iter()
        .find_map(|symbol| RUNTIMES.into_iter().find(|it| it.symbol() == symbol.name))
        .or_else(|| RUNTIMES.into_iter().find(|it| it.is_in_stripped(image)))?;
    Some(build_of(runtime, image))
}

fn build_of(runtime: &dyn Runtime, image: &Image) -> RuntimeBuild {
    let details = runtime.read_build(image);
    RuntimeBuild {
        name: runtime.name(),
        generated_code: runtime.generated_code(image),
        pools: Default::default(),
        tables: runtime.code_tables(&*details),
        details,
    }
}

/// The same, but a file that is only a runtime's cue counts too.
pub fn recognise_in_trace(image: &Image) -> Option<RuntimeBuild> {
    recognise(image).or_else(|| {
        let defines = |name: &[u8]| image.symbols.iter().any(|symbol| symbol.name == name);
        let runtime = RUNTIMES
            .into_iter()
            .find(|it| it.cue().is_some_and(defines))?;
        Some(build_of(runtime, image))
    })
}

pub fn heap_profile(object: &Object, bias: u64) -> Option<Result<Box<dyn HeapProfile>>> {
    named(object.runtime.as_ref()?.name)?.heap_profile(object, bias)
}

fn named(name: &str) -> Option<&'static dyn Runtime> {
    RUNTIMES.into_iter().find(|runtime| runtime.name() == name)
}

pub fn author(frame: &Frame) -> Option<Author> {
    RUNTIMES.iter().find_map(|runtime| runtime.author(frame))
}

pub fn short_name(frame: &Frame) -> Option<&str> {
    named(frame.runtime.as_deref()?)?.short_name(frame)
}

/// `of_file` is the name of the runtime that the frame's file has.
pub fn is_interpreter(frame: &Frame, of_file: Option<&str>) -> bool {
    RUNTIMES
        .iter()
        .any(|runtime| runtime.is_interpreter(frame, of_file == Some(runtime.name())))
}

pub fn begins_thread(frame: &Frame) -> bool {
    RUNTIMES.iter().any(|runtime| runtime.begins_thread(frame))
}

pub fn shortfall(started: &RuntimeInUse, frames: &[Arc<Frame>]) -> Option<&'static str> {
    named(started.name)?.shortfall(started, frames)
}

pub fn survey(runtime: &str, subject: &Subject<'_>) -> Survey {
    let mut survey = Survey::default();
    survey.warnings.extend(subject.warning_of_swap(runtime));
    if let Some(Err(error)) = named(runtime).map(|it| it.survey(subject, &mut survey)) {
        survey.warnings.push(format!("{error:#}"));
    }
    survey
}

pub fn advice(situation: &Situation<'_>) -> Option<Advice> {
    named(&situation.runtime.name)?.advice(situation)
}

pub fn is_heap_file(runtime: &str, name: &str) -> bool {
    named(runtime).is_some_and(|it| it.is_heap_file(name))
}

/// None if the file has no runtime with pools. To find them takes a while, so that waits until now.
pub fn pools_in(object: &Object) -> Option<&Result<Arc<Pools>, String>> {
    let build = object.runtime.as_ref()?;
    let find = || {
        let found = named(build.name)?.pools(object.image.as_ref()?, &*build.details)?;
        Some(found.map(Arc::new).map_err(|error| format!("{error:#}")))
    };
    build.pools.get_or_init(find).as_ref()
}

pub fn pools_warning(runtime: &str, target: &str) -> Option<String> {
    named(runtime)?.pools_warning(target)
}

//! HotSpot, whose frames `bpf/java.h` steps through by the JVM's own description of itself.

mod advice;
mod heap;
mod layout;
mod lines;
mod methods;
mod tables;
mod watcher;

use super::{Author, Runtime, Situation, Subject, Survey, Watcher};
use crate::bpf::Program;
use crate::log::Log;
use crate::model::{Advice, Frame, RuntimeInUse};
use crate::objects::elf::Image;
use anyhow::{Context, Result};
use std::any::Any;
use std::rc::Rc;
use std::sync::Arc;
use tables::Exports;

const NAME: &str = "java";
const SYMBOL: &[u8] = b"JVM_GC";
/// It is in `libjava.so`, which the JVM loads after its tables are filled in, and before it runs
/// any Java code.
const CUE: &[u8] = b"JNU_ThrowByName";
/// Those of the JDK, of other languages for the JVM, and of Netty, through which most servers get
/// their direct buffers.
const LIBRARY_PACKAGES: [&str; 10] = [
    "java.",
    "javax.",
    "jdk.",
    "sun.",
    "com.sun.",
    "kotlin.",
    "scala.",
    "clojure.",
    "groovy.",
    "io.netty.",
];
const SHORTFALL: &str = "some stacks of the JVM pass through generated code that memtap could not \
                         step through, so they may lack frames";

/// What a file has of a JVM.
struct Build {
    /// None unless it is the JVM itself.
    exports: Option<Exports>,
    is_cue: bool,
}

pub struct Java;

fn method_of(frame: &Frame) -> Option<&str> {
    let is_java = frame.runtime.as_deref() == Some(NAME);
    frame.function.as_deref().filter(|_| is_java)
}

impl Runtime for Java {
    fn name(&self) -> &'static str {
        NAME
    }

    fn symbol(&self) -> &'static [u8] {
        SYMBOL
    }

    fn cue(&self) -> Option<&'static [u8]> {
        Some(CUE)
    }

    fn read_build(&self, image: &Image) -> Box<dyn Any + Send + Sync> {
        let defines = |name: &[u8]| image.symbols.iter().any(|symbol| symbol.name == name);
        Box::new(Build {
            exports: defines(SYMBOL).then(|| Exports::of(image)),
            is_cue: defines(CUE),
        })
    }

    fn watcher(&self, program: &Rc<Program>, log: &Log) -> Box<dyn Watcher> {
        Box::new(watcher::JavaWatcher::new(program.clone(), log.clone()))
    }

    fn author(&self, frame: &Frame) -> Option<Author> {
        let method = method_of(frame).filter(|method| method.contains('.'))?;
        let is_library = LIBRARY_PACKAGES.iter().any(|it| method.starts_with(it));
        Some(if is_library {
            Author::Library
        } else {
            Author::Application
        })
    }

    /// The class and the method, without the package.
    fn short_name<'a>(&self, frame: &'a Frame) -> Option<&'a str> {
        let method = method_of(frame)?;
        let (end_of_package, _) = method.rmatch_indices('.').nth(1)?;
        Some(&method[end_of_package + 1..])
    }

    fn begins_thread(&self, frame: &Frame) -> bool {
        method_of(frame) == Some("java.lang.Thread.run")
    }

    /// Such code was walked by its frame pointer, which compiled methods use for other things.
    fn shortfall(&self, started: &RuntimeInUse, frames: &[Arc<Frame>]) -> Option<&'static str> {
        let is_guessed = |frame: &Arc<Frame>| {
            let is_bare = frame.module.is_none() && frame.function.is_none();
            is_bare || (frame.is_jit() && !started.shows_every_frame)
        };
        frames.iter().any(is_guessed).then_some(SHORTFALL)
    }

    fn survey(&self, subject: &Subject<'_>, survey: &mut Survey) -> Result<()> {
        let build = subject.build.downcast_ref::<Build>();
        let Some(exports) = build.and_then(|build| build.exports.as_ref()) else {
            return Ok(());
        };
        heap::survey(subject, exports, survey).context("the JVM's heap cannot be told apart")
    }

    fn advice(&self, situation: &Situation<'_>) -> Option<Advice> {
        advice::advice(situation)
    }

    fn is_heap_file(&self, name: &str) -> bool {
        name.contains(heap::FILE_OF_Z)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_is_shortened_to_its_class_and_has_its_packages_author() {
        for (whole, short, author) in [
            ("Svc.unzip", None, Author::Application),
            (
                "shop.Cart$1.<init>",
                Some("Cart$1.<init>"),
                Author::Application,
            ),
            ("javalin.App.run", Some("App.run"), Author::Application),
            (
                "java.util.zip.Inflater.init",
                Some("Inflater.init"),
                Author::Library,
            ),
        ] {
            let frame = Frame {
                runtime: Some(NAME.into()),
                ..Frame::label(whole)
            };
            assert_eq!(Java.short_name(&frame), short);
            assert!(Java.author(&frame) == Some(author), "{whole}");
        }
    }
}

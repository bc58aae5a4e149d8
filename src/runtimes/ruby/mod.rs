//! Ruby's own interpreter. Its heap is found, and its objects and frames are not read.

use super::frameless::{self, Frameless};
use super::{Area, Author, Runtime, Situation, Subject, Survey, Watcher};
use crate::bpf::Program;
use crate::image::{PageMap, WordReader};
use crate::log::Log;
use crate::model::{Advice, Frame, HolderKind, PartKind, RuntimeInUse};
use crate::objects::elf::Image;
use crate::text::{from_bytes, human_bytes, until_nul};
use anyhow::{Context, Result, bail};
use object::{Object, ObjectSection, ObjectSymbol};
use rangemap::RangeSet;
use std::rc::Rc;
use std::sync::Arc;

const NAME: &str = "ruby";
const SHORTFALL: &str = "Ruby's frames are missing from the stacks, which show only the \
     interpreter's and the extensions' code; ObjectSpace.trace_object_allocations names Ruby's lines";

pub struct Ruby;

impl Runtime for Ruby {
    fn name(&self) -> &'static str {
        NAME
    }

    fn symbol(&self) -> &'static [u8] {
        b"ruby_init_loadpath"
    }

    fn watcher(&self, _program: &Rc<Program>, _log: &Log) -> Box<dyn Watcher> {
        Box::new(Frameless(NAME))
    }

    fn author(&self, _frame: &Frame) -> Option<Author> {
        None
    }

    fn shortfall(&self, _started: &RuntimeInUse, frames: &[Arc<Frame>]) -> Option<&'static str> {
        frameless::goes_through(frames, NAME).then_some(SHORTFALL)
    }

    fn survey(&self, subject: &Subject<'_>, survey: &mut Survey) -> Result<()> {
        let version = version(subject.image).context("Ruby's heap is not found")?;
        survey.version = Some(version.clone());
        let page_size = match version.rsplit_once('.').map(|(release, _)| release) {
            Some("3.1") => 16 << 10,
            Some("3.2" | "3.3" | "3.4" | "4.0") => 64 << 10,
            _ => bail!("Ruby's heap is not found, because memtap knows only 3.1 to 4.0"),
        };
        let pages = heap_pages(subject, page_size)?;
        survey
            .areas
            .push(Area::new(PartKind::RuntimeHeap, NAME, pages));
        Ok(())
    }

    fn advice(&self, situation: &Situation<'_>) -> Option<Advice> {
        let first = situation.usage.holders.iter().flatten().next();
        let is_lost = first.is_some_and(|holder| holder.kind == HolderKind::Lost);
        let cause = match situation.kind {
            // Their holder would be some variable of the interpreter's.
            PartKind::HeapUsed if !is_lost => format!(
                "{} is in malloc's heap, where Ruby keeps the contents of its larger strings, \
                 arrays and hashes. {}",
                human_bytes(situation.bytes),
                frameless::what_is_missing("Ruby")
            ),
            _ => frameless::cause(situation, "Ruby")?,
        };
        let next = "Have the program run \
                    `require 'objspace'; File.open('heap.json', 'w') { |f| ObjectSpace.dump_all(output: f) }` \
                    from a console or a signal handler. That lists every object and what it refers \
                    to, and stops all its threads meanwhile, for about a second a million objects.";
        Some(Advice {
            cause,
            next: next.into(),
        })
    }
}

fn version(image: &Image) -> Result<String> {
    image.read(|elf| {
        let mut symbols = elf.dynamic_symbols().chain(elf.symbols());
        let symbol = symbols.find(|it| it.name() == Ok("ruby_version"));
        let symbol = symbol.context("it does not export its version")?;
        let section = symbol.section_index().context("its version is nowhere")?;
        let section = elf.section_by_index(section)?;
        let text = section.data_range(symbol.address(), symbol.size().min(32))?;
        Ok(from_bytes(until_nul(text.unwrap_or_default())))
    })
}

/// A page begins with a pointer to its description, which points back at its first slot.
fn heap_pages(subject: &Subject<'_>, page_size: u64) -> Result<RangeSet<u64>> {
    const DESCRIPTION_WORDS: usize = 12;
    const LARGEST_SLOT: u64 = 1024;
    let reader = &mut WordReader::of(subject.process)?;
    let mut pages = RangeSet::new();
    for page in subject.aligned_outside_malloc(&PageMap::of(subject.process)?, page_size)? {
        let Ok(description) = reader.word(page) else {
            continue;
        };
        if !subject.malloc.is_empty() && !subject.is_of_malloc(description) {
            continue;
        }
        let words = reader.words(description, DESCRIPTION_WORDS);
        let first_slots = page + 8..=page + LARGEST_SLOT;
        if words.is_ok_and(|words| words.iter().any(|word| first_slots.contains(word))) {
            pages.insert(page..page + page_size);
        }
    }
    Ok(pages)
}

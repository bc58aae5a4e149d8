//! PHP. Its memory manager's heap is found, and its values and frames are not read.

use super::frameless::{self, Frameless};
use super::{Area, Author, Runtime, Situation, Subject, Survey, Watcher};
use crate::bpf::Program;
use crate::image::{PageMap, WordReader};
use crate::log::Log;
use crate::model::{Advice, Frame, PartKind, RuntimeInUse};
use crate::objects::elf::{Image, section};
use crate::text::from_bytes;
use anyhow::{Context, Result, ensure};
use rangemap::RangeSet;
use std::rc::Rc;
use std::sync::Arc;

const NAME: &str = "php";
const SHORTFALL: &str = "PHP's frames are missing from the stacks, which show only the \
     interpreter's and the extensions' code, and its values are in a heap of its own; the memprof \
     extension names PHP's functions";

const CHUNK_SIZE: u64 = 2 << 20;
/// The heap's own structure is this far into its first chunk.
const HEAP_OFFSET: u64 = 64;
const HEAP_WORDS: usize = 64;
const MOST_HUGE_BLOCKS: usize = 1 << 20;

pub struct Php;

impl Runtime for Php {
    fn name(&self) -> &'static str {
        NAME
    }

    fn symbol(&self) -> &'static [u8] {
        b"php_module_startup"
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
        let version = version(subject.image).context("PHP's heap is not found")?;
        let is_known = version.starts_with("7.") || version.starts_with("8.");
        survey.version = Some(version);
        ensure!(
            is_known,
            "PHP's heap is not found, because memtap knows only 7 and 8"
        );
        survey
            .areas
            .push(Area::new(PartKind::RuntimeHeap, NAME, heap(subject)?));
        Ok(())
    }

    fn advice(&self, situation: &Situation<'_>) -> Option<Advice> {
        Some(Advice {
            cause: frameless::cause(situation, "PHP")?,
            next: "Have the script log memory_get_usage() between its steps, which costs nothing. \
                   The memprof extension names the functions whose values stay, but needs a \
                   restart and slows it."
                .into(),
        })
    }
}

/// Every build has it in the header that it can send.
fn version(image: &Image) -> Result<String> {
    const HEADER: &str = "X-Powered-By: PHP/";
    image.read(|elf| {
        let (_, constants) = section(elf, ".rodata")?.context("it has no constants")?;
        let found = aho_corasick::AhoCorasick::new([HEADER])?.find(&*constants);
        let rest = &constants[found.context("it does not say its version")?.end()..];
        let is_number = |byte: &&u8| byte.is_ascii_digit() || **byte == b'.';
        let length = rest.iter().take(16).take_while(is_number).count();
        Ok(from_bytes(&rest[..length]))
    })
}

/// A chunk begins with pointers to its heap, and to the next chunk and the one before.
fn heap(subject: &Subject<'_>) -> Result<RangeSet<u64>> {
    let reader = &mut WordReader::of(subject.process)?;
    let mut memory = RangeSet::new();
    for chunk in subject.aligned_outside_malloc(&PageMap::of(subject.process)?, CHUNK_SIZE)? {
        let Ok(&[heap, next, previous]) = reader.words(chunk, 3).as_deref() else {
            continue;
        };
        // A chunk that is kept for later ends its list with null.
        if heap % CHUNK_SIZE == HEAP_OFFSET && next % CHUNK_SIZE == 0 && is_chunk(previous) {
            memory.insert(chunk..chunk + CHUNK_SIZE);
            if heap == chunk + HEAP_OFFSET {
                for word in reader.words(heap, HEAP_WORDS).unwrap_or_default() {
                    add_huge_blocks(reader, word, &mut memory);
                }
            }
        }
    }
    Ok(memory)
}

fn is_chunk(address: u64) -> bool {
    address > 0 && address.is_multiple_of(CHUNK_SIZE)
}

/// A value that fills a chunk is mapped by itself, and a list has its address and size. Where the
/// heap has the head of that list depends on the build, so each of its words is tried.
fn add_huge_blocks(reader: &mut WordReader, mut node: u64, memory: &mut RangeSet<u64>) {
    let sizes = CHUNK_SIZE - procfs::page_size()..1 << 40;
    for _ in 0..MOST_HUGE_BLOCKS {
        let Ok(&[start, size, next]) = reader.words(node, 3).as_deref() else {
            return;
        };
        let is_block = is_chunk(start) && start < 1 << 56 && sizes.contains(&size);
        if !is_block || !size.is_multiple_of(4096) {
            return;
        }
        memory.insert(start..start + size);
        node = next;
    }
}

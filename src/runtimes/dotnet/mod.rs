//! .NET's CoreCLR. Its heap and its code are found, and its objects and frames are not read.

use super::frameless::{self, Frameless};
use super::{Area, Author, Runtime, Situation, Subject, Survey, Watcher};
use crate::bpf::Program;
use crate::image::{self, WordReader};
use crate::log::Log;
use crate::model::{Advice, Frame, PartKind, RuntimeInUse};
use anyhow::{Context, Result, ensure};
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rangemap::RangeSet;
use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

const NAME: &str = "dotnet";
const SHORTFALL: &str = ".NET's frames are missing from the stacks, or have no names; start it with \
     DOTNET_PerfMapEnabled=1 and DOTNET_EnableWriteXorExecute=0";
/// In these, the collector reserves one range for all of its heap.
const KNOWN: RangeInclusive<u32> = 7..=10;

pub struct DotNet;

impl Runtime for DotNet {
    fn name(&self) -> &'static str {
        NAME
    }

    fn symbol(&self) -> &'static [u8] {
        b"coreclr_initialize"
    }

    fn watcher(&self, _program: &Rc<Program>, _log: &Log) -> Box<dyn Watcher> {
        Box::new(Frameless(NAME))
    }

    fn author(&self, _frame: &Frame) -> Option<Author> {
        None
    }

    fn shortfall(&self, _started: &RuntimeInUse, frames: &[Arc<Frame>]) -> Option<&'static str> {
        let is_managed = |module: &str| module.contains("doublemapper") || module.ends_with(".dll");
        let mut unnamed = frames.iter().filter(|frame| frame.function.is_none());
        let is_lacking = unnamed.any(|frame| frame.module.as_deref().is_none_or(is_managed));
        is_lacking.then_some(SHORTFALL)
    }

    fn survey(&self, subject: &Subject<'_>, survey: &mut Survey) -> Result<()> {
        let is_code = |path: &Path| path.to_string_lossy().starts_with("/memfd:doublemapper");
        let code = subject
            .mappings
            .iter()
            .filter(|it| path_of(it).is_some_and(is_code));
        let code = code.map(image::range_of).collect();
        survey
            .areas
            .push(Area::new(PartKind::CompiledCode, NAME, code));

        survey.version = version(subject);
        let major = survey.version.as_deref().and_then(major_of);
        ensure!(
            major.is_some_and(|major| KNOWN.contains(&major)),
            ".NET's heap is not found, because memtap knows only the shared runtimes of 7 to 10"
        );
        let heap = heap(subject)?.context(".NET's heap is not found")?;
        survey
            .areas
            .push(Area::new(PartKind::RuntimeHeap, NAME, [heap].into()));
        Ok(())
    }

    fn advice(&self, situation: &Situation<'_>) -> Option<Advice> {
        let next = match situation.pid {
            Some(pid) => format!(
                "`dotnet-gcdump report -p {pid}` counts its objects by type. That forces a full \
                 collection, which stops the process for seconds if the heap is large."
            ),
            None => {
                "`dotnet-dump analyze CORE -c 'dumpheap -stat'` counts its objects by type.".into()
            }
        };
        Some(Advice {
            cause: frameless::cause(situation, ".NET")?,
            next,
        })
    }
}

fn path_of(mapping: &MemoryMap) -> Option<&Path> {
    match &mapping.pathname {
        MMapPath::Path(path) => Some(path),
        _ => None,
    }
}

fn is_of_runtime(mapping: &MemoryMap, subject: &Subject<'_>) -> bool {
    path_of(mapping).is_some_and(|path| path.ends_with(subject.file_name))
}

fn major_of(version: &str) -> Option<u32> {
    version.split_once('.')?.0.parse().ok()
}

/// A shared runtime is in a folder that is named after its version.
fn version(subject: &Subject<'_>) -> Option<String> {
    let mut mappings = subject.mappings.iter();
    let folder = path_of(mappings.find(|it| is_of_runtime(it, subject))?)?.parent()?;
    let is_shared = folder.parent()?.ends_with("Microsoft.NETCore.App");
    is_shared.then_some(folder.file_name()?.to_str()?.into())
}

/// The write barrier needs the heap's lowest and highest address, so the runtime has them in two
/// variables side by side. No other such pair spans as much anonymous memory with no gap.
fn heap(subject: &Subject<'_>) -> Result<Option<Range<u64>>> {
    const SMALLEST: u64 = 16 << 20;
    let mappings = subject.mappings;
    let anonymous = mappings.iter().filter(|it| it.inode == 0);
    let anonymous: RangeSet<u64> = anonymous.map(image::range_of).collect();
    // Its variables are in its own mappings, and in the zeros that follow one.
    let is_data = |pair: &&[MemoryMap]| {
        is_of_runtime(&pair[1], subject) || (is_of_runtime(&pair[0], subject) && pair[1].inode == 0)
    };
    let data = mappings.windows(2).filter(is_data).map(|pair| &pair[1]);
    let reader = &mut WordReader::of(subject.process)?;
    let mut pairs = Vec::new();
    for mapping in data.filter(|it| it.perms.contains(MMPermissions::WRITE)) {
        let bytes = (mapping.address.1 - mapping.address.0).min(4 << 20);
        let words = reader.words(mapping.address.0, bytes as usize / 8)?;
        let ranges = words.windows(2).map(|it| it[0]..it[1]);
        pairs.extend(ranges.filter(|range| {
            range.end.saturating_sub(range.start) >= SMALLEST
                && (range.start | range.end).is_multiple_of(1 << 20)
                && anonymous.gaps(range).next().is_none()
        }));
    }
    Ok(pairs
        .into_iter()
        .max_by_key(|range| range.end - range.start))
}

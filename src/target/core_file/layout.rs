//! Works a process's mappings out from a core's segments and its list of files.
//!
//! The kernel has a segment for every mapping, with no bytes if it leaves the mapping out. gcore
//! then has no segment either.

use super::contents::Contents;
use super::headers::{Headers, Segment};
use super::modules::{HEAD_BYTES, Head, Places};
use super::notes::{MappedFile, Notes};
use crate::image::{self, Page};
use crate::text::from_bytes;
use anyhow::{Result, ensure};
use foldhash::HashMap;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rangemap::{RangeMap, RangeSet};
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

/// The kernel puts the heap at a random distance after the program, of up to this much.
const FURTHEST_HEAP: u64 = 1 << 30;

/// An ELF file that was loaded.
pub struct Module {
    pub path: Vec<u8>,
    pub addresses: Range<u64>,
    pub head: Head,
    /// None if it has not been found.
    pub file: Option<File>,
}

pub struct Area {
    pub mapping: MemoryMap,
    /// That of its file, exactly. It is empty if it has none.
    pub path: Vec<u8>,
    /// Where in the core its bytes are.
    pub place: Range<u64>,
    pub module: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Anonymous,
    OfFile,
    /// The process could write to it, and the core does not have it.
    Missing,
}

impl State {
    pub fn page(self) -> Page {
        match self {
            Self::Anonymous => Page::PRIVATE,
            Self::OfFile => Page::OF_FILE,
            // Nothing is ever read from such a page, nor taken to be zero.
            Self::Missing => Page::SWAPPED,
        }
    }
}

#[derive(Default)]
pub struct Layout {
    /// In order.
    pub areas: Vec<Area>,
    pub modules: Vec<Module>,
    /// Any other page was never touched.
    pub pages: RangeMap<u64, State>,
}

impl Layout {
    pub fn of(
        core: &File,
        headers: &Headers,
        notes: &Notes,
        contents: &Contents,
        places: &Places,
    ) -> Result<Self> {
        let mut by_start = BTreeMap::<u64, (Option<&Segment>, Option<&MappedFile>)>::new();
        for segment in &headers.segments {
            by_start.entry(segment.addresses.start).or_default().0 = Some(segment);
        }
        for file in &notes.files {
            by_start.entry(file.addresses.start).or_default().1 = Some(file);
        }
        let mut layout = Self::default();
        let mut inodes = HashMap::default();
        for (segment, file) in by_start.into_values() {
            let mut area = Area::new(segment, file);
            if let Some(file) = file {
                area.module = layout.module_of(&area, core, places);
                // A core has no inodes, but they are what tells one file from another.
                let found = area.module.and_then(|it| layout.modules[it].file.as_ref());
                let made_up = u64::MAX - inodes.len() as u64;
                area.mapping.inode = match found {
                    Some(found) => found.metadata()?.ino(),
                    None => *inodes.entry(&file.path).or_insert(made_up),
                };
            }
            if segment.is_none() {
                area.mapping.perms |= layout.likely_permissions(&area);
            }
            layout.check(&area)?;
            layout.add_pages(&mut area, contents);
            layout.areas.push(area);
        }
        layout.name_anonymous_areas(notes);
        Ok(layout)
    }

    fn check(&self, area: &Area) -> Result<()> {
        let page_size = procfs::page_size();
        let (start, end) = area.mapping.address;
        let dumped = area.place.end - area.place.start;
        let is_after_last = self
            .areas
            .last()
            .is_none_or(|last| last.mapping.address.1 <= start);
        let is_all_or_nothing = dumped == 0 || dumped == end - start;
        ensure!(
            is_after_last
                && (start | end | dumped).is_multiple_of(page_size)
                && (is_all_or_nothing || dumped == page_size),
            "it is damaged, as its mappings do not fit together; save or copy it again"
        );
        Ok(())
    }

    /// The module that the area continues, or else begins.
    fn module_of(&mut self, area: &Area, core: &File, places: &Places) -> Option<usize> {
        let start = area.mapping.address.0;
        let continues = |last: &Module| last.path == area.path && last.addresses.contains(&start);
        if !self.modules.last().is_some_and(continues) {
            if area.mapping.offset != 0 || area.place.is_empty() {
                return None;
            }
            let mut bytes = [0; HEAD_BYTES];
            core.read_exact_at(&mut bytes, area.place.start).ok()?;
            let head = Head::parse(&bytes)?;
            self.modules.push(Module {
                path: area.path.clone(),
                addresses: start..start.saturating_add(head.length()),
                file: places.find(&area.path, &head),
                head,
            });
        }
        Some(self.modules.len() - 1)
    }

    /// For a mapping of a file that gcore has left out.
    fn likely_permissions(&self, area: &Area) -> MMPermissions {
        match area.module.map(|index| &self.modules[index]) {
            Some(module) => {
                let distance = area.mapping.address.0 - module.addresses.start;
                module.head.permissions_at(distance)
            }
            None if area.is_shared() => MMPermissions::READ | MMPermissions::WRITE,
            None => MMPermissions::READ,
        }
    }

    /// Also gives the mapping its sizes.
    fn add_pages(&mut self, area: &mut Area, contents: &Contents) {
        let whole = image::range_of(&area.mapping);
        let is_writable = area.mapping.perms.contains(MMPermissions::WRITE);
        let is_anonymous = area.path.is_empty();
        // The loader writes to some of a module's data, and then protects it.
        let is_relocated = area.module.is_some()
            && area.mapping.offset > 0
            && !area.mapping.perms.contains(MMPermissions::EXECUTE);
        let is_own = !area.is_shared() && (is_anonymous || is_writable || is_relocated);

        // The kernel brings all of a file or of shared memory in to dump it, so those have no holes.
        let touched = match is_anonymous {
            true => contents.resident(),
            false => &contents.not_zero,
        };
        let mut bytes = 0;
        for run in within(touched, &whole) {
            bytes += run.end - run.start;
            self.pages.insert(
                run,
                if is_own {
                    State::Anonymous
                } else {
                    State::OfFile
                },
            );
        }
        let mut sizes = vec![("Size", whole.end - whole.start)];
        if is_own || area.is_shared() {
            sizes.extend(["Rss", "Pss", "Private_Dirty"].map(|name| (name, bytes)));
        }
        sizes.extend(is_own.then_some(("Anonymous", bytes)));
        let sizes = sizes.into_iter().map(|(name, bytes)| (name.into(), bytes));
        area.mapping.extension.map.extend(sizes);

        let is_cut_short =
            |gap: &Range<u64>| gap.start - whole.start < area.place.end - area.place.start;
        // A private mapping of a file, like a module's zeroed data, is left out if it has not been
        // written to. A shared one outlives any address, so it has no pointers.
        let may_have_data =
            is_writable && (is_anonymous || area.is_shared()) && !self.is_zeroed_data(area);
        let has_file = area
            .module
            .is_some_and(|it| self.modules[it].file.is_some());
        for gap in contents.dumped.gaps(&whole) {
            if (is_cut_short(&gap) && (is_own || is_writable)) || may_have_data {
                self.pages.insert(gap, State::Missing);
            } else if has_file {
                self.pages.insert(gap, State::OfFile);
            }
        }
    }

    fn is_zeroed_data(&self, area: &Area) -> bool {
        let (start, end) = area.mapping.address;
        let last = self.modules.last().filter(|_| area.path.is_empty());
        // Any mapping can lie in the gaps between a file's segments, which are wide on arm64.
        let is_in_data = |module: &Module| {
            let permissions = module.head.permissions_at(start - module.addresses.start);
            permissions.contains(MMPermissions::WRITE)
        };
        last.is_some_and(|it| {
            it.addresses.start < start && end <= it.addresses.end && is_in_data(it)
        })
    }

    pub fn index_at(&self, address: u64) -> Option<usize> {
        let index = self
            .areas
            .partition_point(|it| it.mapping.address.1 <= address);
        (self.areas.get(index)?.mapping.address.0 <= address).then_some(index)
    }

    pub fn area_at(&self, address: u64) -> Option<&Area> {
        Some(&self.areas[self.index_at(address)?])
    }

    pub fn module_at(&self, address: u64) -> Option<&Module> {
        Some(&self.modules[self.area_at(address)?.module?])
    }

    fn name_anonymous_areas(&mut self, notes: &Notes) {
        let index_of = |kind| self.index_at(notes.auxiliary(kind)?);
        let program = notes
            .auxiliary(libc::AT_ENTRY)
            .and_then(|it| self.module_at(it));
        let heap = program.and_then(|program| {
            let end = program.addresses.end;
            let next = self
                .areas
                .iter()
                .position(|it| it.mapping.address.1 > end)?;
            let mapping = &self.areas[next].mapping;
            let is_near = mapping.address.0.saturating_sub(end) <= FURTHEST_HEAP;
            (is_near && mapping.perms.contains(MMPermissions::WRITE)).then_some(next)
        });
        let names = [
            (heap, MMapPath::Heap),
            (index_of(libc::AT_RANDOM), MMapPath::Stack),
            (index_of(libc::AT_SYSINFO_EHDR), MMapPath::Vdso),
        ];
        for (index, name) in names {
            if let Some(index) = index.filter(|&index| self.areas[index].path.is_empty()) {
                self.areas[index].mapping.pathname = name;
            }
        }
    }
}

pub fn within(set: &RangeSet<u64>, range: &Range<u64>) -> Vec<Range<u64>> {
    let runs = set.overlapping(range);
    runs.map(|it| it.start.max(range.start)..it.end.min(range.end))
        .collect()
}

impl Area {
    /// It has at least one of the two.
    fn new(segment: Option<&Segment>, file: Option<&MappedFile>) -> Self {
        let addresses = segment
            .map(|it| &it.addresses)
            .or(file.map(|it| &it.addresses));
        let mut mapping = MemoryMap {
            address: addresses.map_or((0, 0), |it| (it.start, it.end)),
            perms: segment.map_or(MMPermissions::NONE, |it| it.permissions),
            offset: file.map_or(0, |it| it.offset),
            dev: (0, 0),
            inode: 0,
            pathname: file.map_or(MMapPath::Anonymous, |it| {
                // It is spelt as for a running process.
                let path = from_bytes(&it.path);
                let key = path.strip_prefix("/SYSV").map(|key| format!("SYSV{key}"));
                MMapPath::Path(key.unwrap_or(path).into())
            }),
            extension: Default::default(),
        };
        // A core does not say which mappings were shared.
        mapping.perms |= match image::is_named_as_shared_memory(&mapping) {
            true => MMPermissions::SHARED,
            false => MMPermissions::PRIVATE,
        };
        Self {
            mapping,
            path: file.map_or(Vec::new(), |it| it.path.clone()),
            place: segment.map_or(0..0, |it| it.place.clone()),
            module: None,
        }
    }

    pub fn is_shared(&self) -> bool {
        self.mapping.perms.contains(MMPermissions::SHARED)
    }
}

//! Names a C++ object's class from the pointer to its vtable.
//!
//! Only what the compiler wrote into a file is ever shown, so none of the target's own data can get
//! into a report.

use crate::files::KeptFile;
use crate::image::{self, Page, ProcessImage, WordReader};
use crate::objects::elf::Image;
use crate::objects::symbols::demangle;
use crate::text::until_nul;
use foldhash::HashMap;
use indexmap::IndexSet;
use object::{Object, ObjectSegment, ObjectSymbol};
use procfs::process::{MMPermissions, MemoryMap};
use std::ops::Range;
use std::os::unix::fs::FileExt;

const LONGEST_NAME: usize = 1024;
const MOST_SYMBOL_BYTES: u64 = 512 << 20;
/// A vtable pointer leads past two words: how far the object is from its own start, and its type's
/// description.
const BEFORE_FUNCTIONS: u64 = 16;

/// Blocks can start with any number of different pointers to constants. No more are looked up.
const MOST_WORDS: usize = 1 << 18;

/// The default is that of a block with no vtable.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ClassId(u16);

pub struct Classes<'a> {
    process: &'a dyn ProcessImage,
    /// Those of files.
    mappings: Vec<MemoryMap>,
    ranges: Vec<Range<u64>>,
    reader: Option<WordReader>,
    known: HashMap<u64, ClassId>,
    names: IndexSet<String>,
    /// By inode: the vtables that a file has symbols for, by their offset in it.
    vtables: HashMap<u64, HashMap<u64, Vec<u8>>>,
}

impl<'a> Classes<'a> {
    pub fn new(process: &'a dyn ProcessImage, mappings: &[MemoryMap]) -> Self {
        let is_of_file = |it: &&MemoryMap| it.inode != 0 && !image::is_named_as_shared_memory(it);
        let mappings: Vec<_> = mappings.iter().filter(is_of_file).cloned().collect();
        let data = mappings
            .iter()
            .filter(|it| !it.perms.contains(MMPermissions::SHARED));
        Self {
            process,
            ranges: data
                .map(image::range_of)
                .collect::<rangemap::RangeSet<u64>>()
                .into_iter()
                .collect(),
            mappings,
            reader: WordReader::of(process).ok(),
            known: HashMap::default(),
            names: IndexSet::new(),
            vtables: HashMap::default(),
        }
    }

    /// The class of a block that starts with this word.
    #[inline]
    pub fn of_first_word(&mut self, word: u64) -> ClassId {
        let range = || {
            self.ranges
                .get(self.ranges.partition_point(|it| it.end <= word))
        };
        if word == 0 || !word.is_multiple_of(8) || range().is_none_or(|it| word < it.start) {
            return ClassId::default();
        }
        match self.known.get(&word) {
            Some(&class) => class,
            None if self.known.len() == MOST_WORDS => ClassId::default(),
            None => self.learn(word),
        }
    }

    fn learn(&mut self, word: u64) -> ClassId {
        let number = self
            .look_up(word)
            .map_or(0, |name| self.names.insert_full(name).0 + 1);
        let class = ClassId(number.try_into().unwrap_or(0));
        self.known.insert(word, class);
        class
    }

    /// Demangled, and in full.
    pub fn name(&self, class: ClassId) -> Option<&str> {
        Some(&self.names[usize::from(class.0.checked_sub(1)?)])
    }

    fn look_up(&mut self, address: u64) -> Option<String> {
        if !address.is_multiple_of(8) || self.word(address.checked_sub(BEFORE_FUNCTIONS)?)? != 0 {
            return None;
        }
        let mangled = match self.word(address - 8)? {
            // The program was built without descriptions of its types.
            0 => self.by_symbol(address - BEFORE_FUNCTIONS)?,
            description => self.by_description(description)?,
        };
        let name = demangle(&[b"_ZTS", &mangled[..]].concat());
        Some(name.strip_prefix("typeinfo name for ")?.into())
    }

    /// A description is an object itself, of one of the C++ library's own classes.
    fn by_description(&mut self, description: u64) -> Option<Vec<u8>> {
        let its_vtable = self.word(description)?;
        let its_description = self.word(its_vtable.checked_sub(8)?)?;
        self.name_in(its_description)?
            .starts_with(b"N10__cxxabiv1")
            .then(|| self.name_in(description))?
    }

    fn name_in(&mut self, description: u64) -> Option<Vec<u8>> {
        let address = self.word(description.checked_add(8)?)?;
        let mut name = [0; LONGEST_NAME];
        let (file, offset) = self.file_at(address)?;
        file.read_at(&mut name, offset).ok()?;
        // A star marks a class that is local to its file.
        Some(until_nul(name.strip_prefix(b"*").unwrap_or(&name)).to_vec())
    }

    fn by_symbol(&mut self, vtable: u64) -> Option<Vec<u8>> {
        let inode = self.mapping_at(vtable)?.inode;
        let (file, offset) = self.file_at(vtable)?;
        self.vtables
            .entry(inode)
            .or_insert_with(|| vtables_in(file).unwrap_or_default())
            .get(&offset)
            .cloned()
    }

    fn mapping_at(&self, address: u64) -> Option<&MemoryMap> {
        let after = self.mappings.partition_point(|it| it.address.1 <= address);
        self.mappings
            .get(after)
            .filter(|it| it.address.0 <= address)
    }

    fn file_at(&self, address: u64) -> Option<(KeptFile, u64)> {
        let mapping = self.mapping_at(address)?;
        Some((
            super::mapped_elf(self.process, mapping)?,
            address - mapping.address.0 + mapping.offset,
        ))
    }

    /// A page that the loader has not written to may not be resident, and is then the same as in
    /// the file.
    fn word(&mut self, address: u64) -> Option<u64> {
        self.mapping_at(address)?;
        let reader = self.reader.as_mut()?;
        let page = address - address % procfs::page_size();
        if !reader
            .page_map
            .runs(page..page + procfs::page_size(), Page::is_in_use)
            .ok()?
            .is_empty()
        {
            return reader.word(address).ok();
        }
        let (file, offset) = self.file_at(address)?;
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, offset).ok()?;
        Some(u64::from_ne_bytes(bytes))
    }
}

fn vtables_in(file: KeptFile) -> anyhow::Result<HashMap<u64, Vec<u8>>> {
    Image::open(file, MOST_SYMBOL_BYTES)?.read(|elf| {
        let offset_of = |address: u64| {
            let segment = elf
                .segments()
                .find(|it| address.wrapping_sub(it.address()) < it.file_range().1)?;
            Some(address - segment.address() + segment.file_range().0)
        };
        let objects = elf
            .symbols()
            .chain(elf.dynamic_symbols())
            .filter(|it| it.kind() == object::SymbolKind::Data);
        let vtable = |symbol: object::read::elf::ElfSymbol64<'_, '_, _, _>| {
            Some((
                offset_of(symbol.address())?,
                symbol.name_bytes().ok()?.strip_prefix(b"_ZTV")?.to_vec(),
            ))
        };
        Ok(objects.filter_map(vtable).collect())
    })
}

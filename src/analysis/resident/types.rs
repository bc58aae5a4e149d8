//! Names a C++ object's class from the pointer to its vtable.
//!
//! Only what the compiler wrote into a file is ever shown, so none of the target's own data can get
//! into a report.

use super::mapped_elf;
use crate::image::{self, Page, ProcessImage, WordReader};
use crate::objects::elf::Image;
use crate::objects::symbols::demangle;
use crate::text::until_nul;
use foldhash::HashMap;
use object::{Object, ObjectSegment, ObjectSymbol};
use procfs::process::MemoryMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

const LONGEST_NAME: usize = 1024;
const MOST_SYMBOL_BYTES: u64 = 512 << 20;
/// A vtable pointer leads past two words: how far the object is from its own start, and its type's
/// description.
const BEFORE_FUNCTIONS: u64 = 16;

pub struct TypeNames<'a> {
    process: &'a dyn ProcessImage,
    mappings: &'a [MemoryMap],
    reader: Option<WordReader>,
    known: HashMap<u64, Option<String>>,
    /// By inode: the vtables that a file has symbols for, by their offset in it.
    vtables: HashMap<u64, HashMap<u64, Vec<u8>>>,
}

impl<'a> TypeNames<'a> {
    pub fn new(process: &'a dyn ProcessImage, mappings: &'a [MemoryMap]) -> Self {
        Self {
            process,
            mappings,
            reader: WordReader::of(process).ok(),
            known: HashMap::default(),
            vtables: HashMap::default(),
        }
    }

    /// None if the address is not a vtable's.
    pub fn of_vtable(&mut self, address: u64) -> Option<String> {
        if !self.known.contains_key(&address) {
            let name = self.look_up(address);
            self.known.insert(address, name);
        }
        self.known[&address].clone()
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

    fn mapping_at(&self, address: u64) -> Option<&'a MemoryMap> {
        let mapping = self
            .mappings
            .get(self.mappings.partition_point(|it| it.address.1 <= address))?;
        let is_of_file = mapping.inode != 0 && !image::is_named_as_shared_memory(mapping);
        (is_of_file && mapping.address.0 <= address).then_some(mapping)
    }

    fn file_at(&self, address: u64) -> Option<(File, u64)> {
        let mapping = self.mapping_at(address)?;
        Some((
            mapped_elf(self.process, mapping)?,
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
            .runs(page..page + procfs::page_size(), Page::is_present)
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

fn vtables_in(file: File) -> anyhow::Result<HashMap<u64, Vec<u8>>> {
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

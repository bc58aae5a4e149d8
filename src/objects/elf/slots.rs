//! The words through which a file's code calls other functions, such as those of its global offset
//! table.

use super::Image;
use super::loaded::Loaded;
use super::reader::Elf;
use super::symbols::LONGEST_NAME;
use crate::arch;
use crate::text::until_nul;
use anyhow::Result;
use foldhash::HashMap;
use object::read::elf::{ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, elf};
use std::ops::Range;
use std::os::unix::fs::FileExt;

// The file comes from the target, so nothing in it may decide how much memory we use.
const MOST_SLOTS: usize = 1 << 18;
const MOST_NAME_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Slots {
    /// The name that the dynamic linker binds to each.
    names: HashMap<u64, String>,
    name_bytes: usize,
    /// Those that it fills with an address of the file's own code.
    addresses: HashMap<u64, u64>,
    /// The data that is made read-only once it is relocated, and where that begins in the file.
    constant: Range<u64>,
    constant_offset: u64,
    writable: Vec<Range<u64>>,
}

impl Slots {
    pub fn of(image: &Image) -> Result<Self> {
        let mut slots = image.read_loaded(|loaded| Ok(Self::with_layout(loaded)))?;
        if image.has_sections {
            image.read(|elf| slots.read_sections(image, elf))?;
        } else {
            image.read_loaded(|loaded| {
                let (symbols, strings) = loaded.symbols()?;
                for relocations in loaded.relocations() {
                    slots.add(image, relocations, symbols, strings);
                }
                Ok(())
            })?;
        }
        Ok(slots)
    }

    fn with_layout(loaded: &Loaded<'_>) -> Self {
        let mut slots = Self::default();
        for header in loaded.headers {
            let range = header.p_vaddr(LE)..header.p_vaddr(LE).saturating_add(header.p_memsz(LE));
            if header.p_type(LE) == elf::PT_GNU_RELRO {
                slots.constant = range;
                slots.constant_offset = header.p_offset(LE);
            } else if header.p_type(LE) == elf::PT_LOAD && header.p_flags(LE).contains(elf::PF_W) {
                slots.writable.push(range);
            }
        }
        slots
    }

    /// A static program has relocations too, for its IFUNCs, and only the section headers list
    /// those.
    fn read_sections(&mut self, image: &Image, elf: &Elf<'_>) -> Result<()> {
        let table = elf.elf_dynamic_symbol_table();
        let strings = elf.elf_section_table().section(table.string_section());
        let strings = strings
            .and_then(|strings| strings.data(LE, elf.data()))
            .unwrap_or_default();
        for header in elf.elf_section_table().iter() {
            if let Some((relocations, _)) = header.rela(LE, elf.data())? {
                self.add(image, relocations, table.symbols(), strings);
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        image: &Image,
        relocations: &[elf::Rela64<LE>],
        symbols: &[elf::Sym64<LE>],
        strings: &[u8],
    ) {
        for relocation in relocations {
            let slot = relocation.r_offset.get(LE);
            let addend = relocation.r_addend.get(LE) as u64;
            let name = match relocation.r_type(LE, false) {
                kind if arch::SYMBOL_SLOTS.contains(&kind) => {
                    let symbol = symbols.get(relocation.r_sym(LE, false) as usize);
                    symbol.and_then(|symbol| strings.get(symbol.st_name(LE) as usize..))
                }
                arch::RESOLVED_SLOT => image.symbols.find(addend).map(|symbol| symbol.name),
                arch::RELATIVE_SLOT
                    if self.addresses.len() < MOST_SLOTS && image.is_code(addend) =>
                {
                    self.addresses.insert(slot, addend);
                    None
                }
                _ => None,
            };
            if let Some(name) = name
                && self.names.len() < MOST_SLOTS
                && self.name_bytes < MOST_NAME_BYTES
            {
                let name = until_nul(&name[..name.len().min(LONGEST_NAME)]);
                self.name_bytes += name.len();
                self.names
                    .insert(slot, String::from_utf8_lossy(name).into());
            }
        }
    }

    pub fn name(&self, slot: u64) -> Option<&str> {
        self.names.get(&slot).map(String::as_str)
    }

    /// The code whose address the dynamic linker puts into the slot, if a relocation says so.
    pub fn relocated(&self, slot: u64) -> Option<u64> {
        self.addresses.get(&slot).copied()
    }

    /// The code that the slot points to, if the program cannot change that.
    pub fn target(&self, image: &Image, slot: u64) -> Option<u64> {
        if !self.constant.contains(&slot) {
            return None;
        }
        if let Some(address) = self.relocated(slot) {
            return Some(address);
        }
        // With a fixed load address, or with packed relocations, the word is in the file itself.
        let mut word = [0; 8];
        image
            .file
            .read_exact_at(
                &mut word,
                self.constant_offset
                    .checked_add(slot - self.constant.start)?,
            )
            .ok()?;
        Some(u64::from_le_bytes(word)).filter(|&address| address != 0 && image.is_code(address))
    }

    /// Whether the address is that of data which the program can change.
    pub fn is_variable(&self, address: u64) -> bool {
        !self.constant.contains(&address)
            && self.writable.iter().any(|range| range.contains(&address))
    }
}

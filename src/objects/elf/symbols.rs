//! A file's function symbols.

use super::Elf;
use crate::text::until_nul;
use anyhow::Result;
use object::read::elf::{SectionHeader, Sym};
use object::{LittleEndian as LE, elf};

/// Longer names are cut. It also bounds the work on a string table with no terminators.
const LONGEST_NAME: usize = 4096;

struct Entry {
    address: u64,
    size: u32,
    name: u32,
    local: bool,
}

#[derive(Clone, Copy)]
pub struct Symbol<'a> {
    pub address: u64,
    pub size: u64,
    pub name: &'a [u8],
}

/// Sorted by address.
#[derive(Default)]
pub struct Symbols {
    entries: Vec<Entry>,
    strings: Vec<u8>,
    pub imports_ptrace: bool,
}

impl Symbols {
    /// From `.symtab` and `.dynsym`.
    pub fn read(elf: &Elf<'_>) -> Result<Self> {
        let mut symbols = Self::default();
        for table in [elf.elf_symbol_table(), elf.elf_dynamic_symbol_table()] {
            if table.is_empty() {
                continue;
            }
            let strings = elf.elf_section_table().section(table.string_section())?.data(LE, elf.data())?;
            let base = u32::try_from(symbols.strings.len())?;
            symbols.strings.extend_from_slice(strings);
            symbols.strings.push(0);
            for symbol in table.symbols() {
                if symbol.is_undefined(LE) {
                    let name = strings.get(symbol.st_name(LE) as usize..).unwrap_or_default();
                    symbols.imports_ptrace |= name.starts_with(b"ptrace\0");
                }
                let is_code = [elf::STT_FUNC, elf::STT_GNU_IFUNC].contains(&symbol.st_type());
                if is_code && !symbol.is_undefined(LE) && (symbol.st_name(LE) as usize) < strings.len() {
                    symbols.entries.push(Entry {
                        address: symbol.st_value(LE),
                        size: symbol.st_size(LE).try_into().unwrap_or(0),
                        name: base.saturating_add(symbol.st_name(LE)),
                        local: symbol.st_bind() == elf::STB_LOCAL,
                    });
                }
            }
        }
        symbols.entries.sort_unstable_by_key(|entry| entry.address);
        Ok(symbols)
    }

    fn symbol(&self, entry: &Entry) -> Symbol<'_> {
        let rest = self.strings.get(entry.name as usize..).unwrap_or_default();
        let name = until_nul(&rest[..rest.len().min(LONGEST_NAME)]);
        // `.symtab` spells out versions, as in malloc@@GLIBC_2.2.5.
        let name = name.split(|&byte| byte == b'@').next().unwrap_or(name);
        Symbol { address: entry.address, size: entry.size.into(), name }
    }

    pub fn iter(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.entries.iter().map(|entry| self.symbol(entry))
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.entries[..]) + self.strings.len()
    }

    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.entries.iter().map(|entry| entry.address)
    }

    /// The function whose stated size covers the address. Of its aliases, the one that a
    /// programmer would write: `strdup`, not `__strdup`.
    pub fn find(&self, address: u64) -> Option<Symbol<'_>> {
        let before = &self.entries[..self.entries.partition_point(|entry| entry.address <= address)];
        let covers = |entry: &&Entry| address - entry.address < u64::from(entry.size).max(1);
        let nearby = || before.iter().rev().take(64).filter(covers);
        let start = nearby().next()?.address;
        let best = nearby().filter(|entry| entry.address == start).min_by_key(|entry| {
            let name = self.symbol(entry).name;
            (entry.local, name.iter().take_while(|&&byte| byte == b'_').count(), name.len(), name)
        });
        best.map(|entry| self.symbol(entry)).filter(|symbol| !symbol.name.is_empty())
    }
}

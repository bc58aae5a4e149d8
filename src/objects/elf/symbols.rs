//! A file's function symbols.

use super::Elf;
use super::loaded::Loaded;
use crate::text::until_nul;
use anyhow::Result;
use object::read::elf::{SectionHeader, Sym};
use object::{LittleEndian as LE, elf};

/// Longer names are cut. It also bounds the work on a string table with no terminators.
pub(super) const LONGEST_NAME: usize = 4096;

struct Entry {
    address: u64,
    size: u32,
    name: u32,
    local: bool,
    is_resolver: bool,
}

#[derive(Clone, Copy)]
pub struct Symbol<'a> {
    pub address: u64,
    pub size: u64,
    pub name: &'a [u8],
    /// It is an IFUNC, whose code returns the address of the real function.
    pub is_resolver: bool,
}

/// The functions of other files whose use says something about a file.
const TELLING_IMPORTS: [&str; 6] = [
    "ptrace",
    "mprotect",
    "pkey_mprotect",
    "mremap",
    "madvise",
    "dl_iterate_phdr",
];

/// Sorted by address.
#[derive(Default)]
pub struct Symbols {
    entries: Vec<Entry>,
    strings: Vec<u8>,
    /// Those of `TELLING_IMPORTS` that it has.
    imports: Vec<&'static str>,
    /// False for a static program.
    pub has_imports: bool,
    /// The file has no `.symtab`, so these are only the functions that it exports.
    pub is_stripped: bool,
}

impl Symbols {
    /// From `.symtab` and `.dynsym`.
    pub fn read(elf: &Elf<'_>) -> Result<Self> {
        let mut symbols = Self {
            is_stripped: elf.elf_symbol_table().is_empty(),
            ..Self::default()
        };
        for table in [elf.elf_symbol_table(), elf.elf_dynamic_symbol_table()] {
            if table.is_empty() {
                continue;
            }
            let strings = elf
                .elf_section_table()
                .section(table.string_section())?
                .data(LE, elf.data())?;
            symbols.add(table.symbols(), strings)?;
        }
        Ok(symbols)
    }

    /// For a file with no section headers.
    pub fn read_dynamic(loaded: &Loaded<'_>) -> Result<Self> {
        let mut symbols = Self {
            is_stripped: true,
            ..Self::default()
        };
        let (table, strings) = loaded.symbols()?;
        symbols.add(table, strings)?;
        Ok(symbols)
    }

    fn add(&mut self, table: &[elf::Sym64<LE>], strings: &[u8]) -> Result<()> {
        let base = u32::try_from(self.strings.len())?;
        self.strings.extend_from_slice(strings);
        self.strings.push(0);
        for symbol in table {
            if symbol.is_undefined(LE) {
                let name = strings
                    .get(symbol.st_name(LE) as usize..)
                    .unwrap_or_default();
                let is_it = |import: &&str| {
                    name.strip_prefix(import.as_bytes())
                        .is_some_and(|it| it.starts_with(b"\0"))
                };
                self.imports.extend(
                    TELLING_IMPORTS
                        .into_iter()
                        .find(is_it)
                        .filter(|it| !self.imports.contains(it)),
                );
                self.has_imports |=
                    symbol.st_bind() == elf::STB_GLOBAL && symbol.st_type() == elf::STT_FUNC;
            }
            let is_code = [elf::STT_FUNC, elf::STT_GNU_IFUNC].contains(&symbol.st_type());
            if is_code && !symbol.is_undefined(LE) && (symbol.st_name(LE) as usize) < strings.len()
            {
                self.entries.push(Entry {
                    address: symbol.st_value(LE),
                    size: symbol.st_size(LE).try_into().unwrap_or(0),
                    name: base.saturating_add(symbol.st_name(LE)),
                    local: symbol.st_bind() == elf::STB_LOCAL,
                    is_resolver: symbol.st_type() == elf::STT_GNU_IFUNC,
                });
            }
        }
        self.entries.sort_unstable_by_key(|entry| entry.address);
        Ok(())
    }

    /// The name must be one of `TELLING_IMPORTS`.
    pub fn imports(&self, name: &str) -> bool {
        self.imports.contains(&name)
    }

    /// Adds those of the file's separate debug file.
    pub fn merge(&mut self, other: Self) {
        let Ok(base) = u32::try_from(self.strings.len()) else {
            return;
        };
        self.strings.extend(other.strings);
        self.entries
            .extend(other.entries.into_iter().map(|it| Entry {
                name: base.saturating_add(it.name),
                ..it
            }));
        self.entries.sort_unstable_by_key(|entry| entry.address);
    }

    fn symbol(&self, entry: &Entry) -> Symbol<'_> {
        let rest = self.strings.get(entry.name as usize..).unwrap_or_default();
        let name = until_nul(&rest[..rest.len().min(LONGEST_NAME)]);
        // `.symtab` spells out versions, as in malloc@@GLIBC_2.2.5.
        let name = name.split(|&byte| byte == b'@').next().unwrap_or(name);
        Symbol {
            address: entry.address,
            size: entry.size.into(),
            name,
            is_resolver: entry.is_resolver,
        }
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
        let before = &self.entries[..self
            .entries
            .partition_point(|entry| entry.address <= address)];
        let covers = |entry: &&Entry| address - entry.address < u64::from(entry.size).max(1);
        let nearby = || before.iter().rev().take(64).filter(covers);
        let start = nearby().next()?.address;
        let best = nearby()
            .filter(|entry| entry.address == start)
            .min_by_key(|entry| {
                let name = self.symbol(entry).name;
                (
                    entry.local,
                    name.iter().take_while(|&&byte| byte == b'_').count(),
                    name.len(),
                    name,
                )
            });
        best.map(|entry| self.symbol(entry))
            .filter(|symbol| !symbol.name.is_empty())
    }
}

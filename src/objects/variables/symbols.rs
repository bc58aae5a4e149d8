//! Where a file's variables are, by its symbols and its program headers.

use crate::objects::elf::Image;
use crate::objects::symbols::demangle;
use crate::text::until_nul;
use anyhow::Result;
use object::read::elf::{ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, elf};
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

/// Longer names are cut. It also bounds the work on a string table with no terminators.
const LONGEST_NAME: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    /// As the file was linked. For a thread-local variable, the offsets in the file's `Storage`.
    pub range: Range<u64>,
    /// Demangled, and without what the compiler or the linker has appended.
    pub name: Arc<str>,
}

/// The `PT_TLS` segment, of which each thread has a copy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Storage {
    pub size: u64,
    /// At least 1.
    pub alignment: u64,
    /// As the file was linked.
    pub address: u64,
}

#[derive(Default)]
pub struct Variables {
    /// Sorted, and not overlapping. Of several names for one variable, it has the most public.
    pub data: Vec<Variable>,
    /// The same.
    pub thread_local: Vec<Variable>,
    /// The writable segments as the file was linked, with `.bss`.
    pub writable: Vec<Range<u64>>,
    /// The address of the file's first byte, as it was linked.
    pub first_address: u64,
    pub storage: Option<Storage>,
}

impl Variables {
    /// `debug` is the separate debug file or the MiniDebugInfo. Symbols that cannot be read are
    /// left out, because the segments are of use without them.
    pub fn read(image: &Image, debug: Option<&Image>) -> Result<Self> {
        let segments = image.read_loaded(|loaded| Ok(Self::of_segments(loaded.headers)))?;
        let mut found = Found {
            budget: image.budget,
            ..Found::default()
        };
        for image in [Some(image), debug].into_iter().flatten() {
            let _ = found.add_file(image);
        }
        Ok(Self {
            data: without_overlaps(found.data),
            thread_local: without_overlaps(found.thread_local),
            ..segments
        })
    }

    fn of_segments(headers: &[elf::ProgramHeader64<LE>]) -> Self {
        let of_type = |wanted| headers.iter().filter(move |it| it.p_type(LE) == wanted);
        let writable = of_type(elf::PT_LOAD)
            .filter(|it| it.p_flags(LE).contains(elf::PF_W))
            .map(|it| it.p_vaddr(LE)..it.p_vaddr(LE).saturating_add(it.p_memsz(LE)));
        let first = of_type(elf::PT_LOAD).next();
        let storage = of_type(elf::PT_TLS).next().map(|it| Storage {
            size: it.p_memsz(LE),
            alignment: it.p_align(LE).max(1),
            address: it.p_vaddr(LE),
        });
        Self {
            writable: writable.collect(),
            first_address: first.map_or(0, |it| it.p_vaddr(LE).wrapping_sub(it.p_offset(LE))),
            storage,
            ..Self::default()
        }
    }
}

struct Candidate {
    variable: Variable,
    is_local: bool,
}

#[derive(Default)]
struct Found {
    data: Vec<Candidate>,
    thread_local: Vec<Candidate>,
    /// The bytes that names may still take. Any number of symbols can share one long name.
    budget: u64,
}

impl Found {
    fn add_file(&mut self, image: &Image) -> Result<()> {
        if !image.has_sections {
            return image.read_loaded(|loaded| {
                let (table, strings) = loaded.symbols()?;
                self.add_table(table, strings);
                Ok(())
            });
        }
        image.read(|elf| {
            for table in [elf.elf_dynamic_symbol_table(), elf.elf_symbol_table()] {
                if !table.is_empty() {
                    let strings = elf.elf_section_table().section(table.string_section())?;
                    self.add_table(table.symbols(), strings.data(LE, elf.data())?);
                }
            }
            Ok(())
        })
    }

    fn add_table(&mut self, table: &[elf::Sym64<LE>], strings: &[u8]) {
        for symbol in table {
            let list = match symbol.st_type() {
                elf::STT_OBJECT => &mut self.data,
                elf::STT_TLS => &mut self.thread_local,
                _ => continue,
            };
            let start = symbol.st_value(LE);
            let range = start..start.saturating_add(symbol.st_size(LE));
            let rest = strings.get(symbol.st_name(LE) as usize..);
            let rest = rest.unwrap_or_default();
            let raw = until_nul(&rest[..rest.len().min(LONGEST_NAME)]);
            if symbol.is_undefined(LE) || symbol.is_absolute(LE) || range.is_empty() {
                continue;
            }
            let name = source_name(raw);
            let cost = size_of::<Candidate>() + raw.len().max(name.len());
            let Some(left) = self.budget.checked_sub(cost as u64) else {
                return;
            };
            self.budget = left;
            if !name.is_empty() {
                list.push(Candidate {
                    variable: Variable { range, name },
                    is_local: symbol.is_local(),
                });
            }
        }
    }
}

/// The name that the programmer gave to a symbol's variable.
pub fn source_name(symbol: &[u8]) -> Arc<str> {
    // `.symtab` spells out versions, as in stdout@GLIBC_2.2.5.
    let mut symbol = symbol.split(|&byte| byte == b'@').next().unwrap_or(symbol);
    // Compilers keep static variables apart with endings such as .0, .lto_priv.0 and .llvm.1234.
    while let Some(dot) = symbol.iter().rposition(|&byte| byte == b'.')
        && let ending = &symbol[dot + 1..]
        && (ending.iter().all(u8::is_ascii_digit) || ending == b"lto_priv" || ending == b"llvm")
    {
        symbol = &symbol[..dot];
    }
    let name = demangle(symbol);
    // Clang calls a static variable in a function of C function.variable.
    if name.as_bytes() == symbol && !name.starts_with(['.', '_']) {
        return name.replace('.', "::").into();
    }
    // Rust's `thread_local!` keeps the value in a static inside a closure inside the named constant.
    let is_in_macro = name.ends_with("::VAL") || name.ends_with("::__RUST_STD_INTERNAL_VAL");
    let constant = ["::{{constant}}", "::{constant#", "::{K#"]
        .iter()
        .find_map(|scope| name.rfind(scope));
    let name = match constant {
        Some(end) if is_in_macro => &name[..end],
        _ => &name,
    };
    // `lazy_static!` keeps it in a method of a type that has the variable's name.
    let name = match name.split_once(" as core::ops::deref::Deref>::deref::__stability::LAZY") {
        Some((type_name, "")) => type_name.trim_start_matches('<'),
        _ => name,
    };
    name.replace("(anonymous namespace)::", "")
        .replace("[abi:cxx11]", "")
        .into()
}

/// Of variables that overlap, keeps the first and largest, under the name that a programmer would
/// write: `environ`, not `__environ`.
fn without_overlaps(mut candidates: Vec<Candidate>) -> Vec<Variable> {
    fn rank(candidate: &Candidate) -> (u64, bool, Reverse<u64>, bool, usize, usize, &str) {
        let Variable { range, name } = &candidate.variable;
        let underscores = name.bytes().take_while(|&byte| byte == b'_').count();
        (
            range.start,
            // LLVM merges small variables, and has a symbol for the whole as well as for each.
            name.contains("_MergedGlobals"),
            Reverse(range.end),
            candidate.is_local,
            underscores,
            name.len(),
            &**name,
        )
    }
    candidates.sort_unstable_by(|left, right| rank(left).cmp(&rank(right)));
    let mut variables: Vec<Variable> = candidates.into_iter().map(|it| it.variable).collect();
    variables.dedup_by(|next, previous| next.range.start < previous.range.end);
    variables
}

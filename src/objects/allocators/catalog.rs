//! The allocator functions that are known by name. A new allocator is a few rows here.

use crate::objects::elf::Symbols;
use foldhash::{HashMap, HashSet};
use std::str::FromStr;

/// Each row is a signature and the names that have it. A signature is a kind, then a word
/// for each argument: `size`, `count` (multiplies the size), `ptr`, or `_`. A kind ending in
/// `!` may throw or longjmp, and so never gets a return probe.
///
/// These names are also looked for after each of the prefixes below.
const FUNCTIONS: &[(&str, &str)] = &[
    ("alloc(size)", "malloc valloc pvalloc mallocx malloc_skip_new_handler"),
    ("alloc(count,size)", "calloc"),
    ("alloc(_,size)", "memalign aligned_alloc"),
    ("alloc-into(ptr,_,size)", "posix_memalign"),
    ("realloc(ptr,size)", "realloc rallocx"),
    ("realloc(ptr,count,size)", "reallocarray recalloc"),
    ("realloc-or-free(ptr,size)", "reallocf"),
    ("resize(ptr,size)", "xallocx"),
    ("free(ptr)", "free cfree vfree dallocx sdallocx sdallocx_noflags free_sized free_aligned_sized"),
    ("measure(ptr)", "malloc_usable_size malloc_size sallocx usable_size"),
];

/// A prefix counts only if the file has both a way to allocate and a way to free under it.
/// Any prefix of `mallocx` or `sdallocx` is added, since jemalloc can be built with any.
const PREFIXES: &[&str] = &["je_", "_rjem_", "tc_", "mi_", "dl", "rp", "sn_"];

/// Names that only one library has.
const EXACT: &[(&str, &str)] = &[
    ("alloc(_,size)", "malloc_zone_malloc malloc_zone_valloc"),
    ("alloc(_,count,size)", "malloc_zone_calloc"),
    ("alloc(_,_,size)", "malloc_zone_memalign"),
    ("realloc(_,ptr,size)", "malloc_zone_realloc"),
    ("free(_,ptr)", "malloc_zone_free"),
    // tcmalloc
    ("alloc!(size)", "tc_new tc_newarray tc_new_nothrow tc_newarray_nothrow tc_new_aligned tc_newarray_aligned"),
    ("alloc!(size)", "tc_new_aligned_nothrow tc_newarray_aligned_nothrow"),
    ("free(ptr)", "tc_delete tc_deletearray tc_delete_sized tc_deletearray_sized tc_delete_aligned"),
    ("free(ptr)", "tc_deletearray_aligned tc_delete_sized_aligned tc_deletearray_sized_aligned"),
    // mimalloc
    ("alloc(size)", "mi_malloc_small mi_zalloc mi_zalloc_small mi_malloc_aligned mi_malloc_aligned_at"),
    ("alloc(size)", "mi_zalloc_aligned mi_zalloc_aligned_at"),
    ("alloc(count,size)", "mi_mallocn mi_calloc_aligned mi_calloc_aligned_at"),
    ("alloc!(size)", "mi_new mi_new_aligned mi_new_nothrow mi_new_aligned_nothrow"),
    ("alloc!(count,size)", "mi_new_n"),
    ("alloc(_,size)", "mi_heap_malloc mi_heap_malloc_small mi_heap_zalloc mi_heap_malloc_aligned"),
    ("alloc(_,size)", "mi_heap_malloc_aligned_at mi_heap_zalloc_aligned mi_heap_zalloc_aligned_at"),
    ("alloc(_,count,size)", "mi_heap_calloc mi_heap_mallocn mi_heap_calloc_aligned mi_heap_calloc_aligned_at"),
    ("realloc(ptr,size)", "mi_rezalloc mi_realloc_aligned mi_realloc_aligned_at mi_rezalloc_aligned"),
    ("realloc(ptr,size)", "mi_rezalloc_aligned_at"),
    ("realloc!(ptr,size)", "mi_new_realloc"),
    ("realloc(ptr,count,size)", "mi_reallocn mi_recalloc_aligned mi_recalloc_aligned_at"),
    ("realloc(_,ptr,size)", "mi_heap_realloc mi_heap_rezalloc mi_heap_realloc_aligned"),
    ("realloc(_,ptr,count,size)", "mi_heap_reallocn mi_heap_recalloc"),
    ("free(ptr)", "mi_free_size mi_free_size_aligned mi_free_aligned"),
];

/// Every form of `operator new` and `operator delete`: a stem, then any of the endings.
const OPERATORS: [(&str, &[&str]); 2] =
    [("alloc!(size)", &["_Znwm", "_Znam"]), ("free(ptr)", &["_ZdlPv", "_ZdaPv", "_ZdlPvm", "_ZdaPvm"])];
const OPERATOR_ENDINGS: &[&str] = &["", "RKSt9nothrow_t", "St11align_val_t", "St11align_val_tRKSt9nothrow_t"];

/// Allocators by a symbol that gives each away, in the order in which they overrule one another.
const FAMILIES: &[(&str, &[&str])] = &[
    ("jemalloc", &["mallocx", "sdallocx"]),
    ("tcmalloc", &["tc_malloc"]),
    ("mimalloc", &["mi_malloc"]),
    ("glibc", &["__libc_memalign", "_int_malloc", "gnu_get_libc_version"]),
    ("musl", &["__libc_malloc_impl", "_dlstart", "__dls2b", "__simple_malloc"]),
];

/// What an allocator function does. Those that can release a block come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Release,
    Resize,
    /// As `reallocf`: a failure frees the block.
    ResizeOrFree,
    /// As `xallocx`: it returns the size reached.
    ResizeInPlace,
    Allocate,
    /// As `posix_memalign`: it stores the address where its pointer argument points.
    AllocateInto,
    /// As `malloc_usable_size`.
    Measure,
}

/// An allocator function: what it does, and which arguments (from 0) say what.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Signature {
    pub role: Role,
    pub size: Option<u8>,
    pub count: Option<u8>,
    pub pointer: Option<u8>,
    pub may_throw: bool,
}

impl Signature {
    fn parse(kind: &str, arguments: &str) -> Result<Self, String> {
        let words: Vec<&str> = arguments.split(',').map(str::trim).collect();
        if let Some(word) = words.iter().find(|word| !["size", "count", "ptr", "_"].contains(word)) {
            return Err(format!("an argument is size, count, ptr or _, not '{word}'"));
        }
        if words.len() > 6 {
            return Err("only the first six arguments can be named".into());
        }
        let position = |name: &str| words.iter().position(|word| *word == name).map(|index| index as u8);
        let (role, sized, pointed) = match kind.trim_end_matches('!') {
            "alloc" => (Role::Allocate, true, false),
            "alloc-into" => (Role::AllocateInto, true, true),
            "realloc" => (Role::Resize, true, true),
            "realloc-or-free" => (Role::ResizeOrFree, true, true),
            "resize" => (Role::ResizeInPlace, true, true),
            "free" => (Role::Release, false, true),
            "measure" => (Role::Measure, false, true),
            _ => return Err(format!("the kind is alloc, alloc-into, realloc or free, not '{kind}'")),
        };
        let needed = |name: &str, wanted: bool| match position(name) {
            None if wanted => Err(format!("{kind} needs an argument called {name}")),
            found => Ok(if wanted { found } else { None }),
        };
        let (size, pointer) = (needed("size", sized)?, needed("ptr", pointed)?);
        Ok(Self {
            role,
            size,
            count: if sized { position("count") } else { None },
            pointer,
            may_throw: kind.ends_with('!'),
        })
    }

    fn of_row(row: &str) -> Option<Self> {
        let (kind, arguments) = row.strip_suffix(')')?.split_once('(')?;
        Self::parse(kind, arguments).ok()
    }
}

/// A function of the user's own allocator, as `KIND:NAME(ARGUMENTS)`.
#[derive(Clone, Debug)]
pub struct Function {
    pub name: String,
    signature: Signature,
}

impl FromStr for Function {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = || {
            let (kind, call) = text.trim().split_once(':')?;
            let (name, arguments) = call.strip_suffix(')')?.rsplit_once('(')?;
            Some((kind, name.trim(), arguments)).filter(|_| !name.trim().is_empty())
        };
        let (kind, name, arguments) = parts().ok_or("write KIND:NAME(ARGUMENTS), such as 'alloc:pool_get(_,size)'")?;
        // Nothing is known of what it does on failure.
        Ok(Self { name: name.into(), signature: Signature { may_throw: true, ..Signature::parse(kind, arguments)? } })
    }
}

/// An allocator function that a file defines.
pub struct Found {
    pub name: String,
    pub address: u64,
    pub signature: Signature,
    pub named_by_user: bool,
}

pub struct Catalog {
    plain: HashMap<&'static str, Signature>,
    exact: HashMap<String, Signature>,
    pub own: Vec<Function>,
}

fn rows(table: &'static [(&str, &str)]) -> impl Iterator<Item = (&'static str, Signature)> {
    table.iter().flat_map(|(row, names)| names.split(' ').filter_map(|name| Some((name, Signature::of_row(row)?))))
}

impl Catalog {
    pub fn new(own: Vec<Function>) -> Self {
        let mut exact: HashMap<String, Signature> =
            rows(EXACT).map(|(name, signature)| (name.into(), signature)).collect();
        for (row, stems) in OPERATORS {
            let names =
                stems.iter().flat_map(|stem| OPERATOR_ENDINGS.iter().map(move |ending| format!("{stem}{ending}")));
            exact.extend(names.filter_map(|name| Some((name, Signature::of_row(row)?))));
        }
        exact.extend(own.iter().map(|function| (function.name.clone(), function.signature)));
        Self { plain: rows(FUNCTIONS).collect(), exact, own }
    }

    /// For a name that is imported, so that nothing else is known of its file.
    pub fn signature(&self, name: &str) -> Option<Signature> {
        self.exact.get(name).or_else(|| self.plain.get(name)).copied()
    }

    /// One for each address, under its plainest name.
    pub fn find(&self, symbols: &Symbols) -> Vec<Found> {
        let names = || symbols.iter().filter_map(|symbol| Some((str::from_utf8(symbol.name).ok()?, symbol.address)));
        let of_jemalloc =
            names().filter_map(|(name, _)| name.strip_suffix("sdallocx").or(name.strip_suffix("mallocx")));
        let mut prefixes: HashSet<&str> = of_jemalloc.take(16).chain(PREFIXES.iter().copied()).collect();
        prefixes.insert("");

        let mut found: Vec<(&str, Found)> = Vec::new();
        for (name, address) in names() {
            let prefixed =
                || prefixes.iter().find_map(|&prefix| Some((prefix, self.plain.get(name.strip_prefix(prefix)?)?)));
            if let Some((prefix, &signature)) = self.exact.get(name).map(|signature| ("", signature)).or_else(prefixed)
            {
                let named_by_user = self.own.iter().any(|function| function.name == name);
                found.push((prefix, Found { name: name.into(), address, signature, named_by_user }));
            }
        }
        let has = |prefix: &str, role: Role| found.iter().any(|(own, it)| *own == prefix && it.signature.role == role);
        prefixes.retain(|prefix| prefix.is_empty() || (has(prefix, Role::Allocate) && has(prefix, Role::Release)));

        let mut found: Vec<Found> =
            found.into_iter().filter(|(prefix, _)| prefixes.contains(prefix)).map(|(_, it)| it).collect();
        // If any alias may throw, the function may.
        found.sort_by_key(|it| (it.address, !it.named_by_user, !it.signature.may_throw, it.name.len()));
        found.dedup_by_key(|it| it.address);
        found.truncate(512);
        found
    }
}

/// The allocator's usual name, and its rank among those that a process may have at once.
pub fn family(symbols: &Symbols) -> Option<(usize, &'static str)> {
    let is_sign = |name: &[u8], sign: &&str| {
        name == sign.as_bytes() || (sign.ends_with("allocx") && name.ends_with(sign.as_bytes()))
    };
    let rank = FAMILIES
        .iter()
        .position(|(_, signs)| symbols.iter().any(|symbol| signs.iter().any(|sign| is_sign(symbol.name, sign))))?;
    Some((rank, FAMILIES[rank].0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_parses() {
        for (row, _) in FUNCTIONS.iter().chain(EXACT) {
            assert!(Signature::of_row(row).is_some(), "{row}");
        }
        assert!(Catalog::new(vec![]).signature("_ZnamSt11align_val_t").unwrap().may_throw);
    }

    #[test]
    fn own_functions_name_their_arguments() {
        let function: Function = "realloc:pool_grow(_, ptr, count, size)".parse().unwrap();
        let Signature { pointer, count, size, may_throw, .. } = function.signature;
        assert_eq!((&*function.name, pointer, count, size, may_throw), ("pool_grow", Some(1), Some(2), Some(3), true));
        assert_eq!("free:f(_)".parse::<Function>().unwrap_err(), "free needs an argument called ptr");
        assert!("pool_get".parse::<Function>().unwrap_err().starts_with("write KIND:NAME"));
    }
}

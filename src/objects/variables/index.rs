//! What one pass over all entries finds: the variables with fixed addresses, the definitions of
//! structures, and the scope that each entry is in. Everything else is read when it is asked for.

use super::entries::{Address, Entries, Entry, Offset};
use foldhash::HashSet;
use gimli::DwTag;
use std::hash::{BuildHasher, Hash};

/// Deeper scopes make a unit count as damaged.
const DEEPEST: usize = 64;
const LONGEST_QUALIFIED_NAME: usize = 16 << 10;

pub struct Placed {
    pub address: Address,
    pub entry: Offset,
    /// The bytes of the variable that come before the piece at this address.
    pub skipped: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Definition {
    /// A hash of its name, without the scope and the template arguments.
    stem: u32,
    /// The same, with the template arguments.
    name: u32,
    entry: Offset,
}

/// A namespace, a structure or a function.
struct Scope {
    start: Offset,
    end: Offset,
    parent: Option<u32>,
}

/// A scope that the pass is in.
struct OpenScope {
    depth: isize,
    /// Its index in `Index::scopes`.
    number: u32,
    /// A hash of its qualified name.
    path: u64,
    is_function: bool,
}

/// Each list is sorted.
#[derive(Default)]
pub struct Index {
    variables: Vec<Placed>,
    /// The variables outside functions that have no location.
    pub unplaced: Vec<Offset>,
    definitions: Vec<Definition>,
    scopes: Vec<Scope>,
}

pub fn is_record(tag: DwTag) -> bool {
    matches!(
        tag,
        gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type | gimli::DW_TAG_union_type
    )
}

pub fn is_alias(tag: DwTag) -> bool {
    matches!(
        tag,
        gimli::DW_TAG_typedef
            | gimli::DW_TAG_const_type
            | gimli::DW_TAG_volatile_type
            | gimli::DW_TAG_restrict_type
            | gimli::DW_TAG_atomic_type
    )
}

fn long_hash(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}

pub fn hash(name: &[u8]) -> u32 {
    long_hash(name) as u32
}

fn stem_hash(name: &[u8]) -> u32 {
    hash(name.split(|&byte| byte == b'<').next().unwrap_or(name))
}

impl Index {
    /// Of a damaged unit, it has what comes before the damage.
    pub fn new(entries: &Entries) -> Self {
        let mut index = Self::default();
        let mut seen = HashSet::default();
        for root in entries.roots() {
            index.add_unit(entries, root, &mut seen);
        }
        index.variables.sort_by_key(|it| it.address);
        index.definitions.sort_unstable();
        index
    }

    /// `seen` has a hash of each distinct definition. Every unit that includes a header describes
    /// its structures again, and the index keeps the first.
    fn add_unit(&mut self, entries: &Entries, root: Offset, seen: &mut HashSet<u64>) {
        let mut open: Vec<OpenScope> = Vec::new();
        let is_named = |tag| tag == gimli::DW_TAG_namespace || is_record(tag);
        let wanted = |_, tag| tag == gimli::DW_TAG_variable || is_named(tag);
        entries.walk(root, wanted, |depth, entry| {
            let Some(tag) = entry.tag else {
                if let Some(scope) = open.pop_if(|it| it.depth + 1 == depth) {
                    self.scopes[scope.number as usize].end = entry.offset;
                }
                return Some(());
            };
            if tag == gimli::DW_TAG_variable {
                if entry.is_unplaced() && !open.last().is_some_and(|it| it.is_function) {
                    entries.allowance.keep(size_of::<Offset>())?;
                    self.unplaced.push(entry.offset);
                }
                return self.add_variable(entries, entry);
            }
            if !is_named(tag) && tag != gimli::DW_TAG_subprogram {
                return Some(());
            }
            let name = entry.name.and_then(|it| entries.bytes(it));
            // Without a name, or with its scope elsewhere, an entry is taken to be like no other.
            let unique = (name.is_none() || entry.origin.is_some()).then_some(entry.offset);
            let path = long_hash((open.last().map(|it| it.path), name, unique));
            if let Some(name) = name
                && let Some(size) = entry.size.filter(|_| !entry.is_declaration)
                && seen.insert(long_hash((path, size, entry.line)))
            {
                entries.allowance.keep(4 * size_of::<Definition>())?;
                self.definitions.push(Definition {
                    stem: stem_hash(name),
                    name: hash(name),
                    entry: entry.offset,
                });
            }
            if entry.has_children {
                entries.allowance.keep(size_of::<Scope>())?;
                let number = self.scopes.len() as u32;
                self.scopes.push(Scope {
                    start: entry.offset,
                    end: entry.offset,
                    parent: open.last().map(|it| it.number),
                });
                open.push(OpenScope {
                    depth,
                    number,
                    path,
                    is_function: tag == gimli::DW_TAG_subprogram,
                });
            }
            (open.len() <= DEEPEST).then_some(())
        });
    }

    fn add_variable(&mut self, entries: &Entries, entry: &Entry) -> Option<()> {
        for piece in entries.pieces(entry) {
            // That is where the linker leaves a variable that it has discarded.
            if piece.address != Address::Data(0) {
                entries.allowance.keep(size_of::<Placed>())?;
                self.variables.push(Placed {
                    address: piece.address,
                    entry: entry.offset,
                    skipped: piece.skipped,
                });
            }
        }
        Some(())
    }

    pub fn variables_at(&self, address: Address) -> &[Placed] {
        equal_range(&self.variables, address, |it| it.address)
    }

    /// The structures that may have this unqualified name.
    pub fn definitions_of(&self, name: &[u8]) -> Vec<Offset> {
        let key = (stem_hash(name), hash(name));
        let found = equal_range(&self.definitions, key, |it| (it.stem, it.name));
        found.iter().map(|it| it.entry).collect()
    }

    /// The same, with any template arguments.
    pub fn instances_of(&self, stem: &str) -> Vec<Offset> {
        let found = equal_range(&self.definitions, hash(stem.as_bytes()), |it| it.stem);
        let mut entries: Vec<Offset> = found.iter().map(|it| it.entry).collect();
        entries.sort_unstable();
        entries
    }

    /// The namespace, structure or function that an entry is in.
    pub fn scope_of(&self, entry: Offset) -> Option<Offset> {
        let before = self.scopes.partition_point(|scope| scope.start < entry);
        let mut scope = &self.scopes[before.checked_sub(1)?];
        while scope.end <= entry {
            scope = &self.scopes[scope.parent? as usize];
        }
        Some(scope.start)
    }

    /// The entry's name behind those of its scopes. Scopes without a name are left out.
    pub fn qualified_name(&self, entries: &Entries, mut entry: Entry) -> Option<String> {
        let mut names = Vec::new();
        let mut length = 0;
        for depth in 0..DEEPEST {
            // A definition can stand outside the scope that has its declaration.
            let origins: Vec<Entry> = entries.with_origins(entry).collect();
            match origins.iter().find_map(|it| entries.name(it)) {
                Some(name) => {
                    length += name.len();
                    names.push(name);
                }
                None if depth == 0 => return None,
                None => {}
            }
            match self.scope_of(origins.last()?.offset) {
                Some(scope) if length < LONGEST_QUALIFIED_NAME => entry = entries.at(scope)?,
                _ => break,
            }
        }
        names.reverse();
        Some(names.join("::"))
    }

    /// Hashes of the names of the types that some structure starts with. A pointer to such a type
    /// often leads to the larger structure, as one to `PyObject` does.
    pub fn headers(&self, entries: &Entries) -> HashSet<u32> {
        let distinct = self.definitions.chunk_by(|a, b| a.name == b.name);
        // Templates are most of a C++ program's types, and seldom extend a type in this way.
        let plain = distinct.map(|same| same[0]).filter(|it| it.stem == it.name);
        let mut records: Vec<Offset> = plain.map(|it| it.entry).collect();
        records.sort_unstable();
        let mut headers = HashSet::default();
        for record in records {
            let mut first = None;
            let wanted = |depth, tag| {
                depth == 1 && matches!(tag, gimli::DW_TAG_member | gimli::DW_TAG_inheritance)
            };
            entries.walk(record, wanted, |_, entry| {
                first = entry.of_type.filter(|_| entry.position == Some(0));
                first.is_none().then_some(())
            });
            let next = |entry: &Entry| match entry.tag? {
                tag if is_alias(tag) => entries.at(entry.of_type?),
                _ => entries.at(entry.definition?),
            };
            let aliases = std::iter::successors(first.and_then(|it| entries.at(it)), next);
            let names = aliases.take(8).filter_map(|it| entries.bytes(it.name?));
            headers.extend(names.map(hash));
        }
        headers
    }
}

fn equal_range<T, K: Ord>(sorted: &[T], wanted: K, key: impl Fn(&T) -> K) -> &[T] {
    let start = sorted.partition_point(|it| key(it) < wanted);
    let end = sorted.partition_point(|it| key(it) <= wanted);
    &sorted[start..end]
}

//! From an entry, or from a class's name, to a type in the table.

use super::entries::{Entry, Offset};
use super::index::{hash, is_alias, is_record};
use super::type_names::{plain_name, rust_name, short_type_name, stem};
use super::types::{DEEPEST, POINTER_SIZE, Shape, Type, TypeId, Types};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;

/// Two definitions are taken for one type if they agree in this. In C, two source files can each
/// have their own `struct node`.
#[derive(PartialEq, Eq, Hash)]
struct Identity {
    name: Arc<str>,
    size: Option<u64>,
    line: Option<u32>,
}

/// The answers so far.
#[derive(Default)]
pub struct Resolved {
    by_entry: HashMap<Offset, Option<TypeId>>,
    by_identity: HashMap<Identity, TypeId>,
    /// What each name that is only declared stands for.
    by_declared_name: HashMap<String, Option<TypeId>>,
    /// The classes of each stem that was asked for, by their plain names. None if several have one.
    by_stem: HashMap<String, HashMap<String, Option<TypeId>>>,
}

impl Types {
    /// The type that an entry describes. None for void, and for one that cannot be read.
    pub fn at(&mut self, offset: Offset) -> Option<TypeId> {
        self.resolve(offset, 0)
    }

    fn resolve(&mut self, offset: Offset, depth: usize) -> Option<TypeId> {
        if let Some(&known) = self.resolved.by_entry.get(&offset) {
            return known;
        }
        if depth > DEEPEST {
            return None;
        }
        self.entries.allowance.keep(32)?;
        self.resolved.by_entry.insert(offset, None);
        let found = self.read(self.entries.at(offset)?, depth + 1);
        self.resolved.by_entry.insert(offset, found);
        found
    }

    fn read(&mut self, entry: Entry, depth: usize) -> Option<TypeId> {
        if let Some(definition) = entry.definition {
            return self.resolve(definition, depth);
        }
        match entry.tag? {
            gimli::DW_TAG_typedef => self.read_typedef(entry, depth),
            tag if is_alias(tag) => self.resolve(entry.of_type?, depth),
            tag if is_record(tag) && entry.is_declaration => self.read_declaration(entry),
            tag if is_record(tag) => self.read_record(entry, entry),
            gimli::DW_TAG_pointer_type
            | gimli::DW_TAG_reference_type
            | gimli::DW_TAG_rvalue_reference_type => self.read_pointer(entry, depth),
            gimli::DW_TAG_array_type => self.read_array(entry, depth),
            _ => self.read_plain(entry),
        }
    }

    /// A structure with no name of its own takes that of its typedef, and so does a number, such as
    /// C's `wchar_t`.
    fn read_typedef(&mut self, entry: Entry, depth: usize) -> Option<TypeId> {
        let mut target = self.entries.at(entry.of_type?)?;
        if let Some(definition) = target.definition {
            target = self.entries.at(definition)?;
        }
        if is_record(target.tag?) && target.name.is_none() && target.origin.is_none() {
            return self.read_record(target, entry);
        }
        let id = self.resolve(target.offset, depth)?;
        let is_global = self.index.scope_of(entry.offset).is_none();
        let name = self.entries.name(&entry);
        let Some(name) = name.filter(|it| is_global && !it.starts_with('_')) else {
            return Some(id);
        };
        if target.tag == Some(gimli::DW_TAG_base_type) {
            return self.add(Type {
                name: Some(name.into()),
                ..self[id].clone()
            });
        }
        // Programs write `PyObject` and `ngx_pool_t`, and not `_object` and `ngx_pool_s`.
        let is_private = |tag: &str| tag.starts_with('_') || tag.ends_with("_s");
        if target.tag.is_some_and(is_record) && self[id].name.as_deref().is_some_and(is_private) {
            self.rename(id, &name);
        }
        Some(id)
    }

    fn read_pointer(&mut self, entry: Entry, depth: usize) -> Option<TypeId> {
        let pointee = entry.of_type.and_then(|it| self.resolve(it, depth));
        // Code is not in the heap, so such a pointer need not cast doubt on others in its union.
        if pointee.is_some_and(|it| self[it] == function()) {
            return self.add(Type {
                alignment: POINTER_SIZE,
                ..Type::new(None, Some(POINTER_SIZE), Shape::Plain)
            });
        }
        // What a pointer to a pointer leads to is nearly always a table of them.
        let pointee = match pointee {
            Some(inner) if matches!(self[inner].shape, Shape::Pointer(_)) && !entry.is_rust => {
                let array = self.array_of(inner, None)?;
                self.add(Type {
                    is_guessed_table: true,
                    ..self[array].clone()
                })
            }
            _ => pointee,
        };
        let pointer = self.pointer_to(pointee)?;
        match self.entries.name(&entry) {
            Some(name) if entry.is_rust => self.add(Type {
                name: Some(rust_name(&name).into()),
                ..self[pointer].clone()
            }),
            _ => Some(pointer),
        }
    }

    fn read_array(&mut self, entry: Entry, depth: usize) -> Option<TypeId> {
        let mut array = self.resolve(entry.of_type?, depth)?;
        let tags = [gimli::DW_TAG_subrange_type];
        let dimensions = self.entries.children(entry.offset, &tags)?;
        for dimension in dimensions.iter().take(DEEPEST).rev() {
            array = self.array_of(array, dimension.count)?;
        }
        if entry.is_vector {
            return self.add(Type {
                alignment: self[array].size?,
                ..self[array].clone()
            });
        }
        Some(array)
    }

    fn read_plain(&mut self, entry: Entry) -> Option<TypeId> {
        if entry.tag == Some(gimli::DW_TAG_subroutine_type) {
            return self.add(function());
        }
        let name = self.index.qualified_name(&self.entries, entry);
        let name = name.map(|name| display_name(&name, &entry));
        let parts = if entry.is_complex { 2 } else { 1 };
        self.add(Type {
            alignment: entry.size.unwrap_or(1) / parts,
            ..Type::new(name.as_deref(), entry.size, Shape::Plain)
        })
    }

    /// `namer` is the entry that has the structure's name.
    fn read_record(&mut self, entry: Entry, namer: Entry) -> Option<TypeId> {
        let qualified = self.index.qualified_name(&self.entries, namer);
        let identity = Identity {
            name: qualified.as_deref().unwrap_or_default().into(),
            size: entry.size,
            line: entry.line,
        };
        if let Some(&id) = self.resolved.by_identity.get(&identity) {
            return Some(id);
        }
        self.entries.allowance.keep(identity.name.len())?;
        // Rust has no pointer that leads to an array without saying so, apart from raw ones.
        let own_name = namer.name.filter(|_| !entry.is_rust);
        let own_name = own_name.and_then(|name| self.entries.bytes(name));
        let id = self.add(Type {
            name: qualified.as_ref().map(|it| display_name(it, &entry).into()),
            size: entry.size,
            alignment: entry.alignment.max(namer.alignment).unwrap_or(1),
            shape: Shape::Unread {
                entry: entry.offset,
                name: identity.name.clone(),
            },
            name_hash: own_name.map(hash),
            is_guessed_table: false,
        })?;
        if qualified.is_some() {
            self.resolved.by_identity.insert(identity, id);
        }
        Some(id)
    }

    /// A structure that this unit only declares is the one of that name in other units, unless they
    /// disagree.
    fn read_declaration(&mut self, entry: Entry) -> Option<TypeId> {
        let name = self.index.qualified_name(&self.entries, entry)?;
        if let Some(&known) = self.resolved.by_declared_name.get(&name) {
            return known;
        }
        self.entries.allowance.keep(name.len())?;
        let mut definitions = HashSet::default();
        for offset in self.index.definitions_of(self.entries.bytes(entry.name?)?) {
            let definition = self.entries.at(offset)?;
            if self
                .index
                .qualified_name(&self.entries, definition)
                .as_ref()
                == Some(&name)
            {
                definitions.insert(self.read_record(definition, definition));
            }
        }
        let found = match Vec::from_iter(definitions)[..] {
            [only] => only,
            _ => self.undefined(&name),
        };
        self.resolved.by_declared_name.insert(name, found);
        found
    }

    /// The class with this name, which a demangler may have spelled otherwise than the compiler.
    pub fn named(&mut self, class: &str) -> Option<TypeId> {
        let wanted = plain_name(class);
        let stem = stem(class);
        if !self.resolved.by_stem.contains_key(&stem) {
            let instances = self.instances_of(&stem).unwrap_or_default();
            self.resolved.by_stem.insert(stem.clone(), instances);
        }
        *self.resolved.by_stem[&stem].get(&wanted)?
    }

    fn instances_of(&mut self, stem: &str) -> Option<HashMap<String, Option<TypeId>>> {
        let mut instances = HashMap::default();
        let mut seen = HashSet::default();
        for offset in self.index.instances_of(stem) {
            let entry = self.entries.at(offset)?;
            let id = self.read_record(entry, entry)?;
            if seen.insert(id) {
                let name = plain_name(&self.index.qualified_name(&self.entries, entry)?);
                self.entries.allowance.keep(name.len())?;
                instances
                    .entry(name)
                    .and_modify(|ambiguous| *ambiguous = None)
                    .or_insert(Some(id));
            }
        }
        Some(instances)
    }
}

fn function() -> Type {
    Type::new(Some("function"), None, Shape::Plain)
}

fn display_name(qualified: &str, entry: &Entry) -> String {
    if entry.is_rust {
        rust_name(qualified)
    } else {
        short_type_name(qualified)
    }
}

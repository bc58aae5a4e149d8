//! The table of types. Each unit of a file describes its types anew, and here each is once.

use super::cpp::Node;
use super::entries::{Entries, Entry, Offset};
use super::index::{Index, hash, is_alias, is_record};
use super::layout::Folding;
use super::type_names::{plain_name, rust_name, short_type_name, stem};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;

/// How far types may nest. A damaged file can have a type that contains itself.
pub const DEEPEST: usize = 48;
pub const POINTER_SIZE: u64 = 8;

/// Equal for one type, whichever compilation unit it was reached through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TypeId(u32);

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Field {
    pub offset: u64,
    /// As it is declared. Empty for a base class or an anonymous member.
    pub name: Arc<str>,
    /// What it adds to a path.
    pub label: Arc<str>,
    pub type_id: TypeId,
}

impl Field {
    pub fn new(offset: u64, label: &str, type_id: TypeId) -> Self {
        Self {
            offset,
            name: Arc::default(),
            label: label.into(),
            type_id,
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Shape {
    /// It has no pointers to data, or none that are known.
    Plain,
    Pointer(Option<TypeId>),
    /// It goes on to the end of its block if the type has no size.
    Array {
        element: TypeId,
        label: &'static str,
    },
    /// The fields of a union, or of Rust's `enum`, overlap.
    Record(Arc<[Field]>),
    /// A structure whose members have not been read yet.
    Unread {
        entry: Offset,
        name: Arc<str>,
    },
    /// A node of a container, which has not been laid out yet.
    Node(Node),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Type {
    pub name: Option<Arc<str>>,
    pub size: Option<u64>,
    /// The least that it has. Its fields can ask for more.
    pub alignment: u64,
    pub shape: Shape,
    /// For a structure that a program may have an array of, a hash of its unqualified name.
    pub name_hash: Option<u32>,
    /// It is declared as one pointer, and only taken for an array of them.
    pub is_guessed_table: bool,
}

impl Type {
    pub fn new(name: Option<&str>, size: Option<u64>, shape: Shape) -> Self {
        Self {
            name: name.map(Arc::from),
            size,
            alignment: 1,
            shape,
            name_hash: None,
            is_guessed_table: false,
        }
    }
}

/// Two definitions are taken for one type if they agree in this. In C, two source files can each
/// have their own `struct node`.
#[derive(PartialEq, Eq, Hash)]
struct Identity {
    name: Arc<str>,
    size: Option<u64>,
    line: Option<u32>,
}

pub struct Types {
    pub entries: Entries,
    pub index: Index,
    types: Vec<Type>,
    /// For each type, once it has been worked out.
    pub foldings: Vec<Option<Folding>>,
    /// See `Index::headers`.
    pub headers: Option<HashSet<u32>>,
    /// For a type and an offset, the type of a block that has such a value there.
    pub with_headers: HashMap<(TypeId, u64), TypeId>,
    /// The structures that are being read, one within another.
    pub nesting: usize,
    by_entry: HashMap<Offset, Option<TypeId>>,
    by_identity: HashMap<Identity, TypeId>,
    by_contents: HashMap<Type, TypeId>,
    /// What each name that is only declared stands for.
    by_declared_name: HashMap<String, Option<TypeId>>,
    /// The classes of each stem that was asked for, by their plain names. None if several have one.
    by_stem: HashMap<String, HashMap<String, Option<TypeId>>>,
}

impl std::ops::Index<TypeId> for Types {
    type Output = Type;

    fn index(&self, id: TypeId) -> &Type {
        &self.types[id.index()]
    }
}

impl TypeId {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

impl Types {
    pub fn new(entries: Entries) -> Self {
        Self {
            index: Index::new(&entries),
            entries,
            types: Vec::new(),
            foldings: Vec::new(),
            headers: None,
            with_headers: HashMap::default(),
            nesting: 0,
            by_entry: HashMap::default(),
            by_identity: HashMap::default(),
            by_contents: HashMap::default(),
            by_declared_name: HashMap::default(),
            by_stem: HashMap::default(),
        }
    }

    pub fn add(&mut self, new: Type) -> Option<TypeId> {
        if let Some(&id) = self.by_contents.get(&new) {
            return Some(id);
        }
        let name = new.name.as_ref().map_or(0, |it| it.len());
        self.entries.allowance.keep(4 * size_of::<Type>() + name)?;
        let id = TypeId(self.types.len().try_into().ok()?);
        self.by_contents.insert(new.clone(), id);
        self.types.push(new);
        self.foldings.push(None);
        Some(id)
    }

    pub fn set_shape(&mut self, id: TypeId, shape: Shape) {
        self.types[id.index()].shape = shape;
    }

    pub fn pointer_to(&mut self, pointee: Option<TypeId>) -> Option<TypeId> {
        let name = match pointee {
            Some(pointee) => {
                let name = self[pointee].name.as_deref();
                name.map(|name| format!("{}*", name.strip_suffix("[]").unwrap_or(name)))
            }
            None => Some("void*".into()),
        };
        let shape = Shape::Pointer(pointee);
        self.add(Type {
            alignment: POINTER_SIZE,
            ..Type::new(name.as_deref(), Some(POINTER_SIZE), shape)
        })
    }

    /// Without a `count`, it fills its block.
    pub fn array_of(&mut self, element: TypeId, count: Option<u64>) -> Option<TypeId> {
        let name = self[element].name.as_ref().map(|name| format!("{name}[]"));
        let size = count.map(|it| it.saturating_mul(self[element].size.unwrap_or(0)));
        let label = "[]";
        self.add(Type::new(
            name.as_deref(),
            size,
            Shape::Array { element, label },
        ))
    }

    /// A type for blocks that have a name and no pointers, such as a string's characters.
    pub fn opaque(&mut self, name: &str) -> Option<TypeId> {
        self.add(Type::new(Some(name), None, Shape::Plain))
    }

    /// The type that an entry describes. None for void, and for one that cannot be read.
    pub fn at(&mut self, offset: Offset) -> Option<TypeId> {
        self.resolve(offset, 0)
    }

    fn resolve(&mut self, offset: Offset, depth: usize) -> Option<TypeId> {
        if let Some(&known) = self.by_entry.get(&offset) {
            return known;
        }
        if depth > DEEPEST {
            return None;
        }
        self.entries.allowance.keep(32)?;
        self.by_entry.insert(offset, None);
        let found = self.read(self.entries.at(offset)?, depth + 1);
        self.by_entry.insert(offset, found);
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
            self.types[id.index()].name = Some(name.into());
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
        for dimension in dimensions
            .get(..dimensions.len().min(DEEPEST))?
            .iter()
            .rev()
        {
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
        if let Some(&id) = self.by_identity.get(&identity) {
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
            self.by_identity.insert(identity, id);
        }
        Some(id)
    }

    /// A structure that this unit only declares is the one of that name in other units, unless they
    /// disagree.
    fn read_declaration(&mut self, entry: Entry) -> Option<TypeId> {
        let name = self.index.qualified_name(&self.entries, entry)?;
        if let Some(&known) = self.by_declared_name.get(&name) {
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
        self.by_declared_name.insert(name, found);
        found
    }

    /// The class with this name, which a demangler may have spelled otherwise than the compiler.
    pub fn named(&mut self, class: &str) -> Option<TypeId> {
        let wanted = plain_name(class);
        let stem = stem(class);
        if !self.by_stem.contains_key(&stem) {
            let instances = self.instances_of(&stem).unwrap_or_default();
            self.by_stem.insert(stem.clone(), instances);
        }
        *self.by_stem[&stem].get(&wanted)?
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

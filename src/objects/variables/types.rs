//! The table of types. Each unit of a file describes its types anew, and here each is once.

use super::cpp::Node;
use super::entries::{Entries, Offset};
use super::index::Index;
use super::layout::Folding;
use super::resolve::Resolved;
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
    pub resolved: Resolved,
    by_contents: HashMap<Type, TypeId>,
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
            resolved: Resolved::default(),
            by_contents: HashMap::default(),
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

    pub fn rename(&mut self, id: TypeId, name: &str) {
        self.types[id.index()].name = Some(name.into());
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
}

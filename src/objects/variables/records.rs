//! The members of structures, read when a path first leads through them.

use super::entries::{Entry, Offset};
use super::types::{DEEPEST, Field, Shape, Type, TypeId, Types};
use super::{cpp, rust};
use std::sync::Arc;

/// A search for pointers looks at so many fields of a structure, and at so many in all.
const MOST_FIELDS: usize = 64;
const MOST_FIELDS_IN_ALL: usize = 1024;

/// A structure as it is declared.
pub struct Record<'a> {
    pub id: TypeId,
    pub entry: Entry,
    /// With its scopes, and without its template arguments.
    pub template: &'a str,
    /// With both.
    pub name: &'a str,
    pub fields: Vec<Field>,
}

/// A pointer somewhere among a structure's members, or theirs.
pub struct Pointer {
    pub offset: u64,
    /// The declared name of the innermost member.
    pub name: Arc<str>,
    pub pointee: Option<TypeId>,
}

impl Types {
    /// Never `Unread` or `Node`.
    pub fn shape(&mut self, id: TypeId) -> Shape {
        let shape = self[id].shape.clone();
        if !matches!(shape, Shape::Unread { .. } | Shape::Node(_)) {
            return shape;
        }
        if self.nesting > DEEPEST {
            return Shape::Plain;
        }
        // It stays so if it cannot be read, and is so for a damaged type that contains itself.
        self.set_shape(id, Shape::Plain);
        self.nesting += 1;
        let fields = match shape {
            Shape::Unread { entry, name } => self.read_fields(id, entry, &name),
            Shape::Node(node) => self.lay_out_node(id, node),
            _ => None,
        };
        self.nesting -= 1;
        if let Some(fields) = fields {
            self.set_shape(id, Shape::Record(fields.into()));
        }
        self[id].shape.clone()
    }

    pub fn fields(&mut self, id: TypeId) -> Vec<Field> {
        match self.shape(id) {
            Shape::Record(fields) => fields.to_vec(),
            _ => Vec::new(),
        }
    }

    fn read_fields(&mut self, id: TypeId, offset: Offset, name: &str) -> Option<Vec<Field>> {
        let entry = self.entries.at(offset)?;
        let mut fields = Vec::new();
        for member in self.members(offset)? {
            // Static members take no room, and a table of virtual functions is not in the heap.
            let is_data = !(member.is_declaration || member.is_artificial || member.is_bit_field);
            if is_data
                && member.position != Some(u64::MAX)
                && let Some(type_id) = member.of_type.and_then(|it| self.at(it))
            {
                let name = self.entries.name(&member).unwrap_or_default();
                let bytes = 2 * (size_of::<Field>() + name.len());
                self.entries.allowance.keep(bytes)?;
                let dot = if name.is_empty() { "" } else { "." };
                fields.push(Field {
                    offset: member.position.unwrap_or(0),
                    label: format!("{dot}{name}").into(),
                    name: name.into(),
                    type_id,
                });
            }
        }
        // An anonymous union in a library's class is the library's too.
        let scope = self.index.scope_of(offset).filter(|_| name.is_empty());
        let scope = scope.and_then(|it| {
            self.index
                .qualified_name(&self.entries, self.entries.at(it)?)
        });
        let name = &scope.map_or(name.into(), |it| it + "::");
        let record = Record {
            id,
            entry,
            template: name.split('<').next().unwrap_or(name),
            name,
            fields,
        };
        if entry.is_rust {
            rust::fields(self, record)
        } else {
            cpp::fields(self, record)
        }
    }

    /// With base classes, and with the variants of Rust's `enum`.
    fn members(&self, record: Offset) -> Option<Vec<Entry>> {
        let tags = [
            gimli::DW_TAG_member,
            gimli::DW_TAG_inheritance,
            gimli::DW_TAG_variant_part,
        ];
        let mut members = Vec::new();
        for child in self.entries.children(record, &tags)? {
            if child.tag != Some(gimli::DW_TAG_variant_part) {
                members.push(child);
                continue;
            }
            for variant in self
                .entries
                .children(child.offset, &[gimli::DW_TAG_variant])?
            {
                members.extend(self.entries.children(variant.offset, &tags[..1])?);
                if members.len() > u16::MAX.into() {
                    return None;
                }
            }
        }
        Some(members)
    }

    /// The type that a template was given as its parameter with this index.
    pub fn argument(&mut self, record: &Record<'_>, index: usize) -> Option<TypeId> {
        let tags = [gimli::DW_TAG_template_type_parameter];
        let parameters = self.entries.children(record.entry.offset, &tags)?;
        self.at(parameters.get(index)?.of_type?)
    }

    /// The pointers in these fields, but for those in arrays.
    pub fn pointers(&mut self, fields: &[Field]) -> Vec<Pointer> {
        let mut pointers = Vec::new();
        let mut pending: Vec<Field> = fields.iter().rev().cloned().collect();
        for _ in 0..MOST_FIELDS_IN_ALL {
            let Some(field) = pending.pop() else { break };
            match self.shape(field.type_id) {
                Shape::Pointer(pointee) => pointers.push(Pointer {
                    offset: field.offset,
                    name: field.name,
                    pointee,
                }),
                Shape::Record(inner) => {
                    pending.extend(inner.iter().take(MOST_FIELDS).rev().map(|it| Field {
                        offset: field.offset.saturating_add(it.offset),
                        ..it.clone()
                    }));
                }
                _ => {}
            }
        }
        pointers
    }

    /// A field in place of the pointer, which says what that really leads to.
    pub fn retarget(&mut self, pointer: &Pointer, label: &str, to: TypeId) -> Option<Field> {
        Some(Field {
            name: pointer.name.clone(),
            ..Field::new(pointer.offset, label, self.pointer_to(Some(to))?)
        })
    }

    /// A map's pair of a key and a value. In a path, `map[]` is the value.
    pub fn map_entry(&mut self, pair: TypeId) -> Option<TypeId> {
        // Empty base classes come before the two.
        let fields = self.fields(pair);
        let [.., key, value] = &fields[..] else {
            return Some(pair);
        };
        // A set is a map to nothing.
        let is_set = self[value.type_id].size == Some(0);
        let named_after = if is_set { key.type_id } else { pair };
        let fields = [
            Field::new(key.offset, key_label(is_set), key.type_id),
            Field::new(value.offset, "", value.type_id),
        ];
        self.add(Type {
            name: self[named_after].name.clone(),
            shape: Shape::Record(fields.into()),
            ..self[pair].clone()
        })
    }
}

pub fn key_label(is_set: bool) -> &'static str {
    if is_set { "" } else { ".<key>" }
}

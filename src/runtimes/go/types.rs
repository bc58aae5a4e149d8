//! The layouts of the runtime's structures, from the descriptions of types that it keeps for its
//! collector and for reflection. They are those of that very build, and are there in a stripped one.

use super::blocks::Blocks;
use anyhow::{Context, Result};

const KIND: u64 = 23;
const KIND_MASK: u64 = 31;
const ARRAY: u64 = 17;
const POINTER: u64 = 22;
const STRUCT: u64 = 25;
/// What follows the part that all types have: an element's type, or a structure's fields.
const ELEMENT: u64 = 48;
const FIELDS: u64 = 56;
const MOST_FIELDS: u64 = 256;

#[derive(Clone, Copy)]
pub struct Type<'a> {
    memory: &'a Blocks<'a>,
    address: u64,
}

impl<'a> Type<'a> {
    /// The first of the `candidates` that describes a structure with such a field.
    pub fn with_field(memory: &'a Blocks<'a>, candidates: &[u64], name: &str) -> Result<Self> {
        let mut types = candidates.iter().map(|&address| Self { memory, address });
        types
            .find(|it| it.field(name).is_ok())
            .with_context(|| format!("no type of the runtime's has a field {name}"))
    }

    fn kind(self) -> Option<u64> {
        Some(self.memory.number(self.address.checked_add(KIND)?, 1)? & KIND_MASK)
    }

    /// Its offset and its type.
    fn field(self, name: &str) -> Result<(u64, Self)> {
        let find = || {
            self.kind().filter(|&kind| kind == STRUCT)?;
            let [first, count] = self.memory.words(self.address.checked_add(FIELDS)?)?;
            (0..count.min(MOST_FIELDS)).find_map(|index| {
                let field = first.checked_add(24 * index)?;
                let [its_name, address, offset] = self.memory.words(field)?;
                // A name begins with a byte of flags.
                let is_it = self.memory.counted_string(its_name.checked_add(1)?)? == name;
                (is_it && offset < 1 << 20).then_some((offset, Self { address, ..self }))
            })
        };
        find().with_context(|| format!("a type of the runtime's has no field {name}"))
    }

    pub fn offset_of(self, name: &str) -> Result<u64> {
        Ok(self.field(name)?.0)
    }

    /// The type of a field, or of what it leads to through any pointers and arrays.
    pub fn behind(self, name: &str) -> Result<Self> {
        let element = |of: &Self| {
            of.kind().filter(|kind| [ARRAY, POINTER].contains(kind))?;
            let address = self.memory.field(of.address, ELEMENT)?;
            Some(Self { address, ..self })
        };
        let (_, first) = self.field(name)?;
        let chain = std::iter::successors(Some(first), element);
        Ok(chain.take(4).last().unwrap_or(first))
    }
}

//! What a file's debug information declares.

use crate::objects::Object;
use crate::objects::elf::Image;
use crate::objects::symbols::DebugFiles;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TypeId(u32);

/// The start of a `Variable`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Data(u64),
    ThreadLocal(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    /// Only if it says more than the symbol does.
    pub name: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub type_id: Option<TypeId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub path: String,
    pub pointee: Option<TypeId>,
}

pub struct Declarations {}

impl Declarations {
    pub fn read(_: &Object, _: &Image, _: &mut DebugFiles) -> Option<Self> {
        None
    }

    pub fn variable(&mut self, _: Address) -> Option<Declared> {
        None
    }

    pub fn member(&mut self, _: TypeId, _: u64) -> Option<Member> {
        None
    }

    pub fn fold_offset(&mut self, _: TypeId, offset: u64) -> u64 {
        offset
    }

    pub fn size(&mut self, _: TypeId) -> Option<u64> {
        None
    }

    pub fn name(&mut self, _: TypeId) -> Option<String> {
        None
    }

    pub fn named(&mut self, _: &str) -> Option<TypeId> {
        None
    }
}

//! A file's code, as the disassembler needs to know it.

use super::names::{Catalog, Found};
use super::signature::{Role, Signature};
use crate::arch::{CALL_PUSHES, Cfa, CodeFile, Destination, SP};
use crate::objects::elf::{Image, Slots};
use crate::objects::unwind::Rules;
use foldhash::HashMap;
use std::ops::Range;

pub struct File<'a> {
    pub image: &'a Image,
    pub rules: &'a Rules,
    pub slots: &'a Slots,
    catalog: &'a Catalog,
    functions: HashMap<u64, Signature>,
}

impl<'a> File<'a> {
    pub fn new(image: &'a Image, rules: &'a Rules, slots: &'a Slots, catalog: &'a Catalog) -> Self {
        Self {
            image,
            rules,
            slots,
            catalog,
            functions: HashMap::default(),
        }
    }

    /// The same file, in which these are the allocator functions.
    pub fn with(&self, found: &[Found]) -> Self {
        Self {
            functions: found
                .iter()
                .map(|function| (function.address, function.signature))
                .collect(),
            ..*self
        }
    }

    /// Whether the blocks that the destination hands out are seen.
    pub fn allocates(&self, destination: Destination<'_>) -> bool {
        match destination {
            Destination::Foreign(name) => self.catalog.allocates_elsewhere(name),
            _ => self
                .signature_of(destination)
                .is_some_and(|signature| signature.role.allocates()),
        }
    }

    /// If the destination is an allocator function, here or in another file.
    pub fn signature_of(&self, destination: Destination<'_>) -> Option<Signature> {
        match destination {
            Destination::Allocator(address) => self.functions.get(&address).copied(),
            Destination::AllocatorNamed(name) => self.catalog.signature(name),
            _ => None,
        }
    }
}

/// Whether a call of it takes over the block, so that its caller need not be followed further.
fn takes_over(signature: Signature) -> bool {
    !matches!(
        signature.role,
        Role::Measure | Role::Unreadable | Role::ReleaseAll
    )
}

impl CodeFile for File<'_> {
    fn bytes(&self, address: u64, length: u64) -> Vec<u8> {
        self.image.bytes(address, length)
    }

    fn import(&self, slot: u64) -> Option<&str> {
        self.slots.name(slot)
    }

    fn constant(&self, slot: u64) -> Option<u64> {
        self.slots.target(self.image, slot)
    }

    fn definition(&self, name: &str) -> Option<u64> {
        // A resolver's own code never runs on a call. What the string functions return is known
        // without theirs.
        let symbol = self
            .image
            .symbols
            .iter()
            .find(|symbol| symbol.name == name.as_bytes());
        symbol
            .filter(|symbol| !symbol.is_resolver && !name.starts_with("mem"))
            .map(|symbol| symbol.address)
    }

    fn is_allocator_name(&self, name: &str) -> bool {
        self.catalog.signature(name).is_some_and(takes_over)
    }

    fn is_allocator(&self, address: u64) -> bool {
        self.functions
            .get(&address)
            .copied()
            .is_some_and(takes_over)
    }

    fn has_frame_at(&self, address: u64) -> bool {
        let rule = self.rules.rule_at(address);
        rule.cfa == Cfa::Offset && (rule.base != SP || i64::from(rule.offset) > CALL_PUSHES as i64)
    }

    fn function_at(&self, address: u64) -> Option<Range<u64>> {
        self.rules.function_at(address)
    }
}

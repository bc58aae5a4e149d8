//! What a file's debug information declares about its variables.

use super::entries::{Address, Entries, Entry, Offset};
use super::layout::Member;
use super::symbols::{Variables, source_name};
use super::thread_locals;
use super::type_names::plain_name;
use super::types::{Field, Shape, Type, TypeId, Types};
use crate::objects::Object;
use crate::objects::elf::Image;
use crate::objects::symbols::DebugFiles;
use crate::text::from_bytes;
use anyhow::{Result, ensure};
use foldhash::HashMap;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    /// Only if it says more than the symbol does, as `function::cache` does.
    pub name: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub type_id: Option<TypeId>,
}

pub struct Declarations {
    types: Types,
    /// The symbol at the start of the thread-local storage. The linker leaves every thread-local
    /// variable that it has discarded there too.
    first_thread_local: Option<Arc<str>>,
    /// The thread-local variables that only their symbols give a place to.
    placed_by_name: HashMap<Address, (Offset, u64)>,
}

impl Declarations {
    /// From the file's own DWARF, or from its debug file. None if it has neither, and with a
    /// warning if they cannot be read.
    pub fn read(object: &Object, image: &Image, debug_files: &mut DebugFiles) -> Option<Self> {
        let debug = debug_files.find(object, image);
        let supplement = debug_files.supplement(object, debug.as_ref().unwrap_or(image));
        let read = Self::of_files(image, debug.as_ref(), supplement.as_ref());
        read.unwrap_or_else(|error| {
            let path = from_bytes(&object.path);
            let warning = format!("the members of variables in {path} have no names: {error:#}");
            debug_files.log().warn(warning);
            None
        })
    }

    pub(super) fn of_files(
        image: &Image,
        debug: Option<&Image>,
        supplement: Option<&Image>,
    ) -> Result<Option<Self>> {
        let with_dwarf = debug.unwrap_or(image);
        if !with_dwarf.has_sections {
            return Ok(None);
        }
        let entries = Entries::read(with_dwarf, supplement)?;
        if entries.roots().next().is_none() {
            return Ok(None);
        }
        let types = Types::new(entries);
        ensure!(
            !types.entries.allowance.is_used_up(),
            "its debug information is too large; raise --max-memory"
        );
        let index = &types.index;
        let at_start = index.variables_at(Address::ThreadLocal(0));
        let symbols = if at_start.is_empty() && index.unplaced.is_empty() {
            Vec::new()
        } else {
            Variables::read(image, debug)?.thread_local
        };
        let first = symbols.first().filter(|it| it.range.start == 0);
        Ok(Some(Self {
            first_thread_local: first.map(|it| it.name.clone()),
            placed_by_name: thread_locals::place_by_name(&types.entries, index, &symbols),
            types,
        }))
    }

    pub fn variable(&mut self, address: Address) -> Option<Declared> {
        let placed = self.types.index.variables_at(address).iter();
        let placed: Vec<_> = placed.map(|it| (it.entry, it.skipped)).collect();
        let by_location = placed.into_iter().find_map(|(entry, skipped)| {
            let entries = &self.types.entries;
            let origins: Vec<Entry> = entries.with_origins(entries.at(entry)?).collect();
            if address == Address::ThreadLocal(0) && !self.is_first_thread_local(&origins) {
                return None;
            }
            self.describe(&origins, skipped)
        });
        by_location.or_else(|| self.variable_by_name(address))
    }

    fn variable_by_name(&mut self, address: Address) -> Option<Declared> {
        let &(entry, size) = self.placed_by_name.get(&address)?;
        let entries = &self.types.entries;
        let origins: Vec<Entry> = entries.with_origins(entries.at(entry)?).collect();
        let declared = self.describe(&origins, 0)?;
        (self.types[declared.type_id?].size == Some(size)).then_some(declared)
    }

    fn is_first_thread_local(&self, origins: &[Entry]) -> bool {
        let entries = &self.types.entries;
        let Some(symbol) = &self.first_thread_local else {
            return false;
        };
        match origins
            .iter()
            .find_map(|it| entries.bytes(it.linkage_name?))
        {
            Some(linkage_name) => source_name(linkage_name) == *symbol,
            None => {
                let name = origins.iter().find_map(|it| entries.name(it));
                symbol.rsplit([':', '.']).next() == name.as_deref()
            }
        }
    }

    /// `origins` are a variable's entries, from its definition to its first declaration.
    fn describe(&mut self, origins: &[Entry], skipped: u64) -> Option<Declared> {
        let types = &mut self.types;
        let of_type = origins.iter().find_map(|it| it.of_type);
        let mut type_id = of_type.and_then(|it| types.at(it));
        // A variable that takes no room has the address of the next.
        if type_id.is_some_and(|it| types[it].size == Some(0)) {
            return None;
        }
        if skipped > 0 {
            type_id = type_id.and_then(|whole| piece(types, whole, skipped));
        }
        let declaration = *origins.last()?;
        let scope = types.index.scope_of(declaration.offset);
        let scope = scope.and_then(|it| types.entries.at(it)?.tag);
        let name = match scope {
            Some(gimli::DW_TAG_subprogram) if !declaration.is_rust => {
                types.index.qualified_name(&types.entries, declaration)
            }
            _ => None,
        };
        let file = origins.iter().find(|it| it.file.is_some());
        let file = file.and_then(|it| types.entries.file(it));
        // What `thread_local!` declares is placed in the macro, and not where that is used.
        let is_in_macro = |file: &String| file.contains("library/std/src/");
        let file = file.filter(|it| !(declaration.is_rust && is_in_macro(it)));
        let line = origins.iter().find_map(|it| it.line);
        Some(Declared {
            // Clang does not say which function it is, if that was inlined everywhere.
            name: name
                .filter(|it| it.contains("::"))
                .map(|it| plain_name(&it)),
            line: line.filter(|_| file.is_some()),
            file,
            type_id,
        })
    }

    /// The pointer that is declared at this offset in a block of the type, which may be an array of
    /// it. Of a union, it gives only what is true of all the members that have a pointer there.
    pub fn member(&mut self, of: TypeId, offset: u64) -> Option<Member> {
        self.types.member(of, offset)
    }

    /// One offset for the same place in all the elements of an array. It has the same `member`.
    pub fn fold_offset(&mut self, of: TypeId, offset: u64) -> u64 {
        self.types.fold_offset(of, offset)
    }

    /// The type of a whole block, into which a pointer to `pointee` leads at this offset. Offsets
    /// in that type count from the start of the block, and it has a name only if the block is an
    /// array of the pointee.
    pub fn entered_at(&mut self, pointee: TypeId, offset: u64) -> Option<TypeId> {
        self.types.entered_at(pointee, offset)
    }

    /// None for a type that fills its block, such as the elements of a vector, and for a node.
    #[cfg(test)]
    pub fn size(&mut self, of: TypeId) -> Option<u64> {
        self.types[of].size
    }

    /// As a programmer would write it. None for an anonymous structure.
    pub fn name(&mut self, of: TypeId) -> Option<String> {
        self.types[of].name.as_deref().map(String::from)
    }

    /// The class with this demangled name, if there is just one.
    pub fn named(&mut self, class: &str) -> Option<TypeId> {
        self.types.named(class)
    }
}

/// A type for what is left of a value without its first bytes, as far as its first pointer. That is
/// all there is to a piece, because the optimizer splits a variable into scalars.
fn piece(types: &mut Types, whole: TypeId, skipped: u64) -> Option<TypeId> {
    let member = types.member(whole, skipped)?;
    let pointer = types.pointer_to(member.pointee)?;
    let shape = Shape::Record([Field::new(0, &member.path, pointer)].into());
    types.add(Type::new(None, types[pointer].size, shape))
}

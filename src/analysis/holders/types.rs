//! The declared types of the modules that have debug information.

use super::modules::{Files, ModuleId, Modules};
use crate::model::is_byte;
use crate::objects::variables::{Address, Declarations, Declared, TypeId};
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Type {
    module: ModuleId,
    id: TypeId,
}

pub struct Member {
    pub path: String,
    pub pointee: Option<Type>,
}

/// None stands for a module that has turned out to have no debug information.
#[derive(Default)]
pub struct Types(BTreeMap<ModuleId, Option<Declarations>>);

impl Types {
    /// Returns whether more is known now.
    pub fn read(&mut self, id: ModuleId, modules: &Modules, files: &mut Files) -> bool {
        if self.0.contains_key(&id) {
            return false;
        }
        let object = &modules.0[id as usize].object;
        let image = object.image.as_ref();
        let declarations =
            image.and_then(|image| Declarations::read(object, image, &mut files.debug_files));
        self.0.entry(id).or_insert(declarations).is_some()
    }

    #[inline]
    fn of(&mut self, module: ModuleId) -> Option<&mut Declarations> {
        self.0.get_mut(&module)?.as_mut()
    }

    pub fn variable(
        &mut self,
        module: ModuleId,
        address: Address,
    ) -> Option<(Declared, Option<Type>)> {
        let declared = self.of(module)?.variable(address)?;
        let its_type = declared.type_id.map(|id| Type { module, id });
        Some((declared, its_type))
    }

    pub fn named(&mut self, class: &str) -> Option<Type> {
        self.0.iter_mut().find_map(|(&module, declarations)| {
            let id = declarations.as_mut()?.named(class)?;
            Some(Type { module, id })
        })
    }

    /// A block of single bytes is always an array of them.
    pub fn name_of_block(&mut self, of: Type) -> Option<String> {
        let name = self.of(of.module)?.name(of.id)?;
        let brackets = if is_byte(&name) { "[]" } else { "" };
        Some(name + brackets)
    }

    /// All the offsets that have the same member give the same result.
    #[inline]
    pub fn fold_offset(&mut self, of: Type, offset: u64) -> u64 {
        self.of(of.module)
            .map_or(offset, |it| it.fold_offset(of.id, offset))
    }

    /// The type of the block that a pointer leads into, `inset` bytes from its start.
    #[inline]
    pub fn of_block(&mut self, pointee: Type, inset: u64) -> Option<Type> {
        if inset == 0 {
            return Some(pointee);
        }
        let id = self.of(pointee.module)?.entered_at(pointee.id, inset)?;
        Some(Type { id, ..pointee })
    }

    pub fn member(&mut self, of: Type, offset: u64) -> Option<Member> {
        let declarations = self.of(of.module)?;
        let member = declarations.member(of.id, offset)?;
        Some(Member {
            path: member.path,
            pointee: member.pointee.map(|id| Type { id, ..of }),
        })
    }
}

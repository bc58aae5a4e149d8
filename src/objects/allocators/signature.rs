//! What an allocator function does, and the notation for that.

use std::str::FromStr;

/// What an allocator function does. Those that can release a block come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Release,
    /// Every block of a linked list. The signature's `count` is the offset of the link in a block.
    ReleaseChain,
    /// As `mi_heap_destroy`: it releases blocks, and does not say which.
    ReleaseAll,
    Resize,
    /// As `reallocf`: a failure frees the block.
    ResizeOrFree,
    /// As `xallocx`: it returns the size reached.
    ResizeInPlace,
    /// As `reallocarr`: its pointer argument points to the block's address, which it replaces.
    ResizeInto,
    Allocate,
    /// As `posix_memalign`: it stores the address where its pointer argument points.
    AllocateInto,
    /// It may hand out a block, but its arguments do not tell which or how large. Each call counts
    /// as lost.
    Unreadable,
    /// As `malloc_usable_size`.
    Measure,
}

impl Role {
    pub fn releases(self) -> bool {
        matches!(self, Self::Release | Self::ReleaseChain | Self::ReleaseAll)
    }

    /// Whether it hands out blocks that can be tracked.
    pub fn allocates(self) -> bool {
        !self.releases() && !matches!(self, Self::Unreadable | Self::Measure)
    }
}

/// How a request's size follows from the arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Sizing {
    /// `size` times `count`.
    #[default]
    Bytes,
    /// `size` machine words.
    Words,
    /// The block is a string. `size` points to the original, and `count` limits its length. If
    /// there is a `pointer` and it is not null, that is the caller's own buffer, and no block is
    /// made.
    String,
}

/// An allocator function: what it does, and which arguments (from 0) say what.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Signature {
    pub role: Role,
    pub sizing: Sizing,
    pub size: Option<u8>,
    pub count: Option<u8>,
    pub pointer: Option<u8>,
    pub may_throw: bool,
}

impl Signature {
    fn parse(kind: &str, arguments: &str) -> Result<Self, String> {
        let words: Vec<&str> = arguments.split(',').map(str::trim).collect();
        // The role and the sizing, then the words for the size, the count and the pointer.
        let (role, sizing, names) = match kind.trim_end_matches('!') {
            "alloc" => (Role::Allocate, Sizing::Bytes, ["size", "count", ""]),
            "alloc-words" => (Role::Allocate, Sizing::Words, ["size", "", ""]),
            "alloc-string" => (
                Role::Allocate,
                Sizing::String,
                ["string", "limit", "buffer"],
            ),
            "alloc-into" => (Role::AllocateInto, Sizing::Bytes, ["size", "count", "ptr"]),
            "realloc" => (Role::Resize, Sizing::Bytes, ["size", "count", "ptr"]),
            "realloc-or-free" => (Role::ResizeOrFree, Sizing::Bytes, ["size", "count", "ptr"]),
            "realloc-into" => (Role::ResizeInto, Sizing::Bytes, ["size", "count", "ptr"]),
            "resize" => (Role::ResizeInPlace, Sizing::Bytes, ["size", "count", "ptr"]),
            "free" => (Role::Release, Sizing::Bytes, ["", "", "ptr"]),
            "free-chain" => (Role::ReleaseChain, Sizing::Bytes, ["", "link", "ptr"]),
            "free-all" => (Role::ReleaseAll, Sizing::Bytes, ["", "", ""]),
            "unreadable" => (Role::Unreadable, Sizing::Bytes, ["", "", ""]),
            "measure" => (Role::Measure, Sizing::Bytes, ["", "", "ptr"]),
            _ => {
                return Err(format!(
                    "the kind is alloc, alloc-into, realloc or free, not '{kind}'"
                ));
            }
        };
        let is_known = |word: &&str| {
            ["size", "count", "ptr", "_"].contains(word)
                || (!word.is_empty() && names.contains(word))
        };
        if let Some(word) = words.iter().find(|word| !is_known(word)) {
            return Err(format!(
                "an argument is size, count, ptr or _, not '{word}'"
            ));
        }
        if words.len() > 6 {
            return Err("only the first six arguments can be named".into());
        }
        let position = |name: &str| match words.iter().position(|word| *word == name) {
            Some(index) => Ok(Some(index as u8)),
            None if ["", "count", "limit", "buffer"].contains(&name) => Ok(None),
            None => Err(format!("{kind} needs an argument called {name}")),
        };
        let [size, count, pointer] = names.map(position);
        Ok(Self {
            role,
            sizing,
            size: size?,
            count: count?,
            pointer: pointer?,
            may_throw: kind.ends_with('!'),
        })
    }

    /// From `KIND(ARGUMENTS)`.
    pub fn of_row(row: &str) -> Option<Self> {
        let (kind, arguments) = row.strip_suffix(')')?.split_once('(')?;
        Self::parse(kind, arguments).ok()
    }
}

/// A function of the user's own allocator, as `KIND:NAME(ARGUMENTS)`.
#[derive(Clone, Debug)]
pub struct Function {
    pub name: String,
    pub(super) signature: Signature,
}

impl FromStr for Function {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = || {
            let (kind, call) = text.trim().split_once(':')?;
            let (name, arguments) = call.strip_suffix(')')?.rsplit_once('(')?;
            Some((kind, name.trim(), arguments)).filter(|_| !name.trim().is_empty())
        };
        let (kind, name, arguments) =
            parts().ok_or("write KIND:NAME(ARGUMENTS), such as 'alloc:pool_get(_,size)'")?;
        // Nothing is known of what it does on failure.
        Ok(Self {
            name: name.into(),
            signature: Signature {
                may_throw: true,
                ..Signature::parse(kind, arguments)?
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn own_functions_name_their_arguments() {
        let function: Function = "realloc:pool_grow(_, ptr, count, size)".parse().unwrap();
        let Signature {
            pointer,
            count,
            size,
            may_throw,
            ..
        } = function.signature;
        assert_eq!(
            (&*function.name, pointer, count, size, may_throw),
            ("pool_grow", Some(1), Some(2), Some(3), true)
        );
        assert_eq!(
            "free:f(_)".parse::<Function>().unwrap_err(),
            "free needs an argument called ptr"
        );
        assert!(
            "pool_get"
                .parse::<Function>()
                .unwrap_err()
                .starts_with("write KIND:NAME")
        );
    }
}

//! Who holds a process's heap. These names are JSON's too.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HolderKind {
    /// A global or static one.
    Variable,
    ThreadLocal,
    /// A function's frames, on any threads' stacks.
    Stack,
    /// Memory that is none of those, and no heap's.
    Mapping,
    /// Nothing points to the blocks.
    Lost,
    /// A variable in the language of the runtime that has this name.
    #[serde(untagged)]
    Runtime(#[serde(deserialize_with = "super::usage::leaked")] RuntimeName),
}

/// With an alias, serde does not try to borrow it from the text that it reads.
type RuntimeName = &'static str;

/// A holder, or one step of a path from it. It has all the blocks that are reached through it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    /// A step has the kind of its holder.
    pub kind: HolderKind,
    /// For a step, the whole path, such as `server.db.dict`. Siblings differ in this or in the type.
    pub name: String,
    /// Where the variable or the function is declared.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    /// Resident, with the allocator's headers.
    pub bytes: u64,
    pub count: u64,
    /// For a step, that of its own blocks. For a holder, that of the step which says most about it.
    #[serde(rename = "type")]
    pub class: Option<String>,
    /// The blocks that the step itself leads to, without those under them. A holder has none.
    pub own_bytes: u64,
    pub own_count: u64,
    /// What the program may use of each of its own blocks, if they are all of one size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block_size: Option<u64>,
    /// Largest first. What is too small or too deep to be listed is still in `bytes` and `count`.
    pub children: Vec<Holder>,
}

pub fn is_byte(class: &str) -> bool {
    [
        "char",
        "signed char",
        "unsigned char",
        "u_char",
        "int8_t",
        "uint8_t",
        "u8",
    ]
    .contains(&class)
}

impl Holder {
    /// Its type, unless it is a buffer: "9 x char[]" says less than the size of the blocks does.
    pub fn telling_class(&self) -> Option<&str> {
        let is_bytes = |class: &str| class.strip_suffix("[]").is_some_and(is_byte);
        self.class.as_deref().filter(|class| !is_bytes(class))
    }

    /// Of the steps with a type and half of the bytes: the one with the most blocks, and rather an
    /// object than the buffer that it points to.
    pub fn most_telling_step(&self) -> Option<&Self> {
        let path = std::iter::successors(self.children.first(), |step| step.children.first());
        let steps =
            path.filter(|step| step.telling_class().is_some() && 2 * step.bytes >= self.bytes);
        steps.max_by_key(|step| (!step.children.is_empty(), step.own_count))
    }
}

/// Those of a stack's blocks that one holder has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StackHolder {
    pub kind: HolderKind,
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    /// The way to the largest share of them, such as `server.db.dict`.
    pub path: String,
    /// As the stack counts them.
    pub bytes: u64,
    pub count: u64,
}

impl StackHolder {
    /// Leaves one for each holder, with the largest first.
    pub fn merge(holders: &mut Vec<Self>) {
        holders.sort_by(|one, other| {
            one.identity()
                .cmp(&other.identity())
                .then(other.bytes.cmp(&one.bytes))
        });
        holders.dedup_by(|other, kept| {
            let is_same = other.identity() == kept.identity();
            if is_same {
                kept.bytes = kept.bytes.saturating_add(other.bytes);
                kept.count = kept.count.saturating_add(other.count);
            }
            is_same
        });
        holders.sort_by_key(|holder| std::cmp::Reverse(holder.bytes));
    }

    fn identity(&self) -> (HolderKind, &str) {
        (self.kind, &self.name)
    }
}

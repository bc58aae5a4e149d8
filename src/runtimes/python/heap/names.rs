//! The words of which paths are made.
//!
//! The name of an attribute can be data: `setattr(cache, token, user)`. So one is shown only if some
//! code object has that name too. The code at the top of a module is gone once that is loaded, so
//! for its variables and those of its classes it is then enough that their names are interned.

use super::containers::Reader;
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

/// A type's name, or what a step adds to a path.
pub type Word = u32;

/// For a pointer that has no name.
pub const NOTHING: Word = 0;
pub const ITEM: Word = 1;
pub const KEY: Word = 2;
const FIRST_WORDS: [&str; 3] = ["", "[]", ".keys()"];
const MOST_REMEMBERED: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scope {
    /// A variable of a module whose own code has gone, or of a class in that.
    Global,
    Attribute,
    Local,
    Closure,
}

pub struct Names {
    words: IndexSet<String, foldhash::fast::RandomState>,
    in_code: HashSet<String>,
    /// The strings that have been put into that, by their addresses.
    noted: HashSet<u64>,
    steps: HashMap<(u64, Scope), Word>,
}

impl Names {
    pub fn new() -> Self {
        Self {
            words: FIRST_WORDS.into_iter().map(String::from).collect(),
            in_code: HashSet::default(),
            noted: HashSet::default(),
            steps: HashMap::default(),
        }
    }

    pub fn word(&mut self, text: String) -> Word {
        self.words.insert_full(text).0 as Word
    }

    pub fn text(&self, word: Word) -> &str {
        &self.words[word as usize]
    }

    /// `names` is a code object's tuple of the globals and attributes that it uses.
    pub fn note_code(&mut self, reader: &mut Reader<'_>, names: u64) {
        for name in reader.short_tuple(names) {
            if self.noted.insert(name) {
                self.in_code.extend(reader.string(name));
            }
        }
    }

    /// The step for a variable whose name is the string at that address.
    #[inline]
    pub fn step(&mut self, reader: &mut Reader<'_>, name: u64, scope: Scope) -> Word {
        if let Some(&word) = self.steps.get(&(name, scope)) {
            return word;
        }
        let is_from_code = match scope {
            Scope::Global => reader.is_interned(name),
            Scope::Attribute => false,
            Scope::Local | Scope::Closure => true,
        };
        let is_plain = |text: &str| text.chars().all(|it| it == '_' || it.is_alphanumeric());
        let is_shown =
            |text: &String| (is_from_code && is_plain(text)) || self.in_code.contains(text);
        let text = reader.string(name).filter(is_shown);
        let text = text.as_deref().unwrap_or("*");
        let word = self.word(match scope {
            Scope::Global | Scope::Attribute => format!(".{text}"),
            Scope::Local => format!(".<locals>.{text}"),
            Scope::Closure => format!(".<closure>.{text}"),
        });
        if self.steps.len() == MOST_REMEMBERED {
            self.steps.clear();
        }
        self.steps.insert((name, scope), word);
        word
    }
}

//! What a language's runtime tells of its own memory. These names are JSON's too.

use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct RuntimeUsage {
    pub name: String,
    /// None if it could not be told.
    pub version: Option<String>,
    /// How much of its own heap the process's holders account for, beside `malloc`'s.
    #[serde(default)]
    pub heap_used_bytes: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<RuntimeTable>,
}

/// One way to divide up some of a runtime's memory, such as its objects by type.
#[derive(Default, Serialize, Deserialize)]
pub struct RuntimeTable {
    /// What the rows count, as a plural in lower case: "objects", "goroutines".
    pub name: String,
    /// The heading in text.
    pub title: String,
    /// The formats for stacks draw its rows beside the holders. No two such tables, and no holder,
    /// may count the same bytes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_drawn: bool,
    /// Largest first.
    pub rows: Vec<RuntimeRow>,
}

/// A baseline's row is matched by its name and its frames, so the name has no address or count.
#[derive(Default, Serialize, Deserialize)]
pub struct RuntimeRow {
    pub name: String,
    pub bytes: u64,
    pub count: u64,
    /// Lines that text shows under the name, such as where the goroutines were started.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub details: Vec<String>,
    /// Innermost first. Text leaves them out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub frames: Vec<SourcePlace>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SourcePlace {
    pub function: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Advice {
    pub cause: String,
    pub next: String,
}

impl RuntimeUsage {
    pub fn table(&self, name: &str) -> Option<&RuntimeTable> {
        self.tables.iter().find(|table| table.name == name)
    }

    /// Its name, and its version if that is known.
    pub fn title(&self) -> String {
        match &self.version {
            Some(version) => format!("{} {version}", self.name),
            None => self.name.clone(),
        }
    }
}

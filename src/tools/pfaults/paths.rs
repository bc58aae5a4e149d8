//! The paths of the files that faults were in.

use crate::bpf::FileNumbers;
use crate::model::FileId;
use anyhow::Result;
use foldhash::HashMap;

struct Entry {
    path: String,
    /// Since the last interval ended.
    is_used: bool,
}

pub struct Paths {
    numbers: FileNumbers,
    entries: HashMap<FileId, Entry>,
    /// The files whose numbers were given up at the last report. A fault under way may have used
    /// one after all.
    withdrawn: Vec<FileId>,
}

impl Paths {
    pub fn new(numbers: FileNumbers) -> Self {
        Self {
            numbers,
            entries: HashMap::default(),
            withdrawn: Vec::new(),
        }
    }

    pub fn add(&mut self, file: FileId, path: String) {
        self.entries.insert(
            file,
            Entry {
                path,
                is_used: true,
            },
        );
    }

    pub fn of(&mut self, file: FileId) -> Option<&str> {
        let entry = self.entries.get_mut(&file)?;
        entry.is_used = true;
        Some(&entry.path)
    }

    /// Forgets the files that had no fault in it, to make room for others.
    pub fn end_interval(&mut self) -> Result<()> {
        for file in &self.withdrawn {
            self.entries.remove(file);
        }
        self.withdrawn = self
            .numbers
            .withdraw(|file| self.entries.get(&file).is_some_and(|entry| !entry.is_used))?;
        self.entries
            .values_mut()
            .for_each(|entry| entry.is_used = false);
        Ok(())
    }
}

//! The maps in which mmfilepage counts, and that of the files' numbers.

use super::map::Map;
use super::types::{
    command, file_and_command, file_entry, file_key, file_name, file_pages, process,
};
use super::{Hook, Program, decode};
use crate::model::{FileId, FilePages, ProcessPages};
use crate::text::from_c_string;
use anyhow::Result;
use foldhash::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// The counts of the processes that have not been reaped.
pub struct PageCounts(Map<u32, process>);

impl PageCounts {
    pub fn of(program: &Program) -> Result<Self> {
        program.map("processes").map(Self)
    }

    pub fn processes(&self) -> Result<Vec<ProcessPages>> {
        Ok(self
            .0
            .entries()?
            .iter()
            .map(|(_, process)| decode::pages(process))
            .collect())
    }
}

/// A file, and a command unless there was no room for that.
type Key = (FileId, Option<[u8; 16]>);

pub struct FileCounts {
    program: Rc<Program>,
    pub numbers: FileNumbers,
    commands: Map<file_and_command, file_pages>,
    /// What did not fit in `commands`.
    files: Map<FileId, file_pages>,
    /// The pages added and deleted that reports of intervals have had.
    reported: HashMap<Key, (u64, u64)>,
}

impl FileCounts {
    pub fn of(program: &Rc<Program>) -> Result<Self> {
        let numbers = FileNumbers::of(program)?;
        let commands = program.map("command_pages")?;
        let files = program.map("file_pages")?;
        Ok(Self {
            program: program.clone(),
            numbers,
            commands,
            files,
            reported: HashMap::default(),
        })
    }

    /// A file and a command can come more than once, and then their counts add up. With
    /// `as_interval`, these counts are left out of later ones.
    pub fn read(&mut self, as_interval: bool) -> Result<Vec<FilePages>> {
        self.settle_fresh_pages()?;
        let commands = self
            .commands
            .entries()?
            .into_iter()
            .map(|(key, pages)| ((key.file, Some(key.comm)), pages));
        let files = self
            .files
            .entries()?
            .into_iter()
            .map(|(file, pages)| ((file, None), pages));
        let reported = std::mem::take(&mut self.reported);
        let mut all = Vec::new();
        for (key, mut pages) in commands.chain(files) {
            let before = reported.get(&key).copied().unwrap_or_default();
            // Only an idle entry is taken out, since to take a busy one could lose an event that is
            // just being added.
            if as_interval && (pages.added, pages.deleted) == before {
                pages = self.take(key).unwrap_or(pages);
            } else if as_interval {
                self.reported.insert(key, (pages.added, pages.deleted));
            }
            let added = pages.added - before.0;
            let deleted = pages.deleted - before.1;
            if added + deleted > 0 {
                all.push(FilePages {
                    file: key.0,
                    comm: key.1.map(|comm| from_c_string(&comm)),
                    added,
                    deleted,
                });
            }
        }
        Ok(all)
    }

    fn settle_fresh_pages(&self) -> Result<()> {
        let settle = |arguments: &[u64]| {
            self.program
                .run(Hook::FreshPages.name(), arguments, None)
                .map(drop)
        };
        if !self.program.is_basic {
            return settle(&[]);
        }
        let pages = self.program.map::<u64, command>("fresh_pages")?.entries()?;
        pages.into_iter().try_for_each(|(page, _)| settle(&[page]))
    }

    fn take(&self, (file, comm): Key) -> Option<file_pages> {
        match comm {
            Some(comm) => self.commands.take(&file_and_command { file, comm }),
            None => self.files.take(&file),
        }
    }
}

/// What `bpf/file_names.h` knows of each file's name.
pub struct FileNames {
    program: Rc<Program>,
    names: Map<FileId, file_name>,
}

impl FileNames {
    pub fn of(program: &Rc<Program>) -> Result<Self> {
        Ok(Self {
            program: program.clone(),
            names: program.map("file_names")?,
        })
    }

    /// Has BPF send the record of each of these again, if its path has changed. Returns how many
    /// found no room in the ring. Those are tried again the next time.
    pub fn check(&self, files: impl IntoIterator<Item = FileId>) -> Result<u64> {
        let deadline = Instant::now() + Duration::from_secs(3);
        let is_unsent = |file: FileId| {
            self.program
                .run("check_path", &[file.into()], None)
                .map(|result| result != 0)
        };
        let mut unsent = 0;
        for file in files {
            while is_unsent(file)? {
                if Instant::now() > deadline {
                    unsent += 1;
                    break;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(unsent)
    }

    pub fn forget(&self, file: FileId) {
        self.names.take(&file);
    }
}

pub struct FileNumbers(Map<file_key, file_entry>);

impl FileNumbers {
    pub fn of(program: &Program) -> Result<Self> {
        program.map("files").map(Self)
    }

    /// Each of these files gets a new number if it is met again. Returns the old ones.
    pub fn withdraw(&self, is_idle: impl Fn(FileId) -> bool) -> Result<Vec<FileId>> {
        let idle = self
            .0
            .entries()?
            .into_iter()
            .filter(|(_, entry)| is_idle(entry.id));
        Ok(idle
            .filter_map(|(key, _)| Some(self.0.take(&key)?.id))
            .collect())
    }
}

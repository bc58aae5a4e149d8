//! The rows of `--by-file`: each file's pages, and the commands that added and deleted them.

use super::mounts::Mounts;
use super::report::{CommandPart, FileRow};
use crate::model::{FileId, FilePages, SeenFile};
use crate::source::bpf::FileCounts;
use anyhow::Result;
use foldhash::{HashMap, HashSet};
use std::cmp::Reverse;
use std::collections::BTreeMap;

const UNKNOWN: &str = "[unknown]";

pub struct Files {
    kernel: FileCounts,
    is_delta: bool,
    /// For the next report.
    counts: Vec<FilePages>,
    paths: HashMap<FileId, String>,
    mounts: Mounts,
    /// The files whose numbers were given up at the last report. An event under way may have used one after all.
    withdrawn: Vec<FileId>,
}

impl Files {
    pub fn new(kernel: FileCounts, is_delta: bool) -> Self {
        let (counts, paths, mounts, withdrawn) = Default::default();
        Self { kernel, is_delta, counts, paths, mounts, withdrawn }
    }

    pub fn add(&mut self, file: &SeenFile) {
        self.paths.insert(file.id, self.mounts.path_of(file));
    }

    /// With intervals, a file that has had a whole one with no event is forgotten.
    pub fn read_counts(&mut self) -> Result<()> {
        let was_active: HashSet<FileId> = self.counts.iter().map(|pages| pages.file).collect();
        self.counts = self.kernel.read(self.is_delta)?;
        if self.is_delta {
            let is_active: HashSet<FileId> = self.counts.iter().map(|pages| pages.file).collect();
            for file in self.withdrawn.iter().filter(|file| !is_active.contains(file)) {
                self.paths.remove(file);
            }
            self.withdrawn.retain(|file| is_active.contains(file));
            let is_idle = |file| was_active.contains(&file) && !is_active.contains(&file);
            self.withdrawn.extend(self.kernel.numbers.withdraw(is_idle)?);
        }
        Ok(())
    }

    /// Largest first. Files that had one path, such as a file and the one that replaced it, share a row.
    pub fn rows(&self) -> Vec<FileRow> {
        let mut by_path = HashMap::<&str, Vec<&FilePages>>::default();
        for pages in &self.counts {
            by_path.entry(self.paths.get(&pages.file).map_or(UNKNOWN, String::as_str)).or_default().push(pages);
        }
        let mut rows: Vec<FileRow> = by_path.into_iter().map(|(path, counts)| row(path, &counts)).collect();
        rows.sort_by(|a, b| {
            (b.cache_add, b.cache_del).cmp(&(a.cache_add, a.cache_del)).then_with(|| a.path.cmp(&b.path))
        });
        rows
    }
}

fn row(path: &str, counts: &[&FilePages]) -> FileRow {
    let mut by_comm = BTreeMap::<&str, CommandPart>::new();
    for pages in counts {
        let comm = pages.comm.as_deref().unwrap_or(UNKNOWN);
        let part = by_comm.entry(comm).or_insert_with(|| CommandPart { comm: comm.into(), cache_add: 0, cache_del: 0 });
        part.cache_add += pages.added;
        part.cache_del += pages.deleted;
    }
    // The sort is stable, so equal parts stay in the order of their names.
    let mut commands: Vec<CommandPart> = by_comm.into_values().collect();
    commands.sort_by_key(|part| Reverse((part.cache_add, part.cache_del)));
    FileRow {
        path: path.into(),
        cache_add: commands.iter().map(|part| part.cache_add).sum(),
        cache_del: commands.iter().map(|part| part.cache_del).sum(),
        commands,
    }
}

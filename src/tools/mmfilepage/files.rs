//! The rows of `--by-file`: each file's pages, and the commands that added and deleted them.

use super::mounts::Mounts;
use super::report::{CommandPart, FileRow};
use crate::bpf::{FileCounts, FileNames, Program};
use crate::model::{FileId, FilePages, Loss, Losses, SeenFile};
use anyhow::Result;
use foldhash::{HashMap, HashSet};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

const UNKNOWN: &str = "[unknown]";

/// What a row is known by.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Name {
    path: String,
    is_deleted: bool,
}

pub struct Files {
    kernel: FileCounts,
    kernel_names: FileNames,
    is_delta: bool,
    /// For the next report.
    counts: Vec<FilePages>,
    /// The latest of each.
    names: HashMap<FileId, Name>,
    /// How many of those are known to be out of date.
    stale_names: u64,
    mounts: Mounts,
    /// The files whose numbers were given up at the last report. An event under way may have used
    /// one after all.
    withdrawn: Vec<FileId>,
}

impl Files {
    pub fn new(program: &Rc<Program>, is_delta: bool) -> Result<Self> {
        Ok(Self {
            kernel: FileCounts::of(program)?,
            kernel_names: FileNames::of(program)?,
            is_delta,
            counts: Vec::new(),
            names: HashMap::default(),
            stale_names: 0,
            mounts: Mounts::default(),
            withdrawn: Vec::new(),
        })
    }

    pub fn add(&mut self, file: &SeenFile) {
        // A deleted file has lost its name by the time that its pages go, and keeps the last one
        // here.
        let last = self.names.remove(&file.id).filter(|_| file.path.is_empty());
        let path = last.map_or_else(|| self.mounts.path_of(file), |name| name.path);
        self.names.insert(
            file.id,
            Name {
                path,
                is_deleted: file.is_deleted,
            },
        );
    }

    pub fn add_losses(&self, losses: &mut Losses) {
        losses.add(
            Loss::Stacks,
            self.stale_names,
            "files are under a name that they no longer have; raise --buffer-size",
        );
    }

    /// With intervals, a file that has had a whole one with no event is forgotten.
    pub fn read_counts(&mut self) -> Result<()> {
        let was_active: HashSet<FileId> = self.counts.iter().map(|pages| pages.file).collect();
        self.counts = self.kernel.read(self.is_delta)?;
        let is_active: HashSet<FileId> = self.counts.iter().map(|pages| pages.file).collect();
        self.stale_names = self.kernel_names.check(is_active.iter().copied())?;
        if self.is_delta {
            for file in self
                .withdrawn
                .iter()
                .filter(|file| !is_active.contains(file))
            {
                self.names.remove(file);
                self.kernel_names.forget(*file);
            }
            self.withdrawn.retain(|file| is_active.contains(file));
            let is_idle = |file| was_active.contains(&file) && !is_active.contains(&file);
            self.withdrawn
                .extend(self.kernel.numbers.withdraw(is_idle)?);
        }
        Ok(())
    }

    /// Largest first. The deleted files that had one path share a row.
    pub fn rows(&self) -> Vec<FileRow> {
        let unknown = Name {
            path: UNKNOWN.into(),
            is_deleted: false,
        };
        let mut by_name = HashMap::<&Name, Vec<&FilePages>>::default();
        for pages in &self.counts {
            by_name
                .entry(self.names.get(&pages.file).unwrap_or(&unknown))
                .or_default()
                .push(pages);
        }
        let mut rows: Vec<FileRow> = by_name
            .into_iter()
            .map(|(name, counts)| row(name, &counts))
            .collect();
        rows.sort_by(|a, b| {
            let by_size = (b.cache_add, b.cache_del).cmp(&(a.cache_add, a.cache_del));
            by_size.then_with(|| (&a.path, a.deleted).cmp(&(&b.path, b.deleted)))
        });
        rows
    }
}

fn row(name: &Name, counts: &[&FilePages]) -> FileRow {
    let mut by_comm = BTreeMap::<&str, CommandPart>::new();
    for pages in counts {
        let comm = pages.comm.as_deref().unwrap_or(UNKNOWN);
        let part = by_comm.entry(comm).or_insert_with(|| CommandPart {
            comm: comm.into(),
            cache_add: 0,
            cache_del: 0,
        });
        part.cache_add += pages.added;
        part.cache_del += pages.deleted;
    }
    // The sort is stable, so equal parts stay in the order of their names.
    let mut commands: Vec<CommandPart> = by_comm.into_values().collect();
    commands.sort_by_key(|part| Reverse((part.cache_add, part.cache_del)));
    FileRow {
        path: name.path.clone(),
        deleted: name.is_deleted,
        cache_add: commands.iter().map(|part| part.cache_add).sum(),
        cache_del: commands.iter().map(|part| part.cache_del).sum(),
        commands,
    }
}

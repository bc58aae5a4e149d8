//! The rows of `--by-file`: each file's pages, and the commands that added and deleted them.

use super::report::{CommandPart, FileRow};
use crate::model::{FileId, FilePages};
use foldhash::HashMap;
use std::cmp::Reverse;
use std::collections::BTreeMap;

const UNKNOWN: &str = "[unknown]";

/// Largest first. Files that had one path, such as a file and the one that replaced it, share a row.
pub fn rows(counts: &[FilePages], paths: &HashMap<FileId, String>) -> Vec<FileRow> {
    let mut by_path = HashMap::<&str, Vec<&FilePages>>::default();
    for pages in counts {
        by_path.entry(paths.get(&pages.file).map_or(UNKNOWN, String::as_str)).or_default().push(pages);
    }
    let mut rows: Vec<FileRow> = by_path.into_iter().map(|(path, counts)| row(path, &counts)).collect();
    rows.sort_by(|a, b| (b.cache_add, b.cache_del).cmp(&(a.cache_add, a.cache_del)).then_with(|| a.path.cmp(&b.path)));
    rows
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

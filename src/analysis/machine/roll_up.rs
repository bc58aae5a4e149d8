//! Finds the directories that matter, among very many that each have a little.

use std::collections::BTreeMap;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub count: u64,
    pub bytes: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.bytes += other.bytes;
    }
}

/// More directories than this side by side, as in a cache that is spread by hash, are one finding.
const CROWD: usize = 16;

/// What has come up to a directory from those in it.
#[derive(Default)]
struct Gathered {
    own: Tally,
    /// Those that have enough to be listed.
    children: Vec<(PathBuf, Tally)>,
}

/// A directory that has less than `enough` gives it to its parent, unless it is at the top. So does
/// one that does not stand out in a crowd.
pub fn roll_up(
    directories: impl IntoIterator<Item = (PathBuf, Tally)>,
    enough: u64,
) -> Vec<(PathBuf, Tally)> {
    // A path's bytes sort after its parent's, and compare much faster than its components.
    let mut waiting = BTreeMap::<_, Gathered>::new();
    for (path, tally) in directories {
        waiting.entry(path.into_os_string()).or_default().own += tally;
    }
    let mut kept = Vec::new();
    while let Some((path, Gathered { mut own, children })) = waiting.pop_last() {
        let sum: u64 = children.iter().map(|(_, tally)| tally.bytes).sum();
        let least = if children.len() > CROWD { sum / 10 } else { 0 };
        for (path, tally) in children {
            if tally.bytes >= least {
                kept.push((path, tally));
            } else {
                own += tally;
            }
        }
        let path = PathBuf::from(path);
        match path
            .parent()
            .map(|it| waiting.entry(it.into()).or_default())
        {
            Some(parent) if own.bytes < enough => parent.own += own,
            Some(parent) => parent.children.push((path, own)),
            None => kept.extend((own.count > 0).then_some((path, own))),
        }
    }
    kept
}

//! The processes under a process. A server's first process is often its smallest.

use crate::report::explanation::{Descendant, Descendants};
use crate::target;
use crate::text::from_bytes;
use foldhash::{HashMap, HashSet};

/// Less than this is no process's problem.
const WORTH_A_WORD: u64 = 16 << 20;

/// The children of every process, but for this tool and what it has started.
pub struct Families(HashMap<i32, Vec<i32>>);

impl Families {
    pub fn now() -> Self {
        let mut children = HashMap::<i32, Vec<i32>>::default();
        for pid in target::all_pids().filter(|&pid| pid as u32 != std::process::id()) {
            if let Some(stat) = target::stat(pid) {
                children.entry(stat.ppid).or_default().push(pid);
            }
        }
        Self(children)
    }

    /// All that are under any of these, and are not one of them.
    pub fn under(&self, pids: &[i32]) -> Vec<i32> {
        let mut seen: HashSet<i32> = pids.iter().copied().collect();
        let mut found = Vec::new();
        let mut waiting = pids.to_vec();
        while let Some(pid) = waiting.pop() {
            for &child in self.0.get(&pid).into_iter().flatten() {
                if seen.insert(child) {
                    found.push(child);
                    waiting.push(child);
                }
            }
        }
        found
    }
}

/// None unless they are large, both in themselves and beside their parent.
pub fn if_large(pids: &[i32], parents_bytes: u64) -> Option<Descendants> {
    let with_size = |&pid: &i32| Some((target::resident_bytes(pid)?, pid));
    let sizes: Vec<(u64, i32)> = pids.iter().filter_map(with_size).collect();
    let rss_bytes = sizes.iter().map(|(bytes, _)| bytes).sum();
    let &(largest_bytes, largest) = sizes.iter().max()?;
    (rss_bytes >= WORTH_A_WORD.max(parents_bytes / 4)).then(|| Descendants {
        count: sizes.len() as u64,
        rss_bytes,
        largest: Descendant {
            pid: largest,
            comm: from_bytes(&target::comm(largest).unwrap_or_default()),
            rss_bytes: largest_bytes,
        },
    })
}

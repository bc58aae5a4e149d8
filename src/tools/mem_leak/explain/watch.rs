//! Whether something is growing now. A trace that begins now has something to report only if it is.

use crate::model::{CgroupPartKind, CgroupUsage};
use crate::target::{self, Status, cgroup_usage};
use std::path::Path;
use std::time::Duration;

/// The sizes are read three times, this far apart. A size has to rise both times, since one step
/// may be its last.
const STEP: Duration = Duration::from_millis(100);

/// Which of a process's sizes rose.
#[derive(Clone, Copy, Default)]
pub struct Rising {
    /// Resident or swapped.
    pub anonymous: bool,
    pub shared: bool,
    pub page_tables: bool,
}

pub struct Watch {
    /// In the order of the PIDs.
    pub processes: Vec<Rising>,
    /// The kinds of the cgroup's parts that rose.
    pub cgroup: Vec<CgroupPartKind>,
}

struct Look {
    processes: Vec<Option<Status>>,
    cgroup: Option<CgroupUsage>,
}

impl Watch {
    pub fn of(pids: &[i32], cgroup: Option<&Path>) -> Self {
        let looks = [Duration::ZERO, STEP, STEP].map(|wait| {
            std::thread::sleep(wait);
            Look {
                processes: pids
                    .iter()
                    .map(|&pid| Status::of(target::live_thread(pid, 0)?))
                    .collect(),
                cgroup: cgroup.and_then(|dir| cgroup_usage(dir).ok()),
            }
        });
        let rises = |size: &dyn Fn(&Look) -> Option<u64>| matches!(looks.each_ref().map(size), [Some(first), Some(second), Some(third)] if first < second && second < third);
        let of_process = |index: usize| {
            let sum_rises = |names: &[&str]| {
                rises(&|look| {
                    let status = look.processes[index].as_ref()?;
                    Some(
                        names
                            .iter()
                            .filter_map(|name| status.number(name))
                            .sum::<i64>() as u64,
                    )
                })
            };
            Rising {
                anonymous: sum_rises(&["RssAnon", "VmSwap"]),
                shared: sum_rises(&["RssShmem"]),
                page_tables: sum_rises(&["VmPTE"]),
            }
        };
        let part_rises = |kind: &CgroupPartKind| {
            rises(&|look| {
                Some(
                    look.cgroup
                        .as_ref()?
                        .parts
                        .iter()
                        .find(|part| part.kind == *kind)?
                        .bytes,
                )
            })
        };
        let kinds = looks[0]
            .cgroup
            .iter()
            .flat_map(|cgroup| &cgroup.parts)
            .map(|part| part.kind);
        Self {
            processes: (0..pids.len()).map(of_process).collect(),
            cgroup: kinds.filter(part_rises).collect(),
        }
    }
}

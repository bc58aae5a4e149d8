//! The process table: the one place that knows what fork, exec and exit mean.

use super::{ProcessEnd, SpaceEvent};
use crate::files::Root;
use foldhash::HashMap;
use std::sync::Arc;

pub type SpaceId = u32;

/// Stands for the kernel's memory where a space is needed.
pub const KERNEL_SPACE: SpaceId = 0;

/// An address space: one program run by one process. Its stacks keep it alive after both.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Space {
    pub id: SpaceId,
    /// Of the process that owns it. A vfork child only borrows its parent's.
    pub pid: i32,
    serial: u32,
}

/// What is known of a space at some moment. When more is learnt, the process table gets a new one.
#[derive(Clone, Debug, Default)]
pub struct Description {
    pub comm: String,
    /// For finding its files.
    pub root: Option<Arc<Root>>,
    /// Its PID in its own namespace, and its start in seconds since 1970.
    pub identity: Option<(i64, u64)>,
    /// A process can have several, as when a JVM embeds an interpreter.
    pub runtimes: Vec<RuntimeInUse>,
    /// Whether every allocator call since its exec has been seen.
    pub is_traced_from_start: bool,
    /// Whether the objects in its runtime's pools are traced.
    pub are_pools_seen: bool,
}

pub type Descriptions = HashMap<SpaceId, Arc<Description>>;

/// A language's runtime, and what the way that it was started means for a report.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RuntimeInUse {
    pub name: &'static str,
    /// Whether it has the option without which some of its frames are hidden.
    pub shows_every_frame: bool,
    /// Whether it keeps small objects in pools of its own, so that no allocator is asked for them.
    pub has_pools: bool,
}

impl Description {
    /// The name of the runtime that has pools of its own, whose objects are not traced.
    pub fn runtime_with_pools(&self) -> Option<&'static str> {
        self.runtimes
            .iter()
            .find(|runtime| runtime.has_pools && !self.are_pools_seen)
            .map(|runtime| runtime.name)
    }

    /// The name of a runtime whose objects are in a heap of its own, and not in such pools.
    pub fn runtime_with_heap(&self) -> Option<&'static str> {
        let found = self.runtimes.iter().find(|runtime| !runtime.has_pools);
        found.map(|runtime| runtime.name)
    }
}

/// What the kernel says has happened to a process.
#[derive(Clone, Debug)]
pub struct Notice {
    /// In the tool's namespace, and 0 outside it.
    pub pid: i32,
    /// Never used again, unlike the PID.
    pub serial: u32,
    /// As it is after the change.
    pub space: SpaceId,
    pub comm: String,
    /// After a fork or an exec: whether it stops for the tool before it runs on.
    pub held: bool,
    pub change: Change,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// It was already running when it came into the selection.
    Join,
    Fork {
        parent: SpaceId,
    },
    Exec {
        old: SpaceId,
        by_other_thread: bool,
    },
    Rename,
    /// While other threads go on.
    ThreadExit {
        tid: i32,
    },
    Exit(Option<ProcessEnd>),
    /// It runs on, outside the selection.
    Leave,
    Reaped,
}

/// A traced process that has not exited.
#[derive(Clone)]
pub struct Process {
    pub pid: i32,
    pub serial: u32,
    pub space: Arc<Space>,
}

/// What a notice means for those who follow processes and spaces.
#[derive(Debug)]
pub enum Transition {
    Space(SpaceEvent),
    Joined {
        pid: i32,
    },
    Forked {
        pid: i32,
        held: bool,
    },
    /// It runs a new program. `is_new` if it was not traced before.
    Executed {
        pid: i32,
        held: bool,
        is_new: bool,
        by_other_thread: bool,
    },
    ThreadExited {
        pid: i32,
        tid: i32,
    },
    /// It has exited, or left the selection.
    Gone {
        pid: i32,
    },
}

struct Entry {
    space: Arc<Space>,
    is_open: bool,
}

#[derive(Default)]
pub struct ProcessTable {
    live: HashMap<i32, Process>,
    /// Until each is retired.
    spaces: HashMap<SpaceId, Entry>,
    /// Of those, and of the retired spaces.
    descriptions: Descriptions,
    /// The spaces with a description that has yet to be told.
    described: Vec<SpaceId>,
    /// Each stays until no stack has it.
    retired: Vec<Arc<Space>>,
    /// Whether any process has ever been in it.
    matched: bool,
}

impl ProcessTable {
    pub fn apply(&mut self, notice: &Notice) -> Vec<Transition> {
        let pid = notice.pid;
        let mut transitions = Vec::new();
        match notice.change {
            Change::Join => {
                self.enter(notice, None, &mut transitions);
                transitions.push(Transition::Joined { pid });
            }
            Change::Fork { parent } => {
                self.enter(
                    notice,
                    self.description(parent).root.clone(),
                    &mut transitions,
                );
                transitions.push(Transition::Forked {
                    pid,
                    held: notice.held,
                });
            }
            Change::Exec {
                old,
                by_other_thread,
            } => {
                let is_new = !self.is_live(notice);
                let root = self.description(old).root.clone();
                self.close(old, notice, &mut transitions);
                self.retire(old, notice, &mut transitions);
                self.enter(notice, root, &mut transitions);
                transitions.push(Transition::Executed {
                    pid,
                    held: notice.held,
                    is_new,
                    by_other_thread,
                });
            }
            Change::Rename => {
                if self.owned(notice.space, notice).is_some() {
                    self.describe(notice.space, |description| {
                        description.comm.clone_from(&notice.comm)
                    });
                }
            }
            Change::ThreadExit { tid } => transitions.push(Transition::ThreadExited { pid, tid }),
            Change::Exit(_) | Change::Leave | Change::Reaped => {
                if self.is_live(notice) {
                    self.live.remove(&pid);
                    transitions.push(Transition::Gone { pid });
                }
                self.close(notice.space, notice, &mut transitions);
                if notice.change == Change::Reaped {
                    self.retire(notice.space, notice, &mut transitions);
                }
            }
        }
        transitions
    }

    fn is_live(&self, notice: &Notice) -> bool {
        self.live
            .get(&notice.pid)
            .is_some_and(|process| process.serial == notice.serial)
    }

    /// The space, unless the process has only borrowed it.
    fn owned(&mut self, id: SpaceId, notice: &Notice) -> Option<&mut Entry> {
        self.spaces
            .get_mut(&id)
            .filter(|entry| entry.space.serial == notice.serial)
    }

    /// A new space has the root of the one it came from, in case its process is gone before anyone
    /// looks.
    fn enter(
        &mut self,
        notice: &Notice,
        root: Option<Arc<Root>>,
        transitions: &mut Vec<Transition>,
    ) {
        let entry = self.spaces.entry(notice.space).or_insert_with(|| {
            let description = Description {
                comm: notice.comm.clone(),
                root,
                ..Description::default()
            };
            self.descriptions.insert(notice.space, description.into());
            Entry {
                space: Space {
                    id: notice.space,
                    pid: notice.pid,
                    serial: notice.serial,
                }
                .into(),
                is_open: false,
            }
        });
        if !entry.is_open {
            entry.is_open = true;
            self.described.push(notice.space);
            let after_exec = matches!(notice.change, Change::Exec { .. });
            transitions.push(Transition::Space(SpaceEvent::Opened {
                space: entry.space.clone(),
                after_exec,
            }));
        }
        self.live.insert(
            notice.pid,
            Process {
                pid: notice.pid,
                serial: notice.serial,
                space: entry.space.clone(),
            },
        );
        self.matched = true;
    }

    fn close(&mut self, id: SpaceId, notice: &Notice, transitions: &mut Vec<Transition>) {
        if let Some(entry) = self.owned(id, notice)
            && entry.is_open
        {
            entry.is_open = false;
            let by_exec = matches!(notice.change, Change::Exec { .. });
            let ending = if let Change::Exit(ending) = notice.change {
                ending
            } else {
                None
            };
            transitions.push(Transition::Space(SpaceEvent::Closed {
                space: id,
                by_exec,
                ending,
            }));
        }
    }

    fn retire(&mut self, id: SpaceId, notice: &Notice, transitions: &mut Vec<Transition>) {
        if self.owned(id, notice).is_some() {
            self.retired
                .extend(self.spaces.remove(&id).map(|entry| entry.space));
            transitions.push(Transition::Space(SpaceEvent::Retired(id)));
        }
    }

    pub fn description(&self, id: SpaceId) -> Arc<Description> {
        self.descriptions.get(&id).cloned().unwrap_or_default()
    }

    /// Of every space that any stack can have.
    pub fn descriptions(&self) -> &Descriptions {
        &self.descriptions
    }

    /// Whoever has the old description keeps it as it was.
    pub fn describe(&mut self, id: SpaceId, change: impl FnOnce(&mut Description)) {
        if let Some(description) = self.descriptions.get_mut(&id) {
            change(Arc::make_mut(description));
            self.described.push(id);
        }
    }

    /// An event for each description that is new since the last call.
    pub fn take_described(&mut self) -> Vec<SpaceEvent> {
        let mut ids = std::mem::take(&mut self.described);
        ids.dedup();
        ids.into_iter()
            .map(|space| SpaceEvent::Described {
                space,
                description: self.description(space),
            })
            .collect()
    }

    /// Drops the descriptions of the retired spaces that nothing else has.
    pub fn forget_unused(&mut self) {
        for space in self
            .retired
            .extract_if(.., |space| Arc::strong_count(space) == 1)
        {
            if !self.spaces.contains_key(&space.id) {
                self.descriptions.remove(&space.id);
            }
        }
    }

    pub fn get(&self, pid: i32) -> Option<&Process> {
        self.live.get(&pid)
    }

    pub fn space(&self, id: SpaceId) -> Option<&Arc<Space>> {
        self.spaces.get(&id).map(|entry| &entry.space)
    }

    pub fn live(&self) -> impl Iterator<Item = &Process> {
        self.live.values()
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    pub fn has_matched(&self) -> bool {
        self.matched
    }
}

impl Process {
    /// The notice of its exit, for when the kernel's own was lost.
    pub fn exit_notice(&self) -> Notice {
        Notice {
            pid: self.pid,
            serial: self.serial,
            space: self.space.id,
            comm: String::new(),
            held: false,
            change: Change::Exit(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What happens to the spaces, in words.
    fn apply(
        table: &mut ProcessTable,
        pid: i32,
        serial: u32,
        space: SpaceId,
        change: Change,
    ) -> Vec<String> {
        let transitions = table.apply(&Notice {
            pid,
            serial,
            space,
            comm: "app".into(),
            held: false,
            change,
        });
        let describe = |transition| match transition {
            Transition::Space(SpaceEvent::Opened { space, .. }) => {
                Some(format!("open {}", space.id))
            }
            Transition::Space(SpaceEvent::Closed {
                space,
                by_exec: false,
                ..
            }) => Some(format!("close {space}")),
            Transition::Space(SpaceEvent::Closed {
                space,
                by_exec: true,
                ..
            }) => Some(format!("discard {space}")),
            Transition::Space(SpaceEvent::Retired(space)) => Some(format!("retire {space}")),
            _ => None,
        };
        transitions.into_iter().filter_map(describe).collect()
    }

    #[test]
    fn a_vfork_child_leaves_its_parents_space_alone() {
        let table = &mut ProcessTable::default();
        let exec = |old| Change::Exec {
            old,
            by_other_thread: false,
        };
        assert_eq!(apply(table, 10, 1, 1, Change::Join), ["open 1"]);
        assert!(apply(table, 11, 2, 1, Change::Fork { parent: 1 }).is_empty());
        assert_eq!(table.get(11).unwrap().space.pid, 10);
        assert_eq!(apply(table, 11, 2, 3, exec(1)), ["open 3"]);
        assert_eq!(
            apply(table, 11, 2, 4, exec(3)),
            ["discard 3", "retire 3", "open 4"]
        );
        assert_eq!(apply(table, 11, 2, 4, Change::Exit(None)), ["close 4"]);
        assert_eq!(apply(table, 11, 2, 4, Change::Reaped), ["retire 4"]);
        assert_eq!(
            table
                .live()
                .map(|process| process.space.id)
                .collect::<Vec<_>>(),
            [1]
        );
    }

    #[test]
    fn a_late_notice_does_not_end_the_next_owner_of_a_pid() {
        let table = &mut ProcessTable::default();
        apply(table, 10, 1, 1, Change::Join);
        apply(table, 10, 1, 1, Change::Exit(None));
        apply(table, 10, 2, 2, Change::Fork { parent: 0 });
        assert_eq!(apply(table, 10, 1, 1, Change::Reaped), ["retire 1"]);
        assert_eq!(table.get(10).unwrap().serial, 2);
    }

    #[test]
    fn a_process_that_comes_back_opens_its_space_again() {
        let table = &mut ProcessTable::default();
        apply(table, 10, 1, 1, Change::Join);
        assert_eq!(apply(table, 10, 1, 1, Change::Leave), ["close 1"]);
        assert!(table.is_empty() && table.has_matched());
        assert_eq!(apply(table, 10, 1, 1, Change::Join), ["open 1"]);
    }
}

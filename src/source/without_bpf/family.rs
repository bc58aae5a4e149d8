//! Turns what the ptracer says of forks, execs and exits into the process table's notices.

use crate::bpf::{Program, Tally};
use crate::model::{Change, Notice, Process, ProcessEnd, ProcessTable};
use crate::target::{self, ptracer::Lineage};
use crate::text::from_bytes;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

#[derive(Default)]
pub struct Family {
    /// Processes and spaces are numbered in one series, from 1.
    last_id: u32,
}

fn name_of(pid: i32) -> Option<String> {
    target::comm(pid).map(|comm| from_bytes(&comm))
}

fn ending_of(status: i32) -> ProcessEnd {
    match ExitStatus::from_raw(status).signal() {
        Some(signal) => ProcessEnd::Killed {
            signal: signal as u8,
        },
        None => ProcessEnd::Exited {
            status: libc::WEXITSTATUS(status) as u8,
        },
    }
}

/// The last notices of a process that has exited, or has left the selection. `last` has it as it
/// was then.
pub fn farewell(last: &Notice, change: Change) -> [Notice; 2] {
    [change, Change::Reaped].map(|change| Notice {
        change,
        ..last.clone()
    })
}

/// A notice for each process whose name is no longer that in the table.
pub fn renamings(processes: &ProcessTable) -> Vec<Notice> {
    let renaming = |process: &Process| {
        let comm = name_of(process.pid)?;
        (comm != processes.description(process.space.id).comm).then(|| Notice {
            comm,
            change: Change::Rename,
            ..process.exit_notice()
        })
    };
    processes.live().filter_map(renaming).collect()
}

impl Family {
    /// Of a new process with a space of its own.
    fn newcomer(&mut self, pid: i32, change: Change) -> Notice {
        self.last_id += 1;
        Notice {
            pid,
            serial: self.last_id,
            space: self.last_id,
            comm: name_of(pid).unwrap_or_default(),
            held: change != Change::Join,
            change,
        }
    }

    pub fn join(&mut self, pid: i32) -> Notice {
        self.newcomer(pid, Change::Join)
    }

    pub fn follow(
        &mut self,
        news: Lineage,
        processes: &ProcessTable,
        program: &Program,
    ) -> Vec<Notice> {
        match news {
            Lineage::Forked {
                parent,
                child: pid,
                is_held: false,
                ..
            } => {
                if program.is_tracing() {
                    program.tally(Tally::UntracedChild { pid, parent });
                }
                Vec::new()
            }
            // If the tool was away, the child may have gone on to an exec before this was told.
            Lineage::Forked { child, .. } if processes.get(child).is_some() => Vec::new(),
            Lineage::Forked {
                parent,
                child,
                shares_memory,
                ..
            } => {
                let parent = processes.get(parent).map_or(0, |it| it.space.id);
                let mut birth = self.newcomer(child, Change::Fork { parent });
                if shares_memory && parent != 0 {
                    birth.space = parent;
                }
                // Its exit too may have been told already.
                let end = target::stat(child)
                    .is_none()
                    .then(|| farewell(&birth, Change::Exit(None)));
                std::iter::once(birth)
                    .chain(end.into_iter().flatten())
                    .collect()
            }
            // A started command comes into the table with its exec.
            Lineage::Executed {
                pid,
                by_other_thread,
            } => {
                let known = processes.get(pid);
                let change = Change::Exec {
                    old: known.map_or(0, |it| it.space.id),
                    by_other_thread,
                };
                let mut notice = self.newcomer(pid, change);
                notice.serial = known.map_or(notice.serial, |it| it.serial);
                vec![notice]
            }
            Lineage::Exited { pid, status } => {
                let last = processes.get(pid).map(Process::exit_notice);
                let exit = Change::Exit(Some(ending_of(status)));
                last.map_or(Vec::new(), |it| farewell(&it, exit).into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vfork_child_borrows_its_parents_space_until_its_exec() {
        let parent = 1;
        let child = std::process::id() as i32;
        let program = Program::absent();
        let mut family = Family::default();
        let mut processes = ProcessTable::default();
        processes.apply(&family.join(parent));
        let mut spaces_after = |news| {
            for notice in family.follow(news, &processes, &program) {
                processes.apply(&notice);
            }
            [parent, child].map(|pid| processes.get(pid).map(|it| it.space.id))
        };
        let vfork = Lineage::Forked {
            parent,
            child,
            shares_memory: true,
            is_held: true,
        };
        assert_eq!(spaces_after(vfork), [Some(1), Some(1)]);
        let exec = Lineage::Executed {
            pid: child,
            by_other_thread: false,
        };
        assert_eq!(spaces_after(exec), [Some(1), Some(3)]);
        let exit = Lineage::Exited {
            pid: child,
            status: 0,
        };
        assert_eq!(spaces_after(exit), [Some(1), None]);
    }
}

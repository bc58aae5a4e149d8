//! The counts of the processes that are there and of those that have gone, and the rows that they
//! make.

use super::report::{Owner, ProcessRow};
use crate::model::ProcessPages;
use foldhash::{HashMap, HashSet};
use std::collections::VecDeque;

/// The name of the row for the processes that did not fit.
const OTHER: &str = "[other]";

/// How many of the last processes to be reaped are remembered, whatever has become of their counts.
const LATELY: usize = 4096;

/// The counts of several processes, in the order of `ProcessPages::counts`.
#[derive(Clone, Copy, Default)]
struct Sum {
    processes: u64,
    counts: [u64; 8],
}

impl Sum {
    fn add(&mut self, process: &ProcessPages) {
        self.processes += 1;
        for (total, pages) in self.counts.iter_mut().zip(process.counts) {
            *total += pages;
        }
    }
}

pub struct Processes {
    by_command: bool,
    /// The most entries that `reaped` may have, and likewise `summed`.
    room: usize,
    /// Those that the kernel had counts for when they were last read, and that have not gone since.
    /// By serial number.
    live: HashMap<u32, ProcessPages>,
    /// The final counts of processes that have gone, by serial number.
    reaped: HashMap<u32, ProcessPages>,
    /// Those that went after `reaped` was full, by the name of their row.
    summed: HashMap<String, Sum>,
    /// What reports of intervals have had of each live process, by serial number. It is not in the
    /// counts above.
    reported: HashMap<u32, [u64; 8]>,
    /// The kernel sends a process's final counts a moment before it deletes them, so these may be
    /// read once more.
    lately_reaped: VecDeque<u32>,
}

fn has_counts(process: &ProcessPages) -> bool {
    process.counts.iter().any(|&pages| pages > 0)
}

impl Processes {
    pub fn new(by_command: bool, room: usize) -> Self {
        Self {
            by_command,
            room,
            live: Default::default(),
            reaped: Default::default(),
            summed: Default::default(),
            reported: Default::default(),
            lately_reaped: Default::default(),
        }
    }

    fn unreported(&self, mut process: ProcessPages) -> ProcessPages {
        for (count, reported) in process
            .counts
            .iter_mut()
            .zip(self.reported.get(&process.serial).into_iter().flatten())
        {
            *count = count.saturating_sub(*reported);
        }
        process
    }

    pub fn set_live(&mut self, processes: Vec<ProcessPages>) {
        let gone: HashSet<u32> = self.lately_reaped.iter().copied().collect();
        let is_live =
            |process: &ProcessPages| has_counts(process) && !gone.contains(&process.serial);
        let live = processes
            .into_iter()
            .map(|process| self.unreported(process))
            .filter(is_live);
        self.live = live.map(|process| (process.serial, process)).collect();
    }

    /// Leaves all that has been counted so far out of later rows.
    pub fn end_interval(&mut self) {
        for (serial, process) in self.live.drain() {
            let reported = self.reported.entry(serial).or_default();
            reported
                .iter_mut()
                .zip(process.counts)
                .for_each(|(reported, more)| *reported += more);
        }
        self.reaped = Default::default();
        self.summed = Default::default();
    }

    pub fn add_reaped(&mut self, process: ProcessPages) {
        self.lately_reaped.truncate(LATELY - 1);
        self.lately_reaped.push_front(process.serial);
        // If it has gone since the counts were read, its final counts take the place of those.
        self.live.remove(&process.serial);
        let process = self.unreported(process);
        self.reported.remove(&process.serial);
        if !has_counts(&process) {
            return;
        }
        if self.reaped.len() < self.room {
            self.reaped.insert(process.serial, process);
            return;
        }
        let name_fits = self.summed.len() < self.room || self.summed.contains_key(&process.comm);
        let name = if self.by_command && name_fits {
            &process.comm
        } else {
            OTHER
        };
        self.summed.entry(name.into()).or_default().add(&process);
    }

    /// Largest first. `supplied` says, for each column that is shown, whether this kernel can fill
    /// it.
    pub fn rows(&self, supplied: &[bool]) -> Vec<ProcessRow> {
        let row = |owner: Owner, comm: &str, counts: [u64; 8]| {
            let columns = counts
                .into_iter()
                .zip(supplied)
                .map(|(pages, &is_supplied)| is_supplied.then_some(pages));
            ProcessRow {
                owner,
                comm: comm.into(),
                columns: columns.collect(),
            }
        };
        let mut rows = Vec::new();
        let mut sums = self.summed.clone();
        for process in self.live.values().chain(self.reaped.values()) {
            if self.by_command {
                sums.entry(process.comm.clone()).or_default().add(process);
            } else {
                rows.push(row(Owner::Pid(process.pid), &process.comm, process.counts));
            }
        }
        for (name, sum) in sums {
            let owner = if self.by_command {
                Owner::Processes(sum.processes)
            } else {
                Owner::Pid(0)
            };
            rows.push(row(owner, &name, sum.counts));
        }
        rows.sort_by(|a, b| {
            b.columns
                .cmp(&a.columns)
                .then_with(|| (a.owner, &a.comm).cmp(&(b.owner, &b.comm)))
        });
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn process(serial: u32, comm: &str, allocated: u64) -> ProcessPages {
        ProcessPages {
            serial,
            pid: serial,
            comm: comm.into(),
            counts: [allocated, 0, 0, 0, 0, 0, 0, 0],
        }
    }

    /// Each row's name, the number beside that, and its first column.
    fn rows(processes: &Processes) -> Vec<String> {
        let line = |row: &ProcessRow| {
            format!(
                "{} {} {}",
                row.comm,
                row.owner.number(),
                row.columns[0].unwrap()
            )
        };
        processes.rows(&[true]).iter().map(line).collect()
    }

    #[test]
    fn a_process_that_goes_after_the_counts_were_read_counts_once_with_room_or_without() {
        let mut processes = Processes::new(false, 1);
        processes.set_live(vec![
            process(1, "a", 10),
            process(2, "b", 20),
            process(3, "c", 5),
        ]);
        processes.add_reaped(process(1, "a", 11));
        processes.add_reaped(process(2, "b", 22));
        assert_eq!(rows(&processes), ["[other] 0 22", "a 1 11", "c 3 5"]);
    }

    #[test]
    fn a_process_that_is_read_after_it_has_gone_counts_once_with_room_or_without() {
        let mut processes = Processes::new(false, 1);
        let all = vec![process(1, "a", 11), process(2, "b", 22)];
        for process in all.clone() {
            processes.add_reaped(process);
        }
        processes.set_live(all.clone());
        assert_eq!(rows(&processes), ["[other] 0 22", "a 1 11"]);
        processes.end_interval();
        processes.set_live(all);
        assert_eq!(rows(&processes), [""; 0]);
    }

    #[test]
    fn commands_keep_their_names_when_processes_no_longer_fit() {
        let mut processes = Processes::new(true, 1);
        processes.set_live(vec![process(9, "a", 1000), process(8, "idle", 0)]);
        for (serial, comm, allocated) in [(1, "a", 100), (2, "b", 10), (3, "c", 1), (4, "b", 10)] {
            processes.add_reaped(process(serial, comm, allocated));
        }
        assert_eq!(rows(&processes), ["a 2 1100", "b 2 20", "[other] 1 1"]);
    }
}

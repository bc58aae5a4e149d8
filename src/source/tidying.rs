//! Releases the files, the stacks and the names that nothing uses, so that a trace can run for ever.

use super::{Observer, Tracer};
use crate::model::{Event, ProcessTable, Region};
use crate::target;
use anyhow::Result;
use foldhash::HashSet;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(1);
/// Tidying may take one part in this many of the time.
const SHARE: u32 = 50;
/// To read a process's mappings keeps it from changing them for a moment, so that stops when no process comes or goes.
const PERIODS_AFTER_A_CHANGE: u32 = 30;

pub struct Tidying {
    next: Instant,
    periods_since_change: u32,
    has_changed_since_report: bool,
}

impl Tidying {
    pub fn new() -> Self {
        Self {
            next: Instant::now() + PERIOD,
            periods_since_change: PERIODS_AFTER_A_CHANGE,
            has_changed_since_report: false,
        }
    }

    /// A file may have lost its last user.
    pub fn note_change(&mut self) {
        self.periods_since_change = 0;
        self.has_changed_since_report = true;
    }
}

/// The low half of the inode of each file that a target has mapped. None if that cannot be known.
fn mapped_inodes(processes: &ProcessTable) -> Option<HashSet<u32>> {
    let mut inodes = HashSet::default();
    for tid in processes.live().filter_map(|process| target::live_thread(process.pid, 0)) {
        match target::mappings(tid) {
            Ok(mappings) => inodes.extend(mappings.iter().map(|mapping| mapping.inode as u32)),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return None,
            Err(_) => {}
        }
    }
    Some(inodes)
}

impl Tracer {
    /// A report is about to drop the stacks of the dead, which may have kept their files since long ago.
    pub fn note_forgetting(&mut self) {
        if std::mem::take(&mut self.tidying.has_changed_since_report) {
            self.tidying.periods_since_change = 0;
        }
    }

    /// Call it often. It does its work about once a second.
    pub fn tidy(&mut self, observer: &mut dyn Observer) -> Result<()> {
        let start = Instant::now();
        if start < self.tidying.next {
            return Ok(());
        }
        self.program.renew_fault_counters();
        // What was given up last time may be used by events that have to be told first.
        self.catch_up(observer)?;
        if self.program.has_unread_records() {
            self.tidying.next = Instant::now() + PERIOD;
            return Ok(());
        }
        self.retire_idle_stacks(observer)?;
        self.release_python_names()?;
        if self.tidying.periods_since_change < PERIODS_AFTER_A_CHANGE {
            self.tidying.periods_since_change += 1;
            self.release_files(observer)?;
        }
        self.tidying.next = start + PERIOD.max(start.elapsed() * SHARE);
        Ok(())
    }

    fn retire_idle_stacks(&mut self, observer: &mut dyn Observer) -> Result<()> {
        let Some(ids) = &mut self.stack_ids else { return Ok(()) };
        let retired = ids.retire_idle(&observer.idle_stacks());
        if retired.is_empty() {
            return Ok(());
        }
        let count = retired.len();
        for event in retired {
            observer.event(Event::Stack(event), self.elapsed(), self.objects());
        }
        // This drops the stacks that only those ids had kept.
        observer.idle_stacks();
        self.program.set_stacks_full(!observer.has_room_for_stacks())?;
        self.log.detail(&format!("released {count} idle stacks"));
        Ok(())
    }

    fn release_python_names(&mut self) -> Result<()> {
        let names = &mut self.assembler.python_code;
        let released = names.release_earlier_rounds();
        if released > 0 {
            self.log.detail(&format!("released the names of {released} Python functions"));
        }
        names.begin_round_if_due().map_or(Ok(()), |round| self.program.set_python_round(round))
    }

    fn release_files(&mut self, observer: &mut dyn Observer) -> Result<()> {
        let Some(mapped) = self.code.as_ref().and_then(|_| mapped_inodes(&self.processes)) else { return Ok(()) };
        // A process that was gone by then may have left stacks in the buffer.
        self.catch_up(observer)?;
        let Some(code) = &mut self.code else { return Ok(()) };
        let is_used = |id, inode| mapped.contains(&inode) || observer.uses_file(Region::File(id));
        let released = code.loader.release_unused(is_used);
        if let Some(coverage) = &mut code.coverage {
            coverage.release(&released, &self.processes);
        }
        if !released.is_empty() {
            self.log.detail(&format!("released {} files, and kept {}", released.len(), code.loader.objects.len()));
        }
        Ok(())
    }
}

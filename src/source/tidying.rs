//! Releases the files, the stacks and the names that nothing uses, so that a trace can run for
//! ever.

use super::Observer;
use super::reader::Reader;
use crate::log::Log;
use crate::model::{Event, ProcessTable, Region};
use crate::target;
use anyhow::Result;
use foldhash::HashSet;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(1);
/// Tidying may take one part in this many of the time.
const SHARE: u32 = 50;
/// To read a process's mappings keeps it from changing them for a moment, so that stops when no
/// process comes or goes.
const PERIODS_AFTER_A_CHANGE: u32 = 30;
/// A held process may be waiting for the tool, so thousands are not surveyed in one go.
const LONGEST_TURN: Duration = Duration::from_millis(10);

pub struct Tidying {
    next: Instant,
    /// One that is under way.
    survey: Option<Survey>,
    periods_since_change: u32,
    has_changed_since_report: bool,
    log: Log,
}

/// Finds which files the targets have mapped.
#[derive(Default)]
struct Survey {
    seen: HashSet<i32>,
    /// The low half of each file's inode.
    inodes: HashSet<u32>,
    /// Some process's mappings were closed to us.
    has_gap: bool,
    spent: Duration,
}

impl Survey {
    /// Returns whether every live process has been seen, those that are new since the start too.
    fn go_on(&mut self, processes: &ProcessTable) -> bool {
        let start = Instant::now();
        let mut unseen = processes.live().filter(|it| self.seen.insert(it.pid));
        let is_done = unseen.all(|process| {
            match target::live_thread(process.pid, 0).map(target::mappings) {
                Some(Ok(mappings)) => self
                    .inodes
                    .extend(mappings.iter().map(|it| it.inode as u32)),
                Some(Err(error)) => self.has_gap |= error.kind() == ErrorKind::PermissionDenied,
                None => {}
            }
            start.elapsed() < LONGEST_TURN
        });
        self.spent += start.elapsed();
        is_done
    }
}

impl Tidying {
    pub fn new(log: &Log) -> Self {
        Self {
            next: Instant::now() + PERIOD,
            survey: None,
            periods_since_change: PERIODS_AFTER_A_CHANGE,
            has_changed_since_report: false,
            log: log.clone(),
        }
    }

    fn note_changes(&mut self, reader: &mut Reader) {
        if std::mem::take(&mut reader.may_have_unused_files) {
            self.periods_since_change = 0;
            self.has_changed_since_report = true;
        }
    }

    pub fn note_forgetting(&mut self, reader: &mut Reader) {
        self.note_changes(reader);
        if std::mem::take(&mut self.has_changed_since_report) {
            self.periods_since_change = 0;
        }
    }

    pub fn run_if_due(&mut self, reader: &mut Reader, observer: &mut dyn Observer) -> Result<()> {
        let start = Instant::now();
        if self.survey.is_some() {
            return self.go_on_with_survey(reader, observer);
        } else if start < self.next {
            return Ok(());
        }
        reader.program.renew_fault_counters();
        reader.look_out_for_names(observer)?;
        // What was given up last time may be used by events that have to be told first.
        reader.catch_up(observer)?;
        if reader.program.has_unread_records() {
            self.next = Instant::now() + PERIOD;
            return Ok(());
        }
        self.retire_idle_stacks(reader, observer)?;
        if let Some(runtimes) = reader.runtimes() {
            runtimes.tidy()?;
        }
        reader.processes.forget_unused();
        self.note_changes(reader);
        self.next = start + PERIOD.max(start.elapsed() * SHARE);
        if self.periods_since_change < PERIODS_AFTER_A_CHANGE && reader.code.is_some() {
            self.periods_since_change += 1;
            self.survey = Some(Survey::default());
        }
        self.go_on_with_survey(reader, observer)
    }

    fn go_on_with_survey(
        &mut self,
        reader: &mut Reader,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let Some(survey) = self.survey.take_if(|it| it.go_on(&reader.processes)) else {
            return Ok(());
        };
        let start = Instant::now();
        if !survey.has_gap {
            self.release_files(&survey.inodes, reader, observer)?;
        }
        let spent = survey.spent + start.elapsed();
        self.next = self.next.max(start + PERIOD.max(spent * SHARE));
        Ok(())
    }

    fn retire_idle_stacks(&self, reader: &mut Reader, observer: &mut dyn Observer) -> Result<()> {
        let mut idle = observer.idle_stacks();
        if let Some(journals) = reader.journals_mut() {
            journals.prepare_to_retire(&mut idle);
        }
        let Some(ids) = &mut reader.stack_ids else {
            return Ok(());
        };
        let retired = ids.retire_idle(&idle);
        if retired.is_empty() {
            return Ok(());
        }
        let count = retired.len();
        for event in retired {
            reader.tell(Event::Stack(event), observer);
        }
        // This drops the stacks that only those ids had kept.
        observer.idle_stacks();
        reader
            .program
            .set_stacks_full(!observer.has_room_for_stacks())?;
        self.log.detail(&format!("released {count} idle stacks"));
        Ok(())
    }

    fn release_files(
        &self,
        mapped: &HashSet<u32>,
        reader: &mut Reader,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        // A process that was gone by then may have left stacks in the buffer.
        reader.catch_up(observer)?;
        let Some(code) = &mut reader.code else {
            return Ok(());
        };
        let is_used = |id, inode| mapped.contains(&inode) || observer.uses_file(Region::File(id));
        let released = code.loader.release_unused(is_used);
        if let Some(allocators) = &mut code.allocators {
            allocators.coverage.release(&released, &reader.processes);
        }
        if !released.is_empty() {
            self.log.detail(&format!(
                "released {} files, and kept {}",
                released.len(),
                code.loader.objects.len()
            ));
        }
        Ok(())
    }
}

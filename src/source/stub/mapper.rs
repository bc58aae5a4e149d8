//! Gets an allocator a stub in its process: one that is there already, or a new one.

use super::attempt::Attempt;
use super::checks::{check_future_locking, check_room};
use super::image::{Stub, Template};
use super::{Allocator, placement};
use crate::arch::{StubPlace, boot_routine};
use crate::bpf::{Journal, StubData, StubHeader};
use crate::log::Log;
use crate::objects::Objects;
use crate::source::ptracing::Ptracing;
use crate::target::ptracer::{Boot, Errand, Failure};
use crate::target::{self, Mapping, Memory};
use anyhow::{Context, Result, ensure};
use std::fs::File;

pub struct Mapper<'a> {
    pub template: &'a Template,
    pub ptracing: &'a Ptracing,
    /// The tool may not open a mapping's file, and gets each new one from the ptracer.
    pub borrows_files: bool,
    pub log: &'a Log,
}

/// The mapping of the journal that lies behind the data at this address.
pub fn journal_behind(mappings: &[Mapping], data: u64) -> Option<&Mapping> {
    let start = data + StubData::BYTES;
    let is_journal = |it: &&Mapping| it.range == (start..start + Journal::BYTES) && it.allows(b's');
    mappings.iter().find(is_journal)
}

impl Mapper<'_> {
    fn place(&self, address: u64, has_data: bool) -> StubPlace {
        StubPlace {
            address,
            code_bytes: self.template.code_bytes(),
            data_bytes: StubData::BYTES * u64::from(has_data),
            journal_bytes: Journal::BYTES * u64::from(has_data),
        }
    }

    /// Returns the errand, for whoever may have to undo it.
    fn run_routine(
        &self,
        attempt: &Attempt,
        errand: Errand,
        place: StubPlace,
        mappings: &[Mapping],
        objects: &Objects,
    ) -> Result<Boot> {
        let spares = placement::spare_bytes(mappings, objects, boot_routine().len() as u64);
        ensure!(
            !spares.is_empty(),
            "its code has no spare bytes from which to map the stub; leave out --in-process"
        );
        let pid = attempt.pid;
        let boot = Boot {
            errand,
            program: attempt.program,
            place,
            spares,
            stubs: (mappings
                .iter()
                .filter(|it| it.is_stub() && errand == Errand::Map))
            .map(|it| it.range.clone())
            .collect(),
            lends_file: self.borrows_files,
        };
        let paused = self.ptracing.start()?.run_routine(pid, boot.clone())?;
        self.log.detail(&format!(
            "paused process {pid} for {:.2} ms to map the stub",
            paused.as_secs_f64() * 1e3
        ));
        Ok(boot)
    }

    /// Opens the journal behind the data at this address. One that was there before the attempt may be
    /// shared with the process's parent or its children, and is replaced.
    pub fn open_journal(
        &self,
        attempt: &Attempt,
        tid: i32,
        data: u64,
        mappings: &mut Vec<Mapping>,
        objects: &Objects,
    ) -> Result<File> {
        let place = self.place(data - self.template.code_bytes(), true);
        let is_new = attempt.mapped.iter().any(|it| it.place.data() == data);
        // The new one takes the place of whatever is there.
        ensure!(
            is_new || journal_behind(mappings, data).is_some(),
            "it has unmapped a part of an earlier stub"
        );
        if self.borrows_files {
            let place = place.of_journal();
            self.run_routine(attempt, Errand::ShareJournal, place, mappings, objects)?;
            return self.ptracing.start()?.borrow_file();
        }
        if !is_new {
            self.run_routine(attempt, Errand::RenewJournal, place, mappings, objects)?;
            *mappings = target::mappings(tid)?;
        }
        let journal = journal_behind(mappings, data).ok_or(Failure::Executed)?;
        let path = target::mapped_path(tid, &journal.range);
        Ok(File::options().read(true).write(true).open(path)?)
    }

    /// None if it cannot be read. An empty stub is of no use to a tool that cannot open it.
    fn content_of(&self, tid: i32, stub: &Mapping, bytes: usize) -> Option<Vec<u8>> {
        let from_file = std::fs::read(target::mapped_path(tid, &stub.range)).ok();
        if from_file.is_some() || !self.borrows_files {
            return from_file;
        }
        let mut content = vec![0; bytes];
        let memory = Memory::of(tid).ok()?;
        memory.read(stub.range.start, &mut content).ok()?;
        Some(content)
    }

    /// A stub that an earlier trace, or the process's parent, has mapped: with just this content,
    /// or with none yet. Returns the index of its mapping.
    pub fn reusable(
        &self,
        tid: i32,
        allocator: &Allocator,
        mappings: &[Mapping],
        data: Option<u64>,
        taken: &[u64],
    ) -> Option<(usize, Stub)> {
        let is_free = |mapping: &Mapping| mapping.is_stub() && !taken.contains(&mapping.inode);
        mappings
            .iter()
            .enumerate()
            .filter(|(_, mapping)| is_free(mapping))
            .find_map(|(index, mapping)| {
                let start = mapping.range.start;
                let end = mapping.range.end;
                let stub = self
                    .template
                    .fill(allocator, start, data.unwrap_or(end))
                    .ok()?;
                let content = self.content_of(tid, mapping, stub.file.len())?;
                let fits = (data.is_some() || journal_behind(mappings, end).is_some())
                    && end - start == self.template.code_bytes();
                // One that is about to be unmapped has lost its header.
                let has_header = || {
                    Memory::of(tid).is_ok_and(|memory| StubHeader::read(&memory, start).is_some())
                };
                (fits && (content.is_empty() || (content == stub.file && has_header())))
                    .then_some((index, stub))
            })
    }

    /// `data` is the address of the process's stub data, and is set if there was none.
    pub fn map_new(
        &self,
        attempt: &mut Attempt,
        tid: i32,
        allocator: &Allocator,
        mappings: &mut Vec<Mapping>,
        data: &mut Option<u64>,
        objects: &Objects,
    ) -> Result<(usize, Stub)> {
        let all_bytes = self.place(0, data.is_none()).all_bytes();
        check_room(tid, all_bytes)?;
        check_future_locking(tid, mappings, objects)?;
        let mut found = self.find_place(allocator, mappings, *data);
        // Near a program that is not position-independent, there may be room only for the code.
        if found.is_err()
            && data.is_none()
            && let Some(address) = placement::free_address_anywhere(mappings, all_bytes)
        {
            found = Ok(self.find_place(allocator, mappings, Some(address))?);
            let data_alone = StubPlace {
                code_bytes: 0,
                ..self.place(address, true)
            };
            self.map(attempt, data_alone, mappings, objects)?;
            *data = Some(address);
            *mappings = target::mappings(tid)?;
            if let Some(reusable) = self.reusable(tid, allocator, mappings, *data, &attempt.taken) {
                return Ok(reusable);
            }
        }
        let (place, stub) = found?;
        self.map(attempt, place, mappings, objects)?;
        *mappings = target::mappings(tid)?;
        let index = mappings
            .iter()
            .position(|mapping| mapping.is_stub() && mapping.range.start == place.address);
        // A thread that another's exec has ended shows no mappings, though the process still has
        // its old program.
        Ok((index.ok_or(Failure::Executed)?, stub))
    }

    fn map(
        &self,
        attempt: &mut Attempt,
        place: StubPlace,
        mappings: &[Mapping],
        objects: &Objects,
    ) -> Result<()> {
        let boot = self.run_routine(attempt, Errand::Map, place, mappings, objects)?;
        attempt.mapped.push(boot);
        if self.borrows_files {
            let file = self.ptracing.start()?.borrow_file()?;
            attempt.files.insert(place.address, file);
        }
        Ok(())
    }

    fn find_place(
        &self,
        allocator: &Allocator,
        mappings: &[Mapping],
        data: Option<u64>,
    ) -> Result<(StubPlace, Stub)> {
        let bytes = self.place(0, data.is_none()).all_bytes();
        let near = allocator.some_function().context("it has no allocator")?;
        let mut found = Err(anyhow::anyhow!(
            "there is no room for the stub near the allocator; leave out --in-process"
        ));
        for address in placement::free_addresses(mappings, near, bytes)
            .into_iter()
            .take(16)
        {
            let place = self.place(address, data.is_none());
            let stub = self
                .template
                .fill(allocator, address, data.unwrap_or(place.data()));
            found = stub.map(|stub| (place, stub));
            if found.is_ok() {
                break;
            }
        }
        found
    }
}

//! Gets an allocator a stub in its process: one that is there already, or a new one.

use super::attempt::Attempt;
use super::checks::check_room;
use super::image::{Stub, Template};
use super::{Allocator, file_of, is_stub, placement};
use crate::arch::StubPlace;
use crate::bpf::{StubData, StubHeader};
use crate::log::Log;
use crate::objects::Objects;
use crate::source::ptracing::Ptracing;
use crate::target::ptracer::{Boot, Errand, Failure};
use crate::target::{self, Mapping, Memory};
use anyhow::{Result, ensure};

pub struct Mapper<'a> {
    pub template: &'a Template,
    pub ptracing: &'a Ptracing,
    pub log: &'a Log,
}

impl Mapper<'_> {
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
        let is_free = |mapping: &Mapping| is_stub(mapping) && !taken.contains(&mapping.inode);
        mappings
            .iter()
            .enumerate()
            .filter(|(_, mapping)| is_free(mapping))
            .find_map(|(index, mapping)| {
                let start = mapping.range.start;
                let end = mapping.range.end;
                let has_data = mappings
                    .get(index + 1)
                    .is_some_and(|next| next.range.start == end && next.allows(b'w'));
                let stub = self
                    .template
                    .fill(allocator, start, data.unwrap_or(end))
                    .ok()?;
                let content = std::fs::read(file_of(tid, mapping)).ok()?;
                let fits = has_data && end - start == self.template.code_bytes();
                // One that is about to be unmapped has lost its header.
                let has_header = || {
                    Memory::of(tid).is_ok_and(|memory| StubHeader::read(&memory, start).is_some())
                };
                (fits && (content.is_empty() || (content == stub.file && has_header())))
                    .then_some((index, stub))
            })
    }

    pub fn map_new(
        &self,
        attempt: &mut Attempt,
        tid: i32,
        allocator: &Allocator,
        mappings: &mut Vec<Mapping>,
        data: Option<u64>,
        objects: &Objects,
    ) -> Result<(usize, Stub)> {
        let code_bytes = self.template.code_bytes();
        let data_bytes = StubData::BYTES.next_multiple_of(procfs::page_size());
        check_room(tid, code_bytes + data_bytes)?;
        let near = allocator.object.plan.patches[0]
            .entry
            .wrapping_add(allocator.bias);
        let mut filled = Err(anyhow::anyhow!(
            "there is no room for the stub near the allocator; leave out --in-process"
        ));
        for address in placement::free_addresses(mappings, near, code_bytes + data_bytes)
            .into_iter()
            .take(16)
        {
            let stub = self
                .template
                .fill(allocator, address, data.unwrap_or(address + code_bytes));
            filled = stub.map(|stub| (address, stub));
            if filled.is_ok() {
                break;
            }
        }
        let (address, stub) = filled?;
        let routine = self.template.boot_routine.to_vec();
        let spares = placement::spare_bytes(mappings, objects, routine.len() as u64);
        ensure!(
            !spares.is_empty(),
            "its code has no spare bytes from which to map the stub; leave out --in-process"
        );
        let pid = attempt.pid;
        let place = StubPlace {
            address,
            code_bytes,
            data_bytes,
        };
        let boot = Boot {
            errand: Errand::Map,
            program: attempt.program,
            place,
            routine,
            spares,
        };
        let paused = self.ptracing.start()?.run_routine(pid, boot.clone())?;
        attempt.mapped.push(boot);
        self.log.detail(&format!(
            "paused process {pid} for {:.2} ms to map the stub",
            paused.as_secs_f64() * 1e3
        ));
        *mappings = target::mappings(tid)?;
        let index = mappings
            .iter()
            .position(|mapping| is_stub(mapping) && mapping.range.start == address);
        // A thread that another's exec has ended shows no mappings, though the process still has
        // its old program.
        Ok((index.ok_or(Failure::Executed)?, stub))
    }
}

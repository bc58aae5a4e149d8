//! A trace without BPF. The stub tells the allocator's calls as it always does, and the *lookout*
//! makes the records that BPF would have sent beside them. It has them from the ptracer, which holds
//! every target, and from the clerk, which copies the stacks that a stub does not recognise.

mod code;
mod family;
mod mappings;
mod stacks;

use super::reader::Reader;
use super::{Observer, Stacks};
use crate::bpf::{Hook, Setup};
use crate::model::{Change, Notice, Process, SpaceId};
use crate::target::ptracer::{Reason, Stop, Witness};
use anyhow::Result;
use code::Listed;
use family::Family;
use foldhash::HashMap;
use stacks::Numbering;

pub struct Lookout {
    witness: Witness,
    family: Family,
    numbering: Numbering,
    spaces: HashMap<SpaceId, Listed>,
}

/// To stop at every system call costs too much for a server that is only sampled.
pub fn witness_for(setup: &Setup, stacks: &Stacks) -> Witness {
    match stacks {
        _ if setup.hooks.contains(&Hook::SyscallExit) => Witness::Mappings,
        Stacks::OfAllocators(_, way) if way.stub().is_some_and(|it| it.is_exact) => Witness::Code,
        _ => Witness::Lineage,
    }
}

impl Lookout {
    pub fn new(witness: Witness) -> Self {
        Self {
            witness,
            family: Family::default(),
            numbering: Numbering::default(),
            spaces: HashMap::default(),
        }
    }

    pub fn forget(&mut self, space: SpaceId) {
        self.spaces.remove(&space);
    }
}

/// With BPF, none of these does anything.
impl Reader {
    /// Takes in processes that are running, and have just been seized.
    pub fn look_out_for(&mut self, existing: &[i32], observer: &mut dyn Observer) -> Result<()> {
        for &pid in existing {
            let notice = self.lookout.as_mut().map(|it| it.family.join(pid));
            self.announce(notice, observer)?;
        }
        Ok(())
    }

    /// Takes all that the ptracer and the clerk have gathered.
    pub fn look_out(&mut self, observer: &mut dyn Observer) -> Result<()> {
        if self.lookout.is_none() {
            return Ok(());
        }
        // In this order, the questions of a process that has ended are all there.
        let lineage = self.ptracing.take_lineage();
        self.take_questions(observer)?;
        for news in lineage {
            let Some(lookout) = &mut self.lookout else {
                break;
            };
            let notices = lookout.family.follow(news, &self.processes, &self.program);
            self.announce(notices, observer)?;
        }
        Ok(())
    }

    /// Nothing tells of a process that changes its name.
    pub fn look_out_for_names(&mut self, observer: &mut dyn Observer) -> Result<()> {
        let notices = self
            .lookout
            .as_ref()
            .map(|_| family::renamings(&self.processes));
        self.announce(notices.into_iter().flatten(), observer)
    }

    /// For a thread that waits for the tool.
    pub fn look_out_at(
        &mut self,
        stop: &Stop,
        process: &Process,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let Some(lookout) = &self.lookout else {
            return Ok(());
        };
        if let Some(call) = stop.call.filter(|_| lookout.witness == Witness::Mappings) {
            self.tell_mapping(&call, stop.tid, process, observer)?;
        }
        if stop.reason == Reason::NewCode || stop.call.is_some_and(|it| it.maps_code_of_file()) {
            self.list_code_now(process.pid, process.space.id, true, observer)?;
        }
        if let Some(call) = stop.call.filter(|it| it.unprotects()) {
            self.note_writable(process, call.arguments[0]);
        }
        self.look_at_changed_code(observer)
    }

    fn announce(
        &mut self,
        notices: impl IntoIterator<Item = Notice>,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        for notice in notices {
            self.apply(&notice, self.elapsed(), observer)?;
            if let Change::Join | Change::Fork { .. } | Change::Exec { .. } = notice.change {
                self.list_code_now(notice.pid, notice.space, notice.held, observer)?;
            }
        }
        Ok(())
    }
}

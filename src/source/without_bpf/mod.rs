//! A trace without BPF. The stub tells the allocator's calls as it always does, and the *lookout*
//! makes the records that BPF would have sent beside them. It has them from the ptracer, which holds
//! every target, and from the clerk, which copies the stacks that a stub does not recognise.

mod census;
mod code;
mod family;
mod mappings;
mod stacks;

use super::reader::Reader;
use super::{Observer, Stacks};
use crate::bpf::{Hook, Setup};
use crate::model::{Change, Notice, Process, SpaceId};
use crate::runtimes::Watchers;
use crate::target::Selection;
use crate::target::ptracer::{Lineage, Reason, Stop, Witness};
use anyhow::Result;
use census::Census;
use code::Listed;
use family::Family;
use foldhash::HashMap;
use stacks::Numbering;

pub struct Lookout {
    witness: Witness,
    family: Family,
    census: Option<Census>,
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
    pub fn new(witness: Witness, selection: &Selection) -> Self {
        Self {
            witness,
            family: Family::default(),
            census: Census::of(selection),
            numbering: Numbering::default(),
            spaces: HashMap::default(),
        }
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
            let has_left = match (&news, &lookout.census) {
                (&Lineage::Executed { pid, .. }, Some(census)) => census.has_left_by_exec(pid),
                _ => false,
            };
            let mut notices = lookout.family.follow(news, &self.processes, &self.program);
            if let Some(exec) = notices.last().filter(|_| has_left) {
                notices.extend(family::farewell(exec, Change::Leave));
            }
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

    pub fn look_out_for_interpreters(&mut self) {
        let found = self.runtimes().map(Watchers::take_frame_readers);
        for (space, frame_reader) in found.unwrap_or_default() {
            if let Some(journals) = self.journals_mut()
                && let Some(clerk) = &mut journals.clerk
            {
                clerk.add_frame_reader(space, frame_reader);
                // Its stub may know some of the interpreter's stacks by their native frames alone.
                journals.unlearn(space);
            }
        }
    }

    /// No event will name the space again.
    pub fn stop_looking_out(&mut self, space: SpaceId) {
        if let Some(lookout) = &mut self.lookout {
            lookout.spaces.remove(&space);
        }
        if let Some(clerk) = self.journals_mut().and_then(|it| it.clerk.as_mut()) {
            clerk.forget_frame_reader(space);
        }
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
        let notices: Vec<Notice> = notices.into_iter().collect();
        let has_left = |pid| (notices.iter()).any(|it| it.pid == pid && it.change == Change::Leave);
        for notice in &notices {
            self.apply(notice, self.elapsed(), observer)?;
            match (notice.change, self.ptracing.ptracer()) {
                (Change::Exec { .. }, _) if has_left(notice.pid) => {}
                (Change::Join | Change::Fork { .. } | Change::Exec { .. }, _) => {
                    self.list_code_now(notice.pid, notice.space, notice.held, observer)?;
                }
                (Change::Leave, Some(ptracer)) => ptracer.release(notice.pid),
                _ => {}
            }
        }
        Ok(())
    }
}

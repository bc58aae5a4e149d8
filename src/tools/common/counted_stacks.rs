//! malloc-stacks and kmalloc-top: stacks whose weights only ever add up.

use super::presenter::StackOutput;
use crate::analysis::stacks::StackStore;
use crate::limits::Limits;
use crate::model::{Event, HeapChange, HeapEvent, Losses, Region, SpaceEvent, StackId, Summary};
use crate::objects::Objects;
use crate::report::{Builder, StackSnapshot};
use crate::run::{Finished, Moment, Presenter, Tool};
use crate::source::{Observer, Tracer};
use anyhow::Result;
use foldhash::HashSet;
use std::time::Duration;

pub struct CountedStacks {
    stacks: StackStore,
    /// What is counted, for the `Tracing` line. None if it is the calls of an allocator, which is
    /// then named.
    subject: Option<&'static str>,
}

impl CountedStacks {
    pub fn new(subject: Option<&'static str>, limits: &Limits) -> Self {
        Self {
            stacks: StackStore::new(limits, true),
            subject,
        }
    }
}

impl Observer for CountedStacks {
    fn event(&mut self, event: Event, _at: Duration, _objects: &Objects) {
        match event {
            Event::Stack(event) => self.stacks.apply(event),
            Event::Space(SpaceEvent::Retired(space)) => {
                self.stacks.retire(space, |_| true);
            }
            Event::Heap(HeapEvent {
                change:
                    HeapChange::Allocated {
                        block: Some(call), ..
                    },
                ..
            }) => self.stacks.add_sample(call),
            _ => {}
        }
    }

    fn has_room_for_stacks(&self) -> bool {
        self.stacks.has_room()
    }

    fn uses_file(&self, file: Region) -> bool {
        self.stacks.uses_file(file)
    }

    fn idle_stacks(&mut self) -> HashSet<StackId> {
        if !self.stacks.is_half_full() {
            return HashSet::default();
        }
        let quiet = self.stacks.quiet();
        self.stacks.drop_idle(|stack| !quiet.contains(&stack)).1
    }
}

impl Tool for CountedStacks {
    type Snapshot = StackSnapshot;

    fn describe(&self, tracer: &Tracer, certain: bool) -> Result<String> {
        match self.subject {
            Some(subject) => Ok(subject.into()),
            None => Ok(format!("calls of {}", tracer.describe_allocators(certain)?)),
        }
    }

    fn add_losses(&self, losses: &mut Losses) {
        self.stacks.add_losses(losses);
    }

    fn snapshot(&mut self, tracer: &Tracer, summary: &Summary) -> Result<StackSnapshot> {
        let rows = self
            .stacks
            .rows(&tracer.stack_counts()?, summary.is_delta());
        if summary.is_delta() {
            self.stacks.forget_the_dead();
        }
        Ok(StackSnapshot {
            rows,
            objects: tracer.objects().clone(),
            descriptions: tracer.processes().descriptions().clone(),
        })
    }
}

pub struct CountedPresenter {
    pub builder: Builder,
    pub if_empty: String,
    pub output: StackOutput,
}

impl Presenter<StackSnapshot> for CountedPresenter {
    fn present(&mut self, snapshot: StackSnapshot, summary: Summary) -> Finished<'_> {
        self.output.finish(
            self.builder.build(snapshot, &summary, &self.if_empty),
            Some(&summary),
        )
    }

    fn glance(&mut self, snapshot: StackSnapshot, summary: Summary) -> Result<Moment> {
        let report = self.builder.build(snapshot, &summary, &self.if_empty);
        Ok(self.output.moment(report))
    }
}

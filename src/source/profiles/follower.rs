//! Turns the readings of one process's profile into events.

use crate::image::Memory;
use crate::model::{
    CollectedHeapName, ProfileReading, RawFrame, RawFrameKind, RawStack, Region, SiteCounts,
    SiteReading, Space, StackEnd,
};
use crate::objects::Object;
use crate::runtimes::{HeapProfile, ProfileStack, Progress};
use anyhow::{Context, Result};
use foldhash::HashMap;
use std::sync::Arc;
use std::time::Duration;

/// The file that has the runtime, as one process has it.
pub struct Program {
    pub space: Arc<Space>,
    pub object: Arc<Object>,
    pub region: Region,
    pub bias: u64,
    pub most_frames: usize,
}

#[derive(Default)]
struct Site {
    counts: SiteCounts,
    is_told: bool,
}

/// A count of collections, and when it was first seen.
type Sighting = (u32, Duration);

pub struct Follower {
    pub profile: Box<dyn HeapProfile>,
    program: Program,
    sites: HashMap<u64, Site>,
    /// The collections from before the trace.
    earlier: u32,
    /// The latest last.
    sightings: [Sighting; 2],
    /// How many more samples may have been taken only because the profile was turned on.
    forced: usize,
    /// As of the last reading.
    progress: Progress,
}

impl Follower {
    pub fn new(profile: Box<dyn HeapProfile>, program: Program) -> Self {
        Self {
            profile,
            program,
            sites: HashMap::default(),
            earlier: 0,
            forced: 0,
            sightings: Default::default(),
            progress: Progress::default(),
        }
    }

    /// What the profile has now is from before the trace.
    pub fn leave_out_the_past(&mut self, memory: &dyn Memory) -> Result<()> {
        let (progress, sites) = self.profile.read(memory)?;
        self.earlier = progress.collections;
        for site in sites {
            self.sites.entry(site.id).or_default().counts = site.counts;
        }
        Ok(())
    }

    /// When its profile comes on, a runtime samples the next allocation on each processor, however
    /// small. In a quiet process that would pass for a leak of a whole interval, so the first
    /// sample of this many sites is left out.
    pub fn expect_forced_samples(&mut self, processors: usize) {
        self.forced = processors;
    }

    /// Returns whether a collection has got further since the last reading.
    pub fn look(&mut self, memory: &dyn Memory, now: Duration) -> bool {
        let progress = self.profile.progress(memory).unwrap_or(self.progress);
        self.note(progress, now);
        progress != self.progress
    }

    fn note(&mut self, progress: Progress, now: Duration) {
        if progress.collections != self.sightings[1].0 {
            self.sightings = [self.sightings[1], (progress.collections, now)];
        }
    }

    pub fn read(
        &mut self,
        memory: &dyn Memory,
        interval: u64,
        now: Duration,
    ) -> Result<ProfileReading> {
        let (progress, found) = self.profile.read(memory)?;
        self.note(progress, now);
        self.progress = progress;
        let judged = progress
            .collections
            .saturating_sub((!progress.is_settled).into());
        let mut sites = Vec::new();
        let mut new = Vec::new();
        for site in found.into_iter().filter(|site| site.is_whole) {
            let known = self.sites.entry(site.id).or_default();
            let before = known.counts;
            // A runtime that is asked for its profile before any collection passes all as judged.
            let unjudged = SiteCounts {
                sampled: site.counts.sampled,
                ..before
            };
            known.counts = later_of(before, if judged == 0 { unjudged } else { site.counts });
            if known.counts == before || !(known.is_told || known.counts.sampled > before.sampled) {
                continue;
            }
            if !std::mem::replace(&mut known.is_told, true) {
                let may_be_forced = self.forced > 0 && site.size < interval / 8;
                self.forced -= usize::from(may_be_forced);
                let sampled = before.sampled + u64::from(may_be_forced);
                new.push((sites.len(), SiteCounts { sampled, ..before }));
            }
            sites.push(SiteReading {
                id: site.id,
                size: site.size,
                counts: known.counts,
                first: None,
            });
        }
        let image = self.program.object.image.as_ref();
        let ids: Vec<u64> = new.iter().map(|&(index, _)| sites[index].id).collect();
        let stacks = self
            .profile
            .stacks(memory, image.context("its file is unreadable")?, &ids);
        for ((index, before), stack) in new.into_iter().zip(stacks) {
            sites[index].first = Some((self.program.raw_stack(stack), before));
        }

        let [previous, latest] = self.sightings;
        let (_, collected_at) = if previous.0 == judged {
            previous
        } else {
            latest
        };
        Ok(ProfileReading {
            space: self.program.space.id,
            heap: CollectedHeapName {
                title: self.profile.title(),
                longest_wait: self.profile.longest_wait(),
            },
            interval,
            collections: judged.saturating_sub(self.earlier).into(),
            collected_at,
            sites,
        })
    }
}

/// A reading that a collection has disturbed can be of an earlier one than the last reading was.
fn later_of(known: SiteCounts, read: SiteCounts) -> SiteCounts {
    let is_later = read.judged >= known.judged && read.freed >= known.freed;
    SiteCounts {
        sampled: known.sampled.max(read.sampled),
        ..if is_later { read } else { known }
    }
}

impl Program {
    fn raw_stack(&self, stack: ProfileStack) -> RawStack {
        let frame = |&address: &u64| {
            let call = address.wrapping_sub(self.bias).wrapping_sub(1);
            let offset = self.object.image.as_ref().and_then(|it| it.offset_of(call));
            RawFrame {
                kind: RawFrameKind::Call,
                address: address.max(1),
                region: offset.map_or(Region::Unknown, |_| self.region),
                offset: offset.unwrap_or(0) as u32,
            }
        };
        let user = stack.returns.iter().take(self.most_frames).map(frame);
        let is_complete = stack.is_complete && stack.returns.len() <= self.most_frames;
        RawStack {
            space: Some(self.space.clone()),
            kernel: [].into(),
            user: user.collect(),
            interpreted: [].into(),
            end: if is_complete {
                StackEnd::Complete
            } else {
                StackEnd::TooDeep
            },
            at_entry: false,
            memory: None,
        }
    }
}

//! The runtime's heap profile: a list of buckets, one for each stack and size that was sampled.
//!
//! A bucket counts allocations and frees in four places. `active` is what Go itself publishes. With
//! C for the number of collections so far, the three `future` places take turns:
//!
//! | Place | What is in it |
//! |---|---|
//! | C | What is about to be moved to `active` |
//! | C + 1 | What was allocated before the last collection, and what its sweep has freed so far |
//! | C + 2 | What has been allocated since, of which nobody knows yet what is garbage |
//!
//! Once the sweep is done, the second is as good as `active`. So this is a collection ahead of what
//! pprof gives, unless pprof is asked to collect first.

use super::blocks::Blocks;
use super::build::Layout;
use super::table::Table;
use super::variables::Variables;
use crate::image::Memory;
use crate::model::SiteCounts;
use crate::objects::elf::Image;
use crate::runtimes::{HeapProfile, ProfileSite, ProfileStack, Progress};
use anyhow::{Context, Result, ensure};

const HEADER_WORDS: usize = 6;
const HEAP_BUCKET: u64 = 1;
/// `GODEBUG=profstackdepth` allows 1,024.
const MOST_FRAMES: u64 = 1100;
/// Each takes the process a few hundred bytes. This also ends a list that has become a loop.
const MOST_BUCKETS: usize = 1 << 21;
/// The sweeper's state when it has no more spans, and nobody is at work on one.
const SWEEP_IS_DONE: u32 = 1 << 31;
/// The main goroutine and the collector's first helpers. By then the runtime has set its own rate.
const FIRST_GOROUTINES: u64 = 4;

/// Where its variables are in one process.
#[derive(Clone, Copy)]
struct Addresses {
    rate: u64,
    buckets: u64,
    cycle: u64,
    sweep: u64,
    goroutines: u64,
}

pub struct Profile {
    addresses: Addresses,
    layout: Layout,
    bias: u64,
}

impl Profile {
    pub fn find(variables: &Variables<'_>, layout: &Layout, bias: u64) -> Result<Self> {
        Ok(Self {
            addresses: Addresses {
                rate: variables.profile_rate()?,
                buckets: variables.buckets()?,
                cycle: variables.profile_cycle()?,
                sweep: variables.sweep_state()?,
                goroutines: variables.goroutines()?,
            },
            layout: layout.clone(),
            bias,
        })
    }
}

impl HeapProfile for Profile {
    fn title(&self) -> &'static str {
        "Go's heap"
    }

    fn longest_wait(&self) -> &'static str {
        "Go collects at least every 2 minutes unless GOGC is off"
    }

    fn interval_address(&self) -> u64 {
        self.addresses.rate
    }

    fn is_ready(&self, memory: &dyn Memory) -> bool {
        let goroutines = Blocks::of(memory).field(self.addresses.goroutines, 8);
        goroutines >= Some(FIRST_GOROUTINES) && self.layout.is_loaded(memory, self.bias)
    }

    fn progress(&self, memory: &dyn Memory) -> Option<Progress> {
        self.addresses.progress(memory)
    }

    fn read(&self, memory: &dyn Memory) -> Result<(Progress, Vec<ProfileSite>)> {
        self.addresses.read(memory)
    }

    fn stacks(&self, memory: &dyn Memory, image: &Image, sites: &[u64]) -> Vec<ProfileStack> {
        let table = self.layout.table(image);
        let memory = Blocks::of(memory);
        let stack = |&site: &u64| stack_of(site, &memory, &table, self.bias);
        sites.iter().map(stack).collect()
    }
}

impl Addresses {
    fn progress(&self, memory: &dyn Memory) -> Option<Progress> {
        let read = |address| {
            let mut bytes = [0; 4];
            (memory.read_some(address, &mut bytes) == 4).then(|| u32::from_le_bytes(bytes))
        };
        // A collection starts its sweep before it counts itself, so they are read the other way
        // round. The lowest bit is a flag.
        let collections = read(self.cycle)? >> 1;
        let is_settled = collections == 0 || read(self.sweep)? == SWEEP_IS_DONE;
        Some(Progress {
            collections,
            is_settled,
        })
    }

    fn read(&self, memory: &dyn Memory) -> Result<(Progress, Vec<ProfileSite>)> {
        const DAMAGED: &str = "its list of buckets is damaged";
        let before = self.progress(memory).context("it has exited")?;
        let blocks = Blocks::of(memory);
        let mut buckets = Vec::new();
        let mut address = blocks.word(self.buckets).context(DAMAGED)?;
        while address != 0 {
            ensure!(buckets.len() < MOST_BUCKETS, "it has too many buckets");
            // A block can have been read just before a bucket was put in it.
            let bucket = Bucket::read(&blocks, address);
            let bucket = bucket.or_else(|| Bucket::read(&Blocks::of(memory), address));
            let bucket = bucket.context(DAMAGED)?;
            address = bucket.next;
            buckets.push(bucket);
        }
        // If the places have changed roles meanwhile, only `active` is sure to mean the same.
        let after = self.progress(memory).context("it has exited")?;
        let is_steady = after.collections == before.collections;
        let progress = Progress {
            is_settled: before.is_settled && is_steady,
            ..before
        };
        let judged_places = u32::from(is_steady) + u32::from(progress.is_settled);
        let site = |bucket: Bucket| bucket.site(before.collections, judged_places);
        Ok((progress, buckets.into_iter().map(site).collect()))
    }
}

struct Bucket {
    address: u64,
    next: u64,
    size: u64,
    /// For `active` and each of `future`: allocations, frees, and the bytes of each.
    places: [u64; 16],
}

impl Bucket {
    fn read(memory: &Blocks<'_>, address: u64) -> Option<Self> {
        let [_, next, kind, _, size, frames] = memory.words::<HEADER_WORDS>(address)?;
        if kind != HEAP_BUCKET || frames > MOST_FRAMES {
            return None;
        }
        let places = address.checked_add(8 * (HEADER_WORDS as u64 + frames))?;
        Some(Self {
            address,
            next,
            size,
            places: memory.words(places)?,
        })
    }

    /// `judged_places` is how many of `future` count as `active` does.
    fn site(&self, collections: u32, judged_places: u32) -> ProfileSite {
        let (places, _) = self.places.as_chunks::<4>();
        let future = (0..judged_places).map(|turn| &places[1 + (collections + turn) as usize % 3]);
        let judged = future.chain([&places[0]]);
        let add = |sum: u64, more: u64| sum.saturating_add(more);
        // The runtime takes a lock to change these, and we cannot.
        let is_whole = |&[allocations, frees, allocated, freed]: &[u64; 4]| {
            allocations.wrapping_mul(self.size) == allocated
                && frees.wrapping_mul(self.size) == freed
        };
        let counts = SiteCounts {
            sampled: places.iter().map(|place| place[0]).fold(0, add),
            judged: judged.clone().map(|place| place[0]).fold(0, add),
            freed: judged.clone().map(|place| place[1]).fold(0, add),
        };
        ProfileSite {
            id: self.address,
            size: self.size,
            counts,
            is_whole: counts.freed <= counts.judged && judged.clone().all(is_whole),
        }
    }
}

/// The profile has an entry for each call, inlined or not. Only the first at each real frame is
/// kept, since to name that gives the others.
fn stack_of(bucket: u64, memory: &Blocks<'_>, table: &Table<'_>, bias: u64) -> ProfileStack {
    let count = memory.field(bucket, 40).unwrap_or(0).min(MOST_FRAMES);
    let entry = |index| memory.field(bucket, 8 * (HEADER_WORDS as u64 + index));
    let call_of = |address: u64| address.wrapping_sub(bias).wrapping_sub(1);
    let mut returns = Vec::new();
    let mut callers = Vec::new();
    for address in (0..count).map_while(entry) {
        let call = call_of(address);
        // Go leaves out wrappers, so a caller can be missing.
        if let Some(position) = callers.iter().position(|&caller| caller == call) {
            callers.drain(..=position);
        } else {
            callers = table.inlining_callers(call);
            returns.push(address);
        }
    }
    let last = returns
        .last()
        .and_then(|&it| table.function_at(call_of(it)));
    ProfileStack {
        is_complete: last.is_some_and(|function| table.is_outermost(&function)),
        returns,
    }
}

#[cfg(test)]
mod tests {
    use super::super::blocks::Laid;
    use super::super::table::tests::{TEXT, sample_table};
    use super::*;
    use proptest::prelude::*;

    const ADDRESSES: Addresses = Addresses {
        rate: 0,
        buckets: 8,
        cycle: 16,
        sweep: 24,
        goroutines: 32,
    };
    const BUCKET: u64 = 64;

    /// One bucket of 16-byte objects, after four collections.
    fn memory(sweep: u32, stack: &[u64]) -> Laid {
        let mut memory = Laid::default();
        memory.put_words(8, &[BUCKET, 4 << 1 | 1, sweep.into()]);
        let places = [(100, 60), (7, 0), (0, 0), (20, 15)];
        let places = places.map(|(made, freed)| [made, freed, 16 * made, 16 * freed]);
        let header = [0, 0, HEAP_BUCKET, 0, 16, stack.len() as u64];
        memory.put_words(BUCKET, &[&header, stack, places.as_flattened()].concat());
        memory
    }

    #[test]
    fn the_last_collection_counts_only_once_its_sweep_is_done() {
        for (sweep, judged, freed) in [(SWEEP_IS_DONE, 120, 75), (SWEEP_IS_DONE + 1, 100, 60)] {
            let (progress, sites) = ADDRESSES.read(&memory(sweep, &[1, 2])).unwrap();
            assert_eq!(progress.is_settled, sweep == SWEEP_IS_DONE);
            let counts = SiteCounts {
                sampled: 127,
                judged,
                freed,
            };
            assert!(sites[0].counts == counts && sites[0].is_whole);
        }
    }

    #[test]
    fn a_bucket_that_is_being_changed_is_not_whole() {
        let mut memory = memory(SWEEP_IS_DONE, &[]);
        memory.put_words(BUCKET + 48, &[120]);
        assert!(!ADDRESSES.read(&memory).unwrap().1[0].is_whole);
    }

    #[test]
    fn an_inlined_call_and_its_caller_are_one_frame() {
        let stack = |entries: &[u64]| {
            let memory = Blocks::new(memory(0, entries));
            let stack = stack_of(BUCKET, &memory, &sample_table(20), 0);
            (stack.returns, stack.is_complete)
        };
        let inner = TEXT + 10;
        let outer = TEXT + 5;
        let goexit = TEXT + 33;
        assert_eq!(
            stack(&[inner, outer, inner, outer, goexit]),
            (vec![inner, inner, goexit], true)
        );
        assert_eq!(stack(&[outer, outer]), (vec![outer, outer], false));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn damaged_counts_never_free_more_than_was_allocated(
            damage in prop::collection::vec((2..32u64, any::<u64>()), 1..6),
        ) {
            let mut memory = memory(SWEEP_IS_DONE, &[1, 2]);
            for (index, word) in damage {
                memory.put_words(8 * index, &[word]);
            }
            for site in ADDRESSES.read(&memory).map(|it| it.1).unwrap_or_default() {
                let SiteCounts { sampled, judged, freed } = site.counts;
                prop_assert!(!site.is_whole || (freed <= judged && judged <= sampled));
            }
        }
    }
}

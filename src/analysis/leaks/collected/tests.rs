use super::*;
use crate::limits::Limits;
use crate::model::{RawStack, SiteReading, StackEnd};

const SIZE: u64 = 100;

/// One site of a profile that samples every allocation, unless it is given an interval.
struct Trace {
    collected: Option<Collected>,
    stacks: StackStore,
    usage: Usage,
    counts: SiteCounts,
    before: Option<SiteCounts>,
    interval: u64,
    collections: u64,
    collected_at: Duration,
    now: Duration,
}

impl Trace {
    /// The site has `old` objects from before.
    fn new(old: u64, interval: u64) -> Self {
        let counts = SiteCounts {
            sampled: old,
            judged: old,
            freed: 0,
        };
        Self {
            collected: None,
            stacks: StackStore::new(&Limits::default(), false),
            usage: Usage::new(0, None),
            counts,
            before: Some(counts),
            interval,
            collections: 0,
            collected_at: Duration::ZERO,
            now: Duration::ZERO,
        }
    }

    /// It takes a second.
    fn allocate(&mut self, count: u64) {
        self.now += Duration::from_secs(1);
        self.counts.sampled += count;
        self.read();
    }

    fn collect(&mut self, freed: u64) {
        self.counts.judged = self.counts.sampled;
        self.counts.freed += freed;
        self.collections += 1;
        self.collected_at = self.now;
        self.read();
    }

    fn read(&mut self) {
        let stack = RawStack {
            space: None,
            kernel: [1].into(),
            user: [].into(),
            interpreted: [].into(),
            end: StackEnd::Complete,
            at_entry: false,
            memory: None,
        };
        let reading = ProfileReading {
            space: 1,
            heap: CollectedHeapName::default(),
            interval: self.interval,
            collections: self.collections,
            collected_at: self.collected_at,
            sites: vec![SiteReading {
                id: 1,
                size: SIZE,
                counts: self.counts,
                first: self.before.take().map(|before| (stack, before)),
            }],
        };
        let new = || Collected::new(&reading, Duration::ZERO, true);
        let collected = self.collected.get_or_insert_with(new);
        let sizes = 0..=u64::MAX;
        collected.apply(reading, self.now, &sizes, &mut self.stacks, &mut self.usage);
    }

    fn collected(&self) -> &Collected {
        self.collected.as_ref().unwrap()
    }

    fn count_older_than(&self, seconds: u32) -> u64 {
        let filter = BlockFilter {
            older: 100 * seconds,
            sizes: 0..=u64::MAX,
            now: time_of(self.now),
        };
        let mut totals = StackTotals::default();
        self.collected().add_to(&mut totals, &filter);
        totals.rows().map(|(_, row)| row.totals.count).sum()
    }

    fn rate(&self) -> Option<f64> {
        self.collected().trends().values().next()?.rate.bytes_per_s
    }
}

#[test]
fn nothing_counts_until_a_collection_has_let_it_live() {
    let mut trace = Trace::new(0, 1);
    trace.allocate(50);
    let state = trace.collected().state(trace.now);
    assert_eq!((state.unjudged_bytes, state.lag_s), (50 * SIZE, None));
    assert_eq!(trace.count_older_than(0), 0);

    trace.collect(20);
    trace.allocate(7);
    let state = trace.collected().state(trace.now);
    assert_eq!((state.unjudged_bytes, state.lag_s), (7 * SIZE, Some(1.0)));
    assert_eq!(trace.count_older_than(0), 30);
    assert_eq!(trace.usage.space.total.present(), 30 * SIZE);
}

#[test]
fn garbage_beside_old_objects_does_not_make_them_new() {
    let mut trace = Trace::new(1000, 1);
    trace.allocate(5000);
    trace.collect(5000);
    assert_eq!(trace.count_older_than(0), 0);
}

#[test]
fn old_objects_that_are_freed_do_not_hide_later_growth() {
    let mut trace = Trace::new(1000, 1);
    trace.allocate(1);
    trace.collect(901);
    trace.allocate(40);
    trace.collect(0);
    assert_eq!(trace.count_older_than(0), 40);
}

#[test]
fn an_age_goes_only_as_far_as_the_last_collection() {
    let mut trace = Trace::new(0, 1);
    for count in [10, 20, 30] {
        trace.allocate(count);
    }
    trace.collect(0);
    for _ in 0..10 {
        trace.allocate(1);
    }
    let counts = [0, 1, 2, 3].map(|seconds| trace.count_older_than(seconds));
    assert_eq!(counts, [60, 30, 10, 0]);
}

#[test]
fn a_leak_has_its_rate_however_late_the_last_collection_is() {
    let mut trace = Trace::new(0, 10_000);
    for second in 1..=100 {
        trace.allocate(10);
        if second <= 60 && second % 20 == 0 {
            trace.collect(0);
        }
    }
    let rate = trace.rate().unwrap();
    assert!((95e3..106e3).contains(&rate), "{rate}");
}

#[test]
fn neither_requests_in_flight_nor_a_full_cache_have_a_rate() {
    let mut in_flight = Trace::new(0, 10_000);
    let mut cache = Trace::new(0, 10_000);
    for second in 1..=100 {
        in_flight.allocate(100);
        cache.allocate(100);
        if second % 50 == 0 {
            in_flight.collect(if second == 50 { 4950 } else { 4960 });
        }
        if second % 5 == 0 {
            cache.collect(if second <= 30 { 0 } else { 500 });
        }
    }
    assert_eq!((in_flight.rate(), cache.rate()), (None, None));
}

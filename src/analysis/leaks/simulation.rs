//! Runs the analysis a hundred times on each of some programs whose truth is known, sampled as the
//! stub would. `cargo test --lib simulation -- --nocapture` prints the figures.

use super::{LeakOptions, SpaceSnapshot, Tracker};
use crate::analysis::stacks::tests::new_stack;
use crate::image::NoProcesses;
use crate::limits::Limits;
use crate::model::*;
use crate::objects::Objects;
use foldhash::quality::FixedState;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

const RUNS: u64 = 100;
const MB: f64 = 1e6;
/// That of `Space::default()`.
const SPACE: SpaceId = 0;
/// What the stub settles on in a server that allocates 250 MB a second.
const BUSY_INTERVAL: u64 = 410_000;

/// One run of a program. Its events can be given in any order.
struct Run {
    seed: u64,
    draws: u64,
    events: Vec<(f64, HeapChange)>,
}

impl Run {
    fn new(seed: u64) -> Self {
        Self {
            seed,
            draws: 0,
            events: Vec::new(),
        }
    }

    /// Between 0 and 1.
    fn uniform(&mut self) -> f64 {
        self.draws += 1;
        let bits = FixedState::with_seed(7).hash_one((self.seed, self.draws)) >> 11;
        (bits as f64 + 0.5) / (1u64 << 53) as f64
    }

    fn exponential(&mut self, mean: f64) -> f64 {
        -mean * self.uniform().ln()
    }

    /// How many blocks go by until one is sampled, that one included.
    fn blocks_until_sample(&mut self, size: u64, interval: u64) -> f64 {
        if interval == 1 {
            1.0
        } else {
            (self.exponential(interval as f64) / (size + 1) as f64).ceil()
        }
    }

    /// Returns its address.
    fn sample(&mut self, stack: StackId, size: u64, interval: u64, at: f64) -> u64 {
        let address = (self.uniform() * 2f64.powi(50)) as u64;
        let level = ((size + 1).max(interval) as f64 / self.uniform()).log2() as u8;
        let weight = Weight::of_stub(size, interval, level);
        let block = Some(Allocation {
            size,
            slack: 0,
            stack: StackRef::Id(stack),
            weight,
        });
        self.events
            .push((at, HeapChange::Allocated { address, block }));
        address
    }

    /// A stack allocates evenly for `seconds`, and `death` says when a block from some time is
    /// freed.
    fn stream(&mut self, stream: Stream, seconds: f64, death: impl Fn(f64, &mut Self) -> f64) {
        let Stream {
            stack,
            size,
            bytes_per_s,
            interval,
        } = stream;
        let mut at = 0.0;
        loop {
            at += self.blocks_until_sample(size, interval) * size as f64 / bytes_per_s;
            if at >= seconds {
                return;
            }
            let address = self.sample(stack, size, interval, at);
            let freed_at = death(at, self);
            self.events.push((freed_at, HeapChange::Freed { address }));
        }
    }

    /// A buffer is resized at each of these times, to the size beside it.
    fn buffer(&mut self, interval: u64, sizes: impl Iterator<Item = (f64, u64)>) {
        let mut sampled = None;
        for (at, size) in sizes {
            if let Some(old) = sampled.take() {
                self.events.push((
                    at,
                    HeapChange::Resizing {
                        tid: 1,
                        address: old,
                    },
                ));
                self.events.push((
                    at,
                    HeapChange::Resized {
                        tid: 1,
                        old,
                        kept: false,
                        address: 0,
                        block: None,
                    },
                ));
            }
            if self.blocks_until_sample(size, interval) == 1.0 {
                sampled = Some(self.sample(LEAK, size, interval, at));
            }
        }
    }

    fn analyse(mut self, seconds: f64) -> Tracker {
        let options = LeakOptions {
            older: Duration::ZERO,
            sizes: 0..=u64::MAX,
            growing: true,
            peak: true,
            unreachable: false,
            mmap: false,
            kernel: false,
            has_every_block: false,
            least_interval: Some(1),
        };
        let mut tracker = Tracker::new(options, &Limits::default(), &NoProcesses);
        let objects = Objects::default();
        let space = Arc::new(Space::default());
        let opened = SpaceEvent::Opened {
            space: space.clone(),
            after_exec: false,
        };
        tracker.apply(Event::Space(opened), Duration::ZERO, &objects);
        for stack in LEAK..=CACHE {
            tracker.apply(
                Event::Stack(new_stack(stack, stack.into(), Some(space.clone()))),
                Duration::ZERO,
                &objects,
            );
        }
        self.events.sort_by(|one, other| one.0.total_cmp(&other.0));
        for (at, change) in self.events.into_iter().take_while(|(at, _)| *at < seconds) {
            tracker.apply(
                Event::Heap(HeapEvent {
                    space: SPACE,
                    change,
                }),
                Duration::from_secs_f64(at),
                &objects,
            );
        }
        tracker.advance(Duration::from_secs_f64(seconds));
        tracker
    }

    /// Of the stacks that hold anything at the end, the fastest first.
    fn rates(self, seconds: f64) -> Vec<(StackId, Rate)> {
        let spaces = self
            .analyse(seconds)
            .snapshot(Duration::from_secs_f64(seconds));
        let rows = spaces.into_iter().flat_map(SpaceSnapshot::into_rows);
        let rate_of = |row: Row| {
            (
                row.stack.unwrap().kernel[0] as StackId,
                row.trend.unwrap().rate,
            )
        };
        let mut rates: Vec<_> = rows.map(rate_of).collect();
        rates.sort_by(|one, other| other.1.rank(one.1));
        rates
    }
}

const LEAK: StackId = 2;
const SAWTOOTH: StackId = 3;
const BURSTS: StackId = 4;
const CACHE: StackId = 5;

#[derive(Clone, Copy)]
struct Stream {
    stack: StackId,
    size: u64,
    bytes_per_s: f64,
    interval: u64,
}

fn stream(stack: StackId, size: u64, bytes_per_s: f64) -> Stream {
    Stream {
        stack,
        size,
        bytes_per_s,
        interval: BUSY_INTERVAL,
    }
}

fn never(_: f64, _: &mut Run) -> f64 {
    f64::INFINITY
}

fn every(period: f64) -> impl Fn(f64, &mut Run) -> f64 {
    move |at, _| (at / period).ceil() * period
}

/// How a hundred estimates compare with the truth.
#[derive(Debug)]
struct Score {
    /// The runs that gave a figure, and those whose interval had the truth.
    known: usize,
    covered: usize,
    /// Of the known figures, as shares of the truth.
    bias: f64,
    median_error: f64,
}

/// `run` takes a seed, and gives its figure if it has one, with the interval.
fn score(name: &str, truth: f64, run: impl Fn(u64) -> (Option<f64>, f64, f64)) -> Score {
    let results: Vec<_> = (0..RUNS).map(run).collect();
    let mut errors: Vec<f64> = results
        .iter()
        .filter_map(|(figure, ..)| Some((*figure)? / truth - 1.0))
        .collect();
    errors.sort_by(|one, other| one.abs().total_cmp(&other.abs()));
    let score = Score {
        known: errors.len(),
        covered: results
            .iter()
            .filter(|&&(_, low, high)| (low..=high).contains(&truth))
            .count(),
        bias: errors.iter().sum::<f64>() / errors.len().max(1) as f64,
        median_error: errors
            .get(errors.len() / 2)
            .map_or(0.0, |error| error.abs()),
    };
    println!("{name}: {score:.3?}");
    score
}

/// Of the stack `LEAK`, which must be first whenever it has a rate. If it has no sample left, it
/// has no row.
fn score_growth(name: &str, truth: f64, seconds: f64, program: impl Fn(&mut Run)) -> Score {
    score(name, truth, |seed| {
        let mut run = Run::new(seed);
        program(&mut run);
        let rates = run.rates(seconds);
        let Some(&(_, rate)) = rates.iter().find(|(stack, _)| *stack == LEAK) else {
            return (None, 0.0, f64::INFINITY);
        };
        assert_ne!(rate.bytes_per_s, Some(0.0));
        assert!(
            rate.bytes_per_s.is_none() || rates[0].0 == LEAK,
            "{name}, seed {seed}: {rates:?}"
        );
        (
            rate.bytes_per_s,
            rate.bytes_per_s_low.unwrap(),
            rate.bytes_per_s_high.unwrap(),
        )
    })
}

/// A leak beside a sawtooth of 8 MB, bursts of 10 MB, and a cache of 6 MB that replaces its oldest
/// entry.
fn server(run: &mut Run, leak: f64, seconds: f64) {
    run.stream(stream(LEAK, 100, leak), seconds, never);
    run.stream(stream(SAWTOOTH, 200, 4.0 * MB), seconds, every(2.0));
    run.stream(stream(BURSTS, 500, 6.0 * MB), seconds, every(1.7));
    run.stream(stream(CACHE, 300, 0.75 * MB), seconds, |at, _| at + 8.0);
}

#[test]
fn a_leak_in_a_busy_server_is_first_and_its_rate_is_unbiased() {
    for (leak, seconds) in [(200_000.0, 60.0), (10_000.0, 600.0), (3.0 * MB, 10.0)] {
        let name = format!("a leak of {leak} bytes a second, over {seconds} s");
        let score = score_growth(&name, leak, seconds, |run| server(run, leak, seconds));
        assert!(
            score.known >= 97 && score.covered >= 90 && score.bias.abs() < 0.06,
            "{score:?}"
        );
    }
}

#[test]
fn a_leak_that_is_too_slow_for_the_samples_has_an_upper_bound() {
    let score = score_growth("a leak with one sample", 8000.0, 60.0, |run| {
        server(run, 8000.0, 60.0)
    });
    assert!(score.known < 20 && score.covered >= 90, "{score:?}");
}

#[test]
fn a_leak_is_found_in_a_stack_that_frees_most_of_its_blocks() {
    let score = score_growth("a leak under a sawtooth", 300_000.0, 60.0, |run| {
        run.stream(stream(LEAK, 100, 300_000.0), 60.0, never);
        run.stream(stream(LEAK, 100, 10.0 * MB), 60.0, every(3.1));
    });
    assert!(
        score.known >= 97 && score.covered >= 90 && score.bias.abs() < 0.06,
        "{score:?}"
    );
}

#[test]
fn thinning_leaves_a_rate_unbiased() {
    let score = score_growth("a leak that is thinned", MB, 30.0, |run| {
        run.stream(
            Stream {
                interval: 16_384,
                ..stream(LEAK, 100, MB)
            },
            30.0,
            never,
        );
        for (at, change) in &mut run.events {
            // From then on, the stub takes only what has that level.
            if let HeapChange::Allocated { block, .. } = change
                && *at >= 20.0
            {
                *block = block.and_then(|block| {
                    Some(Allocation {
                        weight: block.weight.thinned(18)?,
                        ..block
                    })
                });
            }
        }
        run.events.push((20.0, HeapChange::Thinned { floor: 18 }));
    });
    assert!(
        score.known >= 97 && score.covered >= 90 && score.bias.abs() < 0.03,
        "{score:?}"
    );
}

#[test]
fn sampled_buffers_that_grow_by_realloc_have_their_rate() {
    let appended = |bytes_per_s: f64, period: f64, phase: f64| {
        (0..(30.0 / period) as u32)
            .map(move |step| (f64::from(step) + phase) * period)
            .map(move |at| (at, (at * bytes_per_s) as u64))
    };
    let one = score_growth("one buffer", MB, 30.0, |run| {
        run.buffer(BUSY_INTERVAL, appended(MB, 0.05, 0.5))
    });
    let many = score_growth("200 buffers", 2.0 * MB, 30.0, |run| {
        for _ in 0..200 {
            let phase = run.uniform();
            run.buffer(BUSY_INTERVAL, appended(10_000.0, 1.0, phase));
        }
    });
    let doubling = score_growth("a buffer that doubles", MB, 30.0, |run| {
        run.stream(stream(SAWTOOTH, 200, 4.0 * MB), 30.0, every(2.0));
        let first = 1000.0 * (1.0 + run.uniform());
        let sizes = (0..20).map(|doublings| first * f64::from(1 << doublings));
        run.buffer(
            BUSY_INTERVAL,
            sizes.map(|size| (size / 2.0 / MB, size as u64)),
        );
    });
    for score in [one, many, doubling] {
        assert!(
            score.known >= 95 && score.covered >= 90 && score.median_error < 0.1,
            "{score:?}"
        );
    }
}

#[test]
fn what_does_not_grow_seldom_seems_to() {
    type Program = fn(&mut Run);
    let programs: [(&str, Program); 5] = [
        ("a sawtooth", |run| {
            run.stream(stream(LEAK, 200, 4.0 * MB), 60.0, every(2.1))
        }),
        ("a slow sawtooth", |run| {
            run.stream(stream(LEAK, 200, MB), 60.0, every(23.0))
        }),
        ("a cache that fills", |run| {
            run.stream(stream(LEAK, 200, MB), 35.0, never)
        }),
        ("a cache with a time to live", |run| {
            run.stream(stream(LEAK, 200, MB), 60.0, |at, _| at + 14.0)
        }),
        ("a cache that evicts at random", |run| {
            run.stream(stream(LEAK, 200, 3.0 * MB), 60.0, |at, run| {
                at + run.exponential(5.0)
            });
        }),
    ];
    for (name, program) in programs {
        let score = score_growth(name, 0.0, 60.0, program);
        assert!(score.known <= 5 && score.covered >= 95, "{name}: {score:?}");
    }
}

/// Scores the total of `--peak`, which is also the process's own peak unless the heap is at its
/// highest at the end.
fn score_peak(name: &str, truth: f64, program: impl Fn(&mut Run)) -> Score {
    score(name, truth, |seed| {
        let mut run = Run::new(seed);
        program(&mut run);
        let tracker = run.analyse(1.0);
        let peak = tracker.peak().unwrap();
        let bytes = peak.rows.iter().map(|row| row.totals.bytes).sum();
        let variance = peak.rows.iter().filter_map(|row| row.variance).sum();
        let (low, high) = interval(bytes, variance, 0);
        let process = tracker.snapshot(Duration::from_secs(1))[0]
            .process()
            .unwrap();
        let of_process = process.peak_bytes.unwrap();
        assert!(of_process.abs_diff(bytes) < bytes / 40 || of_process == process.tracked_bytes);
        (
            Some(bytes as f64),
            low as f64,
            high.max(peak.upper_bound.unwrap()) as f64,
        )
    })
}

#[test]
fn the_peak_of_a_flat_heap_is_its_level() {
    let fixed = score_peak("a flat heap", 10.0 * MB, |run| {
        run.stream(stream(CACHE, 500, 500.0 * MB), 1.0, |at, _| at + 0.02);
    });
    // The stub takes a burst whole, and then doubles its interval at every 16th sample for as long
    // as it is overdrawn.
    let ever_sparser = score_peak(
        "a flat heap, sampled ever more sparsely",
        10.0 * MB,
        |run| {
            let mut blocks = 0.0;
            for taken in 0u32.. {
                let interval = taken.checked_sub(512).map_or(1, |over| 64 << (over / 16));
                blocks += run.blocks_until_sample(500, interval);
                if blocks > 1e7 {
                    break;
                }
                let address = run.sample(CACHE, 500, interval, blocks / 1e7);
                run.events
                    .push(((blocks + 19_999.5) / 1e7, HeapChange::Freed { address }));
            }
        },
    );
    for score in [fixed, ever_sparser] {
        assert!(
            score.covered >= 90 && score.median_error < 0.2 && score.bias.abs() < 0.1,
            "{score:?}"
        );
    }
}

#[test]
fn a_peak_that_stands_out_is_found() {
    let flat = |run: &mut Run| run.stream(stream(CACHE, 500, 200.0 * MB), 1.0, |at, _| at + 0.05);
    let hump = score_peak("a hump of small blocks", 60.0 * MB, |run| {
        flat(run);
        run.stream(stream(BURSTS, 500, 100.0 * MB), 0.5, |_, _| 0.5);
    });
    let spike = score_peak("a spike of one block", 60.0 * MB, |run| {
        flat(run);
        let address = run.sample(BURSTS, 50_000_000, BUSY_INTERVAL, 0.5);
        run.events.push((0.5001, HeapChange::Freed { address }));
    });
    let rising = score_peak("a heap that only grows", 30.0 * MB, |run| {
        run.stream(stream(LEAK, 100, 30.0 * MB), 1.0, never)
    });
    for score in [hump, spike, rising] {
        assert!(
            score.covered >= 90 && score.median_error < 0.12,
            "{score:?}"
        );
    }
}

#[test]
fn a_peak_that_is_barely_sampled_is_still_within_its_interval() {
    let score = score_peak("a flat heap of one sample", 0.4 * MB, |run| {
        run.stream(stream(CACHE, 500, 100.0 * MB), 1.0, |at, _| at + 0.004);
    });
    assert!(score.covered >= 90, "{score:?}");
}

//! Steers one stub: how often it samples, and how many samples it keeps.

use crate::bpf::StubState;
use std::time::Duration;

/// The share of the target's time that samples may take.
const BUDGET: f64 = 0.01;
/// The traps that a process may take in a burst, so that a short or a mostly idle one has every
/// block counted.
pub const BURST: u64 = 512;
/// The interval is shortened only after this long with samples to spare.
const CALM: Duration = Duration::from_millis(200);
/// The table has four times as many entries, so that a bucket is all but never full.
const MOST_LIVE: u64 = 32 << 10;

/// What the stub is to be told.
#[derive(Debug, Default, PartialEq)]
pub struct Adjustment {
    pub allowed: Option<u64>,
    pub shorter_interval: Option<u64>,
    pub floor: Option<u8>,
}

/// What BPF's walks through generated code have lately added to a sample. The stub cannot be taught
/// such a stack, and a deep one takes many times as long as the trap itself.
#[derive(Default)]
pub struct WalkCost {
    /// The last totals of the time and of the samples.
    last: Option<(Duration, u64)>,
    /// Sums in which each earlier reading counts for less.
    time: Duration,
    samples: f64,
}

impl WalkCost {
    /// Takes the totals so far.
    pub fn note(&mut self, time: Duration, samples: u64) {
        const DECAY: f64 = 0.9;
        if let Some((last_time, last_samples)) = self.last.replace((time, samples)) {
            self.time = self.time.mul_f64(DECAY) + time.saturating_sub(last_time);
            self.samples = self.samples * DECAY + samples.saturating_sub(last_samples) as f64;
        }
    }

    pub fn per_sample(&self) -> Duration {
        self.time.div_f64(self.samples.max(1.0))
    }
}

pub struct Rate {
    /// None if the user has fixed the interval.
    allowed: Option<f64>,
    burst: f64,
    /// Since the allowance was last short: for how long, and the samples that were granted and
    /// taken.
    calm: Duration,
    granted: f64,
    taken_before: u64,
    pub floor: u8,
}

impl Rate {
    /// `burst` is in samples, and is None if the interval is fixed.
    pub fn new(burst: Option<u64>) -> Self {
        Self {
            allowed: burst.map(|burst| burst as f64),
            burst: burst.unwrap_or(0) as f64,
            calm: Duration::ZERO,
            granted: 0.0,
            taken_before: 0,
            floor: 0,
        }
    }

    /// `elapsed` has passed since the last call, in which the process was due a share of `time`.
    /// The stub lengthens its interval by itself when it runs out of samples, so this only ever
    /// shortens it.
    pub fn adjust(
        &mut self,
        state: &StubState,
        elapsed: Duration,
        time: Duration,
        sample_cost: Duration,
    ) -> Adjustment {
        let floor = self.new_floor(&state.live);
        let Some(allowed) = &mut self.allowed else {
            return Adjustment {
                floor,
                ..Adjustment::default()
            };
        };
        let taken = state.taken as f64;
        let grant = BUDGET * time.div_duration_f64(sample_cost);
        let was_short = *allowed - taken < self.burst / 4.0;
        *allowed = (allowed.max(taken) + grant).min(taken + self.burst.max(4.0 * grant));
        self.calm += elapsed;
        self.granted += grant;

        let mut shorter_interval = None;
        let used = state.taken.saturating_sub(self.taken_before).max(1) as f64 / self.granted;
        if !was_short && self.calm >= CALM && used < 0.4 && state.interval > 1 {
            // Far enough to use about four fifths of the allowance, unless the last while was
            // unusually idle.
            let interval = (state.interval as f64 * (used / 0.8).max(1.0 / 32.0)) as u64;
            shorter_interval = Some(if interval < 32 { 1 } else { interval });
        }
        if was_short || self.calm >= CALM {
            self.calm = Duration::ZERO;
            self.granted = 0.0;
            self.taken_before = state.taken;
        }
        Adjustment {
            allowed: Some(*allowed as u64),
            shorter_interval,
            floor,
        }
    }

    /// Each level up drops about half of the samples, once the floor has reached their sizes.
    fn new_floor(&mut self, live: &[u64]) -> Option<u8> {
        let at_or_above = |floor: u8| live.iter().skip(floor.into()).sum::<u64>();
        let old = self.floor;
        if self.floor > 0 && at_or_above(self.floor) < MOST_LIVE / 8 {
            self.floor -= 1;
        }
        while at_or_above(self.floor) > MOST_LIVE && self.floor < 32 {
            self.floor += 1;
        }
        (self.floor != old).then_some(self.floor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cost_of_walks_leaves_out_what_came_before_and_follows_a_change() {
        let mut cost = WalkCost::default();
        let mut time = Duration::from_secs(5);
        let mut samples = 0;
        for micros in [40, 10] {
            for _ in 0..100 {
                cost.note(time, samples);
                time += 50 * Duration::from_micros(micros);
                samples += 50;
            }
            let error = cost.per_sample().abs_diff(Duration::from_micros(micros));
            assert!(error < Duration::from_nanos(100), "{error:?}");
        }
    }

    /// Runs a model of the stub for ten seconds, and returns the samples of the last five and the
    /// last interval.
    fn run(rate: &mut Rate, state: &mut StubState, blocks_a_second: f64) -> (u64, u64) {
        let tick = Duration::from_millis(50);
        let mut allowed = state.taken + BURST;
        let mut halfway = 0;
        for round in 0..200 {
            let mut blocks = blocks_a_second / 20.0;
            while blocks >= (state.interval as f64 / 100.0).max(1.0) {
                blocks -= (state.interval as f64 / 100.0).max(1.0);
                state.taken += 1;
                if state.taken > allowed && state.taken.is_multiple_of(16) {
                    state.interval = (2 * state.interval).max(64);
                }
            }
            let adjustment = rate.adjust(state, tick, tick, Duration::from_micros(5));
            allowed = adjustment.allowed.unwrap();
            state.interval = adjustment.shorter_interval.unwrap_or(state.interval);
            if round == 99 {
                halfway = state.taken;
            }
        }
        (state.taken - halfway, state.interval)
    }

    #[test]
    fn a_busy_process_gets_its_budget_and_a_quiet_one_is_exact_again() {
        let rate = &mut Rate::new(Some(BURST));
        let state = &mut StubState {
            taken: 0,
            interval: 1,
            live: Vec::new(),
        };
        assert_eq!(run(rate, state, 1000.0), (5000, 1));
        let (samples, _) = run(rate, state, 1e7);
        assert!(
            (4000..=11_000).contains(&samples),
            "{samples}, where 1% is 10,000"
        );
        assert_eq!(run(rate, state, 400.0), (2000, 1));
    }

    #[test]
    fn the_floor_follows_the_samples_up_and_down() {
        let mut rate = Rate::new(None);
        assert_eq!(
            rate.new_floor(&[0, 0, 0, 40_000, 20_000, 10_000, 10_000]),
            Some(5)
        );
        assert_eq!(
            rate.new_floor(&[0, 0, 0, 40_000, 20_000, 10_000, 10_000]),
            None
        );
        assert_eq!(rate.new_floor(&[0, 0, 0, 10, 10, 10, 10]), Some(4));
    }
}

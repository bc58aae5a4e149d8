//! Finds the processes to which the probes cost more than they may.

use foldhash::HashMap;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A process is judged by the time in which the probes have last cost it its budget for this long.
/// So one that is just over its budget is found after this long, and one that is far over it much
/// sooner.
const WINDOW: Duration = Duration::from_millis(400);
const READINGS_PER_WINDOW: u32 = 4;

/// Those of a process, so far.
#[derive(Default)]
pub struct Times {
    pub running: Duration,
    /// How long each thread has waited for a processor.
    pub run_delays: HashMap<i32, Duration>,
}

struct Reading {
    at: Instant,
    cost: Duration,
    times: Times,
}

impl Reading {
    /// The time that has passed, without that in which the process could not get a processor: one
    /// that has a tenth of a processor can lose all of it to probes. If it has had several, its CPU
    /// time counts instead.
    fn own_time_since(&self, earlier: &Self) -> Duration {
        let (now, then) = (&self.times, &earlier.times);
        let since = |(tid, delay): (_, &Duration)| {
            delay.saturating_sub(then.run_delays.get(tid).copied().unwrap_or_default())
        };
        // Threads wait at the same time, and for each other, so their sum would mean nothing.
        let kept_waiting = now.run_delays.iter().map(since).max().unwrap_or_default();
        let passed = (self.at - earlier.at).saturating_sub(kept_waiting);
        passed.max(now.running.saturating_sub(then.running))
    }
}

pub struct Budget {
    /// Of a process's time.
    pub share: f64,
    /// By process, with the oldest first.
    readings: HashMap<i32, VecDeque<Reading>>,
}

impl Budget {
    pub fn new(share: f64) -> Self {
        Self {
            share,
            readings: HashMap::default(),
        }
    }

    /// Takes what the probes have cost the process so far. If that is over the budget, returns the
    /// share of its time that they are taking.
    pub fn note(
        &mut self,
        pid: i32,
        at: Instant,
        cost: Duration,
        times: impl FnOnce() -> Times,
    ) -> Option<f64> {
        let allowance = WINDOW.mul_f64(self.share);
        let spent_since = |earlier: &Reading| cost.saturating_sub(earlier.cost);
        let readings = self.readings.entry(pid).or_default();
        let is_recent = |last| spent_since(last) <= allowance / READINGS_PER_WINDOW;
        if readings.back().is_some_and(is_recent) {
            return None;
        }
        let times = times();
        readings.push_back(Reading { at, cost, times });
        let first = readings
            .iter()
            .rposition(|it| spent_since(it) > allowance)?;
        readings.drain(..first);
        let (first, last) = (readings.front()?, readings.back()?);
        let share = spent_since(first).div_duration_f64(last.own_time_since(first));
        (share > self.share).then_some(share)
    }

    pub fn forget(&mut self, pid: i32) {
        self.readings.remove(&pid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds of load after which a process that was quiet for an hour is over 10%. It
    /// gets `cpus` processors, and waits for the rest of one. The tool looks every `period` ms.
    fn found_after(share: f64, cpus: f64, period: u64) -> Option<u64> {
        let mut budget = Budget::new(0.1);
        let start = Instant::now();
        budget.note(1, start, Duration::ZERO, Times::default);
        (1..1000).map(|tick| period * tick).find(|&millis| {
            let time = Duration::from_millis(millis);
            let at = start + Duration::from_secs(3600) + time;
            let running = time.mul_f64(cpus);
            let times = || Times {
                running,
                run_delays: HashMap::from_iter([(1, time.saturating_sub(running))]),
            };
            budget.note(1, at, running.mul_f64(share), times).is_some()
        })
    }

    #[test]
    fn a_dear_process_is_found_within_half_a_second_and_a_cheap_one_never() {
        assert_eq!(found_after(0.85, 1.0, 50), Some(100));
        assert_eq!(found_after(0.11, 1.0, 50), Some(500));
        assert_eq!(found_after(0.09, 1.0, 50), None);
        assert_eq!(found_after(0.09, 32.0, 50), None);
    }

    #[test]
    fn a_process_is_judged_by_the_share_of_a_processor_that_it_gets() {
        assert_eq!(found_after(0.85, 0.1, 50), Some(750));
        assert_eq!(found_after(0.09, 0.1, 50), None);
    }

    #[test]
    fn threads_that_wait_for_each_other_do_not_make_an_idle_process_dear() {
        let mut budget = Budget::new(0.1);
        let start = Instant::now();
        for seconds in 0..10 {
            let time = Duration::from_secs(seconds);
            let times = || Times {
                running: time / 10,
                run_delays: (0..100)
                    .map(|tid| (tid, time * tid as u32 / 1000))
                    .collect(),
            };
            assert_eq!(budget.note(1, start + time, time / 50, times), None);
        }
    }

    #[test]
    fn a_tool_that_is_slow_finds_it_too() {
        assert_eq!(found_after(0.85, 1.0, 1000), Some(2000));
    }
}

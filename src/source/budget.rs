//! Finds the processes to which the probes cost more than they may.

use foldhash::HashMap;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A process that is just over its budget is found after this long, and one that is far over it
/// much sooner.
const WINDOW: Duration = Duration::from_millis(400);

struct Reading {
    at: Instant,
    cost: Duration,
    cpu_time: Duration,
}

pub struct Budget {
    /// Of a process's time.
    pub share: f64,
    /// By process: those within the window at which its cost had risen, and always the last.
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
    /// share of its time that they are taking. The cost is set against the time that has passed, or
    /// against its CPU time if it has had several CPUs.
    pub fn note(
        &mut self,
        pid: i32,
        at: Instant,
        cost: Duration,
        cpu_time: impl FnOnce() -> Duration,
    ) -> Option<f64> {
        let readings = self.readings.entry(pid).or_default();
        if readings.back().is_some_and(|last| last.cost == cost) {
            return None;
        }
        readings.retain(|reading| at - reading.at <= WINDOW);
        let cpu_time = cpu_time();
        readings.push_back(Reading { at, cost, cpu_time });
        let first = &readings[0];
        let spent = cost.saturating_sub(first.cost);
        let time = cpu_time.saturating_sub(first.cpu_time).max(at - first.at);
        let is_over = spent.div_duration_f64(time.max(WINDOW)) > self.share;
        is_over.then(|| spent.div_duration_f64(time))
    }

    pub fn forget(&mut self, pid: i32) {
        self.readings.remove(&pid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds of load after which a process that was quiet for an hour is over 10%.
    fn found_after(share: f64, cpus: u32) -> Option<u32> {
        let mut budget = Budget::new(0.1);
        let start = Instant::now();
        budget.note(1, start, Duration::ZERO, || Duration::ZERO);
        (1..100).map(|tick| 50 * tick).find(|&millis| {
            let time = Duration::from_millis(millis.into());
            let at = start + Duration::from_secs(3600) + time;
            let cost = (time * cpus).mul_f64(share);
            budget.note(1, at, cost, || time * cpus).is_some()
        })
    }

    #[test]
    fn a_dear_process_is_found_within_half_a_second_and_a_cheap_one_never() {
        assert_eq!(found_after(0.85, 1), Some(100));
        assert_eq!(found_after(0.11, 1), Some(450));
        assert_eq!(found_after(0.09, 1), None);
        assert_eq!(found_after(0.09, 32), None);
    }
}

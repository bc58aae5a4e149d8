//! The rate of a stack all of whose blocks were seen.
//!
//! A stack's floor at some moment is the least that it holds from then on. A cache's floor stops
//! rising when the cache is full, and a sawtooth's rises only in its last tooth. A leak's rises in
//! every part of the trace, or else in stairs that keep coming.

use super::{PARTS, Reading};

/// How much faster or slower than the average one stair may be.
const UNEVENNESS: f64 = 2.5;
/// The growth has stopped if the next stair is this much overdue.
const PATIENCE: f64 = 1.25;

/// Bytes a step.
pub fn steady_rate(readings: &[Reading]) -> f64 {
    let floors = floors(readings);
    if floors.len() <= PARTS {
        return 0.0;
    }
    rate_in_every_part(&floors)
        .or_else(|| rate_of_stairs(&floors))
        .unwrap_or(0.0)
}

/// The floor at the end of each whole step. The last reading's step is not whole.
pub fn floors(readings: &[Reading]) -> Vec<u64> {
    let mut least = u64::MAX;
    let mut floors = Vec::new();
    for reading in readings.iter().skip(1).rev() {
        least = least.min(reading.low);
        floors.push(least);
    }
    floors.reverse();
    floors
}

/// The floor's rise in the median part, but at most twice that in the slowest. None if it was flat
/// in any.
fn rate_in_every_part(floors: &[u64]) -> Option<f64> {
    let last = floors.len() - 1;
    let rate_in = |part: usize| {
        let start = last * part / PARTS;
        let end = last * (part + 1) / PARTS;
        (floors[end] - floors[start]) as f64 / (end - start) as f64
    };
    let mut rates: Vec<f64> = (1..PARTS).map(rate_in).collect();
    rates.sort_by(f64::total_cmp);
    let slowest = rates[0];
    let median = rates[rates.len() / 2];
    (slowest > 0.0).then_some(median.min(2.0 * slowest))
}

struct Stair {
    step: usize,
    bytes: f64,
}

/// For a buffer that doubles, or a pool that takes a large chunk at a time. Each stair adds room,
/// and the next comes when that is used up, so a stair's height over the wait for the next is the
/// rate.
///
/// A buffer that has been filling since the start last doubled after half of the trace, and before
/// that after a quarter and an eighth. So three stairs are asked for, of which the first is in the
/// first third.
pub fn rate_of_stairs(floors: &[u64]) -> Option<f64> {
    let mut stairs = Vec::new();
    let mut before = 0;
    for (step, &floor) in floors.iter().enumerate() {
        if floor > before {
            stairs.push(Stair {
                step,
                bytes: (floor - before) as f64,
            });
        }
        before = floor;
    }
    let last_early = stairs
        .iter()
        .rposition(|stair| stair.step <= floors.len() / 3)?;
    let first = last_early.min(stairs.len().checked_sub(3)?);
    let stairs = &mut stairs[first..];
    let wait = |stair: &Stair, next: &Stair| (next.step - stair.step) as f64;
    if first == 0 {
        // A buffer from before tracing appears whole when it first grows, though only some of it is
        // new room.
        let at_next_pace =
            stairs[1].bytes * wait(&stairs[0], &stairs[1]) / wait(&stairs[1], &stairs[2]);
        if stairs[0].bytes <= UNEVENNESS * 2.0 * at_next_pace {
            stairs[0].bytes = stairs[0].bytes.min(at_next_pace);
        }
    }

    let (last, used_up) = stairs.split_last()?;
    let rate = used_up.iter().map(|stair| stair.bytes).sum::<f64>() / wait(&stairs[0], last);
    let is_even = stairs.windows(2).all(|pair| {
        let pace = pair[0].bytes / wait(&pair[0], &pair[1]);
        (rate / UNEVENNESS..=rate * UNEVENNESS).contains(&pace)
    });
    let waited = (floors.len() - 1 - last.step) as f64;
    (is_even && waited <= PATIENCE * last.bytes / rate).then_some(rate)
}

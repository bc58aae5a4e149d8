//! Stacks all of whose blocks are seen. Those that are sampled are tried in `simulation`.

use super::*;

const LIFE: Range<Duration> = Duration::ZERO..Duration::from_secs(10);

fn block(size: u64, stack: StackIndex) -> Block {
    Block::new(size, 0, stack, 0)
}

/// Of many small blocks, which come to this much at each millisecond.
fn rate(bytes_at: impl Fn(u64) -> u64) -> f64 {
    let mut growth = Growth::new(None);
    growth.add(block(1, 1), Weight::EXACT);
    for ms in 0..10_000 {
        growth.advance(Duration::from_millis(ms));
        let was = growth.level(1) - 1;
        let is = bytes_at(ms);
        growth.add(block(is.saturating_sub(was), 1), Weight::EXACT);
        growth.subtract(
            block(was.saturating_sub(is), 1),
            Weight::EXACT,
            Release::Freed,
            LIFE.start,
        );
    }
    let result = growth.trend(1, LIFE);
    assert!((MOST_READINGS / 2..=MOST_READINGS).contains(&result.series.len()));
    assert_eq!(result.series.last(), Some(&(10.0, bytes_at(9999) + 1)));
    result.rate.bytes_per_s.unwrap()
}

/// Of one buffer, which is released before its successor appears. The stacks take turns to enlarge
/// it.
fn rate_of_buffer(release: Release, stacks: u32, size_at: impl Fn(u64) -> u64) -> f64 {
    let mut growth = Growth::new(None);
    let mut buffer: Option<Block> = None;
    for ms in 0..10_000 {
        growth.advance(Duration::from_millis(ms));
        if buffer.map_or(0, Block::size) == size_at(ms) {
            continue;
        }
        if let Some(old) = buffer {
            growth.subtract(old, Weight::EXACT, release, LIFE.start);
        }
        // A reading can fall between the two.
        growth.advance(Duration::from_millis(ms + 1));
        let new = block(
            size_at(ms),
            buffer.map_or(0, |old| (old.stack + 1) % stacks),
        );
        growth.add(new, Weight::EXACT);
        buffer = Some(new);
    }
    growth
        .trend(buffer.unwrap().stack, LIFE)
        .rate
        .bytes_per_s
        .unwrap()
}

#[track_caller]
fn assert_near(rate: f64, truth: f64, tolerance: f64) {
    assert!(
        (rate / truth - 1.0).abs() <= tolerance,
        "{rate} is far from {truth}"
    );
}

#[test]
fn only_steady_growth_has_a_rate() {
    assert_eq!(rate(|ms| ms * 2), 2000.0);
    assert_eq!(rate(|ms| ms.min(7000) * 1000), 0.0, "a cache");
    for period in [37, 1000, 3300, 6000] {
        assert_eq!(
            rate(|ms| ms % period * 1000),
            0.0,
            "a sawtooth of {period} ms"
        );
    }
    assert!(
        (1500.0..2500.0).contains(&rate(|ms| ms * 2 + ms % 100 * 1000)),
        "a leak under a sawtooth"
    );
}

#[test]
fn a_buffer_that_grows_a_little_at_a_time_has_its_rate() {
    for (release, stacks) in [
        (Release::Resized, 1),
        (Release::Resized, 3),
        (Release::Freed, 1),
    ] {
        assert_near(
            rate_of_buffer(release, stacks, |ms| (ms / 10 + 1) * 10_000),
            1e6,
            0.02,
        );
        assert_eq!(
            rate_of_buffer(release, stacks, |ms| (ms.min(6000) / 10 + 1) * 10_000),
            0.0,
            "it is full"
        );
        assert_eq!(
            rate_of_buffer(release, stacks, |ms| (ms % 2000 / 10 + 1) * 10_000),
            0.0,
            "it starts over"
        );
    }
}

#[test]
fn a_buffer_that_doubles_has_the_rate_at_which_it_is_filled() {
    // These rates put the last doubling anywhere in the second half of the trace.
    for bytes_per_ms in (850..1700).step_by(50) {
        let doubled = |ms: u64| (ms * bytes_per_ms).next_power_of_two();
        let truth = bytes_per_ms as f64 * 1e3;
        assert_near(rate_of_buffer(Release::Resized, 1, doubled), truth, 0.1);
        assert_near(rate(doubled), truth, 0.1);
        assert_eq!(
            rate_of_buffer(Release::Resized, 1, |ms| doubled(ms.min(3500))),
            0.0,
            "it is full"
        );
        assert_eq!(
            rate_of_buffer(Release::Resized, 1, |ms| doubled(ms % 5500)),
            0.0,
            "it starts over"
        );
    }
}

#[test]
fn a_buffer_from_before_tracing_is_not_taken_for_growth_all_at_once() {
    let size_at = |ms: u64| {
        Some(((ms + 1500) * 1000).next_power_of_two())
            .filter(|&size| size > 1 << 21)
            .unwrap_or(0)
    };
    assert_near(rate_of_buffer(Release::Resized, 1, size_at), 1e6, 0.1);
}

#[test]
fn a_pool_that_takes_a_chunk_now_and_then_has_a_rate_until_it_stops() {
    assert_near(rate(|ms| ms / 2700 * 2_700_000), 1e6, 0.05);
    assert_eq!(rate(|ms| ms.min(6000) / 1400 * 1_400_000), 0.0);
}

//! Tells the real mapped chunks from other data that looks like one.
//!
//! A header is only a zero and a size with a flag, and a JVM's metadata has many such pairs at the
//! start of a page. The real chunks are those that do not overlap, and have the number and the sum
//! that glibc states.

use rangemap::RangeSet;
use std::ops::{Range, RangeInclusive};

/// Beyond one for each candidate. The search could take exponential time, but the likeliest choices
/// come first.
const MOST_STEPS: usize = 1 << 16;

/// The indexes of `count` of the ranges, whose lengths add up to a sum within `bytes`. Earlier ones
/// are preferred.
pub fn choose(
    ranges: &[Range<u64>],
    count: usize,
    bytes: RangeInclusive<u64>,
) -> Option<Vec<usize>> {
    let length = |index: usize| ranges[index].end - ranges[index].start;
    let mut longest_from = vec![0; ranges.len() + 1];
    for index in (0..ranges.len()).rev() {
        longest_from[index] = longest_from[index + 1].max(length(index));
    }
    let mut chosen = Vec::new();
    let mut taken = RangeSet::new();
    let mut sum = 0;
    let mut next = 0;
    for _ in 0..=ranges.len() + MOST_STEPS {
        let missing = count - chosen.len();
        let can_reach = longest_from[next]
            .saturating_mul(missing as u64)
            .saturating_add(sum)
            >= *bytes.start();
        if missing == 0 && can_reach {
            return Some(chosen);
        }
        if missing == 0 || missing > ranges.len() - next || !can_reach {
            // Do without the last choice.
            next = chosen.pop()?;
            taken.remove(ranges[next].clone());
            sum -= length(next);
        } else if sum + length(next) <= *bytes.end() && !taken.overlaps(&ranges[next]) {
            chosen.push(next);
            taken.insert(ranges[next].clone());
            sum += length(next);
        }
        next += 1;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_choice_is_found_whenever_there_is_one(
            ranges in prop::collection::vec((0..60u64, 1..12u64).prop_map(|(start, length)| start..start + length), 0..9),
            count in 0..5usize,
            bytes in 0..30u64,
        ) {
            let is_right = |chosen: &[usize]| {
                let covered: RangeSet<u64> = chosen.iter().map(|&index| ranges[index].clone()).collect();
                let lengths: u64 = chosen.iter().map(|&index| ranges[index].end - ranges[index].start).sum();
                chosen.len() == count && lengths == bytes && covered.iter().map(|it| it.end - it.start).sum::<u64>() == bytes
            };
            let subset = |bits: u32| (0..ranges.len()).filter(|index| bits >> index & 1 == 1).collect::<Vec<_>>();
            let exists = (0..1 << ranges.len()).any(|bits| is_right(&subset(bits)));
            prop_assert_eq!(choose(&ranges, count, bytes..=bytes).map(|chosen| is_right(&chosen)), exists.then_some(true));
        }
    }
}

//! Takes a walk to its end, through a list that changes meanwhile.
//!
//! The places at which the last few runs stopped are kept, each with what its run found. When the
//! node at the newest place has gone, that run is forgotten and made again from the place before.
//! So whatever is in the list for the whole time is found exactly once.

use super::Sums;
use crate::bpf::types::{progress, walk_outcome};
use anyhow::Result;
use std::collections::VecDeque;

/// Older records are handed on, so that a walk's memory does not grow with its list.
const PLACES_KEPT: usize = 64;
/// How often a walk may be lost without getting any further.
const MOST_SETBACKS: u32 = 1000;
/// No true list is as long as this.
const MOST_RUNS: u64 = 1 << 22;

pub struct End {
    pub sums: Sums,
    /// False if it was given up.
    pub is_whole: bool,
}

pub fn follow(
    start: progress,
    mut run: impl FnMut(&progress) -> Result<(progress, Vec<u8>)>,
    mut each: impl FnMut(&[u8]) -> Result<()>,
) -> Result<End> {
    // There is no going back beyond this place.
    let mut settled = start;
    let mut trail = VecDeque::<(progress, Vec<u8>)>::new();
    let mut setbacks = 0;
    let mut is_whole = false;
    for _ in 0..MOST_RUNS {
        let from = trail.back().map_or(settled, |(place, _)| *place);
        let (reached, records) = run(&from)?;
        let outcome = walk_outcome(reached.outcome as u32);
        let is_lost = outcome == walk_outcome::WALK_LOST;
        setbacks += u32::from(is_lost);
        if is_lost && reached.position == from.position {
            trail.pop_back();
        } else {
            trail.push_back((reached, records));
        }
        is_whole = outcome == walk_outcome::WALK_DONE;
        if is_whole || setbacks > MOST_SETBACKS {
            break;
        }
        if trail.len() > PLACES_KEPT
            && let Some((place, records)) = trail.pop_front()
        {
            settled = place;
            setbacks = 0;
            each(&records)?;
        }
    }
    for (place, records) in trail {
        settled = place;
        each(&records)?;
    }
    let sums = Sums {
        count: settled.count,
        amount: settled.amount,
    };
    Ok(End { sums, is_whole })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// A run of three steps through a list of bytes, none of which is 0.
    fn run_through(list: &[u8], from: &progress) -> (progress, Vec<u8>) {
        let mut reached = *from;
        let place = list.iter().position(|&it| u64::from(it) == from.position);
        if from.position != 0 && place.is_none() {
            reached.outcome = walk_outcome::WALK_LOST.0.into();
            return (reached, Vec::new());
        }
        let rest = &list[place.map_or(0, |index| index + 1)..];
        let found = &rest[..rest.len().min(3)];
        reached.position = found.last().map_or(from.position, |&it| it.into());
        reached.count += found.len() as u64;
        reached.outcome = match found.len() {
            3 => walk_outcome::WALK_PAUSED.0.into(),
            _ => walk_outcome::WALK_DONE.0.into(),
        };
        (reached, found.to_vec())
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_stays_in_the_list_is_found_once(
            loses_its_place in prop::collection::vec(prop::bool::weighted(0.3), 0..200),
        ) {
            let mut list: Vec<u8> = (1..=255).collect();
            let mut loses_its_place = loses_its_place.into_iter();
            let mut found = Vec::new();
            let run = |from: &progress| {
                if loses_its_place.next() == Some(true) {
                    list.retain(|&it| u64::from(it) != from.position);
                }
                Ok(run_through(&list, from))
            };
            let keep = |records: &[u8]| {
                found.extend_from_slice(records);
                Ok(())
            };
            let end = follow(progress::default(), run, keep).unwrap();
            prop_assert!(end.is_whole);
            prop_assert_eq!(end.sums.count, found.len() as u64);
            prop_assert!(found.is_sorted_by(|one, next| one < next));
            prop_assert!(list.iter().all(|it| found.contains(it)));
        }
    }

    #[test]
    fn a_walk_that_gets_nowhere_is_given_up() {
        let lost = progress {
            outcome: walk_outcome::WALK_LOST.0.into(),
            ..progress::default()
        };
        let end = follow(lost, |_| Ok((lost, Vec::new())), |_| Ok(())).unwrap();
        assert!(!end.is_whole);
    }
}

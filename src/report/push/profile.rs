//! Makes a report into a profile that Pyroscope's default limits let through.

use crate::model::{Frame, Totals};
use crate::report::format::pprof;
use crate::report::{Report, Sameness, Stack, merge_stacks};
use anyhow::Result;
use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

const MOST_SAMPLES: usize = 16_000;
/// Before compression.
const MOST_BYTES: usize = 4 << 20;
const FOLDED_LABEL: &str = "[smaller stacks]";

pub struct Profile {
    pub compressed: Vec<u8>,
    pub from: SystemTime,
    pub until: SystemTime,
}

impl Profile {
    pub fn of(report: &Report) -> Result<Self> {
        let parse = |time: &Option<String>| humantime::parse_rfc3339(time.as_ref()?).ok();
        let duration = Duration::try_from_secs_f64(report.duration_s).unwrap_or_default();
        let until = parse(&report.end_time).or_else(|| parse(&report.start_time)?.checked_add(duration));
        let until = until.unwrap_or_else(SystemTime::now);

        // The server drops a negative value, and works changes out for itself, so it gets what is outstanding now.
        // It makes a series of each value of a label, so it gets no PIDs.
        let present = report.stacks.iter().filter(|stack| stack.count > 0);
        let stacks = present.map(|stack| Stack { pid: None, baseline: None, ..stack.clone() }).collect();
        let mut stacks = merge_stacks(stacks, Sameness::Line, false, None);
        stacks.sort_by_key(|stack| Reverse(stack.totals().of(report.weight())));
        // It files a profile under its start, and refuses one that is over an hour old.
        let start_time = Some(humantime::format_rfc3339_millis(until).to_string());
        let mut plain = Report { start_time, baseline: None, stacks, ..report.clone() };

        fold_to(&mut plain.stacks, MOST_SAMPLES);
        let mut encoded = pprof::encode(&plain);
        while encoded.len() > MOST_BYTES && plain.stacks.len() > 1 {
            let fewer = plain.stacks.len() * MOST_BYTES / encoded.len() * 15 / 16;
            fold_to(&mut plain.stacks, fewer.max(1));
            encoded = pprof::encode(&plain);
        }
        let mut compressed = Vec::new();
        pprof::compress(&encoded, &mut compressed)?;
        Ok(Self { compressed, from: until.checked_sub(duration).unwrap_or(until), until })
    }
}

/// Puts one row in the place of the last ones, so that there are `most` and the total is the same.
fn fold_to(stacks: &mut Vec<Stack>, most: usize) {
    if stacks.len() > most {
        let Totals { bytes, count, time_ns } = stacks.drain(most - 1..).map(|stack| stack.totals()).sum();
        let frames = vec![Frame::label(FOLDED_LABEL).into()];
        stacks.push(Stack { bytes, count, time_ns: Some(time_ns), complete: true, frames, ..Stack::default() });
    }
}

//! Makes a report into a profile that Pyroscope's default limits let through.

use crate::model::{Frame, Totals};
use crate::report::format::pprof;
use crate::report::{Report, Sameness, Stack, merge_stacks};
use anyhow::Result;
use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

const MOST_SAMPLES: usize = 16_000;
/// Before compression. The server takes bursts of 2 MiB, labels included, from all of a tenant's
/// senders together.
const MOST_BYTES: usize = 3 << 19;
/// The server keeps 1,000 frames, and would drop the innermost. The format adds up to two marks.
const MOST_FRAMES: usize = 998;
/// Of the warnings and the other lines about the report, which must leave room for its stacks.
const MOST_COMMENTS: usize = 20;
const LONGEST_COMMENT: usize = 1000;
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
        let until =
            parse(&report.end_time).or_else(|| parse(&report.start_time)?.checked_add(duration));
        let until = until.unwrap_or_else(SystemTime::now);

        // The server drops a negative value, and works changes out for itself, so it gets what is
        // outstanding now. It makes a series of each value of a label, so it gets no PIDs.
        let present = report
            .stacks
            .iter()
            .filter(|stack| stack.totals() != Totals::default());
        let stacks = present
            .map(|stack| {
                within_depth(Stack {
                    pid: None,
                    baseline: None,
                    ..stack.clone()
                })
            })
            .collect();
        let mut stacks = merge_stacks(stacks, Sameness::Line, false, None);
        stacks.sort_by_key(|stack| Reverse(stack.totals().of(report.weight())));
        // It files a profile under its start, and refuses one that is over an hour old.
        let start_time = Some(humantime::format_rfc3339_millis(until).to_string());
        let mut plain = Report {
            start_time,
            baseline: None,
            stacks,
            ..report.clone()
        };
        shorten_comments(&mut plain);

        let mut kept = plain.stacks.len();
        if kept > MOST_SAMPLES {
            kept = MOST_SAMPLES - 1;
            fold_after(&mut plain.stacks, kept);
        }
        let mut encoded = pprof::encode(&plain);
        while encoded.len() > MOST_BYTES && kept > 0 {
            kept = kept * MOST_BYTES / encoded.len() * 15 / 16;
            fold_after(&mut plain.stacks, kept);
            encoded = pprof::encode(&plain);
        }
        let mut compressed = Vec::new();
        pprof::compress(&encoded, &mut compressed)?;
        Ok(Self {
            compressed,
            from: until.checked_sub(duration).unwrap_or(until),
            until,
        })
    }
}

fn within_depth(mut stack: Stack) -> Stack {
    stack.complete &= stack.frames.len() <= MOST_FRAMES;
    stack.frames.truncate(MOST_FRAMES);
    // A flame graph has nowhere to put a sample without frames.
    if stack.frames.is_empty() {
        stack.frames.push(Frame::default().into());
    }
    stack
}

fn shorten_comments(report: &mut Report) {
    report.warnings.truncate(MOST_COMMENTS);
    report.scope.truncate(MOST_COMMENTS);
    let lines = report
        .warnings
        .iter_mut()
        .chain(&mut report.scope)
        .chain(&mut report.target);
    for line in lines {
        *line = line.chars().take(LONGEST_COMMENT).collect();
    }
}

/// Puts one row in the place of all but the first `kept`, so that the total is the same.
fn fold_after(stacks: &mut Vec<Stack>, kept: usize) {
    let Totals {
        bytes,
        count,
        time_ns,
    } = stacks.drain(kept..).map(|stack| stack.totals()).sum();
    let frames = vec![Frame::label(FOLDED_LABEL).into()];
    stacks.push(Stack {
        bytes,
        count,
        time_ns: Some(time_ns),
        complete: true,
        frames,
        ..Stack::default()
    });
}

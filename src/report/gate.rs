//! The verdict of `--fail-over`. It passes only what was watched, and this is the one place that
//! says what that means.

use super::data::Report;
use crate::error::{OVER_LIMIT, with_status};
use anyhow::{Result, anyhow};

/// Two kinds of a report's `unwatched` begin with these words, by which the verdict knows their
/// cure.
pub const CUT_SHORT: &str = "the work was cut short";
pub const NOT_FOLLOWED: &str = "the target has children that were not traced";

/// Blocks that only doubtful words keep, and that may have leaked.
pub struct Doubt {
    pub bytes: u64,
    /// The function that has allocated most of them.
    pub caller: Option<String>,
}

impl std::fmt::Display for Doubt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.bytes)?;
        if let Some(caller) = &self.caller {
            write!(f, ", chiefly from {caller},")?;
        }
        f.write_str(
            " may have leaked: all that keeps them is a word that may be an old address, or a \
             vector register",
        )
    }
}

/// What the filters have made of a report.
pub struct Filtered {
    /// What has passed them.
    pub bytes: u64,
    /// What might have, if its stacks were whole.
    pub undecided_bytes: u64,
    /// Whether a saved report had lost stacks to filters before.
    pub was_partial: bool,
    pub doubt: Option<Doubt>,
}

pub fn judge(
    report: &Report,
    Filtered {
        bytes,
        undecided_bytes,
        was_partial,
        doubt,
    }: Filtered,
    limit: u64,
) -> Result<()> {
    if bytes > limit {
        return Err(with_status(
            OVER_LIMIT,
            format!("{bytes} bytes are reported, more than --fail-over {limit}"),
        ));
    }
    let doubt = doubt
        .filter(|doubt| doubt.bytes.saturating_add(undecided_bytes) > limit - bytes)
        .map(|doubt| doubt.to_string());
    let (cause, cure) = if report.stopped_early {
        (
            "the trace was stopped early",
            "raise --max-overhead, or leave it out",
        )
    } else if report
        .processes
        .iter()
        .any(|it| it.collected_heap.is_some())
    {
        (
            "a collected heap is only sampled",
            "--exact leaves that heap out, and judges only what is from malloc",
        )
    } else if report.estimated {
        ("the figures are estimates", "trace with --exact")
    } else if report.delta {
        (
            "the input is of intervals, and others may be missing",
            "save a report without --delta",
        )
    } else if let Some(what) = report.unwatched.first() {
        (what.as_str(), cure_for(what))
    } else if report.lost.events > 0 || report.joined_late > 0 || was_partial {
        ("events or stacks are missing", "see the warnings")
    } else if undecided_bytes > limit - bytes {
        (
            "--include has left out stacks that are not whole",
            "raise --max-stacks or --max-depth, or use --exclude",
        )
    } else if let Some(doubt) = &doubt {
        (
            doubt.as_str(),
            "JSON lists their stacks under `doubtful`; --suppress those that are in use",
        )
    } else {
        return Ok(());
    };
    Err(anyhow!(
        "{cause}, so --fail-over cannot vouch for the {bytes} bytes reported; {cure}"
    ))
}

fn cure_for(unwatched: &str) -> &'static str {
    if unwatched.starts_with(CUT_SHORT) {
        "let it run to its end, or attach with -p and -d to judge a stretch of time"
    } else if unwatched.starts_with(NOT_FOLLOWED) {
        "add --follow, and give -p the children that are running already"
    } else {
        "see the warnings"
    }
}

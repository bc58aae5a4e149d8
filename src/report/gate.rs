//! The verdict of `--fail-over`. It passes only what was watched, and this is the one place that says what that means.

use super::Report;
use crate::error::{OVER_LIMIT, with_status};
use anyhow::{Result, anyhow};

/// `bytes` have passed the filters. `was_filtered` is whether a saved report had lost stacks to filters before.
pub fn judge(report: &Report, was_filtered: bool, bytes: u64, limit: u64) -> Result<()> {
    if bytes > limit {
        return Err(with_status(OVER_LIMIT, format!("{bytes} bytes are reported, more than --fail-over {limit}")));
    }
    let (cause, cure) = if report.stopped_early {
        ("the trace was stopped early", "raise --max-overhead, or leave it out")
    } else if report.estimated {
        ("the figures are estimates", "trace without --sample or --in-process")
    } else if let Some(what) = report.unwatched.first() {
        (what.as_str(), "see the warnings")
    } else if report.lost.events > 0 || report.joined_late > 0 || was_filtered {
        ("events or stacks are missing", "see the warnings")
    } else {
        return Ok(());
    };
    Err(anyhow!("{cause}, so --fail-over cannot vouch for the {bytes} bytes reported; {cure}"))
}

//! What `--major`, `--slower` and `--weight time` ask of a trace. With any of them, faults are
//! timed.

use crate::bpf::{Hook, PageOptions};
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Timing {
    pub major: bool,
    pub slower: Duration,
}

impl Timing {
    pub const HOOKS: [Hook; 2] = [Hook::MinorFault, Hook::MajorFault];

    pub fn page_options(self) -> PageOptions {
        PageOptions {
            times_faults: true,
            major_only: self.major,
            slower: self.slower,
            ..PageOptions::default()
        }
    }

    /// For the `Tracing` line.
    pub fn subject(self) -> &'static str {
        if self.major {
            "major page faults"
        } else {
            "page faults"
        }
    }

    /// What limits the report's totals, in words.
    pub fn scope(self) -> Vec<String> {
        let mut scope = Vec::new();
        if self.major {
            scope.push("only major faults".into());
        }
        if !self.slower.is_zero() {
            scope.push(format!(
                "only faults that took {} or more",
                humantime::format_duration(self.slower)
            ));
        }
        scope
    }

    /// Why a report may be empty, if faults were left out.
    pub fn if_empty(self) -> Option<&'static str> {
        match (self.major, self.slower.is_zero()) {
            (false, true) => None,
            (true, true) => Some(
                "no page fault waited for I/O; a wait in read(2) is no fault, so try without \
                 --major",
            ),
            (false, false) => Some("no page fault took as long as --slower; lower that"),
            (true, false) => Some(
                "no major page fault took as long as --slower; lower that, or leave out --major",
            ),
        }
    }
}

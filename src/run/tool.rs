//! What the run loop asks of a tool.

use crate::live::Moment;
use crate::model::{Losses, Summary};
use crate::report::Render;
use crate::source::{Observer, Tracer};
use anyhow::Result;
use std::time::Duration;

/// A tool's part on the thread that reads events.
pub trait Tool: Observer {
    /// All that a report is made from.
    type Snapshot: Send + 'static;

    /// Says what is traced, or fails if there is nothing to trace. `certain` is whether all the
    /// targets are known.
    fn describe(&self, tracer: &Tracer, certain: bool) -> Result<String>;

    /// Tracing begins at this time on the monotonic clock.
    fn begin(&mut self, _monotonic: Duration) {}

    /// Called about every `TICK`.
    fn tick(&mut self, _at: Duration) {}

    /// The rows that are waiting to be written.
    fn take_rows(&mut self) -> Vec<u8> {
        Vec::new()
    }

    /// Called before the last events of a report are read, so that what leaves a map meanwhile is
    /// in those.
    fn read_counts(&mut self) -> Result<()> {
        Ok(())
    }

    /// Tracing is over, and the probes are about to be removed.
    fn end(&mut self, _at: Duration) {}

    /// After the end, returns whether to read the events that have come since, and be asked again.
    fn settle(&mut self, _tracer: &Tracer) -> bool {
        false
    }

    fn add_losses(&self, _losses: &mut Losses) {}

    /// Gathers what a report needs. That may mean reading the kernel's maps and the targets'
    /// memory, adding up live blocks, and forgetting what has been reported. Events wait meanwhile,
    /// so naming frames, filtering and formatting are left to the `Presenter`.
    fn snapshot(&mut self, tracer: &Tracer, summary: &Summary) -> Result<Self::Snapshot>;
}

/// A tool's part on the thread that writes.
pub trait Presenter<Snapshot>: Send + 'static {
    /// What comes before any row or report. `pids` are the targets that are known by number.
    fn header(&self, _pids: &[i32]) -> String {
        String::new()
    }

    fn present(&mut self, snapshot: Snapshot, summary: Summary) -> Finished<'_>;

    /// The same for the live view. It must leave the last report as it would have been.
    fn glance(&mut self, snapshot: Snapshot, summary: Summary) -> Result<Moment>;
}

/// A report that is ready to be written, and the failure that it calls for, if any.
pub struct Finished<'a> {
    /// None if the rows were all that there is to write.
    pub render: Option<Render<'a>>,
    pub verdict: Result<()>,
}

//! Where a trace's reports are written, and what a failure to write one means.

use super::settings::{Output, Run};
use crate::log::Log;
use crate::model::{Recall, Summary};
use crate::report::format::Format;
use crate::report::{Archive, Render, Series, Sink};
use anyhow::Result;
use std::time::SystemTime;

pub enum Destination {
    Sink(Sink),
    Archive(Archive),
    Nowhere,
}

/// What the writing of a report needs to know of it.
#[derive(Clone, Copy)]
pub struct Occasion {
    time: SystemTime,
    is_last: bool,
    is_alone: bool,
}

impl Occasion {
    pub fn of(summary: &Summary) -> Self {
        Self {
            time: summary.end_time,
            is_last: summary.last,
            is_alone: !summary.is_one_of_several,
        }
    }

    /// For a report that was not traced just now.
    pub fn only() -> Self {
        Self {
            time: SystemTime::now(),
            is_last: true,
            is_alone: true,
        }
    }

    /// The same, if others may follow it.
    pub fn one_of_several() -> Self {
        Self {
            time: SystemTime::now(),
            is_last: false,
            is_alone: false,
        }
    }
}

impl Destination {
    /// Fails now if it cannot be written.
    pub fn open(run: &Run) -> Result<Self> {
        let series = match run.format.can_repeat() {
            true => Series::Appended,
            false if run.recall == Recall::Everything => Series::Repeated,
            false => Series::Replaced,
        };
        // Prometheus's counters go on from one interval to the next.
        let keeps_last_interval = series == Series::Replaced && run.recall == Recall::Interval;
        if let Output::File(path) = &run.output
            && (keeps_last_interval && run.format != Format::Prometheus)
            && (run.interval.is_some() || run.when_rss.is_some())
        {
            run.log.print_warning(&format!(
                "with --delta or --push, each report is of one interval, so {} will have only the \
                 last; --output-dir keeps them all",
                path.display()
            ));
        }
        let is_stream =
            run.streams || (run.report_interval().is_some() && series == Series::Appended);
        let sink = |path| Sink::open(path, is_stream, series, &run.log).map(Self::Sink);
        match &run.output {
            _ if run.check => sink(None),
            Output::Stdout => sink(None),
            Output::File(path) => sink(Some(path)),
            Output::Dir {
                path,
                extension,
                keep,
            } => Archive::open(path, run.tool, extension, *keep).map(Self::Archive),
            Output::Nowhere => Ok(Self::Nowhere),
        }
    }

    /// For what only a single file or a pipe has: rows, and a reader who can leave.
    pub fn sink(&mut self) -> Option<&mut Sink> {
        if let Self::Sink(sink) = self {
            Some(sink)
        } else {
            None
        }
    }

    /// Writes a run's only report.
    pub fn write_only(mut self, render: &Render<'_>, log: &Log) -> Result<()> {
        self.sink().map_or(Ok(()), Sink::go_live)?;
        self.write(render, Occasion::only(), log)
    }

    /// A trace goes on after a report that could not be written, and its next report says so.
    pub fn write(&mut self, render: &Render<'_>, occasion: Occasion, log: &Log) -> Result<()> {
        let written = match self {
            Self::Sink(sink) if occasion.is_last => return sink.write_last(render),
            Self::Archive(archive) if occasion.is_alone => {
                return archive.write_last(render, occasion.time);
            }
            Self::Sink(sink) => sink.write_report(render),
            Self::Archive(archive) => archive.write_report(render, occasion.time),
            Self::Nowhere => Ok(()),
        };
        if let Err(error) = written {
            log.warn(format!(
                "a report was lost: {error}; make room, or choose another place"
            ));
        }
        Ok(())
    }
}

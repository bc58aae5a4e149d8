//! The loop of a mode that traces nothing, and only looks again at each interval.

use super::destination::{Destination, Occasion};
use super::pace::Pace;
use super::settings::Run;
use super::signals::Signals;
use crate::live::{Feed, Live, Moment, Terminal};
use crate::report::{Render, Sink};
use anyhow::Result;
use std::time::{Duration, Instant};

/// What one look has found.
pub enum Round {
    Report(Box<Moment>),
    /// There may be something the next time.
    Nothing,
    /// The target has gone for good.
    End,
}

/// Looks at once, and then at each interval and on SIGUSR1, until the run's duration is over, a
/// signal says to stop or nobody reads the output.
pub fn repeat(
    run: &Run,
    interval: Duration,
    mut look: impl FnMut() -> Result<Round>,
) -> Result<()> {
    let mut destination = Destination::open(run)?;
    let signals = Signals::install()?;
    let start = Instant::now();
    let mut is_first = true;
    loop {
        match look()? {
            // Until there is a report, a failure leaves an older file as it was.
            Round::Report(moment) => {
                let render: Render<'_> = Box::new(|out| moment.write(run.format, out));
                if std::mem::take(&mut is_first) {
                    destination.sink().map_or(Ok(()), Sink::go_live)?;
                }
                destination.write(&render, Occasion::one_of_several(), &run.log)?;
            }
            Round::Nothing => {}
            Round::End => return Ok(()),
        }
        let due = next_multiple(start.elapsed(), interval);
        let is_over = run.duration.is_some_and(|duration| due > duration);
        if is_over || destination.sink().is_some_and(|sink| sink.is_closed()) {
            return Ok(());
        }
        while !signals.stop_requested() && !signals.take_report_request() {
            match due.checked_sub(start.elapsed()) {
                Some(left) => std::thread::park_timeout(left),
                None => break,
            }
        }
        if signals.stop_requested() {
            return Ok(());
        }
    }
}

/// The same for the live view. Only the last look is written.
pub fn repeat_live(
    run: &Run,
    terminal: Terminal,
    mut look: impl FnMut() -> Result<Round>,
) -> Result<()> {
    let destination = Destination::open(run)?;
    let signals = Signals::install()?;
    let feed = Feed::default();
    let live = Live::open(terminal, run.tool, feed.clone())?;
    let start = Instant::now();
    let mut pace = Pace::new(run.interval);
    let mut watch = || -> Result<()> {
        while !signals.stop_requested() && run.duration.is_none_or(|it| start.elapsed() < it) {
            if !pace.is_due() && !signals.take_report_request() {
                std::thread::park_timeout(super::TICK);
                continue;
            }
            let begun = Instant::now();
            match look()? {
                Round::Report(moment) => feed.show(moment.taken_at(begun)),
                Round::Nothing => {}
                Round::End => break,
            }
            pace.note_snapshot(begun);
            feed.set_status(format!(
                "{} s; a reading takes {:.2} s, and the next is in {:.0} s",
                start.elapsed().as_secs(),
                begun.elapsed().as_secs_f64(),
                pace.rest().as_secs_f64()
            ));
        }
        Ok(())
    };
    let watched = watch();
    if let Some(moment) = live.close() {
        let render: Render<'_> = Box::new(|out| moment.write(run.format, out));
        destination.write_only(&render, &run.log)?;
    }
    watched
}

/// A look that overruns its interval is not made up for, since each costs the target something.
fn next_multiple(elapsed: Duration, interval: Duration) -> Duration {
    let into_interval = elapsed.as_nanos() % interval.as_nanos();
    (elapsed - Duration::from_nanos(into_interval as u64)).saturating_add(interval)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_that_have_been_overrun_are_skipped() {
        let due = |millis| next_multiple(Duration::from_millis(millis), Duration::from_secs(2));
        assert_eq!(
            [0, 1999, 2000, 6500].map(|it| due(it).as_secs()),
            [2, 2, 4, 8]
        );
    }
}

//! Everything that goes to stderr. Warnings are also kept, for the report.

use crate::sync::lock;
use crate::text::{counted, printable};
use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A target with thousands of broken files must not flood the terminal or the report.
const MOST_WARNINGS: usize = 200;
/// Beyond that, a new one takes the place of the oldest but for these, which say how the trace
/// began.
const FIRST_WARNINGS: usize = 50;
/// It is printed only if none has been for this long.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Level {
    /// As a library: nothing is printed.
    #[default]
    Silent,
    /// Warnings and errors only.
    Quiet,
    Normal,
    Verbose,
}

struct Warning {
    text: String,
    /// Whether the next report is to have it.
    is_current: bool,
}

#[derive(Default)]
struct Warnings {
    kept: Vec<Warning>,
    dropped: u64,
    last_printed: Option<Instant>,
    /// How many there were at the end of the first interval. Those are mostly true of the whole
    /// trace.
    standing: Option<usize>,
}

#[derive(Default)]
struct Shared {
    tool: &'static str,
    level: Level,
    warnings: Mutex<Warnings>,
    status_shown: AtomicBool,
}

#[derive(Clone, Default)]
pub struct Log(Arc<Shared>);

impl Log {
    pub fn new(tool: &'static str, level: Level) -> Self {
        Self(Arc::new(Shared {
            tool,
            level,
            ..Shared::default()
        }))
    }

    /// Says it once, and keeps it for the reports.
    pub fn warn(&self, message: impl Into<String>) {
        let text = message.into();
        let mut warnings = lock(&self.0.warnings);
        if let Some(known) = warnings.kept.iter_mut().find(|known| known.text == text) {
            known.is_current = true;
            return;
        }
        let is_full = warnings.kept.len() == MOST_WARNINGS;
        if is_full {
            warnings.dropped += u64::from(warnings.kept.remove(FIRST_WARNINGS).is_current);
        }
        warnings.kept.push(Warning {
            text: text.clone(),
            is_current: true,
        });
        if !is_full
            || warnings
                .last_printed
                .is_none_or(|time| time.elapsed() >= PAUSE)
        {
            warnings.last_printed = Some(Instant::now());
            drop(warnings);
            self.print(Level::Quiet, &format!("{}: warning: {text}", self.0.tool));
        }
    }

    /// For a warning that belongs to one report, such as a count that is still rising.
    pub fn print_warning(&self, message: &str) {
        // The live view has these in its report, and the last report has its own.
        if lock(&DIVERSION).is_some() {
            return;
        }
        self.print(
            Level::Quiet,
            &format!("{}: warning: {message}", self.0.tool),
        );
    }

    /// For a report. With `as_interval`, most of them are left out of later ones, unless they are
    /// given again.
    pub fn warnings(&self, as_interval: bool) -> Vec<String> {
        let Warnings {
            kept,
            dropped,
            standing,
            ..
        } = &mut *lock(&self.0.warnings);
        let mut texts: Vec<String> = kept
            .iter()
            .filter(|it| it.is_current)
            .map(|it| it.text.clone())
            .collect();
        if *dropped > 0 {
            texts.push(format!("{} left out", counted(*dropped, "earlier warning")));
        }
        if as_interval {
            let standing = *standing.get_or_insert(kept.len().min(FIRST_WARNINGS));
            kept[standing..]
                .iter_mut()
                .for_each(|warning| warning.is_current = false);
            *dropped = 0;
        }
        texts
    }

    pub fn error(&self, message: &str) {
        let leave = lock(&DIVERSION).as_ref().map(|it| it.leave);
        leave.into_iter().for_each(to_stderr);
        resume();
        // Only libbpf's logs have several lines.
        self.clear_status();
        for line in format!("{}: error: {message}", self.0.tool).lines() {
            self.print(Level::Quiet, line);
        }
    }

    pub fn say(&self, message: &str) {
        self.print(Level::Normal, &format!("{}: {message}", self.0.tool));
    }

    pub fn detail(&self, message: &str) {
        self.print(Level::Verbose, &format!("{}: {message}", self.0.tool));
    }

    pub fn print(&self, level: Level, line: &str) {
        if self.0.level < level {
            return;
        }
        if let Some(Diversion { lines, .. }) = &mut *lock(&DIVERSION) {
            lines.insert(printable(line).into());
            if lines.len() > MOST_WARNINGS {
                lines.shift_remove_index(FIRST_WARNINGS);
            }
            return;
        }
        self.clear_status();
        to_stderr(&format!("{}\n", printable(line)));
    }

    pub fn shows_status(&self) -> bool {
        self.0.level >= Level::Normal && std::io::stderr().is_terminal()
    }

    pub fn status(&self, line: &str) {
        if lock(&DIVERSION).is_some() {
            return;
        }
        // A line that wrapped could not be wiped.
        let line: String = printable(line).chars().take(79).collect();
        to_stderr(&format!("\r{line}\x1b[K"));
        self.0.status_shown.store(true, Relaxed);
    }

    pub fn clear_status(&self) {
        if self.0.status_shown.swap(false, Relaxed) {
            to_stderr("\r\x1b[K");
        }
    }
}

/// While the live view has the terminal, lines wait here. There is one stderr, however many logs.
static DIVERSION: Mutex<Option<Diversion>> = Mutex::new(None);

struct Diversion {
    lines: indexmap::IndexSet<String>,
    leave: &'static str,
}

/// An error does not wait, since the tool may end with it. `leave` is written first, so that it can
/// be seen.
pub fn divert(leave: &'static str) {
    let lines = Default::default();
    *lock(&DIVERSION) = Some(Diversion { lines, leave });
}

/// The lines that are waiting.
pub fn diverted() -> Vec<String> {
    let diversion = lock(&DIVERSION);
    diversion.iter().flat_map(|it| it.lines.clone()).collect()
}

/// Prints those, and every later line at once.
pub fn resume() {
    // Until they are out, the thread that reads events must not meet a blocked terminal.
    let waiting = diverted();
    for line in &waiting {
        to_stderr(&format!("{line}\n"));
    }
    let diversion = lock(&DIVERSION).take();
    let later = diversion.into_iter().flat_map(|it| it.lines);
    for line in later.filter(|line| !waiting.contains(line)) {
        to_stderr(&format!("{line}\n"));
    }
}

/// In one write, and with no panic if the terminal has gone.
pub fn to_stderr(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_keeps_the_first_and_the_newest_and_an_interval_has_only_its_own() {
        let log = Log::default();
        log.warn("standing");
        assert_eq!(log.warnings(true), ["standing"]);
        (0..1000).for_each(|number| log.warn(number.to_string()));
        let flood = log.warnings(true);
        assert_eq!((flood.len(), &*flood[1]), (201, "0"));
        assert_eq!(flood[199..], ["999", "801 earlier warnings left out"]);
        log.warn("999");
        log.warn("new");
        assert_eq!(log.warnings(true), ["standing", "999", "new"]);
    }
}

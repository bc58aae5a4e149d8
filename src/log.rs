//! Everything that goes to stderr. Warnings are also kept, for the report.

use crate::sync::lock;
use crate::text::printable;
use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// A target with thousands of broken files must not flood the terminal or the report.
const MOST_WARNINGS: usize = 200;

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

#[derive(Default)]
struct Shared {
    tool: &'static str,
    level: Level,
    warnings: Mutex<Vec<String>>,
    status_shown: AtomicBool,
}

#[derive(Clone, Default)]
pub struct Log(Arc<Shared>);

impl Log {
    pub fn new(tool: &'static str, level: Level) -> Self {
        Self(Arc::new(Shared { tool, level, ..Shared::default() }))
    }

    /// Says it once, and puts it in every later report.
    pub fn warn(&self, message: impl Into<String>) {
        let mut warnings = lock(&self.0.warnings);
        let message = match warnings.len() {
            ..MOST_WARNINGS => message.into(),
            _ => "further warnings are left out".into(),
        };
        if !warnings.contains(&message) {
            warnings.push(message.clone());
            drop(warnings);
            self.print_warning(&message);
        }
    }

    /// For a warning that belongs to one report, such as a count that is still rising.
    pub fn print_warning(&self, message: &str) {
        self.print(Level::Quiet, &format!("{}: warning: {message}", self.0.tool));
    }

    pub fn warnings(&self) -> Vec<String> {
        lock(&self.0.warnings).clone()
    }

    pub fn error(&self, message: &str) {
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
        if self.0.level >= level {
            self.clear_status();
            to_stderr(&format!("{}\n", printable(line)));
        }
    }

    pub fn shows_status(&self) -> bool {
        self.0.level >= Level::Normal && std::io::stderr().is_terminal()
    }

    pub fn status(&self, line: &str) {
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

/// In one write, and with no panic if the terminal has gone.
pub fn to_stderr(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

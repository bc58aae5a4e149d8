//! How a process was started.

use crate::target::proc_path;
use crate::text::from_bytes;

pub struct Launch {
    pub arguments: Vec<String>,
    environment: Vec<String>,
}

impl Launch {
    pub fn of(tid: i32) -> Self {
        let strings = |file: &str| {
            let bytes = std::fs::read(proc_path(tid, file)).unwrap_or_default();
            bytes.split(|&byte| byte == 0).map(from_bytes).collect()
        };
        Self {
            arguments: strings("cmdline"),
            environment: strings("environ"),
        }
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.environment
            .iter()
            .find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }
}

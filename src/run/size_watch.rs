//! `--when-rss`: notices when a target passes a size, and each further tenth of that.

use crate::model::ProcessTable;
use crate::target;
use crate::text::human_bytes;
use foldhash::HashMap;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(20);
/// Looking may take one part in this many of the time.
const SHARE: u32 = 100;

pub struct SizeWatch {
    size: u64,
    /// For each process that has passed it, by serial number: the size for its next report.
    marks: HashMap<u32, u64>,
    next_look: Instant,
}

impl SizeWatch {
    pub fn new(size: u64) -> Self {
        Self { size, marks: HashMap::default(), next_look: Instant::now() }
    }

    /// What has happened, if a report is due.
    pub fn look(&mut self, processes: &ProcessTable) -> Option<String> {
        let start = Instant::now();
        if start < self.next_look {
            return None;
        }
        let (old_marks, tenth) = (std::mem::take(&mut self.marks), self.size.div_ceil(10));
        let mut news = None;
        for process in processes.live() {
            let mut mark = old_marks.get(&process.serial).copied().unwrap_or(self.size);
            if let Some(resident) = target::resident_bytes(process.pid).filter(|&resident| resident >= mark) {
                mark += ((resident - mark) / tenth + 1) * tenth;
                news =
                    Some(format!("{} ({}) had reached {}", process.space.comm(), process.pid, human_bytes(resident)));
            }
            if mark > self.size {
                self.marks.insert(process.serial, mark);
            }
        }
        self.next_look = start + PERIOD.max(start.elapsed() * SHARE);
        news
    }
}

//! `--when-rss`: notices when a target passes a size, and each further tenth of that.

use crate::model::{Process, ProcessTable, SpaceId};
use crate::target;
use crate::task::own_cpu_time;
use crate::text::human_bytes;
use foldhash::HashMap;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(20);
/// Looking may take one part in this many of the time.
const SHARE: u32 = 100;

pub struct SizeWatch {
    size: u64,
    /// For each process's memory: the size for its next report.
    marks: HashMap<SpaceId, u64>,
    next_look: Instant,
}

impl SizeWatch {
    pub fn new(size: u64) -> Self {
        Self {
            size,
            marks: HashMap::default(),
            next_look: Instant::now(),
        }
    }

    /// What has happened, if a report is due.
    pub fn look(&mut self, processes: &ProcessTable) -> Option<String> {
        let start = Instant::now();
        if start < self.next_look {
            return None;
        }
        let cpu_start = own_cpu_time();
        let mut marks = HashMap::default();
        let tenth = self.size.div_ceil(10);
        let mut news = None;
        for process in processes.live() {
            let known = self.marks.get(&process.space.id).copied();
            let mut mark = known
                .or_else(|| self.inherited_mark(process, processes))
                .unwrap_or(self.size);
            if let Some(resident) =
                target::resident_bytes(process.pid).filter(|&resident| resident >= mark)
            {
                mark += ((resident - mark) / tenth + 1) * tenth;
                news = Some(format!(
                    "{} ({}) had reached {}",
                    processes.description(process.space.id).comm,
                    process.pid,
                    human_bytes(resident)
                ));
            }
            marks.insert(process.space.id, mark);
        }
        self.marks = marks;
        // A machine that is short of memory stalls, and that is no time to look less often.
        let spent = own_cpu_time().saturating_sub(cpu_start);
        self.next_look = start + PERIOD.max(spent * SHARE);
        news
    }

    /// A forked child is born as large as its parent, and that is no news.
    fn inherited_mark(&self, process: &Process, processes: &ProcessTable) -> Option<u64> {
        const PF_FORKNOEXEC: u32 = 0x40;
        let stat = target::stat(process.pid).filter(|stat| stat.flags & PF_FORKNOEXEC != 0)?;
        self.marks.get(&processes.get(stat.ppid)?.space.id).copied()
    }
}

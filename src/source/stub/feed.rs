//! Keeps the journals from filling while the thread that tells events is busy with something else.
//!
//! That thread reads them itself whenever it can. A target that writes faster than it can tell
//! then has to wait, and no backlog builds up. A second thread only stands in for it.

use crate::bpf::{Entry, Lanes};
use crate::sync::{lock, set_thread_priority, spawn};
use anyhow::Result;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

/// The stand-in begins when nothing has been told for this long.
const IDLE_PERIOD: Duration = Duration::from_millis(10);
const BUSY_PERIOD: Duration = Duration::from_millis(1);
/// It leaves a journal alone that has fewer entries than this.
const WORTH_READING: usize = 1024;

pub struct Batch {
    pub read_at: Instant,
    pub entries: Vec<Entry>,
}

/// One journal's entries, on their way.
pub struct Feed {
    /// None once the rest no longer counts.
    lanes: Option<Lanes>,
    batches: Vec<Batch>,
    lost: u64,
}

impl Feed {
    /// Returns how many entries it has read.
    fn read(&mut self) -> usize {
        let entries = self.lanes.as_mut().map(Lanes::read).unwrap_or_default();
        let count = entries.len();
        if count > 0 {
            let read_at = Instant::now();
            self.batches.push(Batch { read_at, entries });
        }
        count
    }

    /// Whatever is written from now on is ignored.
    pub fn cut(&mut self) {
        self.read();
        self.lost = self.lost();
        self.lanes = None;
    }

    pub fn lost(&self) -> u64 {
        self.lanes.as_ref().map_or(self.lost, Lanes::lost)
    }
}

#[derive(Default)]
struct Shared {
    feeds: Mutex<Vec<Weak<Mutex<Feed>>>>,
    progress: AtomicU64,
    /// The entries that the stand-in has read since the teller last took any.
    backlog: AtomicUsize,
}

pub struct Feeds {
    shared: Arc<Shared>,
    most_backlog: usize,
    has_stand_in: bool,
}

impl Feeds {
    pub fn new(queue_bytes: usize) -> Self {
        Self {
            shared: Arc::default(),
            most_backlog: queue_bytes / size_of::<Entry>(),
            has_stand_in: false,
        }
    }

    pub fn add(&mut self, lanes: Lanes) -> Result<Arc<Mutex<Feed>>> {
        if !self.has_stand_in {
            let shared = Arc::downgrade(&self.shared);
            let most_backlog = self.most_backlog;
            spawn("memtap-journal", move || stand_in(&shared, most_backlog))?;
            self.has_stand_in = true;
        }
        let feed = Arc::new(Mutex::new(Feed {
            lanes: Some(lanes),
            batches: Vec::new(),
            lost: 0,
        }));
        let mut feeds = lock(&self.shared.feeds);
        feeds.retain(|feed| feed.strong_count() > 0);
        feeds.push(Arc::downgrade(&feed));
        Ok(feed)
    }

    /// Every entry that has been written so far, and has not been taken.
    pub fn take(&self, feed: &Mutex<Feed>) -> Vec<Batch> {
        let mut feed = lock(feed);
        feed.read();
        std::mem::take(&mut feed.batches)
    }

    /// Call it after taking from every feed.
    pub fn note_all_taken(&self) {
        self.shared.backlog.store(0, Relaxed);
        self.note_progress();
    }

    pub fn note_progress(&self) {
        self.shared.progress.fetch_add(1, Relaxed);
    }
}

fn stand_in(shared: &Weak<Shared>, most_backlog: usize) {
    set_thread_priority(-20);
    let mut progress = 0;
    let mut period = IDLE_PERIOD;
    loop {
        std::thread::sleep(std::mem::replace(&mut period, IDLE_PERIOD));
        let Some(shared) = shared.upgrade() else {
            return;
        };
        let before = std::mem::replace(&mut progress, shared.progress.load(Relaxed));
        if progress != before {
            continue;
        }
        let feeds: Vec<_> = lock(&shared.feeds)
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        for feed in feeds {
            let mut feed = lock(&feed);
            let waiting = feed.lanes.as_ref().map_or(0, Lanes::waiting);
            if waiting >= WORTH_READING && shared.backlog.load(Relaxed) < most_backlog {
                shared.backlog.fetch_add(feed.read(), Relaxed);
                period = BUSY_PERIOD;
            }
        }
    }
}

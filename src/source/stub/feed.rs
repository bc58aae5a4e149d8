//! Keeps the journals from filling while the thread that tells events is busy with something else.
//!
//! That thread reads them itself whenever it can. A target that writes faster than it can tell
//! then has to wait, and no backlog builds up. A second thread only stands in for it: while it tells
//! nothing, and now and then while it works off a backlog, so that no wait gets too long.

use crate::bpf::{Entry, Lanes};
use crate::limits::Limits;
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
    /// These count the teller's signs of life, and the times that it has taken entries.
    progress: AtomicU64,
    takings: AtomicU64,
    /// The entries that the stand-in has read since the teller last took any.
    backlog: AtomicUsize,
}

pub struct Feeds {
    shared: Arc<Shared>,
    limits: Limits,
    has_stand_in: bool,
}

impl Feeds {
    pub fn new(limits: &Limits) -> Self {
        Self {
            shared: Arc::default(),
            limits: *limits,
            has_stand_in: false,
        }
    }

    pub fn add(&mut self, lanes: Lanes) -> Result<Arc<Mutex<Feed>>> {
        if !self.has_stand_in {
            let shared = Arc::downgrade(&self.shared);
            let limits = self.limits;
            spawn("memtap-journal", move || stand_in(&shared, &limits))?;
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
        self.shared.takings.fetch_add(1, Relaxed);
        self.note_progress();
    }

    pub fn note_progress(&self) {
        self.shared.progress.fetch_add(1, Relaxed);
    }
}

fn stand_in(shared: &Weak<Shared>, limits: &Limits) {
    set_thread_priority(-20);
    let most_backlog = limits.queue_bytes() / size_of::<Entry>();
    let mut progress = 0;
    let mut takings = 0;
    let mut last_reading = Instant::now();
    let mut period = IDLE_PERIOD;
    loop {
        std::thread::sleep(std::mem::replace(&mut period, IDLE_PERIOD));
        let Some(shared) = shared.upgrade() else {
            return;
        };
        let has_changed = |seen: &mut u64, count: &AtomicU64| {
            let before = std::mem::replace(seen, count.load(Relaxed));
            *seen != before
        };
        if has_changed(&mut takings, &shared.takings) {
            last_reading = Instant::now();
        }
        let is_overdue = last_reading.elapsed() > limits.hold / 10;
        if has_changed(&mut progress, &shared.progress) && !is_overdue {
            continue;
        }
        last_reading = Instant::now();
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

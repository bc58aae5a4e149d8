//! Answers the questions of stubs that cannot trap, as `code/questions.h` describes.
//!
//! A thread of the target spins until its question is answered. So the clerk has a thread of its own,
//! and only copies the stack and an interpreter's frames. The walk is left to the thread that tells
//! events.

use crate::bpf::{Journal, Trap, TrappedCall};
use crate::image::Memory as _;
use crate::limits::Limits;
use crate::model::SpaceId;
use crate::runtimes::{FrameReader, Visit};
use crate::sync::{lock, set_thread_priority, spawn};
use crate::target::{self, Mapping, Memory};
use anyhow::Result;
use foldhash::HashMap;
use rangemap::RangeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::thread::Thread;
use std::time::{Duration, Instant};

/// Nothing wakes the clerk. Questions come in bursts, so it looks less often the longer none has.
const SHORTEST_SLEEP: Duration = Duration::from_micros(10);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
const SLEEPS_PER_SILENCE: u32 = 16;
/// `COPY_LIMIT` in `bpf/user_stacks.h` is the same.
const MOST_STACK_BYTES: u64 = 512 << 10;
/// Some stacks never get a top, and ask for one each time. To read the mappings for that may take
/// one part in this many of the time.
const LISTING_SHARE: u32 = 8;

/// A question that has been answered, and what the clerk has read for it.
pub struct Question {
    pub space: SpaceId,
    pub pid: i32,
    pub trap: Trap,
    /// From the stack pointer on.
    pub stack: Vec<u8>,
    pub listing: Option<Listing>,
    pub visits: Vec<Visit>,
}

/// A process's mappings, as they were while one of its threads waited.
pub struct Listing {
    /// Empty if they cannot be read.
    pub mappings: Vec<Mapping>,
    /// How often the loader had allocated before.
    pub loader_calls: u64,
}

/// One address space whose stub asks.
struct Desk {
    pid: i32,
    journal: Arc<Journal>,
    memory: Memory,
    frame_reader: Option<Arc<dyn FrameReader>>,
    most_frames: usize,
    questions_seen: u64,
    /// The end of each writable mapping at the last listing, and the loader's calls until then.
    ends: RangeMap<u64, u64>,
    loader_calls: Option<u64>,
    next_optional_listing: Instant,
}

#[derive(Default)]
struct Answered {
    questions: Vec<Question>,
    bytes: usize,
    /// About how long each process has waited in all.
    waits: HashMap<i32, Duration>,
}

#[derive(Default)]
struct Shared {
    desks: Mutex<HashMap<SpaceId, Arc<Mutex<Desk>>>>,
    answered: Mutex<Answered>,
}

pub struct Clerk {
    shared: Arc<Shared>,
    frame_readers: HashMap<SpaceId, Arc<dyn FrameReader>>,
    most_frames: usize,
    /// Of the processes that are gone.
    past_waits: Duration,
}

impl Clerk {
    /// It unparks the calling thread whenever it has answered a question.
    pub fn start(limits: &Limits) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let weak = Arc::downgrade(&shared);
        let most_bytes = limits.queue_bytes();
        let caller = std::thread::current();
        spawn("memtap-clerk", move || work(&weak, most_bytes, &caller))?;
        Ok(Self {
            shared,
            frame_readers: HashMap::default(),
            most_frames: limits.depth as usize,
            past_waits: Duration::ZERO,
        })
    }

    pub fn add(&self, space: SpaceId, pid: i32, journal: Arc<Journal>, memory: Memory) {
        journal.appoint_clerk();
        let desk = Desk {
            pid,
            journal,
            memory,
            frame_reader: self.frame_readers.get(&space).cloned(),
            most_frames: self.most_frames,
            questions_seen: 0,
            ends: RangeMap::new(),
            loader_calls: None,
            next_optional_listing: Instant::now(),
        };
        lock(&self.shared.desks).insert(space, Arc::new(Mutex::new(desk)));
    }

    /// An interpreter can be found before its process has the stub, or afterwards.
    pub fn add_frame_reader(&mut self, space: SpaceId, reader: Arc<dyn FrameReader>) {
        if let Some(desk) = lock(&self.shared.desks).get(&space) {
            lock(desk).frame_reader = Some(reader.clone());
        }
        self.frame_readers.insert(space, reader);
    }

    pub fn has_frame_reader(&self, space: SpaceId) -> bool {
        self.frame_readers.contains_key(&space)
    }

    /// For a thread that has stopped, and has asked nothing.
    pub fn read_frames(&self, space: SpaceId, memory: &Memory, stack: Range<u64>) -> Vec<Visit> {
        let reader = self.frame_readers.get(&space);
        reader.map_or(Vec::new(), |it| it.read(memory, stack, self.most_frames))
    }

    pub fn forget_frame_reader(&mut self, space: SpaceId) {
        self.frame_readers.remove(&space);
    }

    pub fn remove(&mut self, space: SpaceId, pid: i32) {
        lock(&self.shared.desks).remove(&space);
        self.past_waits += (lock(&self.shared.answered).waits.remove(&pid)).unwrap_or_default();
    }

    /// The question of every entry that has been written so far is among these, or an earlier call's.
    pub fn take(&self) -> Vec<Question> {
        let mut answered = lock(&self.shared.answered);
        answered.bytes = 0;
        std::mem::take(&mut answered.questions)
    }

    pub fn waits(&self) -> HashMap<i32, Duration> {
        lock(&self.shared.answered).waits.clone()
    }

    pub fn all_waits(&self) -> Duration {
        self.past_waits + lock(&self.shared.answered).waits.values().sum::<Duration>()
    }
}

fn work(shared: &Weak<Shared>, most_bytes: usize, caller: &Thread) {
    set_thread_priority(-20);
    let _ = nix::sys::prctl::set_timerslack(1000);
    let mut last_question = Instant::now();
    loop {
        let sleep =
            (last_question.elapsed() / SLEEPS_PER_SILENCE).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
        std::thread::sleep(sleep);
        let Some(shared) = shared.upgrade() else {
            return;
        };
        if lock(&shared.answered).bytes > most_bytes {
            continue;
        }
        let desks = lock(&shared.desks).clone();
        for (space, desk) in desks {
            if lock(&desk).serve(space, sleep / 2, &shared.answered) {
                last_question = Instant::now();
                caller.unpark();
            }
        }
    }
}

impl Desk {
    /// Returns whether there were questions. They have waited for about `delay` already.
    fn serve(&mut self, space: SpaceId, delay: Duration, answered: &Mutex<Answered>) -> bool {
        let asked = self.journal.attend();
        if std::mem::replace(&mut self.questions_seen, asked) == asked {
            return false;
        }
        let start = Instant::now();
        for asked in self.journal.clone().questions() {
            let question = asked.read(&self.memory).map(|trap| self.study(space, trap));
            // With the lock, the question is in the queue by the time that its entry is found.
            let mut answered = lock(answered);
            match (asked.answer(), question) {
                (true, Some(question)) => {
                    answered.bytes += question.bytes();
                    answered.questions.push(question);
                }
                // Any listing has gone with it.
                _ => self.loader_calls = None,
            }
            *answered.waits.entry(self.pid).or_default() += delay + start.elapsed();
        }
        true
    }

    fn study(&mut self, space: SpaceId, trap: Trap) -> Question {
        let mut question = Question {
            space,
            pid: self.pid,
            trap,
            stack: Vec::new(),
            listing: None,
            visits: Vec::new(),
        };
        if let Trap::Stack(call) = &question.trap {
            question.listing = self.list_if_needed(call);
            let stack = call.sp..self.ends.get(&call.sp).copied().unwrap_or(call.sp);
            question.stack = copy_stack(&self.memory, stack.clone());
            if let Some(reader) = &self.frame_reader {
                question.visits = reader.read(&self.memory, stack, self.most_frames);
            }
        }
        question
    }

    fn list_if_needed(&mut self, call: &TrappedCall) -> Option<Listing> {
        let start = Instant::now();
        let loader_calls = self.journal.loader_calls();
        let is_needed = self.loader_calls != Some(loader_calls)
            || !self.ends.contains_key(&call.sp)
            || (call.wants_top && start >= self.next_optional_listing);
        if !is_needed {
            return None;
        }
        let tid = target::live_thread(self.pid, 0)?;
        let mappings = target::mappings_of_stopped(tid).unwrap_or_default();
        let writable = mappings.iter().filter(|mapping| mapping.allows(b'w'));
        if !mappings.is_empty() {
            self.ends = writable
                .map(|it| (it.range.clone(), it.range.end))
                .collect();
        }
        self.loader_calls = Some(loader_calls);
        self.next_optional_listing = start + LISTING_SHARE * start.elapsed();
        Some(Listing {
            mappings,
            loader_calls,
        })
    }
}

/// As much from the start of the range on as can be read, and is worth walking.
pub fn copy_stack(memory: &Memory, range: Range<u64>) -> Vec<u8> {
    let mut bytes = vec![0; (range.end - range.start).min(MOST_STACK_BYTES) as usize];
    let read = memory.read_some(range.start, &mut bytes);
    bytes.truncate(read);
    bytes
}

impl Question {
    fn bytes(&self) -> usize {
        /// Each with a path of the usual length.
        const MAPPING_BYTES: usize = 200;
        const STEP_BYTES: usize = 200;
        let mappings = self.listing.as_ref().map_or(0, |it| it.mappings.len());
        let steps: usize = self.visits.iter().map(|it| it.steps.len()).sum();
        size_of::<Self>() + self.stack.len() + mappings * MAPPING_BYTES + steps * STEP_BYTES
    }
}

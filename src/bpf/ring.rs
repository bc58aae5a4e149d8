//! Empties the ring buffer on a thread of its own, so that slow work elsewhere (parsing a
//! library, naming frames, a stalled reader) loses nothing until a bounded queue is full.

use super::decode::decode;
use super::{Program, Record};
use crate::sync::{lock, spawn};
use anyhow::{Context, Result};
use libbpf_rs::{AsRawLibbpf, MapHandle, RingBuffer, RingBufferBuilder, libbpf_sys};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const RECORDS_PER_BATCH: usize = 4096;
/// The programs seldom wake the reader, so this is how late a record can be.
const POLL_MS: u8 = 20;
/// How long a record that is half written may hold up those behind it.
const PATIENCE: Duration = Duration::from_secs(3);

/// Records, each after its length.
pub struct Batch {
    pub read_at: Instant,
    bytes: Vec<u8>,
    sample: u64,
}

impl Batch {
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let (length, after) = rest.split_first_chunk()?;
            let record;
            (record, rest) = after.split_at_checked(u16::from_ne_bytes(*length).into())?;
            Some(record)
        })
        .filter_map(|record| decode(record, self.sample))
    }
}

#[derive(Default)]
struct Queue {
    batches: VecDeque<Batch>,
    bytes: usize,
}

struct Shared {
    reader: Mutex<RingBuffer<'static>>,
    filling: Arc<Mutex<Vec<u8>>>,
    queue: Mutex<Queue>,
    stopped: AtomicBool,
    sample: u64,
}

impl Shared {
    /// The bytes that have ever been read, and sent.
    fn positions(&self) -> (u64, u64) {
        let reader = lock(&self.reader);
        // SAFETY: the reader is alive, and has exactly one ring.
        unsafe {
            let ring = libbpf_sys::ring_buffer__ring(reader.as_libbpf_object().as_ptr(), 0);
            (
                libbpf_sys::ring__consumer_pos(ring),
                libbpf_sys::ring__producer_pos(ring),
            )
        }
    }

    /// Moves one batch to the queue, and returns how many records it holds.
    fn read(&self) -> usize {
        let reader = lock(&self.reader);
        // Only the callback can make this fail, and ours does not.
        let records = reader.consume_raw_n(RECORDS_PER_BATCH).max(0) as usize;
        if records > 0 {
            let mut filling = lock(&self.filling);
            let mut queue = lock(&self.queue);
            queue.bytes += filling.len();
            queue.batches.push_back(Batch {
                read_at: Instant::now(),
                bytes: filling.clone(),
                sample: self.sample,
            });
            filling.clear();
        }
        records
    }
}

pub struct Ring {
    shared: Arc<Shared>,
    /// The program counts these bytes among its losses.
    unread: Arc<AtomicU64>,
    /// The reader has the descriptor's number, but does not keep it open.
    _map: MapHandle,
}

impl Ring {
    /// Unparks the calling thread whenever there is a batch for it.
    pub fn start(program: &Program, sample: Option<u64>, queue_limit: usize) -> Result<Self> {
        let map = program.ring()?;
        let filling = Arc::new(Mutex::new(Vec::new()));
        let mut builder = RingBufferBuilder::new();
        let sink = filling.clone();
        builder.add(&map, move |record| {
            let mut sink = lock(&sink);
            sink.extend_from_slice(&(record.len() as u16).to_ne_bytes());
            sink.extend_from_slice(record);
            0
        })?;
        let reader = Mutex::new(builder.build().context("cannot map the ring buffer")?);
        let shared = Arc::new(Shared {
            reader,
            filling,
            queue: Mutex::default(),
            stopped: AtomicBool::new(false),
            sample: sample.unwrap_or(0),
        });

        // Edge-triggered: the ring is readable whenever it holds a record, which would make this
        // spin.
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(
            map.as_fd(),
            EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0),
        )?;
        let ring = shared.clone();
        let consumer = std::thread::current();
        let pump = move || {
            crate::sync::set_thread_priority(-20);
            let mut patience = POLL_MS;
            while !ring.stopped.load(Ordering::Relaxed) {
                let room = lock(&ring.queue).bytes < queue_limit;
                let records = if room { ring.read() } else { 0 };
                if records > 0 {
                    consumer.unpark();
                }
                if records < RECORDS_PER_BATCH {
                    let woken = epoll
                        .wait(&mut [EpollEvent::empty()], if room { patience } else { 1 })
                        == Ok(1);
                    // A new process maps its libraries in the milliseconds after its notice.
                    patience = if woken && records < 64 {
                        1
                    } else {
                        (patience + 1).min(POLL_MS)
                    };
                }
            }
        };
        spawn("memtap-ring", pump)?;
        Ok(Self {
            shared,
            unread: program.unread.clone(),
            _map: map,
        })
    }

    /// Queues all that has been sent so far, and returns the length of the queue. A program that
    /// was preempted in the middle of a record holds up those behind it, so this may wait. If it
    /// has to give up, what is left counts as lost until a later call has read it.
    pub fn catch_up(&self) -> usize {
        let (mut read, sent) = self.shared.positions();
        let mut last_progress = Instant::now();
        while read < sent {
            // The time is taken first, so that the tool's own wait for a CPU is never taken for the
            // writer's.
            let is_last_try = last_progress.elapsed() > PATIENCE;
            self.shared.read();
            let before = std::mem::replace(&mut read, self.shared.positions().0);
            if read > before {
                last_progress = Instant::now();
            } else if is_last_try {
                break;
            } else {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
        self.unread
            .store(sent.saturating_sub(read), Ordering::Relaxed);
        self.queued()
    }

    pub fn queued(&self) -> usize {
        lock(&self.shared.queue).batches.len()
    }

    pub fn next(&self) -> Option<Batch> {
        let mut queue = lock(&self.shared.queue);
        let batch = queue.batches.pop_front()?;
        queue.bytes -= batch.bytes.len();
        Some(batch)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::Relaxed);
    }
}

//! Empties the ring buffer on a thread of its own, so that slow work elsewhere (parsing a
//! library, naming frames, a stalled reader) loses nothing until a bounded queue is full.

use super::{Program, Record};
use anyhow::{Context, Result};
use libbpf_rs::{MapHandle, RingBuffer, RingBufferBuilder};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const RECORDS_PER_BATCH: usize = 4096;
/// The programs seldom wake the reader, so this is how late a record can be.
const POLL_MS: u8 = 20;

/// Records, each after its length.
pub struct Batch {
    pub read_at: Instant,
    bytes: Vec<u8>,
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
        .filter_map(Record::parse)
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
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    /// Moves one batch to the queue, and returns how many records it holds.
    fn read(&self) -> usize {
        let reader = lock(&self.reader);
        let records = reader.consume_raw_n(RECORDS_PER_BATCH).max(0) as usize;
        if records > 0 {
            let mut filling = lock(&self.filling);
            let mut queue = lock(&self.queue);
            queue.bytes += filling.len();
            queue.batches.push_back(Batch { read_at: Instant::now(), bytes: filling.clone() });
            filling.clear();
        }
        records
    }
}

pub struct Ring {
    shared: Arc<Shared>,
    map: MapHandle,
    size: usize,
}

impl Ring {
    /// Unparks the calling thread whenever there is a batch for it.
    pub fn start(program: &Program, size: usize, queue_limit: usize) -> Result<Self> {
        let map = program.ring()?;
        let filling = Arc::new(Mutex::new(Vec::new()));
        let (mut builder, sink) = (RingBufferBuilder::new(), filling.clone());
        builder.add(&map, move |record| {
            let mut sink = lock(&sink);
            sink.extend_from_slice(&(record.len() as u16).to_ne_bytes());
            sink.extend_from_slice(record);
            0
        })?;
        let reader = Mutex::new(builder.build().context("cannot map the ring buffer")?);
        let shared = Arc::new(Shared { reader, filling, queue: Mutex::default(), stopped: AtomicBool::new(false) });

        // Edge-triggered: the ring is readable whenever it holds a record, which would make this spin.
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(map.as_fd(), EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        let (ring, consumer) = (shared.clone(), std::thread::current());
        let pump = move || {
            crate::target::raise_thread_priority(-20);
            while !ring.stopped.load(Ordering::Relaxed) {
                let room = lock(&ring.queue).bytes < queue_limit;
                let records = if room { ring.read() } else { 0 };
                if records > 0 {
                    consumer.unpark();
                }
                if records < RECORDS_PER_BATCH {
                    let _ = epoll.wait(&mut [EpollEvent::empty()], if room { POLL_MS } else { 1 });
                }
            }
        };
        std::thread::Builder::new().name("memtap-ring".into()).spawn(pump).context("cannot start a thread")?;
        Ok(Self { shared, map, size })
    }

    /// Queues what has been sent so far, and returns the length of the queue.
    pub fn catch_up(&self) -> usize {
        // A record is at least 24 bytes, so this ends even if the ring fills as fast as it empties.
        for _ in 0..=self.size / 24 / RECORDS_PER_BATCH {
            if self.shared.read() < RECORDS_PER_BATCH {
                break;
            }
        }
        self.queued()
    }

    /// The same, but also waits for records that a preempted program has yet to finish.
    pub fn catch_up_fully(&self) -> usize {
        for _ in 0..20 {
            self.catch_up();
            if poll(&mut [PollFd::new(self.map.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(1) {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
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

//! Keeps every second of 16,384 blocks of 1 KiB from jemalloc. It takes its steps as work.h does.

use std::io::{Read, Write};
use std::sync::Mutex;

#[global_allocator]
static JEMALLOC: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

static KEPT: Mutex<Vec<Box<[u8]>>> = Mutex::new(Vec::new());

fn step() {
    std::io::stdout().write_all(b"\n").unwrap();
    let _ = std::io::stdin().read(&mut [0]).unwrap();
}

fn main() {
    step();
    let all: Vec<Box<[u8]>> = (0..16384).map(|_| vec![0xa5; 1024].into()).collect();
    let kept = std::hint::black_box(all).into_iter().step_by(2);
    KEPT.lock().unwrap().extend(kept);
    step();
    std::hint::black_box(&KEPT);
}

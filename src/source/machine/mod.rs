//! Reads who holds the machine's memory now: from `/proc`, and from BPF's walks of the kernel's
//! lists. Nothing is paused, and no file is opened or looked up.

mod bpf_maps;
mod buffers;
mod cached;
mod counters;
mod files;
mod held;
mod mounts;
mod open_shared;
mod paths;
mod processes;
mod segments;
mod sockets;

pub use cached::{CachedFile, Scope, cached_files};
pub use held::{Held, held_by};
pub use mounts::Mounts;
pub use paths::{on_device, text_of};

use crate::analysis::machine::{self, WORTH_LISTING};
use crate::bpf::walks::{Descriptor, Walker, Walks};
use crate::log::Log;
use crate::model::{HeldAs, Holding, MachineUsage};
use crate::target;
use crate::text::counted;
use anyhow::Result;
use buffers::Buffers;
use files::{DENTRY_BYTES, FileHolders, KnownSegments};
use paths::Paths;

/// The whole account, with every holder however small.
pub fn survey(log: &Log) -> Result<MachineUsage> {
    // Before BPF is loaded, so that its own memory is no part of the answer.
    let counters = counters::read(log)?;
    let mut holdings = processes::holdings(counters.meminfo(&["AnonPages"]), log);
    let segments = segments::segments(target::all_pids());
    holdings.extend(segments.iter().map(|it| it.holding(it.resident_bytes)));

    let mut walks = vec![Walks::Inodes, Walks::Descriptors, Walks::Buffers];
    let has_negative = negative_dentries().is_none_or(|it| it * DENTRY_BYTES >= WORTH_LISTING);
    walks.extend(has_negative.then_some(Walks::NegativeDentries));
    let mut charged_bytes = 0;
    match Walker::of_mem_leak(&walks) {
        Ok(walker) => {
            let owners = buffers::owners(&descriptors(&walker, |_| true)?);
            let mut buffers = Buffers::new(&walker)?;
            holdings.extend(buffers.holdings(&owners)?);
            holdings.extend(buffers.of_maps(&owners));
            charged_bytes = buffers.charged_bytes;
            let opener = |address| owners.get(&address).map(|owner| owner.pid);
            let segments = KnownSegments::of(&segments);
            holdings.extend(of_file_systems(&walker, opener, &segments, has_negative)?);
            warn_if_abandoned(&walker, log);
        }
        Err(error) => {
            let missing = "pipes and most sockets count as unknown, and few files and no \
                           directory, epoll, inotify or BPF map is named";
            warn_without_bpf(missing, &error, log);
            let pids: Vec<i32> = target::all_pids().collect();
            holdings.extend(open_shared::open_shared(&pids, |_| 0));
        }
    }
    holdings.retain(|it| !is_own_map(it));
    let unowned_buffers = counters.internet_buffers.saturating_sub(charged_bytes);
    Ok(machine::account(&counters, holdings, unowned_buffers))
}

fn is_own_map(holding: &Holding) -> bool {
    let holder = &holding.holder;
    holder.kind == HeldAs::BpfMap && holder.pid == Some(std::process::id() as i32)
}

fn negative_dentries() -> Option<u64> {
    let state = std::fs::read_to_string("/proc/sys/fs/dentry-state").ok()?;
    let count = state.split_whitespace().nth(4)?.parse::<u32>().ok()?;
    Some(count.into())
}

fn descriptors(walker: &Walker, is_wanted: impl Fn(i32) -> bool) -> Result<Vec<Descriptor>> {
    let mut all = Vec::new();
    for task in walker.tasks()?.iter().filter(|task| is_wanted(task.pid)) {
        all.extend(walker.descriptors(task)?);
    }
    Ok(all)
}

fn of_file_systems(
    walker: &Walker,
    opener: impl Fn(u64) -> Option<i32>,
    segments: &KnownSegments<'_>,
    with_negative: bool,
) -> Result<Vec<Holding>> {
    let page_size = procfs::page_size();
    let mut paths = Paths::new(walker, Mounts::everywhere());
    let mut holdings = Vec::new();
    for system in walker.file_systems()? {
        let mut files = FileHolders::new(system, &mut paths);
        // tmpfs keeps no negative dentries, so its directories' children need not be read.
        let with_directories = with_negative && !system.is_shared_memory();
        walker.inodes(&system, with_directories, |inode| {
            if let Some(directory) = inode.as_directory() {
                files.add_negative(directory, walker.negative_dentries(directory)?);
            } else if segments.find(&inode).is_none() {
                files.add(&inode, inode.pages() * page_size, opener(inode.address()))?;
            }
            Ok(())
        })?;
        holdings.extend(files.finish()?);
    }
    Ok(holdings)
}

/// A warning has one line, so the rest of the verifier's log is only for `-v`.
fn warn_without_bpf(missing: &str, error: &anyhow::Error, log: &Log) {
    let error = format!("{error:#}");
    let mut lines = error.lines();
    let cause = lines.next().unwrap_or_default();
    let cause = cause.replace("the lines below", "what -v prints");
    log.warn(format!("without BPF, {missing}: {cause}"));
    lines.for_each(|line| log.detail(line));
}

fn warn_if_abandoned(walker: &Walker, log: &Log) {
    if walker.abandoned() > 0 {
        log.warn(format!(
            "{} in the kernel changed too fast to be read to the end, so something is missing or \
             too small; try again",
            counted(walker.abandoned(), "list")
        ));
    }
}

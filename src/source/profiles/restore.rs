//! `--restore`, for a heap profile that a tool has left on.

use super::switch::Switch;
use crate::files::open_kept;
use crate::limits::Limits;
use crate::objects::Object;
use crate::objects::elf::Image;
use crate::runtimes::{self, HeapProfile, is_our_interval};
use crate::target::ptracer::{Busy, NoDeadlines, Ptracer};
use crate::target::{self, Mapping, proc_path};
use anyhow::{Context, Result, ensure};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// Returns the title of what it has turned off, if anything. It needs no BPF.
pub fn restore_profile(pid: i32) -> Result<Option<&'static str>> {
    let tid = target::live_thread(pid, 0).with_context(|| format!("there is no process {pid}"))?;
    for mapping in target::mappings(tid)? {
        let Some(profile) = profile_in(tid, &mapping) else {
            continue;
        };
        let switch = Switch::open(pid, tid, profile.interval_address())?;
        let interval = switch.interval().filter(|&it| is_our_interval(it));
        let Some(interval) = interval.filter(|_| profile.is_ready(&switch.memory)) else {
            continue;
        };
        ensure!(
            switch.leave_users(),
            "a tool is still tracing {} in process {pid}; stop that one, and it turns the profile \
             off itself",
            profile.title()
        );
        let patience = Duration::from_millis(200);
        let ptracer = Ptracer::start(patience, Box::new(NoDeadlines), Busy::default())?;
        let changed = switch.change(&ptracer, interval, 0);
        ptracer.let_go();
        changed.with_context(|| format!("cannot restore process {pid}"))?;
        return Ok(Some(profile.title()));
    }
    Ok(None)
}

fn profile_in(tid: i32, mapping: &Mapping) -> Option<Box<dyn HeapProfile>> {
    if !mapping.allows(b'x') || mapping.inode == 0 {
        return None;
    }
    let range = &mapping.range;
    // The first needs more privilege, and the second serves only for the program itself.
    let files = [
        target::open_mapped(tid, range),
        open_kept(proc_path(tid, "exe")),
    ];
    let file = files.into_iter().flatten().find(|file| {
        let metadata = file.metadata();
        metadata.is_ok_and(|it| it.ino() as u32 == mapping.inode as u32)
    })?;
    let image = Image::open(file, Limits::default().file_bytes()).ok()?;
    let object = Object {
        runtime: runtimes::recognise(&image),
        image: Some(image),
        ..Object::default()
    };
    runtimes::heap_profile(&object, object.bias_of(range.start, mapping.offset)?)?.ok()
}

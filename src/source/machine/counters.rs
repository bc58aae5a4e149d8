//! Reads the kernel's own figures for the machine.

use crate::analysis::machine::{Counters, WORTH_LISTING};
use crate::log::Log;
use crate::text::from_bytes;
use anyhow::{Result, ensure};
use foldhash::HashMap;
use std::path::{Path, PathBuf};

const SLAB_DIR: &str = "/sys/kernel/slab";

pub fn read(log: &Log) -> Result<Counters> {
    let read = |name: &str| {
        let text = std::fs::read(Path::new("/proc").join(name));
        let missing = match name {
            "slabinfo" => Some("the slab's caches"),
            "vmallocinfo" => Some("vmalloc's callers"),
            _ => None,
        };
        if let (Err(error), Some(missing)) = (&text, missing) {
            log.warn(format!(
                "{missing} are not named, because /proc/{name} cannot be read ({error}); that \
                 needs root"
            ));
        }
        from_bytes(&text.unwrap_or_default())
    };
    let mut counters = Counters::parse(read, procfs::page_size());
    ensure!(
        counters.meminfo(&["MemTotal"]) > 0,
        "cannot read /proc/meminfo; mount proc on /proc, without subset=pid"
    );
    add_what_sysfs_knows(&mut counters);
    Ok(counters)
}

/// The names of caches that have been merged are links to one directory.
fn add_what_sysfs_knows(counters: &mut Counters) {
    let mut names = HashMap::<PathBuf, Vec<String>>::default();
    for entry in std::fs::read_dir(SLAB_DIR).into_iter().flatten().flatten() {
        if let Ok(merged) = std::fs::read_link(entry.path()) {
            let name = entry.file_name().to_string_lossy().into();
            names.entry(merged).or_default().push(name);
        }
    }
    for cache in &mut counters.caches {
        let dir = Path::new(SLAB_DIR).join(&cache.name);
        let merged = std::fs::read_link(&dir).ok();
        cache.aliases = merged.and_then(|it| names.remove(&it)).unwrap_or_default();
        cache.aliases.retain(|alias| *alias != cache.name);
        cache.aliases.sort();
        if cache.bytes >= WORTH_LISTING / 16 {
            let account = std::fs::read(dir.join("reclaim_account"));
            cache.is_reclaimable = account.is_ok_and(|text| text.starts_with(b"1"));
        }
    }
}

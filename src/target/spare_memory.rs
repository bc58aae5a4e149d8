//! How much more memory this process can take before the kernel has to reclaim or kill.

use procfs::process::Process;
use procfs::{Current, Meminfo};
use std::path::{Path, PathBuf};

/// The files that have a cgroup's limits and its use, and the line for what is cheap to reclaim.
struct Version {
    limits: &'static [&'static str],
    used: &'static str,
    idle_cache: &'static str,
}

const V1: Version = Version {
    limits: &["memory.limit_in_bytes"],
    used: "memory.usage_in_bytes",
    idle_cache: "total_inactive_file ",
};
const V2: Version = Version {
    limits: &["memory.max", "memory.high"],
    used: "memory.current",
    idle_cache: "inactive_file ",
};

/// The least that is left on the machine, and in each cgroup that this process is under.
pub fn spare_memory() -> u64 {
    let on_machine = Meminfo::current().ok().and_then(|it| it.mem_available);
    let mut least = on_machine.unwrap_or(u64::MAX);
    for (dir, version) in own_cgroups().unwrap_or_default() {
        let spares = dir.ancestors().filter_map(|dir| spare_in(dir, version));
        least = spares.fold(least, u64::min);
    }
    least
}

fn own_cgroups() -> Option<Vec<(PathBuf, &'static Version)>> {
    let own = Process::myself().ok()?;
    let cgroups = own.cgroups().ok()?.0;
    let mut found = Vec::new();
    for mount in own.mountinfo().ok()? {
        let (controller, version) = match &*mount.fs_type {
            "cgroup2" => (None, &V2),
            "cgroup" if mount.super_options.contains_key("memory") => (Some("memory"), &V1),
            _ => continue,
        };
        let cgroup = cgroups.iter().find(|it| match controller {
            Some(name) => it.controllers.iter().any(|it| it == name),
            None => it.hierarchy == 0,
        });
        let within = cgroup.and_then(|it| Path::new(&it.pathname).strip_prefix(&mount.root).ok());
        found.push((
            mount.mount_point.join(within.unwrap_or(Path::new(""))),
            version,
        ));
    }
    Some(found)
}

fn spare_in(dir: &Path, version: &Version) -> Option<u64> {
    let read = |name: &str| std::fs::read_to_string(dir.join(name)).ok();
    let number = |name: &str| read(name)?.trim().parse::<u64>().ok();
    let limit = version
        .limits
        .iter()
        .filter_map(|name| number(name))
        .min()?;
    let idle_cache = read("memory.stat")?
        .lines()
        .find_map(|line| line.strip_prefix(version.idle_cache)?.parse().ok());
    let needed = number(version.used)?.saturating_sub(idle_cache.unwrap_or(0));
    Some(limit.saturating_sub(needed))
}

//! A cgroup of a test's own, with no controller, for `--cgroup`.

use super::*;

pub struct Cgroup(pub String);

impl Cgroup {
    pub fn new(name: &str) -> Self {
        let mounts = procfs::mounts().unwrap();
        let top = &mounts
            .iter()
            .find(|mount| mount.fs_vfstype == "cgroup2")
            .expect("cgroup v2 is mounted")
            .fs_file;
        let dir = format!("{top}/memtap-{}-{name}", std::process::id());
        std::fs::create_dir(&dir).unwrap();
        Self(dir)
    }

    pub fn add(&self, pid: u32) {
        std::fs::write(format!("{}/cgroup.procs", self.0), pid.to_string()).unwrap();
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(&self.0);
    }
}

/// What a tool holds: its own memory and that of its BPF maps in KiB, its mappings, and its
/// descriptors.
pub fn holdings(pid: u32) -> [u64; 4] {
    let infos = std::fs::read_dir(format!("/proc/{pid}/fdinfo"))
        .unwrap()
        .flatten();
    let infos: Vec<String> = infos
        .filter_map(|entry| std::fs::read_to_string(entry.path()).ok())
        .collect();
    let field = |info: &str, name: &str| {
        info.lines()
            .find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
    };
    let maps: std::collections::HashMap<u64, u64> = infos
        .iter()
        .filter_map(|info| Some((field(info, "map_id:")?, field(info, "memlock:")?)))
        .collect();
    let mappings = std::fs::read_to_string(format!("/proc/{pid}/maps"))
        .unwrap()
        .lines()
        .count();
    [
        kibibytes(pid, "VmRSS"),
        maps.values().sum::<u64>() >> 10,
        mappings as u64,
        infos.len() as u64,
    ]
}

/// The first and the last pair of the workload `procession` have a whole stack with names and
/// lines.
#[track_caller]
pub fn assert_first_and_last_are_named(reports: impl Iterator<Item = Report>, pairs: u64) {
    let mut missing = vec!["member-0".to_string(), format!("member-{}", pairs - 1)];
    for report in reports {
        for stack in report.through("takes_memory") {
            if stack["complete"] == true
                && frame(stack, "takes_memory")["line"].is_u64()
                && functions(stack).contains(&"main")
            {
                missing.retain(|comm| stack["comm"] != **comm);
            }
        }
    }
    assert!(missing.is_empty(), "{missing:?}");
}

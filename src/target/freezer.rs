//! Whether a cgroup's freezer keeps a process from running, as `docker pause` and
//! `systemctl freeze` do.

use super::proc_path;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// Where each of the two hierarchies that can freeze is mounted.
struct Mounts {
    v1: Option<PathBuf>,
    v2: Option<PathBuf>,
}

static MOUNTS: LazyLock<Mounts> = LazyLock::new(|| {
    let mounts = procfs::mounts().unwrap_or_default();
    let v1 = mounts
        .iter()
        .find(|mount| mount.fs_vfstype == "cgroup" && mount.fs_mntops.contains_key("freezer"));
    let v2 = mounts.iter().find(|mount| mount.fs_vfstype == "cgroup2");
    Mounts {
        v1: v1.map(|mount| mount.fs_file.clone().into()),
        v2: v2.map(|mount| mount.fs_file.clone().into()),
    }
});

/// False if its cgroup cannot be seen from here, as from some containers.
pub fn is_frozen(tid: i32) -> bool {
    let read = |mount: &Option<PathBuf>, cgroup: &str, file: &str| {
        let dir = mount
            .as_ref()?
            .join(Path::new(cgroup).strip_prefix("/").ok()?);
        std::fs::read_to_string(dir.join(file)).ok()
    };
    let cgroups = std::fs::read_to_string(proc_path(tid, "cgroup")).unwrap_or_default();
    cgroups
        .lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'))
        .any(|(controllers, cgroup)| {
            if controllers.is_empty() {
                read(&MOUNTS.v2, cgroup, "cgroup.events")
                    .is_some_and(|events| events.contains("frozen 1"))
            } else {
                controllers
                    .split(',')
                    .any(|controller| controller == "freezer")
                    && read(&MOUNTS.v1, cgroup, "freezer.state")
                        .is_some_and(|state| state.trim() != "THAWED")
            }
        })
}

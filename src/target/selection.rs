//! What the user asked to trace.

use super::{Command, Status, comm, live_thread, proc_path, stat};
use crate::error::usage;
use crate::text::from_bytes;
use anyhow::{Context, Result, bail, ensure};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

#[derive(Clone, Default, PartialEq)]
pub enum Selection {
    #[default]
    All,
    Pids {
        pids: Vec<i32>,
        follow: bool,
    },
    /// The started command and its descendants.
    Command,
    Name(Vec<u8>),
    Cgroup(PathBuf),
}

/// With another selection than its own, a command only sets how long to trace.
#[derive(Clone, Default)]
pub struct Target {
    pub selection: Selection,
    pub command: Option<Command>,
}

impl Target {
    pub fn describe(&self) -> String {
        match &self.selection {
            Selection::All => "all processes".into(),
            Selection::Command => self
                .command
                .as_ref()
                .map(|command| format!("`{}`", command.text))
                .unwrap_or_default(),
            Selection::Name(name) => format!("processes named {}", from_bytes(name)),
            Selection::Cgroup(path) => format!("cgroup {}", path.display()),
            Selection::Pids { pids, follow } => {
                let named = |&pid: &i32| {
                    comm(pid).map_or(pid.to_string(), |name| {
                        format!("{pid} ({})", from_bytes(&name))
                    })
                };
                let list = pids.iter().map(named).collect::<Vec<_>>().join(", ");
                format!(
                    "pid {list}{}",
                    if *follow { " and new children" } else { "" }
                )
            }
        }
    }
}

impl Selection {
    /// Fails if a target does not exist. `user_code` is whether the tool looks inside it.
    pub fn check(&self, user_code: bool) -> Result<()> {
        match self {
            Self::Pids { pids, .. } => pids.iter().try_for_each(|&pid| check_pid(pid, user_code)),
            Self::Cgroup(path) => cgroup_dir(path).map(drop),
            Self::Name(name) if !(1..=255).contains(&name.len()) => {
                Err(usage("a process name has 1 to 255 bytes"))
            }
            _ => Ok(()),
        }
    }

    /// The processes to trace that exist now. BPF finds a cgroup's by itself.
    pub fn existing(&self) -> Vec<i32> {
        match self {
            Self::Pids { pids, .. } => pids.clone(),
            Self::Name(name) => super::all_pids()
                .filter(|&pid| has_name(pid, name))
                .collect(),
            _ => Vec::new(),
        }
    }

    /// Whether a process can come into it, or leave it and run on.
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Name(_) | Self::Cgroup(_))
    }

    /// Whether tracing ends when the last of them has exited.
    pub fn is_finite(&self) -> bool {
        matches!(self, Self::Pids { .. })
    }
}

fn check_pid(pid: i32, user_code: bool) -> Result<()> {
    const PF_KTHREAD: u32 = 0x0020_0000;
    let status = Status::of(pid).with_context(|| {
        format!("there is no process {pid}; find its PID with pgrep, or use --name")
    })?;
    if let Some(process) = status
        .number("Tgid")
        .filter(|&process| process != i64::from(pid))
    {
        bail!(
            "{pid} is a thread of process {process}; use -p {process}, which traces all its threads"
        );
    }
    ensure!(
        pid as u32 != std::process::id(),
        "process {pid} is this tool, which never traces itself"
    );
    let thread =
        live_thread(pid, 0).with_context(|| format!("process {pid} has already exited"))?;
    if user_code {
        ensure!(
            stat(pid).is_none_or(|stat| stat.flags & PF_KTHREAD == 0),
            "{pid} is a kernel thread and has no user memory; try `kmalloc-top -p {pid}` or \
             `mem-leak --kernel -p {pid}`"
        );
        let mut magic = [0; 5];
        let read = crate::files::open_kept(proc_path(thread, "exe"))
            .and_then(|exe| exe.read_exact_at(&mut magic, 0));
        ensure!(
            read.is_err() || magic != *b"\x7fELF\x01",
            "process {pid} is a 32-bit program, whose stacks and allocator memtap cannot read; \
             pfaults and mmfilepage work on it"
        );
    }
    Ok(())
}

/// The kernel keeps 15 bytes of a name. For more, look at the program and at the first two
/// words of its command line, since a script's name is the second.
pub fn has_name(pid: i32, name: &[u8]) -> bool {
    if comm(pid).as_deref() != Some(&name[..name.len().min(15)]) {
        return false;
    }
    let thread = live_thread(pid, 0).unwrap_or(pid);
    let ends_in_name = |path: &[u8]| {
        path.strip_suffix(b" (deleted)")
            .unwrap_or(path)
            .rsplit(|&byte| byte == b'/')
            .next()
            == Some(name)
    };
    name.len() < 15
        || std::fs::read_link(proc_path(thread, "exe"))
            .is_ok_and(|exe| ends_in_name(exe.as_os_str().as_bytes()))
        || super::check_map_lock(thread, super::MapUse::Read)
            .and_then(|()| std::fs::read(proc_path(thread, "cmdline")))
            .is_ok_and(|line| line.split(|&byte| byte == 0).take(3).any(ends_in_name))
}

/// Takes a directory, or a path as `/proc/PID/cgroup` prints it.
pub fn cgroup_dir(path: &Path) -> Result<PathBuf> {
    let relative = path.strip_prefix("/").unwrap_or(path);
    let mounts = procfs::mounts()
        .unwrap_or_default()
        .into_iter()
        .filter(|mount| mount.fs_vfstype == "cgroup2");
    let mut candidates = [path.to_path_buf()]
        .into_iter()
        .chain(mounts.map(|mount| Path::new(&mount.fs_file).join(relative)));
    let found = candidates.find(|path| {
        path.is_dir() && statfs(path).is_ok_and(|fs| fs.filesystem_type() == CGROUP2_SUPER_MAGIC)
    });
    found.with_context(|| {
        format!(
            "{} is not a cgroup v2 directory; /proc/PID/cgroup shows a process's, after `0::`",
            path.display()
        )
    })
}

pub fn cgroup_id(path: &Path) -> Result<u64> {
    Ok(cgroup_dir(path)?.metadata()?.ino())
}

/// The processes in a cgroup and in those below it. One that is outside our PID namespace is left
/// out.
pub fn cgroup_members(dir: &Path) -> Vec<i32> {
    let listed = std::fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    let mut pids: Vec<i32> = listed
        .lines()
        .filter_map(|line| line.parse().ok())
        .filter(|&pid| pid != 0)
        .collect();
    for child in std::fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.path().is_dir())
    {
        pids.extend(cgroup_members(&child.path()));
    }
    pids
}

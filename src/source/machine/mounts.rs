//! Where the directories of each file system are mounted. The kernel's lists know a file's path only
//! from the top of its file system.

use crate::bpf::walks::Device;
use crate::target::{self, proc_path};
use anyhow::{Context, Result, ensure};
use foldhash::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// A line of `/proc/PID/mountinfo`. Its paths may have any bytes, which procfs cannot parse.
#[derive(Clone)]
struct Mount {
    id: u64,
    device: Device,
    /// From the top of the file system.
    root: PathBuf,
    mount_point: PathBuf,
    /// For overlayfs: the directories that really have its files.
    layers: Vec<PathBuf>,
}

/// mountinfo writes a few bytes in octal, like `\040`.
fn unescape(mut text: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some(&byte) = text.split_off_first() {
        let digits = text.get(..3).filter(|_| byte == b'\\');
        let escaped = digits.and_then(|it| u8::from_str_radix(str::from_utf8(it).ok()?, 8).ok());
        text = &text[escaped.map_or(0, |_| 3)..];
        path.push(escaped.unwrap_or(byte));
    }
    OsStr::from_bytes(&path).into()
}

fn layers_in(options: &[u8]) -> Vec<PathBuf> {
    let keys = [&b"upperdir="[..], b"lowerdir=", b"lowerdir+="];
    let options = options.split(|&byte| byte == b',');
    let lists = options.filter_map(|option| keys.iter().find_map(|key| option.strip_prefix(*key)));
    let layers = lists.flat_map(|list| list.split(|&byte| byte == b':'));
    layers.filter(|it| !it.is_empty()).map(unescape).collect()
}

/// `top.join(below)`, without the final slash that an empty `below` would leave.
fn joined(top: &Path, below: &Path) -> PathBuf {
    top.components().chain(below.components()).collect()
}

impl Mount {
    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let [id, _, device, root, mount_point, .., kind, _, options] = fields[..] else {
            return None;
        };
        let (major, minor) = str::from_utf8(device).ok()?.split_once(':')?;
        Some(Self {
            id: str::from_utf8(id).ok()?.parse().ok()?,
            device: Device {
                major: major.parse().ok()?,
                minor: minor.parse().ok()?,
            },
            root: unescape(root),
            mount_point: unescape(mount_point),
            layers: match kind {
                b"overlay" => layers_in(options),
                _ => Vec::new(),
            },
        })
    }

    /// Just the part of it that is at `path`, as if that were mounted at `shown_as`.
    fn narrowed(&self, path: &Path, shown_as: &Path) -> Option<Self> {
        Some(Self {
            root: joined(&self.root, path.strip_prefix(&self.mount_point).ok()?),
            mount_point: shown_as.into(),
            ..self.clone()
        })
    }
}

fn table_of(pid: i32) -> Vec<Mount> {
    let text = std::fs::read(proc_path(pid, "mountinfo")).unwrap_or_default();
    let lines = text.split(|&byte| byte == b'\n');
    lines.filter_map(Mount::parse).collect()
}

/// One process's table from each mount namespace, this one first.
fn tables() -> impl Iterator<Item = (i32, Vec<Mount>)> {
    let mut seen = HashSet::default();
    std::iter::once(std::process::id() as i32)
        .chain(target::all_pids())
        .filter(move |&pid| {
            std::fs::read_link(proc_path(pid, "ns/mnt")).is_ok_and(|name| seen.insert(name))
        })
        .map(|pid| (pid, table_of(pid)))
}

/// The mounts that have what is at and under `path`, as if that were at `shown_as`. `path` may lead
/// into another namespace, through `/proc/PID/root`.
fn mounts_under(path: &Path, shown_as: &Path) -> Result<Vec<Mount>> {
    let mut options = std::fs::OpenOptions::new();
    let opened = options.read(true).custom_flags(libc::O_PATH).open(path)?;
    let number = opened.as_raw_fd();
    let inside = std::fs::read_link(format!("/proc/self/fd/{number}"))?;
    let facts = std::fs::read_to_string(format!("/proc/self/fdinfo/{number}"))?;
    let id = facts
        .lines()
        .find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse::<u64>().ok());
    let is_it = |mount: &Mount| Some(mount.id) == id;
    let table = tables().map(|(_, table)| table);
    let table = table.into_iter().find(|table| table.iter().any(is_it));
    let table = table.unwrap_or_default();
    let first = table.iter().find(|mount| is_it(mount));
    let first = first.and_then(|mount| mount.narrowed(&inside, shown_as));
    let mut found = vec![first.context("its mount is not in /proc/self/mountinfo")?];
    // Of two mounts in one place, the later hides the earlier.
    let mut places = HashSet::default();
    places.insert(&inside);
    for mount in table.iter().rev() {
        if let Ok(below) = mount.mount_point.strip_prefix(&inside)
            && places.insert(&mount.mount_point)
        {
            found.extend(mount.narrowed(&mount.mount_point, &shown_as.join(below)));
        }
    }
    Ok(found)
}

#[derive(Default)]
pub struct Mounts {
    /// The first that has a path is the one to show it by.
    by_device: HashMap<Device, Vec<Mount>>,
}

impl Mounts {
    fn add(&mut self, mount: Mount) {
        self.by_device.entry(mount.device).or_default().push(mount);
    }

    /// Those of one file system, in this namespace.
    pub fn of_device(device: Device) -> Self {
        let table = table_of(std::process::id() as i32).into_iter();
        let own = table.filter(|mount| mount.device == device);
        Self {
            by_device: [(device, own.collect())].into_iter().collect(),
        }
    }

    /// What only a container has is shown under `/proc/PID/root`, by which it can be opened.
    pub fn everywhere() -> Self {
        let mut mounts = Self::default();
        for (pid, table) in tables() {
            for mut mount in table {
                if pid as u32 != std::process::id() {
                    let below = mount.mount_point.strip_prefix("/").unwrap_or("".as_ref());
                    mount.mount_point = joined(&proc_path(pid, "root"), below);
                }
                mounts.add(mount);
            }
        }
        mounts
    }

    /// Just what is under one directory, in whatever file systems are mounted there.
    pub fn under(directory: &Path) -> Result<Self> {
        let mut mounts = Self::default();
        for (index, mount) in mounts_under(directory, directory)?.into_iter().enumerate() {
            let below = mount.root.strip_prefix("/").unwrap_or(&mount.root);
            let layers = mount.layers.iter().map(|layer| joined(layer, below));
            let layers = layers.filter_map(|it| mounts_under(&it, &mount.mount_point).ok());
            let layers: Vec<Mount> = layers.flat_map(|it| it.into_iter().take(1)).collect();
            ensure!(
                index > 0 || mount.layers.is_empty() || !layers.is_empty(),
                "it is in overlayfs, whose pages belong to layers that cannot be seen from here; \
                 run the tool on the host, with /proc/PID/root before the path, or use -p"
            );
            layers
                .into_iter()
                .chain([mount])
                .for_each(|it| mounts.add(it));
        }
        Ok(mounts)
    }

    pub fn has(&self, device: Device) -> bool {
        self.by_device.get(&device).is_some_and(|it| !it.is_empty())
    }

    /// `path` is from the top of its file system.
    pub fn locate(&self, device: Device, path: &Path) -> Option<PathBuf> {
        let below = |mount: &Mount| {
            let below = path.strip_prefix(&mount.root).ok()?;
            Some(joined(&mount.mount_point, below))
        };
        self.by_device.get(&device)?.iter().find_map(below)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_line_has_escapes_optional_fields_and_layers() {
        let line = br"40 32 0:51 /a\040b /mnt/\134x rw shared:7 - overlay none rw,lowerdir=/l1:/l2,upperdir=/u,workdir=/w";
        let mount = Mount::parse(line).unwrap();
        assert_eq!(mount.layers, ["/l1", "/l2", "/u"].map(PathBuf::from));
        let device = mount.device;
        let mut mounts = Mounts::default();
        mounts.add(mount);
        let locate = |path: &str| mounts.locate(device, path.as_ref());
        assert_eq!(locate("/a b/c"), Some(r"/mnt/\x/c".into()));
        assert_eq!(locate("/a bc"), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_path_comes_back_from_its_escapes(path in prop::collection::vec(1..=255u8, 1..20)) {
            let escaped = path.iter().flat_map(|&byte| match byte {
                b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
                _ => vec![byte],
            });
            let escaped: Vec<u8> = escaped.collect();
            let line = [b"1 2 3:4 / ", &escaped[..], b" rw - ext4 disk rw"].concat();
            let mount = Mount::parse(&line).unwrap();
            prop_assert_eq!(mount.mount_point.as_os_str().as_bytes(), &path[..]);
            prop_assert!(Mount::parse(&path).is_none());
        }
    }
}

//! The cache that elfutils' client keeps for gdb, perf and the rest. A debug file is at
//! `BUILD_ID/debuginfo`, and an empty file there records that no server had it. Small files at the
//! top hold the settings.

use crate::files::open_regular;
use anyhow::{Context, Result, ensure};
use nix::unistd::{getegid, geteuid};
use std::fs::{DirBuilder, File, FileTimes, Metadata, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use tempfile::NamedTempFile;

/// The name of a file that holds a number of seconds, and the number to use without it.
type Setting = (&'static str, u64);
const MISS_LIFE: Setting = ("cache_miss_s", 600);
const UNUSED_LIFE: Setting = ("max_unused_age_s", 7 * 86_400);
/// This file was last modified when the cache was last cleaned.
const CLEANING_INTERVAL: Setting = ("cache_clean_interval_s", 86_400);

/// How the names of the clients' files start. Cleaning leaves all others alone.
const KINDS_OF_FILE: [&str; 5] = ["debuginfo", "executable", "source", "section", "hdr-"];

pub struct Cache {
    dir: PathBuf,
}

impl Cache {
    pub fn open() -> Result<Self> {
        let dir = location().context("HOME is not set")?;
        let cache = Self {
            dir: make_own_dir(&dir).with_context(|| dir.display().to_string())?,
        };
        // A cache that cannot be cleaned can still be used.
        let _ = cache.clean_if_due();
        Ok(cache)
    }

    fn path(&self, build_id: &str) -> PathBuf {
        self.dir.join(build_id).join("debuginfo")
    }

    pub fn get(&self, build_id: &str) -> Option<File> {
        let file = open_regular(self.path(build_id)).ok()?;
        // Cleaning goes by this time, which many mounts do not keep.
        let _ = file.set_times(FileTimes::new().set_accessed(SystemTime::now()));
        Some(file)
    }

    pub fn has_recent_miss(&self, build_id: &str) -> bool {
        let Ok(entry) = self.path(build_id).metadata() else {
            return false;
        };
        entry.len() == 0 && age(entry.modified()) < self.setting(MISS_LIFE)
    }

    /// A file to download into. Other clients do not see it until it is given to `keep`.
    pub fn new_file(&self, build_id: &str) -> std::io::Result<NamedTempFile> {
        let dir = self.dir.join(build_id);
        make_dir(&dir)?;
        NamedTempFile::with_prefix_in("debuginfo.", dir)
    }

    pub fn keep(&self, build_id: &str, file: NamedTempFile) -> std::io::Result<()> {
        file.as_file()
            .set_permissions(Permissions::from_mode(0o400))?;
        file.persist(self.path(build_id))?;
        Ok(())
    }

    pub fn keep_miss(&self, build_id: &str) -> std::io::Result<()> {
        // Another client, with other servers, may have just fetched the file.
        if self
            .path(build_id)
            .metadata()
            .is_ok_and(|entry| entry.len() > 0)
        {
            return Ok(());
        }
        self.keep(build_id, self.new_file(build_id)?)
    }

    fn setting(&self, (name, default): Setting) -> Duration {
        let text = std::fs::read_to_string(self.dir.join(name)).unwrap_or_default();
        Duration::from_secs(text.trim().parse().unwrap_or(default))
    }

    /// Removes what no client has used for long. Whichever client comes first after the interval
    /// does this for all.
    fn clean_if_due(&self) -> std::io::Result<()> {
        let (name, default) = CLEANING_INTERVAL;
        let stamp = self.dir.join(name);
        if !stamp.exists() {
            return std::fs::write(stamp, default.to_string());
        }
        if age(stamp.metadata()?.modified()) < self.setting(CLEANING_INTERVAL) {
            return Ok(());
        }
        open_regular(stamp)?.set_modified(SystemTime::now())?;
        let life = self.setting(UNUSED_LIFE);
        for entry in self.dir.read_dir()?.flatten() {
            let is_build_id = entry
                .file_name()
                .as_encoded_bytes()
                .iter()
                .all(u8::is_ascii_hexdigit);
            if is_build_id && entry.file_type()?.is_dir() {
                let _ = remove_unused(&entry.path(), life);
            }
        }
        Ok(())
    }
}

fn remove_unused(dir: &Path, life: Duration) -> std::io::Result<()> {
    // A new directory may be empty only because another client is about to download into it.
    let is_old = age(dir.metadata()?.modified()) >= life;
    for entry in dir.read_dir()?.flatten() {
        let name = entry.file_name();
        let is_cached = KINDS_OF_FILE
            .iter()
            .any(|kind| name.as_encoded_bytes().starts_with(kind.as_bytes()));
        if is_cached && age(entry.metadata()?.accessed()) >= life {
            std::fs::remove_file(entry.path())?;
        }
    }
    if is_old {
        std::fs::remove_dir(dir)
    } else {
        Ok(())
    }
}

fn age(time: std::io::Result<SystemTime>) -> Duration {
    time.ok()
        .and_then(|time| time.elapsed().ok())
        .unwrap_or_default()
}

fn location() -> Option<PathBuf> {
    let variable = |name| {
        std::env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    if let Some(chosen) = variable("DEBUGINFOD_CACHE_PATH") {
        return Some(chosen);
    }
    let home = variable("HOME");
    if let Some(older_place) = home
        .as_ref()
        .map(|home| home.join(".debuginfod_client_cache"))
        && older_place.exists()
    {
        return Some(older_place);
    }
    let caches = variable("XDG_CACHE_HOME").or_else(|| Some(home?.join(".cache")))?;
    Some(caches.join("debuginfod_client"))
}

fn make_dir(dir: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// Makes the directory, unless another user has a say in where its path leads or what is in it.
/// Returns its real path.
///
/// The tool usually runs as root, and `sudo -E` leaves it the user's HOME. Root's files there would
/// be closed to that user's gdb, and a link that the user put there would have root write and
/// delete somewhere else.
fn make_own_dir(dir: &Path) -> Result<PathBuf> {
    let dir = std::path::absolute(dir)?;
    let existing = dir
        .ancestors()
        .find(|part| part.exists())
        .unwrap_or(Path::new("/"));
    check_way_to(&dir)?;
    check_way_to(&existing.canonicalize()?)?;
    make_dir(&dir)?;

    // In a directory such as /tmp, someone else could have made it first.
    let real = dir.canonicalize()?;
    check_way_to(&dir)?;
    check_way_to(&real)?;
    ensure!(
        !others_can_write(&real.metadata()?),
        "other users can write to it"
    );
    Ok(real)
}

/// Each part of the path that exists must be ours or root's, and such that nobody else can replace
/// it.
fn check_way_to(path: &Path) -> Result<()> {
    for part in path.ancestors() {
        let Ok(found) = part.symlink_metadata() else {
            continue;
        };
        ensure!(
            [0, geteuid().as_raw()].contains(&found.uid()),
            "{} belongs to another user",
            part.display()
        );
        let only_owners_can_rename = found.mode() & libc::S_ISVTX != 0;
        let is_open = found.is_dir() && others_can_write(&found) && !only_owners_can_rename;
        ensure!(!is_open, "other users can write to {}", part.display());
    }
    Ok(())
}

/// Our own group does not count, since many systems give each user one, and let it write by
/// default.
fn others_can_write(dir: &Metadata) -> bool {
    dir.mode() & libc::S_IWOTH != 0
        || (dir.mode() & libc::S_IWGRP != 0 && dir.gid() != getegid().as_raw())
}

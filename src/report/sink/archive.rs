//! `--output-dir`: a file for each report.

use super::file::{Render, is_compressed, rescue, write_through};
use anyhow::{Context, Result, anyhow};
use std::collections::VecDeque;
use std::fs::Permissions;
use std::num::NonZeroUsize;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use tempfile::NamedTempFile;

pub struct Archive {
    dir: PathBuf,
    /// What each name has before the time, and after it.
    prefix: String,
    extension: &'static str,
    keep: Option<NonZeroUsize>,
    /// With `keep`: the files that this run has written, oldest first. No other is ever removed.
    written: VecDeque<PathBuf>,
}

fn temporary_in(dir: &Path) -> std::io::Result<NamedTempFile> {
    // The directory may have been cleared away since the last report.
    std::fs::create_dir_all(dir)?;
    tempfile::Builder::new()
        .prefix(".memtap-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(dir)
}

impl Archive {
    /// Fails now if the directory cannot be written.
    pub fn open(
        dir: &Path,
        tool: &str,
        extension: &'static str,
        keep: Option<NonZeroUsize>,
    ) -> Result<Self> {
        temporary_in(dir).with_context(|| {
            format!(
                "cannot write in {}; choose another --output-dir",
                dir.display()
            )
        })?;
        let host = crate::target::host_name().unwrap_or_default();
        let host = host.replace(
            |c: char| !c.is_ascii_alphanumeric() && !".-".contains(c),
            "_",
        );
        Ok(Self {
            dir: dir.into(),
            prefix: format!("{tool}-{host}-"),
            extension,
            keep,
            written: VecDeque::new(),
        })
    }

    /// Names sort by time, and have no colon, which some file systems and `scp` take badly.
    fn path_at(&self, time: SystemTime) -> PathBuf {
        let time = humantime::format_rfc3339_millis(time)
            .to_string()
            .replace(['-', ':'], "");
        self.dir
            .join(format!("{}{time}{}", self.prefix, self.extension))
    }

    /// If it cannot be written here, it goes to the temporary directory.
    pub fn write_last(&mut self, render: &Render<'_>, time: SystemTime) -> Result<()> {
        self.write_report(render, time)
            .map_err(|failure| rescue(&failure, render))
    }

    pub fn write_report(&mut self, render: &Render<'_>, time: SystemTime) -> Result<()> {
        let path = self.write(render, time).map_err(|error| {
            let cause = error
                .downcast_ref::<std::io::Error>()
                .map_or(error.to_string(), |it| it.kind().to_string());
            anyhow!("cannot write in {}: {cause}", self.dir.display())
        })?;
        if let Some(keep) = self.keep {
            self.written.push_back(path);
            for old in self
                .written
                .drain(..self.written.len().saturating_sub(keep.get()))
            {
                // A collector may have moved it away.
                let _ = std::fs::remove_file(old);
            }
        }
        Ok(())
    }

    fn write(&self, render: &Render<'_>, mut time: SystemTime) -> Result<PathBuf> {
        let temporary = temporary_in(&self.dir)?;
        write_through(
            temporary.as_file(),
            is_compressed(self.extension.as_ref()),
            render,
        )?;
        temporary.as_file().sync_all()?;
        // Another trace on this host can report in the same millisecond.
        while self.path_at(time).exists() {
            time += Duration::from_millis(1);
        }
        temporary
            .persist_noclobber(self.path_at(time))
            .map_err(|failure| failure.error)?;
        Ok(self.path_at(time))
    }
}

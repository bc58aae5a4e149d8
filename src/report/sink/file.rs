//! A file or a pipe for reports and rows. An existing file is never harmed by a run that fails to
//! start.

use crate::log::Log;
use anyhow::{Context, Result, anyhow, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use std::fs::{File, OpenOptions, Permissions};
use std::io::{BufWriter, ErrorKind, IntoInnerError, IsTerminal, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use tempfile::TempPath;

/// Writes one report. It may be called again, if the first place fails.
pub type Render<'a> = Box<dyn Fn(&mut dyn Write) -> Result<()> + 'a>;

pub struct Sink {
    file: File,
    /// What messages call it.
    name: String,
    /// Set while `file` is a temporary one, which is until a report in it is whole.
    replacement: Option<Replacement>,
    /// Where a temporary file has been renamed to.
    replaced: Option<PathBuf>,
    /// Made by this run, and to be removed if tracing never starts.
    created: Option<PathBuf>,
    /// A regular file that is ours to empty.
    rewindable: bool,
    series: Series,
    compresses: bool,
    reports_written: u32,
    on_terminal: bool,
    /// Whether the reader of the pipe has gone.
    closed: bool,
    log: Log,
}

/// How the reports of one trace go together.
#[derive(Clone, Copy, PartialEq)]
pub enum Series {
    /// Each follows the one before.
    Appended,
    /// In a file, each takes the place of the one before.
    Replaced,
    /// The same, and each has all that the one before had.
    Repeated,
}

/// A temporary file, and the path that it will be renamed to.
struct Replacement {
    temporary: TempPath,
    destination: PathBuf,
}

pub(super) fn is_compressed(path: &Path) -> bool {
    path.to_string_lossy().to_lowercase().ends_with(".json.gz")
}

/// Readers of gzip take one such piece after another for a single text.
pub(super) fn write_through(
    file: &File,
    compresses: bool,
    render: impl Fn(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, file);
    if compresses {
        let mut zipped =
            BufWriter::with_capacity(1 << 16, GzEncoder::new(&mut out, Compression::default()));
        render(&mut zipped)?;
        zipped
            .into_inner()
            .map_err(IntoInnerError::into_error)?
            .finish()?;
    } else {
        render(&mut out)?;
    }
    Ok(out.flush()?)
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

impl Sink {
    /// Fails now if the path cannot be written. A stream is written in place, for `tail -f`.
    pub fn open(path: Option<&Path>, is_stream: bool, series: Series, log: &Log) -> Result<Self> {
        let file = File::from(
            std::io::stdout()
                .as_fd()
                .try_clone_to_owned()
                .context("cannot write to stdout")?,
        );
        let mut sink = Self {
            file,
            name: path.map_or("stdout".into(), |path| path.display().to_string()),
            replacement: None,
            replaced: None,
            created: None,
            rewindable: false,
            series,
            compresses: path.is_some_and(is_compressed),
            reports_written: 0,
            on_terminal: false,
            closed: false,
            log: log.clone(),
        };
        if let Some(path) = path {
            sink.open_file(path, is_stream).with_context(|| {
                format!(
                    "cannot write {}; choose another path with -o",
                    path.display()
                )
            })?;
        }
        sink.on_terminal = sink.file.is_terminal();
        Ok(sink)
    }

    fn open_file(&mut self, path: &Path, is_stream: bool) -> Result<()> {
        let existing = path.metadata().ok();
        // /dev/stdout and its like name a descriptor, whose file the shell has already prepared.
        let is_descriptor = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
            .iter()
            .any(|start| path.starts_with(start));
        self.rewindable =
            !is_descriptor && existing.as_ref().is_none_or(|metadata| metadata.is_file());
        self.file = OpenOptions::new()
            .write(true)
            .append(is_descriptor)
            .create(true)
            .truncate(false)
            .open(path)?;
        let real = path.canonicalize().unwrap_or(path.into());
        if existing.is_none() {
            self.created = Some(real.clone());
        }
        if self.rewindable && !is_stream {
            self.switch_to_temporary(real)?;
        }
        Ok(())
    }

    /// Writes to a file beside `destination` instead, so that the old contents last until a whole
    /// report replaces them. Where that cannot be done, the destination is written in place.
    fn switch_to_temporary(&mut self, destination: PathBuf) -> Result<()> {
        let metadata = self.file.metadata()?;
        let dir = destination.parent().unwrap_or(Path::new("."));
        let Ok(temporary) = tempfile::Builder::new().prefix(".memtap-").tempfile_in(dir) else {
            return Ok(());
        };
        // Nothing can be renamed over a file that is a mount of its own.
        let is_on_same_device = dir.metadata().is_ok_and(|dir| dir.dev() == metadata.dev());
        if !is_on_same_device {
            return Ok(());
        }
        let _ = std::os::unix::fs::fchown(&temporary, Some(metadata.uid()), Some(metadata.gid()));
        temporary
            .as_file()
            .set_permissions(Permissions::from_mode(metadata.mode() & 0o777))?;
        if let Some(created) = self.created.take() {
            std::fs::remove_file(created)?;
        }
        let (file, temporary) = temporary.into_parts();
        self.file = file;
        self.replacement = Some(Replacement {
            temporary,
            destination,
        });
        Ok(())
    }

    /// Tracing has started, so a new file is kept from now on, and one that is written in place is
    /// emptied.
    pub fn go_live(&mut self) -> Result<()> {
        self.created = None;
        self.empty()
            .with_context(|| format!("cannot write {}", self.name))
    }

    fn empty(&mut self) -> std::io::Result<()> {
        if self.rewindable {
            self.file.set_len(0)?;
            self.file.rewind()?;
        }
        Ok(())
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    pub fn write_rows(&mut self, rows: &[u8]) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        self.write(|out| Ok(out.write_all(rows)?))
            .map_err(|error| anyhow!("cannot write {}: {error}", self.name))
    }

    /// For a report that no other will follow. If it cannot be written here, it goes to the
    /// temporary directory.
    pub fn write_last(&mut self, render: &Render<'_>) -> Result<()> {
        self.write_report(render)
            .map_err(|failure| rescue(&failure, render))
    }

    /// If it fails, a file is left as it was, where that can be done.
    pub fn write_report(&mut self, render: &Render<'_>) -> Result<()> {
        self.try_report(render)
            .map_err(|error| anyhow!("cannot write {}: {error:#}", self.name))
    }

    fn try_report(&mut self, render: &Render<'_>) -> Result<()> {
        if self.reports_written > 0 && self.series != Series::Appended {
            self.make_way()?;
        }
        self.reports_written += 1;
        let length = if self.rewindable {
            Some(self.file.stream_position()?)
        } else {
            None
        };
        let written = self.write(render).and_then(|()| self.finish_replacing());
        if let (Err(_), Some(length)) = (&written, length) {
            let _ = self
                .file
                .set_len(length)
                .and_then(|()| self.file.seek(SeekFrom::Start(length)));
        }
        written
    }

    /// For a report that takes the place of the one before. A server may be reading that one just
    /// now.
    fn make_way(&mut self) -> Result<()> {
        if let (None, Some(destination)) = (&self.replacement, self.replaced.clone()) {
            self.switch_to_temporary(destination)?;
            // The file that is open may have been removed with its folder, and then nobody would
            // see the report.
            ensure!(
                self.replacement.is_some(),
                "no new file can be made in its folder"
            );
        }
        if self.series == Series::Repeated
            && self.reports_written == 1
            && !self.rewindable
            && !self.on_terminal
        {
            let name = &self.name;
            self.log.print_warning(&format!(
                "each report to {name} repeats the last, so do not add them up; with -o FILE it \
                 replaces it"
            ));
        }
        Ok(self.empty()?)
    }

    fn finish_replacing(&mut self) -> Result<()> {
        if self.replacement.is_some() {
            self.file.sync_all()?;
        }
        if let Some(Replacement {
            temporary,
            destination,
        }) = self.replacement.take()
        {
            self.replaced = Some(destination.clone());
            temporary.persist(destination)?;
        }
        Ok(())
    }

    /// A reader that has gone, as `head` does, ends the trace and is no failure.
    fn write(&mut self, render: impl Fn(&mut dyn Write) -> Result<()>) -> Result<()> {
        if self.closed {
            return Ok(());
        }
        if self.on_terminal {
            self.log.clear_status();
        }
        match write_through(&self.file, self.compresses, render) {
            Err(error) if is_closed_pipe(&error) => {
                self.closed = true;
                self.log
                    .say(&format!("the reader of {} has gone; stopping", self.name));
                Ok(())
            }
            result => result,
        }
    }
}

/// Saves a report that could not be written, and says where.
pub(super) fn rescue(failure: &anyhow::Error, render: &Render<'_>) -> anyhow::Error {
    match save_in_temp_dir(render) {
        Ok(path) => anyhow!("{failure}; the report is in {} instead", path.display()),
        Err(_) => anyhow!("{failure}; make room, or choose another place with -o"),
    }
}

fn save_in_temp_dir(render: &Render<'_>) -> Result<PathBuf> {
    let mut out = BufWriter::new(
        tempfile::Builder::new()
            .prefix("memtap-report-")
            .tempfile()?,
    );
    render(&mut out)?;
    let (_file, path) = out.into_inner()?.keep()?;
    Ok(path)
}

impl Drop for Sink {
    fn drop(&mut self) {
        if let Some(path) = &self.created {
            let _ = std::fs::remove_file(path);
        }
    }
}

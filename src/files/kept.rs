//! A file of a target's, whose file system may fall silent at any time.

use super::answers::{self, check, leave_closing_to_child};
use std::fs::{File, Metadata};
use std::io::{Error, ErrorKind, Read, Result, Seek, SeekFrom};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;

/// A larger read could take long on a file system that does answer.
const LARGEST_REQUEST: usize = 1 << 20;

/// Its own methods fail with `ErrorKind::TimedOut` where those of a `File` would wait for ever.
pub struct KeptFile {
    /// None only while it is dropped.
    file: Option<File>,
    has_server: bool,
}

impl From<File> for KeptFile {
    fn from(file: File) -> Self {
        Self {
            has_server: check(&file).unwrap_or(true),
            file: Some(file),
        }
    }
}

impl KeptFile {
    pub fn into_plain(mut self) -> File {
        self.file.take().expect("it is open until it is dropped")
    }

    /// See `apart::ask` for what `request` may do.
    pub(super) fn ask<T: 'static>(&self, mut request: impl FnMut(&File) -> Result<T>) -> Result<T> {
        if self.has_server {
            answers::ask_about(self, (), |()| request(self))?.0
        } else {
            request(self)
        }
    }

    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self {
            file: Some((**self).try_clone()?),
            has_server: self.has_server,
        })
    }

    pub fn metadata(&self) -> Result<Metadata> {
        self.ask(File::metadata)
    }

    fn read_with(
        &self,
        bytes: &mut [u8],
        read: impl Fn(&File, &mut [u8]) -> Result<usize>,
    ) -> Result<usize> {
        if !self.has_server {
            return read(self, bytes);
        }
        let buffer = vec![0; bytes.len().min(LARGEST_REQUEST)];
        let (count, buffer) = answers::ask_about(self, buffer, |buffer| read(self, buffer))?;
        let count = count?;
        bytes[..count].copy_from_slice(&buffer[..count]);
        Ok(count)
    }
}

impl FileExt for KeptFile {
    fn read_at(&self, bytes: &mut [u8], offset: u64) -> Result<usize> {
        self.read_with(bytes, |file, bytes| file.read_at(bytes, offset))
    }

    fn write_at(&self, _bytes: &[u8], _offset: u64) -> Result<usize> {
        Err(Error::from(ErrorKind::Unsupported))
    }
}

impl std::ops::Deref for KeptFile {
    type Target = File;

    fn deref(&self) -> &File {
        self.file.as_ref().expect("it is open until it is dropped")
    }
}

impl Read for &KeptFile {
    fn read(&mut self, bytes: &mut [u8]) -> Result<usize> {
        self.read_with(bytes, |mut file, bytes| file.read(bytes))
    }
}

impl Seek for &KeptFile {
    fn seek(&mut self, place: SeekFrom) -> Result<u64> {
        match place {
            // Only the server knows where that is.
            SeekFrom::End(_) => self.ask(|mut file| file.seek(place)),
            _ => (&***self).seek(place),
        }
    }
}

impl Drop for KeptFile {
    fn drop(&mut self) {
        // To close a file is a request too.
        let Some(file) = self.file.take().filter(|_| self.has_server) else {
            return;
        };
        let descriptor = file.as_raw_fd();
        // SAFETY: it is ours, and is forgotten below.
        let close = |_: &mut ()| unsafe { libc::close(descriptor) };
        if answers::ask_about(&file, (), close).is_err() {
            leave_closing_to_child();
        }
        let _ = file.into_raw_fd();
    }
}

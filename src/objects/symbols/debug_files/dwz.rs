//! The link from a debug file to the supplement into which dwz has moved what several such files
//! have in common.

use crate::objects::elf::{Image, section};
use gimli::{EndianSlice, LittleEndian, Reader};
use std::ffi::OsStr;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

// The link comes from the target, so it must not decide how much work we do.
const MOST_PARTS: usize = 64;
const LONGEST_ID: usize = 64;

pub struct Link {
    /// Absolute, or relative to the directory that the debug file is really in.
    pub path: PathBuf,
    /// The supplement's build ID, or the checksum that stands for one in DWARF 5.
    pub id: Vec<u8>,
}

impl Link {
    fn new(path: &[u8], id: &[u8]) -> Self {
        Self {
            path: OsStr::from_bytes(path).into(),
            id: id.into(),
        }
    }

    pub fn of(debug: &Image) -> Option<Self> {
        let gnu = debug.read(|elf| {
            Ok(object::Object::gnu_debugaltlink(elf)?.map(|(path, id)| Self::new(path, id)))
        });
        let link = gnu.ok()?.or_else(|| dwarf_5_link(debug, false))?;
        (1..=LONGEST_ID).contains(&link.id.len()).then_some(link)
    }

    pub fn leads_to(&self, candidate: &Image) -> bool {
        candidate.build_id == self.id
            || dwarf_5_link(candidate, true).is_some_and(|own| own.id == self.id)
    }

    /// The paths to try under each root: the whole one, and then with more and more of its start
    /// left off.
    ///
    /// A tree of debug files is often not where it was made for: it is in a container, or a package
    /// was unpacked under `--debug-dir`. Only the end of the path is still right then. The ID tells
    /// a wrong file from the right one.
    pub fn places(&self, debug: &Image) -> Vec<PathBuf> {
        // The kernel's name for the open file has no symbolic links, such as those in `.build-id`.
        let real = std::fs::read_link(format!("/proc/self/fd/{}", debug.file.as_raw_fd()))
            .unwrap_or_default();
        let whole = real.parent().unwrap_or(Path::new("/")).join(&self.path);
        let mut parts = Vec::new();
        for part in whole.components().take(MOST_PARTS) {
            match part {
                Component::Normal(name) => parts.push(name),
                Component::ParentDir => drop(parts.pop()),
                _ => {}
            }
        }
        let mut places: Vec<PathBuf> = (0..parts.len())
            .map(|start| parts[start..].iter().collect())
            .collect();
        places.extend(parts.last().map(|name| Path::new(".dwz").join(name)));
        places
    }
}

/// `dwz -5` writes `.debug_sup` into both files, with a flag that says which of them is the
/// supplement.
fn dwarf_5_link(image: &Image, in_supplement: bool) -> Option<Link> {
    let link = image.read(|elf| {
        let Some((_, data)) = section(elf, ".debug_sup")? else {
            return Ok(None);
        };
        let mut data = EndianSlice::new(&data, LittleEndian);
        let _version = data.read_u16()?;
        let is_supplement = data.read_u8()? != 0;
        let path = data.read_null_terminated_slice()?;
        let length = data.read_uleb128()?;
        let checksum = data.split(length as usize)?;
        Ok((is_supplement == in_supplement).then(|| Link::new(&path, &checksum)))
    });
    link.ok()?
}

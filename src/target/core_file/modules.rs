//! Finds the program and the libraries of a core's process.
//!
//! A core has the first page of each, and in that its program headers and its build id. A file on
//! disk is used only if it agrees with those.

use super::headers::permissions;
use crate::files::{KeptFile, Root, open_kept};
use crate::text::hex;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, elf};
use procfs::process::MMPermissions;
use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// So much of its start is in a core, whatever the size of a page.
pub const HEAD_BYTES: usize = 4096;

/// A part of an ELF file that is loaded.
#[derive(PartialEq)]
struct Load {
    /// As the file was linked, in whole pages.
    addresses: Range<u64>,
    file_bytes: u64,
    permissions: MMPermissions,
}

/// What the start of an ELF file says.
pub struct Head {
    bytes: Vec<u8>,
    loads: Vec<Load>,
    pub build_id: Option<Vec<u8>>,
}

impl Head {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let page_size = procfs::page_size();
        let header = elf::FileHeader64::<LE>::parse(bytes).ok()?;
        let headers = header.program_headers(LE, bytes).ok()?;
        let mut loads = Vec::new();
        for load in headers.iter().filter(|it| it.p_type(LE) == elf::PT_LOAD) {
            let start = load.p_vaddr(LE);
            let end = start.checked_add(load.p_memsz(LE))?;
            loads.push(Load {
                addresses: start - start % page_size..end.checked_next_multiple_of(page_size)?,
                file_bytes: load.p_filesz(LE),
                permissions: permissions(load.p_flags(LE)),
            });
        }
        let notes = headers.iter().filter_map(|it| it.notes(LE, bytes).ok()?);
        let build_id = notes
            .flatten()
            .flatten()
            .find(|note| note.name() == b"GNU" && note.n_type(LE) == elf::NT_GNU_BUILD_ID);
        (!loads.is_empty()).then(|| Self {
            bytes: bytes.to_vec(),
            loads,
            build_id: build_id.map(|note| note.desc().to_vec()),
        })
    }

    /// From its first page to the end of its zeroed data.
    pub fn length(&self) -> u64 {
        let end = self.loads.iter().map(|it| it.addresses.end).max();
        end.unwrap_or(0) - self.loads[0].addresses.start
    }

    /// Those of the page that is this far from its first.
    pub fn permissions_at(&self, distance: u64) -> MMPermissions {
        let address = self.loads[0].addresses.start.saturating_add(distance);
        let load = self
            .loads
            .iter()
            .rfind(|it| it.addresses.contains(&address));
        load.map_or(MMPermissions::NONE, |it| it.permissions)
    }

    /// A copy that is not stripped will do. A separate debug file will not, though it has the id,
    /// since it has nothing to load.
    fn is_of(&self, file: &File) -> bool {
        let mut bytes = [0; HEAD_BYTES];
        let other = file
            .read_at(&mut bytes, 0)
            .ok()
            .and_then(|_| Self::parse(&bytes));
        other.is_some_and(|other| match self.build_id {
            Some(_) => other.build_id == self.build_id && other.loads == self.loads,
            None => other.bytes == self.bytes,
        })
    }
}

/// Where to look.
pub struct Places {
    /// Each stands for `/`.
    roots: Vec<Root>,
    /// These may have a file under its name alone, or under its build id, too.
    dirs: Vec<Root>,
}

impl Places {
    pub fn new(core: &Path, sysroot: Option<&Path>, debug_dirs: &[PathBuf]) -> Self {
        let roots = sysroot.into_iter().chain([Path::new("/")]);
        let roots: Vec<&Path> = roots.collect();
        let mut dirs: Vec<PathBuf> = sysroot.into_iter().map(PathBuf::from).collect();
        dirs.extend_from_slice(debug_dirs);
        dirs.extend(
            std::path::absolute(core)
                .ok()
                .and_then(|it| Some(it.parent()?.into())),
        );
        for root in &roots {
            dirs.extend(["usr/lib", "usr/lib/debug"].map(|dir| root.join(dir)));
        }
        Self {
            roots: roots.iter().filter_map(|it| Root::at(it).ok()).collect(),
            dirs: dirs.iter().filter_map(|it| Root::at(it).ok()).collect(),
        }
    }

    pub fn find(&self, path: &[u8], head: &Head) -> Option<File> {
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
        let path = Path::new(OsStr::from_bytes(path));
        let mut names = vec![path.into(), PathBuf::from(path.file_name()?)];
        if let Some((first, rest)) = head.build_id.as_ref().and_then(|id| id.split_first()) {
            let by_id = format!(".build-id/{first:02x}/{}", hex(rest));
            names.extend([format!("{by_id}.debug").into(), by_id.into()]);
        }
        let in_roots = self.roots.iter().map(|root| root.open(path));
        let in_dirs = self
            .dirs
            .iter()
            .flat_map(|dir| names.iter().map(|name| dir.open(name)));
        in_roots
            .chain(in_dirs)
            .flatten()
            .map(KeptFile::into_plain)
            .find(|file| head.is_of(file))
    }
}

/// The same file, with a position of its own.
pub fn reopened(file: &File) -> Option<KeptFile> {
    use std::os::fd::AsRawFd;
    open_kept(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}

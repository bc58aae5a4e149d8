//! The paths of the files that a walk finds. Each directory is looked up once.

use super::Mounts;
use crate::bpf::walks::{Device, FileSystem, Inode, Walker};
use crate::text::from_bytes;
use anyhow::Result;
use foldhash::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// A path of `PATH_MAX` bytes has no more directories than this.
const MOST_LEVELS: usize = 2048;

#[derive(Clone)]
pub struct Directory {
    /// From the top of its file system. None if it went while it was looked up.
    pub inside: Option<Rc<Path>>,
    /// Where the mounts show it, if they do.
    pub shown: Option<Rc<str>>,
}

pub struct Paths<'a> {
    walker: &'a Walker,
    mounts: Mounts,
    /// By their dentries' addresses.
    directories: HashMap<u64, Directory>,
}

pub fn text_of(path: &Path) -> String {
    from_bytes(path.as_os_str().as_bytes())
}

pub fn in_directory(directory: &str, name: &[u8]) -> String {
    let directory = directory.strip_suffix('/').unwrap_or(directory);
    match str::from_utf8(name) {
        Ok(name) => [directory, "/", name].concat(),
        Err(_) => [directory, "/", &from_bytes(name)].concat(),
    }
}

/// For a path in a file system that is not mounted where it could be seen.
pub fn on_device(device: Device, path: &Path) -> String {
    format!("[device {device}]{}", text_of(path))
}

impl<'a> Paths<'a> {
    pub fn new(walker: &'a Walker, mounts: Mounts) -> Self {
        Self {
            walker,
            mounts,
            directories: HashMap::default(),
        }
    }

    pub fn mounts(&self) -> &Mounts {
        &self.mounts
    }

    pub fn directory(&mut self, system: &FileSystem, dentry: u64) -> Result<Directory> {
        let mut unknown = Vec::new();
        let mut next = dentry;
        let mut directory = loop {
            if let Some(known) = self.directories.get(&next) {
                break known.clone();
            }
            let mut found = None;
            self.walker.dentry(system, next, |it| {
                found = Some((it.parent(), PathBuf::from(OsStr::from_bytes(it.name))));
                Ok(())
            })?;
            match found.filter(|_| unknown.len() < MOST_LEVELS) {
                Some((Some(parent), name)) => {
                    unknown.push((next, name));
                    next = parent;
                }
                Some((None, _)) => break self.remember(system, next, Some("/".into())),
                None => break self.remember(system, next, None),
            }
        };
        for (dentry, name) in unknown.into_iter().rev() {
            let inside = directory.inside.map(|parent| parent.join(name));
            directory = self.remember(system, dentry, inside);
        }
        Ok(directory)
    }

    fn remember(&mut self, system: &FileSystem, dentry: u64, inside: Option<PathBuf>) -> Directory {
        let shown = inside.as_ref();
        let shown = shown.and_then(|path| self.mounts.locate(system.device, path));
        let directory = Directory {
            inside: inside.map(Rc::from),
            shown: shown.map(|path| text_of(&path).into()),
        };
        self.directories.insert(dentry, directory.clone());
        directory
    }

    /// `inside` is from the top of the file system.
    pub fn show(&self, system: &FileSystem, inside: &Path) -> String {
        match self.mounts.locate(system.device, inside) {
            Some(path) => text_of(&path),
            None => on_device(system.device, inside),
        }
    }

    /// None unless the mounts show one of its names.
    pub fn mounted(&mut self, system: &FileSystem, inode: &Inode<'_>) -> Result<Option<String>> {
        /// No file system allows more hard links.
        const MOST_LINKS: usize = 65536;
        let mut path = self.of_link(system, inode)?;
        let mut next = inode.next_link();
        for _ in 0..MOST_LINKS {
            let Some(link) = next.take().filter(|_| path.is_none()) else {
                break;
            };
            self.walker.dentry(system, link, |link| {
                if link.address() == inode.address() {
                    path = self.of_link(system, &link)?;
                    next = link.next_link();
                }
                Ok(())
            })?;
        }
        Ok(path)
    }

    fn of_link(&mut self, system: &FileSystem, link: &Inode<'_>) -> Result<Option<String>> {
        let Some(parent) = link.parent() else {
            return Ok(None);
        };
        let shown = self.directory(system, parent)?.shown;
        Ok(shown.map(|directory| in_directory(&directory, link.name)))
    }

    /// Its path, or else the best that can be said of it.
    pub fn of(&mut self, system: &FileSystem, inode: &Inode<'_>) -> Result<String> {
        if let Some(path) = self.mounted(system, inode)? {
            return Ok(path);
        }
        if let Some(device) = inode.block_device() {
            return Ok(format!("[block device {device}]"));
        }
        let name = OsStr::from_bytes(inode.name);
        let parent = inode.parent().map(|it| self.directory(system, it));
        Ok(match parent.transpose()?.map(|it| it.inside) {
            Some(Some(inside)) => self.show(system, &inside.join(name)),
            // `/proc` shows a memfd and its like in this way.
            None if inode.has_name() && name != "/" => in_directory("", inode.name),
            _ => format!("[inode {} on device {}]", inode.number(), system.device),
        })
    }
}

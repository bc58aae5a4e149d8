//! Finds the debug information that distributions ship apart from the code.

mod dwz;

use super::debuginfod::{Debuginfod, Wanted};
use crate::files::{KeptFile, Root};
use crate::log::Log;
use crate::objects::Object;
use crate::objects::elf::{Image, section};
use crate::text::{from_bytes, hex};
use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

const SYSTEM_DIR: &str = "/usr/lib/debug";

pub struct DebugFiles {
    /// Each is searched as a root of its own, so a path from the target cannot leave it.
    dirs: Vec<Root>,
    /// Set up at the first download, so that a run which needs none touches no cache and starts no
    /// threads.
    debuginfod: OnceLock<Option<Debuginfod>>,
    hurry: Arc<AtomicBool>,
    log: Log,
}

impl DebugFiles {
    pub fn new(dirs: &[PathBuf], log: Log) -> Self {
        let dirs = dirs
            .iter()
            .map(PathBuf::as_path)
            .chain([Path::new(SYSTEM_DIR)])
            .filter_map(|dir| Root::at(dir).ok());
        Self {
            dirs: dirs.collect(),
            debuginfod: OnceLock::new(),
            hurry: Arc::default(),
            log,
        }
    }

    /// Once the flag is set, the wait for a server is given up.
    pub fn hurried_by(self, hurry: Arc<AtomicBool>) -> Self {
        Self { hurry, ..self }
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    /// The files at `path` in our debug directories, and then in the target's.
    fn in_debug_dirs<'a>(
        &'a self,
        object: &'a Object,
        path: PathBuf,
    ) -> impl Iterator<Item = KeptFile> + 'a {
        let path_in_target = Path::new(SYSTEM_DIR).join(path.strip_prefix("/").unwrap_or(&path));
        let ours = self.dirs.iter().filter_map(move |dir| dir.open(&path).ok());
        let targets =
            std::iter::once_with(move || open_in_target(object, &path_in_target)).flatten();
        ours.chain(targets)
    }

    fn by_build_id(&self, object: &Object, image: &Image) -> Option<Image> {
        self.in_debug_dirs(object, path_of_id(&image.build_id)?)
            .filter_map(|file| Image::open(file, image.budget).ok())
            .find(|found| found.build_id == image.build_id)
    }

    fn download(
        &mut self,
        id: &[u8],
        budget: u64,
        is_right: &dyn Fn(&Image) -> bool,
    ) -> Option<Image> {
        if id.is_empty() {
            return None;
        }
        self.debuginfod
            .get_or_init(|| Debuginfod::from_environment(&self.log));
        let hurry = || self.hurry.load(Ordering::Relaxed);
        self.debuginfod.get_mut()?.as_mut()?.fetch(&Wanted {
            build_id: &hex(id),
            budget,
            is_right,
            hurry: &hurry,
        })
    }

    /// Looks for the file that `.gnu_debuglink` names: beside the object, and then in the debug
    /// directories.
    fn by_debug_link(&self, object: &Object, image: &Image) -> Option<Image> {
        let link = image.debug_link.as_ref()?;
        // The link is a bare file name. One with a slash could lead anywhere.
        if link.name.contains(&b'/') {
            return None;
        }
        let name = Path::new(OsStr::from_bytes(&link.name));
        let dir = Path::new(OsStr::from_bytes(&object.path)).parent()?;
        let beside = [dir.join(name), dir.join(".debug").join(name)];
        let candidates = beside
            .iter()
            .filter_map(|path| open_in_target(object, path))
            .chain(self.in_debug_dirs(object, dir.join(name)))
            .chain(self.in_debug_dirs(object, name.into()));
        candidates
            .filter_map(|file| Image::open(file, image.budget).ok())
            .find(|found| is_debug_file_of(found, image, link.checksum))
    }

    /// The same as `find`, but it asks no server, so it is quick enough for a process that is
    /// waiting.
    pub fn find_on_disk(&self, object: &Object, image: &Image) -> Option<Image> {
        self.by_build_id(object, image)
            .or_else(|| self.by_debug_link(object, image))
            .or_else(|| mini_debug_info(image))
    }

    /// The separate debug file of an object that has no DWARF of its own.
    pub fn find(&mut self, object: &Object, image: &Image) -> Option<Image> {
        if has_dwarf(image) {
            return None;
        }
        self.by_build_id(object, image)
            .or_else(|| self.by_debug_link(object, image))
            .or_else(|| {
                self.download(&image.build_id, image.budget, &|found| {
                    found.build_id == image.build_id
                })
            })
            .or_else(|| mini_debug_info(image))
    }

    /// For an object of which only the path and the build ID are known. A copy of it that was not
    /// stripped will do too.
    pub fn find_by_id(&mut self, object: &Object, id: &[u8], budget: u64) -> Option<Image> {
        let path = Path::new(OsStr::from_bytes(&object.path));
        let names = [path, Path::new(path.file_name()?)].map(|path| {
            let mut with_ending = path.as_os_str().to_owned();
            with_ending.push(".debug");
            [with_ending.into(), path.into()]
        });
        let is_right = |found: &Image| found.build_id == id;
        let on_disk = path_of_id(id)
            .into_iter()
            .chain(names.into_iter().flatten());
        let on_disk = on_disk.flat_map(|path| self.in_debug_dirs(object, path));
        let best = on_disk
            .filter_map(|file| Image::open(file, budget).ok())
            .filter(is_right)
            .max_by_key(has_dwarf);
        match best {
            Some(found) if has_dwarf(&found) => Some(found),
            without_lines => self.download(id, budget, &is_right).or(without_lines),
        }
    }

    /// The file into which dwz has moved what several debug files have in common.
    pub fn supplement(&mut self, object: &Object, debug: &Image) -> Option<Image> {
        // Stripping a file leaves the link in it, though nothing refers to the supplement any more.
        if !has_dwarf(debug) {
            return None;
        }
        let link = dwz::Link::of(debug)?;
        let found = self
            .supplement_on_disk(object, debug, &link)
            .or_else(|| self.download(&link.id, debug.budget, &|found| link.leads_to(found)));
        if found.is_none() {
            self.log.warn(format!(
                "lines and inlined calls of {} may be missing, because part of its debug \
                 information is in {}, which was not found; put that file in a --debug-dir",
                from_bytes(&object.path),
                link.path.display()
            ));
        }
        found
    }

    fn supplement_on_disk(
        &self,
        object: &Object,
        debug: &Image,
        link: &dwz::Link,
    ) -> Option<Image> {
        let places = path_of_id(&link.id).into_iter().chain(link.places(debug));
        places
            .flat_map(|path| {
                open_in_target(object, &path)
                    .into_iter()
                    .chain(self.in_debug_dirs(object, path))
            })
            .filter_map(|file| Image::open(file, debug.budget).ok())
            .find(|found| link.leads_to(found))
    }
}

/// Where a debug directory keeps the file that has this build ID.
fn path_of_id(id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_first()?;
    Some(format!(".build-id/{first:02x}/{}.debug", hex(rest)).into())
}

/// Opens a path as the process that mapped the object sees it.
fn open_in_target(object: &Object, path: &Path) -> Option<KeptFile> {
    object.root.as_ref()?.open(path).ok()
}

fn is_debug_file_of(candidate: &Image, image: &Image, checksum: u32) -> bool {
    if image.build_id.is_empty() {
        return checksum_of(candidate) == Some(checksum);
    }
    // The link can have the object's own name, and then the first candidate is the object itself,
    // which adds nothing.
    candidate.build_id == image.build_id
        && (candidate.symbols.bytes() > image.symbols.bytes() || has_dwarf(candidate))
}

fn has_dwarf(image: &Image) -> bool {
    image
        .read(|elf| Ok(object::Object::has_debug_symbols(elf)))
        .unwrap_or(false)
}

fn checksum_of(image: &Image) -> Option<u32> {
    (&image.file).rewind().ok()?;
    let mut reader = flate2::CrcReader::new((&image.file).take(4 * image.budget));
    std::io::copy(&mut reader, &mut std::io::sink()).ok()?;
    Some(reader.crc().sum())
}

/// Fedora and RHEL keep the local symbols in a small compressed ELF file inside the real one.
fn mini_debug_info(image: &Image) -> Option<Image> {
    let packed = image
        .read(|elf| Ok(section(elf, ".gnu_debugdata")?.map(|(_, data)| data.into_owned())))
        .ok()??;
    let mut unpacked = Vec::new();
    let limit = image.budget.min(64 << 20);
    let decoder = lzma_rust2::XzReader::new(&packed[..], false);
    decoder.take(limit).read_to_end(&mut unpacked).ok()?;
    Image::from_bytes(&unpacked, image.budget).ok()
}

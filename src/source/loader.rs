//! Opens the files that hold the targets' code, each once and while it still can be, and loads
//! their unwind tables into the kernel. Lets go of both once nothing uses them.

use crate::bpf::{CodeFile, FileKey, Program, Tables};
use crate::files::{KeptFile, Root, open_kept};
use crate::log::Log;
use crate::model::{FileId, Region, SeenFile};
use crate::objects::allocators::{Plan, Policy};
use crate::objects::elf::Image;
use crate::objects::symbols::DebugFiles;
use crate::objects::unwind::Table;
use crate::objects::{Object, Objects};
use crate::runtimes;
use crate::target::ptracer::Busy;
use crate::target::{self, MapUse, Mapping, open_mapped, proc_path};
use crate::text::from_bytes;
use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// A file that nothing uses is kept this long, and this many are, since programs are run again and
/// again.
const IDLE_TIME: Duration = Duration::from_secs(10);
const MOST_IDLE: usize = 128;

pub struct Loader {
    pub objects: Objects,
    /// For each of the objects that is a file.
    uses: HashMap<FileId, Use>,
    tables: Tables,
    /// Copies of the stubs that the tool may not open, by the inodes of those.
    stand_ins: HashMap<u64, Weak<File>>,
    /// None if no allocator is probed.
    policy: Option<(Policy, DebugFiles)>,
    busy: Busy,
    log: Log,
    budget: u64,
    bytes_used: u64,
}

struct Use {
    key: FileKey,
    last: Instant,
    /// BPF no longer gives out its number.
    is_withdrawn: bool,
}

/// A file that is about to be loaded.
struct Found {
    region: Region,
    key: FileKey,
    path: Vec<u8>,
    root: Option<Arc<Root>>,
}

/// A path that `/proc` shows, as the process itself would spell it.
fn path_in_root(tid: i32, path: &[u8]) -> Vec<u8> {
    let top = std::fs::read_link(proc_path(tid, "root")).unwrap_or_default();
    path.strip_prefix(top.as_os_str().as_bytes())
        .filter(|rest| rest.starts_with(b"/"))
        .unwrap_or(path)
        .to_vec()
}

fn is_deleted(object: &Object) -> bool {
    object.image.as_ref().is_some_and(|image| {
        image
            .file
            .metadata()
            .is_ok_and(|metadata| metadata.nlink() == 0)
    })
}

fn own_vdso() -> Result<Vec<u8>> {
    let own = target::mappings(std::process::id() as i32)?;
    let range = own
        .into_iter()
        .find(|mapping| mapping.path == b"[vdso]")
        .context("it is not mapped")?
        .range;
    // SAFETY: the vDSO stays mapped and readable for the life of the process.
    Ok(unsafe {
        std::slice::from_raw_parts(range.start as *const u8, (range.end - range.start) as usize)
    }
    .to_vec())
}

impl Loader {
    pub fn new(
        program: &Program,
        policy: Option<Policy>,
        budget: u64,
        busy: Busy,
        log: &Log,
    ) -> Result<Self> {
        let tables = Tables::of(program)?;
        let policy = policy.map(|policy| {
            let debug_files = DebugFiles::new(&policy.debug_dirs, log.clone());
            (policy, debug_files)
        });
        let mut loader = Self {
            objects: Objects::default(),
            uses: HashMap::default(),
            tables,
            stand_ins: HashMap::default(),
            policy,
            busy,
            log: log.clone(),
            budget,
            bytes_used: 0,
        };
        // Every 64-bit process has the same one.
        if let Ok(image) = own_vdso().and_then(|bytes| Image::from_bytes(&bytes, budget)) {
            let vdso = Found {
                region: Region::Vdso,
                key: FileKey::VDSO,
                path: b"[vdso]".into(),
                root: None,
            };
            loader.load(vdso, image.file.try_clone().map_err(Into::into));
        }
        Ok(loader)
    }

    /// For a file that BPF met first. Its process may be gone.
    pub fn add_reported(&mut self, seen: &SeenFile, code: &CodeFile, root: Option<Arc<Root>>) {
        let region = Region::File(seen.id);
        if self.objects.contains_key(&region) {
            return;
        }
        // The stub's file is mapped before it is written, and is then another file to us.
        if code.key.is_empty() {
            self.keep(region, code.key, Arc::default());
            return;
        }
        // Whatever a path leads to, only the very file that the process had mapped is read.
        let is_it = |file: &KeptFile| FileKey::of(file).is_ok_and(|key| key == code.key);
        let mapped = target::live_thread(code.pid, 0).map(|tid| {
            target::check_map_lock(tid, MapUse::Read).and_then(|()| open_mapped(tid, &code.range))
        });
        let in_its_root = || {
            root.as_ref()?
                .open(OsStr::from_bytes(&seen.path_in_root))
                .ok()
        };
        let in_ours = || Root::at("/").ok()?.open(OsStr::from_bytes(&seen.path)).ok();
        let as_program = || open_kept(proc_path(target::live_thread(code.pid, 0)?, "exe")).ok();
        // BPF does not know where a file is being mapped unless the address is fixed.
        let by_search = || {
            let tid = target::live_thread(code.pid, 0)?;
            let mapping = target::mappings(tid)
                .ok()?
                .into_iter()
                .find(|it| it.inode as u32 == seen.inode as u32)?;
            open_mapped(tid, &mapping.range).ok()
        };
        let ways: [&dyn Fn() -> Option<KeptFile>; 4] =
            [&in_its_root, &in_ours, &as_program, &by_search];
        let file = match mapped {
            // Its path would lead to the same wait.
            Some(Err(error)) if error.kind() == ErrorKind::TimedOut => Err(error.into()),
            Some(Ok(file)) if is_it(&file) => Ok(file),
            _ => ways
                .iter()
                .find_map(|open| open().filter(is_it))
                .context("it was gone or replaced before it could be opened"),
        };
        self.load(
            Found {
                region,
                key: code.key,
                path: seen.path_in_root.clone(),
                root,
            },
            file,
        );
    }

    /// For a mapping of a live process. Also returns that process's own copy of the file.
    pub fn add_mapped(
        &mut self,
        tid: i32,
        mapping: &Mapping,
        root: Option<Arc<Root>>,
    ) -> Result<(Arc<Object>, KeptFile)> {
        let path = || path_in_root(tid, &mapping.path);
        let by_path = || root.as_ref()?.open(OsStr::from_bytes(&path())).ok();
        let is_it = |file: &KeptFile| {
            file.metadata()
                .is_ok_and(|metadata| metadata.ino() as u32 == mapping.inode as u32)
        };
        // A program that has been upgraded has no path.
        let as_program = || open_kept(proc_path(tid, "exe")).ok().filter(is_it);
        let stand_in = || {
            let file = self
                .stand_ins
                .get(&mapping.inode)
                .filter(|_| mapping.is_stub())?;
            Some(file.upgrade()?.try_clone().ok()?.into())
        };
        // Another library may have taken the range since it was listed. But on some file systems,
        // a file has another number than its mapping.
        let is_still_there = || {
            let is_same = |it: &Mapping| (&it.range, it.inode) == (&mapping.range, mapping.inode);
            target::mappings(tid).is_ok_and(|now| now.iter().any(is_same))
        };
        let opened = match open_mapped(tid, &mapping.range) {
            Ok(file) if !is_it(&file) && !is_still_there() => Err(ErrorKind::NotFound.into()),
            opened => opened,
        };
        let file = match opened {
            Err(error) if error.kind() != ErrorKind::TimedOut => stand_in()
                .or_else(|| by_path().filter(is_it))
                .or_else(as_program)
                .ok_or(error),
            opened => opened,
        }?;
        Ok((self.add(&file, path, root)?, file))
    }

    /// Makes a file that is read in the place of the stub's own, for as long as it is kept.
    pub fn stand_in_for(&mut self, stub: &Mapping, content: &[u8]) -> Result<Arc<File>> {
        let mut file = File::from(memfd_create("memtap", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(content)?;
        let file = Arc::new(file);
        self.stand_ins.retain(|_, file| file.strong_count() > 0);
        self.stand_ins.insert(stub.inode, Arc::downgrade(&file));
        Ok(file)
    }

    /// The program that a live process runs.
    pub fn add_program(&mut self, tid: i32, root: Option<Arc<Root>>) -> Result<Arc<Object>> {
        let link = proc_path(tid, "exe");
        let path = std::fs::read_link(&link)?;
        self.add(
            &open_kept(link)?,
            || path_in_root(tid, path.as_os_str().as_bytes()),
            root,
        )
    }

    fn add(
        &mut self,
        file: &KeptFile,
        path: impl FnOnce() -> Vec<u8>,
        root: Option<Arc<Root>>,
    ) -> Result<Arc<Object>> {
        let key = FileKey::of(file)?;
        let region = Region::File(self.tables.number(key)?);
        self.note_use(region);
        Ok(match self.objects.get(&region) {
            Some(object) => object.clone(),
            None => self.load(
                Found {
                    region,
                    key,
                    path: path(),
                    root,
                },
                Ok(file.try_clone()?),
            ),
        })
    }

    /// None if it is not a 64-bit ELF file.
    fn open(&self, file: KeptFile) -> Result<Option<Image>> {
        ensure!(
            self.bytes_used < self.budget,
            "the tables of other files fill their share of memory; raise --max-memory"
        );
        if !Image::is_elf64(&file) {
            return Ok(None);
        }
        Image::open(file, self.budget).map(Some)
    }

    fn load(&mut self, found: Found, file: Result<KeptFile>) -> Arc<Object> {
        // A large library takes longer than a held process would otherwise wait.
        self.busy
            .clone()
            .during(|| self.parse_and_load(found, file))
    }

    fn parse_and_load(
        &mut self,
        Found {
            region,
            key,
            path,
            root,
        }: Found,
        file: Result<KeptFile>,
    ) -> Arc<Object> {
        let name = from_bytes(&path);
        let blank = Object {
            path,
            root,
            ..Object::default()
        };
        let policy = self
            .policy
            .as_ref()
            .map(|(policy, debug_files)| (policy, debug_files));
        let parsed = match file.and_then(|file| self.open(file)) {
            Ok(Some(image)) => Object {
                runtime: runtimes::recognise_in_trace(&image),
                ..blank
            }
            .parse(image, policy),
            Ok(None) => blank,
            Err(error) => {
                self.log.warn(format!(
                    "cannot read {name}: {error:#}; its frames have no names, and end their stacks"
                ));
                let plan = if policy.is_some() {
                    Plan::of_unreadable(&error)
                } else {
                    Plan::default()
                };
                Object {
                    table: Table::ending_stacks(),
                    plan: Arc::new(plan),
                    ..blank
                }
            }
        };
        let object = Arc::new(parsed);
        if let Some(cause) = &object.damage {
            self.log.warn(format!(
                "{name} is damaged ({cause}); its frames may have no names, or cut their stacks"
            ));
        }
        if let Err(error) = self.tables.load(region, key, &object) {
            self.log.warn(format!(
                "cannot load the unwind table of {name}: {error:#}; its stacks cost more"
            ));
        }
        self.log.detail(&format!(
            "{name}: {} unwind rules",
            object.table.rows().len()
        ));
        self.keep(region, key, object.clone());
        object
    }

    fn keep(&mut self, region: Region, key: FileKey, object: Arc<Object>) {
        self.bytes_used += object.bytes();
        self.objects.insert(region, object);
        if let Region::File(id) = region {
            self.uses.insert(
                id,
                Use {
                    key,
                    last: Instant::now(),
                    is_withdrawn: false,
                },
            );
        }
    }

    pub fn region_of(&self, object: &Arc<Object>) -> Option<Region> {
        let mut all = self.objects.iter();
        all.find_map(|(&region, known)| Arc::ptr_eq(known, object).then_some(region))
    }

    pub fn note_use(&mut self, region: Region) {
        if let Region::File(id) = region
            && let Some(used) = self.uses.get_mut(&id)
        {
            used.last = Instant::now();
        }
    }

    /// Returns the files that it has let go. `is_used` gets each one's number and inode.
    ///
    /// That takes two calls. A process may map a file just after the caller has looked, and learn
    /// its number. So the first call only stops BPF from giving the number out, and the second sees
    /// whether anything has it after all.
    pub fn release_unused(&mut self, is_used: impl Fn(FileId, u32) -> bool) -> Vec<Arc<Object>> {
        let mut idle = Vec::new();
        let mut released = Vec::new();
        self.uses.retain(|&id, used| {
            if is_used(id, used.key.inode()) {
                used.last = Instant::now();
            } else if used.is_withdrawn {
                self.tables.unload(id);
                released.extend(self.objects.remove(&Region::File(id)));
                return false;
            } else if self
                .objects
                .get(&Region::File(id))
                .is_some_and(|object| is_deleted(object))
            {
                // No program will be run from it again, and to keep it open keeps its space on the
                // disk.
                used.is_withdrawn = true;
                self.tables.withdraw(used.key);
            } else {
                idle.push((used.last, id));
            }
            true
        });
        self.bytes_used -= released.iter().map(|object| object.bytes()).sum::<u64>();

        idle.sort_unstable();
        let room = if self.bytes_used < self.budget / 2 {
            MOST_IDLE
        } else {
            0
        };
        let old = idle.partition_point(|(last, _)| last.elapsed() > IDLE_TIME);
        for (_, id) in &idle[..old.max(idle.len().saturating_sub(room))] {
            if let Some(used) = self.uses.get_mut(id) {
                used.is_withdrawn = true;
                self.tables.withdraw(used.key);
            }
        }
        released
    }
}

//! The files that hold the targets' code. Each is opened once, while it still can be, and
//! its unwind table is loaded for every process that maps it.

use super::Space;
use crate::bpf::Map;
use crate::bpf::types::{chunk, chunk_key, file_entry, file_id, file_key, file_record};
use crate::elf::{Image, Root, open_regular};
use crate::notes::Notes;
use crate::probes::{Plan, Policy};
use crate::session::Context;
use crate::target::{self, Mapping, proc_path};
use crate::text::from_bytes;
use crate::unwind::{Rules, Table};
use anyhow::{Context as _, Result, anyhow, ensure};
use foldhash::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

#[derive(Default)]
pub struct Object {
    /// As its process spells it.
    pub path: Vec<u8>,
    pub root: Option<Rc<Root>>,
    /// None if it is not an ELF file, or is unreadable.
    pub image: Option<Image>,
    pub damaged: bool,
    pub table: Table,
    pub plan: Rc<Plan>,
}

impl Object {
    fn file_name(&self) -> &[u8] {
        self.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    /// Whether the file is an allocator and nothing else, such as `libjemalloc.so`.
    pub fn is_allocator_library(&self) -> bool {
        self.plan.allocator.is_some_and(|(_, family)| self.file_name().starts_with(format!("lib{family}").as_bytes()))
    }

    pub fn is_loader(&self) -> bool {
        self.file_name().starts_with(b"ld-linux")
    }
}

pub struct Objects {
    by_id: HashMap<u32, Rc<Object>>,
    files: Map<file_key, file_entry>,
    tables: Map<chunk_key, chunk>,
    pub(super) policy: Option<Policy>,
    notes: Notes,
    budget: u64,
    bytes_held: u64,
}

fn key_of(file: &File) -> std::io::Result<file_key> {
    let metadata = file.metadata()?;
    Ok(file_key {
        size: metadata.size(),
        mtime: metadata.mtime(),
        mtime_nsec: metadata.mtime_nsec() as u32,
        inode: metadata.ino() as u32,
    })
}

/// Works for a deleted file too, but needs CAP_SYS_ADMIN or CAP_CHECKPOINT_RESTORE.
fn open_mapped(tid: i32, range: &Range<u64>) -> std::io::Result<File> {
    open_regular(proc_path(tid, &format!("map_files/{:x}-{:x}", range.start, range.end)))
}

fn own_vdso() -> Result<Vec<u8>> {
    let own = target::mappings(std::process::id() as i32)?;
    let range = own.into_iter().find(|mapping| mapping.path == b"[vdso]").context("it is not mapped")?.range;
    // SAFETY: the vDSO stays mapped and readable for the life of the process.
    Ok(unsafe { std::slice::from_raw_parts(range.start as *const u8, (range.end - range.start) as usize) }.to_vec())
}

impl Objects {
    pub(super) fn new(context: &Context, policy: Option<Policy>) -> Result<Self> {
        let mut objects = Self {
            by_id: HashMap::default(),
            files: context.program.map("files")?,
            tables: context.program.map("tables")?,
            policy,
            notes: context.notes.clone(),
            budget: context.limits.file_bytes(),
            bytes_held: 0,
        };
        // Every 64-bit process has the same one.
        let image = own_vdso().and_then(|bytes| Image::from_bytes(&bytes, objects.budget));
        if image.is_ok() {
            objects.load(file_id::FILE_VDSO.0, &file_key::default(), b"[vdso]".into(), None, image.map(Some));
        }
        Ok(objects)
    }

    pub fn get(&self, id: u32) -> Option<&Rc<Object>> {
        self.by_id.get(&id)
    }

    /// For a file that BPF met first. Its process may be gone.
    pub(super) fn add_reported(&mut self, record: &file_record, space: Option<&Space>) {
        if self.by_id.contains_key(&record.id) {
            return;
        }
        let (root, path) = (space.and_then(|space| space.root.borrow().clone()), record.path_in_root());
        let is_it = |file: &File| key_of(file).is_ok_and(|key| key.bits() == record.key.bits());
        let mapped = || open_mapped(target::live_thread(record.pid as i32, 0)?, &(record.start..record.end)).ok();
        let in_root = || root.as_ref()?.open(OsStr::from_bytes(&path)).ok();
        // Whatever the path leads to, only the very file that the process had mapped is read.
        let in_ours = || Root::at("/").ok()?.open(OsStr::from_bytes(&record.path())).ok();
        let file = mapped().filter(is_it).or_else(|| in_root().filter(is_it)).or_else(|| in_ours().filter(is_it));
        let image = file.context("it was gone or replaced before it could be opened").and_then(|file| self.parse(file));
        self.load(record.id, &record.key, path, root, image);
    }

    /// For a mapping of a live process. Also returns that process's own copy of the file.
    pub(super) fn add_mapped(&mut self, tid: i32, mapping: &Mapping, space: &Space) -> Result<(Rc<Object>, File)> {
        let root = space.root.borrow().clone();
        let top = std::fs::read_link(proc_path(tid, "root")).unwrap_or_default();
        let inside = mapping.path.strip_prefix(top.as_os_str().as_bytes()).filter(|rest| rest.starts_with(b"/"));
        let path = inside.unwrap_or(&mapping.path).to_vec();
        let by_path = || root.as_ref()?.open(OsStr::from_bytes(&path)).ok();
        let is_it = |file: &File| file.metadata().is_ok_and(|metadata| metadata.ino() as u32 == mapping.inode as u32);
        let file = open_mapped(tid, &mapping.range).or_else(|error| by_path().filter(is_it).ok_or(error))?;

        let key = key_of(&file)?;
        let fresh = file_entry { id: file_id::FILE_FIRST_FROM_USER.0 + self.by_id.len() as u32, ..Default::default() };
        let _ = self.files.add(&key, &fresh);
        let id = self.files.get(&key).context("too many files; raise --max-files")?.id;
        let object = match self.by_id.get(&id) {
            Some(object) => object.clone(),
            None => self.load(id, &key, path, root, self.parse(file.try_clone()?)),
        };
        Ok((object, file))
    }

    fn parse(&self, file: File) -> Result<Option<Image>> {
        ensure!(
            self.bytes_held < self.budget,
            "the tables of other files fill their share of memory; raise --max-memory"
        );
        Image::is_elf64(&file).then(|| Image::open(file, self.budget)).transpose()
    }

    fn load(
        &mut self,
        id: u32,
        key: &file_key,
        path: Vec<u8>,
        root: Option<Rc<Root>>,
        image: Result<Option<Image>>,
    ) -> Rc<Object> {
        let name = from_bytes(&path);
        let mut object = Object { path, root, ..Object::default() };
        match image {
            Ok(None) => {}
            Ok(Some(image)) => {
                let rules = Rules::of(&image);
                let plan = self.policy.as_ref().map(|policy| Plan::new(&image, &rules, policy)).transpose();
                if let Some(cause) = rules.damage.clone().or(plan.as_ref().err().map(|error| error.to_string())) {
                    object.damaged = true;
                    self.notes.warn(format!(
                        "{name} is damaged ({cause}); its frames may have no names, or cut their stacks"
                    ));
                }
                object.plan = Rc::new(plan.ok().flatten().unwrap_or_default());
                object.table = Table::new(&image, rules, &object.plan.marks, &object.plan.entries);
                self.bytes_held += (2 * size_of_val(object.table.rows()) + image.symbols.bytes()) as u64;
                object.image = Some(image);
            }
            Err(error) => {
                self.notes
                    .warn(format!("cannot read {name}: {error:#}; its frames have no names, and end their stacks"));
                object.table = Table::ending_stacks();
            }
        }
        if let Err(error) = self.upload(id, key, &object.table) {
            self.notes.warn(format!("cannot load the unwind table of {name}: {error:#}; its stacks cost more"));
        }
        self.notes.detail(&format!("{name}: {} unwind rules", object.table.rows().len()));
        let object = Rc::new(object);
        self.by_id.insert(id, object.clone());
        object
    }

    fn upload(&self, id: u32, key: &file_key, table: &Table) -> Result<()> {
        table
            .chunks()
            .zip(0..)
            .try_for_each(|(chunk, index)| self.tables.set(&chunk_key { file: id, index }, &chunk))?;
        let rows = table.rows().len().try_into().map_err(|_| anyhow!("too many rules"))?;
        self.files.set(key, &file_entry { id, rows, ready: 1 })
    }
}

impl file_key {
    fn bits(&self) -> (u64, i64, u32, u32) {
        (self.size, self.mtime, self.mtime_nsec, self.inode)
    }
}

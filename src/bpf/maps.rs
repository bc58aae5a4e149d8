//! Typed views of the maps that user space reads and writes.

use super::map::Map;
use super::types::*;
use super::{Program, arch};
use crate::arch::Saved;
use crate::files::KeptFile;
use crate::model::{FileId, Region, StackId, Totals};
use crate::objects::Object;
use crate::objects::allocators::{Role, Site, SiteRole, Sizing};
use crate::objects::unwind::Mark;
use crate::target::ptracer::WaitDeadlines;
use anyhow::{Context, Result};
use foldhash::HashMap;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

/// Tells files of code apart by their content. `key_by_content` in `bpf/files.h` makes the same
/// key.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct FileKey {
    inode: u32,
    size: u64,
    modified: (i64, u32),
}

impl FileKey {
    /// No file has this one.
    pub const VDSO: Self = Self {
        inode: 0,
        size: 0,
        modified: (0, 0),
    };

    pub fn of(file: &KeptFile) -> std::io::Result<Self> {
        let metadata = file.metadata()?;
        let modified = (metadata.mtime(), metadata.mtime_nsec() as u32);
        Ok(Self {
            inode: metadata.ino() as u32,
            size: metadata.size(),
            modified,
        })
    }

    /// The low half of it.
    pub fn inode(self) -> u32 {
        self.inode
    }

    pub fn is_empty(self) -> bool {
        self.size == 0
    }

    pub(super) fn decode(key: &file_key) -> Self {
        Self {
            inode: key.inode as u32,
            size: key.size,
            modified: (key.mtime, key.mtime_nsec),
        }
    }

    fn encode(self) -> file_key {
        let (mtime, mtime_nsec) = self.modified;
        file_key {
            inode: self.inode.into(),
            size: self.size,
            mtime,
            mtime_nsec,
            ..Default::default()
        }
    }
}

/// The files' numbers and unwind tables.
pub struct Tables {
    /// None without BPF. `numbers` then has the files' numbers.
    maps: Option<TableMaps>,
    numbers: HashMap<FileKey, FileId>,
    next_id: FileId,
}

struct TableMaps {
    files: Map<file_key, file_entry>,
    /// None if BPF walks no stack.
    chunks: Option<Map<chunk_key, chunk>>,
}

impl Tables {
    pub fn of(program: &Program) -> Result<Self> {
        let maps = || -> Result<_> {
            Ok(TableMaps {
                files: program.map("files")?,
                chunks: (!program.is_basic)
                    .then(|| program.map("tables"))
                    .transpose()?,
            })
        };
        Ok(Self {
            maps: (!program.is_absent()).then(maps).transpose()?,
            numbers: HashMap::default(),
            next_id: file_id::FILE_FIRST_FROM_USER.0,
        })
    }

    /// The number that BPF has given the file, or else a new one.
    pub fn number(&mut self, key: FileKey) -> Result<FileId> {
        let Some(TableMaps { files, .. }) = &self.maps else {
            return Ok(*self.numbers.entry(key).or_insert_with(|| {
                self.next_id += 1;
                self.next_id
            }));
        };
        if files
            .add(
                &key.encode(),
                &file_entry {
                    id: self.next_id,
                    ..Default::default()
                },
            )
            .is_ok()
        {
            self.next_id += 1;
        }
        Ok(files
            .get(&key.encode())
            .context("too many files; raise --max-files")?
            .id)
    }

    pub fn load(&self, region: Region, key: FileKey, object: &Object) -> Result<()> {
        let Some(TableMaps { files, chunks }) = &self.maps else {
            return Ok(());
        };
        let table = &object.table;
        let id = if let Region::File(id) = region {
            id
        } else {
            file_id::FILE_VDSO.0
        };
        for (rows, index) in table.rows().chunks(chunk::default().rows.len()).zip(0..) {
            let Some(chunks) = chunks else { break };
            let mut chunk = chunk::default();
            for (slot, row) in chunk.rows.iter_mut().zip(rows) {
                *slot = row {
                    start: row.start,
                    rule: arch::encode_rule(row.rule, row.mark),
                };
            }
            chunks.set(&chunk_key { file: id, index }, &chunk)?;
        }
        let rows = table.rows().len().try_into().context("too many rules")?;
        let needs_tool = object.needs_tool().into();
        let code_offset = object.code_offset() as u32;
        files.set(
            &key.encode(),
            &file_entry {
                id,
                rows,
                ready: 1,
                needs_tool,
                code_offset,
            },
        )
    }

    /// From now on the file gets a new number if it is met again.
    pub fn withdraw(&mut self, key: FileKey) {
        self.numbers.remove(&key);
        if let Some(maps) = &self.maps {
            maps.files.take(&key.encode());
        }
    }

    pub fn unload(&self, file: FileId) {
        let Some(chunks) = self.maps.as_ref().and_then(|maps| maps.chunks.as_ref()) else {
            return;
        };
        let mut index = 0;
        while chunks.take(&chunk_key { file, index }).is_some() {
            index += 1;
        }
    }
}

pub(super) fn encode_mark(mark: Option<Mark>) -> u32 {
    match mark {
        None => 0,
        Some(Mark::Allocator) => rule_kind::MARK_ALLOCATOR.0,
        Some(Mark::Forwarder) => rule_kind::MARK_FORWARDER.0,
    }
}

pub(super) fn encode_slot(saved: Saved) -> i8 {
    match saved {
        Saved::Unchanged => saved_slot::SLOT_UNCHANGED.0 as i8,
        Saved::Lost => saved_slot::SLOT_LOST.0 as i8,
        Saved::At(words) => words,
    }
}

/// What each allocator probe means, by the index in its cookie.
pub struct Sites(Map<u32, site>);

impl Sites {
    pub fn of(program: &Program) -> Result<Self> {
        program.map("sites").map(Self)
    }

    pub fn set(&self, index: u32, site: &Site, cost_ns: u32) -> Result<()> {
        let meaning = match site.role {
            SiteRole::Entry(Role::Release) => role::ROLE_RELEASE,
            SiteRole::Entry(Role::ReleaseChain) => role::ROLE_RELEASE_CHAIN,
            SiteRole::Entry(Role::ReleaseAll) => role::ROLE_RELEASE_ALL,
            SiteRole::Entry(Role::Unreadable) => role::ROLE_UNREADABLE,
            SiteRole::Entry(Role::ResizeInto) => role::ROLE_RESIZE_INTO,
            SiteRole::Entry(Role::Resize) => role::ROLE_RESIZE,
            SiteRole::Entry(Role::ResizeOrFree) => role::ROLE_RESIZE_OR_FREE,
            SiteRole::Entry(Role::ResizeInPlace) => role::ROLE_RESIZE_IN_PLACE,
            SiteRole::Entry(Role::Allocate) => role::ROLE_ALLOCATE,
            SiteRole::Entry(Role::AllocateInto) => role::ROLE_ALLOCATE_INTO,
            SiteRole::Entry(Role::Measure) => role::ROLE_MEASURE,
            SiteRole::Forward => role::ROLE_FORWARD,
            SiteRole::Exit => role::ROLE_EXIT,
            SiteRole::Escape => role::ROLE_ESCAPE,
        };
        let register = |number: Option<u8>| number.unwrap_or(site_register::NO_REGISTER.0 as u8);
        let site = site {
            role: meaning.0 as u8,
            size: register(site.size),
            count: register(site.count),
            pointer: register(site.pointer),
            tail_calls: site.tail_calls.into(),
            entry_distance: site.entry_distance,
            stack_distance: site.stack_distance,
            cost_ns,
            when: site.when,
            sizing: encode_sizing(site.sizing).into(),
        };
        self.0
            .set(&index, &site)
            .context("too many different allocators")
    }
}

pub(super) fn encode_sizing(of_request: Sizing) -> u8 {
    let meaning = match of_request {
        Sizing::Bytes => sizing::SIZING_BYTES,
        Sizing::Words => sizing::SIZING_WORDS,
        Sizing::String => sizing::SIZING_STRING,
    };
    meaning.0 as u8
}

impl Program {
    /// The calls that released blocks without saying which.
    pub fn wholesale_releases(&self) -> u64 {
        self.count(counter::COUNT_RELEASE_ALL)
    }
}

/// The stacks that BPF has sent: the id of each, and what it has counted under it since.
pub struct StackTable(Map<u64, stack_value>);

fn counted(value: stack_value) -> (StackId, Totals) {
    (
        value.id as StackId,
        Totals {
            bytes: value.bytes,
            count: value.count,
            time_ns: value.time_ns,
        },
    )
}

impl StackTable {
    pub fn of(program: &Program) -> Result<Self> {
        program.map("stacks").map(Self)
    }

    pub fn id_at(&self, key: u64) -> Option<StackId> {
        self.0.get(&key).map(|value| value.id as StackId)
    }

    pub fn take(&self, key: u64) -> Option<(StackId, Totals)> {
        self.0.take(&key).map(counted)
    }

    pub fn entries(&self) -> Result<Vec<(StackId, Totals)>> {
        Ok(self
            .0
            .entries()?
            .into_iter()
            .map(|(_, value)| counted(value))
            .collect())
    }
}

impl Program {
    /// When the waits that a stop has broken would have timed out.
    pub fn deadlines(&self) -> Result<WaitDeadlines> {
        let map = self.handle("deadlines")?;
        Ok(WaitDeadlines(map.as_fd().try_clone_to_owned()?))
    }
}

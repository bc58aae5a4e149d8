//! Keeps up with the code that a process has mapped, by comparing lists of its mappings.

use crate::bpf::{CodeRange, Record};
use crate::model::{Process, Region, SpaceId};
use crate::source::Observer;
use crate::source::code::is_copy_of_program;
use crate::source::reader::Reader;
use crate::target::{self, Mapping};
use anyhow::Result;
use foldhash::HashMap;
use std::io::ErrorKind;
use std::ops::Range;
use std::time::Instant;

/// A stack that leads into no known code has the mappings read again. Some stacks always do, so that
/// may take only one part in this many of the time.
const SEARCH_SHARE: u32 = 20;

/// Where a file's code is mapped, its offset in the file, and the file's inode.
type Place = (Range<u64>, u64, u64);

/// What the last list of a space's mappings has shown.
#[derive(Default)]
pub struct Listed {
    files: HashMap<Place, Region>,
    next_search: Option<Instant>,
    /// The writable mappings, in order.
    pub(super) writable: Vec<Range<u64>>,
    /// The end of the heap that `brk` grows, if that is known.
    pub(super) last_break: Option<u64>,
}

impl Reader {
    /// `held` is whether the process waits for the tool.
    pub(super) fn list_code_now(
        &mut self,
        pid: i32,
        space: SpaceId,
        held: bool,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let mappings = target::live_thread(pid, 0).and_then(|tid| target::mappings(tid).ok());
        self.list_code(pid, space, &mappings.unwrap_or_default(), held, observer)
    }

    /// For a stack that has led to an address with no code. Returns whether it has listed anything.
    pub(super) fn search_for_code(
        &mut self,
        pid: i32,
        space: SpaceId,
        observer: &mut dyn Observer,
    ) -> Result<bool> {
        let start = Instant::now();
        let next = self.listed(space).and_then(|listed| listed.next_search);
        if next.is_some_and(|next| start < next) {
            return Ok(false);
        }
        self.list_code_now(pid, space, false, observer)?;
        if let Some(listed) = self.listed(space) {
            listed.next_search = Some(start + SEARCH_SHARE * start.elapsed());
        }
        Ok(true)
    }

    pub(super) fn listed(&mut self, space: SpaceId) -> Option<&mut Listed> {
        self.lookout.as_mut()?.spaces.get_mut(&space)
    }

    pub(super) fn list_code(
        &mut self,
        pid: i32,
        space: SpaceId,
        mappings: &[Mapping],
        held: bool,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let (Some(lookout), Some(code)) = (&mut self.lookout, &mut self.code) else {
            return Ok(());
        };
        let Some(tid) = target::live_thread(pid, 0).or((!mappings.is_empty()).then_some(pid))
        else {
            return Ok(());
        };
        // A process can close itself to its own user. A look at it then says so.
        if mappings.is_empty() {
            if target::mappings(tid).is_err_and(|it| it.kind() == ErrorKind::PermissionDenied) {
                code.code_moved(pid);
            }
            return Ok(());
        }
        let listed = lookout.spaces.entry(space).or_default();
        let root = (self.processes.description(space).root.clone()).or_else(|| code.roots.of(tid));
        let mut files = HashMap::default();
        let program = target::stat(tid).map_or(0..0, |stat| stat.startcode..stat.endcode);
        self.assembler.forget(space);
        for mapping in mappings.iter().filter(|mapping| mapping.allows(b'x')) {
            let place = (mapping.range.clone(), mapping.offset, mapping.inode);
            let is_moved = is_copy_of_program(tid, mapping, &program);
            let region = match mapping.inode {
                _ if is_moved => {
                    let object = code.loader.add_program(tid, root.clone()).ok();
                    let region = object.and_then(|object| code.loader.region_of(&object));
                    region.unwrap_or(Region::Anonymous)
                }
                0 if mapping.path == b"[vdso]" => Region::Vdso,
                0 => Region::Anonymous,
                _ => {
                    let added = code.loader.add_mapped(tid, mapping, root.clone()).ok();
                    let region = added.and_then(|(object, _)| code.loader.region_of(&object));
                    // One that has been deleted since the last list cannot be opened again.
                    region
                        .or(listed.files.get(&place).copied())
                        .unwrap_or(Region::Unknown)
                }
            };
            if mapping.inode != 0 && !is_moved {
                files.insert(place, region);
            }
            // That of a copy is counted from the program's first byte of code.
            let offset = if is_moved {
                mapping.range.start.wrapping_sub(program.start)
            } else {
                mapping.offset
            };
            let range = CodeRange {
                space,
                range: mapping.range.clone(),
                region,
                offset: offset as u32,
                is_moved,
            };
            self.assembler.add_code(range, &code.loader.objects);
        }

        for (place, &region) in &files {
            if listed.files.get(place) != Some(&region) {
                code.code_mapped(pid, region, held);
            }
        }
        let has_lost_code = (listed.files.iter()).any(|(place, it)| files.get(place) != Some(it));
        listed.files = files;
        let writable = mappings.iter().filter(|mapping| mapping.allows(b'w'));
        listed.writable = writable.map(|mapping| mapping.range.clone()).collect();
        let heap = mappings.iter().rfind(|mapping| mapping.path == b"[heap]");
        listed.last_break = listed.last_break.or(heap.map(|heap| heap.range.end));
        if has_lost_code {
            self.take(Record::CodeLost(space), self.elapsed(), observer)?;
        }
        Ok(())
    }

    /// A library that hooks a function does this first. The stub's jumps then have to come out.
    pub(super) fn note_writable(&mut self, process: &Process, address: u64) {
        let region = self.listed(process.space.id).and_then(|listed| {
            let mut files = listed.files.iter();
            files.find_map(|((range, ..), region)| range.contains(&address).then_some(*region))
        });
        if let (Some(code), Some(region)) = (&mut self.code, region) {
            code.code_mapped(process.pid, region, true);
        }
    }
}

//! The ranges that a process maps and unmaps. `bpf/leak_mappings.h` tells the same.

use crate::arch::without_tag;
use crate::model::{Event, HeapChange, HeapEvent, Mapped, Process};
use crate::objects::unwind::StackCopy;
use crate::source::Observer;
use crate::source::reader::Reader;
use crate::source::stub::copy_stack;
use crate::target::ptracer::MappingCall;
use crate::target::{Memory, proc_path};
use anyhow::Result;
use std::ops::Range;
use std::path::PathBuf;

fn pages(start: u64, bytes: u64) -> Range<u64> {
    let start = without_tag(start);
    let bytes = bytes.checked_next_multiple_of(procfs::page_size());
    start..start.saturating_add(bytes.unwrap_or(0))
}

/// `is_nameless_shared` in `bpf/vma.h` is the same. A question to the file's own file system could
/// wait for ever, so this asks only `/proc`.
fn maps_nameless_shared(call: &MappingCall, tid: i32) -> bool {
    let [_, _, _, flags, descriptor, _] = call.arguments;
    let path_in = |folder: &str| proc_path(tid, &format!("{folder}/{}", descriptor as i32));
    let is_on_memory_mount = || {
        let facts = std::fs::read_to_string(path_in("fdinfo")).ok()?;
        let id = facts.lines().find_map(|it| it.strip_prefix("mnt_id:"))?;
        let id: i32 = id.trim().parse().ok()?;
        let mounts = procfs::process::Process::new(tid).ok()?.mountinfo().ok()?;
        let mount = mounts.into_iter().find(|it| it.mnt_id == id)?;
        Some(["tmpfs", "hugetlbfs"].contains(&&*mount.fs_type))
    };
    let is_nameless = |path: PathBuf| match path.as_os_str().as_encoded_bytes() {
        b"/dev/zero" => true,
        path if !path.ends_with(b" (deleted)") => false,
        path => path.starts_with(b"/memfd:") || is_on_memory_mount() == Some(true),
    };
    flags & libc::MAP_SHARED as u64 != 0 && path_in("fd").read_link().is_ok_and(is_nameless)
}

impl Reader {
    /// For a thread that is stopped at the call.
    pub(super) fn tell_mapping(
        &mut self,
        call: &MappingCall,
        tid: i32,
        process: &Process,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let space = process.space.id;
        self.catch_up(observer)?;
        let [first, bytes, new_bytes, flags, ..] = call.arguments;
        let result = call.result.unwrap_or(0) as u64;
        let thread = tid as u32;
        let kept = !call.has_succeeded();
        let change = match call.number {
            libc::SYS_munmap | libc::SYS_mremap if call.result.is_none() => HeapChange::Unmapping {
                tid: thread,
                range: pages(first, bytes),
            },
            libc::SYS_munmap => HeapChange::Unmapped { tid: thread, kept },
            libc::SYS_mremap if kept => HeapChange::Unmapped { tid: thread, kept },
            _ if kept => return Ok(()),
            libc::SYS_mremap => {
                let is_copy = flags & libc::MREMAP_DONTUNMAP as u64 != 0;
                let how = if is_copy {
                    Mapped::Copied
                } else {
                    Mapped::Moved
                };
                self.mapped(pages(result, new_bytes), how, call, tid, process, observer)?
            }
            libc::SYS_mmap if call.is_anonymous() || maps_nameless_shared(call, tid) => {
                let range = pages(result, bytes);
                self.mapped(range, Mapped::Anonymous, call, tid, process, observer)?
            }
            libc::SYS_mmap => HeapChange::Replaced {
                range: pages(result, bytes),
            },
            libc::SYS_brk => {
                let before = self
                    .listed(space)
                    .and_then(|it| it.last_break.replace(result));
                let Some(before) = before.filter(|&before| before < result) else {
                    return Ok(());
                };
                self.mapped(
                    before..result,
                    Mapped::ByBreak,
                    call,
                    tid,
                    process,
                    observer,
                )?
            }
            _ => return Ok(()),
        };
        if self.program.is_tracing() {
            self.tell(Event::Heap(HeapEvent { space, change }), observer);
        }
        Ok(())
    }

    fn mapped(
        &mut self,
        range: Range<u64>,
        how: Mapped,
        call: &MappingCall,
        tid: i32,
        process: &Process,
        observer: &mut dyn Observer,
    ) -> Result<HeapChange> {
        let space = process.space.id;
        let sp = call.cursor.sp;
        if self.end_of_writable(process, sp).is_none() {
            self.list_code_now(process.pid, space, true, observer)?;
        }
        let mut copy = StackCopy::default();
        let mut visits = Vec::new();
        if let (Some(end), Ok(memory)) = (self.end_of_writable(process, sp), Memory::of(tid)) {
            copy.add(sp, &copy_stack(&memory, sp..end));
            if let Some(clerk) = self.clerk() {
                visits = clerk.read_frames(space, &memory, sp..end);
            }
        }
        let mut walk = self.walk(process.pid, space, &copy, call.cursor, observer)?;
        walk.add_interpreted(visits);
        Ok(HeapChange::Mapped {
            tid: tid as u32,
            range,
            how,
            in_allocator: walk.is_nested(self.objects()),
            stack: self.identify(walk, None, observer)?,
        })
    }

    fn end_of_writable(&mut self, process: &Process, address: u64) -> Option<u64> {
        let writable = &self.listed(process.space.id)?.writable;
        let next = writable.get(writable.partition_point(|it| it.end <= address))?;
        next.contains(&address).then_some(next.end)
    }
}

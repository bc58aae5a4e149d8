//! Turns the bytes of a record from the ring buffer into typed data.

use super::record::*;
use super::types::*;
use super::{FileKey, arch, from_bytes};
use crate::arch::without_tag;
use crate::model::*;
use crate::objects::unwind::DisplacedReturn;
use crate::text::from_c_string;

/// `sample` is the setting by which BPF chose the allocations.
pub(super) fn decode(bytes: &[u8], sample: u64) -> Option<Record<'_>> {
    Some(match record_kind((*bytes.first()?).into()) {
        record_kind::RECORD_BLOCK => Record::Heap(block(from_bytes(bytes), sample)?),
        record_kind::RECORD_RANGE => Record::Heap(range(from_bytes(bytes))?),
        record_kind::RECORD_TICKET => Record::Ticket(ticket(from_bytes(bytes))?),
        record_kind::RECORD_STAMP => {
            let journal_record { space, stamp, .. } = from_bytes(bytes);
            Record::Stamp { space, stamp }
        }
        record_kind::RECORD_CODE_LOST => {
            Record::CodeLost(from_bytes::<journal_record>(bytes).space)
        }
        record_kind::RECORD_WAKE => return None,
        record_kind::RECORD_FAULT => Record::Fault(fault(from_bytes(bytes))),
        record_kind::RECORD_PROCESS => notice(from_bytes(bytes))?,
        record_kind::RECORD_FILE => file(&from_bytes(bytes)),
        record_kind::RECORD_CODE => {
            let code_record {
                space,
                file,
                offset,
                is_moved,
                start,
                end,
                ..
            } = from_bytes(bytes);
            Record::Code(CodeRange {
                space,
                range: start..end,
                region: region(file),
                offset,
                is_moved: is_moved != 0,
            })
        }
        record_kind::RECORD_FRAMES => {
            let frames_record {
                tid,
                first,
                count,
                frames,
                ..
            } = from_bytes(bytes);
            let frames = frames
                .iter()
                .take(count as usize)
                .map(|frame| (raw_frame(frame), frame.sp))
                .collect();
            Record::Frames {
                tid,
                first: first as usize,
                frames,
            }
        }
        record_kind::RECORD_BYTES => {
            let bytes_record { tid, address, .. } = from_bytes(bytes);
            Record::StackBytes {
                tid,
                address,
                bytes: bytes.get(size_of::<bytes_record>()..)?,
            }
        }
        record_kind::RECORD_DISPLACED => {
            let displaced_record {
                tid,
                slot,
                trampoline,
                original,
                ..
            } = from_bytes(bytes);
            Record::Displaced {
                tid,
                displaced: DisplacedReturn {
                    slot,
                    trampoline,
                    original,
                },
            }
        }
        record_kind::RECORD_REGISTERS => {
            let registers_record { tid, registers, .. } = from_bytes(bytes);
            Record::Registers {
                tid,
                registers: Box::new(registers),
            }
        }
        record_kind::RECORD_STACK => {
            let kernel = bytes
                .get(size_of::<stack_record>()..)?
                .chunks_exact(8)
                .map(from_bytes)
                .collect();
            Record::Stack(Box::new(stack_head(from_bytes(bytes), kernel)))
        }
        _ => Record::OfRuntime(bytes),
    })
}

/// None for an allocation that was left out.
fn stack_ref(id: u32) -> Option<StackRef> {
    match stack_id(id) {
        stack_id::STACK_UNTRACKED => None,
        stack_id::STACK_OVERFLOW => Some(StackRef::Overflow),
        _ => Some(StackRef::Id(id)),
    }
}

fn ticket(record: ticket_record) -> Option<Ticket> {
    Some(Ticket {
        space: record.space,
        number: record.ticket,
        stack: stack_ref(record.stack)?,
        is_nested: record.is_nested != 0,
        readable: record.sp..record.top,
    })
}

fn block(record: block_record, sample: u64) -> Option<HeapEvent> {
    let block_record {
        space,
        address,
        size,
        slack,
        tid,
        old_address: old,
        ..
    } = record;
    let [address, old] = [address, old].map(|it| {
        if space == KERNEL_SPACE {
            it
        } else {
            without_tag(it)
        }
    });
    let block = stack_ref(record.stack).map(|stack| Allocation {
        size,
        slack,
        stack,
        weight: Weight::in_proportion(size, sample),
    });
    let what = match block_event(record.event.into()) {
        block_event::BLOCK_ALLOCATED => HeapChange::Allocated { address, block },
        block_event::BLOCK_FREED => HeapChange::Freed { address },
        block_event::BLOCK_PAGES_FREED => HeapChange::PagesFreed {
            range: address..address.saturating_add(size),
        },
        block_event::BLOCK_RESIZING => HeapChange::Resizing { tid, address },
        block_event::BLOCK_RESIZED => HeapChange::Resized {
            tid,
            old,
            kept: false,
            address,
            block,
        },
        block_event::BLOCK_KEPT => HeapChange::Resized {
            tid,
            old,
            kept: true,
            address,
            block,
        },
        block_event::BLOCK_MEASURED => HeapChange::Measured {
            address,
            usable: size,
        },
        _ => return None,
    };
    Some(HeapEvent {
        space,
        change: what,
    })
}

fn range(record: range_record) -> Option<HeapEvent> {
    let tid = record.tid;
    let start = without_tag(record.address);
    let range = start..start.saturating_add(record.size);
    let mapped = |how: Mapped| {
        let range = range.clone();
        let stack = stack_ref(record.stack)?;
        let in_allocator = record.in_allocator != 0;
        Some(HeapChange::Mapped {
            tid,
            range,
            how,
            stack,
            in_allocator,
        })
    };
    let what = match range_event(record.event.into()) {
        range_event::RANGE_MAPPED => mapped(Mapped::Anonymous)?,
        range_event::RANGE_BREAK => mapped(Mapped::ByBreak)?,
        range_event::RANGE_MOVED => mapped(Mapped::Moved)?,
        range_event::RANGE_COPIED => mapped(Mapped::Copied)?,
        range_event::RANGE_REPLACED => HeapChange::Replaced { range },
        range_event::RANGE_LEAVING => HeapChange::Unmapping { tid, range },
        range_event::RANGE_LEFT => HeapChange::Unmapped { tid, kept: false },
        range_event::RANGE_KEPT => HeapChange::Unmapped { tid, kept: true },
        _ => return None,
    };
    Some(HeapEvent {
        space: record.space,
        change: what,
    })
}

fn region(file: u32) -> Region {
    match file_id(file) {
        file_id::FILE_NONE => Region::Anonymous,
        file_id::FILE_VDSO => Region::Vdso,
        file_id::FILE_HEAP => Region::Heap,
        file_id::FILE_STACK => Region::Stack,
        file_id::FILE_SHARED => Region::Shared,
        file_id::FILE_UNKNOWN => Region::Unknown,
        _ => Region::File(file),
    }
}

fn fault(record: fault_record) -> Fault {
    let fault_record {
        pid,
        tid,
        comm,
        address,
        time_ns,
        elapsed_ns,
        offset,
        ..
    } = record;
    let write = record.write != 0;
    let major = record.major != 0;
    let region = region(record.file);
    Fault {
        pid,
        tid,
        comm,
        address,
        write,
        major,
        time_ns,
        elapsed_ns,
        region,
        offset,
    }
}

pub(super) fn pages(process: &process) -> ProcessPages {
    let comm = from_c_string(&process.comm);
    ProcessPages {
        serial: process.serial,
        pid: process.pid,
        comm,
        counts: process.columns,
    }
}

fn ending(record: &process_record) -> ProcessEnd {
    match (record.exit_code & 0x7f) as u8 {
        0 => ProcessEnd::Exited {
            status: (record.exit_code >> 8) as u8,
        },
        // The kernel also marks a process that is exiting anyway, and does not kill that.
        signal if i32::from(signal) == libc::SIGKILL && record.is_oom_victim != 0 => {
            ProcessEnd::OomKilled
        }
        signal => ProcessEnd::Killed { signal },
    }
}

fn notice(record: process_record) -> Option<Record<'static>> {
    let process = &record.process;
    let pid = record.process.pid as i32;
    let held = record.held != 0;
    let what = match change(record.change) {
        change::CHANGE_JOIN => Change::Join,
        change::CHANGE_FORK => Change::Fork {
            parent: record.old_space,
        },
        change::CHANGE_EXEC => Change::Exec {
            old: record.old_space,
            by_other_thread: record.by_other_thread != 0,
        },
        change::CHANGE_RENAME => Change::Rename,
        change::CHANGE_THREAD_EXIT => Change::ThreadExit {
            tid: record.exited_tid as i32,
        },
        change::CHANGE_EXIT => Change::Exit(Some(ending(&record))),
        change::CHANGE_LEAVE => Change::Leave,
        change::CHANGE_REAPED => Change::Reaped,
        change::CHANGE_CODE_MAPPED => {
            return Some(Record::CodeMapped {
                pid,
                file: region(record.file),
                held,
            });
        }
        change::CHANGE_CODE_MOVED => return Some(Record::CodeMoved { pid }),
        _ => return None,
    };
    let comm = from_c_string(&process.comm);
    Some(Record::Process(
        Notice {
            pid,
            serial: process.serial,
            space: process.space,
            comm,
            held,
            change: what,
        },
        pages(process).into(),
    ))
}

fn file(record: &file_record) -> Record<'static> {
    // BPF walks up from the file, so the names come in reverse.
    let joined = |length: u32| -> Vec<u8> {
        let names = record.names.get(..length as usize).unwrap_or_default();
        let parts = names
            .split(|&byte| byte == 0)
            .filter(|name| !name.is_empty() && *name != b"/");
        parts.rev().flat_map(|name| [b"/", name].concat()).collect()
    };
    let cut: &[u8] = if record.whole == 0 && record.length > 0 {
        b"..."
    } else {
        b""
    };
    let path = [cut, &joined(record.length)].concat();
    let path_in_root = if record.length_in_root == 0 {
        path.clone()
    } else {
        joined(record.length_in_root)
    };
    let device = (record.device >> 20, record.device & 0xf_ffff);
    Record::File(
        Box::new(SeenFile {
            id: record.id,
            path,
            path_in_root,
            device,
            inode: record.inode,
            is_deleted: record.is_deleted != 0,
        }),
        CodeFile {
            key: FileKey::decode(&record.key),
            pid: record.pid as i32,
            range: record.start..record.end,
        },
    )
}

fn frame_kind(is_exact: bool) -> RawFrameKind {
    if is_exact {
        RawFrameKind::Instruction
    } else {
        RawFrameKind::Call
    }
}

fn raw_frame(frame: &frame) -> RawFrame {
    if frame.file == file_id::FILE_GENERATED.0 {
        return RawFrame::GENERATED;
    }
    let exact = frame_flag::FRAME_EXACT.0;
    let kind = frame_kind(frame.offset & exact != 0);
    RawFrame {
        kind,
        address: frame.address,
        region: region(frame.file),
        offset: frame.offset & !exact,
    }
}

fn kernel_memory(record: &stack_record) -> Option<KernelMemory> {
    let kind = match memory_kind(record.memory) {
        memory_kind::MEMORY_SLAB => KernelKind::Slab,
        memory_kind::MEMORY_VMALLOC => KernelKind::Vmalloc,
        memory_kind::MEMORY_PERCPU => KernelKind::Percpu,
        memory_kind::MEMORY_PAGES => KernelKind::Pages,
        memory_kind::MEMORY_PAGE_TABLES => KernelKind::PageTables,
        memory_kind::MEMORY_SHARED => KernelKind::Shared,
        memory_kind::MEMORY_PIPES => KernelKind::Pipes,
        memory_kind::MEMORY_SOCKETS => KernelKind::Sockets,
        memory_kind::MEMORY_HUGETLB => KernelKind::Hugetlb,
        memory_kind::MEMORY_COMPRESSED => KernelKind::Compressed,
        _ => return None,
    };
    let cache = Some(from_c_string(&record.cache)).filter(|name| !name.is_empty());
    Some(KernelMemory { kind, cache })
}

fn stack_head(record: stack_record, kernel: Vec<u64>) -> StackHead {
    let has = |flag: stack_flag| record.flags & flag.0 != 0;
    let ending = match stack_end(record.end) {
        stack_end::END_DEFERRED => Ending::Deferred(
            arch::decode_cursor(record.cursor),
            frame_kind(has(stack_flag::STACK_EXACT)),
        ),
        stack_end::END_COMPLETE => Ending::At(StackEnd::Complete),
        stack_end::END_TOO_DEEP => Ending::At(StackEnd::TooDeep),
        stack_end::END_NO_RULE => Ending::At(StackEnd::NoRule),
        stack_end::END_UNSUPPORTED_RULE => Ending::At(StackEnd::UnsupportedRule),
        stack_end::END_UNREADABLE => Ending::At(StackEnd::Unreadable),
        stack_end::END_NOT_CODE => Ending::At(StackEnd::NotCode),
        stack_end::END_NOT_64_BIT => Ending::At(StackEnd::Not64Bit),
        _ => Ending::At(StackEnd::NoTable),
    };
    StackHead {
        id: record.first.id as StackId,
        tid: record.tid,
        space: record.space,
        depth: record.depth as usize,
        ending,
        interpreted_records: record.interpreted_records as usize,
        generated_records: record.generated_records as usize,
        is_interpreted_cut: has(stack_flag::STACK_INTERPRETED_CUT),
        kernel,
        at_entry: has(stack_flag::STACK_ENTRY),
        memory: kernel_memory(&record),
        is_for_stub: has(stack_flag::STACK_FOR_STUB),
        first: Totals {
            bytes: record.first.bytes,
            count: record.first.count,
            time_ns: record.first.time_ns,
        },
        key: has(stack_flag::STACK_IN_TABLE).then_some(record.key.hash[0]),
    }
}

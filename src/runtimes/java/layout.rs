//! What `bpf/java.h` has to know of one JVM's structures.

use super::tables::Tables;
use crate::bpf::from_bytes;
use crate::bpf::types::{java_layout, java_limit, java_place};
use anyhow::{Context, Result, ensure};

// SAFETY: a C struct of integers, valid for any bits.
unsafe impl plain::Plain for java_layout {}

const ABSENT: u16 = java_limit::JAVA_ABSENT.0 as u16;
/// How much BPF copies of an nmethod, and of a ConstMethod.
const BLOB_COPY_BYTES: u16 = 384;
const METHOD_COPY_BYTES: u16 = 64;

/// Where the interpreter has the address of the current bytecode: DWARF's number for a register,
/// and the slot that it saves that in, in words from the frame pointer. No table has these.
const BYTECODE: (u16, i16) = if cfg!(target_arch = "aarch64") {
    (22, -9)
} else {
    (13, -8)
};

struct Offsets<'a>(&'a Tables);

impl Offsets<'_> {
    fn narrow(value: u64) -> Result<u16> {
        u16::try_from(value).context("its tables make no sense")
    }

    fn of(&self, name: &str) -> Result<u16> {
        self.first_of(&[name])
    }

    fn first_of(&self, names: &[&str]) -> Result<u16> {
        Self::narrow(self.0.first_of(names)?)
    }

    fn size(&self, name: &str) -> Result<u16> {
        Self::narrow(self.0.size(name)?)
    }

    /// Of a field of one of a code heap's spaces.
    fn in_heap(&self, space: &str, field: &str) -> Result<u16> {
        let space = self.of(&format!("CodeHeap::{space}"))?;
        Ok(space.saturating_add(self.of(&format!("VirtualSpace::{field}"))?))
    }

    /// `base` names a pointer in a blob and `offset` an integer there. Either may be empty.
    fn place(&self, base: &str, offset: &str) -> Result<java_place> {
        let field = |name: &str| match name {
            "" => Ok(ABSENT),
            _ => self.of(name),
        };
        Ok(java_place {
            base: field(base)?,
            offset: field(offset)?,
        })
    }
}

pub fn layout_of(tables: &Tables) -> Result<java_layout> {
    tables.check_release()?;
    let offsets = Offsets(tables);
    let mut layout = java_layout {
        heaps_at: tables.field("CodeCache::_heaps")?,
        interpreter_at: tables.field("AbstractInterpreter::_code")?,
        call_stub_return_at: tables.field("StubRoutines::_call_stub_return_address")?,
        // A JVM can be built without the shared archive.
        shared_start_at: tables
            .field("MetaspaceObj::_shared_metaspace_base")
            .unwrap_or(0),
        shared_end_at: tables
            .field("MetaspaceObj::_shared_metaspace_top")
            .unwrap_or(0),
        array_length: offsets.of("GrowableArrayBase::_len")?,
        array_data: offsets.of("GrowableArray<int>::_data")?,
        queue_start: offsets.of("StubQueue::_stub_buffer")?,
        queue_bytes: offsets.of("StubQueue::_buffer_limit")?,
        heap_start: offsets.in_heap("_memory", "_low_boundary")?,
        heap_end: offsets.in_heap("_memory", "_high_boundary")?,
        heap_segment_map: offsets.in_heap("_segmap", "_low_boundary")?,
        heap_segment_shift: offsets.of("CodeHeap::_log2_segment_size")?,
        block_bytes: offsets.size("HeapBlock")?,
        blob_name: offsets.of("CodeBlob::_name")?,
        blob_bytes: offsets.of("CodeBlob::_size")?,
        blob_header_bytes: offsets.of("CodeBlob::_header_size")?,
        blob_frame_words: offsets.of("CodeBlob::_frame_size")?,
        blob_frame_built: offsets.of("CodeBlob::_frame_complete_offset")?,
        nmethod_bytes: offsets.size("nmethod")?,
        blob_method: offsets.first_of(&["nmethod::_method", "CompiledMethod::_method"])?,
        blob_compilation: offsets.of("nmethod::_compile_id")?,
        blob_original_pc: offsets.of("nmethod::_orig_pc_offset")?,
        pc_desc_bytes: offsets.size("PcDesc")?,
        excluded_bytes: (tables.release > 17).into(),
        const_method: offsets.of("Method::_constMethod")?,
        method_bytes: offsets.size("ConstMethod")?,
        method_pool: offsets.of("ConstMethod::_constants")?,
        method_words: offsets.of("ConstMethod::_constMethod_size")?,
        method_flags: offsets.first_of(&["ConstMethod::_flags", "ConstMethod::_flags._flags"])?,
        method_code_bytes: offsets.of("ConstMethod::_code_size")?,
        method_name: offsets.of("ConstMethod::_name_index")?,
        pool_bytes: offsets.size("ConstantPool")?,
        pool_holder: offsets.of("ConstantPool::_pool_holder")?,
        pool_file: offsets.of("ConstantPool::_source_file_name_index")?,
        class_name: offsets.of("Klass::_name")?,
        symbol_length: offsets.of("Symbol::_length")?,
        symbol_body: offsets.of("Symbol::_body")?,
        bytecode_register: BYTECODE.0,
        bytecode_slot: BYTECODE.1,
        ..from_bytes(&[])
    };
    if tables.release < 25 {
        add_places_within_blob(&mut layout, &offsets)?;
    } else {
        add_places_beside_blob(&mut layout, &offsets)?;
    }
    ensure!(
        layout.nmethod_bytes <= BLOB_COPY_BYTES
            && layout.method_bytes <= METHOD_COPY_BYTES
            && offsets.of("PcDesc::_pc_offset")? == 0
            && offsets.of("PcDesc::_scope_decode_offset")? == 4,
        "its structures are not those of an ordinary build"
    );
    Ok(layout)
}

/// An nmethod has all of its tables after its code.
fn add_places_within_blob(layout: &mut java_layout, offsets: &Offsets<'_>) -> Result<()> {
    layout.code = offsets.place("CodeBlob::_code_begin", "")?;
    layout.pc_descs = offsets.place("", "nmethod::_scopes_pcs_offset")?;
    layout.pc_descs_end = offsets.place("", "nmethod::_dependencies_offset")?;
    layout.scopes = offsets.place("CompiledMethod::_scopes_data_begin", "")?;
    layout.metadata = offsets.place("", "nmethod::_metadata_offset")?;
    layout.deopt_handler = offsets.place("CompiledMethod::_deopt_handler_begin", "")?;
    layout.handle_deopt_handler = offsets.place("CompiledMethod::_deopt_mh_handler_begin", "")?;
    Ok(())
}

/// An nmethod has its tables in two blocks from `malloc`.
fn add_places_beside_blob(layout: &mut java_layout, offsets: &Offsets<'_>) -> Result<()> {
    let immutable = |offset| offsets.place("nmethod::_immutable_data", offset);
    layout.code = offsets.place("", "CodeBlob::_code_offset")?;
    layout.pc_descs = immutable("nmethod::_scopes_pcs_offset")?;
    layout.scopes = immutable("nmethod::_scopes_data_offset")?;
    layout.pc_descs_end = layout.scopes;
    layout.metadata = offsets.place("CodeBlob::_mutable_data", "CodeBlob::_relocation_size")?;
    layout.deopt_handler = offsets.place("", "nmethod::_deopt_handler_offset")?;
    layout.handle_deopt_handler = offsets.place("", "nmethod::_deopt_mh_handler_offset")?;
    Ok(())
}

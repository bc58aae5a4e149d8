//! Which version of V8 a file has, and where that keeps what `bpf/v8.h` reads.
//!
//! node publishes many offsets and type numbers for debuggers, as constants named `v8dbg_*`. Those
//! that it leaves out are known here by the version.

use super::constants::Constants;
use crate::bpf::types::v8_layout;
use crate::objects::elf::{Image, section};
use anyhow::{Context, Result, ensure};
use gimli::UnwindSection;
use rangemap::RangeSet;
use std::ops::Range;

/// What a version does not publish.
struct Unpublished {
    /// Of V8.
    version: (i32, i32),
    node: u8,
    /// The offsets in a `Code` of its `DeoptimizationData`, its flags and its size. Its table of
    /// positions follows the first.
    code_deopt: u16,
    code_flags: u16,
    code_bytes: u16,
    /// The offset in a `BytecodeArray` of its table of positions.
    bytecode_positions: u16,
    /// How many of the first slots of a `DeoptimizationData` are new since node 18.
    new_deopt_slots: u16,
    page: PageLayout,
}

/// Offsets in the record that V8 keeps of each page of its heap.
#[derive(Clone, Copy)]
pub struct PageLayout {
    /// Where the page has the address of its record. None if the record is the page's start.
    pub record: Option<u64>,
    pub flags: u64,
    pub size: u64,
    pub area_start: u64,
    pub area_end: u64,
}

const PAGE_OF_18: PageLayout = PageLayout {
    record: None,
    flags: 8,
    size: 0,
    area_start: 24,
    area_end: 32,
};

const VERSIONS: [Unpublished; 4] = [
    Unpublished {
        version: (10, 2),
        node: 18,
        code_deopt: 16,
        code_flags: 48,
        code_bytes: 40,
        bytecode_positions: 32,
        new_deopt_slots: 0,
        page: PAGE_OF_18,
    },
    Unpublished {
        version: (11, 3),
        node: 20,
        code_deopt: 16,
        code_flags: 48,
        code_bytes: 56,
        bytecode_positions: 32,
        new_deopt_slots: 0,
        page: PAGE_OF_18,
    },
    Unpublished {
        version: (12, 4),
        node: 22,
        code_deopt: 8,
        code_flags: 48,
        code_bytes: 52,
        bytecode_positions: 24,
        new_deopt_slots: 0,
        page: PageLayout {
            record: None,
            flags: 0,
            size: 16,
            area_start: 32,
            area_end: 40,
        },
    },
    Unpublished {
        version: (13, 6),
        node: 24,
        code_deopt: 8,
        code_flags: 52,
        code_bytes: 56,
        bytecode_positions: 24,
        new_deopt_slots: 1,
        page: PageLayout {
            record: Some(8),
            flags: 0,
            size: 16,
            area_start: 72,
            area_end: 56,
        },
    },
];

/// The types after that of a plain function are those of constructors.
const FUNCTION_TYPES: u16 = 16;
/// They take over 1 MiB in every version.
const FEWEST_BYTES_OF_BUILTINS: u64 = 512 << 10;

/// One build of node.
pub struct Layout {
    /// Its major version.
    pub node: u8,
    pub for_bpf: v8_layout,
    pub page: PageLayout,
    /// The size of each bytecode, for each of the three widths of operands in turn.
    pub bytecode_sizes: Vec<u8>,
}

/// The addresses of V8's builtins, which are generated when node is built.
pub fn builtins(image: &Image) -> Option<Range<u64>> {
    let symbols = image.symbols.iter();
    let mut builtins = symbols.filter(|symbol| symbol.name.starts_with(b"Builtins_"));
    match (builtins.next(), builtins.last()) {
        (Some(first), Some(last)) => Some(first.address..last.address.saturating_add(last.size)),
        _ => longest_without_rules(image).ok()?,
    }
}

/// In a stripped file, the builtins are the one long stretch of code with no unwind rules.
fn longest_without_rules(image: &Image) -> Result<Option<Range<u64>>> {
    image.read(|elf| {
        let (address, data) = section(elf, ".eh_frame")?.context("it has no unwind rules")?;
        let frames = gimli::EhFrame::new(&data, gimli::LittleEndian);
        let bases = gimli::BaseAddresses::default().set_eh_frame(address);
        let mut entries = frames.entries(&bases);
        let mut described = RangeSet::new();
        while let Some(entry) = entries.next()? {
            if let gimli::CieOrFde::Fde(partial) = entry {
                let function = partial.parse(gimli::EhFrame::cie_from_offset)?;
                let range = function.initial_address()..function.end_address();
                described.extend((!range.is_empty()).then_some(range));
            }
        }
        let gaps = image.code.iter().flat_map(|code| described.gaps(code));
        let longest = gaps.max_by_key(|gap| gap.end - gap.start);
        Ok(longest.filter(|gap| gap.end - gap.start >= FEWEST_BYTES_OF_BUILTINS))
    })
}

/// The offset of the builtins in the file, and their size.
fn offsets_of_builtins(image: &Image) -> Option<(u32, u32)> {
    let range = builtins(image)?;
    let start = image.offset_of(range.start)?;
    Some((start as u32, (range.end - range.start) as u32))
}

fn version_of(constants: &Constants) -> Result<&'static Unpublished> {
    let (major, minor) = constants.version().context("it has no version of V8")?;
    let known = VERSIONS.iter().find(|it| it.version == (major, minor));
    known.with_context(|| {
        let nodes: Vec<String> = VERSIONS.iter().map(|it| it.node.to_string()).collect();
        format!(
            "it has V8 {major}.{minor}, and memtap knows only that of node {}",
            nodes.join(", ")
        )
    })
}

/// The error says why this build cannot be read.
pub fn layout_of(image: &Image, constants: &Constants) -> Result<Layout> {
    let known = version_of(constants)?;
    ensure!(
        constants.get("TaggedSize")? == 8,
        "it is built with compressed pointers"
    );
    let type_of = |class: &str| constants.get(&format!("type_{class}"));
    let offset = |field: &str| constants.get(&format!("class_{field}"));
    let slot = |index: u16| 16 + 8 * (index + known.new_deopt_slots);
    let (builtins_start, builtins_bytes) =
        offsets_of_builtins(image).context("its builtins cannot be found")?;
    let for_bpf = v8_layout {
        builtins_start,
        builtins_bytes,
        first_function_type: type_of("JSFunction")?,
        function_types: match constants.get("LastJSFunctionType") {
            Ok(last) => last.wrapping_sub(type_of("JSFunction")?).wrapping_add(1),
            Err(_) => FUNCTION_TYPES,
        },
        shared_type: type_of("SharedFunctionInfo")?,
        script_type: type_of("Script")?,
        debug_info_type: type_of("DebugInfo")?,
        scope_type: type_of("ScopeInfo")?,
        bytecode_type: type_of("BytecodeArray")?,
        interpreter_data_type: type_of("InterpreterData")?,
        bytes_type: type_of("ByteArray")?,
        trusted_bytes_type: type_of("TrustedByteArray").or(type_of("ByteArray"))?,
        code_type: type_of("Code")?,
        // In node 18 the instructions are in the `Code` itself.
        stream_type: type_of("InstructionStream").or(type_of("Code"))?,
        stream_header: offset("InstructionStream__instruction_start")
            .or(offset("Code__instruction_start"))?,
        function_shared: offset("JSFunction__shared")?,
        shared_name: offset("SharedFunctionInfo__name_or_scope_info")?,
        shared_script: offset("SharedFunctionInfo__script")
            .or(offset("SharedFunctionInfo__script_or_debug_info"))?,
        shared_number: offset("SharedFunctionInfo__flags")?.wrapping_add(4),
        scope_variables: (constants.get("scopeinfo_idx_first_vars")? % 256 + 1) * 8,
        bytecode_header: offset("BytecodeArray__data")?,
        bytecode_positions: known.bytecode_positions,
        code_deopt: known.code_deopt,
        code_positions: known.code_deopt + 8,
        code_flags: known.code_flags,
        code_bytes: known.code_bytes,
        deopt_literals: slot(2),
        deopt_number: slot(5),
        deopt_shared: slot(6),
        deopt_inlining: slot(7),
        baseline_kind: constants.get("CodeKindBaseline")?,
        wasm_marker: constants.get("frametype_WasmFrame")?.wrapping_mul(2),
        // Only this version's translations are known. Elsewhere Maglev is seldom on.
        maglev_kind: match known.node {
            24 => constants.get("CodeKindBaseline")?.wrapping_add(1),
            _ => 0,
        },
        unused: 0,
    };
    Ok(Layout {
        node: known.node,
        for_bpf,
        page: known.page,
        bytecode_sizes: constants.bytecode_sizes.clone(),
    })
}

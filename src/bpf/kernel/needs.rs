//! Whether a kernel has what the programs use. Neither its version nor one new type can tell,
//! because enterprise kernels take later features piece by piece: one can have maple trees and
//! still keep mappings in the older tree.

use anyhow::{Result, ensure};
use libbpf_rs::btf::types::{Array, Composite, Enum, Struct};
use libbpf_rs::btf::{Btf, BtfType};

const CURE: &str = "memtap needs Linux 6.1 or later, or a kernel with those parts backported";

/// The helpers that came after the ring buffer's. Without one, the verifier would name only its
/// number.
const HELPERS: [&str; 7] = [
    "get_current_task_btf",
    "get_func_ip",
    "get_attach_cookie",
    "task_pt_regs",
    "loop",
    "get_func_arg",
    "map_lookup_percpu_elem",
];

/// The newest fields. Any other that a program reads and the kernel lacks is named when loading
/// fails.
const FIELDS: [(&str, &str); 2] = [("mm_struct", "mm_mt"), ("signal_struct", "group_exec_task")];

/// `bpf/vma.h` counts on these numbers of pivots. Relocation mends offsets, but would not notice
/// another length.
const PIVOTS: [(&str, usize); 2] = [("maple_range_64", 15), ("maple_arange_64", 9)];

pub fn check(btf: &Btf<'_>) -> Result<()> {
    let mut missing = Vec::new();
    for helper in HELPERS {
        if !has_helper(btf, helper) {
            missing.push(format!("the helper bpf_{helper}"));
        }
    }
    for (structure, field) in FIELDS {
        if type_of_field(btf, structure, field).is_none() {
            missing.push(format!("the field {structure}.{field}"));
        }
    }
    for (node, count) in PIVOTS {
        let pivots =
            type_of_field(btf, node, "pivot").and_then(|pivots| Array::try_from(pivots).ok());
        if pivots.is_none_or(|pivots| pivots.capacity() != count) {
            missing.push(format!("the field {node}.pivot[{count}]"));
        }
    }
    ensure!(
        missing.is_empty(),
        "this kernel lacks {}; {CURE}",
        missing.join(", ")
    );
    Ok(())
}

/// Says which field a program could not do without, if libbpf's log shows that this is why it did
/// not load.
pub fn explain_missing_field(log: &str) -> Option<String> {
    // The rest of the line is like `<byte_off> [42] struct inode.i_ino (0:0 @ offset 0)`.
    let (_, rest) = log.split_once("failed to resolve CO-RE relocation ")?;
    let (_, rest) = rest.lines().next()?.split_once("] ")?;
    let field = rest.split(" (").next()?;
    Some(format!(
        "this kernel lacks {field}; {CURE}. If this is such a kernel, please report it, with its \
         version"
    ))
}

fn has_helper(btf: &Btf<'_>, name: &str) -> bool {
    let name = format!("BPF_FUNC_{name}");
    let helpers = btf.type_by_name::<Enum>("bpf_func_id");
    helpers.is_some_and(|helpers| {
        helpers
            .iter()
            .any(|helper| helper.name == Some(name.as_ref()))
    })
}

fn type_of_field<'btf>(btf: &'btf Btf<'_>, structure: &str, field: &str) -> Option<BtfType<'btf>> {
    find_member(btf, *btf.type_by_name::<Struct>(structure)?, field)
}

/// Also looks inside members that have no name, as C does. Most of `mm_struct` is in one.
fn find_member<'btf>(
    btf: &'btf Btf<'_>,
    outer: BtfType<'btf>,
    field: &str,
) -> Option<BtfType<'btf>> {
    Composite::try_from(outer).ok()?.iter().find_map(|member| {
        let inner = btf
            .type_by_id::<BtfType>(member.ty)?
            .skip_mods_and_typedefs();
        match member.name {
            None => find_member(btf, inner, field),
            Some(name) => (name == field).then_some(inner),
        }
    })
}

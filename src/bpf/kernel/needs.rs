//! Whether a kernel has what the programs use. Neither its version nor one new type can tell,
//! because enterprise kernels take later features piece by piece: one can have maple trees and
//! still keep mappings in the older tree.

use anyhow::{Result, ensure};
use libbpf_rs::btf::types::{Array, Composite, Enum, Func, Struct};
use libbpf_rs::btf::{Btf, BtfType};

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

/// `bpf/maple_tree.h` counts on these numbers of pivots. Relocation mends offsets, but would not notice
/// another length.
const PIVOTS: [(&str, usize); 2] = [("maple_range_64", 15), ("maple_arange_64", 9)];

/// `release` is the first of Linux that has them all.
pub fn refuse(missing: &[String], release: &str) -> Result<()> {
    ensure!(
        missing.is_empty(),
        "this kernel lacks {}; that needs Linux {release} or later, or a kernel with those parts \
         backported",
        missing.join(", ")
    );
    Ok(())
}

/// Any other field that a program reads and the kernel lacks is named when loading fails.
pub fn check_basic(btf: &Btf<'_>) -> Result<()> {
    let mut missing = missing_helpers(btf, &["ringbuf_output"]);
    // The tool runs some programs itself.
    if btf
        .type_by_name::<Func>("bpf_prog_test_run_raw_tp")
        .is_none()
    {
        missing.push("test runs of raw tracepoint programs".into());
    }
    if type_of_field(btf, "mm_struct", "mm_rb").is_none() {
        missing.extend(missing_of_maple_trees(btf));
    }
    refuse(&missing, "5.10")
}

pub fn lacks_for_full(btf: &Btf<'_>) -> Vec<String> {
    let mut missing = missing_helpers(btf, &HELPERS);
    missing.extend(missing_of_maple_trees(btf));
    missing.extend(missing_field(btf, "signal_struct", "group_exec_task"));
    missing
}

fn missing_helpers(btf: &Btf<'_>, helpers: &[&str]) -> Vec<String> {
    let missing = helpers.iter().filter(|helper| !has_helper(btf, helper));
    missing
        .map(|helper| format!("the helper bpf_{helper}"))
        .collect()
}

fn missing_field(btf: &Btf<'_>, structure: &str, field: &str) -> Option<String> {
    let is_missing = type_of_field(btf, structure, field).is_none();
    is_missing.then(|| format!("the field {structure}.{field}"))
}

fn missing_of_maple_trees(btf: &Btf<'_>) -> Option<String> {
    let has_other_pivots = |&(node, count): &(&str, usize)| {
        let pivots =
            type_of_field(btf, node, "pivot").and_then(|pivots| Array::try_from(pivots).ok());
        pivots.is_none_or(|pivots| pivots.capacity() != count)
    };
    let other = PIVOTS.into_iter().find(has_other_pivots);
    missing_field(btf, "mm_struct", "mm_mt")
        .or(other.map(|(node, count)| format!("the field {node}.pivot[{count}]")))
}

/// Says which field a program could not do without, if libbpf's log shows that this is why it did
/// not load.
pub fn explain_missing_field(log: &str) -> Option<String> {
    // The rest of the line is like `<byte_off> [42] struct inode.i_ino (0:0 @ offset 0)`.
    let (_, rest) = log.split_once("failed to resolve CO-RE relocation ")?;
    let (_, rest) = rest.lines().next()?.split_once("] ")?;
    let field = rest.split(" (").next()?;
    Some(format!(
        "this kernel lacks {field}; please report that, with the kernel's version"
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

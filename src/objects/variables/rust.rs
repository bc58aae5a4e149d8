//! Sees through the types of Rust's standard library. Most of them are wrappers, whose fields only
//! have to be left out of paths. The collections keep untyped pointers, or pointers to a part of a
//! node.

use super::records::{Record, key_label};
use super::type_names::rust_name;
use super::types::{Field, POINTER_SIZE, Shape, Type, TypeId, Types};

/// Crates whose fields mean nothing to the programs that use them.
const LIBRARIES: [&str; 7] = [
    "alloc",
    "core",
    "hashbrown",
    "lazy_static",
    "lock_api",
    "once_cell",
    "std",
];

/// The fields that a structure of Rust has in paths.
pub fn fields(types: &mut Types, mut record: Record<'_>) -> Option<Vec<Field>> {
    let names: Vec<&str> = record.fields.iter().map(|it| &*it.name).collect();
    let is_builtin = ["&", "*", "alloc::boxed::Box<"]
        .iter()
        .any(|start| record.name.starts_with(start));
    if is_builtin && matches!(names[..], ["data_ptr", "length"] | ["pointer", "vtable"]) {
        return wide_pointer(types, &record);
    }
    let is_library = record.name.split_once("::");
    let is_library = is_library.is_some_and(|(name, _)| LIBRARIES.contains(&name));
    let is_newtype = names == ["__0"];
    for field in &mut record.fields {
        if is_library || is_newtype {
            field.label = "".into();
        } else if let Some(index) = field.name.strip_prefix("__")
            && index.parse::<u32>().is_ok()
        {
            field.label = format!(".{index}").into();
        }
    }
    match record.template {
        "alloc::string::String" | "std::path::PathBuf" | "std::ffi::os_str::OsString" => {
            let characters = types.opaque(&rust_name(record.name))?;
            only_pointer(types, &record, characters)
        }
        "alloc::raw_vec::RawVec" => {
            let element = types.argument(&record, 0)?;
            let elements = types.array_of(element, None)?;
            only_pointer(types, &record, elements)
        }
        // The pointer leads to the control bytes, and the entries fill the block up to those.
        "hashbrown::raw::RawTable" => {
            let mut entry = types.argument(&record, 0)?;
            if record.name.starts_with("hashbrown::raw::RawTable<(") {
                entry = types.map_entry(entry)?;
            }
            let entries = types.array_of(entry, None)?;
            only_pointer(types, &record, entries)
        }
        "alloc::collections::btree::node::LeafNode" => tree_node(types, record),
        "alloc::collections::linked_list::LinkedList" => {
            for field in &mut record.fields {
                field.label = "[]".into();
            }
            Some(record.fields)
        }
        // Of a slice, the debug information has only the first element.
        "alloc::sync::ArcInner" | "alloc::rc::RcInner" | "alloc::rc::RcBox"
            if is_of_slice(types, record.id) =>
        {
            let value = record.fields.last_mut()?;
            value.type_id = types.array_of(value.type_id, None)?;
            Some(record.fields)
        }
        _ => Some(record.fields),
    }
}

/// `[T]` has no semicolon outside its element's name, and `[T; 4]` has.
fn is_of_slice(types: &Types, id: TypeId) -> bool {
    let name = types[id].name.as_deref().unwrap_or_default();
    let length = name.strip_suffix(']').and_then(|it| it.rsplit_once("; "));
    name.starts_with('[') && length.is_none_or(|(_, digits)| digits.parse::<u64>().is_err())
}

/// The first pointer is the collection's own. Any other is its allocator's.
fn only_pointer(types: &mut Types, record: &Record<'_>, to: TypeId) -> Option<Vec<Field>> {
    let pointers = types.pointers(&record.fields);
    Some(vec![types.retarget(pointers.first()?, "", to)?])
}

/// A pointer with a length or a table of methods beside it.
fn wide_pointer(types: &mut Types, record: &Record<'_>) -> Option<Vec<Field>> {
    let prefixes = ["&mut ", "&", "*const ", "*mut ", "alloc::boxed::Box<"];
    let target = prefixes
        .iter()
        .find_map(|it| record.name.strip_prefix(it))?;
    let declared = types.pointers(&record.fields).first()?.pointee?;
    let pointee = if target.starts_with('[') {
        types.array_of(declared, None)?
    } else if target == "str" || target.starts_with("str,") {
        types.opaque("str")?
    } else {
        declared
    };
    only_pointer(types, record, pointee)
}

/// Every pointer to a node of a B-tree is declared as one to a leaf. An inner node is a leaf with
/// the pointers to its children after it.
fn tree_node(types: &mut Types, record: Record<'_>) -> Option<Vec<Field>> {
    let is_set = types.argument(&record, 1).and_then(|it| types[it].size) == Some(0);
    let link = types.pointer_to(Some(record.id))?;
    let mut fields = Vec::new();
    for field in &record.fields {
        let type_id = match (&*field.name, types[field.type_id].shape.clone()) {
            ("parent", _) => link,
            ("vals", _) => field.type_id,
            ("keys", Shape::Array { element, label }) => {
                let key = [Field::new(0, key_label(is_set), element)];
                let size = types[element].size;
                let element = types.add(Type::new(None, size, Shape::Record(key.into())))?;
                let size = types[field.type_id].size;
                types.add(Type::new(None, size, Shape::Array { element, label }))?
            }
            _ => continue,
        };
        fields.push(Field::new(field.offset, "", type_id));
    }
    let edges = Shape::Array {
        element: link,
        label: "",
    };
    let end = record.entry.size?.checked_next_multiple_of(POINTER_SIZE)?;
    fields.push(Field::new(
        end,
        "",
        types.add(Type::new(None, None, edges))?,
    ));
    Some(fields)
}

//! Sees through the containers of the C++ library. Their pointers are declared as leading to a
//! node's links, and say nothing of the value behind those. Offsets within a container come from
//! the debug information. Those within a node are fixed by the ABIs of libstdc++ and libc++.

use super::records::{Pointer, Record};
use super::type_names::{is_outermost_template, short_type_name};
use super::types::{Field, POINTER_SIZE, Shape, Type, TypeId, Types};

const STRING_SIZE: u64 = 32;

/// What a node has before its value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Header {
    /// The words that point to other nodes.
    links: &'static [u64],
    size: u64,
}

const ONE_LINK: Header = Header {
    links: &[0],
    size: 8,
};
const TWO_LINKS: Header = Header {
    links: &[0, 1],
    size: 16,
};
/// The first word has the node's colour.
const TREE: Header = Header {
    links: &[1, 2, 3],
    size: 32,
};
/// Here the colour is a byte after the links.
const LLVM_TREE: Header = Header {
    links: &[0, 1, 2],
    size: 25,
};
/// The second word is the key's hash.
const LLVM_HASH: Header = Header {
    links: &[0],
    size: 16,
};

/// A block that has some links to its like, and then one element of a container.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Node {
    header: Header,
    value: TypeId,
    is_of_map: bool,
}

/// The fields that a structure of C or C++ has in paths.
pub fn fields(types: &mut Types, mut record: Record<'_>) -> Option<Vec<Field>> {
    if !record.name.starts_with("std::") && !record.name.starts_with("__gnu_cxx::") {
        forget_back_links(types, &mut record.fields);
        return Some(with_flexible_end(types, record.fields));
    }
    for field in &mut record.fields {
        if field.name.starts_with('_') || is_adaptor(record.template) {
            field.label = "".into();
        }
    }
    // A class within a container, such as `std::vector<int>::iterator`, is not that container.
    if !is_outermost_template(record.name) {
        return Some(record.fields);
    }
    let template = record.template.rsplit("::").next()?;
    match template {
        "vector" => vector(types, &record).or(Some(record.fields)),
        "basic_string" => string(types, &record),
        "_Deque_base" => deque(types, &record),
        "__deque_base" | "deque" => llvm_deque(types, &record).or(Some(record.fields)),
        "_List_base" | "__list_imp" => nodes(types, &record, TWO_LINKS, 0),
        "_Fwd_list_base" | "__forward_list_base" => nodes(types, &record, ONE_LINK, 0),
        "_Rb_tree" => nodes(types, &record, TREE, 1),
        "__tree" => nodes(types, &record, LLVM_TREE, 0),
        "_Hashtable" => nodes(types, &record, ONE_LINK, 1),
        "__hash_table" => nodes(types, &record, LLVM_HASH, 0),
        // Only its table of virtual functions tells what a control block is.
        "__shared_count" | "__weak_count" => Some(vec![Field::new(0, "", types.pointer_to(None)?)]),
        "shared_ptr" | "weak_ptr" => {
            let untyped = types.pointer_to(None)?;
            let control = record
                .fields
                .iter_mut()
                .filter(|it| &*it.name == "__cntrl_");
            control.for_each(|field| field.type_id = untyped);
            Some(record.fields)
        }
        // libc++'s block from `std::make_shared` declares only bytes where the object is.
        "__shared_ptr_emplace" => {
            let storage = record.fields.iter().find(|it| &*it.name == "__storage_")?;
            Some(vec![Field::new(
                storage.offset,
                "",
                types.argument(&record, 0)?,
            )])
        }
        "__aligned_buffer" | "__aligned_membuf" => {
            Some(vec![Field::new(0, "", types.argument(&record, 0)?)])
        }
        _ => Some(record.fields),
    }
}

fn is_adaptor(template: &str) -> bool {
    ["::queue", "::stack", "::priority_queue"]
        .iter()
        .any(|name| template.ends_with(name))
}

/// A list of the BSD kind points back with the address of a link, which is not that of a table.
fn forget_back_links(types: &mut Types, fields: &mut [Field]) {
    for field in fields {
        if let Shape::Pointer(Some(pointee)) = types[field.type_id].shape
            && types[pointee].is_guessed_table
            && ["prev", "last", "tail"]
                .iter()
                .any(|it| field.name.contains(it))
            && let Some(untyped) = types.pointer_to(None)
        {
            field.type_id = untyped;
        }
    }
}

/// Before C99, an array that fills the rest of a block was declared with one element, or none.
fn with_flexible_end(types: &mut Types, mut fields: Vec<Field>) -> Vec<Field> {
    if let Some(last) = fields.last_mut()
        && let Shape::Array { element, .. } = types[last.type_id].shape
        && types[last.type_id].size <= types[element].size
        && let Some(flexible) = types.array_of(element, None)
    {
        last.type_id = flexible;
    }
    fields
}

fn find(types: &mut Types, record: &Record<'_>, names: &[&str]) -> Option<Pointer> {
    let pointers = types.pointers(&record.fields);
    pointers.into_iter().find(|it| names.contains(&&*it.name))
}

/// The array that a pointer to its first element leads to.
fn elements(types: &mut Types, first: &Pointer) -> Option<TypeId> {
    let pointee = first.pointee?;
    match types[pointee].shape {
        Shape::Array { element, .. } if types[pointee].is_guessed_table => {
            types.array_of(element, None)
        }
        _ => types.array_of(pointee, None),
    }
}

/// The pointers to the ends are left out, because they can point at the next block.
fn vector(types: &mut Types, record: &Record<'_>) -> Option<Vec<Field>> {
    let start = find(types, record, &["_M_start", "__begin_"])?;
    let elements = elements(types, &start)?;
    Some(vec![types.retarget(&start, "", elements)?])
}

fn string(types: &mut Types, record: &Record<'_>) -> Option<Vec<Field>> {
    let characters = types.opaque(&short_type_name(record.name))?;
    // Clang leaves out the type of the member that has libstdc++'s pointer, which is the first.
    let offset = find(types, record, &["__data_"]).map_or(0, |it| it.offset);
    let pointer = types.pointer_to(Some(characters))?;
    Some(vec![Field::new(offset, "", pointer)])
}

/// Its elements are in chunks, and its map is an array of pointers to those.
fn deque(types: &mut Types, record: &Record<'_>) -> Option<Vec<Field>> {
    let first = find(types, record, &["_M_first"])?;
    let chunk = elements(types, &first)?;
    let map = table(types, "deque index", "", chunk)?;
    let mut fields = Vec::new();
    for pointer in types.pointers(&record.fields) {
        match &*pointer.name {
            "_M_map" | "_M_node" => fields.push(types.retarget(&pointer, "", map)?),
            "_M_cur" | "_M_first" => fields.push(types.retarget(&pointer, "", chunk)?),
            _ => {}
        }
    }
    Some(fields)
}

/// libc++ has only the map.
fn llvm_deque(types: &mut Types, record: &Record<'_>) -> Option<Vec<Field>> {
    let first = find(types, record, &["__first_"])?;
    let element = types.argument(record, 0)?;
    let chunk = types.array_of(element, None)?;
    let map = table(types, "deque index", "", chunk)?;
    Some(vec![types.retarget(&first, "", map)?])
}

/// A block that is full of pointers.
fn table(types: &mut Types, name: &str, label: &'static str, to: TypeId) -> Option<TypeId> {
    let element = types.pointer_to(Some(to))?;
    types.add(Type::new(Some(name), None, Shape::Array { element, label }))
}

/// A container with a node for each element, whose type is the template's argument at `position`.
fn nodes(
    types: &mut Types,
    record: &Record<'_>,
    header: Header,
    position: usize,
) -> Option<Vec<Field>> {
    let mut value = types.argument(record, position)?;
    // In libstdc++ the first argument is the key, and a set has nothing else.
    let mut is_of_map = types.argument(record, 0) != Some(value);
    // libc++ wraps the pair of a map.
    let name = types[value].name.clone().unwrap_or_default();
    if name.starts_with("std::__value_type<") || name.starts_with("std::__hash_value_type<") {
        value = types.fields(value).first()?.type_id;
        is_of_map = true;
    }
    let name = types[value].name.clone();
    let shape = Shape::Node(Node {
        header,
        value,
        is_of_map,
    });
    let node = types.add(Type::new(name.as_deref(), None, shape))?;
    let mut fields = Vec::new();
    for pointer in types.pointers(&record.fields) {
        let pointee = pointer.pointee.map(|it| &types[it]);
        let is_table = pointee.is_some_and(|it| it.is_guessed_table);
        let name = pointee
            .and_then(|it| it.name.as_deref())
            .unwrap_or_default();
        // Any other pointer is the comparator's or the allocator's.
        if !(name.starts_with("std::_") && name.contains("_node")) {
            continue;
        }
        fields.push(if is_table {
            let buckets = table(types, "hash buckets", "[]", node)?;
            types.retarget(&pointer, "", buckets)?
        } else {
            types.retarget(&pointer, "[]", node)?
        });
    }
    Some(fields)
}

impl Types {
    /// This waits until it is needed, because the value can contain the container that is being
    /// read, as in `struct Tree { std::list<Tree> children; }`.
    pub fn lay_out_node(&mut self, id: TypeId, node: Node) -> Option<Vec<Field>> {
        let link = self.pointer_to(Some(id))?;
        let links = node.header.links.iter().map(|word| word * POINTER_SIZE);
        let mut fields: Vec<Field> = links.map(|offset| Field::new(offset, "", link)).collect();
        let offset = node
            .header
            .size
            .checked_next_multiple_of(self.alignment(node.value))?;
        let value = if node.is_of_map {
            self.map_entry(node.value)?
        } else {
            node.value
        };
        fields.push(Field::new(offset, "", value));
        Some(fields)
    }

    /// A type for a structure that is declared and has no one definition.
    pub fn undefined(&mut self, name: &str) -> Option<TypeId> {
        let short = short_type_name(name);
        let opaque = self.opaque(&short)?;
        // Clang leaves the description of strings to the library's own debug information.
        if !name.starts_with("std::__cxx11::basic_string<") || short.contains('<') {
            return Some(opaque);
        }
        let fields = [Field::new(0, "", self.pointer_to(Some(opaque))?)];
        let shape = Shape::Record(fields.into());
        self.add(Type::new(Some(&short), Some(STRING_SIZE), shape))
    }
}

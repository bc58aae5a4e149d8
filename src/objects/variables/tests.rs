//! The variables and types of small programs, built in each of the ways that DWARF differs.

use super::layout::Member;
use super::symbols::Variable;
use super::*;
use crate::objects::elf::Image;
use object::{Object, ObjectSection};
use proptest::prelude::*;
use std::collections::BTreeSet;
use std::process::Command;
use std::sync::LazyLock;

const BUDGET: u64 = 64 << 20;

/// Runs a shell command among the workloads, and returns the files that it made in `$OUT`.
fn build<const N: usize>(command: &str, files: [&str; N]) -> [Vec<u8>; N] {
    let out = tempfile::tempdir().unwrap();
    let built = Command::new("sh")
        .args(["-c", command])
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads"))
        .env("OUT", out.path())
        .output()
        .unwrap();
    assert!(built.status.success(), "{command}: {built:?}");
    files.map(|name| std::fs::read(out.path().join(name)).unwrap())
}

fn compile(command: &str) -> Vec<u8> {
    let [program] = build(&format!("{command} -o $OUT/program"), ["program"]);
    program
}

fn image(bytes: &[u8]) -> Image {
    Image::from_bytes(bytes, BUDGET).unwrap()
}

static C_PROGRAM: LazyLock<Vec<u8>> = LazyLock::new(|| compile("cc -g paths.c paths_store.c"));
static CPP_PROGRAM: LazyLock<Vec<u8>> = LazyLock::new(|| compile("c++ -std=c++17 -g paths.cpp"));

struct Program {
    variables: Variables,
    declarations: Declarations,
}

impl Program {
    fn new(bytes: &[u8]) -> Self {
        Self::read(&image(bytes), None, None).unwrap()
    }

    fn read(image: &Image, debug: Option<&Image>, supplement: Option<&Image>) -> Option<Self> {
        Some(Self {
            variables: Variables::read(image, debug).ok()?,
            declarations: Declarations::of_files(image, debug, supplement).ok()??,
        })
    }

    /// Each variable that has a declaration, under its best name.
    fn declared(&mut self) -> Vec<(String, Declared)> {
        let data = self.variables.data.iter();
        let data = data.map(|it| (Address::Data(it.range.start), it));
        let local = self.variables.thread_local.iter();
        let local = local.map(|it| (Address::ThreadLocal(it.range.start), it));
        let declared = data.chain(local).filter_map(|(address, variable)| {
            let declared = self.declarations.variable(address)?;
            let name = declared.name.clone();
            Some((name.unwrap_or(variable.name.to_string()), declared))
        });
        declared.collect()
    }

    fn variable(&mut self, name: &str) -> Declared {
        let found = self.declared().into_iter().find(|(it, _)| it == name);
        found.unwrap_or_else(|| panic!("no {name}")).1
    }

    fn pointee(&mut self, variable: &str) -> TypeId {
        let pointer = self.variable(variable).type_id.unwrap();
        let member = self.declarations.member(pointer, 0).unwrap();
        member.pointee.unwrap()
    }

    /// The path to each kind of block that can be reached, with the name of its type.
    fn paths(&mut self, name: &str, of: TypeId) -> BTreeSet<String> {
        let mut paths = BTreeSet::new();
        let mut pending = vec![(name.to_owned(), vec![of])];
        while let Some((path, types)) = pending.pop()
            && paths.len() < 200
        {
            let of = types[types.len() - 1];
            let end = self.declarations.size(of).unwrap_or(1024).min(4096);
            // A flexible array starts at the end.
            let end = if types.len() > 1 { end + 32 } else { end };
            for offset in (0..end).step_by(8) {
                let member = self.declarations.member(of, offset);
                let folded = self.declarations.fold_offset(of, offset);
                assert_eq!(self.declarations.member(of, folded), member);
                let Some(Member {
                    path: step,
                    pointee,
                }) = member
                else {
                    continue;
                };
                let name = pointee.and_then(|it| self.declarations.name(it));
                let line = format!("{path}{step}: {}", name.as_deref().unwrap_or("?"));
                let is_link = pointee.is_some_and(|it| types.contains(&it));
                if !is_link && paths.insert(line) {
                    let further = pointee.map(|it| [&types[..], &[it]].concat());
                    pending.extend(further.map(|types| (format!("{path}{step}"), types)));
                }
            }
        }
        paths
    }

    /// `expected` has a line for each path, and none is missing for the variables that it names.
    #[track_caller]
    fn assert_paths(&mut self, expected: &str, how: &str) {
        let expected: BTreeSet<String> = expected.lines().map(|it| it.trim().into()).collect();
        let variable = |line: &String| {
            let path = line.split(": ").next().unwrap();
            path.split(['.', '[']).next().unwrap().to_owned()
        };
        let mut found = BTreeSet::new();
        for name in expected.iter().map(variable).collect::<BTreeSet<_>>() {
            let of = self.variable(&name).type_id.unwrap();
            found.extend(self.paths(&name, of));
        }
        let missing: Vec<_> = expected.difference(&found).collect();
        let extra: Vec<_> = found.difference(&expected).collect();
        assert!(
            missing.is_empty() && extra.is_empty(),
            "{how}: missing {missing:#?}, extra {extra:#?}"
        );
    }
}

const C_PATHS: &str = "server.db: db
    server.db.dict: dict
    server.db.dict.table: item*[]
    server.db.dict.table[]: item
    server.db.dict.table[].text: char
    server.store: store
    server.store.items: item
    server.store.items.text: char
    server.row: row
    server.row.cells[]: char
    server.old_row: old_row
    server.old_row.cells[]: char
    server.slots[][].name: char
    server.anonymous: char
    server.either.text: char
    server.unsure: ?
    server.context: ?
    server.buffer: buffer_t
    server.buffer.wide: wchar_t
    server.last_link: ?
    remember::cache[]: char
    scratch[]: char
    current: item
    current.text: char
    node: node
    node.key: char
    store_node: node
    store_node.value: char";

fn assert_c(mut program: Program, how: &str) {
    program.assert_paths(C_PATHS, how);
    assert_eq!(program.pointee("current"), program.pointee("store_item"));
    let server = program.variable("server");
    assert!(server.file.unwrap().ends_with("/paths.c"), "{how}");
    let source = include_str!("../../../tests/workloads/paths.c");
    let index = source.lines().position(|line| line == "} server;");
    assert_eq!(server.line, index.map(|it| it as u32 + 1), "{how}");
}

#[test]
fn c_has_the_same_paths_however_it_is_built() {
    for how in [
        "cc -gdwarf-5 -O2",
        "cc -gdwarf-4 -gz",
        "cc -gdwarf-2 -no-pie",
        "cc -g -gdwarf64",
        "cc -g -O2 -flto -rdynamic",
        "cc -gdwarf-4 -fdebug-types-section",
        "cc -gdwarf-5 -fdebug-types-section",
        "cc -g -shared -fPIC",
        "clang -gdwarf-5",
        "clang -gdwarf-4 -O2",
    ] {
        let program = compile(&format!("{how} paths.c paths_store.c"));
        assert_c(Program::new(&program), how);
    }
}

#[test]
fn a_stripped_program_has_them_from_its_debug_file_and_that_files_supplement() {
    let files = build(
        "cc -g paths.c paths_store.c -o $OUT/program && cd $OUT && cp program twin && \
         dwz -m shared program twin && objcopy --only-keep-debug program debug && strip program",
        ["program", "debug", "shared"],
    );
    let [stripped, debug, shared] = files.map(|bytes| image(&bytes));
    assert!(Program::read(&stripped, None, None).is_none());
    let program = Program::read(&stripped, Some(&debug), Some(&shared));
    assert_c(program.unwrap(), "dwz");
}

#[test]
fn symbols_give_each_variable_once_under_its_plainest_name() {
    let variables = Variables::read(&image(&C_PROGRAM), None).unwrap();
    let size = |list: &[Variable], name: &str| {
        let variable = list.iter().find(|it| &*it.name == name)?;
        Some(variable.range.end - variable.range.start)
    };
    let sizes = ["cache", "spare", "__spare", "scratch"].map(|it| size(&variables.data, it));
    assert_eq!(sizes, [Some(320), Some(8), None, None]);
    assert_eq!(size(&variables.thread_local, "scratch"), Some(320));
    assert_eq!(variables.storage.unwrap().size, 328);
    let server = variables.data.iter().find(|it| &*it.name == "server");
    let end = server.unwrap().range.end;
    assert!(variables.writable.iter().any(|it| it.contains(&(end - 1))));
}

#[test]
fn a_block_is_an_array_only_of_a_type_that_starts_nothing_else() {
    let mut program = Program::new(&C_PROGRAM);
    let [node, object, item] = ["node", "object", "current"].map(|it| program.pointee(it));
    let declarations = &mut program.declarations;
    let mut path = |of, offset| declarations.member(of, offset).map(|it| it.path);
    assert_eq!(path(node, 16_008).unwrap(), ".key");
    assert_eq!(path(object, 8).unwrap(), ".class_name");
    assert_eq!(path(object, 24), None);
    assert_eq!(path(item, 40), None);
    assert_eq!(declarations.fold_offset(node, 16_008), 8);
    assert_eq!(
        declarations.fold_offset(item, 40),
        declarations.fold_offset(item, 4000)
    );
}

#[test]
fn a_pointer_into_a_block_says_only_what_is_from_there_on() {
    let mut program = Program::new(&C_PROGRAM);
    let [node, item] = ["node", "current"].map(|it| program.pointee(it));
    let declarations = &mut program.declarations;
    let db = declarations.named("db").unwrap();
    let dict = declarations.member(db, 8).unwrap().pointee.unwrap();
    assert_eq!(declarations.entered_at(node, 1600), Some(node));
    assert_eq!(declarations.entered_at(item, 1600), None);
    let table = declarations.member(dict, 8).unwrap().pointee.unwrap();
    assert_eq!(declarations.entered_at(table, 8), None);
    let block = declarations.entered_at(item, 24).unwrap();
    assert_eq!(declarations.name(block), None);
    assert_eq!(declarations.member(block, 16), None);
    assert_eq!(declarations.member(block, 40).unwrap().path, ".text");
}

const CPP_PATHS: &str = "in_vector: Order[]
    in_vector[].note: std::string
    in_deque: deque index
    in_deque: Order[]
    in_deque[].note: std::string
    in_queue: deque index
    in_queue: Order[]
    in_queue[].note: std::string
    in_list[]: Order
    in_list[].note: std::string
    in_forward_list[]: Wide
    in_forward_list[].note: std::string
    in_map[]: std::pair<const int, Order>
    in_map[].note: std::string
    in_set[]: std::string
    in_hash_map: hash buckets
    in_hash_map[]: std::pair<const std::string, std::shared_ptr<Order>>
    in_hash_map[].<key>: std::string
    in_hash_map[]: Order
    in_hash_map[]: ?
    in_hash_map[].note: std::string
    in_optional: std::string[]
    in_optional[]: std::string
    in_derived: shop::Named
    in_derived.name: std::string
    in_tree[]: Tree
    in_tree[].label: std::string
    in_thread: Order[]
    in_thread[].note: std::string
    shop::Catalog::all: std::unique_ptr<Order>[]
    shop::Catalog::all[]: Order
    shop::Catalog::all[].note: std::string
    shop::recent::orders: Order[]
    shop::recent::orders[].note: std::string";

fn assert_cpp(bytes: &[u8], how: &str) {
    let mut program = Program::new(bytes);
    program.assert_paths(CPP_PATHS, how);
    let wide = program.pointee("in_forward_list");
    let declarations = &mut program.declarations;
    let shelf = declarations.named("shop::Shelf<Order, (unsigned long)40>");
    let shared = declarations.named(
        "std::_Sp_counted_ptr_inplace<Order, std::allocator<void>, (__gnu_cxx::_Lock_policy)2>",
    );
    assert_eq!(declarations.name(shared.unwrap()).unwrap(), "Order");
    assert_eq!(declarations.named("Shelf<Order, 40>"), None);
    for (of, offset, path) in [
        (Some(wide), 16, ".note"),
        (shelf, 8, ".name"),
        (shelf, 88, ".goods[].note"),
        (shared, 24, ".note"),
    ] {
        let member = declarations.member(of.unwrap(), offset);
        assert_eq!(member.map(|it| it.path).as_deref(), Some(path), "{how}");
    }
}

#[test]
fn the_containers_of_cpp_lead_to_their_elements() {
    assert_cpp(&CPP_PROGRAM, "gcc");
    for how in ["c++ -gdwarf-4 -fdebug-types-section", "clang++ -g"] {
        assert_cpp(&compile(&format!("{how} -std=c++17 paths.cpp")), how);
    }
}

const RUST_PATHS: &str = "paths::SHOP.by_name: (String, Order)[]
    paths::SHOP.by_name[].<key>: String
    paths::SHOP.by_name[].note: String
    paths::SHOP.names: String[]
    paths::SHOP.names[]: String
    paths::SHOP.by_id: node of BTreeMap<usize, Order>
    paths::SHOP.by_id[].note: String
    paths::SHOP.sorted: node of BTreeSet<String>
    paths::SHOP.sorted[]: String
    paths::SHOP.queue: Order[]
    paths::SHOP.queue[].note: String
    paths::SHOP.list[]: Order
    paths::SHOP.list[].note: String
    paths::SHOP.shared: Arc<Order>[]
    paths::SHOP.shared[]: Order
    paths::SHOP.shared[].note: String
    paths::SHOP.slice: Order[]
    paths::SHOP.slice[].note: String
    paths::SHOP.shared_slice: [Order]
    paths::SHOP.shared_slice[].note: String
    paths::SHOP.events: Event[]
    paths::SHOP.events[].Placed: Order
    paths::SHOP.events[].Placed.note: String
    paths::SHOP.pairs: (usize, Box<str>)[]
    paths::SHOP.pairs[].1: str
    paths::SHOP.wrapped: Order[]
    paths::SHOP.wrapped[].note: String
    paths::LAZY: Order[]
    paths::LAZY[].note: String
    paths::ONCE: Order[]
    paths::ONCE[].note: String
    paths::LOCAL: Rc<Order>[]
    paths::LOCAL[]: Order
    paths::LOCAL[].note: String";

#[test]
fn the_collections_of_rust_lead_to_their_elements() {
    for how in ["", "-Csymbol-mangling-version=v0"] {
        let program = compile(&format!("rustc --edition 2021 -g {how} paths.rs"));
        Program::new(&program).assert_paths(RUST_PATHS, how);
    }
}

#[test]
fn a_file_that_is_too_large_names_the_option() {
    let image = Image::from_bytes(&CPP_PROGRAM, 600 << 10).unwrap();
    let error = Declarations::of_files(&image, None, None).err().unwrap();
    assert!(error.to_string().contains("--max-memory"), "{error}");
}

type Damage = (prop::sample::Index, prop::sample::Index, u8);

fn damage() -> impl Strategy<Value = Vec<Damage>> {
    let byte = prop_oneof![Just(0), Just(255), any::<u8>()];
    prop::collection::vec(
        (
            any::<prop::sample::Index>(),
            any::<prop::sample::Index>(),
            byte,
        ),
        1..12,
    )
}

/// Follows every path of what can still be read. `Program::paths` checks the folding as it goes.
fn explore_damaged(original: &[u8], damage: Vec<Damage>) {
    let elf = object::File::parse(original).unwrap();
    let sections = [
        ".debug_info",
        ".debug_info",
        ".debug_info",
        ".debug_abbrev",
        ".debug_str",
        ".debug_line",
        ".symtab",
    ];
    let mut bytes = original.to_vec();
    for (section, at, value) in damage {
        let section = elf
            .section_by_name(sections[section.index(sections.len())])
            .unwrap();
        let (start, size) = section.file_range().unwrap();
        bytes[start as usize + at.index(size as usize)] = value;
    }
    let Some(mut program) = Program::read(&image(&bytes), None, None) else {
        return;
    };
    let variables = &program.variables.data;
    assert!(variables.is_sorted_by(|a, b| a.range.end <= b.range.start));
    for (name, declared) in program.declared() {
        if let Some(of) = declared.type_id {
            program.paths(&name, of);
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn corrupt_c_is_read_to_an_end(damage in damage()) {
        explore_damaged(&C_PROGRAM, damage);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

    #[test]
    fn corrupt_cpp_is_read_to_an_end(damage in damage()) {
        explore_damaged(&CPP_PROGRAM, damage);
    }
}

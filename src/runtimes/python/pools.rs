//! Finds what the stub needs to see pymalloc's objects: the two tables that lead to it, and the
//! places at which dead objects go onto free lists. The file may be stripped.

use super::layout::{Layout, Statics};
use crate::arch::{self, CapacityTest, Jump};
use crate::objects::allocators::{PoolHook, Pools, Signature};
use crate::objects::elf::{Image, Slots};
use crate::objects::unwind::Rules;
use anyhow::{Context, Result, ensure};
use foldhash::HashSet;
use object::{Object, ObjectSymbol};
use std::ops::Range;

const LARGEST: u32 = 512;
/// A `PyMemAllocatorEx` has a context, and then these.
const FUNCTIONS: [&str; 4] = [
    "alloc(_,size)",
    "alloc(_,count,size)",
    "realloc(_,ptr,size)",
    "free(_,ptr)",
];
const TABLE_BYTES: u64 = 40;
/// The offset of `tp_dealloc` in a type.
const DEALLOCATOR: u64 = 48;
/// A list's length lies at least this far into the interpreter's state. Hardly any other structure
/// is so large, so the offset and the capacity together identify a list.
const LEAST_FIELD: u64 = 0x400;

/// The types that have free lists, each with the capacity of those and the first version that has
/// them. A dict has two. The others are for objects that are not kept, such as iterators.
const FREE_LISTS: [(&str, u64, u8); 8] = [
    ("PyFloat_Type", 100, 10),
    ("PyTuple_Type", 2000, 10),
    ("PyList_Type", 80, 10),
    ("PyDict_Type", 80, 10),
    ("PyContext_Type", 255, 10),
    ("PyLong_Type", 100, 14),
    ("PyMethod_Type", 20, 14),
    ("PyCFunction_Type", 16, 14),
];

struct File<'a> {
    image: &'a Image,
    statics: Statics<'a>,
    slots: Slots,
    rules: Rules,
}

/// The error says why the pools cannot be traced.
pub fn pools_of(image: &Image, layout: &Layout) -> Result<Pools> {
    let file = File {
        image,
        statics: Statics::of(image)?,
        slots: Slots::of(image)?,
        rules: Rules::of(image),
    };
    let [raw, memory, objects] = file
        .tables(layout.minor)
        .context("its allocator's tables were not found")?;
    let functions = file.functions_in(objects);
    ensure!(
        functions == file.functions_in(memory) && functions != file.functions_in(raw),
        "it was built without pymalloc"
    );
    let functions = functions.context("it is a debug build")?;
    let mut hooks = Vec::new();
    for table in [memory, objects] {
        for (index, (function, row)) in (1..).zip(functions.into_iter().zip(FUNCTIONS)) {
            hooks.extend(Signature::of_row(row).map(|signature| PoolHook {
                slot: table + 8 * index,
                function,
                signature,
            }));
        }
    }
    Ok(Pools {
        hooks,
        largest: LARGEST,
        closings: file.closings(layout.minor)?,
    })
}

impl File<'_> {
    fn symbol(&self, name: &str) -> Option<Range<u64>> {
        let found = self.image.read(|elf| {
            let mut symbols = elf.dynamic_symbols().chain(elf.symbols());
            let symbol = symbols.find(|it| !it.is_undefined() && it.name() == Ok(name));
            Ok(symbol.map(|it| it.address()..it.address().saturating_add(it.size())))
        });
        found.ok()?
    }

    /// The function that a word of data points to before anything has run.
    fn function_in(&self, slot: u64) -> Option<u64> {
        let relocated = self.slots.relocated(slot);
        relocated
            .or_else(|| self.statics.word(slot).ok())
            .filter(|&address| self.image.is_code(address))
    }

    /// None unless it is a table with no context.
    fn functions_in(&self, table: u64) -> Option<[u64; 4]> {
        self.statics.word(table).ok().filter(|&word| word == 0)?;
        let [a, b, c, d] = [1, 2, 3, 4].map(|index| self.function_in(table + 8 * index));
        Some([a?, b?, c?, d?])
    }

    fn code(&self, function: &Range<u64>) -> Vec<u8> {
        (self.image).bytes(function.start, function.end - function.start)
    }

    fn addresses_in(&self, function: &Range<u64>) -> Vec<u64> {
        arch::addresses_in(&self.code(function), function.start)
    }

    /// Those of the raw, the memory and the object domain.
    fn tables(&self, minor: u8) -> Option<[u64; 3]> {
        if minor >= 12 {
            // They lie side by side near the start of the runtime's state.
            let runtime = self.symbol("_PyRuntime")?;
            let mut rows = (runtime.step_by(8).take(1024))
                .map(|raw| [raw, raw + TABLE_BYTES, raw + 2 * TABLE_BYTES]);
            return rows.find(|row| row.iter().all(|&it| self.functions_in(it).is_some()));
        }
        // Each of these reads the context and the last function of its table.
        let table_of = |name| {
            let read = self.addresses_in(&self.symbol(name)?);
            let is_table = |&table: &u64| read.contains(&table.wrapping_add(TABLE_BYTES - 8));
            (read.iter().copied().filter(is_table)).find(|&it| self.functions_in(it).is_some())
        };
        Some([
            table_of("PyMem_RawFree")?,
            table_of("PyMem_Free")?,
            table_of("PyObject_Free")?,
        ])
    }

    /// A type's deallocator, or a function that it calls, tests whether its list is full. That shows
    /// which field to look for in the copies that the compiler has made elsewhere.
    fn closings(&self, minor: u8) -> Result<Vec<Jump>> {
        let tests = self.capacity_tests();
        let mut chosen = HashSet::default();
        for (name, capacity, _) in FREE_LISTS.iter().filter(|list| minor >= list.2) {
            let deallocator = (self.symbol(name))
                .and_then(|it| self.function_in(it.start + DEALLOCATOR))
                .and_then(|entry| self.rules.function_at(entry))
                .with_context(|| format!("the deallocator of {name} was not found"))?;
            let callees = self.addresses_in(&deallocator).into_iter();
            let mut near: Vec<_> = callees
                .filter_map(|address| self.rules.function_at(address))
                .collect();
            near.push(deallocator.clone());
            // A libpython can call this one through its linkage table.
            if *name == "PyFloat_Type" {
                near.extend(self.symbol("_PyFloat_ExactDealloc"));
            }
            let fitting = || tests.iter().filter(|it| it.capacity == *capacity);
            let is_near = |test: &&CapacityTest| near.iter().any(|it| it.contains(&test.start));
            let fields: HashSet<u64> = (fitting().filter(is_near))
                .map(|test| test.field)
                .filter(|field| (LEAST_FIELD..1 << 24).contains(field))
                .collect();
            let of_type: Vec<u64> = fitting()
                .filter(|it| deallocator.contains(&it.start) || fields.contains(&it.field))
                .map(|test| test.start)
                .collect();
            ensure!(!of_type.is_empty(), "the free list of {name} was not found");
            chosen.extend(of_type);
        }
        let chosen = tests.into_iter().filter(|it| chosen.contains(&it.start));
        Ok(chosen.map(|test| test.as_if_full).collect())
    }

    /// Leaves out those that other code jumps into, where the branch may depend on something else.
    fn capacity_tests(&self) -> Vec<CapacityTest> {
        let mut tests = Vec::new();
        let mut targets = HashSet::default();
        for function in self.rules.functions() {
            let code = self.code(function);
            tests.extend(arch::capacity_tests(&code, function.start));
            targets.extend(arch::addresses_in(&code, function.start));
        }
        tests.retain(|it| !(it.start + 1..=it.as_if_full.address).any(|at| targets.contains(&at)));
        tests
    }
}

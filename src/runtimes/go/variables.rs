//! Finds the runtime's variables by the code that uses them, since a stripped file does not name
//! them.
//!
//! Each is the only one that fits a description, such as "read by this function, and written by
//! that". If none fits, or several do, it is not found: nothing is ever picked among candidates.

use super::build::Layout;
use super::table::{Function, Table};
use crate::arch::globals::{self, How};
use crate::objects::elf::Image;
use anyhow::{Result, bail};
use foldhash::HashMap;
use std::collections::BTreeSet;

/// Each name that a release has had for the function that reads `GODEBUG`.
const SETTINGS_PARSERS: [&str; 2] = ["runtime.parsedebugvars", "runtime.parsegodebug"];
const SAMPLERS: [&str; 2] = ["runtime.nextSample", "runtime.profilealloc"];
const ALLOCATORS: [&str; 2] = ["runtime.mallocgc", "runtime.mallocgcLarge"];
const OTHERS: [&str; 11] = [
    "runtime.allgadd",
    "runtime.bgsweep",
    "runtime.findObject",
    "runtime.forEachG",
    "runtime.mProf_FlushLocked",
    "runtime.mProf_Free",
    "runtime.mProf_Malloc",
    "runtime.malg",
    "runtime.procresize",
    "runtime.stkbucket",
    "runtime.spanOf",
];
const LONGEST_FUNCTION: u64 = 64 << 10;

type Addresses = BTreeSet<u64>;

/// What it gives are addresses in a process.
pub struct Variables<'a> {
    table: &'a Table<'a>,
    layout: &'a Layout,
    image: &'a Image,
    functions: HashMap<&'static str, Function>,
    bias: u64,
}

impl<'a> Variables<'a> {
    pub fn new(table: &'a Table<'a>, layout: &'a Layout, image: &'a Image, bias: u64) -> Self {
        let names = [&SETTINGS_PARSERS[..], &SAMPLERS, &ALLOCATORS, &OTHERS].concat();
        Self {
            table,
            layout,
            image,
            functions: table.find(&names),
            bias,
        }
    }

    fn uses(&self, functions: &[&str]) -> Vec<globals::Use> {
        let uses_in = |Function { code, .. }: &Function| {
            let length = code.end.saturating_sub(code.start).min(LONGEST_FUNCTION);
            globals::uses(&self.image.bytes(code.start, length), code.start)
        };
        let found = functions.iter().filter_map(|name| self.functions.get(name));
        found.flat_map(uses_in).collect()
    }

    fn variables(&self, functions: &[&str], fits: impl Fn(&globals::Use) -> bool) -> Addresses {
        let uses = self.uses(functions).into_iter();
        uses.filter(|it| self.layout.data.contains(&it.address) && fits(it))
            .map(|it| it.address)
            .collect()
    }

    fn read_by(&self, functions: &[&str]) -> Addresses {
        self.variables(functions, |it| it.how == How::Read)
    }

    /// Only where `function` has a copy of `inlined`.
    fn read_by_inlined(&self, function: &str, inlined: &str) -> Addresses {
        self.variables(&[function], |it| {
            let mut places = self.table.places_at(it.instruction).into_iter();
            it.how == How::Read && places.any(|it| it.function.as_deref() == Some(inlined))
        })
    }

    fn only(&self, name: &str, candidates: Addresses) -> Result<u64> {
        match Vec::from_iter(candidates)[..] {
            [address] => Ok(address.wrapping_add(self.bias)),
            _ => bail!("the runtime's code does not show for certain where {name} is"),
        }
    }

    /// This is the one that may be written, so three parts of the runtime have to agree on it.
    pub fn profile_rate(&self) -> Result<u64> {
        let set = self.variables(&SETTINGS_PARSERS, |it| it.how == How::Written);
        let mut candidates = &(&self.read_by(&SAMPLERS) & &self.read_by(&ALLOCATORS)) & &set;
        candidates.retain(|address| address.is_multiple_of(8));
        self.only("MemProfileRate", candidates)
    }

    /// The head of the list of the heap profile's buckets.
    pub fn buckets(&self) -> Result<u64> {
        let of_maker = self.variables(&["runtime.stkbucket"], |_| true);
        let candidates = &self.read_by(&["runtime.mProf_FlushLocked"]) & &of_maker;
        self.only("mbuckets", candidates)
    }

    pub fn profile_cycle(&self) -> Result<u64> {
        let of_free = self.read_by(&["runtime.mProf_Free"]);
        let candidates = &of_free & &self.read_by(&["runtime.mProf_Malloc"]);
        self.only("mProfCycle", candidates)
    }

    pub fn sweep_state(&self) -> Result<u64> {
        let candidates = self.read_by_inlined("runtime.bgsweep", "runtime.isSweepDone");
        self.only("the sweeper's state", candidates)
    }

    /// The slice of all goroutines.
    pub fn goroutines(&self) -> Result<u64> {
        let both = &self.read_by(&["runtime.allgadd"]) & &self.read_by(&["runtime.forEachG"]);
        let with_length = both.iter().filter(|&it| both.contains(&(it + 8)));
        self.only("allgs", with_length.copied().collect())
    }

    /// The pointer to the array that has an entry for each of the heap's arenas.
    pub fn arenas(&self) -> Result<u64> {
        let mut candidates = self.read_by_inlined("runtime.findObject", "runtime.spanOf");
        candidates.extend(self.read_by(&["runtime.spanOf"]));
        self.only("mheap_.arenas", candidates)
    }

    /// The constants to which a function refers. Among them is the type of whatever it allocates.
    pub fn constants_of(&self, function: &str) -> Vec<u64> {
        let uses = self.uses(&[function]).into_iter();
        uses.filter(|it| it.how == How::Address && !self.layout.data.contains(&it.address))
            .map(|it| it.address.wrapping_add(self.bias))
            .collect()
    }
}

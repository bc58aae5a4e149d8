//! Go's table of functions, the pclntab: names, lines, inlined calls and the sizes of frames.

#[cfg(test)]
pub mod tests;

use super::blocks::{Blocks, varint};
use foldhash::HashMap;
use std::ops::Range;

/// More calls than this at one address are dropped.
const MOST_INLINED_CALLS: usize = 256;
/// Where a function's record has the start of each of its runs of values.
const FRAME_SIZES: u64 = 16;
const FILES: u64 = 20;
const LINES: u64 = 24;
/// The numbers of the run that says which inlined call an address is in, and of the tree of those.
const INLINE_INDEXES: u64 = 2;
const INLINE_TREE: u64 = 3;

/// Where the parts of the table are.
#[derive(Clone, Copy, Default)]
pub struct Module {
    /// The N of Go 1.N.
    pub release: u32,
    /// Distances in code are counted in this many bytes.
    pub quantum: u64,
    pub names: u64,
    pub units: u64,
    pub files: u64,
    pub values: u64,
    pub functions: u64,
    /// Sorted pairs of a function's first instruction and its record.
    pub index: u64,
    pub count: u64,
    pub text: u64,
    pub function_data: u64,
}

impl Module {
    pub fn magic(release: u32) -> u32 {
        if release >= 20 {
            0xffff_fff1
        } else {
            0xffff_fff0
        }
    }

    /// The size of the fixed part of a function's record. Its last bytes are flags and a count.
    fn record_bytes(&self) -> u64 {
        if self.release >= 20 { 44 } else { 40 }
    }
}

#[derive(Clone)]
pub struct Function {
    /// With the padding after it.
    pub code: Range<u64>,
    record: u64,
}

/// A function that is active at an address, and the line that it has reached.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// One level of inlining.
struct Level {
    /// An instruction that belongs to this level itself.
    address: u64,
    name: u32,
}

pub struct Table<'a> {
    pub module: Module,
    file: Blocks<'a>,
}

impl<'a> Table<'a> {
    pub fn new(module: Module, file: Blocks<'a>) -> Self {
        Self { module, file }
    }

    fn entry(&self, number: u64) -> Option<u64> {
        Some(self.module.text + u64::from(self.file.u32(self.module.index + 8 * number)?))
    }

    fn function(&self, number: u64) -> Option<Function> {
        let offset = self.file.u32(self.module.index + 8 * number + 4)?;
        Some(Function {
            code: self.entry(number)?..self.entry(number + 1)?,
            record: self.module.functions + u64::from(offset),
        })
    }

    pub fn functions(&self) -> impl Iterator<Item = Function> {
        (0..self.module.count).map_while(|number| self.function(number))
    }

    pub fn function_at(&self, address: u64) -> Option<Function> {
        let mut numbers = 0..self.module.count;
        while numbers.end - numbers.start > 1 {
            let middle = numbers.start.midpoint(numbers.end);
            if self.entry(middle)? <= address {
                numbers.start = middle;
            } else {
                numbers.end = middle;
            }
        }
        self.function(numbers.start)
            .filter(|function| function.code.contains(&address))
    }

    /// The functions that have these names. The runtime comes early, so this seldom reads far.
    pub fn find<'n>(&self, names: &[&'n str]) -> HashMap<&'n str, Function> {
        let mut found = HashMap::default();
        for function in self.functions() {
            let Some(name) = self.name(&function) else {
                continue;
            };
            if let Some(&name) = names.iter().find(|&&wanted| wanted == name) {
                // A later one of the name only adapts calls from assembly.
                found.entry(name).or_insert(function);
            } else if name == "runtime.goexit" {
                // That is assembly, which follows all of the package's Go.
                break;
            }
        }
        found
    }

    fn field(&self, function: &Function, offset: u64) -> Option<u32> {
        self.file.u32(function.record + offset)
    }

    fn name_at(&self, offset: u32) -> Option<String> {
        self.file.c_string(self.module.names + u64::from(offset))
    }

    pub fn name(&self, function: &Function) -> Option<String> {
        self.name_at(self.field(function, 4)?)
    }

    fn flags(&self, function: &Function) -> u64 {
        let place = function.record + self.module.record_bytes() - 3;
        self.file.number(place, 1).unwrap_or(0)
    }

    /// Whether it is where every stack of some kind begins.
    pub fn is_outermost(&self, function: &Function) -> bool {
        self.flags(function) & 1 != 0
    }

    /// Whether it sets the stack pointer in a way that its frame sizes do not tell.
    pub fn switches_stacks(&self, function: &Function) -> bool {
        self.flags(function) & 2 != 0
    }

    /// A run of values, each with the code for which it holds. `field` says where it starts.
    fn values(&self, function: &Function, field: u64) -> impl Iterator<Item = (Range<u64>, i32)> {
        let start = self.field(function, field).unwrap_or(0);
        let mut bytes = self.file.bytes_from(self.module.values + u64::from(start));
        let code = function.code.clone();
        let mut address = code.start;
        let mut value = -1i32;
        let next = move || {
            let is_first = address == code.start;
            let change = varint(&mut bytes).filter(|&it| start != 0 && (it != 0 || is_first))?;
            // The lowest bit is the sign.
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            let length = u64::from(varint(&mut bytes)?) * self.module.quantum;
            let from = address;
            address += length;
            (from < code.end).then(|| (from..address.min(code.end), value))
        };
        // The linker makes no more pairs than that, and a damaged run could go on through the file.
        let most = 2 * function.code.end.saturating_sub(function.code.start);
        std::iter::from_fn(next).take(most as usize)
    }

    /// None where it is negative, which stands for no value.
    fn value_at(&self, function: &Function, field: u64, address: u64) -> Option<u32> {
        let mut values = self.values(function, field);
        let (_, value) = values.find(|(code, _)| code.contains(&address))?;
        value.try_into().ok()
    }

    /// How far the function has lowered the stack pointer, in each stretch of its code.
    pub fn frame_sizes(&self, function: &Function) -> impl Iterator<Item = (Range<u64>, i32)> {
        self.values(function, FRAME_SIZES)
    }

    pub fn frame_size_at(&self, function: &Function, address: u64) -> Option<u32> {
        self.value_at(function, FRAME_SIZES, address)
    }

    /// The inlined call that the address is in, and an address in its caller.
    fn inlined_at(&self, function: &Function, address: u64) -> Option<(Level, u64)> {
        let fixed = self.module.record_bytes();
        let runs = u64::from(self.field(function, 28)?);
        let data = self.file.number(function.record + fixed - 1, 1)?;
        if runs <= INLINE_INDEXES || data <= INLINE_TREE {
            return None;
        }
        let index = self.value_at(function, fixed + 4 * INLINE_INDEXES, address)?;
        let tree = self.field(function, fixed + 4 * (runs + INLINE_TREE));
        let tree = self.module.function_data + u64::from(tree.filter(|&it| it != u32::MAX)?);
        // The name and the caller's place are neighbours in either form of a node.
        let fields = if self.module.release >= 20 {
            tree + 16 * u64::from(index) + 4
        } else {
            tree + 20 * u64::from(index) + 12
        };
        let name = self.file.u32(fields)?;
        let caller = function.code.start + u64::from(self.file.u32(fields + 4)?);
        Some((Level { address, name }, caller))
    }

    /// Innermost first. The last is the function itself.
    fn levels(&self, function: &Function, mut address: u64) -> Vec<Level> {
        let mut levels = Vec::new();
        while levels.len() < MOST_INLINED_CALLS
            && let Some((level, caller)) = self.inlined_at(function, address)
        {
            levels.push(level);
            address = caller;
        }
        let name = self.field(function, 4);
        levels.extend(name.map(|name| Level { address, name }));
        levels
    }

    /// An address in each of the calls that the one at this address is inlined in, outwards.
    pub fn inlining_callers(&self, address: u64) -> Vec<u64> {
        let function = self.function_at(address);
        let levels = function.iter().flat_map(|it| self.levels(it, address));
        levels.skip(1).map(|level| level.address).collect()
    }

    /// The calls at an address, from the innermost inlined one outwards. There are none in code
    /// that has no lines, such as C that Go's own linker has taken in.
    pub fn places_at(&self, address: u64) -> Vec<Place> {
        let Some(function) = self.function_at(address) else {
            return Vec::new();
        };
        if self.value_at(&function, LINES, address).is_none() {
            return Vec::new();
        }
        let file_at = |address| {
            let number = self.value_at(&function, FILES, address)?;
            let number = u64::from(self.field(&function, 32)?) + u64::from(number);
            let offset = self.file.u32(self.module.units + 4 * number);
            let offset = offset.filter(|&it| it != u32::MAX)?;
            self.file.c_string(self.module.files + u64::from(offset))
        };
        let place = |Level { address, name }| Place {
            function: self.name_at(name),
            file: file_at(address),
            line: self.value_at(&function, LINES, address),
        };
        let levels = self.levels(&function, address);
        levels.into_iter().map(place).collect()
    }
}

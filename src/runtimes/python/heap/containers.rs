//! Reads strings, tuples and dictionaries. The offsets are from the versions' headers.

use super::memory::Memory;
use crate::runtimes::python::layout::Layout;

/// In every object.
pub const TYPE: u64 = 8;
/// In a string, a tuple, a list or a dictionary.
pub const LENGTH: u64 = 16;
pub const DICT_KEYS: u64 = 32;
pub const DICT_VALUES: u64 = 40;
pub const TYPE_SIZE: u64 = 32;
pub const TYPE_FLAGS: u64 = 168;

const IS_TUPLE: u64 = 1 << 26;
const IS_STRING: u64 = 1 << 28;
const IS_DICT: u64 = 1 << 29;
const STRING_STATE: u64 = 32;
const LONGEST_NAME: u64 = 512;
/// A tuple of names with more than this has been misread.
const MOST_NAMES: u64 = 1 << 16;

/// A dictionary's table. In a split one, which instances share, the values are elsewhere.
#[derive(Clone, Copy)]
pub struct Keys {
    pub entries: u64,
    pub count: u64,
    pub entry_size: u64,
}

pub struct Reader<'a> {
    pub memory: Memory<'a>,
    pub layout: Layout,
}

impl Reader<'_> {
    fn has_flag(&mut self, object: u64, flag: u64) -> bool {
        let class = self.memory.field(object, TYPE);
        self.memory.field(class, TYPE_FLAGS) & flag != 0
    }

    pub fn is_dict(&mut self, object: u64) -> bool {
        self.has_flag(object, IS_DICT)
    }

    /// The compiler does that to every name, and so does `setattr`. A dictionary does not.
    pub fn is_interned(&mut self, string: u64) -> bool {
        self.memory.field(string, STRING_STATE) & 3 != 0
    }

    pub fn c_string(&mut self, address: u64) -> String {
        let bytes = (0..LONGEST_NAME).map(|index| self.memory.byte(address.wrapping_add(index)));
        crate::text::from_bytes(&bytes.take_while(|&byte| byte != 0).collect::<Vec<_>>())
    }

    /// None unless it is a string that is short enough to be a name or a path.
    pub fn string(&mut self, object: u64) -> Option<String> {
        const COMPACT: u64 = 1 << 5;
        const ASCII: u64 = 1 << 6;
        let length = self.memory.field(object, LENGTH);
        let state = self.memory.field(object, STRING_STATE);
        if !self.has_flag(object, IS_STRING) || length > LONGEST_NAME || state & COMPACT == 0 {
            return None;
        }
        let width = (state >> 2 & 7).clamp(1, 4);
        let data = match state & ASCII {
            0 => self.layout.wide_data,
            _ => self.layout.ascii_data,
        };
        let character = |index: u64| {
            let code = self.memory.int(object, u64::from(data) + index * width);
            char::from_u32(code & u32::MAX >> (32 - 8 * width))
        };
        (0..length).map(character).collect()
    }

    /// For a tuple of names, or of cells. It is empty if that is not a tuple.
    pub fn short_tuple(&mut self, object: u64) -> Vec<u64> {
        let length = self.memory.field(object, LENGTH);
        if !self.has_flag(object, IS_TUPLE) || length > MOST_NAMES {
            return Vec::new();
        }
        let class = self.memory.field(object, TYPE);
        let items = object.wrapping_add(self.memory.field(class, TYPE_SIZE));
        let item = |index| self.memory.field(items, 8 * index);
        (0..length).map(item).collect()
    }

    /// None if it does not add up, as when the dictionary has just moved to a larger one.
    #[inline]
    pub fn keys(&mut self, table: u64) -> Option<Keys> {
        let sizes = self.memory.field(table, 8);
        let is_old = self.layout.minor == 10;
        let size_bits = match is_old {
            true => sizes.is_power_of_two().then(|| sizes.ilog2())?,
            false => u32::from(sizes as u8),
        };
        let index_bits = match size_bits {
            0..8 => size_bits,
            8..16 => size_bits + 1,
            16..32 => size_bits + 2,
            _ => return None,
        };
        let header_size = if is_old { 40 } else { 32 };
        let has_hashes = is_old || (sizes >> 16) as u8 == 0;
        let keys = Keys {
            entries: table.checked_add(header_size + (1 << index_bits))?,
            count: self.memory.field(table, header_size - 8),
            entry_size: if has_hashes { 24 } else { 16 },
        };
        let is_sound = keys.count <= 1 << size_bits
            && table < 1 << 56
            && (is_old || u32::from((sizes >> 8) as u8) == index_bits);
        is_sound.then_some(keys)
    }

    /// The key and the value. `values` is where a split table's are, and otherwise 0.
    #[inline]
    pub fn entry(&mut self, keys: Keys, values: u64, index: u64) -> Option<(u64, u64)> {
        let end = keys.entries + (index + 1) * keys.entry_size;
        if self.memory.is_blank(end - 16) {
            return None;
        }
        let key = self.memory.word(end - 16);
        let value = match values {
            0 => self.memory.word(end - 8),
            _ => self.memory.field(values, 8 * index),
        };
        Some((key, value))
    }

    /// Where the values begin, given the pointer that a split dictionary has to them.
    pub fn first_value(&self, values: u64) -> u64 {
        let has_header = values != 0 && self.layout.minor >= 13;
        values.wrapping_add(if has_header { 8 } else { 0 })
    }

    /// The keys and values of a module's or a class's dictionary.
    pub fn entries(&mut self, dict: u64) -> Vec<(u64, u64)> {
        let table = self.memory.field(dict, DICT_KEYS);
        let values = self.memory.field(dict, DICT_VALUES);
        let values = self.first_value(values);
        let Some(keys) = self.keys(table).filter(|_| self.is_dict(dict)) else {
            return Vec::new();
        };
        let entries = (0..keys.count).map_while(|index| self.entry(keys, values, index));
        entries.filter(|&(_, value)| value != 0).collect()
    }

    pub fn get(&mut self, dict: u64, name: &str) -> Option<u64> {
        let entries = self.entries(dict);
        let is_it = |&(key, _): &(u64, u64)| {
            let is_as_long = self.memory.field(key, LENGTH) == name.len() as u64;
            is_as_long && self.string(key).is_some_and(|key| key == name)
        };
        entries.into_iter().find(is_it).map(|(_, value)| value)
    }

    pub fn get_string(&mut self, dict: u64, name: &str) -> Option<String> {
        let value = self.get(dict, name)?;
        self.string(value)
    }
}

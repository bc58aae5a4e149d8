//! The references that an object of each kind has. The offsets are from the versions' headers.

use super::containers::{DICT_KEYS, DICT_VALUES, LENGTH};
use super::names::{ITEM, KEY, NOTHING, Scope, Word};
use super::tree::Place;
use super::types::{Attributes, Kind, Object};
use super::walk::Walk;

const TEXT_STATE: u64 = 32;
const IS_COMPACT: u64 = 1 << 5;
const IS_ASCII: u64 = 1 << 6;
const LIST_ITEMS: u64 = 24;
const LIST_CAPACITY: u64 = 32;
const SET_MASK: u64 = 32;
const SET_TABLE: u64 = 40;
const FUNCTION_GLOBALS: u64 = 16;
const FUNCTION_CODE: u64 = 48;
const FUNCTION_CLOSURE: u64 = 72;
const WEAK_REFERENCE_CALLBACK: u64 = 24;

/// A container with this many items is read afresh, and again if it moves meanwhile. One that has
/// moved could otherwise lose all that it has.
const LARGE: u64 = 1024;
const TRIES: usize = 4;

impl Walk<'_> {
    /// `end` is that of its block.
    #[inline]
    pub fn follow_references(&mut self, object: &Object, end: u64, place: Place) {
        let address = object.address;
        match object.class.kind {
            Kind::Other | Kind::Plain | Kind::Type | Kind::Module | Kind::Code => {}
            Kind::Text => self.follow_text(address, place),
            Kind::Tuple => {
                let items = address + object.class.base_size;
                let length = self.field(address, LENGTH);
                self.follow_array(items, length.min(end.saturating_sub(items) / 8), 8, place);
            }
            Kind::List => self.until_still(address, LIST_ITEMS, place, Self::follow_list),
            Kind::Set => self.until_still(address, SET_TABLE, place, Self::follow_set),
            Kind::Dict => self.until_still(address, DICT_KEYS, place, |walk, dict, place| {
                walk.follow_dict(dict, place, false);
            }),
            Kind::Function => self.follow_function(address, place),
            Kind::Frame => self.follow_frame_object(address, end, place),
            // A coroutine's locals are holders themselves.
            Kind::Coroutine => {}
            Kind::Generator => self.follow_generator(address, place),
            Kind::WeakReference => self.follow_field(address, WEAK_REFERENCE_CALLBACK, place),
            Kind::View(offset) => self.follow_field(address, offset, place),
            Kind::Bytes(offset) => self.follow_bytes(address, offset, place),
            Kind::NumpyArray => self.follow_numpy_array(address, place),
        }
        self.follow_attributes(object, place);
        for &(offset, step) in &object.class.fields {
            if address + offset < end {
                let word = self.field(address, offset);
                self.try_to_follow(word, place, step);
            }
        }
    }

    /// An instance of a subclass has its characters in a buffer. Any string that is not ASCII can
    /// have a copy of them in UTF-8.
    #[inline]
    fn follow_text(&mut self, text: u64, place: Place) {
        let state = self.field(text, TEXT_STATE);
        let layout = &self.objects.reader.layout;
        let utf8_offset = u64::from(layout.ascii_data) + 8;
        let data_offset = layout.wide_data.into();
        if state & (IS_COMPACT | IS_ASCII) != IS_COMPACT | IS_ASCII {
            let utf8 = self.field(text, utf8_offset);
            self.add_storage(utf8, place);
        }
        if state & IS_COMPACT == 0 {
            let data = self.field(text, data_offset);
            self.add_storage(data, place);
        }
    }

    fn follow_field(&mut self, object: u64, offset: u64, place: Place) {
        let reference = self.field(object, offset);
        self.follow(reference, place, NOTHING);
    }

    /// `storage` is the offset of the container's pointer to its items.
    #[inline]
    fn until_still(
        &mut self,
        container: u64,
        storage: u64,
        place: Place,
        follow: impl Fn(&mut Self, u64, Place),
    ) {
        if self.field(container, LENGTH) < LARGE {
            return follow(self, container, place);
        }
        let mut followed = None;
        for _ in 0..TRIES {
            self.objects.reader.memory.forget(container..container + 64);
            let items = self.field(container, storage);
            if followed.replace(items) == Some(items) {
                break;
            }
            let most_bytes = self.field(container, LENGTH).saturating_mul(128);
            let range = items..items.saturating_add(most_bytes);
            self.objects.reader.memory.forget(range);
            follow(self, container, place);
        }
    }

    #[inline]
    fn follow_array(&mut self, start: u64, length: u64, stride: u64, place: Place) {
        for address in (0..length).map(|index| start.wrapping_add(index * stride)) {
            if self.objects.reader.memory.is_blank(address) {
                break;
            }
            let item = self.field(address, 0);
            self.follow(item, place, ITEM);
        }
    }

    fn follow_list(&mut self, list: u64, place: Place) {
        let items = self.field(list, LIST_ITEMS);
        let length = self
            .field(list, LENGTH)
            .min(self.field(list, LIST_CAPACITY));
        self.add_storage(items, place);
        self.follow_array(items, length, 8, place);
    }

    fn follow_set(&mut self, set: u64, place: Place) {
        let table = self.field(set, SET_TABLE);
        let length = self.field(set, SET_MASK).wrapping_add(1);
        if length.is_power_of_two() {
            self.add_storage(table, place);
            self.follow_array(table, length, 16, place);
        }
    }

    /// `has_names` if its keys are those of attributes.
    fn follow_dict(&mut self, dict: u64, place: Place, has_names: bool) {
        let table = self.field(dict, DICT_KEYS);
        let values = self.field(dict, DICT_VALUES);
        self.add_dict_storage(dict, place);
        let first_value = self.objects.reader.first_value(values);
        self.follow_entries(table, first_value, place, has_names);
    }

    pub fn add_dict_storage(&mut self, dict: u64, place: Place) {
        let table = self.field(dict, DICT_KEYS);
        let reader = &mut self.objects.reader;
        match reader.memory.field(dict, DICT_VALUES) {
            0 => self.add_storage(table, place),
            // From 3.13, the third byte says that they are still inside their instance.
            values if reader.layout.minor >= 13 && reader.memory.word(values) >> 16 & 0xff != 0 => {
            }
            values => self.add_storage(values, place),
        }
    }

    #[inline]
    fn follow_entries(&mut self, table: u64, values: u64, place: Place, has_names: bool) {
        let Some(keys) = self.objects.reader.keys(table) else {
            return;
        };
        for index in 0..keys.count {
            let Some((key, value)) = self.objects.reader.entry(keys, values, index) else {
                break;
            };
            if value == 0 {
                continue;
            }
            if values == 0 {
                self.follow(key, place, KEY);
            }
            if self.claim(value) {
                let step = if has_names {
                    self.step(key, Scope::Attribute)
                } else {
                    ITEM
                };
                self.add_claimed(value, place, step);
            }
        }
    }

    #[inline]
    pub fn step(&mut self, name: u64, scope: Scope) -> Word {
        self.objects
            .names
            .step(&mut self.objects.reader, name, scope)
    }

    /// A dictionary of attributes or of globals.
    fn follow_namespace(&mut self, dict: u64, owner: Place) {
        if dict != 0 && self.objects.reader.is_dict(dict) && self.claim(dict) {
            let place = self.add_part(dict, owner);
            self.until_still(dict, DICT_KEYS, place, |walk, dict, place| {
                walk.follow_dict(dict, place, true);
            });
        }
    }

    #[inline]
    fn follow_attributes(&mut self, object: &Object, place: Place) {
        let address = object.address;
        let has_inline_values = match object.class.attributes {
            Attributes::None => return,
            Attributes::DictAt(offset) => {
                let dict = self.field(address, offset);
                return self.follow_namespace(dict, place);
            }
            Attributes::DictAtEnd { item_size } => {
                let length = (self.field(address, LENGTH) as i64).unsigned_abs();
                let end = length
                    .wrapping_mul(item_size)
                    .wrapping_add(object.class.size);
                let dict = self.field(address, end.wrapping_sub(1) & !7);
                return self.follow_namespace(dict, place);
            }
            Attributes::Managed { has_inline_values } => has_inline_values,
        };
        // Until something asks for the dictionary there are only values, whose names the class has.
        let mut dict = self.field(address.wrapping_sub(24), 0);
        let values = match self.objects.reader.layout.minor {
            11 => self.field(address.wrapping_sub(32), 0),
            12 if dict % 2 == 1 => std::mem::take(&mut dict).wrapping_add(1),
            13.. if has_inline_values => {
                let header = address + object.class.size;
                let is_valid = self.objects.reader.memory.byte(header + 3) != 0;
                if is_valid { header + 8 } else { 0 }
            }
            _ => 0,
        };
        if let Some(class) = object.class.class.as_ref().filter(|_| values != 0) {
            let table = self.field(class.shared_keys, 0);
            self.add_storage(values, place);
            self.follow_entries(table, values, place, true);
        }
        self.follow_namespace(dict, place);
    }

    fn follow_function(&mut self, function: u64, place: Place) {
        // A module has claimed its own already. `exec` and `runpy` make others.
        let globals = self.field(function, FUNCTION_GLOBALS);
        self.follow_namespace(globals, place);
        let closure = self.field(function, FUNCTION_CLOSURE);
        let code = self.field(function, FUNCTION_CODE);
        if closure != 0
            && let Some(code) = self.code(code)
            && self.claim(closure)
        {
            self.add_part(closure, place);
            // The free variables are the last of the locals.
            let cells = self.objects.reader.short_tuple(closure);
            for (&cell, &name) in cells.iter().rev().zip(code.locals.iter().rev()) {
                let step = self.step(name, Scope::Closure);
                self.follow(cell, place, step);
            }
        }
    }

    fn follow_bytes(&mut self, object: u64, offset: u64, place: Place) {
        let data = self.field(object, offset);
        // From 3.15 a bytearray has its data in a bytes object.
        match self.blocks.find(data) {
            Some(block) if data - block.start >= 32 => self.try_to_follow(data, place, NOTHING),
            _ => self.add_storage(data, place),
        }
    }

    /// These offsets are a part of numpy's binary interface, in 1 and in 2.
    fn follow_numpy_array(&mut self, array: u64, place: Place) {
        const DATA: u64 = 16;
        const SHAPE: u64 = 32;
        const BASE: u64 = 48;
        const ELEMENT_TYPE: u64 = 56;
        const FLAGS: u64 = 64;
        const OWNS_DATA: u64 = 4;
        const ELEMENT_KIND: u64 = 24;
        let shape = self.field(array, SHAPE);
        self.add_storage(shape, place);
        let base = self.field(array, BASE);
        let step = if base == 0 {
            NOTHING
        } else {
            self.objects.names.word(".base".into())
        };
        self.follow(base, place, step);
        let element_type = self.field(array, ELEMENT_TYPE);
        self.follow(element_type, place, NOTHING);
        if self.field(array, FLAGS) & OWNS_DATA == 0 {
            return;
        }
        let data = self.field(array, DATA);
        match self.field(element_type, ELEMENT_KIND) as u8 {
            // Objects, and records that may have some.
            b'O' | b'V' => self.try_to_follow(data, place, NOTHING),
            _ => self.add_storage(data, place),
        }
    }
}

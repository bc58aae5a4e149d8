//! Tells objects from other blocks, and knows from its type where an object has references.

use super::blocks::{Block, Blocks};
use super::containers::{Reader, TYPE, TYPE_FLAGS, TYPE_SIZE};
use super::frames::frame_in_generator;
use super::names::{NOTHING, Names, Word};
use foldhash::HashMap;
use std::rc::Rc;

const NAME: u64 = 24;
const ITEM_SIZE: u64 = 40;
const AS_BUFFER: u64 = 160;
const WEAK_LIST_OFFSET: u64 = 208;
const MEMBERS: u64 = 240;
const BASE: u64 = 256;
const DICT: u64 = 264;
const DICT_OFFSET: u64 = 288;
/// A class has these after the table to which `AS_BUFFER` points, wherever the version has that.
const QUALIFIED_NAME: u64 = 32;
const SHARED_KEYS: u64 = 40;

const HAS_INLINE_VALUES: u64 = 1 << 2;
const HAS_MANAGED_WEAK_LIST: u64 = 1 << 3;
const HAS_MANAGED_DICT: u64 = 1 << 4;
const IS_CLASS: u64 = 1 << 9;
const IS_READY: u64 = 1 << 12;
const IS_COLLECTED: u64 = 1 << 14;
const IS_TYPE: u64 = 1 << 31;

const OBJECT_HEADER: u64 = 16;
/// What can come before an object: the collector's links, and the pointers to its attributes.
const PREFIXES: [u64; 3] = [0, 16, 32];
const LARGEST_FIELDS: u64 = 64 << 10;
const MOST_BASES: usize = 256;
const MOST_MEMBERS: u64 = 4096;

/// How its references are found, beyond the words of its fields.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Other,
    /// It has none.
    Plain,
    Text,
    Tuple,
    List,
    Set,
    Dict,
    Type,
    Module,
    Code,
    Function,
    Frame,
    Generator,
    Coroutine,
    WeakReference,
    /// It owns a buffer that has no pointers, and has the pointer to that at this offset.
    Bytes(u64),
    /// It points into another's buffer, and has its reference to that object at this offset.
    View(u64),
    NumpyArray,
}

impl Kind {
    /// From the name that a type has in C.
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "int" | "float" | "bytes" => Self::Plain,
            "str" => Self::Text,
            "tuple" => Self::Tuple,
            "list" => Self::List,
            "set" | "frozenset" => Self::Set,
            "dict" | "frozendict" => Self::Dict,
            "type" => Self::Type,
            "module" => Self::Module,
            "code" => Self::Code,
            "function" => Self::Function,
            "frame" => Self::Frame,
            "generator" | "async_generator" => Self::Generator,
            "coroutine" => Self::Coroutine,
            "weakref" | "weakproxy" | "weakcallableproxy" => Self::WeakReference,
            _ if name.starts_with("weakref.") => Self::WeakReference,
            "bytearray" => Self::Bytes(32),
            "array.array" => Self::Bytes(24),
            "memoryview" => Self::View(24),
            "managedbuffer" => Self::View(40),
            "numpy.ndarray" => Self::NumpyArray,
            _ => return None,
        })
    }
}

/// Where an instance has the attributes that are not in slots.
#[derive(Clone, Copy, PartialEq)]
pub enum Attributes {
    None,
    DictAt(u64),
    /// Up to 3.11, a subclass of a tuple or a number has its dictionary after its items.
    DictAtEnd {
        item_size: u64,
    },
    /// The interpreter keeps them in front of the object, in a way that depends on the version.
    Managed {
        has_inline_values: bool,
    },
}

pub struct Type {
    pub address: u64,
    /// With its module, unless it is built in.
    pub name: Word,
    pub kind: Kind,
    pub size: u64,
    /// That of the built-in type from which it has its kind.
    pub base_size: u64,
    /// How far into its block an instance begins.
    pub prefix: u64,
    /// The offsets of the words that may be references, with their names.
    pub fields: Vec<(u64, Word)>,
    pub attributes: Attributes,
    /// None for a static type.
    pub class: Option<Class>,
}

pub struct Class {
    pub module: String,
    pub dict: u64,
    /// The address of its pointer to the table of its instances' attributes.
    pub shared_keys: u64,
}

pub struct Object {
    pub address: u64,
    pub class: Rc<Type>,
}

/// Reads objects. It learns each type when it first meets it.
pub struct Objects<'a> {
    pub reader: Reader<'a>,
    pub names: Names,
    pub types: HashMap<u64, Rc<Type>>,
}

/// What a type has from itself and its bases.
struct Ancestry {
    kind: Kind,
    base_size: u64,
    members: HashMap<u64, Word>,
}

impl Objects<'_> {
    /// None for a buffer, and for a dead object that waits on a free list.
    #[inline]
    pub fn in_block(&mut self, block: Block, blocks: &Blocks<'_>) -> Option<Object> {
        let start = self.past_fences(block);
        for prefix in PREFIXES {
            if start + prefix + OBJECT_HEADER > block.start + block.size {
                break;
            }
            match self.at(start + prefix, blocks) {
                Some(object) if object.class.prefix == prefix => return Some(object),
                _ => {}
            }
        }
        None
    }

    /// For a block with no live object. A dead one still has its type, and its stale references.
    pub fn has_dead_object(&mut self, block: Block) -> bool {
        let start = self.past_fences(block);
        PREFIXES.into_iter().any(|prefix| {
            let class = self.reader.memory.field(start + prefix, TYPE);
            start + prefix + OBJECT_HEADER <= block.start + block.size
                && self.types.get(&class).is_some_and(|it| it.prefix == prefix)
        })
    }

    /// With -X dev or PYTHONMALLOC=debug, each of up to two allocators puts a size and a fence first.
    #[inline]
    fn past_fences(&mut self, block: Block) -> u64 {
        const FENCE: u64 = 0xfd_fdfd_fdfd_fdfd;
        let mut start = block.start;
        while start < block.start + 32 && self.reader.memory.field(start, 8) >> 8 == FENCE {
            start += 16;
        }
        start
    }

    #[inline]
    pub fn at(&mut self, address: u64, blocks: &Blocks<'_>) -> Option<Object> {
        // From 3.14 there are flags at the top of the count, and free lists are linked through it.
        let count = self.reader.memory.word(address);
        if count as u32 == 0 || (count >> 32) as u16 != 0 {
            return None;
        }
        let class = self.reader.memory.field(address, TYPE);
        let class = self.type_at(class, blocks)?;
        Some(Object { address, class })
    }

    #[inline]
    pub fn type_at(&mut self, address: u64, blocks: &Blocks<'_>) -> Option<Rc<Type>> {
        if let Some(known) = self.types.get(&address) {
            return Some(known.clone());
        }
        // No type is small enough for a pool.
        if !address.is_multiple_of(8) || blocks.is_in_pool(address) || !self.is_type(address) {
            return None;
        }
        let new = Rc::new(self.read_type(address));
        self.types.insert(address, new.clone());
        Some(new)
    }

    /// The way from a type to its metaclass, and so on, ends at `type`, which is its own.
    fn is_type(&mut self, mut address: u64) -> bool {
        const MOST_METACLASSES: usize = 6;
        let memory = &mut self.reader.memory;
        let mut flags = IS_READY;
        for _ in 0..MOST_METACLASSES {
            if !memory.is_writable(address) || memory.field(address, TYPE_FLAGS) & flags != flags {
                return false;
            }
            let metaclass = memory.field(address, TYPE);
            if metaclass == address {
                let name = memory.field(address, NAME);
                return self.reader.c_string(name) == "type";
            }
            address = metaclass;
            flags = IS_READY | IS_TYPE;
        }
        false
    }

    fn c_name(&mut self, class: u64) -> String {
        let name = self.reader.memory.field(class, NAME);
        self.reader.c_string(name)
    }

    fn read_type(&mut self, address: u64) -> Type {
        let memory = &mut self.reader.memory;
        let flags = memory.field(address, TYPE_FLAGS);
        let size = memory.field(address, TYPE_SIZE).min(LARGEST_FIELDS);
        let attributes = match memory.field(address, DICT_OFFSET) {
            _ if flags & HAS_MANAGED_DICT != 0 => Attributes::Managed {
                has_inline_values: flags & HAS_INLINE_VALUES != 0,
            },
            offset @ 1..LARGEST_FIELDS => Attributes::DictAt(offset),
            offset if offset as i64 == -8 => Attributes::DictAtEnd {
                item_size: memory.field(address, ITEM_SIZE),
            },
            _ => Attributes::None,
        };
        let ancestry = self.ancestry(address);
        let (name, class) = self.name_and_class(address, flags);
        let size_if = |wanted: u64| if flags & wanted == 0 { 0 } else { 16 };
        Type {
            address,
            name: self.names.word(name),
            kind: ancestry.kind,
            size,
            base_size: ancestry.base_size,
            prefix: size_if(IS_COLLECTED) + size_if(HAS_MANAGED_DICT | HAS_MANAGED_WEAK_LIST),
            fields: self.fields(address, size, &ancestry),
            attributes,
            class,
        }
    }

    fn name_and_class(&mut self, address: u64, flags: u64) -> (String, Option<Class>) {
        let c_name = self.c_name(address);
        if flags & IS_CLASS == 0 {
            return (c_name, None);
        }
        let tables_end = self.reader.memory.field(address, AS_BUFFER);
        let dict = self.reader.memory.field(address, DICT);
        let module = self.reader.get_string(dict, "__module__");
        let qualified = self.reader.memory.field(tables_end, QUALIFIED_NAME);
        let name = match (&module, self.reader.string(qualified)) {
            (Some(module), Some(name)) if module != "builtins" => format!("{module}.{name}"),
            _ => c_name,
        };
        let class = Class {
            module: module.unwrap_or_default(),
            dict,
            shared_keys: tables_end.wrapping_add(SHARED_KEYS),
        };
        (name, Some(class))
    }

    fn ancestry(&mut self, mut address: u64) -> Ancestry {
        let mut ancestry = Ancestry {
            kind: Kind::Other,
            base_size: OBJECT_HEADER,
            members: HashMap::default(),
        };
        for _ in 0..MOST_BASES {
            self.add_members(address, &mut ancestry.members);
            let name = self.c_name(address);
            let memory = &mut self.reader.memory;
            // A program may well have a class called `frame`.
            let is_of_c = memory.field(address, TYPE_FLAGS) & IS_CLASS == 0 || name.contains('.');
            if let Some(kind) = Kind::named(&name).filter(|_| is_of_c) {
                ancestry.kind = kind;
                ancestry.base_size = memory.field(address, TYPE_SIZE).min(LARGEST_FIELDS);
                break;
            }
            address = memory.field(address, BASE);
            if address == 0 {
                break;
            }
        }
        ancestry
    }

    /// Its `__slots__`, or the references that a type in C shows as attributes.
    fn add_members(&mut self, class: u64, members: &mut HashMap<u64, Word>) {
        const MEMBER_SIZE: u64 = 40;
        const REFERENCES: [u32; 2] = [6, 16];
        let table = self.reader.memory.field(class, MEMBERS);
        for member in (0..MOST_MEMBERS).map(|index| table.wrapping_add(MEMBER_SIZE * index)) {
            let name = self.reader.memory.word(member);
            if name == 0 {
                break;
            }
            if REFERENCES.contains(&self.reader.memory.int(member, 8)) {
                let step = format!(".{}", self.reader.c_string(name));
                members.insert(self.reader.memory.field(member, 16), self.names.word(step));
            }
        }
    }

    /// Only the type's own code knows which words are references, and none of that is run. So every
    /// word counts, but for those of a base that is known.
    fn fields(&mut self, class: u64, size: u64, ancestry: &Ancestry) -> Vec<(u64, Word)> {
        let memory = &mut self.reader.memory;
        let has_items = memory.field(class, ITEM_SIZE) != 0;
        let offsets = match ancestry.kind {
            Kind::Other | Kind::Type | Kind::Module | Kind::Code | Kind::Function => {
                OBJECT_HEADER..size
            }
            Kind::Generator | Kind::Coroutine => {
                OBJECT_HEADER..frame_in_generator(&self.reader.layout).unwrap_or(size)
            }
            _ if has_items => 0..0,
            _ => ancestry.base_size.next_multiple_of(8)..size,
        };
        let others = [DICT_OFFSET, WEAK_LIST_OFFSET].map(|offset| memory.field(class, offset));
        let offsets = offsets.step_by(8).filter(|it| !others.contains(it));
        let name = |offset| ancestry.members.get(&offset).copied().unwrap_or(NOTHING);
        offsets.map(|offset| (offset, name(offset))).collect()
    }
}

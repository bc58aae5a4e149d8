//! Many small reads of a file or of a process, through a cache.

use crate::image::Memory;
use crate::text::from_bytes;
use foldhash::HashMap;
use std::cell::RefCell;
use std::rc::Rc;

/// No page is smaller, so a block is readable as a whole or not at all.
const BLOCK_BYTES: u64 = 4096;
const MOST_BLOCKS: usize = 1024;
const LONGEST_STRING: u64 = 4096;

/// A block is read only once, so this is for one look at a process that runs.
pub struct Blocks<'a> {
    memory: Box<dyn Memory + 'a>,
    kept: RefCell<HashMap<u64, Rc<[u8]>>>,
}

struct Borrowed<'a>(&'a dyn Memory);

impl Memory for Borrowed<'_> {
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        self.0.read_some(address, bytes)
    }
}

impl<'a> Blocks<'a> {
    pub fn new(memory: impl Memory + 'a) -> Self {
        Self {
            memory: Box::new(memory),
            kept: RefCell::default(),
        }
    }

    pub fn of(memory: &'a dyn Memory) -> Self {
        Self::new(Borrowed(memory))
    }

    fn block(&self, start: u64) -> Rc<[u8]> {
        let mut kept = self.kept.borrow_mut();
        if kept.len() >= MOST_BLOCKS && !kept.contains_key(&start) {
            kept.clear();
        }
        let read = || {
            let mut bytes = vec![0; BLOCK_BYTES as usize];
            let length = self.memory.read_some(start, &mut bytes);
            bytes[..length].into()
        };
        kept.entry(start).or_insert_with(read).clone()
    }

    /// They end where nothing more can be read.
    pub fn bytes_from(&self, mut address: u64) -> impl Iterator<Item = u8> {
        let mut block = None;
        std::iter::from_fn(move || {
            let within = address % BLOCK_BYTES;
            if within == 0 {
                block = None;
            }
            let block = block.get_or_insert_with(|| self.block(address - within));
            let byte = *block.get(within as usize)?;
            address = address.checked_add(1)?;
            Some(byte)
        })
    }

    /// A little-endian number of up to eight bytes.
    pub fn number(&self, address: u64, length: usize) -> Option<u64> {
        let mut bytes = self.bytes_from(address);
        (0..length).try_fold(0, |sum, index| {
            Some(sum | u64::from(bytes.next()?) << (8 * index))
        })
    }

    pub fn u32(&self, address: u64) -> Option<u32> {
        Some(self.number(address, 4)? as u32)
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.number(address, 8)
    }

    /// The word that is `offset` bytes into a structure.
    pub fn field(&self, structure: u64, offset: u64) -> Option<u64> {
        self.word(structure.checked_add(offset)?)
    }

    pub fn words<const COUNT: usize>(&self, address: u64) -> Option<[u64; COUNT]> {
        let mut words = [0; COUNT];
        for (word, index) in words.iter_mut().zip(0..) {
            *word = self.field(address, 8 * index)?;
        }
        Some(words)
    }

    /// One that ends with a zero.
    pub fn c_string(&self, address: u64) -> Option<String> {
        let bytes = self.bytes_from(address).take(LONGEST_STRING as usize);
        let bytes: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
        (!bytes.is_empty()).then(|| from_bytes(&bytes))
    }

    /// One that follows its length.
    pub fn counted_string(&self, address: u64) -> Option<String> {
        let mut bytes = self.bytes_from(address);
        let length = u64::from(varint(&mut bytes)?).min(LONGEST_STRING);
        Some(from_bytes(&bytes.take(length as usize).collect::<Vec<_>>()))
    }
}

/// Seven bits to a byte, the lowest first.
pub fn varint(bytes: &mut impl Iterator<Item = u8>) -> Option<u32> {
    let mut value = 0;
    for shift in (0..32).step_by(7) {
        let byte = bytes.next()?;
        value |= u32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Memory that a test has laid out, from address 0.
#[cfg(test)]
#[derive(Clone, Default)]
pub struct Laid(pub Vec<u8>);

#[cfg(test)]
impl Laid {
    pub fn put(&mut self, address: u64, bytes: &[u8]) {
        let end = address as usize + bytes.len();
        self.0.resize(self.0.len().max(end), 0);
        self.0[address as usize..end].copy_from_slice(bytes);
    }

    pub fn put_words(&mut self, address: u64, words: &[u64]) {
        let bytes: Vec<u8> = words.iter().flat_map(|it| it.to_le_bytes()).collect();
        self.put(address, &bytes);
    }
}

#[cfg(test)]
impl Memory for Laid {
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        let there = self.0.get(address as usize..).unwrap_or_default();
        let length = there.len().min(bytes.len());
        bytes[..length].copy_from_slice(&there[..length]);
        length
    }
}

//! Reads a file as the dynamic linker does, by its program headers. That is all there is to go by
//! once a tool such as `sstrip` has removed the section headers.

use super::reader::Reader;
use anyhow::{Context, Result};
use object::read::elf::{FileHeader, GnuHashTable, HashTable, ProgramHeader};
use object::{LittleEndian as LE, Pod, ReadRef, elf};

/// A hash table does not state its size, so this much is read of one.
const MOST_HASH_BYTES: u64 = 4 << 20;

pub struct Loaded<'a> {
    reader: &'a Reader<'a>,
    pub headers: &'a [elf::ProgramHeader64<LE>],
}

impl<'a> Loaded<'a> {
    pub fn parse(reader: &'a Reader<'a>) -> Result<Self> {
        Ok(Self {
            reader,
            headers: elf::FileHeader64::<LE>::parse(reader)?.program_headers(LE, reader)?,
        })
    }

    /// Up to `length` bytes, as far as the segment goes.
    fn bytes(&self, address: u64, length: u64) -> Option<&'a [u8]> {
        let mut segments = self
            .headers
            .iter()
            .filter(|header| header.p_type(LE) == elf::PT_LOAD);
        let segment = segments
            .find(|header| address.wrapping_sub(header.p_vaddr(LE)) < header.p_filesz(LE))?;
        let skipped = address.wrapping_sub(segment.p_vaddr(LE));
        let offset = segment.p_offset(LE).checked_add(skipped)?;
        self.reader
            .read_bytes_at(offset, length.min(segment.p_filesz(LE) - skipped))
            .ok()
    }

    fn array<T: Pod>(&self, address: u64, length: u64) -> Option<&'a [T]> {
        object::pod::slice_from_all_bytes(self.bytes(address, length)?).ok()
    }

    /// The value of an entry of `PT_DYNAMIC`.
    fn value(&self, tag: elf::DynamicTag) -> Option<u64> {
        let entries = self
            .headers
            .iter()
            .find_map(|header| header.dynamic(LE, self.reader).ok()?)?;
        let mut entries = entries
            .iter()
            .take_while(|entry| entry.d_tag.get(LE) != elf::DT_NULL);
        entries
            .find(|entry| entry.d_tag.get(LE) == tag)
            .map(|entry| entry.d_val.get(LE))
    }

    /// Only a hash table tells how many dynamic symbols there are. The GNU one cannot, if none is
    /// exported.
    fn symbol_count(&self) -> Option<u32> {
        if let Some(address) = self.value(elf::DT_GNU_HASH) {
            let table = GnuHashTable::<elf::FileHeader64<LE>>::parse(
                LE,
                self.bytes(address, MOST_HASH_BYTES)?,
            )
            .ok()?;
            return Some(table.symbol_table_length(LE).unwrap_or(table.symbol_base()));
        }
        let bytes = self.bytes(self.value(elf::DT_HASH)?, MOST_HASH_BYTES)?;
        Some(
            HashTable::<elf::FileHeader64<LE>>::parse(LE, bytes)
                .ok()?
                .symbol_table_length(),
        )
    }

    /// The dynamic symbols and their string table. A static program has none.
    pub fn symbols(&self) -> Result<(&'a [elf::Sym64<LE>], &'a [u8])> {
        let Some(address) = self.value(elf::DT_SYMTAB) else {
            return Ok((&[], &[]));
        };
        let read = || {
            let length = u64::from(self.symbol_count()?) * size_of::<elf::Sym64<LE>>() as u64;
            Some((
                self.array(address, length)?,
                self.bytes(self.value(elf::DT_STRTAB)?, self.value(elf::DT_STRSZ)?)?,
            ))
        };
        read().context("its dynamic symbols cannot be read")
    }

    pub fn relocations(&self) -> Vec<&'a [elf::Rela64<LE>]> {
        let tables = [
            (elf::DT_RELA, elf::DT_RELASZ),
            (elf::DT_JMPREL, elf::DT_PLTRELSZ),
        ];
        tables
            .into_iter()
            .filter_map(|(start, size)| self.array(self.value(start)?, self.value(size)?))
            .collect()
    }

    /// The address of `.eh_frame`, and the bytes from there to the end of its segment.
    pub fn eh_frame(&self) -> Option<(u64, &'a [u8])> {
        let index = self
            .headers
            .iter()
            .find(|header| header.p_type(LE) == elf::PT_GNU_EH_FRAME)?;
        let bases = gimli::BaseAddresses::default().set_eh_frame_hdr(index.p_vaddr(LE));
        let index = gimli::EhFrameHdr::new(index.data(LE, self.reader).ok()?, gimli::LittleEndian);
        let address = index.parse(&bases, 8).ok()?.eh_frame_ptr().direct().ok()?;
        Some((address, self.bytes(address, u64::MAX)?))
    }
}

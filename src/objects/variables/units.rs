//! The units of a file's DWARF, numbered as if their sections were laid end to end.

use super::sections::{Allowance, Sections};
use anyhow::{Context, Result};
use foldhash::HashMap;
use gimli::{Abbreviations, AttributeValue as Value, LittleEndian, UnitHeader, UnitType};
use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

/// The tables of abbreviations that are kept parsed may have this many bytes in the file. Parsed,
/// they take some thirty times as much.
const MOST_CACHED: usize = 512 << 10;

pub type Reader<'a> = gimli::EndianSlice<'a, LittleEndian>;

pub fn reader(bytes: &[u8]) -> Reader<'_> {
    Reader::new(bytes, LittleEndian)
}

#[derive(Clone, Copy, PartialEq)]
enum Section {
    Info,
    Types,
    Supplement,
}

pub struct Unit {
    /// Its index in `Units::all`.
    pub number: u32,
    pub range: Range<u32>,
    pub root: u32,
    pub encoding: gimli::Encoding,
    pub is_rust: bool,
    pub strings: gimli::DebugStrOffsetsBase,
    pub addresses: gimli::DebugAddrBase,
    pub lines: Option<gimli::DebugLineOffset>,
    section: Section,
    /// Its table's place in `.debug_abbrev`.
    abbreviations: Range<usize>,
}

#[derive(Default)]
struct Cache {
    /// By whether it is the supplement's, and by its start.
    tables: HashMap<(bool, usize), Arc<Abbreviations>>,
    bytes: usize,
}

pub struct Units {
    main: Sections,
    pub supplement: Sections,
    /// Sorted.
    pub all: Vec<Unit>,
    signatures: HashMap<gimli::DebugTypeSignature, u32>,
    cache: RefCell<Cache>,
}

impl Units {
    pub fn new(main: Sections, supplement: Sections, allowance: &Allowance) -> Result<Self> {
        u32::try_from(main.info.len() + main.types.len() + supplement.info.len())
            .ok()
            .context("it has more than 4 GiB of entries")?;
        let mut units = Self {
            main,
            supplement,
            all: Vec::new(),
            signatures: HashMap::default(),
            cache: RefCell::default(),
        };
        for section in [Section::Info, Section::Types, Section::Supplement] {
            let mut start = units.start_of(section);
            while let Some(end) = units.add(section, start, allowance) {
                start = end;
            }
        }
        units.find_ends_of_tables();
        let mut without_language = Vec::new();
        for number in 0..units.all.len() {
            if units.read_root(number, allowance).is_none() {
                without_language.push(number);
            }
        }
        // The units into which dwz moves what others have in common state no language.
        let is_rust = units.all.iter().any(|unit| unit.is_rust);
        for number in without_language {
            units.all[number].is_rust = is_rust;
        }
        Ok(units)
    }

    fn start_of(&self, section: Section) -> u32 {
        match section {
            Section::Info => 0,
            Section::Types => self.main.info.len() as u32,
            Section::Supplement => (self.main.info.len() + self.main.types.len()) as u32,
        }
    }

    /// The section's bytes from `start` on.
    fn rest(&self, section: Section, start: u32) -> &[u8] {
        let bytes = match section {
            Section::Info => &self.main.info,
            Section::Types => &self.main.types,
            Section::Supplement => &self.supplement.info,
        };
        &bytes[(start - self.start_of(section)) as usize..]
    }

    fn header_at(&self, section: Section, start: u32) -> Option<UnitHeader<Reader<'_>>> {
        let bytes = reader(self.rest(section, start));
        match section {
            Section::Types => gimli::DebugTypes::from(bytes).units().next().ok()?,
            _ => gimli::DebugInfo::from(bytes).units().next().ok()?,
        }
    }

    /// Returns where the next unit starts.
    fn add(&mut self, section: Section, start: u32, allowance: &Allowance) -> Option<u32> {
        allowance.keep(2 * size_of::<Unit>())?;
        let header = self.header_at(section, start)?;
        let end = start + header.length_including_self() as u32;
        let table = header.debug_abbrev_offset().0;
        let unit = Unit {
            number: self.all.len() as u32,
            range: start..end,
            root: start + header.root_offset().0 as u32,
            encoding: header.encoding(),
            is_rust: false,
            strings: gimli::DebugStrOffsetsBase(0),
            addresses: gimli::DebugAddrBase(0),
            lines: None,
            section,
            abbreviations: table..table,
        };
        if let UnitType::Type {
            type_signature,
            type_offset,
        } = header.type_()
        {
            let offset = start.saturating_add(type_offset.0 as u32);
            self.signatures.insert(type_signature, offset);
        }
        self.all.push(unit);
        Some(end)
    }

    /// A table of abbreviations ends where the next starts, which tells what parsing it will cost.
    fn find_ends_of_tables(&mut self) {
        let key = |unit: &Unit| {
            (
                unit.section == Section::Supplement,
                unit.abbreviations.start,
            )
        };
        let mut starts: Vec<_> = self.all.iter().map(key).collect();
        starts.push((false, self.main.abbreviations.len()));
        starts.push((true, self.supplement.abbreviations.len()));
        starts.sort_unstable();
        for unit in &mut self.all {
            let next = starts.partition_point(|start| *start <= key(unit));
            unit.abbreviations.end = starts.get(next).map_or(0, |&(_, start)| start);
        }
    }

    /// Returns the unit's language.
    fn read_root(&mut self, number: usize, allowance: &Allowance) -> Option<gimli::DwLang> {
        let unit = &self.all[number];
        let header = self.header(unit)?;
        let abbreviations = self.abbreviations(unit, allowance)?;
        let root = header.entry(&abbreviations, header.root_offset()).ok()?;
        allowance.work(root.attrs().len())?;
        let offset = |name| root.attr(name)?.offset_value();
        let strings = offset(gimli::DW_AT_str_offsets_base).unwrap_or(0);
        let addresses = offset(gimli::DW_AT_addr_base).unwrap_or(0);
        let lines = match root.attr_value(gimli::DW_AT_stmt_list) {
            Some(Value::DebugLineRef(offset)) => Some(offset),
            _ => None,
        };
        let language = match root.attr_value(gimli::DW_AT_language) {
            Some(Value::Language(language)) => Some(language),
            _ => None,
        };
        drop(root);
        let unit = &mut self.all[number];
        unit.strings.0 = strings;
        unit.addresses.0 = addresses;
        unit.lines = lines;
        unit.is_rust = language == Some(gimli::DW_LANG_Rust);
        language
    }

    pub fn around(&self, offset: u32) -> Option<&Unit> {
        let index = self.all.partition_point(|unit| unit.range.end <= offset);
        self.all.get(index).filter(|unit| unit.root <= offset)
    }

    pub fn header(&self, unit: &Unit) -> Option<UnitHeader<Reader<'_>>> {
        self.header_at(unit.section, unit.range.start)
    }

    pub fn bytes(&self, unit: &Unit) -> &[u8] {
        self.rest(unit.section, unit.range.start)
    }

    pub fn sections(&self, unit: &Unit) -> &Sections {
        match unit.section {
            Section::Supplement => &self.supplement,
            _ => &self.main,
        }
    }

    pub fn abbreviations(&self, unit: &Unit, allowance: &Allowance) -> Option<Arc<Abbreviations>> {
        let mut cache = self.cache.borrow_mut();
        let range = unit.abbreviations.clone();
        let key = (unit.section == Section::Supplement, range.start);
        if let Some(table) = cache.tables.get(&key) {
            return Some(table.clone());
        }
        let bytes = self.sections(unit).abbreviations.get(range)?;
        let bytes = &bytes[..bytes.len().min(MOST_CACHED)];
        allowance.work(bytes.len())?;
        let table = gimli::DebugAbbrev::from(reader(bytes))
            .abbreviations(gimli::DebugAbbrevOffset(0))
            .ok()?;
        if cache.bytes + bytes.len() > MOST_CACHED {
            *cache = Cache::default();
        }
        cache.bytes += bytes.len();
        Some(cache.tables.entry(key).or_insert(table.into()).clone())
    }

    /// The entry that an attribute of this unit refers to.
    pub fn reference(&self, unit: &Unit, value: Value<Reader<'_>>) -> Option<u32> {
        let supplement = self.start_of(Section::Supplement);
        let (start, offset) = match value {
            Value::UnitRef(offset) => (unit.range.start, offset.0),
            Value::DebugInfoRef(offset) if unit.section == Section::Supplement => {
                (supplement, offset.0)
            }
            Value::DebugInfoRef(offset) => (0, offset.0),
            Value::DebugInfoRefSup(offset) => (supplement, offset.0),
            Value::DebugTypesRef(signature) => (*self.signatures.get(&signature)?, 0),
            _ => return None,
        };
        start.checked_add(offset.try_into().ok()?)
    }
}

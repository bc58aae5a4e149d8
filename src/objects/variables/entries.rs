//! Random access to the entries of DWARF. An entry borrows nothing, and one number says where it
//! is, whether that is in a compilation unit, a type unit or the supplement that dwz made.

use super::sections::{Allowance, Sections};
use super::units::{Reader, Unit, Units, reader};
use crate::objects::elf::Image;
use crate::text::{from_bytes, until_nul};
use anyhow::Result;
use gimli::{AttributeValue as Value, DwTag, Operation, UnitOffset};
use std::path::PathBuf;

/// Longer names are cut.
const LONGEST_NAME: usize = 4096;

/// Where an entry is.
pub type Offset = u32;

/// The start of a `Variable`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Address {
    Data(u64),
    ThreadLocal(u64),
}

/// An entry, with the attributes that matter here.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub offset: Offset,
    /// None for the entry that ends a list of children.
    pub tag: Option<DwTag>,
    pub has_children: bool,
    pub is_rust: bool,
    pub is_declaration: bool,
    pub is_artificial: bool,
    /// A variable that is only a value, and takes no memory.
    is_constant: bool,
    pub is_bit_field: bool,
    /// A type that is aligned as its halves are.
    pub is_complex: bool,
    /// An array that is aligned to its whole size.
    pub is_vector: bool,
    pub name: Option<Text>,
    pub linkage_name: Option<Text>,
    pub of_type: Option<Offset>,
    /// The entry that has the attributes which this one lacks.
    pub origin: Option<Offset>,
    /// The definition in a type unit, for which this entry only stands.
    pub definition: Option<Offset>,
    pub size: Option<u64>,
    pub alignment: Option<u64>,
    /// Of a member. It is missing in a union, and `u64::MAX` if it is known only at run time.
    pub position: Option<u64>,
    /// Of an array's dimension.
    pub count: Option<u64>,
    pub file: Option<u64>,
    pub line: Option<u32>,
    location: Option<Text>,
    /// Of a unit: where it was compiled.
    directory: Option<Text>,
}

impl Entry {
    /// Whether it defines a variable, and does not say where that is.
    pub fn is_unplaced(&self) -> bool {
        self.location.is_none() && !self.is_declaration && !self.is_constant
    }
}

/// Bytes that are looked up only when they are needed.
#[derive(Clone, Copy)]
pub struct Text {
    unit: u32,
    form: Form,
}

#[derive(Clone, Copy)]
enum Form {
    InUnit { start: u32, length: u32 },
    String(usize),
    Indexed(usize),
    LineString(usize),
    SupplementString(usize),
}

/// A variable's bytes from `skipped` on are at this address. An optimizer can split a variable.
pub struct Piece {
    pub address: Address,
    pub skipped: u64,
}

pub struct Entries {
    units: Units,
    pub allowance: Allowance,
}

impl Entries {
    pub fn read(image: &Image, supplement: Option<&Image>) -> Result<Self> {
        let allowance = Allowance::new(image.budget);
        let main = Sections::read(image, &allowance)?;
        let supplement = supplement.map(|it| Sections::read(it, &allowance));
        let supplement = supplement.transpose()?.unwrap_or_default();
        Ok(Self {
            units: Units::new(main, supplement, &allowance)?,
            allowance,
        })
    }

    /// The first entry of each unit.
    pub fn roots(&self) -> impl Iterator<Item = Offset> {
        self.units.all.iter().map(|unit| unit.root)
    }

    /// Visits an entry and all that are under it, each with its depth, until `visit` returns None.
    /// Those that are not `wanted` come without their attributes, which is much faster.
    pub fn walk(
        &self,
        from: Offset,
        wanted: impl Fn(isize, DwTag) -> bool,
        mut visit: impl FnMut(isize, &Entry) -> Option<()>,
    ) -> Option<()> {
        let unit = self.units.around(from)?;
        let header = self.units.header(unit)?;
        let abbreviations = self.units.abbreviations(unit, &self.allowance)?;
        let start = UnitOffset((from - unit.range.start) as usize);
        let mut raw = header.entries_raw(&abbreviations, Some(start)).ok()?;
        loop {
            let depth = raw.next_depth();
            let mut entry = Entry {
                offset: unit.range.start + raw.next_offset().0 as Offset,
                is_rust: unit.is_rust,
                ..Entry::default()
            };
            if let Some(abbreviation) = raw.read_abbreviation().ok()? {
                let attributes = abbreviation.attributes();
                self.allowance.work(1 + attributes.len())?;
                entry.tag = Some(abbreviation.tag());
                entry.has_children = abbreviation.has_children();
                if wanted(depth, abbreviation.tag()) {
                    for &attribute in attributes {
                        self.note(&mut entry, unit, raw.read_attribute(attribute).ok()?);
                    }
                } else {
                    raw.skip_attributes(attributes).ok()?;
                }
            }
            // Strings and blocks can be of any length.
            let length = raw.next_offset().0 - (entry.offset - unit.range.start) as usize;
            self.allowance.work(1 + length / 16)?;
            visit(depth, &entry)?;
            if raw.next_depth() <= 0 {
                return Some(());
            }
        }
    }

    pub fn at(&self, offset: Offset) -> Option<Entry> {
        let mut found = None;
        let stop_at_first = |_, entry: &Entry| {
            found = Some(*entry);
            None
        };
        self.walk(offset, |_, _| true, stop_at_first);
        found
    }

    /// The children that have one of these tags. None if they cannot all be read.
    pub fn children(&self, parent: Offset, tags: &[DwTag]) -> Option<Vec<Entry>> {
        let wanted = |depth, tag| depth == 1 && tags.contains(&tag);
        let mut children = Vec::new();
        self.walk(parent, wanted, |depth, entry| {
            if entry.tag.is_some_and(|tag| wanted(depth, tag)) {
                children.push(*entry);
            }
            (children.len() <= u16::MAX.into()).then_some(())
        })?;
        Some(children)
    }

    /// The entry, and then those that it takes attributes from.
    pub fn with_origins(&self, entry: Entry) -> impl Iterator<Item = Entry> {
        let next = |entry: &Entry| self.at(entry.origin.or(entry.definition)?);
        std::iter::successors(Some(entry), next).take(8)
    }

    fn note(&self, entry: &mut Entry, unit: &Unit, attribute: gimli::Attribute<Reader<'_>>) {
        let value = attribute.raw_value();
        let reference = || self.units.reference(unit, value);
        let text = || self.text_of(unit, value);
        let is_set = !matches!(value, Value::Flag(false));
        match attribute.name() {
            gimli::DW_AT_name => entry.name = text(),
            gimli::DW_AT_linkage_name => entry.linkage_name = text(),
            // A type that cannot be found is unknown, which is not the same as void.
            gimli::DW_AT_type => entry.of_type = reference().or(Some(Offset::MAX)),
            gimli::DW_AT_specification | gimli::DW_AT_abstract_origin => entry.origin = reference(),
            gimli::DW_AT_signature => entry.definition = reference(),
            gimli::DW_AT_declaration => entry.is_declaration = is_set,
            gimli::DW_AT_artificial => entry.is_artificial = is_set,
            gimli::DW_AT_const_value => entry.is_constant = true,
            gimli::DW_AT_GNU_vector => entry.is_vector = is_set,
            gimli::DW_AT_bit_size => entry.is_bit_field = true,
            gimli::DW_AT_encoding => {
                entry.is_complex = value.u8_value() == Some(gimli::DW_ATE_complex_float.0);
            }
            gimli::DW_AT_byte_size => entry.size = value.udata_value(),
            gimli::DW_AT_alignment => entry.alignment = value.udata_value(),
            gimli::DW_AT_data_member_location => {
                entry.position = Some(position(value, unit).unwrap_or(u64::MAX));
            }
            gimli::DW_AT_count => entry.count = value.udata_value(),
            gimli::DW_AT_upper_bound => {
                entry.count = value.udata_value().map(|last| last.wrapping_add(1));
            }
            gimli::DW_AT_decl_file => entry.file = value.udata_value(),
            gimli::DW_AT_decl_line => {
                entry.line = value.udata_value().and_then(|it| it.try_into().ok());
            }
            gimli::DW_AT_comp_dir => entry.directory = text(),
            gimli::DW_AT_location => entry.location = text(),
            _ => {}
        }
    }

    fn text_of(&self, unit: &Unit, value: Value<Reader<'_>>) -> Option<Text> {
        let form = match value {
            Value::String(bytes)
            | Value::Block(bytes)
            | Value::Exprloc(gimli::Expression(bytes)) => Form::InUnit {
                start: bytes.offset_from(reader(self.units.bytes(unit))) as u32,
                length: bytes.len() as u32,
            },
            _ => string_form(value)?,
        };
        Some(Text {
            unit: unit.number,
            form,
        })
    }

    pub fn bytes(&self, text: Text) -> Option<&[u8]> {
        let unit = &self.units.all[text.unit as usize];
        let sections = self.units.sections(unit);
        let rest = match text.form {
            Form::InUnit { start, length } => {
                let rest = self.units.bytes(unit).get(start as usize..)?;
                return rest.get(..LONGEST_NAME.min(length as usize));
            }
            Form::String(start) => sections.strings.get(start..)?,
            Form::LineString(start) => sections.line_strings.get(start..)?,
            Form::SupplementString(start) => self.units.supplement.strings.get(start..)?,
            Form::Indexed(index) => {
                let offsets = gimli::DebugStrOffsets::from(reader(&sections.string_offsets));
                let index = gimli::DebugStrOffsetsIndex(u32::try_from(index).ok()? as usize);
                let start = offsets.get_str_offset(unit.encoding.format, unit.strings, index);
                sections.strings.get(start.ok()?.0..)?
            }
        };
        let name = until_nul(&rest[..rest.len().min(LONGEST_NAME)]);
        self.allowance.work(name.len() / 16)?;
        Some(name)
    }

    pub fn name(&self, entry: &Entry) -> Option<String> {
        self.bytes(entry.name?).map(from_bytes)
    }

    /// The parts of a variable that have fixed addresses.
    pub fn pieces(&self, variable: &Entry) -> Vec<Piece> {
        let mut pieces = Vec::new();
        self.find_pieces(variable, &mut pieces);
        pieces
    }

    fn find_pieces(&self, variable: &Entry, pieces: &mut Vec<Piece>) -> Option<()> {
        let location = variable.location?;
        let unit = &self.units.all[location.unit as usize];
        let addresses = gimli::DebugAddr::from(reader(&self.units.sections(unit).addresses));
        let indexed = |index| addresses.get_address(8, unit.addresses, index).ok();
        let mut operations =
            gimli::Expression(reader(self.bytes(location)?)).operations(unit.encoding);
        let mut skipped = 0u64;
        let mut address = None;
        let mut constant = None;
        while let Some(operation) = operations.next().ok()? {
            match (operation, address) {
                (Operation::Address { address: at }, _) => address = Some(Address::Data(at)),
                (Operation::AddressIndex { index }, _) => {
                    address = Some(Address::Data(indexed(index)?));
                }
                (Operation::PlusConstant { value }, Some(Address::Data(start))) => {
                    address = Some(Address::Data(start.checked_add(value)?));
                }
                (Operation::UnsignedConstant { value }, _) => constant = Some(value),
                (Operation::ConstantIndex { index }, _) => constant = indexed(index),
                (Operation::TLS, _) => address = Some(Address::ThreadLocal(constant?)),
                (Operation::Piece { size_in_bits, .. }, _) => {
                    pieces.extend(address.take().map(|address| Piece { address, skipped }));
                    skipped = skipped.checked_add(size_in_bits / 8)?;
                }
                _ => return None,
            }
        }
        pieces.extend(address.map(|address| Piece { address, skipped }));
        Some(())
    }

    /// The source file that has the entry's declaration.
    pub fn file(&self, entry: &Entry) -> Option<String> {
        let unit = self.units.around(entry.offset)?;
        let lines = gimli::DebugLine::from(reader(&self.units.sections(unit).lines));
        let program = lines.program(unit.lines?, 8, None, None).ok()?;
        let header = program.header();
        self.allowance.work(header.header_length() / 16)?;
        let string = |value| match value {
            Value::String(bytes) => Some(from_bytes(Reader::slice(&bytes))),
            _ => self.bytes(self.text_of(unit, value)?).map(from_bytes),
        };
        let file = header.file(entry.file?)?;
        let compiled_in = self.at(unit.root)?.directory.and_then(|it| self.bytes(it));
        // A part that is absolute replaces those before it.
        let mut path = PathBuf::from(compiled_in.map(from_bytes).unwrap_or_default());
        if file.directory_index() != 0 {
            path.extend(file.directory(header).and_then(string));
        }
        path.push(string(file.path_name())?);
        path.into_os_string().into_string().ok()
    }
}

fn string_form(value: Value<Reader<'_>>) -> Option<Form> {
    Some(match value {
        Value::DebugStrRef(offset) => Form::String(offset.0),
        Value::DebugStrOffsetsIndex(index) => Form::Indexed(index.0),
        Value::DebugLineStrRef(offset) => Form::LineString(offset.0),
        Value::DebugStrRefSup(offset) => Form::SupplementString(offset.0),
        _ => return None,
    })
}

/// A member's offset. Old compilers give it as an expression that adds a constant.
fn position(value: Value<Reader<'_>>, unit: &Unit) -> Option<u64> {
    let Some(expression) = value.exprloc_value() else {
        return value.udata_value();
    };
    let mut operations = expression.operations(unit.encoding);
    match (operations.next().ok()?, operations.next().ok()?) {
        (Some(Operation::PlusConstant { value }), None) => Some(value),
        _ => None,
    }
}

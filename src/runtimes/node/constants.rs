//! The data in node's file that describes its V8.

use crate::files::KeptFile;
use crate::objects::elf::Image;
use anyhow::{Context, Result};
use foldhash::HashMap;
use object::{Object, ObjectSegment, ObjectSymbol};

use std::os::unix::fs::FileExt;

const PREFIX: &str = "v8dbg_";
const MAJOR: &str = "_ZN2v88internal7Version6major_E";
const MINOR: &str = "_ZN2v88internal7Version6minor_E";
const BYTECODE_SIZES: &str = "_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE";
/// Several times what any version has. The file comes from the target.
const MOST_CONSTANTS: usize = 4096;
const MOST_SEGMENTS: usize = 64;

/// Where in a file the bytes for each address are: a segment's address, its offset and its size.
#[derive(Clone)]
pub struct Segments(Vec<(u64, u64, u64)>);

impl Segments {
    /// None unless the file has all of them. The address is as the file was linked.
    pub fn read(&self, file: &KeptFile, address: u64, length: u64) -> Option<Vec<u8>> {
        let has_all = |&&(start, _, size): &&(u64, u64, u64)| {
            length <= size && address.wrapping_sub(start) <= size - length
        };
        let (start, offset, _) = self.0.iter().find(has_all)?;
        let mut bytes = vec![0; length as usize];
        let offset = offset.wrapping_add(address.wrapping_sub(*start));
        file.read_exact_at(&mut bytes, offset).ok()?;
        Some(bytes)
    }
}

pub struct Constants {
    values: HashMap<String, i32>,
    /// Empty if the file does not name them.
    pub bytecode_sizes: Vec<u8>,
    pub segments: Segments,
}

/// A constant's name without its last part, if that is a C++ type or a name for the same number.
/// Those change between versions: `type_Code__CODE_TYPE` becomes `type_Code`.
fn stem(name: &str) -> &str {
    let parts = if name.starts_with("class_") { 1 } else { 0 };
    let end = name.match_indices("__").nth(parts);
    end.map_or(name, |(index, _)| &name[..index])
}

impl Constants {
    pub fn of(image: &Image) -> Result<Self> {
        image.read(|elf| {
            let segments = elf.segments().take(MOST_SEGMENTS).map(|segment| {
                let (offset, size) = segment.file_range();
                (segment.address(), offset, size)
            });
            let mut constants = Self {
                values: HashMap::default(),
                bytecode_sizes: Vec::new(),
                segments: Segments(segments.collect()),
            };
            for symbol in elf.dynamic_symbols().chain(elf.symbols()) {
                if symbol.kind() == object::SymbolKind::Data
                    && let Ok(name) = symbol.name()
                {
                    constants.take(&image.file, name, symbol.address(), symbol.size());
                }
            }
            Ok(constants)
        })
    }

    fn take(&mut self, file: &KeptFile, name: &str, address: u64, size: u64) {
        let key = match name.strip_prefix(PREFIX) {
            Some(name) => stem(name),
            None if name == MAJOR || name == MINOR => name,
            None if name == BYTECODE_SIZES && size <= 3 * 256 => {
                self.bytecode_sizes = self.segments.read(file, address, size).unwrap_or_default();
                return;
            }
            None => return,
        };
        if self.values.len() < MOST_CONSTANTS && !self.values.contains_key(key) {
            // One that is 0 takes no room in the file.
            let bytes = self.segments.read(file, address, 4);
            let value = bytes.and_then(|bytes| bytes.try_into().ok());
            self.values
                .insert(key.into(), value.map_or(0, i32::from_ne_bytes));
        }
    }

    /// The name is without `v8dbg_`, and without what `stem` leaves out.
    pub fn get(&self, name: &str) -> Result<u16> {
        let value = self.values.get(name).and_then(|&it| it.try_into().ok());
        value.with_context(|| format!("it does not publish {PREFIX}{name}"))
    }

    pub fn version(&self) -> Option<(i32, i32)> {
        Some((*self.values.get(MAJOR)?, *self.values.get(MINOR)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_loses_only_the_part_that_changes_between_versions() {
        for (name, expected) in [
            ("type_Code__CODE_TYPE", "type_Code"),
            ("class_Script__name__Object", "class_Script__name"),
            ("class_Code__wrapper__Tagged_Code_", "class_Code__wrapper"),
            ("scopeinfo_idx_first_vars", "scopeinfo_idx_first_vars"),
        ] {
            assert_eq!(stem(name), expected);
        }
    }
}

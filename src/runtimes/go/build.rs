//! What a Go program's file says of itself. A stripped one says as much as any other, since the
//! runtime needs all of this for its own tracebacks.

use super::blocks::Blocks;
use super::table::{Module, Table};
use crate::arch;
use crate::image::Memory;
use crate::objects::elf::{Image, section};
use anyhow::{Context, Result, ensure};
use object::read::elf::ProgramHeader;
use object::{LittleEndian as LE, Object, ObjectSection, elf};
use std::ops::{Range, RangeInclusive};
use std::os::unix::fs::FileExt;

/// The releases 1.N whose layouts are known.
pub const KNOWN: RangeInclusive<u32> = 19..=26;

const BUILD_INFO: &str = ".go.buildinfo";
const BUILD_INFO_MAGIC: &[u8] = b"\xff Go buildinf:";
/// Where the linker puts `runtime.firstmoduledata`, from Go 1.26 on and before that.
const MODULE_SECTIONS: [&str; 2] = [".go.module", ".noptrdata"];
/// Enough for every field that is read.
const MODULE_WORDS: usize = 55;
const MOST_SEGMENTS: usize = 64;

#[derive(Clone)]
pub struct Build {
    /// Without the "go" in front. None if it is older than 1.18, or does not say.
    pub version: Option<String>,
    /// Or else why it cannot be read, as a warning.
    pub layout: Result<Layout, String>,
}

/// All addresses are as the file was linked.
#[derive(Clone)]
pub struct Layout {
    pub module: Module,
    /// Where the runtime keeps that, and what its first word points to.
    module_address: u64,
    header: u64,
    /// The writable variables.
    pub data: Range<u64>,
    /// A plugin has a copy of the runtime, but uses the program's.
    pub is_plugin: bool,
    segments: Vec<Segment>,
}

#[derive(Clone)]
struct Segment {
    addresses: Range<u64>,
    offset: u64,
}

/// A file's bytes, by their addresses.
struct FileMemory<'a> {
    image: &'a Image,
    segments: &'a [Segment],
}

impl Memory for FileMemory<'_> {
    /// What lies between segments reads as zeros, since a block can begin there.
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        let wanted = address..address.saturating_add(bytes.len() as u64);
        let mut length = 0;
        for Segment { addresses, offset } in self.segments {
            let start = addresses.start.max(wanted.start);
            let end = addresses.end.min(wanted.end);
            if start >= end {
                continue;
            }
            let part = &mut bytes[(start - address) as usize..(end - address) as usize];
            let offset = offset.saturating_add(start - addresses.start);
            if self.image.file.read_exact_at(part, offset).is_ok() {
                length = length.max((end - address) as usize);
            }
        }
        length
    }
}

pub fn is_go(image: &Image) -> bool {
    let has_info = image.read(|elf| Ok(elf.section_by_name(BUILD_INFO).is_some()));
    has_info.unwrap_or(false)
}

impl Build {
    pub fn read(image: &Image) -> Self {
        let version = read_version(image);
        let layout = match version.as_deref().and_then(release_of) {
            Some(release) if KNOWN.contains(&release) => Layout::read(image, release)
                .map_err(|error| format!("Go's tables cannot be read, since {error:#}")),
            _ => Err(format!(
                "{} is not among those that are known, which are 1.{} to 1.{}",
                version
                    .as_ref()
                    .map_or("this version of Go".into(), |it| format!("Go {it}")),
                KNOWN.start(),
                KNOWN.end()
            )),
        };
        Self { version, layout }
    }
}

fn read_version(image: &Image) -> Option<String> {
    const HAS_STRINGS: u8 = 2;
    let info = image.read(|elf| Ok(section(elf, BUILD_INFO)?.map(|(_, data)| data.into_owned())));
    let info = info.ok()??;
    let has_strings = info.starts_with(BUILD_INFO_MAGIC) && info.get(15)? & HAS_STRINGS != 0;
    let (&length, rest) = info.get(32..).filter(|_| has_strings)?.split_first()?;
    let version = crate::text::from_bytes(rest.get(..usize::from(length))?);
    Some(version.strip_prefix("go").unwrap_or(&version).into())
}

/// The N of 1.N. A development build begins with "devel", and so has none.
fn release_of(version: &str) -> Option<u32> {
    let rest = version.strip_prefix("1.")?;
    rest.split(|c: char| !c.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}

impl Layout {
    fn read(image: &Image, release: u32) -> Result<Self> {
        let segments = read_segments(image)?;
        let file = Blocks::new(FileMemory {
            image,
            segments: &segments,
        });
        let magic = Module::magic(release);
        // The module begins with the table's header, and a slice that lies just after that.
        let is_module = |words: &[u64]| {
            (1..4096).contains(&words[1].wrapping_sub(words[0]))
                && words[2] == words[3]
                && file.u32(words[0]) == Some(magic)
                && file.field(words[0], 32) == Some(words[1] - words[0])
        };
        let (start, words) = read_module_section(image)?;
        let index = words.windows(MODULE_WORDS).position(is_module);
        let index = index.context("its module data was not found")?;
        let words = &words[index..];
        let [_, _, _, _, _, _, quantum, pointer_bytes] =
            file.word(words[0]).unwrap_or(0).to_le_bytes();
        let function_data = if release >= 20 { 40 } else { 38 };
        let module = Module {
            release,
            quantum: quantum.into(),
            names: words[1],
            units: words[4],
            files: words[7],
            values: words[10],
            functions: words[13],
            index: words[16],
            // The last entry only says where the code ends.
            count: words[17].saturating_sub(1),
            text: words[22],
            function_data: words[function_data],
        };
        ensure!(
            pointer_bytes == 8
                && [1, 4].contains(&quantum)
                && file.field(words[0], 8) == Some(module.count)
                && module.count < image.file.metadata()?.len() / 8
                && words[..MODULE_WORDS].iter().all(|&word| word < 1 << 62)
                && image.is_code(module.text),
            "its module data is damaged"
        );
        drop(file);
        Ok(Self {
            module,
            module_address: start + 8 * index as u64,
            header: words[0],
            data: words[24]..words[31],
            // This is the length of its path, or from Go 1.26 the address.
            is_plugin: words[function_data + 14] != 0,
            segments,
        })
    }

    pub fn table<'a>(&'a self, image: &'a Image) -> Table<'a> {
        let segments = &self.segments;
        Table::new(self.module, Blocks::new(FileMemory { image, segments }))
    }

    /// Whether a process has this very program there.
    pub fn is_loaded(&self, memory: &dyn Memory, bias: u64) -> bool {
        let found = Blocks::of(memory).words(self.module_address.wrapping_add(bias));
        found == Some([self.header, self.module.names].map(|it| it.wrapping_add(bias)))
    }
}

fn read_segments(image: &Image) -> Result<Vec<Segment>> {
    image.read_loaded(|loaded| {
        let headers = loaded.headers.iter();
        let headers = headers.filter(|header| header.p_type(LE) == elf::PT_LOAD);
        let segment = |header: &elf::ProgramHeader64<LE>| Segment {
            addresses: header.p_vaddr(LE)..header.p_vaddr(LE).saturating_add(header.p_filesz(LE)),
            offset: header.p_offset(LE),
        };
        Ok(headers.map(segment).take(MOST_SEGMENTS).collect())
    })
}

/// Its address and its words. Some linkers leave a pointer only in its relocation.
fn read_module_section(image: &Image) -> Result<(u64, Vec<u64>)> {
    let (start, mut words) = image.read(|elf| {
        let mut sections = MODULE_SECTIONS.into_iter();
        let found = sections.find_map(|name| elf.section_by_name(name));
        let found = found.context("it has no section of Go's data")?;
        let (words, _) = found.data()?.as_chunks();
        let words: Vec<u64> = words.iter().map(|&it| u64::from_le_bytes(it)).collect();
        Ok((found.address(), words))
    })?;
    image.read_loaded(|loaded| {
        for relocation in loaded.relocations().into_iter().flatten() {
            let index = relocation.r_offset.get(LE).wrapping_sub(start) / 8;
            if relocation.r_type(LE, false) == arch::RELATIVE_SLOT
                && let Some(word) = words.get_mut(index as usize)
            {
                *word = relocation.r_addend.get(LE) as u64;
            }
        }
        Ok(())
    })?;
    ensure!(start < 1 << 62, "its data is out of reach");
    Ok((start, words))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_release_is_told_from_any_form_of_its_version() {
        for (version, release) in [
            ("1.19.8", Some(19)),
            ("1.20", Some(20)),
            ("1.26rc1", Some(26)),
            ("1.22.1 X:boringcrypto", Some(22)),
            ("devel go1.27-abcdef", None),
            ("2.0", None),
        ] {
            assert_eq!(super::release_of(version), release, "{version}");
        }
    }
}

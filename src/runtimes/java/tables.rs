//! The tables in which HotSpot describes its own structures for debuggers. They are filled in as
//! its library is initialised, so they are read from the process and not from the file.

use crate::image::Memory;
use crate::objects::elf::Image;
use crate::text::from_c_string;
use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use object::{Object, ObjectSymbol};

/// The releases with long-term support. What the tables leave unsaid differs between releases.
const KNOWN_RELEASES: [u64; 3] = [17, 21, 25];
/// A real table has about a thousand.
const MOST_ENTRIES: u64 = 10_000;
/// No page is smaller.
const BLOCK_BYTES: u64 = 4096;
const LONGEST_NAME: usize = 256;

/// The addresses in the JVM's file of the variables that lead to the tables, by the end of their
/// names.
#[derive(Clone, Default)]
pub struct Exports(HashMap<String, u64>);

impl Exports {
    pub fn of(image: &Image) -> Self {
        let exports = image.read(|elf| {
            let exports = elf.dynamic_symbols().filter_map(|symbol| {
                let name = symbol.name().ok()?.strip_prefix("gHotSpotVM")?;
                Some((name.to_owned(), symbol.address()))
            });
            Ok(exports.collect())
        });
        Self(exports.unwrap_or_default())
    }

    pub fn has_any(&self) -> bool {
        !self.0.is_empty()
    }
}

/// A little-endian number of up to eight bytes.
pub fn number(memory: &dyn Memory, address: u64, bytes: usize) -> Result<u64> {
    let mut word = [0; 8];
    let read = memory.read_some(address, &mut word[..bytes]);
    ensure!(read == bytes, "its memory at {address:#x} cannot be read");
    Ok(u64::from_le_bytes(word))
}

/// Keeps what it has read, since the tables and their names lie close together.
pub struct Cached<'a> {
    memory: &'a dyn Memory,
    blocks: HashMap<u64, Vec<u8>>,
}

impl<'a> Cached<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self {
            memory,
            blocks: HashMap::default(),
        }
    }

    fn byte(&mut self, address: u64) -> Option<u8> {
        let within = address % BLOCK_BYTES;
        let block = self.blocks.entry(address - within).or_insert_with(|| {
            let mut block = vec![0; BLOCK_BYTES as usize];
            let read = self.memory.read_some(address - within, &mut block);
            block.truncate(read);
            block
        });
        block.get(within as usize).copied()
    }

    pub fn word(&mut self, address: u64) -> Result<u64> {
        let mut word = [0; 8];
        for (offset, byte) in (0..).zip(&mut word) {
            let found = self.byte(address.wrapping_add(offset));
            *byte = found.context("its tables cannot be read")?;
        }
        Ok(u64::from_le_bytes(word))
    }

    /// The C string that the pointer at `address` leads to. Empty if there is none.
    pub fn text(&mut self, address: u64) -> Result<String> {
        let start = self.word(address)?;
        let bytes = (0..).map_while(|offset| self.byte(start.wrapping_add(offset)));
        let bytes: Vec<u8> = bytes
            .take(LONGEST_NAME)
            .take_while(|&byte| byte != 0)
            .collect();
        Ok(from_c_string(&bytes))
    }
}

/// Reads the tables of one process.
struct TableReader<'a> {
    memory: Cached<'a>,
    exports: &'a Exports,
    bias: u64,
}

impl TableReader<'_> {
    fn exported(&mut self, name: &str) -> Result<u64> {
        let address = self.exports.0.get(name).context("it is not HotSpot")?;
        self.memory.word(address.wrapping_add(self.bias))
    }

    /// The address of each entry, and the name of the type that it is about.
    fn entries(&mut self, table: &str) -> Result<Vec<(u64, String)>> {
        let first = self.exported(&format!("{table}s"))?;
        let stride = self.exported(&format!("{table}EntryArrayStride"))?;
        let name = self.exported(&format!("{table}EntryTypeNameOffset"))?;
        let mut entries = Vec::new();
        for index in 0..MOST_ENTRIES {
            let entry = first.wrapping_add(index.wrapping_mul(stride));
            let name = self.memory.text(entry.wrapping_add(name))?;
            if name.is_empty() {
                break;
            }
            entries.push((entry, name));
        }
        Ok(entries)
    }

    fn fields(&mut self) -> Result<HashMap<String, u64>> {
        let name = self.exported("StructEntryFieldNameOffset")?;
        let offset = self.exported("StructEntryOffsetOffset")?;
        let address = self.exported("StructEntryAddressOffset")?;
        let mut fields = HashMap::default();
        for (entry, owner) in self.entries("Struct")? {
            let name = self.memory.text(entry.wrapping_add(name))?;
            // Only a static field has an address.
            let place = match self.memory.word(entry.wrapping_add(address))? {
                0 => self.memory.word(entry.wrapping_add(offset))?,
                address => address,
            };
            fields.insert(format!("{owner}::{name}"), place);
        }
        Ok(fields)
    }

    fn sizes(&mut self) -> Result<HashMap<String, u64>> {
        let size = self.exported("TypeEntrySizeOffset")?;
        let entries = self.entries("Type")?.into_iter();
        entries
            .map(|(entry, name)| Ok((name, self.memory.word(entry.wrapping_add(size))?)))
            .collect()
    }
}

pub struct Tables {
    /// By `Type::field`: its offset, or its address if it is static.
    fields: HashMap<String, u64>,
    sizes: HashMap<String, u64>,
    /// Such as 21.
    pub release: u64,
    /// Such as "21.0.4".
    pub version: String,
}

impl Tables {
    /// `bias` is what to add to the addresses in the JVM's file.
    pub fn read(memory: &dyn Memory, exports: &Exports, bias: u64) -> Result<Self> {
        let mut reader = TableReader {
            memory: Cached::new(memory),
            exports,
            bias,
        };
        let mut tables = Self {
            fields: reader.fields()?,
            sizes: reader.sizes()?,
            release: 0,
            version: String::new(),
        };
        let part = |name: &str| {
            let address = tables.field(&format!("Abstract_VM_Version::_vm_{name}_version"))?;
            number(memory, address, 4)
        };
        let release = part("major")?;
        let version = format!("{release}.{}.{}", part("minor")?, part("security")?);
        tables.release = release;
        tables.version = version;
        Ok(tables)
    }

    pub fn check_release(&self) -> Result<()> {
        ensure!(
            KNOWN_RELEASES.contains(&self.release),
            "it is version {}, and memtap knows only OpenJDK 17, 21 and 25",
            self.version
        );
        Ok(())
    }

    pub fn field(&self, name: &str) -> Result<u64> {
        self.first_of(&[name])
    }

    /// For a field that releases name differently.
    pub fn first_of(&self, names: &[&str]) -> Result<u64> {
        let found = names.iter().find_map(|&name| self.fields.get(name));
        let missing = || format!("its tables lack {}", names.join(" and "));
        found.copied().with_context(missing)
    }

    pub fn size(&self, name: &str) -> Result<u64> {
        let missing = || format!("its tables lack the size of {name}");
        self.sizes.get(name).copied().with_context(missing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Words(Vec<u64>);

    impl Memory for Words {
        fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
            let all = self.0.iter().flat_map(|word| word.to_le_bytes());
            let copies = bytes.iter_mut().zip(all.skip(address as usize));
            copies.map(|(to, from)| *to = from).count()
        }
    }

    #[test]
    fn a_jvm_with_no_tables_is_refused() {
        let tables = Tables::read(&Words(Vec::new()), &Exports::default(), 0);
        assert_eq!(tables.err().unwrap().to_string(), "it is not HotSpot");
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn garbage_is_never_taken_for_tables(words in proptest::collection::vec(0..200u64, 0..30)) {
            let names = "Structs StructEntryArrayStride StructEntryTypeNameOffset \
                StructEntryFieldNameOffset StructEntryOffsetOffset StructEntryAddressOffset Types \
                TypeEntryArrayStride TypeEntryTypeNameOffset TypeEntrySizeOffset";
            let names = names.split(' ').map(String::from);
            let exports = Exports(names.zip((0..).step_by(8)).collect());
            assert!(Tables::read(&Words(words), &exports, 0).is_err());
        }
    }
}

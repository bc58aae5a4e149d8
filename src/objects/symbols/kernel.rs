//! The kernel's symbols, from `/proc/kallsyms`.

use crate::model::{Frame, FrameKind, Hex};
use crate::text::hex;
use std::io::BufRead;
use std::sync::Arc;

/// The list gives no sizes. A gap larger than this is the end of a module, not a function.
const LARGEST_FUNCTION: u64 = 1 << 18;

/// Where the size is not known, an address this close to the symbol is still taken to be in its
/// function.
const ASSUMED_SIZE: u64 = 4096;

/// How the names start of the functions that lead from a tracepoint to a BPF program.
const TRACING_PREFIXES: [&str; 8] = [
    "bpf_prog_",
    "bpf_trace_run",
    "__bpf_trace_",
    "__traceiter_",
    "trace_",
    "__do_trace_",
    "bpf_get_stack",
    "__mmap_lock_do_trace",
];

struct Entry {
    address: u64,
    /// Where the name is in `KernelSymbols::names`. It is empty if the entry only marks the end of
    /// a function.
    name: std::ops::Range<u32>,
    /// An index in `KernelSymbols::modules`.
    module: u32,
}

pub struct KernelSymbols {
    /// Sorted by address.
    entries: Vec<Entry>,
    /// All the names end to end, which saves an allocation for each.
    names: String,
    modules: Vec<Arc<str>>,
    /// That of the kernel itself. Modules are given none.
    build_id: Option<Arc<str>>,
}

impl KernelSymbols {
    pub fn load() -> Self {
        let mut symbols = match std::fs::File::open("/proc/kallsyms") {
            Ok(file) => Self::parse(std::io::BufReader::new(file)),
            Err(_) => Self::parse(std::io::empty()),
        };
        symbols.build_id = own_build_id();
        symbols
    }

    /// Whether the list has addresses. It reads only the start, where per-CPU variables can be at 0.
    pub fn are_shown() -> bool {
        let Ok(file) = std::fs::File::open("/proc/kallsyms") else {
            return false;
        };
        let mut lines = std::io::BufReader::new(file).lines().map_while(Result::ok);
        let first_function = lines.find(|line| line.contains(" T "));
        first_function.is_some_and(|line| !Self::parse(line.as_bytes()).is_empty())
    }

    fn parse(list: impl BufRead) -> Self {
        let mut symbols = Self {
            entries: Vec::new(),
            names: String::new(),
            modules: vec!["kernel".into()],
            build_id: None,
        };
        for line in list.lines().map_while(Result::ok) {
            let mut fields = line.split_ascii_whitespace();
            let (Some(address), Some("t" | "T" | "w" | "W"), Some(name)) =
                (fields.next(), fields.next(), fields.next())
            else {
                continue;
            };
            let Ok(address @ 1..) = u64::from_str_radix(address, 16) else {
                continue;
            };
            let module = fields
                .next()
                .map_or("kernel", |module| module.trim_matches(['[', ']']));
            if symbols.modules.last().is_some_and(|last| **last != *module) {
                symbols.modules.push(module.into());
            }
            // The padding before a function, and the end of the code, only say where the previous
            // function ends.
            let is_end_mark = name.starts_with("__pfx_") || name == "_etext";
            let start = symbols.names.len() as u32;
            if !is_end_mark {
                symbols.names.push_str(name);
            }
            symbols.entries.push(Entry {
                address,
                name: start..symbols.names.len() as u32,
                module: symbols.modules.len() as u32 - 1,
            });
        }
        // A look-up takes the last entry at an address, so a function must come after an end mark.
        symbols
            .entries
            .sort_by_key(|entry| (entry.address, !entry.name.is_empty()));
        symbols
    }

    /// True when the kernel shows every address as zero.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The name and the addresses of each function whose end is known, in order.
    pub fn functions(&self) -> impl Iterator<Item = (&str, std::ops::Range<u64>)> {
        self.entries.windows(2).filter_map(|pair| {
            let name = &self.names[pair[0].name.start as usize..pair[0].name.end as usize];
            let code = pair[0].address..pair[1].address;
            let is_function =
                !name.is_empty() && (1..LARGEST_FUNCTION).contains(&(code.end - code.start));
            is_function.then_some((name, code))
        })
    }

    /// A frame's address is a return address, so the call is the byte before.
    pub fn frame(&self, address: u64) -> Frame {
        let mut frame = Frame {
            address: Some(Hex(address)),
            kind: FrameKind::Kernel,
            ..Frame::default()
        };
        let next = self
            .entries
            .partition_point(|entry| entry.address < address);
        let Some(entry) = self.entries[..next]
            .last()
            .filter(|entry| !entry.name.is_empty())
        else {
            return frame;
        };
        let size = self
            .entries
            .get(next)
            .map(|next| next.address - entry.address)
            .filter(|&size| size < LARGEST_FUNCTION);
        let offset = address - entry.address;
        if size.is_some() || offset < ASSUMED_SIZE {
            let module = self.modules[entry.module as usize].clone();
            frame.function =
                Some(self.names[entry.name.start as usize..entry.name.end as usize].into());
            if &*module == "kernel" {
                frame.build_id = self.build_id.clone();
            }
            frame.module = Some(module);
            frame.symbol_offset = Some(Hex(offset));
            frame.symbol_size = size.map(Hex);
        }
        frame
    }
}

/// How many of the innermost frames are the tracing's own.
pub fn count_tracing_frames(frames: &[Arc<Frame>]) -> usize {
    let is_tracing = |frame: &Arc<Frame>| {
        frame.function.as_ref().is_some_and(|name| {
            TRACING_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix))
        })
    };
    // A BPF program has no symbol unless net.core.bpf_jit_kallsyms is set.
    let leading = frames
        .iter()
        .take_while(|frame| frame.function.is_none() || is_tracing(frame))
        .count();
    frames[..leading]
        .iter()
        .rposition(is_tracing)
        .map_or(0, |last| last + 1)
}

fn own_build_id() -> Option<Arc<str>> {
    use object::read::elf::NoteIterator;
    let endian = object::LittleEndian;
    let notes = std::fs::read("/sys/kernel/notes").ok()?;
    let mut notes = NoteIterator::<object::elf::FileHeader64<_>>::new(endian, 4, &notes)
        .ok()?
        .map_while(Result::ok);
    let note = notes.find(|note| {
        note.name() == b"GNU" && note.n_type(endian) == object::elf::NT_GNU_BUILD_ID
    })?;
    Some(hex(note.desc()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_return_address_is_named_by_its_call() {
        let list = "ffff0100 T first\nffff0140 t __pfx_second\nffff0150 t second\t[ext4]\nffff0200 t \
             third\t[ext4]\n";
        let symbols = KernelSymbols::parse(list.as_bytes());
        let at_the_end = symbols.frame(0xffff_0140);
        assert_eq!(
            (at_the_end.function.as_deref(), at_the_end.symbol_size),
            (Some("first"), Some(Hex(0x40)))
        );
        assert_eq!(symbols.frame(0xffff_0160).module.as_deref(), Some("ext4"));
        assert_eq!(symbols.frame(0xffff_0148).function, None);
        assert!(KernelSymbols::parse("0000 T first\n0000 T second\n".as_bytes()).is_empty());
    }
}

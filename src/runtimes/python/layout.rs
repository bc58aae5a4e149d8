//! Which version a file is, and where that keeps what `bpf/python.h` reads.

use crate::objects::elf::Image;
use anyhow::{Context, Result, bail, ensure};
use object::{Object, ObjectSegment, ObjectSymbol};

const NEWEST: u8 = 15;

/// Offsets in the interpreter's structures. One that a version has no use for is 0.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    /// The second number of the version.
    pub minor: u8,
    /// The address, as the file was linked, of the pointer to the first interpreter.
    pub interpreters: u64,
    pub interpreter_next: u32,
    pub interpreter_threads: u32,
    pub state_next: u32,
    pub state_thread: u32,
    pub state_frame: u32,
    /// Up to 3.12, the state points to a small record on the C stack, one for each call of the
    /// interpreter's loop.
    pub state_c_frame: u32,
    pub c_frame_frame: u32,
    pub c_frame_previous: u32,
    pub frame_previous: u32,
    pub frame_code: u32,
    /// A pointer into the code; in 3.10, an index.
    pub frame_instruction: u32,
    pub frame_is_entry: u32,
    pub frame_owner: u32,
    pub code_name: u32,
    pub code_file: u32,
    pub code_lines: u32,
    pub code_first_line: u32,
    pub code_serial: u32,
    pub code_start: u32,
    /// Where a string's characters begin.
    pub ascii_data: u32,
    pub wide_data: u32,
}

/// What a file's data is before anything has run.
pub struct Statics<'a> {
    image: &'a Image,
    /// Of each segment: its address, its offset in the file, and its size there.
    segments: Vec<(u64, u64, u64)>,
    runtime: u64,
    code_type: u64,
    version: Option<u64>,
}

impl<'a> Statics<'a> {
    pub fn of(image: &'a Image) -> Result<Self> {
        image.read(|elf| {
            let symbols = || {
                elf.dynamic_symbols()
                    .chain(elf.symbols())
                    .filter(|symbol| !symbol.is_undefined())
            };
            let find = |name: &str| {
                symbols()
                    .find(|symbol| symbol.name() == Ok(name))
                    .map(|symbol| symbol.address())
            };
            Ok(Self {
                image,
                segments: elf
                    .segments()
                    .map(|it| (it.address(), it.file_range().0, it.file_range().1))
                    .collect(),
                runtime: find("_PyRuntime").context("it is older than 3.10")?,
                code_type: find("PyCode_Type").context("it does not export its types")?,
                version: find("Py_Version"),
            })
        })
    }

    pub fn word(&self, address: u64) -> Result<u64> {
        let mut segments = self.segments.iter();
        let segment = segments.find(|(start, _, size)| address.wrapping_sub(*start) < *size);
        let (start, offset, _) = segment.context("its data is not where its symbols say")?;
        let mut bytes = [0; 8];
        std::os::unix::fs::FileExt::read_exact_at(
            &self.image.file,
            &mut bytes,
            offset.wrapping_add(address - start),
        )?;
        Ok(u64::from_ne_bytes(bytes))
    }
}

/// The error says why this interpreter's frames cannot be read.
pub fn layout_of(image: &Image) -> Result<Layout> {
    let statics = Statics::of(image)?;
    let (minor, is_release) = match statics.version {
        Some(address) => statics
            .word(address)
            .map(|hex| ((hex >> 16) as u8, hex as u8 >> 4 >= 0xc))?,
        // The version has a symbol from 3.11, and this function came with 3.10.
        None if image
            .symbols
            .iter()
            .any(|symbol| symbol.name == b"PyAIter_Check") =>
        {
            (10, true)
        }
        None => bail!("it is older than 3.10"),
    };
    ensure!(
        minor <= NEWEST && is_release,
        "3.{minor} is newer than the releases that memtap knows, up to 3.{NEWEST}"
    );
    let layout = if minor >= 13 {
        published(minor, &statics)?
    } else {
        fixed(minor, statics.runtime)
    };

    // A build with other options, such as one that traces references, has larger objects.
    const BASIC_SIZE: u64 = 32;
    let expected = if minor == 10 { 176 } else { layout.code_start };
    ensure!(
        statics.word(statics.code_type.wrapping_add(BASIC_SIZE))? == u64::from(expected),
        "it is not an ordinary build"
    );
    Ok(layout)
}

/// These are from the versions' headers.
pub fn fixed(minor: u8, runtime: u64) -> Layout {
    let common = Layout {
        minor,
        interpreters: runtime.wrapping_add(40),
        state_next: 8,
        state_c_frame: 56,
        frame_instruction: 56,
        code_file: 112,
        code_name: 120,
        code_lines: 136,
        ascii_data: 48,
        wide_data: 72,
        ..Layout::default()
    };
    match minor {
        10 => Layout {
            interpreters: runtime.wrapping_add(32),
            interpreter_threads: 8,
            state_thread: 176,
            state_frame: 24,
            state_c_frame: 48,
            c_frame_previous: 8,
            frame_previous: 24,
            frame_code: 32,
            frame_instruction: 96,
            code_first_line: 40,
            code_file: 104,
            code_name: 112,
            code_lines: 120,
            ..common
        },
        11 => Layout {
            interpreter_threads: 16,
            state_thread: 152,
            c_frame_frame: 8,
            c_frame_previous: 16,
            frame_previous: 48,
            frame_code: 32,
            frame_is_entry: 68,
            code_first_line: 72,
            code_start: 184,
            ..common
        },
        _ => Layout {
            interpreter_threads: 72,
            state_thread: 136,
            frame_previous: 8,
            frame_owner: 70,
            code_first_line: 68,
            code_serial: 92,
            code_start: 192,
            ascii_data: 40,
            wide_data: 56,
            ..common
        },
    }
}

/// From 3.13, `_PyRuntime` begins with a table of offsets. Only the table's own order differs
/// between versions.
fn published(minor: u8, statics: &Statics<'_>) -> Result<Layout> {
    let entry = |index: u64| statics.word(statics.runtime.wrapping_add(8 * index));
    ensure!(
        entry(0)? == u64::from_ne_bytes(*b"xdebugpy"),
        "it does not publish its offsets"
    );
    ensure!(entry(2)? == 0, "it is a free-threaded build");
    // The index of each group's first entry that is needed, and of the two that have moved within
    // theirs.
    let (state, thread, frame, code, string) = match minor {
        13 => (21, 24, 29, 35, 70),
        14 => (24, 27, 32, 40, 80),
        _ => (24, 30, 40, 48, 92),
    };
    let large = |index: u64| entry(index).and_then(|offset| Ok(u32::try_from(offset)?));
    // BPF copies no more than this of a structure.
    let small = |index: u64| {
        large(index)
            .ok()
            .filter(|&offset| offset < 240)
            .context("its structures are too large")
    };
    Ok(Layout {
        minor,
        interpreters: statics.runtime.wrapping_add(entry(5)?),
        interpreter_next: large(8)?,
        interpreter_threads: large(9)?,
        state_next: small(state)?,
        state_frame: small(state + 2)?,
        state_thread: small(thread)?,
        frame_previous: small(frame)?,
        frame_code: small(frame + 1)?,
        frame_instruction: small(frame + 2)?,
        frame_owner: small(frame + 4)?,
        code_file: small(code)?,
        code_name: small(code + 1)?,
        code_lines: small(code + 3)?,
        code_first_line: small(code + 4)?,
        // This one is not in the table.
        code_serial: small(code + 4)? + 24,
        code_start: large(code + 8)?,
        ascii_data: small(string)?,
        wide_data: small(string)? + 16,
        ..Layout::default()
    })
}

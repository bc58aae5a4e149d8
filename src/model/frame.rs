//! Stacks and their frames: raw, as they are unwound, and then named.

use super::{KernelMemory, Region, Space};
use crate::text::file_name;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::sync::Arc;

/// A source's number for a file.
pub type FileId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RawFrameKind {
    /// The address is a return address, so the byte before it names the frame.
    Call,
    /// The address is the instruction's own: the innermost frame's, or that of one which a signal
    /// interrupted.
    Instruction,
    /// It stands for a run of frames that a runtime has stepped through. Reports leave it out, and
    /// show the stack's interpreted frames in its place.
    Generated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawFrame {
    pub kind: RawFrameKind,
    pub address: u64,
    pub region: Region,
    /// In the file, of the byte that names the frame.
    pub offset: u32,
}

impl RawFrame {
    /// It has no address, so a stack stays the same when its functions are compiled or moved.
    pub const GENERATED: Self = Self {
        kind: RawFrameKind::Generated,
        address: 0,
        region: Region::Anonymous,
        offset: 0,
    };
}

impl RawFrameKind {
    /// How far the frame's address is past the byte that names it.
    pub fn distance(self) -> u64 {
        match self {
            Self::Call => 1,
            Self::Instruction | Self::Generated => 0,
        }
    }
}

/// Why unwinding stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum StackEnd {
    Complete,
    TooDeep,
    NoRule,
    UnsupportedRule,
    Unreadable,
    NotCode,
    /// A file's table was not loaded in time, and the copy of the stack fell short.
    NoTable,
    Not64Bit,
}

/// It has its names already, since those are in the process's memory and not in a file.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct InterpretedFrame {
    /// The name of its runtime.
    pub runtime: &'static str,
    pub name: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    /// The index of the native frame that runs it.
    pub before: usize,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct RawStack {
    /// None for a stack of the kernel alone.
    pub space: Option<Arc<Space>>,
    /// Return addresses. Both lists are innermost first.
    pub kernel: Box<[u64]>,
    pub user: Box<[RawFrame]>,
    pub interpreted: Box<[InterpretedFrame]>,
    pub end: StackEnd,
    /// The innermost frame is a probed function, at its first instruction.
    pub at_entry: bool,
    /// What it has allocated, if that is the kernel's memory and is tracked.
    pub memory: Option<KernelMemory>,
}

impl RawStack {
    /// What its user frames are in. One can come more than once.
    pub fn files(&self) -> impl Iterator<Item = Region> {
        self.user
            .chunk_by(|one, next| one.region == next.region)
            .map(|run| run[0].region)
    }
}

/// A number that JSON holds as `"0x1f"`, since many readers lose the low bits of a large one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Hex(pub u64);

impl Serialize for Hex {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:#x}", self.0))
    }
}

impl<'de> Deserialize<'de> for Hex {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let value = text
            .strip_prefix("0x")
            .and_then(|digits| u64::from_str_radix(digits, 16).ok());
        value.map(Self).ok_or_else(|| {
            serde::de::Error::custom(format!(
                "expected a number such as \"0x1f\", found {text:?}"
            ))
        })
    }
}

/// What kind of code a frame is in. JSON has it as the flag `kernel`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(from = "bool", into = "bool")]
pub enum FrameKind {
    #[default]
    Native,
    Kernel,
}

impl From<bool> for FrameKind {
    fn from(in_kernel: bool) -> Self {
        if in_kernel {
            Self::Kernel
        } else {
            Self::Native
        }
    }
}

impl From<FrameKind> for bool {
    fn from(kind: FrameKind) -> Self {
        kind == FrameKind::Kernel
    }
}

pub const JIT_MODULE: &str = "[jit]";

/// In the place of a runtime's name: a native frame of an interpreter itself.
pub const INTERPRETER: &str = "interpreter";

/// A frame with its names, as a report holds it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    pub address: Option<Hex>,
    pub function: Option<Arc<str>>,
    pub module: Option<Arc<str>>,
    pub offset: Option<Hex>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    pub inlined: bool,
    #[serde(rename = "kernel")]
    pub kind: FrameKind,
    /// The name of the runtime that interprets it, or `INTERPRETER`.
    #[serde(rename = "kind", skip_serializing_if = "Option::is_none")]
    pub runtime: Option<Arc<str>>,
    pub build_id: Option<Arc<str>>,
    pub symbol_offset: Option<Hex>,
    pub symbol_size: Option<Hex>,
}

/// A source file's name, after its folder's if that could be a package, since many packages have
/// files of one name. The rest of the path differs between hosts and releases.
pub fn in_package(path: &str) -> &str {
    let mut parts = path.rsplit('/');
    let file = parts.next().unwrap_or(path);
    let folder = parts.next().unwrap_or_default();
    let is_package = folder.starts_with(|c: char| !c.is_numeric())
        && folder.chars().all(|c| c.is_alphanumeric() || c == '_');
    if is_package {
        &path[path.len() - file.len() - folder.len() - 1..]
    } else {
        file
    }
}

impl Frame {
    pub fn label(text: &str) -> Self {
        Self {
            function: Some(text.into()),
            ..Self::default()
        }
    }

    pub fn is_interpreted(&self) -> bool {
        self.runtime.is_some() && !self.is_interpreter()
    }

    pub fn is_interpreter(&self) -> bool {
        self.runtime.as_deref() == Some(INTERPRETER)
    }

    /// Whether a perf map has named it.
    pub fn is_jit(&self) -> bool {
        self.module.as_deref() == Some(JIT_MODULE)
    }

    /// The name, with the file for interpreted code, where many functions share a name.
    pub fn distinct_name(&self) -> String {
        match &self.file {
            Some(file) if self.is_interpreted() => {
                format!("{} ({})", self.name(), in_package(file))
            }
            _ => self.name(),
        }
    }

    /// The function, or else `module+offset`, or else the address.
    pub fn name(&self) -> String {
        match (&self.function, &self.module, self.offset, self.address) {
            (Some(function), ..) => function.to_string(),
            (_, Some(module), Some(Hex(offset)), _) => format!("{}+{offset:#x}", file_name(module)),
            (.., Some(Hex(address))) => format!("{address:#x}"),
            _ => "[unknown]".into(),
        }
    }
}

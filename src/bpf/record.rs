//! What arrives through the ring buffer.

use super::from_bytes;
use super::types::*;

pub enum Record<'a> {
    Process(process_record),
    File(Box<file_record>),
    Code(code_record),
    Frames(Box<frames_record>),
    Bytes(bytes_record, &'a [u8]),
    /// With its kernel frames.
    Stack(stack_record, Vec<u64>),
    Block(block_record),
    Fault(fault_record),
}

impl<'a> Record<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        Some(match record_kind((*bytes.first()?).into()) {
            record_kind::RECORD_BLOCK => Self::Block(from_bytes(bytes)),
            record_kind::RECORD_FAULT => Self::Fault(from_bytes(bytes)),
            record_kind::RECORD_PROCESS => Self::Process(from_bytes(bytes)),
            record_kind::RECORD_FILE => Self::File(Box::new(from_bytes(bytes))),
            record_kind::RECORD_CODE => Self::Code(from_bytes(bytes)),
            record_kind::RECORD_FRAMES => Self::Frames(Box::new(from_bytes(bytes))),
            record_kind::RECORD_BYTES => Self::Bytes(from_bytes(bytes), bytes.get(size_of::<bytes_record>()..)?),
            record_kind::RECORD_STACK => {
                let frames = bytes.get(size_of::<stack_record>()..)?.chunks_exact(8);
                Self::Stack(from_bytes(bytes), frames.map(from_bytes).collect())
            }
            _ => return None,
        })
    }
}

impl file_record {
    fn joined(&self, length: u32) -> Vec<u8> {
        let names = self.names.get(..length as usize).unwrap_or_default();
        let parts = names.split(|&byte| byte == 0).filter(|name| !name.is_empty() && *name != b"/");
        parts.rev().flat_map(|name| [b"/", name].concat()).collect()
    }

    /// From the root of the mount namespace, or of the file system if no mount was known.
    pub fn path(&self) -> Vec<u8> {
        let cut: &[u8] = if self.whole == 0 && self.length > 0 { b"..." } else { b"" };
        [cut, &self.joined(self.length)].concat()
    }

    /// As the process itself would spell it.
    pub fn path_in_root(&self) -> Vec<u8> {
        if self.length_in_root == 0 { self.path() } else { self.joined(self.length_in_root) }
    }
}

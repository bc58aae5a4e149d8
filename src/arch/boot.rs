//! What the holder has to know of `memtap_boot`, the routine in `stub.S` by which a thread maps the stub.

use super::Registers;
use serde::{Deserialize, Serialize};

/// Where a stub is to be mapped: its code, and its data just behind that.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StubPlace {
    pub address: u64,
    pub code_bytes: u64,
    pub data_bytes: u64,
}

/// One system call of the routine. An argument that cannot be known beforehand is None.
pub struct BootCall {
    pub name: &'static str,
    pub number: i64,
    pub arguments: [Option<u64>; 6],
}

impl StubPlace {
    /// The last is made only if the holder has died.
    pub fn calls(self) -> [BootCall; 6] {
        let (data, all) = (self.address + self.code_bytes, self.code_bytes + self.data_bytes);
        let call = |name, number, known: &[Option<u64>]| BootCall {
            name,
            number,
            arguments: std::array::from_fn(|index| known.get(index).copied().flatten()),
        };
        [
            call("memfd_create", libc::SYS_memfd_create, &[None, Some(3)]),
            call("mmap", libc::SYS_mmap, &[Some(self.address), Some(all), Some(5), Some(0x10_0002), None, Some(0)]),
            call("close", libc::SYS_close, &[]),
            call("mmap", libc::SYS_mmap, &[data, self.data_bytes, 3, 0x32, u64::MAX, 0].map(Some)),
            call("madvise", libc::SYS_madvise, &[data, self.data_bytes, 18].map(Some)),
            call("rt_sigprocmask", libc::SYS_rt_sigprocmask, &[Some(2), None, Some(0), Some(8)]),
        ]
    }

    /// The routine for the address `at`, with the words at its end filled in for a thread that has these registers and
    /// this signal mask.
    pub fn routine(self, template: &[u8], at: u64, registers: &Registers, blocked: u64) -> Vec<u8> {
        let mut words =
            vec![self.address, self.code_bytes + self.data_bytes, self.code_bytes, self.data_bytes, blocked];
        words.extend(registers.way_back(at + template.len() as u64));
        let code = &template[..template.len().saturating_sub(8 * words.len())];
        code.iter().copied().chain(words.into_iter().flat_map(u64::to_le_bytes)).collect()
    }
}

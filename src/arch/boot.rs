//! What the ptracer has to know of `memtap_boot`, the routine in `stub.S` by which a thread maps
//! the stub.

use super::Registers;
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSymbol};
use serde::{Deserialize, Serialize};
use std::sync::LazyLock;

/// The stub as it was built. Its addresses are its offsets in this file.
pub const STUB_FILE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stub"));

/// A thread that enters the routine this far in only maps a new journal, or unmaps the stub.
pub const RENEW_ENTRY: u64 = 4;
pub const UNMAP_ENTRY: u64 = 8;

/// With these, the routine's first mmap puts its memfd in the place of a journal.
pub const SHARED_PROTECTION: u64 = (libc::PROT_READ | libc::PROT_WRITE) as u64;
pub const SHARED_FLAGS: u64 = (libc::MAP_SHARED | libc::MAP_FIXED) as u64;

/// The first of the routine's calls, which map the code.
const CALLS_FOR_CODE: usize = 4;

/// The routine, with the words at its end still blank.
pub fn boot_routine() -> &'static [u8] {
    static ROUTINE: LazyLock<&[u8]> = LazyLock::new(|| {
        let file = ElfFile64::<LittleEndian>::parse(STUB_FILE).ok();
        let offset_of = |name| Some(file.as_ref()?.symbol_by_name(name)?.address() as usize);
        let bounds = offset_of("memtap_boot").zip(offset_of("memtap_boot_end"));
        let (start, end) = bounds.expect("the stub is built with its routine");
        &STUB_FILE[start..end]
    });
    &ROUTINE
}

/// Where a stub is to be mapped: its code, its data just behind that, and then its journal.
/// Only one stub in a process has those two. With no code, it is the place of those two alone.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StubPlace {
    pub address: u64,
    pub code_bytes: u64,
    pub data_bytes: u64,
    pub journal_bytes: u64,
}

/// One system call of the routine. An argument that cannot be known beforehand is None.
pub struct BootCall {
    pub name: &'static str,
    pub number: i64,
    pub arguments: [Option<u64>; 6],
}

impl BootCall {
    /// It is made only if the thread has to find its own way back.
    pub const ON_THE_WAY_BACK: Self = Self {
        name: "rt_sigprocmask",
        number: libc::SYS_rt_sigprocmask,
        arguments: [Some(2), None, Some(0), Some(8), None, None],
    };

    pub fn new(name: &'static str, number: i64, known: &[Option<u64>]) -> Self {
        Self {
            name,
            number,
            arguments: std::array::from_fn(|index| known.get(index).copied().flatten()),
        }
    }
}

impl StubPlace {
    /// The kernel refuses to unmap it. Its address is no valid descriptor either.
    pub const NOWHERE: Self = Self {
        address: u64::MAX,
        code_bytes: 0,
        data_bytes: 0,
        journal_bytes: 0,
    };

    pub fn all_bytes(self) -> u64 {
        self.code_bytes + self.data_bytes + self.journal_bytes
    }

    pub fn data(self) -> u64 {
        self.address + self.code_bytes
    }

    pub fn journal(self) -> u64 {
        self.data() + self.data_bytes
    }

    /// In their order.
    pub fn mapping_calls(self, unlocks: bool) -> Vec<BootCall> {
        let [unlock_all, unlock_data, _] = self.unlocking_calls();
        let code = [
            Some(self.address),
            Some(self.all_bytes()),
            Some(5),
            Some(0x10_0002),
            None,
            Some(0),
        ];
        let mut calls = vec![
            BootCall::new("memfd_create", libc::SYS_memfd_create, &[None, Some(3)]),
            BootCall::new("mmap", libc::SYS_mmap, &code),
            unlock_all,
            BootCall::new("close", libc::SYS_close, &[]),
            BootCall::new(
                "mmap",
                libc::SYS_mmap,
                &[self.data(), self.data_bytes, 3, 0x32, u64::MAX, 0].map(Some),
            ),
            unlock_data,
            BootCall::new(
                "madvise",
                libc::SYS_madvise,
                &[self.data(), self.data_bytes, 18].map(Some),
            ),
        ];
        calls.extend(self.journal_calls(true));
        if self.journal_bytes == 0 {
            calls.truncate(CALLS_FOR_CODE);
        }
        calls.retain(|call| unlocks || call.number != libc::SYS_munlock);
        calls
    }

    /// The journal alone, as the routine would take it for the code of a stub with no data.
    pub fn of_journal(self) -> Self {
        Self {
            address: self.journal(),
            code_bytes: self.journal_bytes,
            data_bytes: 0,
            journal_bytes: 0,
        }
    }

    /// For the place of a journal.
    pub fn sharing_calls(self, unlocks: bool) -> Vec<BootCall> {
        let mut calls = self.mapping_calls(unlocks);
        for call in calls.iter_mut().filter(|it| it.number == libc::SYS_mmap) {
            call.arguments[2] = Some(SHARED_PROTECTION);
            call.arguments[3] = Some(SHARED_FLAGS);
        }
        calls
    }

    pub fn journal_calls(self, unlocks: bool) -> Vec<BootCall> {
        let [.., unlock] = self.unlocking_calls();
        let arguments = [self.journal(), self.journal_bytes, 3, 0x4031, u64::MAX, 0];
        let map = BootCall::new("mmap", libc::SYS_mmap, &arguments.map(Some));
        std::iter::once(map)
            .chain(unlocks.then_some(unlock))
            .collect()
    }

    /// After `mlockall(MCL_FUTURE)` each new mapping is locked, and would use up some of the
    /// process's limit for that.
    pub fn unlocking_calls(self) -> [BootCall; 3] {
        [
            [self.address, self.all_bytes()],
            [self.data(), self.data_bytes],
            [self.journal(), self.journal_bytes],
        ]
        .map(|range| BootCall::new("munlock", libc::SYS_munlock, &range.map(Some)))
    }

    pub fn unmapping_call(self) -> BootCall {
        BootCall::new(
            "munmap",
            libc::SYS_munmap,
            &[self.address, self.all_bytes()].map(Some),
        )
    }

    /// The routine for the address `at`, with the words at its end filled in for a thread that has
    /// these registers and this signal mask.
    pub fn routine(self, at: u64, registers: &Registers, blocked: u64, unlocks: bool) -> Vec<u8> {
        let template = boot_routine();
        let unlock = if unlocks { libc::SYS_munlock as u64 } else { 0 };
        let mut words = vec![
            self.address,
            self.all_bytes(),
            self.code_bytes,
            self.journal_bytes,
            unlock,
            blocked,
        ];
        words.extend(registers.way_back(at + template.len() as u64));
        let code = &template[..template.len().saturating_sub(8 * words.len())];
        code.iter()
            .copied()
            .chain(words.into_iter().flat_map(u64::to_le_bytes))
            .collect()
    }
}

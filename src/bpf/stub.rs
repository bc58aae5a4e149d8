//! The stub's header and controls, to and from their forms in `bpf/stub_layout.h`.

use super::maps::encode_sizing;
use super::types::{
    stub_control, stub_data, stub_frame, stub_function, stub_header, stub_limit, stub_mode,
    stub_place, stub_role,
};
use super::{SizeFilter, bytes_of, from_bytes};
use crate::arch::{JUMP_BYTES, Jump, code_address_mask};
use crate::objects::allocators::{Role, Sizing};
use crate::objects::unwind::{BorrowedFrame, Home};
use crate::target::Memory;
use anyhow::{Result, ensure};
use std::mem::offset_of;
use std::ops::Range;

const MAGIC: u64 = u64::from_le_bytes(*b"memtap\0\x01");

/// The addresses are the target's, and the registers have DWARF's numbers.
pub struct StubFunction {
    pub jump: Jump,
    pub entry: u64,
    pub resume: u64,
    pub role: Role,
    pub sizing: Sizing,
    pub size: Option<u8>,
    pub count: Option<u8>,
    pub pointer: Option<u8>,
    pub tail_calls: bool,
    pub is_uninitialised: bool,
    /// Its `jump` is some other change of a few bytes.
    pub is_swap: bool,
}

/// What a stub says of itself, to whichever tool finds it.
pub struct StubHeader {
    pub version: u64,
    pub data: u64,
    pub trap: u64,
    pub jumps: Vec<Jump>,
    /// Those of the functions that have the jumps.
    pub entries: Vec<u64>,
    /// The other changes that lead to it, or are made for its sake.
    pub swaps: Vec<Jump>,
}

impl StubHeader {
    /// In the stub's code. `stub.ld` has the same number.
    pub const OFFSET: u64 = 0x100;

    pub fn encode(
        version: u64,
        data: u64,
        trap: u64,
        functions: &[StubFunction],
        frame: &BorrowedFrame,
        loader: Range<u64>,
    ) -> Result<Vec<u8>> {
        ensure!(
            functions.len() <= stub_limit::STUB_FUNCTIONS.0 as usize,
            "it has too many allocator functions"
        );
        let function_count = functions.len() as u64;
        let frame = encode_frame(frame);
        let mut header = stub_header {
            magic: MAGIC,
            version,
            data,
            trap,
            function_count,
            frame,
            loader: loader.start,
            loader_bytes: loader.end - loader.start,
            ..Default::default()
        };
        for (slot, function) in header.functions.iter_mut().zip(functions) {
            *slot = function.encode();
        }
        Ok(bytes_of(&header).to_vec())
    }

    /// None if the stub at this address has not been written.
    pub fn read(memory: &Memory, stub: u64) -> Option<Self> {
        let mut bytes = vec![0; size_of::<stub_header>()];
        memory.read(stub + Self::OFFSET, &mut bytes).ok()?;
        let stub_header {
            magic,
            version,
            data,
            trap,
            function_count,
            functions,
            ..
        } = from_bytes(&bytes);
        let jump = |function: &stub_function| {
            let length = if function.jump_bytes == 0 {
                JUMP_BYTES
            } else {
                function.jump_bytes.into()
            };
            Jump {
                address: function.patch,
                bytes: function.jump.into_iter().take(length).collect(),
                original: function.original.into_iter().take(length).collect(),
            }
        };
        let of_kind = |is_swap| {
            let used = functions.iter().take(function_count as usize);
            used.filter(move |it| it.is_swap == is_swap)
        };
        (magic == MAGIC).then_some(Self {
            version,
            data,
            trap,
            jumps: of_kind(0).map(jump).collect(),
            entries: of_kind(0).map(|it| it.entry).collect(),
            swaps: of_kind(1).map(jump).collect(),
        })
    }
}

impl StubFunction {
    fn encode(&self) -> stub_function {
        let meaning = match self.role {
            Role::Release => stub_role::STUB_RELEASE,
            Role::Measure => stub_role::STUB_MEASURE,
            Role::ReleaseChain => stub_role::STUB_RELEASE_CHAIN,
            Role::ReleaseAll => stub_role::STUB_RELEASE_ALL,
            Role::Unreadable => stub_role::STUB_UNREADABLE,
            Role::ResizeInto => stub_role::STUB_RESIZE_INTO,
            Role::Allocate => stub_role::STUB_ALLOCATE,
            Role::AllocateInto => stub_role::STUB_ALLOCATE_INTO,
            Role::Resize => stub_role::STUB_RESIZE,
            Role::ResizeOrFree => stub_role::STUB_RESIZE_OR_FREE,
            Role::ResizeInPlace => stub_role::STUB_RESIZE_IN_PLACE,
        };
        let register = |number: Option<u8>| number.unwrap_or(stub_limit::STUB_NO_REGISTER.0 as u8);
        let padded =
            |bytes: &[u8]| std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
        stub_function {
            patch: self.jump.address,
            jump: padded(&self.jump.bytes),
            original: padded(&self.jump.original),
            entry: self.entry,
            resume: self.resume,
            role: meaning.0 as u8,
            size: register(self.size),
            count: register(self.count),
            pointer: register(self.pointer),
            tail_calls: self.tail_calls.into(),
            sizing: encode_sizing(self.sizing),
            jump_bytes: self.jump.bytes.len() as u8,
            is_swap: self.is_swap.into(),
            is_uninitialised: self.is_uninitialised.into(),
        }
    }
}

fn encode_frame(frame: &BorrowedFrame) -> stub_frame {
    let mut encoded = stub_frame {
        bytes: 8 * u64::from(frame.words),
        return_address: frame.return_address,
        link: frame.link,
        base: frame.base,
        base_slot: frame.base_slot,
        is_signed: frame.is_signed.into(),
        ..Default::default()
    };
    for (place, &(number, slot)) in encoded.saved.iter_mut().zip(&frame.saved) {
        *place = stub_place { slot, number };
    }
    for (place, home) in encoded.homes.iter_mut().zip(&frame.homes) {
        *place = match *home {
            Home::Slot(slot) => stub_place { slot, number: 0 },
            Home::Register(number) => stub_place { slot: 0, number },
        };
    }
    encoded
}

/// The data of the stubs in one address space.
pub struct StubData {
    pub memory: Memory,
    pub address: u64,
}

/// What a stub is told at the start of a trace.
#[derive(Clone, Copy)]
pub struct StubSettings {
    pub sizes: SizeFilter,
    /// It tells every call, and so takes no samples.
    pub is_exact: bool,
    /// It tells the release of any block, since the tool knows of some that are not in its table.
    pub tells_every_release: bool,
    pub wipes_stack: bool,
    pub wipes_blocks: bool,
    pub max_depth: u32,
    /// The address of the vDSO's function, or 0.
    pub clock_gettime: u64,
    /// In samples that need no trap, as is `allowed`.
    pub trap_cost: u64,
    pub allowed: u64,
    pub seed: u64,
}

/// What the stub has done so far.
pub struct StubState {
    pub taken: u64,
    pub interval: u64,
    /// The samples in its table, by level.
    pub live: Vec<u64>,
}

const _: () = assert!(StubData::BYTES == crate::image::STUB_DATA_BYTES);

impl StubData {
    pub const BYTES: u64 = stub_limit::STUB_DATA_BYTES.0 as u64;

    fn control(&self) -> std::io::Result<stub_control> {
        let mut bytes = [0; size_of::<stub_control>()];
        self.memory.read(
            self.address + offset_of!(stub_data, control) as u64,
            &mut bytes,
        )?;
        Ok(from_bytes(&bytes))
    }

    /// `field` is an offset in the controls.
    fn write(&self, field: usize, bytes: &[u8]) -> std::io::Result<()> {
        self.memory.write(
            self.address + (offset_of!(stub_data, control) + field) as u64,
            bytes,
        )
    }

    /// Begins a new generation of samples, and returns its number. The stub stays off.
    pub fn prepare(&self, settings: &StubSettings) -> std::io::Result<u64> {
        let generation = self.control()?.generation % u64::from(stub_limit::STUB_GENERATIONS.0) + 1;
        let control = stub_control {
            tells_every_release: (settings.is_exact || settings.tells_every_release).into(),
            wipes_stack: settings.wipes_stack.into(),
            wipes_blocks: settings.wipes_blocks.into(),
            is_exact: settings.is_exact.into(),
            max_depth: settings.max_depth.into(),
            code_address_mask: code_address_mask(),
            stack_seed: settings.seed,
            clock_gettime: settings.clock_gettime,
            trap_cost: settings.trap_cost,
            mode: stub_mode::STUB_OFF.0.into(),
            generation,
            min_size: settings.sizes.min,
            max_size: settings.sizes.max.unwrap_or(u64::MAX),
            allowed: settings.allowed,
            interval: settings.sizes.sample.unwrap_or(1),
            random: settings.seed,
            ..Default::default()
        };
        self.write(0, bytes_of(&control))?;
        Ok(generation)
    }

    pub fn start(&self, tracks_blocks: bool, is_exact: bool) -> std::io::Result<()> {
        self.set_mode(if tracks_blocks {
            stub_mode::STUB_BLOCKS
        } else {
            stub_mode::STUB_CALLS
        })?;
        if is_exact {
            Ok(())
        } else {
            self.draw_counters_anew()
        }
    }

    /// Calls go straight on again, in a process that still has the jumps.
    pub fn stop(&self) -> std::io::Result<()> {
        self.set_mode(stub_mode::STUB_OFF)?;
        self.write(offset_of!(stub_control, is_exact), &[0])?;
        self.write(offset_of!(stub_control, wipes_stack), &[0])?;
        self.write(offset_of!(stub_control, wipes_blocks), &[0])?;
        self.tell_only_listed_releases()
    }

    pub fn tell_only_listed_releases(&self) -> std::io::Result<()> {
        self.write(offset_of!(stub_control, tells_every_release), &[0])
    }

    fn set_mode(&self, mode: stub_mode) -> std::io::Result<()> {
        self.write(
            offset_of!(stub_control, mode),
            &u64::from(mode.0).to_ne_bytes(),
        )
    }

    pub fn state(&self) -> std::io::Result<StubState> {
        let control = self.control()?;
        let live = control
            .live
            .iter()
            .map(|&count| count.max(0) as u64)
            .collect();
        Ok(StubState {
            taken: control.taken,
            interval: control.interval,
            live,
        })
    }

    pub fn set_allowed(&self, samples: u64) -> std::io::Result<()> {
        self.write(offset_of!(stub_control, allowed), &samples.to_ne_bytes())
    }

    pub fn set_floor(&self, level: u8) -> std::io::Result<()> {
        self.write(
            offset_of!(stub_control, floor),
            &u64::from(level).to_ne_bytes(),
        )
    }

    pub fn set_interval(&self, bytes: u64) -> std::io::Result<()> {
        self.write(offset_of!(stub_control, interval), &bytes.to_ne_bytes())
    }

    /// Otherwise a shorter interval would take effect only after each counter's long wait.
    pub fn draw_counters_anew(&self) -> std::io::Result<()> {
        self.memory
            .write(self.address, &vec![0; offset_of!(stub_data, filter)])
    }
}

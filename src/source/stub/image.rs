//! The stub's file: what was built with the project, plus the header and the glue for one allocator
//! in one process.

use super::Allocator;
use crate::arch::{self, GlueSpec, HookSpec, Jump, Routines, STUB_FILE};
use crate::bpf::{StubFunction, StubHeader};
use crate::objects::allocators::{Patch, Pools, Role, Sizing};
use crate::objects::elf::Image;
use crate::objects::unwind::BorrowedFrame;
use crate::target::ptracer::Edit;
use anyhow::{Context, Result, ensure};
use std::ops::Range;

/// Where things are in the stub. Its addresses are its offsets in the file.
pub struct Template {
    pub trap: u64,
    /// Tells this release's stub from another's, whose data may be laid out otherwise.
    pub version: u64,
    routines: Routines,
    glue: Range<u64>,
    /// For a process that has no frame to lend.
    own_frame: BorrowedFrame,
}

/// A stub that is ready to be written.
pub struct Stub {
    pub file: Vec<u8>,
    /// What puts it in front of each function, with that function's role.
    pub edits: Vec<(Role, Edit)>,
    /// What puts it in front of a runtime's pools.
    pub swaps: Vec<Edit>,
}

impl Template {
    pub fn new() -> Result<Self> {
        let image = Image::from_bytes(STUB_FILE, 1 << 20)?;
        let symbol = |name: &str| {
            let symbol = image
                .symbols
                .iter()
                .find(|symbol| symbol.name == name.as_bytes());
            symbol
                .map(|it| it.address..it.address + it.size)
                .with_context(|| format!("the stub has no {name}"))
        };
        let mut checksum = flate2::Crc::new();
        checksum.update(STUB_FILE);
        Ok(Self {
            trap: symbol("memtap_trap")?.start,
            version: checksum.sum().into(),
            routines: Routines {
                count: symbol("memtap_count")?.start,
                filter: symbol("memtap_filter")?.start,
                intercept: symbol("memtap_intercept")?.start,
            },
            glue: symbol("memtap_glue")?,
            own_frame: BorrowedFrame::find(&image, |_| true)
                .context("the stub has no frame of its own")?,
        })
    }

    pub fn code_bytes(&self) -> u64 {
        (STUB_FILE.len() as u64).next_multiple_of(procfs::page_size())
    }

    /// For a stub at `address` whose data is at `data`.
    pub fn fill(&self, allocator: &Allocator, address: u64, data: u64) -> Result<Stub> {
        let Routines {
            count,
            filter,
            intercept,
        } = self.routines;
        let routines = Routines {
            count: address + count,
            filter: address + filter,
            intercept: address + intercept,
        };
        let mut all_glue = Vec::new();
        let mut functions = Vec::new();
        let mut edits = Vec::new();
        for patch in &allocator.object.plan.patches {
            let Patch {
                signature,
                tail_calls,
                prologue,
                ..
            } = patch;
            let [size, count, pointer] =
                [signature.size, signature.count, signature.pointer].map(register);
            let role = signature.role;
            let sizing = signature.sizing;
            // The glue reads only a plain size and a plain pointer.
            let needs_c = sizing != Sizing::Bytes
                || matches!(
                    role,
                    Role::ReleaseChain | Role::ReleaseAll | Role::ResizeInto | Role::Unreadable
                );
            let spec = GlueSpec {
                index: functions.len() as u32,
                prologue,
                bias: allocator.bias,
                pointer: pointer.filter(|_| role != Role::AllocateInto),
                size,
                count,
                is_intercepted: needs_c || *tail_calls,
            };
            let glue = arch::glue(
                &spec,
                &routines,
                address + self.glue.start + all_glue.len() as u64,
            )
            .with_context(|| format!("{} cannot be patched", patch.name))?;
            all_glue.extend(glue.bytes);

            // A relay is written before the jump that leads to it, and may replace that of an
            // earlier trace.
            for relay in glue.relays {
                edits.push((
                    role,
                    Edit {
                        address: relay.address,
                        old: Vec::new(),
                        new: relay.bytes,
                        is_optional: false,
                    },
                ));
            }
            for jump in glue.jumps {
                let old = jump.original.clone();
                edits.push((
                    role,
                    Edit {
                        address: jump.address,
                        old,
                        new: jump.bytes.clone(),
                        is_optional: false,
                    },
                ));
                functions.push(StubFunction {
                    jump,
                    entry: patch.entry.wrapping_add(allocator.bias),
                    resume: glue.resume,
                    role,
                    sizing,
                    size,
                    count,
                    pointer,
                    tail_calls: *tail_calls,
                    is_uninitialised: patch.is_uninitialised,
                    is_swap: false,
                });
            }
        }
        let patched = functions.len();
        if let Some(pools) = &allocator.pools {
            let start = address + self.glue.start + all_glue.len() as u64;
            all_glue.extend(hook_pools(
                pools,
                allocator.bias,
                &routines,
                start,
                &mut functions,
            )?);
        }
        let swap = |StubFunction { jump, .. }: &StubFunction| Edit {
            address: jump.address,
            old: jump.original.clone(),
            new: jump.bytes.clone(),
            is_optional: false,
        };
        let swaps = functions[patched..].iter().map(swap).collect();

        ensure!(
            all_glue.len() as u64 <= self.glue.end - self.glue.start,
            "it has too many allocator functions"
        );
        let frame = allocator
            .frame
            .clone()
            .unwrap_or_else(|| self.own_frame.at(address));
        let header = StubHeader::encode(
            self.version,
            data,
            address + self.trap,
            &functions,
            &frame,
            allocator.loader.clone(),
        )?;
        let mut file = STUB_FILE.to_vec();
        file[StubHeader::OFFSET as usize..][..header.len()].copy_from_slice(&header);
        file[self.glue.start as usize..][..all_glue.len()].copy_from_slice(&all_glue);
        Ok(Stub { file, edits, swaps })
    }
}

fn register(argument: Option<u8>) -> Option<u8> {
    argument.map(|argument| arch::ARGUMENTS[usize::from(argument)])
}

/// Adds an entry for each pointer and each closing. Returns the glue to put at `start`.
fn hook_pools(
    pools: &Pools,
    bias: u64,
    routines: &Routines,
    start: u64,
    functions: &mut Vec<StubFunction>,
) -> Result<Vec<u8>> {
    let mut all_glue = Vec::new();
    for hook in &pools.hooks {
        let signature = hook.signature;
        let spec = HookSpec {
            index: functions.len() as u32,
            function: hook.function.wrapping_add(bias),
            pointer: register(signature.pointer),
            size: register(signature.size),
            count: register(signature.count),
            largest: pools.largest,
        };
        let (glue, entry) = arch::hook_glue(&spec, routines, start + all_glue.len() as u64)?;
        all_glue.extend(glue);
        functions.push(StubFunction {
            jump: Jump {
                address: hook.slot.wrapping_add(bias),
                bytes: entry.to_ne_bytes().into(),
                original: spec.function.to_ne_bytes().into(),
            },
            entry: spec.function,
            resume: spec.function,
            role: signature.role,
            sizing: signature.sizing,
            size: spec.size,
            count: spec.count,
            pointer: spec.pointer,
            // A block can move between the pools and `malloc`, whose call must not count as well.
            tail_calls: signature.role == Role::Resize,
            is_uninitialised: false,
            is_swap: true,
        });
    }
    // No call leads to these. They are listed so that any tool can undo them.
    functions.extend(pools.closings.iter().map(|closing| StubFunction {
        jump: Jump {
            address: closing.address.wrapping_add(bias),
            ..closing.clone()
        },
        entry: 0,
        resume: 0,
        role: Role::Release,
        sizing: Sizing::Bytes,
        size: None,
        count: None,
        pointer: None,
        tail_calls: false,
        is_uninitialised: false,
        is_swap: true,
    }));
    Ok(all_glue)
}

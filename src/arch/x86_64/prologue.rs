//! Chooses the instructions of a function that become jumps to the stub.
//!
//! Three things decide it:
//!
//! - A thread can be resumed at any instruction, however long afterwards, by a signal handler or a
//!   switch of fibers. So a jump replaces one whole instruction. Where none is long enough, a short
//!   jump leads to a *relay* in some padding.
//! - Another tracer's probe goes on the first instruction. While it is there, the kernel runs the
//!   file's own copy of that, and at the end it writes the file's first byte back. So the jump goes
//!   on a later instruction, and the stub rewinds those before it. If the function branches before
//!   a long enough one, each way gets a jump.
//! - For the same reason the jump keeps the first byte where it can. The processor ignores a REX
//!   prefix before a jump.

use super::instruction::{direct_target, flow, goes_on, stores};
use super::rewind::{Progress, Rewind};
use super::surroundings::Surroundings;
use super::{BREAKPOINT, JUMP_BYTES};
use crate::arch::flow::Flow;
use crate::arch::patch::HOOKED_BYTES;
use crate::arch::{Body, Code, Disassembly, Needs, Neighbours};
use anyhow::{Context, Result};
use iced_x86::{Instruction, Mnemonic, Register};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

pub const SHORT_JUMP_BYTES: usize = 2;
const JUMP: u8 = 0xe9;
const SHORT_JUMP: u8 = 0xeb;
pub const INDIRECT_JUMP: [u8; 2] = [0xff, 0x25];
/// How many instructions the stub may have to run again.
const MOST_INSTRUCTIONS: usize = 32;
/// How many instructions one search may look at.
const MOST_STEPS: u32 = 500;
/// A write to two pages can be cut in two by the writer's death.
const PAGE: u64 = 4096;

/// An instruction that becomes a jump.
#[derive(Clone)]
pub struct Site {
    /// Just the bytes that the jump covers.
    pub replaced: Code,
    /// Its first byte stays, as a prefix of the jump.
    pub keeps_prefix: bool,
    /// It is a jump through a pointer, and stays one.
    pub is_indirect: bool,
    /// The padding to which the jump leads, if it is a short one.
    pub relay: Option<Code>,
    pub rewind: Rewind,
}

/// How a function gets to the stub. No call passes more than one of the sites.
#[derive(Clone, Default)]
pub struct Prologue {
    /// The instructions from the entry up to and including the sites. They are in order of their
    /// addresses.
    pub(super) copied: Vec<Code>,
    /// Branches among those that the copy leaves out, since what they lead to has been done by
    /// then.
    pub(super) left_out: Vec<u64>,
    pub(super) sites: Vec<Site>,
    /// What follows the sites within `HOOKED_BYTES` of the entry, as far as it can be moved.
    pub(super) sequel: Vec<Code>,
}

impl Prologue {
    pub fn replaced(&self) -> Vec<&Code> {
        self.sites.iter().map(|site| &site.replaced).collect()
    }

    /// The instructions that come before those.
    pub fn passed(&self) -> Vec<&Code> {
        self.copied
            .iter()
            .filter(|code| {
                !self
                    .sites
                    .iter()
                    .any(|site| site.replaced.address == code.address)
            })
            .collect()
    }

    /// Where its relays go.
    pub fn padding(&self) -> Vec<&Code> {
        self.sites
            .iter()
            .filter_map(|site| site.relay.as_ref())
            .collect()
    }

    fn written(&self) -> impl Iterator<Item = Range<u64>> {
        let all = self.replaced().into_iter().chain(self.padding());
        all.map(|code| code.address..code.address + code.bytes.len() as u64)
    }
}

/// Fails, with the cause, if no jump would be safe.
pub fn prologue(
    code: &Disassembly<'_>,
    body: &Body,
    needs: &Needs,
    neighbours: &mut Neighbours,
) -> Result<Prologue> {
    let surroundings = Surroundings::new(code, body, &neighbours.bodies);
    let start = Ways::from([(
        body.entry,
        Way {
            progress: Progress::at_entry(needs),
            count: 0,
        },
    )]);
    // A relay has to stay after the trace, since a thread may be about to run it. So it comes late
    // among the choices.
    let choices = [(false, false), (false, true), (true, false), (true, true)];
    let prologue = choices
        .into_iter()
        .filter(|&(_, may_relay)| !(may_relay && needs.can_do_without))
        .find_map(|(may_be_first, may_relay)| {
            let entry = body.entry;
            let steps = Cell::new(0);
            let search = Search {
                code,
                surroundings: &surroundings,
                neighbours,
                needs,
                entry,
                may_be_first,
                may_relay,
                steps,
            };
            search.cut(start.clone(), Prologue::default())
        });
    let mut prologue =
        prologue.context("none of its first instructions can be replaced by a jump")?;
    prologue.sequel = sequel(code, body, &prologue.copied);
    neighbours.used_padding.extend(prologue.written());
    Ok(prologue)
}

/// Some of it may never be run, which does no harm.
fn sequel(code: &Disassembly<'_>, body: &Body, copied: &[Code]) -> Vec<Code> {
    let can_be_moved = |at: &&Instruction| {
        // Any other store may arm a restartable sequence.
        let is_plain = at.mnemonic() == Mnemonic::Push || stores(at).is_empty();
        let is_forward = direct_target(at).is_none_or(|target| target > at.ip());
        let reads_code = at.is_ip_rel_memory_operand()
            && body.instructions.contains_key(&at.ip_rel_memory_address());
        let can_run_there = matches!(flow(at), Flow::Next | Flow::Return)
            || at.is_jcc_short_or_near()
            || at.is_jmp_short_or_near();
        is_plain && is_forward && !reads_code && can_run_there
    };
    let hooked = body
        .instructions
        .range(body.entry..body.entry + HOOKED_BYTES);
    hooked
        .map(|(_, at)| at)
        .filter(|at| copied.iter().all(|code| code.address != at.ip()))
        .take_while(can_be_moved)
        .map(|at| Code {
            address: at.ip(),
            bytes: code.file.bytes(at.ip(), at.len() as u64),
        })
        .collect()
}

/// The ways from the entry that have come to some instruction with no site yet.
#[derive(Clone)]
struct Way {
    progress: Progress,
    count: u32,
}

type Ways = BTreeMap<u64, Way>;

struct Search<'a> {
    code: &'a Disassembly<'a>,
    surroundings: &'a Surroundings<'a>,
    neighbours: &'a Neighbours,
    needs: &'a Needs,
    entry: u64,
    /// The function's first instruction may be replaced, if to get its first byte back would do no
    /// harm.
    may_be_first: bool,
    may_relay: bool,
    steps: Cell<u32>,
}

fn is_in_one_page(address: u64, bytes: usize) -> bool {
    address % PAGE + bytes as u64 <= PAGE
}

impl Search<'_> {
    fn code_at(&self, address: u64, bytes: usize) -> Code {
        Code {
            address,
            bytes: self.code.file.bytes(address, bytes as u64),
        }
    }

    /// Adds to the prologue until each of the ways has a site. It goes by address, so ways have met
    /// before they go on.
    fn cut(&self, mut ways: Ways, mut prologue: Prologue) -> Option<Prologue> {
        let Some((address, way)) = ways.pop_first() else {
            return Some(prologue).filter(|prologue| !prologue.sites.is_empty());
        };
        self.steps.set(self.steps.get() + 1);
        if self.steps.get() > MOST_STEPS || prologue.copied.len() == MOST_INSTRUCTIONS {
            return None;
        }
        let is_ours =
            self.surroundings.function.contains(&address) && !self.code.file.is_allocator(address);
        let is_first = address == self.entry;
        // Any other way in would come to a site with no call to rewind.
        if !is_first && (!is_ours || self.surroundings.ways_in(address) != way.count) {
            return None;
        }
        let at = self.code.decode(address)?;
        // In the copy, the encoder would make such an address that of the copy.
        if at.is_ip_rel_memory_operand()
            && self
                .surroundings
                .function
                .contains(&at.ip_rel_memory_address())
        {
            return None;
        }
        prologue.copied.push(self.code_at(address, at.len()));
        let replace = |with_relay: bool| {
            let may_replace =
                (!is_first || self.may_be_first) && self.can_be_moved(&at, &way.progress);
            let site =
                may_replace.then(|| self.site(&at, &way.progress, with_relay, &prologue))??;
            let mut prologue = prologue.clone();
            prologue.sites.push(site);
            self.cut(ways.clone(), prologue)
        };
        let pass = || self.cut_after(&at, &way.progress, ways.clone(), prologue.clone());
        replace(false)
            .or_else(pass)
            .or_else(|| self.may_relay.then(|| replace(true))?)
    }

    fn cut_after(
        &self,
        at: &Instruction,
        progress: &Progress,
        mut ways: Ways,
        mut prologue: Prologue,
    ) -> Option<Prologue> {
        if self.leads_to_lone_call(at) {
            prologue.left_out.push(at.ip());
            let way = Way {
                progress: progress.after_optional_call()?,
                count: 2,
            };
            return ways
                .insert(at.next_ip(), way)
                .is_none()
                .then(|| self.cut(ways, prologue))?;
        }
        let progress = match flow(at) {
            Flow::Branch if at.is_jcc_short_or_near() => progress.after_branch(),
            Flow::Jump if direct_target(at).is_some() => progress.clone(),
            _ => progress.after(at)?,
        };
        for address in goes_on(at)
            .then_some(at.next_ip())
            .into_iter()
            .chain(direct_target(at))
        {
            if flow(at) == Flow::Branch
                && self.needs.only_effects
                && self.has_no_effect_from(address)
            {
                continue;
            }
            let way = match ways.remove(&address) {
                _ if address <= at.ip() => return None,
                Some(other) => Way {
                    progress: progress.meet(&other.progress)?,
                    count: other.count + 1,
                },
                None => Way {
                    progress: progress.clone(),
                    count: 1,
                },
            };
            ways.insert(address, way);
        }
        self.cut(ways, prologue)
    }

    /// Whether it is the branch of `if (!ready) set_up();`, with which many of glibc's functions
    /// begin.
    fn leads_to_lone_call(&self, branch: &Instruction) -> bool {
        let only_by_one_way = |address| {
            self.code
                .decode(address)
                .filter(|_| self.surroundings.ways_in(address) == 1)
        };
        let call = direct_target(branch)
            .and_then(only_by_one_way)
            .filter(|at| flow(at) == Flow::Call);
        let back = call
            .and_then(|call| only_by_one_way(call.next_ip()))
            .filter(|at| flow(at) == Flow::Jump);
        flow(branch) == Flow::Branch
            && back.as_ref().and_then(direct_target) == Some(branch.next_ip())
    }

    /// Whether every way on returns without having called or stored anything, as when an argument
    /// is wrong.
    fn has_no_effect_from(&self, address: u64) -> bool {
        let rest = self.code.body(address);
        let is_idle = |at: &Instruction| {
            !matches!(flow(at), Flow::Call | Flow::SystemCall) && stores(at).is_empty()
        };
        let is_forward = rest.instructions.keys().all(|&other| other >= address);
        is_forward
            && !rest.incomplete
            && !rest.may_tail_call()
            && rest.instructions.values().all(is_idle)
    }

    /// Whether the instruction would do the same in the stub, and is run only as a call begins.
    fn can_be_moved(&self, at: &Instruction, progress: &Progress) -> bool {
        // The store that arms a restartable sequence must lead straight into it, or a preemption
        // would disarm it.
        let is_plain = at.is_ip_rel_memory_operand()
            || stores(at)
                .iter()
                .all(|it| progress.depth_in_frame(it).is_some());
        // A table may lead back to the head of a loop, but never to the making of the frame.
        let makes_frame = at.mnemonic() == Mnemonic::Push
            || (at.mnemonic() == Mnemonic::Sub && at.op0_register() == Register::RSP);
        let runs_once = !self.surroundings.has_table
            || makes_frame
            || at.ip() == self.entry
            || self.frame_is_made_after(at);
        let can_run_there = match flow(at) {
            Flow::Call => direct_target(at).is_some() || at.is_ip_rel_memory_operand(),
            Flow::SystemCall | Flow::Stop => false,
            _ => at.code() != iced_x86::Code::Endbr64,
        };
        is_plain && runs_once && can_run_there
    }

    /// Whether the function goes on from the instruction to save a register, before any jump can
    /// lead in.
    fn frame_is_made_after(&self, at: &Instruction) -> bool {
        let following = std::iter::successors(Some(*at), |at| {
            self.code.decode(at.next_ip()).filter(|_| goes_on(at))
        });
        let mut straight = following
            .take(MOST_INSTRUCTIONS)
            .take_while(|at| flow(at) != Flow::Call);
        straight.any(|at| at.mnemonic() == Mnemonic::Push)
    }

    fn site(
        &self,
        at: &Instruction,
        progress: &Progress,
        with_relay: bool,
        prologue: &Prologue,
    ) -> Option<Site> {
        let first_byte = *self.code.file.bytes(at.ip(), 1).first()?;
        let (opcode, jump_bytes) = if with_relay {
            (SHORT_JUMP, SHORT_JUMP_BYTES)
        } else {
            (JUMP, JUMP_BYTES)
        };
        let keeps_prefix = first_byte & 0xf0 == 0x40 && at.len() > jump_bytes;
        let is_indirect = !with_relay && self.code.file.bytes(at.ip(), 2) == INDIRECT_JUMP;
        let bytes = jump_bytes + usize::from(keeps_prefix || is_indirect);
        let end = at.ip() + bytes as u64;
        let is_free = |range: &Range<u64>| {
            let overlaps = |other: Range<u64>| other.start < range.end && range.start < other.end;
            !self.neighbours.used_padding.overlaps(range) && !prologue.written().any(overlaps)
        };
        // Nothing runs the padding after a `ret`, so the jump can lie across that.
        let spills_safely = || {
            self.surroundings
                .padding_near(at.ip())
                .iter()
                .any(|run| run.start == at.next_ip() && end <= run.end)
        };
        let survives_a_probe = keeps_prefix || is_indirect || first_byte == opcode || at.len() == 1;
        if (at.ip() == self.entry && !survives_a_probe) || !is_in_one_page(at.ip(), bytes) {
            return None;
        }
        if (bytes > at.len() && !spills_safely()) || !is_free(&(at.ip()..end)) {
            return None;
        }
        let rewind = progress.rewind()?;
        let mut relay = None;
        if with_relay {
            let runs = self.surroundings.padding_near(at.ip());
            let mut places = runs
                .iter()
                .flat_map(|run| (run.start..run.end.saturating_sub(JUMP_BYTES as u64 - 1)).rev());
            let place = places.find(|&place| {
                let distance = i8::try_from(place.wrapping_sub(end) as i64);
                let range = place..place + JUMP_BYTES as u64;
                let is_apart = range.end <= at.ip() || range.start >= end;
                distance.is_ok_and(|distance| distance as u8 != BREAKPOINT[0])
                    && is_apart
                    && is_in_one_page(place, JUMP_BYTES)
                    && is_free(&range)
            });
            relay = Some(self.code_at(place?, JUMP_BYTES));
        }
        Some(Site {
            replaced: self.code_at(at.ip(), bytes),
            keeps_prefix,
            is_indirect,
            relay,
            rewind,
        })
    }
}

//! What leads to each instruction of a function, and which bytes around it nothing leads to.

use super::instruction::{direct_target, flow, goes_on, is_padding};
use crate::arch::flow::Flow;
use crate::arch::{Body, Destination, Disassembly};
use foldhash::HashMap;
use iced_x86::Instruction;
use std::ops::Range;

/// A little more than a short jump's reach.
const NEAR: u64 = 160;

pub struct Surroundings<'a> {
    code: &'a Disassembly<'a>,
    /// Without the parts that the compiler has placed elsewhere.
    pub function: Range<u64>,
    ways_in: HashMap<u64, u32>,
    /// It jumps through a table, which can lead to any instruction.
    pub has_table: bool,
}

impl<'a> Surroundings<'a> {
    /// `others` are the file's allocator functions, which may share code.
    pub fn new(code: &'a Disassembly<'a>, body: &Body, others: &[Body]) -> Self {
        let function = code
            .file
            .function_at(body.entry)
            .unwrap_or(body.entry..body.entry + 256);
        // From a handler, a loop can lead back to the function's start.
        let mut known = code.body_with_handlers(body.entry).instructions;
        let is_blind = |at: &Instruction| {
            flow(at) == Flow::Jump && code.destination(at) == Destination::Unknown
        };
        let has_table =
            body.incomplete && known.range(function.clone()).any(|(_, at)| is_blind(at));
        let leads_here = |at: &Instruction| {
            function.contains(&at.next_ip())
                || direct_target(at).is_some_and(|target| function.contains(&target))
        };
        known.extend(
            others
                .iter()
                .flat_map(|other| &other.instructions)
                .filter(|(_, at)| leads_here(at)),
        );

        let mut ways_in = HashMap::default();
        for at in known.values() {
            for target in direct_target(at)
                .into_iter()
                .chain(goes_on(at).then_some(at.next_ip()))
            {
                *ways_in.entry(target).or_default() += 1;
            }
        }
        Self {
            code,
            function,
            ways_in,
            has_table,
        }
    }

    /// How many instructions lead to the one at this address.
    pub fn ways_in(&self, address: u64) -> u32 {
        self.ways_in.get(&address).copied().unwrap_or(0)
    }

    /// The runs of padding around an address that nothing can run: at the ends of functions, and
    /// inside this one.
    pub fn padding_near(&self, address: u64) -> Vec<Range<u64>> {
        let Self { code, .. } = self;
        let around = address.saturating_sub(NEAR)..address + NEAR;
        let mut functions: Vec<Range<u64>> = around
            .clone()
            .filter_map(|it| code.file.function_at(it))
            .collect();
        functions.dedup();
        let mut runs = Vec::new();
        for function in functions {
            let is_inside = |at: &Instruction| {
                code.file
                    .function_at(at.ip())
                    .is_none_or(|it| it == function)
            };
            let is_dead =
                |at: &Instruction| is_padding(at) && is_inside(at) && self.ways_in(at.ip()) == 0;
            let nearby = code
                .whole_function(function.start)
                .into_iter()
                .filter(|it| around.contains(it));
            for end in nearby
                .filter_map(|it| code.decode(it))
                .filter(|at| matches!(flow(at), Flow::Return | Flow::Jump))
            {
                let after = std::iter::successors(code.decode(end.next_ip()), |at| {
                    code.decode(at.next_ip())
                });
                let Some(last) = after.take(32).take_while(is_dead).last() else {
                    continue;
                };
                let run = end.next_ip()..last.next_ip();
                let is_alignment =
                    function == self.function && !self.has_table && run.end.is_multiple_of(8);
                if run.end >= function.end || is_alignment {
                    runs.push(run);
                }
            }
        }
        runs
    }
}

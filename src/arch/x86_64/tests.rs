//! Runs generated functions on a model of the machine, and checks what was proved about them.

use crate::arch::*;
use proptest::prelude::*;
use std::ops::Range;

pub const START: u64 = 0x1000;
const TOP: u64 = 0x8000;

/// Registers have their numbers in the instruction encoding.
#[derive(Clone, Copy, Debug)]
enum Step {
    Copy {
        to: u8,
        from: u8,
    },
    Set(u8),
    Push(u8),
    Reserve(u8),
    Endbr,
    /// Over the next instruction, if the zero flag is set.
    Skip,
}

const DWARF: [u8; 8] = [0, 2, 1, 3, 7, 6, 4, 5];

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let free = || prop::sample::select(&[0u8, 1, 2, 6, 7][..]);
    let step = prop_oneof![
        (free(), free()).prop_map(|(to, from)| Step::Copy { to, from }),
        free().prop_map(Step::Set),
        prop::sample::select(&[3u8, 5][..]).prop_map(Step::Push),
        (1..15u8).prop_map(|words| Step::Reserve(8 * words)),
        Just(Step::Endbr),
        Just(Step::Skip),
    ];
    prop::collection::vec(step, 0..10)
}

/// The function's bytes, and the address and registers (in DWARF's order) before each instruction
/// run.
fn assemble_and_run(steps: &[Step], zero: bool) -> (Vec<u8>, Vec<(u64, [u64; 8])>) {
    let mut code = Vec::<u8>::new();
    let mut trace = Vec::new();
    let mut registers: [u64; 8] = std::array::from_fn(|number| {
        if number == 7 {
            TOP
        } else {
            100 + number as u64
        }
    });
    let mut emit = |bytes: &[u8], runs: bool, effect: &dyn Fn(&mut [u64; 8])| {
        if runs {
            trace.push((START + code.len() as u64, registers));
            effect(&mut registers);
        }
        code.extend(bytes);
    };
    let at = |register: u8| usize::from(DWARF[usize::from(register)]);
    for (index, &step) in steps.iter().enumerate() {
        match step {
            Step::Copy { to, from } => emit(&[0x48, 0x89, 0xc0 | from << 3 | to], true, &|r| {
                r[at(to)] = r[at(from)]
            }),
            Step::Set(to) => emit(&[0xb8 | to, index as u8, 0, 0, 0], true, &|r| {
                r[at(to)] = index as u64
            }),
            Step::Push(from) => emit(&[0x50 | from], true, &|r| r[7] -= 8),
            Step::Reserve(bytes) => emit(&[0x48, 0x83, 0xec, bytes], true, &|r| {
                r[7] -= u64::from(bytes)
            }),
            Step::Endbr => emit(&[0xf3, 0x0f, 0x1e, 0xfa], true, &|_| {}),
            Step::Skip => {
                emit(&[0x74, 3], true, &|_| {});
                emit(&[0x48, 0x89, 0xc8], !zero, &|r| r[0] = r[2]);
            }
        }
    }
    for &step in steps.iter().rev() {
        match step {
            Step::Push(to) => emit(&[0x58 | to], true, &|r| r[7] += 8),
            Step::Reserve(bytes) => emit(&[0x48, 0x83, 0xc4, bytes], true, &|r| {
                r[7] += u64::from(bytes)
            }),
            _ => {}
        }
    }
    emit(&[0xc3], true, &|_| {});
    (code, trace)
}

/// A file that has only this code, at `START`.
pub struct Alone(pub Vec<u8>);

impl CodeFile for Alone {
    fn bytes(&self, address: u64, length: u64) -> Vec<u8> {
        let rest = self
            .0
            .get(address.wrapping_sub(START) as usize..)
            .unwrap_or_default();
        rest.iter().copied().take(length as usize).collect()
    }
    fn import(&self, _: u64) -> Option<&str> {
        None
    }
    fn constant(&self, _: u64) -> Option<u64> {
        None
    }
    fn definition(&self, _: &str) -> Option<u64> {
        None
    }
    fn is_allocator_name(&self, _: &str) -> bool {
        false
    }
    fn is_allocator(&self, _: u64) -> bool {
        false
    }
    fn function_at(&self, _: u64) -> Option<Range<u64>> {
        None
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_entry_probe_is_passed_once_with_its_arguments(steps in steps(), zero: bool) {
        let (code, trace) = assemble_and_run(&steps, zero);
        let file = Alone(code);
        let code = Disassembly::new(&file);
        let spot = entry_spot(&code, &code.body(START), &[0, 1]);
        let [(_, registers)] = trace.iter().filter(|(address, _)| *address == spot.address).collect::<Vec<_>>()[..] else { panic!() };
        prop_assert_eq!([0, 1].map(|index| registers[usize::from(spot.arguments[index].unwrap())]), [105, 104]);
        prop_assert_eq!(registers[7] + u64::from(spot.stack_distance), TOP);
    }

    #[test]
    fn exactly_one_exit_probe_sees_the_result(steps in steps(), zero: bool) {
        let (code, trace) = assemble_and_run(&steps, zero);
        let file = Alone(code);
        let code = Disassembly::new(&file);
        let exits = exits(&code, &code.body(START), false);
        let fired = trace.iter().flat_map(|(address, registers)| {
            let here = exits.iter().filter(move |exit| exit.address == *address && exit.when >> (u32::from(zero) << 2) & 1 == 1);
            here.map(|exit| (registers[usize::from(exit.result.unwrap())], registers[7] + u64::from(exit.stack_distance)))
        });
        prop_assert_eq!(fired.collect::<Vec<_>>(), [(trace[trace.len() - 1].1[0], TOP)]);
    }

    #[test]
    fn derived_rules_find_the_return_address_at_every_instruction(steps in steps(), zero: bool) {
        let (code, trace) = assemble_and_run(&steps, zero);
        let (rules, _) = derive_rules(START, &code, &[START], 0);
        for (address, registers) in trace {
            let (_, rule) = rules.iter().rfind(|(from, _)| *from <= address).unwrap();
            prop_assert_eq!((rule.cfa, registers[usize::from(rule.base)] + rule.offset as u64), (Cfa::Offset, TOP + 8));
        }
    }

    #[test]
    fn any_bytes_give_sorted_rules_and_probes_inside_the_code(code in prop::collection::vec(any::<u8>(), 1..300)) {
        prop_assert!(derive_rules(START, &code, &[START], START + 7).0.is_sorted_by_key(|row| row.0));
        let file = Alone(code);
        let code = Disassembly::new(&file);
        let body = code.body(START);
        let addresses = exits(&code, &body, false).into_iter().map(|exit| exit.address).chain([entry_spot(&code, &body, &[0]).address]);
        prop_assert!(addresses.into_iter().all(|address| !file.bytes(address, 1).is_empty()));
    }
}

/// A jump back into the prologue means that its first branch can be passed twice.
#[test]
fn a_loop_at_the_start_keeps_the_probe_at_the_entry() {
    // xor eax, eax; again: dec rsi; jnz again; ret
    let file = Alone(vec![0x31, 0xc0, 0x48, 0xff, 0xce, 0x75, 0xfb, 0xc3]);
    let code = Disassembly::new(&file);
    assert_eq!(entry_spot(&code, &code.body(START), &[0]).address, START);
}

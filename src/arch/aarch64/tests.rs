//! Rules, probes and patches for short functions, each written as its words.

use super::instruction::{self, Instruction};
use crate::arch::*;
use proptest::prelude::*;
use std::ops::Range;

const START: u64 = 0x1000;

const BTI_C: u32 = 0xd503_245f;
const PACIASP: u32 = 0xd503_233f;
const AUTIASP: u32 = 0xd503_23bf;
/// `stp x29, x30, [sp, #-32]!`, and `ldp x29, x30, [sp], #32`
const PUSH: u32 = 0xa9be_7bfd;
const POP: u32 = 0xa8c2_7bfd;
const MOV_FP_SP: u32 = 0x9100_03fd;
const MOV_SP_FP: u32 = 0x9100_03bf;
const SUB_SP_X0: u32 = 0xcb20_63ff;
const MOV_X3_X0: u32 = 0xaa00_03e3;
const MOV_X0_X19: u32 = 0xaa13_03e0;
const ADRP_X0: u32 = 0x9000_0000;
const BLR_X1: u32 = 0xd63f_0020;
const RET: u32 = 0xd65f_03c0;
const RETAA: u32 = 0xd65f_0bff;

struct Words(Vec<u8>);

fn words(words: &[u32]) -> Words {
    Words(words.iter().flat_map(|word| word.to_le_bytes()).collect())
}

impl CodeFile for Words {
    fn bytes(&self, address: u64, length: u64) -> Vec<u8> {
        let rest = address
            .checked_sub(START)
            .and_then(|offset| self.0.get(offset as usize..))
            .unwrap_or_default();
        rest.iter().copied().take(length as usize).collect()
    }

    fn import(&self, _slot: u64) -> Option<&str> {
        None
    }

    fn constant(&self, _slot: u64) -> Option<u64> {
        None
    }

    fn definition(&self, _name: &str) -> Option<u64> {
        None
    }

    fn is_allocator_name(&self, _name: &str) -> bool {
        false
    }

    fn is_allocator(&self, _address: u64) -> bool {
        false
    }

    fn function_at(&self, address: u64) -> Option<Range<u64>> {
        Some(START..START + self.0.len() as u64).filter(|range| range.contains(&address))
    }
}

fn rules(code: &[u32]) -> Vec<Rule> {
    let (rows, _) = derive_rules(START, &words(code).0, &[START], 0);
    (START..)
        .step_by(4)
        .take(code.len())
        .map(|at| rows.iter().rfind(|row| row.0 <= at).unwrap().1)
        .collect()
}

#[test]
fn rules_follow_a_frame_that_grows_by_an_unknown_size() {
    let saved = Rule {
        offset: 32,
        return_address: ReturnAddress::At(-3),
        bp: Saved::At(-4),
        ..Rule::AT_ENTRY
    };
    let entry = Rule::AT_ENTRY;
    let by_fp = Rule { base: FP, ..saved };
    assert_eq!(
        rules(&[
            PACIASP, PUSH, MOV_FP_SP, SUB_SP_X0, BLR_X1, MOV_SP_FP, POP, AUTIASP, RET
        ]),
        [
            entry, entry, saved, saved, by_fp, by_fp, saved, entry, entry
        ]
    );
}

#[test]
fn a_handlers_return_address_is_known_by_its_instructions() {
    let (rows, _) = derive_rules(
        START,
        &words(&[RET, 0xd280_1168, instruction::SYSTEM_CALL]).0,
        &[START],
        0,
    );
    assert_eq!(
        rows[..2],
        [(START, Rule::AT_ENTRY), (START + 3, Rule::SIGNAL)]
    );
}

#[test]
fn the_entry_probe_goes_on_an_emulated_instruction() {
    let file = words(&[BTI_C, PACIASP, PUSH, MOV_X3_X0, ADRP_X0, POP, AUTIASP, RET]);
    let code = Disassembly::new(&file);
    let plain = entry_spot(&code, &code.body(START), &[0]);
    assert_eq!(
        (
            plain.address,
            plain.emulated,
            plain.arguments[0],
            plain.stack_distance
        ),
        (START + 16, true, Some(3), 32)
    );
}

#[test]
fn a_return_that_cannot_be_probed_is_seen_just_before() {
    let exits_of = |code: &[u32]| {
        let file = words(code);
        let code = Disassembly::new(&file);
        exits(&code, &code.body(START), false)
            .iter()
            .map(|it| (it.address - START, it.result, it.stack_distance))
            .collect::<Vec<_>>()
    };
    assert_eq!(exits_of(&[PUSH, POP, RET]), [(8, Some(0), 0)]);
    assert_eq!(exits_of(&[PUSH, POP, RETAA]), [(4, Some(0), 32)]);
    assert_eq!(exits_of(&[MOV_X0_X19, RETAA]), [(0, Some(19), 0)]);
}

#[test]
fn a_patch_leaves_the_landing_pad_and_its_copy_signs_again() {
    let file = words(&[PACIASP, PUSH, POP, AUTIASP, RET]);
    let code = Disassembly::new(&file);
    let prologue = prologue(
        &code,
        &code.body(START),
        &Needs::default(),
        &mut Neighbours::default(),
    )
    .unwrap();
    let spec = GlueSpec {
        index: 0,
        prologue: &prologue,
        bias: 0,
        pointer: None,
        size: None,
        count: None,
        is_intercepted: false,
    };
    let routines = Routines {
        count: 0x9000,
        filter: 0x9000,
        intercept: 0x9000,
    };
    let made = glue(&spec, &routines, 0x8000).unwrap();
    let at = |address: u64| -> Instruction {
        instruction::decode(&made.bytes[address as usize - 0x8000..], address).unwrap()
    };
    let landing = instruction::decode(&made.jumps[0].bytes, START + 4)
        .unwrap()
        .relative_address()
        .unwrap();
    assert_eq!(
        (
            made.jumps[0].address,
            at(landing).word,
            at(landing + 4).relative_address()
        ),
        (START + 4, AUTIASP, Some(0x8000))
    );
    assert_eq!(
        (
            at(0x8000).word,
            at(0x8004).word,
            at(0x8008).relative_address()
        ),
        (PACIASP, PUSH, Some(START + 8))
    );
    assert!(glue(&spec, &routines, 0x8000 + (128 << 20)).is_err());
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_words_give_sorted_rules_and_probes_inside_the_code(code in prop::collection::vec(any::<u32>(), 1..200)) {
        let file = words(&code);
        let range = START..START + file.0.len() as u64;
        let code = Disassembly::new(&file);
        prop_assert!(derive_rules(START, &file.0, &[START], START + 4).0.is_sorted_by_key(|row| row.0));
        let body = code.body(START);
        prop_assert!(range.contains(&entry_spot(&code, &body, &[0, 1]).address));
        prop_assert!(exits(&code, &body, false).iter().all(|exit| range.contains(&exit.address)));
        references(&code, range);
        follow_paths(&code, START, |_| true);
    }
}

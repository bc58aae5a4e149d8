//! Patches generated functions, and runs them on the processor itself.

use super::tests::{Alone, START};
use crate::arch::*;
use proptest::prelude::*;

/// Where things are in the mapping. The function is at `START`.
const BYTES: usize = 0x4000;
const ROUTINES: u64 = 0x2000;
const SEEN: u64 = 0x2800;
const GLUE: u64 = 0x3000;

/// Registers have their numbers in the instruction encoding.
fn instructions() -> impl Strategy<Value = Vec<u8>> {
    let any = || prop::sample::select(&[0u8, 1, 2, 3, 6, 7][..]);
    prop_oneof![
        // mov, add and xor between registers, and mov of a number
        (
            prop::sample::select(&[0x89u8, 0x89, 0x01, 0x31][..]),
            any(),
            any()
        )
            .prop_map(|(operation, to, from)| vec![0x48, operation, 0xc0 | from << 3 | to]),
        (any(), 0..9u8).prop_map(|(to, value)| vec![0xb8 | to, value, 0, 0, 0]),
        // A store in the red zone, and its load into another register
        (any(), any()).prop_map(|(from, to)| vec![
            0x48,
            0x89,
            0x44 | from << 3,
            0x24,
            0xf0,
            0x48,
            0x8b,
            0x44 | to << 3,
            0x24,
            0xf0
        ]),
        // test and jz, over a mov
        (any(), any(), any()).prop_map(|(tested, to, from)| {
            vec![
                0x48,
                0x85,
                0xc0 | tested << 3 | tested,
                0x74,
                3,
                0x48,
                0x89,
                0xc0 | from << 3 | to,
            ]
        }),
    ]
}

/// It keeps rbx as the ABI says, and its result depends on every register that the steps can set.
fn function(steps: &[Vec<u8>]) -> Vec<u8> {
    // push rbx; xor eax, eax; xor ebx, ebx
    let mut code = vec![0x53, 0x31, 0xc0, 0x31, 0xdb];
    code.extend(steps.concat());
    for register in [1, 2, 3, 6, 7] {
        // rol rax, 7; add rax, register
        code.extend([0x48, 0xc1, 0xc0, 7, 0x48, 0x01, 0xc0 | register << 3]);
    }
    // pop rbx; ret
    code.extend([0x5b, 0xc3]);
    code.extend([0xcc; 16]);
    code
}

struct Mapping(*mut u8);

impl Mapping {
    fn new() -> Self {
        let protection = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
        // SAFETY: a new mapping.
        Self(
            unsafe {
                libc::mmap(
                    std::ptr::null_mut(),
                    BYTES,
                    protection,
                    libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
                    -1,
                    0,
                )
            }
            .cast(),
        )
    }

    fn base(&self) -> u64 {
        self.0 as u64
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: it is mapped until it is dropped.
        unsafe { std::slice::from_raw_parts_mut(self.0, BYTES) }
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) {
        self.bytes()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn call(&self, [a, b, c, d]: [u64; 4]) -> u64 {
        // SAFETY: the generated function follows the ABI.
        let function: extern "C" fn(u64, u64, u64, u64) -> u64 =
            unsafe { std::mem::transmute(self.0.add(START as usize)) };
        function(a, b, c, d)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing refers to it any more.
        unsafe { libc::munmap(self.0.cast(), BYTES) };
    }
}

fn plan(code: &[u8]) -> anyhow::Result<Prologue> {
    let file = Alone(code.into());
    let code = Disassembly::new(&file);
    let needs = Needs {
        arguments: vec![ARGUMENTS[0]],
        ..Needs::default()
    };
    prologue(&code, &code.body(START), &needs, &mut Neighbours::default())
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_patched_function_gives_the_same_result_and_shows_its_argument_once(
        steps in prop::collection::vec(instructions(), 0..8),
        arguments in prop::array::uniform4(prop_oneof![Just(0), any::<u64>()]),
    ) {
        let code = function(&steps);
        let Ok(prologue) = plan(&code) else { return Ok(()) };
        let mut mapping = Mapping::new();
        mapping.write(START, &code);
        let untraced = mapping.call(arguments);

        // add [rip + SEEN], r10; stc; ret
        let distance = ((SEEN - ROUTINES - 7) as u32).to_le_bytes();
        mapping.write(ROUTINES, &[&[0x4c, 0x01, 0x15], &distance[..], &[0xf9, 0xc3]].concat());
        let bias = mapping.base();
        let routine = bias + ROUTINES;
        let routines = Routines { count: routine, filter: routine, intercept: routine };
        let size = Some(ARGUMENTS[0]);
        let spec = GlueSpec { index: 0, prologue: &prologue, bias, pointer: None, size, count: None, is_intercepted: false };
        let made = glue(&spec, &routines, bias + GLUE).unwrap();
        mapping.write(GLUE, &made.bytes);
        for jump in made.relays.iter().chain(&made.jumps) {
            mapping.write(jump.address - bias, &jump.bytes);
        }
        prop_assert_eq!(mapping.call(arguments), untraced);
        prop_assert_eq!(&mapping.bytes()[SEEN as usize..][..8], &arguments[0].to_le_bytes()[..]);

        // The first instruction is as it was, and no jump lies across the start of another.
        let decode = |address: u64| super::instruction::decode(&code[(address - START) as usize..], address).unwrap();
        for jump in &made.jumps {
            let at = decode(jump.address - bias);
            prop_assert!(at.ip() != START && (jump.bytes.len() <= at.len() || !super::instruction::goes_on(&at)));
        }
    }

    #[test]
    fn any_bytes_give_sites_inside_the_code_or_none(code in prop::collection::vec(any::<u8>(), 1..300)) {
        for site in plan(&code).iter().flat_map(|prologue| [prologue.replaced(), prologue.padding()].concat()) {
            prop_assert_eq!(&site.bytes[..], &code[(site.address - START) as usize..][..site.bytes.len()]);
        }
    }
}

#[test]
fn the_jump_goes_on_the_first_long_instruction_after_the_entry() {
    let offsets = |code: &[u8]| -> Vec<u64> {
        plan(code)
            .unwrap()
            .replaced()
            .iter()
            .map(|it| it.address - START)
            .collect()
    };
    let load = [0x48, 0x8b, 0x05, 0, 1, 0, 0];
    assert_eq!(
        offsets(&[&load[..], &[0x53], &load, &[0x5b, 0xc3]].concat()),
        [8]
    );
    // test rdi, rdi; jz over the first load and its ret
    assert_eq!(
        offsets(
            &[
                &[0x48, 0x85, 0xff, 0x74, 8],
                &load[..],
                &[0xc3],
                &load,
                &[0xc3]
            ]
            .concat()
        ),
        [5, 13]
    );
}

#[test]
fn an_instruction_that_a_loop_comes_back_to_is_never_replaced() {
    // push rbx; again: mov eax, 1; dec rdi; jnz again; pop rbx; ret
    assert!(
        plan(&[
            0x53, 0xb8, 1, 0, 0, 0, 0x48, 0xff, 0xcf, 0x75, 0xf6, 0x5b, 0xc3
        ])
        .is_err()
    );
}

#[test]
fn a_value_that_an_optional_call_may_change_is_not_loaded_again() {
    let with_test = |test: &[u8]| {
        // push rbx; mov rbx, rdi; the test; jz later; back: mov eax, 1; pop rbx; ret; later: call;
        // jmp back
        let rest = [
            0x74, 7, 0xb8, 1, 0, 0, 0, 0x5b, 0xc3, 0xe8, 0, 1, 0, 0, 0xeb, 0xf2,
        ];
        plan(&[&[0x53, 0x48, 0x89, 0xfb], test, &rest].concat())
    };
    // cmp dword [rdi], 0
    assert!(with_test(&[0x83, 0x3f, 0]).is_ok());
    // mov ecx, [rdi]; test ecx, ecx
    assert!(with_test(&[0x8b, 0x0f, 0x85, 0xc9]).is_err());
}

#[test]
fn a_function_that_takes_its_own_address_does_not_do_so_in_the_copy() {
    // push rbx; lea rax, [the entry]; pop rbx; ret
    assert!(plan(&[0x53, 0x48, 0x8d, 0x05, 0xf8, 0xff, 0xff, 0xff, 0x5b, 0xc3]).is_err());
}

//! Writes a library in assembly whose functions have every kind of unwind rule.
//!
//! The functions share three registers, which none of them saves:
//! - x19 points to the next fresh page. A function touches one after each of its steps, so that a
//!   stack is taken under each of its rules.
//! - x20 points into a chain: a list of functions, of which each calls the next.
//! - x21 points to anonymous code that calls the next function. It has a frame pointer, and no
//!   rules.

use super::{Function, Random, Unwinding, define};

const CALL_NEXT: &str = "ldr x16, [x20], 8; blr x16";
const PUSH_PAIR: &str = "stp x29, x30, [sp, -16]!; .cfi_adjust_cfa_offset 16; .cfi_rel_offset x29, 0; .cfi_rel_offset \
     x30, 8";
const POP_PAIR: &str =
    "ldp x29, x30, [sp], 16; .cfi_adjust_cfa_offset -16; .cfi_restore x29; .cfi_restore x30";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Frame {
    /// The saved pair is below the variables, as GCC has it.
    PairBelow,
    /// It is above them, as Clang has it.
    PairAbove,
    LinkAlone,
    /// The rule is based on x29.
    Fp,
    /// It is based on a register that the unwinders know only in the innermost frame.
    X22,
    Outermost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Direct,
    BySignal,
    ThroughAnonymousCode,
}

pub fn touch() -> String {
    format!("strb wzr, [x19]; add x19, x19, {}", procfs::page_size())
}

fn caller(frame: Frame, call: Call, index: usize, random: &mut Random) -> Function {
    // Most frames share a window of the stack with their neighbours, and some are larger than one.
    let most = *random.pick(&[2, 2, 20, 200]);
    let size = 16 * random.below(most);
    let step = |step: &str, undo: &str| (step.to_string(), undo.to_string());
    let signing = step(
        "hint 25; .cfi_negate_ra_state",
        "hint 29; .cfi_negate_ra_state",
    );
    let pair = step(&format!("{PUSH_PAIR}; mov x29, 1; mov x30, 1"), POP_PAIR);
    let room = step(
        &format!("sub sp, sp, {size}; .cfi_adjust_cfa_offset {size}"),
        &format!("add sp, sp, {size}; .cfi_adjust_cfa_offset -{size}"),
    );
    let based_on = |base: &str| {
        step(
            &format!("mov {base}, sp; .cfi_def_cfa_register {base}; sub sp, sp, {size}"),
            &format!("mov sp, {base}; .cfi_def_cfa_register sp"),
        )
    };
    let mut nested = match frame {
        Frame::PairBelow => vec![room, pair],
        Frame::PairAbove => vec![pair, room],
        Frame::LinkAlone => vec![
            step(
                "str x30, [sp, -16]!; .cfi_adjust_cfa_offset 16; .cfi_rel_offset x30, 0; mov x30, \
                 1",
                "ldr x30, [sp], 16; .cfi_adjust_cfa_offset -16; .cfi_restore x30",
            ),
            room,
        ],
        Frame::Fp => vec![room, pair, based_on("x29")],
        Frame::X22 => {
            let keep = step(
                "str x22, [sp, -16]!; .cfi_adjust_cfa_offset 16",
                "ldr x22, [sp], 16; .cfi_adjust_cfa_offset -16",
            );
            vec![pair, keep, based_on("x22")]
        }
        Frame::Outermost => vec![step(&format!("{PUSH_PAIR}; .cfi_undefined x30"), POP_PAIR)],
    };
    if frame != Frame::Outermost && random.below(2) == 0 {
        nested.insert(0, signing);
    }
    let (instructions, between): (_, &[_]) = match call {
        Call::Direct => (CALL_NEXT, &[]),
        // kill(getpid(), SIGUSR1)
        Call::BySignal => (
            "mov x8, 172; svc 0; mov x1, 10; mov x8, 129; svc 0",
            &["handler", "signal_return"],
        ),
        Call::ThroughAnonymousCode => ("blr x21", &[super::ANONYMOUS]),
    };
    let (before, after): (Vec<_>, Vec<_>) = nested.into_iter().unzip();
    let steps: Vec<_> = before
        .into_iter()
        .chain([instructions.into()])
        .chain(after.into_iter().rev())
        .collect();
    let unwinding = match frame {
        Frame::Outermost => Unwinding::EndsAfterEntry,
        Frame::X22 => Unwinding::OnlyIfInnermost,
        _ => Unwinding::GoesOn,
    };
    Function::new(
        format!("link_{frame:?}_{call:?}_{index}"),
        &steps,
        unwinding,
        between,
    )
}

/// The functions that call the next of their chain.
pub fn callers(random: &mut Random) -> Vec<Function> {
    let mut kinds = vec![(Frame::Outermost, Call::Direct), (Frame::X22, Call::Direct)];
    for frame in [
        Frame::PairBelow,
        Frame::PairAbove,
        Frame::LinkAlone,
        Frame::Fp,
    ] {
        let calls = [
            Call::Direct,
            Call::Direct,
            Call::Direct,
            Call::BySignal,
            Call::ThroughAnonymousCode,
        ];
        kinds.extend(calls.map(|call| (frame, call)));
    }
    let mut callers: Vec<_> = kinds
        .into_iter()
        .enumerate()
        .map(|(index, (frame, call))| caller(frame, call, index, random))
        .collect();
    // Only the signal frame has the return address of a leaf that is interrupted.
    let raise = ["mov x8, 172; svc 0; mov x1, 10; mov x8, 129; svc 0".to_string()];
    callers.push(Function::new(
        "link_leaf_BySignal".into(),
        &raise,
        Unwinding::GoesOn,
        &["handler", "signal_return"],
    ));
    callers
}

/// The functions that end a chain. Their rules are ones that only an innermost frame has.
pub fn leaves() -> Vec<Function> {
    let leaf = |register: &str| {
        let steps = [
            format!("mov {register}, sp; .cfi_def_cfa_register {register}; sub sp, sp, 80"),
            format!("mov sp, {register}; .cfi_def_cfa_register sp"),
            format!("mov {register}, x30; .cfi_register x30, {register}; mov x30, 0"),
            format!("mov x30, {register}; .cfi_restore x30"),
        ];
        Function::new(format!("link_{register}"), &steps, Unwinding::GoesOn, &[])
    };
    ["x0", "x1", "x9", "x12", "x15", "x17"].map(leaf).into()
}

/// `run_chains(pages, anonymous_code)`, which runs each chain in turn, and its signal handler.
pub fn runner() -> String {
    // The new x19 goes into the signal frame, to outlast the handler.
    let handler = format!(
        "{PUSH_PAIR}; str x2, [sp, -16]!; .cfi_adjust_cfa_offset 16; mov x29, 1; {CALL_NEXT}
         ldr x2, [sp], 16; .cfi_adjust_cfa_offset -16; str x19, [x2, 184 + 8 * 19]; {POP_PAIR}; ret"
    );
    // It calls rt_sigaction for SIGUSR1, and reads all the code, so that no link faults on its own
    // page. One call makes all the chains, so that they differ in nothing but their links.
    let run = format!(
        "{PUSH_PAIR}; stp x19, x20, [sp, -32]!; .cfi_adjust_cfa_offset 32; stp x21, x23, [sp, 16]
        mov x19, x0; mov x21, x1
        mov x8, 134; mov x0, 10; adr x1, action; mov x2, 0; mov x3, 8; svc 0
        adr x0, text_start; adr x1, run_chains_end
        1: ldrb w2, [x0], 1; cmp x0, x1; b.lo 1b
        adr x23, chains
        2: ldr x20, [x23], 8; {CALL_NEXT}; ldr x0, [x23]; cbnz x0, 2b
        ldp x21, x23, [sp, 16]; ldp x19, x20, [sp], 32; .cfi_adjust_cfa_offset -32; {POP_PAIR}; ret"
    );
    let signal_return = define(
        "signal_return",
        ".cfi_signal_frame; nop; .Lrestorer: mov x8, 139; svc 0",
    );
    [
        define("handler", &handler),
        signal_return,
        define("run_chains", &run),
    ]
    .concat()
}

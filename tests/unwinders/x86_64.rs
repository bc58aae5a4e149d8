//! Writes a library in assembly whose functions have every kind of unwind rule.
//!
//! The functions share three registers, which none of them saves:
//! - r15 points to the next fresh page. A function touches one after each of its steps, so that a
//!   stack is taken under each of its rules.
//! - r14 points into a chain: a list of functions, of which each calls the next.
//! - r13 points to anonymous code that calls the next function. It has a frame pointer, and no
//!   rules.

use super::{Function, Random, Unwinding, define};

const CALL_NEXT: &str = "add $8, %r14; call *-8(%r14)";

/// What a function's rule is based on, at its call.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Frame {
    Sp,
    Bp,
    Bx,
    Realigned,
    SavedSp,
    /// A register that the unwinders know only in the innermost frame.
    R12,
    Outermost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Direct,
    BySignal,
    ThroughAnonymousCode,
}

pub fn touch() -> String {
    "mov %al, (%r15); lea 4096(%r15), %r15".into()
}

/// Instructions with their directives. The rules are true between any two steps.
type Steps = Vec<String>;

/// The steps before and after the call. The registers in `saved` are spoilt in between.
fn prologue_and_epilogue(frame: Frame, saved: &[&str], size: usize) -> (Steps, Steps) {
    let mut before = Steps::new();
    let mut after = Steps::new();
    // Each pair is a step and its undoing, so the epilogue is built backwards.
    let mut nest = |step: String, undo: String| {
        before.push(step);
        after.insert(0, undo);
    };
    let pushed = |register: &str| {
        (
            format!("push %{register}; .cfi_adjust_cfa_offset 8; .cfi_rel_offset %{register}, 0"),
            format!("pop %{register}; .cfi_adjust_cfa_offset -8; .cfi_restore %{register}"),
        )
    };
    if frame == Frame::Outermost {
        nest(".cfi_undefined %rip".into(), ".cfi_restore %rip".into());
    }
    if frame != Frame::Realigned {
        for register in saved {
            let (push, pop) = pushed(register);
            nest(format!("{push}; mov $1, %{register}"), pop);
        }
    }
    match frame {
        Frame::Sp | Frame::Outermost => nest(
            format!("sub ${size}, %rsp; .cfi_adjust_cfa_offset {size}"),
            format!("add ${size}, %rsp; .cfi_adjust_cfa_offset -{size}"),
        ),
        Frame::Bp | Frame::Bx | Frame::R12 => {
            let base = frame.base();
            let (push, pop) = pushed(base);
            nest(push, pop);
            nest(
                format!("mov %rsp, %{base}; .cfi_def_cfa_register %{base}; sub ${size}, %rsp"),
                format!("mov %{base}, %rsp; .cfi_def_cfa_register %rsp"),
            );
        }
        // As gcc does it. The escapes say that rbp is at rbp, the CFA is *(rbp - 8), and rbx is at
        // rbp - 16.
        Frame::Realigned => {
            nest(
                "lea 8(%rsp), %r10; .cfi_def_cfa %r10, 0; and $-64, %rsp".into(),
                "lea -8(%r10), %rsp; .cfi_def_cfa %rsp, 8".into(),
            );
            nest(
                "push -8(%r10); push %rbp; mov %rsp, %rbp; push %r10; \
                 .cfi_escape 0x10, 6, 2, 0x76, 0; .cfi_escape 0x0f, 3, 0x76, 0x78, 0x06"
                    .into(),
                "pop %r10; pop %rbp; .cfi_def_cfa %r10, 0; .cfi_restore %rbp".into(),
            );
            nest(
                format!(
                    "push %rbx; .cfi_escape 0x10, 3, 2, 0x76, 0x70; mov $1, %rbx; sub ${size}, %rsp"
                ),
                format!("add ${size}, %rsp; pop %rbx; .cfi_restore %rbx"),
            );
        }
        // As OpenSSL does it. The escape says that the CFA is *(rsp + 16) + 8.
        Frame::SavedSp => {
            let pushes = 8 * saved.len();
            nest(
                format!(
                    "lea {pushes}(%rsp), %rax; .cfi_def_cfa %rax, 8; sub ${size} + 32, %rsp; and \
                     $-32, %rsp"
                ),
                format!("lea -{pushes}(%rsi), %rsp; .cfi_def_cfa %rsp, {pushes} + 8"),
            );
            nest(
                "mov %rax, 16(%rsp); .cfi_escape 0x0f, 5, 0x77, 16, 0x06, 0x23, 8".into(),
                "mov 16(%rsp), %rsi; .cfi_def_cfa %rsi, 8".into(),
            );
        }
    }
    (before, after)
}

impl Frame {
    fn base(self) -> &'static str {
        match self {
            Self::Bp | Self::Realigned => "rbp",
            Self::Bx => "rbx",
            Self::R12 => "r12",
            Self::Sp | Self::SavedSp | Self::Outermost => "rsp",
        }
    }
}

fn caller(frame: Frame, call: Call, index: usize, random: &mut Random) -> Function {
    let mut saved = random
        .pick(&[
            &[][..],
            &["rbp"],
            &["rbx"],
            &["rbp", "rbx"],
            &["rbx", "rbp"],
        ])
        .to_vec();
    // A step by frame pointer loses rbx, so the next frame has to bring it back.
    if call == Call::ThroughAnonymousCode && !saved.contains(&"rbx") {
        saved.push("rbx");
    }
    saved.retain(|register| *register != frame.base());
    // Most frames share a window of the stack with their neighbours, and some are larger than one.
    let most_words = *random.pick(&[4, 4, 40, 400]);
    let (mut steps, epilogue) = prologue_and_epilogue(frame, &saved, 8 * random.below(most_words));
    let (instructions, between): (_, &[_]) = match call {
        Call::Direct => (CALL_NEXT, &[]),
        // kill(getpid(), SIGUSR1)
        Call::BySignal => (
            "mov $39, %eax; syscall; mov %eax, %edi; mov $10, %esi; mov $62, %eax; syscall",
            &["handler", "signal_return"],
        ),
        Call::ThroughAnonymousCode => ("call *%r13", &[super::ANONYMOUS]),
    };
    steps.push(instructions.into());
    steps.extend(epilogue);
    let unwinding = match frame {
        Frame::Outermost => Unwinding::EndsAfterEntry,
        Frame::R12 => Unwinding::OnlyIfInnermost,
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
    let mut kinds = vec![(Frame::Outermost, Call::Direct), (Frame::R12, Call::Direct)];
    for frame in [
        Frame::Sp,
        Frame::Bp,
        Frame::Bx,
        Frame::Realigned,
        Frame::SavedSp,
    ] {
        kinds.extend(
            [Call::Direct, Call::Direct, Call::Direct, Call::BySignal].map(|call| (frame, call)),
        );
        if frame != Frame::Bx {
            kinds.push((frame, Call::ThroughAnonymousCode));
        }
    }
    kinds
        .into_iter()
        .enumerate()
        .map(|(index, (frame, call))| caller(frame, call, index, random))
        .collect()
}

/// The functions that end a chain. Their rules are ones that only an innermost frame has.
pub fn leaves() -> Vec<Function> {
    let mut leaves = Vec::new();
    for register in ["rax", "rdx", "rcx", "rsi", "rdi", "r8", "r9", "r10", "r11"] {
        let steps = [
            format!("mov %rsp, %{register}; .cfi_def_cfa_register %{register}; sub $72, %rsp"),
            format!("mov %{register}, %rsp; .cfi_def_cfa_register %rsp"),
            // As in vfork.
            format!(
                "pop %{register}; .cfi_def_cfa_offset 0; .cfi_register %rip, %{register}; movq \
                 $0, -8(%rsp)"
            ),
            format!("push %{register}; .cfi_def_cfa_offset 8; .cfi_restore %rip"),
        ];
        leaves.push(Function::new(
            format!("link_{register}"),
            &steps,
            Unwinding::GoesOn,
            &[],
        ));
    }
    // The linker's rule for a PLT: the CFA is rsp + 8, and 8 more from the 11th byte of an entry
    // on.
    let plt = ".cfi_escape 0x0f, 11, 0x77, 8, 0x80, 0, 0x3f, 0x1a, 0x3b, 0x2a, 0x33, 0x24, 0x22
        mov %al, (%r15); .nops 7; push %rax
        mov %al, 4096(%r15); .cfi_def_cfa %rsp, 16
        pop %rax; .cfi_def_cfa_offset 8; lea 8192(%r15), %r15; ret";
    let name = "link_plt".to_string();
    leaves.push(Function {
        text: define(&name, plt),
        name,
        faults: 2,
        unwinding: Unwinding::GoesOn,
        between: &[],
    });
    leaves
}

/// `run_chains(pages, anonymous_code)`, which runs each chain in turn, and its signal handler.
pub fn runner() -> String {
    // Only the signal frame has the interrupted rbp and rbx. The new r15 goes there, to outlast the
    // handler.
    let handler = format!(
        "push %rdx; .cfi_adjust_cfa_offset 8; mov $1, %rbp; mov $1, %rbx; {CALL_NEXT}
         pop %rdx; .cfi_adjust_cfa_offset -8; mov %r15, 96(%rdx); ret"
    );
    let mut text = define("handler", &handler);
    text += &define(
        "signal_return",
        ".cfi_signal_frame; nop; .Lrestorer: mov $15, %eax; syscall",
    );

    let mut run = String::new();
    for register in ["r13", "r14", "r15"] {
        run += &format!("push %{register}; .cfi_adjust_cfa_offset 8\n");
    }
    // It calls rt_sigaction for SIGUSR1, and reads all the code, so that no link faults on its own
    // page.
    run += "mov %rdi, %r15; mov %rsi, %r13
        mov $13, %eax; mov $10, %edi; lea action(%rip), %rsi; xor %edx, %edx; mov $8, %r10d; syscall
        lea text_start(%rip), %rax; lea run_chains_end(%rip), %rdx
        1: mov (%rax), %cl; inc %rax; cmp %rdx, %rax; jb 1b\n";
    // One call makes them all, so that the chains differ in nothing but their links.
    run += &format!(
        "lea chains(%rip), %rax
        2: push %rax; .cfi_adjust_cfa_offset 8; mov (%rax), %r14; {CALL_NEXT}
        pop %rax; .cfi_adjust_cfa_offset -8; add $8, %rax; cmpq $0, (%rax); jne 2b\n"
    );
    for register in ["r15", "r14", "r13"] {
        run += &format!("pop %{register}; .cfi_adjust_cfa_offset -8\n");
    }
    text + &define("run_chains", &(run + "ret"))
}

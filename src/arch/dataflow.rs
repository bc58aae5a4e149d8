//! Follows values along every path through a function, to learn what it calls, with which
//! arguments, and what it returns. It follows the registers, and one word of the stack. Whatever
//! else passes through memory is unknown.

use super::flow::{Destination, Disassembly, Flow};
use super::native::instruction::{Instruction, flow, jumps_by_table};
use super::native::values::State;
use super::{ARGUMENTS, RESULT};
use foldhash::HashSet;

const MOST_STEPS: usize = 20_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Value<'a> {
    Unknown,
    Zero,
    /// One of the function's own arguments, from 0.
    Argument(u8),
    Function(Destination<'a>),
}

/// A call, or a jump that may be to another function.
pub struct Transfer<'a> {
    pub to: Destination<'a>,
    pub is_call: bool,
    pub arguments: [Value<'a>; 6],
}

#[derive(Default)]
pub struct Outcome<'a> {
    /// What the paths that came to their end return.
    pub results: HashSet<Value<'a>>,
    /// Which of its arguments any instruction reads.
    pub reads: [bool; 6],
}

/// `goes_on` says whether a path is to be followed past a transfer. None if some path cannot be
/// followed.
pub fn follow_paths<'a>(
    code: &Disassembly<'a>,
    entry: u64,
    mut goes_on: impl FnMut(&Transfer<'a>) -> bool,
) -> Option<Outcome<'a>> {
    let mut outcome = Outcome::default();
    let mut seen = HashSet::default();
    let mut pending = vec![(entry, State::at_entry(), Instruction::default())];
    while let Some((address, state, previous)) = pending.pop() {
        if !seen.insert((address, state)) {
            continue;
        }
        let at = code.decode(address).filter(|_| seen.len() < MOST_STEPS)?;
        for value in state.read_by(&at) {
            if let Value::Argument(index) = value {
                outcome.reads[usize::from(index)] = true;
            }
        }
        match flow(&at) {
            Flow::Return => {
                outcome.results.insert(state.value(RESULT));
            }
            Flow::Stop => {}
            Flow::Call | Flow::SystemCall => {
                let comes_back =
                    flow(&at) == Flow::SystemCall || goes_on(&transfer(code, &at, &state));
                if comes_back && !code.ends_function(&at) {
                    pending.push((at.next_ip(), state.after_call(), at));
                }
            }
            Flow::Jump | Flow::Branch => {
                let jump = transfer(code, &at, &state);
                match jump.to {
                    Destination::Unknown if jumps_by_table(code, &previous, &at) => return None,
                    _ if !goes_on(&jump) => {}
                    Destination::Here(target) => pending.push((target, state, at)),
                    _ => {
                        outcome.results.insert(Value::Unknown);
                    }
                }
                if flow(&at) == Flow::Branch {
                    pending.push((at.next_ip(), state, at));
                }
            }
            Flow::Next => pending.extend(
                state
                    .after(code, &at)
                    .into_iter()
                    .map(|next| (at.next_ip(), next, at)),
            ),
        }
    }
    Some(outcome)
}

fn transfer<'a>(code: &Disassembly<'a>, at: &Instruction, state: &State<'a>) -> Transfer<'a> {
    let to = match state.target(at) {
        Some(Value::Function(to)) => to,
        _ => code.destination(at),
    };
    Transfer {
        to,
        is_call: flow(at) == Flow::Call,
        arguments: ARGUMENTS.map(|register| state.value(register)),
    }
}

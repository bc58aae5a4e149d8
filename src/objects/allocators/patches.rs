//! Decides whether, and how, the stub can be put in front of each of a file's allocator functions.

use super::calls::Calls;
use super::names::Found;
use super::signature::{Role, Signature};
use crate::arch::{self, Needs, Neighbours, Prologue};
use anyhow::{Result, ensure};

/// Addresses are the file's own.
pub struct Patch {
    pub name: String,
    pub entry: u64,
    pub signature: Signature,
    pub prologue: Prologue,
    /// It may jump to a function that is patched too.
    pub tail_calls: bool,
    pub named_by_user: bool,
    /// No program may rely on what is in the blocks that it returns.
    pub is_uninitialised: bool,
}

/// It goes by the standard names, since another function may fill in its block.
fn is_uninitialised(function: &Found) -> bool {
    const ENDINGS: [&str; 6] = [
        "malloc",
        "valloc",
        "memalign",
        "aligned_alloc",
        "tc_new",
        "tc_newarray",
    ];
    let name = &function.name;
    let is_operator_new = name.starts_with("_Znwm") || name.starts_with("_Znam");
    !function.named_by_user && (is_operator_new || ENDINGS.iter().any(|it| name.ends_with(it)))
}

impl Patch {
    /// None if the function is better left alone, because the stub sees its calls in another.
    pub(super) fn new(
        function: &Found,
        calls: &Calls<'_>,
        neighbours: &mut Neighbours,
    ) -> Result<Option<Self>> {
        let Calls { code, file } = calls;
        let &Found {
            address: entry,
            mut signature,
            named_by_user,
            ..
        } = function;
        let body = code.body(entry);
        // The stub's frame would come between such a function and its arguments. One that is known
        // by name is seldom used, so each of its calls is only counted as a loss.
        let rule_at = |address| file.rules.rule_at(address);
        if signature.role.allocates() && arch::takes_stack_arguments(&body, rule_at) {
            ensure!(!named_by_user, "it takes arguments on the stack");
            signature.role = Role::Unreadable;
        }
        let allocates = signature.role.allocates();
        let arguments = [signature.size, signature.count, signature.pointer]
            .into_iter()
            .flatten();
        let needs = Needs {
            arguments: arguments
                .map(|argument| arch::ARGUMENTS[usize::from(argument)])
                .collect(),
            has_no_others: ["malloc", "calloc", "realloc", "free"].contains(&&*function.name)
                && !named_by_user,
            only_effects: matches!(signature.role, Role::Allocate | Role::AllocateInto)
                && !named_by_user,
            // As reallocarray, which multiplies and jumps to realloc.
            can_do_without: allocates
                && signature.count.is_some()
                && body.hands_over
                && !calls.serves_itself(entry),
        };
        let prologue = match arch::prologue(code, &body, &needs, neighbours) {
            Err(_) if needs.can_do_without => return Ok(None),
            prologue => prologue?,
        };
        // An operator new's jump through a pointer is to a hook or to its own slow path.
        let is_operator_new = signature.may_throw && !named_by_user;
        let hands_over = if is_operator_new {
            body.hands_over
        } else {
            code.may_hand_over(&body)
        };
        let tail_calls = allocates && (hands_over || arch::loops_to_entry(&body));
        Ok(Some(Self {
            name: function.name.clone(),
            entry,
            signature,
            prologue,
            tail_calls,
            named_by_user,
            is_uninitialised: is_uninitialised(function),
        }))
    }
}

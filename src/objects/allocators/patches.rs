//! Decides whether, and how, the stub can be put in front of each of a file's allocator functions.

use super::names::Found;
use super::signature::Signature;
use crate::arch::{self, Body, Destination, Disassembly, Prologue};
use crate::objects::elf::Image;
use crate::objects::unwind::Rules;
use anyhow::{Result, ensure};

/// An exception cannot pass the stub's frame, so it matters whether one can come out of a function.
#[derive(Clone, Copy, PartialEq)]
pub enum Throws {
    Never,
    /// The function at this address does the same without throwing, and is tried first.
    HasTwin(u64),
    /// It is safe only in a process where nothing catches exceptions.
    Maybe,
}

/// Addresses are the file's own.
pub struct Patch {
    pub name: String,
    pub entry: u64,
    pub signature: Signature,
    pub prologue: Prologue,
    /// It may jump to a function that is patched too.
    pub tail_calls: bool,
    pub throws: Throws,
}

/// The name of the function that does the same and returns null on failure.
fn twin_name(name: &str) -> String {
    let rename = |old, new| name.replacen(old, new, 1);
    match name {
        "mi_new_n" => "mi_mallocn".into(),
        "mi_new_realloc" => "mi_realloc".into(),
        "mi_new_reallocn" => "mi_reallocn".into(),
        "mi_heap_alloc_new" => "mi_heap_malloc".into(),
        "mi_heap_alloc_new_n" => "mi_heap_mallocn".into(),
        "mi_theap_alloc_new_n" => "mi_theap_calloc".into(),
        _ if name.starts_with("__size_returning_new") => {
            rename("__size_returning_new", "tcmalloc_size_returning_operator_new") + "_nothrow"
        }
        // The nothrow form with a hint of hot or cold takes it in another register, so the twin is the one without.
        _ if name.starts_with("_Z") && name.contains("hot_cold_t") => {
            let plain = name.trim_end_matches("12__hot_cold_t").trim_end_matches("N8tcmalloc10hot_cold_tE");
            format!("{plain}RKSt9nothrow_t")
        }
        _ if name.starts_with("_Z") => format!("{name}RKSt9nothrow_t"),
        _ => format!("{name}_nothrow"),
    }
}

pub(super) struct Patcher<'a> {
    pub code: &'a Disassembly<'a>,
    pub image: &'a Image,
    pub rules: &'a Rules,
    /// Every allocator function of the file, and then the bodies of those.
    pub found: &'a [Found],
    pub bodies: Vec<Body>,
}

impl Patcher<'_> {
    pub fn patch(&self, function: &Found) -> Result<Patch> {
        let (body, signature) = (self.code.body(function.address), function.signature);
        let prologue = arch::prologue(self.code, &body, &self.bodies)?;
        let page = procfs::page_size();
        // A write to two pages can be cut in two by the writer's death.
        ensure!(prologue.address % page <= page - arch::JUMP_BYTES as u64, "it begins at the very end of a page");

        let is_release = !signature.role.allocates();
        let throws = if signature.may_throw && !is_release { self.throws(function) } else { Throws::Never };
        let may_throw = throws != Throws::Never;
        ensure!(!(may_throw && prologue.calls), "it begins with a call that may throw");
        if function.named_by_user && !is_release {
            let rule_at = |address| self.rules.rule_at(address);
            ensure!(!arch::takes_stack_arguments(&body, rule_at), "it takes arguments on the stack");
        }
        // An operator new's jump through a pointer is to a hook or to its own slow path.
        let hands_over = if may_throw { body.hands_over } else { body.may_tail_call() };
        let tail_calls = !is_release && (hands_over || arch::loops_to_entry(&body));
        Ok(Patch { name: function.name.clone(), entry: function.address, signature, prologue, tail_calls, throws })
    }

    fn names_at(&self, address: u64) -> impl Iterator<Item = &str> {
        let symbols = self.image.symbols.iter().filter(move |symbol| symbol.address == address);
        symbols.filter_map(|symbol| str::from_utf8(symbol.name).ok())
    }

    fn throws(&self, function: &Found) -> Throws {
        if self.names_at(function.address).any(|name| name.contains("nothrow")) {
            return Throws::Never;
        }
        for name in self.names_at(function.address).map(twin_name) {
            let Some(twin) = self.image.symbols.iter().find(|symbol| symbol.name == name.as_bytes()) else { continue };
            // A twin that only calls the function and catches would bring the call straight back to the stub.
            if !self.code.body_calls(
                twin.address,
                function.address,
                &self.names_at(function.address).collect::<Vec<_>>(),
            ) {
                return Throws::HasTwin(twin.address);
            }
        }
        let is_c_function =
            |name: &str| !["_Z", "_R", "__cxa_", "_Unwind_"].iter().any(|start| name.starts_with(start));
        let is_harmless = |callee: Destination<'_>| match callee {
            Destination::Foreign(name) | Destination::AllocatorNamed(name) => is_c_function(name),
            Destination::Allocator(address) => {
                address == function.address
                    || self.found.iter().any(|it| it.address == address && !it.signature.may_throw)
            }
            Destination::Here(_) | Destination::Unknown => false,
        };
        if arch::calls_only(self.code, function.address, is_harmless) { Throws::Never } else { Throws::Maybe }
    }
}

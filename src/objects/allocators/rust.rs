//! Finds a Rust program's global allocator.
//!
//! The compiler makes four functions, `__rust_alloc` and its kin, which call the methods of the
//! `GlobalAlloc`. Here they are the *shims*. Most hand each request on to `malloc` or the like, and
//! need no probe. With an allocator that is written in Rust, the optimiser decides what is left to
//! probe: it can inline the methods into the shims, the shims into their callers, or both.

use super::calls::Calls;
use super::discovery::{Discovery, Gap};
use super::file::File;
use super::names::{Found, named};
use super::signature::{Role, Signature};
use crate::arch::{Destination, Reference, Value, follow_paths, references};
use crate::objects::elf::Symbols;
use crate::objects::symbols::demangle;
use foldhash::HashSet;
use std::sync::Arc;

/// Each method and its shim's signature. They may not unwind.
const METHODS: [(&str, &str); 4] = [
    ("alloc", "alloc(size)"),
    ("dealloc", "free(ptr)"),
    ("alloc_zeroed", "alloc(size)"),
    ("realloc", "realloc(ptr,_,_,size)"),
];
/// How many functions are taken for the allocator's own.
const MOST_FUNCTIONS: usize = 2000;

struct Shim {
    method: &'static str,
    function: Found,
}

fn shims(symbols: &Symbols) -> Vec<Shim> {
    let mut shims = Vec::new();
    for (raw, symbol) in named(symbols).filter(|(name, _)| name.contains("__rust_")) {
        let name = demangle(raw.as_bytes());
        let own = name.trim_start_matches("__rustc::").strip_prefix("__rust_");
        if let Some(&(method, row)) = METHODS.iter().find(|(method, _)| own == Some(method))
            && let Some(signature) = Signature::of_row(row)
        {
            shims.push(Shim {
                method,
                function: Found::new(&name, symbol, signature),
            });
        }
    }
    shims
}

/// The copies of the function by which a `Vec` grows. Nearly every Rust program has some, however
/// it was optimised.
fn vec_growers(symbols: &Symbols) -> Vec<u64> {
    let is_grower = |name: &str| name.contains("5alloc7raw_vec") && name.contains("11finish_grow");
    named(symbols)
        .filter(|(name, _)| is_grower(name))
        .map(|(_, symbol)| symbol.address)
        .take(32)
        .collect()
}

pub fn is_rust(symbols: &Symbols) -> bool {
    named(symbols).any(|(name, _)| name.ends_with("__rust_alloc"))
        || !vec_growers(symbols).is_empty()
}

pub fn add_global_allocator(file: &File<'_>, discovery: &mut Discovery) {
    let shims = shims(&file.image.symbols);
    let known = file.with(&discovery.found);
    let calls = Calls::new(&known);
    let has = |method| shims.iter().find(|shim| shim.method == method);
    let is_inlined = match has("alloc") {
        Some(shim) if !calls.serves_itself(shim.function.address) => return,
        Some(_) => add_functions(&calls, &shims, discovery) || has("dealloc").is_none(),
        None => {
            // Some may be for another allocator than the global one, as the standard library uses
            // `System` itself.
            let growers = vec_growers(&file.image.symbols);
            2 * growers
                .iter()
                .filter(|&&entry| calls.reaches_allocator(entry))
                .count()
                < growers.len()
        }
    };
    if is_inlined {
        discovery.gaps.push(Gap {
            what: "the Rust global allocator".into(),
            advice: "it seems to be inlined into its callers, where no probe sees it; mark the \
                 methods of its GlobalAlloc #[inline(never)] and build without LTO, or trace a \
                 debug build"
                .into(),
        });
    }
}

/// Returns whether there may be copies of them that are not probed.
fn add_functions(calls: &Calls<'_>, shims: &[Shim], discovery: &mut Discovery) -> bool {
    let mut without_method = Vec::new();
    for shim in shims {
        match method_of(calls, shim) {
            Some(method) => discovery.found.push(method),
            None => without_method.push(&shim.function),
        }
    }
    let with_methods = calls.file.with(&discovery.found);
    let calls = Calls::new(&with_methods);
    let mut all_traces = HashSet::default();
    let mut is_inlined = false;
    for shim in without_method {
        let role = shim.signature.role;
        // The default `realloc` and `alloc_zeroed` only call the other methods.
        if role.allocates() && !calls.serves_itself(shim.address) {
            continue;
        }
        let traces = traces_of(&calls, shim.address);
        is_inlined |= traces.is_empty();
        // A `dealloc` that does nothing is never called, and may share its code with any other
        // empty function.
        if role == Role::Release && traces.is_empty() {
            continue;
        }
        all_traces.extend(traces);
        let mut function = shim.clone();
        if !keeps_its_arguments(&calls, shim) {
            function.signature = Signature {
                role: Role::Unreadable,
                size: None,
                pointer: None,
                ..shim.signature
            };
        }
        discovery.found.push(function);
    }
    is_inlined || (!all_traces.is_empty() && are_found_elsewhere(&calls, &all_traces, shims))
}

fn name_at(calls: &Calls<'_>, address: u64) -> Option<Arc<str>> {
    calls
        .file
        .image
        .symbols
        .find(address)
        .filter(|it| it.address == address)
        .map(|it| demangle(it.name))
}

/// The method that the shim calls. Callers that have the shim inlined call it too, so it is the one
/// to probe. The optimiser drops and reorders a method's arguments, so their places are read from
/// the shim's call.
fn method_of(calls: &Calls<'_>, shim: &Shim) -> Option<Found> {
    let mut methods = Vec::new();
    let ending = format!("GlobalAlloc>::{}", shim.method);
    let outcome = follow_paths(&calls.code, shim.function.address, |transfer| {
        let Destination::Here(address) = transfer.to else {
            return true;
        };
        let Some(name) = name_at(calls, address).filter(|name| name.ends_with(&ending)) else {
            return true;
        };
        methods.push((name, address, transfer.arguments));
        false
    })?;
    let ([(name, address, arguments)], true) = (&methods[..], outcome.results.is_empty()) else {
        return None;
    };
    // A stale copy can only be in a register beyond the last argument, so the first place is the
    // real one.
    let place = |argument: Option<u8>| match argument {
        Some(index) => arguments
            .iter()
            .position(|&it| it == Value::Argument(index))
            .map(|place| Some(place as u8)),
        None => Some(None),
    };
    let of_shim = shim.function.signature;
    let signature = Signature {
        size: place(of_shim.size)?,
        pointer: place(of_shim.pointer)?,
        ..of_shim
    };
    Some(Found {
        name: name.to_string(),
        address: *address,
        signature,
        ..shim.function.clone()
    })
}

/// Link-time optimisation drops an argument that is unused, and `realloc`'s new size then comes in
/// another register.
fn keeps_its_arguments(calls: &Calls<'_>, shim: &Found) -> bool {
    let (Role::Resize, Some(size)) = (shim.signature.role, shim.signature.size) else {
        return true;
    };
    follow_paths(&calls.code, shim.address, |_| true)
        .is_none_or(|outcome| outcome.reads[usize::from(size)])
}

fn references_of(calls: &Calls<'_>, entry: u64) -> Vec<Reference> {
    calls
        .file
        .rules
        .function_at(entry)
        .map(|function| references(&calls.code, function))
        .unwrap_or_default()
}

/// Whether the function is one that any code may call.
fn is_common(calls: &Calls<'_>, entry: u64) -> bool {
    let is_standard = |name: Arc<str>| {
        let path = name.trim_start_matches('<');
        ["core::", "std::", "alloc::"]
            .iter()
            .any(|start| path.starts_with(start))
            && !name.contains("GlobalAlloc")
    };
    name_at(calls, entry).is_some_and(is_standard) || calls.never_returns(entry)
}

/// What an inlined copy of the shim would have to refer to as well: the allocator's variables and
/// inner functions.
fn traces_of(calls: &Calls<'_>, shim: u64) -> Vec<Reference> {
    let is_trace = |reference: &Reference| match *reference {
        Reference::Data(address) => calls.file.slots.is_variable(address),
        Reference::Function(entry) => {
            calls
                .file
                .signature_of(Destination::Allocator(entry))
                .is_none()
                && !is_common(calls, entry)
        }
    };
    references_of(calls, shim)
        .into_iter()
        .filter(is_trace)
        .collect()
}

/// Whether any function that the shims do not lead to has one of the traces.
fn are_found_elsewhere(calls: &Calls<'_>, traces: &HashSet<Reference>, shims: &[Shim]) -> bool {
    let mut pending: Vec<u64> = shims.iter().map(|shim| shim.function.address).collect();
    let mut own = HashSet::default();
    while let Some(entry) = pending.pop()
        && own.len() < MOST_FUNCTIONS
    {
        if !own.insert(entry) {
            continue;
        }
        for reference in references_of(calls, entry) {
            if let Reference::Function(callee) = reference
                && !is_common(calls, callee)
            {
                pending.push(callee);
            }
        }
    }
    let mut others = calls
        .file
        .rules
        .functions()
        .iter()
        .filter(|function| !own.contains(&function.start));
    others.any(|function| {
        references(&calls.code, function.clone())
            .iter()
            .any(|it| traces.contains(it))
    })
}

//! Turns a file's allocator functions into probes. Needs no privileges and no process.

use super::catalog::{Catalog, Found, Signature, family};
use crate::arch::{self, Body, Destination, Disassembly, Neighbours};
use crate::bpf::types::{role as Role, rule_kind, site, site_register};
use crate::elf::Image;
use crate::unwind::Rules;
use anyhow::Result;
use foldhash::HashMap;
use rangemap::RangeMap;
use std::collections::BTreeMap;
use std::ops::Range;

const NO_REGISTER: u8 = site_register::NO_REGISTER.0 as u8;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Only the requests matter.
    Calls,
    /// Results and releases too.
    Blocks,
    /// And how much of each block the program may use.
    Pointers,
}

pub struct Policy {
    pub catalog: Catalog,
    pub purpose: Purpose,
    pub return_probes: bool,
    /// Time the probes first, for the overhead brake.
    pub measure_costs: bool,
}

pub struct Probe {
    pub function: String,
    /// In the file.
    pub offset: u64,
    pub site: site,
    pub emulated: bool,
    pub with_return: bool,
}

impl std::fmt::Display for Probe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = match Role(self.site.role.into()) {
            Role::ROLE_EXIT | Role::ROLE_ESCAPE => "exit",
            _ if self.with_return => "entry and return",
            _ => "entry",
        };
        write!(
            f,
            "{} {kind} at {:#x}, {}",
            self.function,
            self.offset,
            if self.emulated { "emulated" } else { "stepped" }
        )
    }
}

#[derive(Default)]
pub struct Plan {
    /// In the order of attaching: no block is recorded before its release can be.
    pub probes: Vec<Probe>,
    pub marks: RangeMap<u64, u8>,
    pub entries: Vec<u64>,
    /// Its rank and name, if the file has an allocator and does not just pass requests on.
    pub allocator: Option<(usize, &'static str)>,
    /// The user's own functions that the file defines.
    pub own: Vec<String>,
    /// Functions whose result cannot be seen safely.
    pub unsafe_functions: Vec<String>,
}

struct File<'a> {
    image: &'a Image,
    rules: &'a Rules,
    catalog: &'a Catalog,
    imports: HashMap<u64, String>,
    functions: HashMap<u64, Signature>,
}

impl Neighbours for File<'_> {
    fn import(&self, slot: u64) -> Option<&str> {
        self.imports.get(&slot).map(String::as_str)
    }

    fn definition(&self, name: &str) -> Option<u64> {
        // The string functions are resolvers, whose own code never runs on a call.
        let symbol = self.image.symbols.iter().find(|symbol| symbol.name == name.as_bytes());
        symbol.filter(|_| !name.starts_with("mem")).map(|symbol| symbol.address)
    }

    fn is_allocator_name(&self, name: &str) -> bool {
        self.catalog.signature(name).is_some_and(|signature| signature.role != Role::ROLE_MEASURE)
    }

    fn is_allocator(&self, address: u64) -> bool {
        self.functions.get(&address).is_some_and(|signature| signature.role != Role::ROLE_MEASURE)
    }

    fn function_at(&self, address: u64) -> Option<Range<u64>> {
        self.rules.function_at(address)
    }
}

impl Plan {
    pub fn new(image: &Image, rules: &Rules, policy: &Policy) -> Result<Self> {
        let (mut plan, mut found) = (Self::default(), policy.catalog.find(&image.symbols));
        found.retain(|function| image.offset_of(function.address).is_some());
        if found.is_empty() {
            return Ok(plan);
        }
        let functions = found.iter().map(|function| (function.address, function.signature)).collect();
        let file = File { image, rules, catalog: &policy.catalog, imports: image.imports()?, functions };
        let code = Disassembly::new(image, &file);

        let mut exits = BTreeMap::new();
        for function in &found {
            plan.own.extend(function.named_by_user.then(|| function.name.clone()));
            if is_wanted(function.signature.role, policy.purpose) && !is_thunk(&code, &file, function) {
                plan.add(&code, image, function, policy, &mut exits);
            }
        }
        for (exit, function) in exits {
            let role = if exit.result.is_some() { Role::ROLE_EXIT } else { Role::ROLE_ESCAPE };
            let (pointer, stack_distance, when) = (exit.result.unwrap_or(NO_REGISTER), exit.stack_distance, exit.when);
            let site = site { role: role.0 as u8, pointer, stack_distance, when, ..site::default() };
            let probe = |offset| Probe { function, offset, site, emulated: exit.emulated, with_return: false };
            plan.probes.extend(image.offset_of(exit.address).map(probe));
        }
        plan.probes.sort_by_key(|probe| probe.site.role);
        Ok(plan)
    }

    fn add(
        &mut self,
        code: &Disassembly<'_>,
        image: &Image,
        function: &Found,
        policy: &Policy,
        exits: &mut BTreeMap<arch::Exit, String>,
    ) {
        let (signature, body) = (function.signature, code.body(function.address));
        let allocates = ![Role::ROLE_RELEASE, Role::ROLE_MEASURE].contains(&signature.role);
        let forwards = signature.may_throw
            && signature.role == Role::ROLE_ALLOCATE
            && !function.named_by_user
            && code.only_forwards(function.address);
        self.mark(&body, if forwards { rule_kind::MARK_FORWARDER } else { rule_kind::MARK_ALLOCATOR });
        if allocates && !forwards && self.allocator.is_none() {
            self.allocator = Some(family(&image.symbols).unwrap_or((0, "an allocator")));
        }

        let needs_result = policy.purpose != Purpose::Calls && signature.role != Role::ROLE_RELEASE && !forwards;
        let with_return = needs_result && policy.return_probes && !signature.may_throw;
        if needs_result && !with_return {
            let own = arch::exits(code, &body);
            if allocates && !body.hands_over && own.iter().all(|exit| exit.result.is_none()) && !own.is_empty() {
                self.unsafe_functions.push(function.name.clone());
            }
            exits.extend(own.into_iter().map(|exit| (exit, function.name.clone())));
        }

        let pointer = signature.pointer.filter(|_| policy.purpose != Purpose::Calls);
        let needed: Vec<u8> = [signature.size, signature.count, pointer].into_iter().flatten().collect();
        let spot = arch::entry_spot(code, &body, &needed, with_return);
        let register =
            |index: Option<u8>| index.and_then(|index| spot.arguments[usize::from(index)]).unwrap_or(NO_REGISTER);
        let site = site {
            role: if forwards { Role::ROLE_FORWARD } else { signature.role }.0 as u8,
            size: register(signature.size),
            count: register(signature.count),
            pointer: register(pointer),
            tail_calls: body.may_tail_call().into(),
            entry_distance: (spot.address - function.address) as u8,
            stack_distance: spot.stack_distance,
            ..site::default()
        };
        let probe =
            |offset| Probe { function: function.name.clone(), offset, site, emulated: spot.emulated, with_return };
        self.probes.extend(image.offset_of(spot.address).map(probe));
        self.entries.push(function.address);
    }

    fn mark(&mut self, body: &Body, mark: rule_kind) {
        for range in body.ranges() {
            if self.marks.get(&range.start) != Some(&(rule_kind::MARK_ALLOCATOR.0 as u8)) {
                self.marks.insert(range, mark.0 as u8);
            }
        }
    }
}

fn is_wanted(role: Role, purpose: Purpose) -> bool {
    match role {
        Role::ROLE_MEASURE => purpose == Purpose::Pointers,
        Role::ROLE_RELEASE | Role::ROLE_RESIZE_IN_PLACE => purpose != Purpose::Calls,
        _ => true,
    }
}

/// A function that only jumps to another of the same kind needs no probe of its own.
fn is_thunk(code: &Disassembly<'_>, file: &File<'_>, function: &Found) -> bool {
    let target = match code.thunk_to(function.address) {
        Some(Destination::Allocator(address)) if address != function.address => file.functions.get(&address).copied(),
        Some(Destination::AllocatorNamed(name)) if name != function.name => file.catalog.signature(name),
        _ => None,
    };
    target.is_some_and(|target| Signature { may_throw: function.signature.may_throw, ..target } == function.signature)
}

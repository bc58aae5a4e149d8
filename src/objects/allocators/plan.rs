//! Turns a file's allocator functions into probes. Needs no privileges and no process.

use super::calls::Calls;
use super::discover::discover;
use super::discovery::{Discovery, Gap};
use super::file::File;
use super::names::{Catalog, Found};
use super::patches::Patch;
use super::rust::is_rust;
use super::signature::{Role, Signature, Sizing};
use crate::arch::{self, Body, Destination, Disassembly, Neighbours};
use crate::objects::elf::{Image, Slots, Symbols};
use crate::objects::unwind::{BorrowedFrame, Mark, Rules};
use anyhow::Result;
use rangemap::RangeMap;
use std::collections::BTreeMap;
use std::path::PathBuf;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Only the requests matter.
    Calls,
    /// Results and releases too.
    Blocks,
    /// And how much of each block the program may use.
    Pointers,
}

/// How calls are to be seen.
#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    /// At the entries and exits of the functions.
    Probes,
    Stub,
    Either,
}

/// What one plan is for.
#[derive(Clone, Copy)]
struct Aim {
    purpose: Purpose,
    method: Method,
}

pub struct Policy {
    pub catalog: Catalog,
    pub purpose: Purpose,
    pub method: Method,
    /// Where else to look for the debug file of a stripped one.
    pub debug_dirs: Vec<PathBuf>,
}

impl Policy {
    /// Whether a file with these symbols may have anything to probe.
    pub fn has_work_in(&self, symbols: &Symbols) -> bool {
        !self.catalog.find(symbols).is_empty() || is_rust(symbols)
    }

    /// Whether its debug file can show an allocator that its own symbols do not. The C library's
    /// cannot.
    pub fn needs_debug_file(&self, symbols: &Symbols) -> bool {
        symbols.is_stripped && (!self.catalog.own.is_empty() || !self.catalog.is_c_library(symbols))
    }
}

/// What passing a probe means.
#[derive(Clone, Copy, PartialEq)]
pub enum SiteRole {
    /// A function is entered.
    Entry(Role),
    /// An operator new is entered that only hands the request on.
    Forward,
    /// A function is about to return, with its result in the site's `pointer`.
    Exit,
    /// It jumps to code whose return is not probed.
    Escape,
}

/// How to read a call at a probed instruction.
#[derive(Clone, Copy)]
pub struct Site {
    pub role: SiteRole,
    pub sizing: Sizing,
    /// These three are DWARF register numbers.
    pub size: Option<u8>,
    pub count: Option<u8>,
    pub pointer: Option<u8>,
    /// It may jump to another allocator function.
    pub tail_calls: bool,
    /// From the function's first instruction.
    pub entry_distance: u8,
    /// From the stack pointer up to the return address.
    pub stack_distance: u16,
    /// For an exit: a bit for each state of the flags in which this is the way out.
    pub when: u32,
}

impl SiteRole {
    /// No block may be recorded before its release, or its function's exit, can be.
    fn order_of_attaching(self) -> (u8, Option<Role>) {
        match self {
            Self::Entry(role) if role.releases() => (0, None),
            Self::Exit | Self::Escape => (1, None),
            Self::Entry(role) => (2, Some(role)),
            Self::Forward => (3, None),
        }
    }
}

pub struct Probe {
    pub function: String,
    /// In the file.
    pub offset: u64,
    pub site: Site,
    pub emulated: bool,
}

impl std::fmt::Display for Probe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = match self.site.role {
            SiteRole::Exit | SiteRole::Escape => "exit",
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
    /// In the order of attaching.
    pub probes: Vec<Probe>,
    /// For the stub: the functions to patch, and why any that has to be cannot.
    pub patches: Vec<Patch>,
    pub unpatchable: Vec<String>,
    /// The frame that the file can lend to a stub.
    pub frame: Option<BorrowedFrame>,
    pub marks: RangeMap<u64, Mark>,
    pub entries: Vec<u64>,
    /// Its rank and name, if the file has an allocator and does not just pass requests on.
    pub allocator: Option<(usize, &'static str)>,
    /// The user's own functions that the file defines.
    pub own: Vec<String>,
    /// Functions whose result cannot be read.
    pub unsafe_functions: Vec<String>,
    /// The functions that need no probe, because they call one that has.
    pub passed_on: Vec<String>,
    pub gaps: Vec<Gap>,
    /// Why one of the user's names cannot be used.
    pub ambiguity: Option<String>,
}

impl Plan {
    /// For a file that cannot be searched for allocators.
    pub fn of_unreadable(cause: &anyhow::Error) -> Self {
        let gap = Gap {
            what: "any allocator".into(),
            advice: format!("the file cannot be read: {cause:#}"),
        };
        Self {
            gaps: vec![gap],
            ..Self::default()
        }
    }

    pub fn new(image: &Image, rules: &Rules, policy: &Policy) -> Result<Self> {
        let plan = |purpose, method| Self::of(image, rules, policy, Aim { purpose, method });
        // Both tools plan the same stub, so that either can use what the other has left.
        match (policy.purpose, policy.method) {
            (Purpose::Calls, Method::Stub) => plan(Purpose::Blocks, Method::Stub),
            (Purpose::Calls, Method::Either) => Ok(Self {
                probes: plan(Purpose::Calls, Method::Probes)?.probes,
                ..plan(Purpose::Blocks, Method::Stub)?
            }),
            (purpose, method) => plan(purpose, method),
        }
    }

    fn of(image: &Image, rules: &Rules, policy: &Policy, aim: Aim) -> Result<Self> {
        let mut plan = Self::default();
        let mut named = policy.catalog.find(&image.symbols);
        named.retain(|function| image.offset_of(function.address).is_some());
        // Whatever is called under the stub's frame is called for the allocator.
        if image
            .symbols
            .iter()
            .any(|symbol| symbol.name == b"memtap_intercept")
        {
            plan.marks.extend(
                image
                    .code
                    .iter()
                    .map(|code| (code.clone(), Mark::Allocator)),
            );
        }
        if named.is_empty() && !is_rust(&image.symbols) {
            return Ok(plan);
        }
        plan.own = named
            .iter()
            .filter(|function| function.named_by_user)
            .map(|it| it.name.clone())
            .collect();
        plan.ambiguity = policy.catalog.ambiguity(&image.symbols);
        let slots = Slots::of(image)?;
        let file = File::new(image, rules, &slots, &policy.catalog);
        let Discovery {
            found,
            passed_on,
            gaps,
        } = discover(&file, named);
        plan.passed_on = passed_on;
        plan.gaps = gaps;
        let file = file.with(&found);
        let code = Disassembly::new(&file);

        let mut exits = BTreeMap::new();
        for function in found
            .iter()
            .filter(|function| is_wanted(function.signature.role, aim.purpose))
        {
            if is_thunk(&code, &file, function) {
                plan.passed_on.push(function.name.clone());
            } else {
                plan.add(&code, image, function, policy, aim, &mut exits);
            }
        }
        for (exit, function) in exits {
            let site = Site {
                role: if exit.result.is_some() {
                    SiteRole::Exit
                } else {
                    SiteRole::Escape
                },
                sizing: Sizing::Bytes,
                size: None,
                count: None,
                pointer: exit.result,
                tail_calls: false,
                entry_distance: 0,
                stack_distance: exit.stack_distance,
                when: exit.when,
            };
            let probe = |offset| Probe {
                function,
                offset,
                site,
                emulated: exit.emulated,
            };
            plan.probes.extend(image.offset_of(exit.address).map(probe));
        }
        plan.probes
            .sort_by_key(|probe| probe.site.role.order_of_attaching());
        if aim.method != Method::Probes {
            plan.add_patches(&Calls { file: &file, code }, &found);
            plan.add_frame(image);
        }
        Ok(plan)
    }

    /// The stub goes where a probe would, but for an operator new that only hands the request on.
    fn add_patches(&mut self, calls: &Calls<'_>, found: &[Found]) {
        let mut neighbours = Neighbours::new(
            found
                .iter()
                .map(|function| calls.code.body(function.address))
                .collect(),
        );
        // Few traces patch these. They come last, so that the others get the same padding in all.
        let (measuring, others): (Vec<_>, Vec<_>) = found
            .iter()
            .partition(|function| function.signature.role == Role::Measure);
        for function in others.into_iter().chain(measuring) {
            let is_entry = |probe: &Probe| {
                probe.function == function.name && matches!(probe.site.role, SiteRole::Entry(_))
            };
            if !self.entries.contains(&function.address) || !self.probes.iter().any(is_entry) {
                continue;
            }
            match Patch::new(function, calls, &mut neighbours) {
                Ok(patch) => self.patches.extend(patch),
                Err(cause) => self.unpatchable.push(format!(
                    "{} cannot be patched, because {cause}",
                    function.name
                )),
            }
        }
    }

    fn add_frame(&mut self, image: &Image) {
        self.frame = BorrowedFrame::find(image, |function| !self.marks.overlaps(function));
        // Only the stub ever makes that a return address, so what is called under it is called for
        // the allocator.
        if let Some(BorrowedFrame { return_address, .. }) = self.frame {
            self.marks
                .insert(return_address - 1..return_address, Mark::Allocator);
        }
    }

    fn add(
        &mut self,
        code: &Disassembly<'_>,
        image: &Image,
        function: &Found,
        policy: &Policy,
        aim: Aim,
        exits: &mut BTreeMap<arch::Exit, String>,
    ) {
        let signature = function.signature;
        let body = code.body(function.address);
        let allocates = signature.role.allocates();
        let forwards = signature.may_throw
            && signature.role == Role::Allocate
            && !function.named_by_user
            && code.only_forwards(function.address);
        // The calls that these two make are all that can be seen of their work.
        if !matches!(signature.role, Role::Unreadable | Role::ReleaseAll) {
            self.mark(
                &body,
                if forwards {
                    Mark::Forwarder
                } else {
                    Mark::Allocator
                },
            );
        }
        if allocates && !forwards && self.allocator.is_none() {
            self.allocator = Some(
                policy
                    .catalog
                    .family(&image.symbols)
                    .unwrap_or((0, "an allocator")),
            );
        }

        let needs_result = aim.purpose != Purpose::Calls
            && (allocates || signature.role == Role::Measure)
            && !forwards;
        if needs_result && aim.method != Method::Stub {
            let stores_result = matches!(signature.role, Role::AllocateInto | Role::ResizeInto);
            let reads_memory = stores_result || signature.sizing == Sizing::String;
            let own = arch::exits(
                code,
                &code.body_with_handlers(function.address),
                reads_memory,
            );
            // A standard function that always jumps through a pointer is a wrapper around another
            // that is probed.
            let always_escapes =
                !body.hands_over && !own.is_empty() && own.iter().all(|exit| exit.result.is_none());
            if allocates && function.named_by_user && always_escapes {
                self.unsafe_functions.push(function.name.clone());
            }
            exits.extend(own.into_iter().map(|exit| (exit, function.name.clone())));
        }

        let needs_pointer = aim.purpose != Purpose::Calls || signature.sizing == Sizing::String;
        let pointer = signature.pointer.filter(|_| needs_pointer);
        let needed: Vec<u8> = [signature.size, signature.count, pointer]
            .into_iter()
            .flatten()
            .collect();
        let spot = arch::entry_spot(code, &body, &needed);
        let register = |index: Option<u8>| spot.arguments[usize::from(index?)];
        let site = Site {
            role: if forwards {
                SiteRole::Forward
            } else {
                SiteRole::Entry(signature.role)
            },
            sizing: signature.sizing,
            size: register(signature.size),
            count: register(signature.count),
            pointer: register(pointer),
            tail_calls: body.may_tail_call(),
            entry_distance: (spot.address - function.address) as u8,
            stack_distance: spot.stack_distance,
            when: 0,
        };
        let probe = |offset| Probe {
            function: function.name.clone(),
            offset,
            site,
            emulated: spot.emulated,
        };
        self.probes.extend(image.offset_of(spot.address).map(probe));
        self.entries.push(function.address);
    }

    fn mark(&mut self, body: &Body, mark: Mark) {
        for range in body.ranges() {
            if self.marks.get(&range.start) != Some(&Mark::Allocator) {
                self.marks.insert(range, mark);
            }
        }
    }
}

fn is_wanted(role: Role, purpose: Purpose) -> bool {
    match role {
        Role::Measure => purpose == Purpose::Pointers,
        Role::Release | Role::ReleaseChain | Role::ReleaseAll | Role::ResizeInPlace => {
            purpose != Purpose::Calls
        }
        _ => true,
    }
}

/// A function that only jumps to another of the same kind needs no probe of its own.
fn is_thunk(code: &Disassembly<'_>, file: &File<'_>, function: &Found) -> bool {
    let target = match code.thunk_to(function.address) {
        Some(Destination::Allocator(address)) if address == function.address => None,
        Some(Destination::AllocatorNamed(name)) if name == function.name => None,
        to => to.and_then(|to| file.signature_of(to)),
    };
    target.is_some_and(|target| {
        Signature {
            may_throw: function.signature.may_throw,
            ..target
        } == function.signature
    })
}

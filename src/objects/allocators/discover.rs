//! From the functions that a file has by name to those that are to be probed.

use super::calls::Calls;
use super::discovery::{Discovery, Gap};
use super::file::File;
use super::names::Found;
use super::rust;
use super::signature::Role;
use crate::arch::{Destination, Disassembly, Value, follow_paths};

const MOST_FUNCTIONS: usize = 512;

pub fn discover(file: &File<'_>, named: Vec<Found>) -> Discovery {
    let mut discovery = Discovery::default();
    let (resolvers, direct): (Vec<Found>, Vec<Found>) =
        named.into_iter().partition(|it| it.is_resolver);
    discovery.found = direct;
    for resolver in resolvers.iter().take(MOST_FUNCTIONS) {
        discovery.follow_resolver(file, resolver);
    }
    discovery.drop_aliases();
    discovery.drop_wrappers(file);
    // The user who names the functions of a Rust program's allocator knows best.
    if !discovery.found.iter().any(|it| it.named_by_user) {
        rust::add_global_allocator(file, &mut discovery);
        discovery.drop_aliases();
    }
    discovery
}

impl Discovery {
    /// Adds each function that an IFUNC may choose. Those that it does not choose are never called,
    /// and cost nothing.
    fn follow_resolver(&mut self, file: &File<'_>, resolver: &Found) {
        let results = follow_paths(&Disassembly::new(file), resolver.address, |_| true)
            .map(|outcome| outcome.results);
        let mut is_whole = results.as_ref().is_some_and(|results| !results.is_empty());
        for result in results.into_iter().flatten() {
            match result {
                Value::Function(Destination::Here(address)) => {
                    self.found.push(Found {
                        address,
                        is_resolver: false,
                        ..resolver.clone()
                    });
                }
                // It is probed in the file that defines it.
                Value::Function(Destination::AllocatorNamed(name)) if name != resolver.name => {}
                _ => is_whole = false,
            }
        }
        let role = resolver.signature.role;
        let user_has_named_it = self
            .found
            .iter()
            .any(|it| it.named_by_user && it.signature.role == role);
        if !is_whole && !user_has_named_it && role != Role::Measure {
            self.gaps.push(Gap {
                what: resolver.name.clone(),
                advice:
                    "it is an IFUNC, and its code does not show which function it chooses; name \
                     that function with --allocator"
                        .into(),
            });
        }
    }

    fn drop_aliases(&mut self) {
        // If any alias may throw, the function may.
        self.found.sort_by_key(|it| {
            (
                it.address,
                !it.named_by_user,
                !it.signature.may_throw,
                it.name.len(),
            )
        });
        self.found.dedup_by_key(|it| it.address);
        if self.found.len() > MOST_FUNCTIONS {
            self.found.truncate(MOST_FUNCTIONS);
            let advice = format!("only {MOST_FUNCTIONS} allocator functions of a file are probed");
            self.gaps.push(Gap {
                what: "part of the allocator".into(),
                advice,
            });
        }
    }

    fn drop_wrappers(&mut self, file: &File<'_>) {
        let file = file.with(&self.found);
        let calls = Calls::new(&file);
        let passes_on = |function: &mut Found| match function.signature.role {
            _ if !function.is_wrapper => false,
            // These also return without a block, and with something other than null, when they
            // fail.
            Role::Unreadable => calls.reaches_allocator(function.address),
            _ => !calls.serves_itself(function.address),
        };
        self.passed_on.extend(
            self.found
                .extract_if(.., passes_on)
                .map(|function| function.name),
        );
    }
}

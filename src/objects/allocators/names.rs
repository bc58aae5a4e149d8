//! Looks a file's symbols up in the catalog, and among the user's own functions.

use super::catalog::{self, Family, Rows};
use super::signature::{Function, Role, Signature};
use crate::objects::elf::{Symbol, Symbols};
use crate::objects::symbols::{demangle, demangle_bare};
use foldhash::{HashMap, HashSet};

/// An allocator function that a file defines.
#[derive(Clone)]
pub struct Found {
    pub name: String,
    pub address: u64,
    pub signature: Signature,
    /// If so, `name` is spelled as the user did.
    pub named_by_user: bool,
    /// It needs no probe if it hands its requests on.
    pub is_wrapper: bool,
    /// It is an IFUNC: `address` is that of the code which chooses the real function.
    pub is_resolver: bool,
}

impl Found {
    pub fn new(name: &str, symbol: Symbol<'_>, signature: Signature) -> Self {
        let Symbol {
            address,
            is_resolver,
            ..
        } = symbol;
        Self {
            name: name.into(),
            address,
            signature,
            named_by_user: false,
            is_wrapper: false,
            is_resolver,
        }
    }
}

type Table = HashMap<String, Signature>;

pub struct Catalog {
    families: Vec<Family>,
    plain: Table,
    exact: Table,
    wrappers: Table,
    overrides: Table,
    until_symbol: Vec<(&'static str, Table)>,
    pub own: Vec<Function>,
}

fn table(prefix: &str, rows: Rows) -> Table {
    let row = |&(row, names): &(&'static str, &'static str)| {
        let signature = Signature::of_row(row);
        // A unit test builds the whole catalog, and so finds a row that is mistyped.
        #[cfg(test)]
        assert!(signature.is_some(), "{row}");
        names
            .split(' ')
            .filter_map(move |name| Some((format!("{prefix}{name}"), signature?)))
    };
    rows.iter().flat_map(row).collect()
}

/// Every name that is made of one part from each list.
fn combinations(lists: &[&[&str]]) -> Vec<String> {
    let mut names = vec![String::new()];
    for parts in lists {
        names = names
            .iter()
            .flat_map(|start| parts.iter().map(move |part| format!("{start}{part}")))
            .collect();
    }
    names
}

fn without_token(name: &str) -> &str {
    let Some(rest) = name.strip_prefix(catalog::TOKEN_PREFIX) else {
        return name;
    };
    match rest.split_once('_') {
        Some((number, standard)) if number.parse::<u64>().is_ok() => standard,
        _ => rest,
    }
}

/// The symbols whose names are text, with those names.
pub fn named(symbols: &Symbols) -> impl Iterator<Item = (&str, Symbol<'_>)> {
    symbols
        .iter()
        .filter_map(|symbol| Some((str::from_utf8(symbol.name).ok()?, symbol)))
}

impl Catalog {
    /// The families are in the order in which they overrule one another.
    pub fn new(families: Vec<Family>, own: Vec<Function>) -> Self {
        let mut plain = table("", catalog::FUNCTIONS);
        let mut exact = table("", catalog::EXACT);
        let mut wrappers = table("", catalog::WRAPPERS);
        let mut until_symbol = Vec::new();
        for (row, lists) in catalog::FORMS {
            exact.extend(
                combinations(lists)
                    .into_iter()
                    .filter_map(|name| Some((name, Signature::of_row(row)?))),
            );
        }
        for family in &families {
            plain.extend(table("", family.functions));
            wrappers.extend(table("", family.wrappers));
            exact.extend(table("", family.exact));
            let (starts, rows) = family.exact_after;
            exact.extend(starts.iter().flat_map(|start| table(start, rows)));
            until_symbol.extend(
                family
                    .until_symbol
                    .map(|(symbol, rows)| (symbol, table("", rows))),
            );
        }
        let overrides = table("", catalog::OVERRIDES);
        Self {
            families,
            plain,
            exact,
            wrappers,
            overrides,
            until_symbol,
            own,
        }
    }

    fn prefixes(&self) -> impl Iterator<Item = &'static str> {
        self.families
            .iter()
            .flat_map(|family| family.prefixes)
            .copied()
    }

    /// The allocator's rank among those that a process may have at once, and its usual name.
    pub fn family(&self, symbols: &Symbols) -> Option<(usize, &'static str)> {
        let fits = |name: &str, pattern: &str| match (
            pattern.strip_prefix('*'),
            pattern.strip_suffix('*'),
        ) {
            (Some(end), _) => name.ends_with(end),
            (_, Some(start)) => name.starts_with(start),
            _ => name == pattern,
        };
        let rank_of = |name| {
            self.families
                .iter()
                .position(|family| family.symbols.iter().any(|it| fits(name, it)))
        };
        let rank = named(symbols).filter_map(|(name, _)| rank_of(name)).min()?;
        Some((rank, self.families[rank].name))
    }

    pub fn is_c_library(&self, symbols: &Symbols) -> bool {
        self.family(symbols)
            .is_some_and(|(rank, _)| self.families[rank].is_c_library)
    }

    /// For a name that is imported, so that nothing else is known of its file.
    pub fn signature(&self, name: &str) -> Option<Signature> {
        let own = self
            .own
            .iter()
            .find(|function| function.name == name)
            .map(|function| &function.signature);
        own.or_else(|| self.exact.get(name))
            .or_else(|| self.plain.get(name))
            .copied()
    }

    /// Whether an imported function hands out blocks that are probed in the file that defines it.
    pub fn allocates_elsewhere(&self, name: &str) -> bool {
        let prefixed = self
            .prefixes()
            .find_map(|prefix| self.plain.get(name.strip_prefix(prefix)?));
        let is_of_rust = catalog::RUST_IMPORTS.iter().any(|end| name.ends_with(end));
        is_of_rust || prefixed.is_some_and(|signature| signature.role.allocates())
    }

    /// Every name of every function, so an address can come more than once.
    pub fn find(&self, symbols: &Symbols) -> Vec<Found> {
        let (mut found, prefixes) = self.find_standard(symbols);
        if found.iter().any(|it| it.signature.role.allocates()) && !self.is_c_library(symbols) {
            found.extend(find_in(&self.overrides, symbols));
        }
        for (symbol, table) in &self.until_symbol {
            let functions = find_in(table, symbols);
            if !functions.is_empty() && !named(symbols).any(|(name, _)| name == *symbol) {
                found.extend(functions);
            }
        }
        // A file with only an operator new has no allocator for a wrapper to be part of.
        if found
            .iter()
            .any(|it| it.signature.role.allocates() && !it.signature.may_throw)
        {
            for (name, symbol) in named(symbols) {
                let signature = prefixes
                    .iter()
                    .find_map(|prefix| self.wrappers.get(name.strip_prefix(prefix)?));
                found.extend(signature.map(|&it| Found {
                    is_wrapper: true,
                    ..Found::new(name, symbol, it)
                }));
            }
        }
        for function in &self.own {
            let own = |symbol| Found {
                named_by_user: true,
                ..Found::new(&function.name, symbol, function.signature)
            };
            found.extend(symbols_called(&function.name, symbols).into_iter().map(own));
        }
        found
    }

    /// Also returns the prefixes that count.
    fn find_standard<'a>(&self, symbols: &'a Symbols) -> (Vec<Found>, HashSet<&'a str>) {
        let endings: Vec<&str> = self
            .families
            .iter()
            .flat_map(|it| it.names_after_any_prefix)
            .copied()
            .collect();
        let built_with = named(symbols)
            .filter_map(|(name, _)| endings.iter().find_map(|end| name.strip_suffix(end)));
        let mut prefixes: HashSet<&str> = built_with.take(16).collect();
        for prefix in self.prefixes() {
            prefixes.insert(prefix);
        }
        prefixes.insert("");

        let mut found: Vec<(&str, Found)> = Vec::new();
        for (name, symbol) in named(symbols) {
            let standard = without_token(name);
            let exact = self.exact.get(standard).map(|signature| ("", signature));
            let prefixed = || {
                prefixes.iter().find_map(|&prefix| {
                    Some((prefix, self.plain.get(standard.strip_prefix(prefix)?)?))
                })
            };
            if let Some((prefix, &signature)) = exact.or_else(prefixed) {
                found.push((prefix, Found::new(name, symbol, signature)));
            }
        }
        // Exact names count here too, since a linker may have kept only `mi_malloc_aligned` and
        // `mi_free`.
        let has = |prefix: &str, role: Role| {
            found
                .iter()
                .any(|(_, it)| it.name.starts_with(prefix) && it.signature.role == role)
        };
        prefixes.retain(|prefix| {
            prefix.is_empty() || (has(prefix, Role::Allocate) && has(prefix, Role::Release))
        });
        (
            found
                .into_iter()
                .filter(|(prefix, _)| prefixes.contains(prefix))
                .map(|(_, it)| it)
                .collect(),
            prefixes,
        )
    }

    /// If one of the user's names fits overloads, whose arguments may differ, says so.
    pub fn ambiguity(&self, symbols: &Symbols) -> Option<String> {
        self.own.iter().find_map(|Function { name, .. }| {
            let mut meanings: Vec<_> = symbols_called(name, symbols)
                .iter()
                .map(|it| demangle(it.name))
                .collect();
            meanings.sort();
            meanings.dedup();
            let list = meanings.join(" or ");
            (meanings.len() > 1)
                .then(|| format!("{name} can mean {list}; give --allocator one of those in full"))
        })
    }
}

fn find_in(table: &Table, symbols: &Symbols) -> Vec<Found> {
    named(symbols)
        .filter_map(|(name, symbol)| Some(Found::new(name, symbol, *table.get(name)?)))
        .collect()
}

/// The symbols that the user means: by their own name, or demangled, with or without the
/// parameters.
fn symbols_called<'a>(wanted: &str, symbols: &'a Symbols) -> Vec<Symbol<'a>> {
    // Demanglers differ in where they put spaces.
    let is_wanted = |name: &str| {
        name.chars()
            .filter(|&it| it != ' ')
            .eq(wanted.chars().filter(|&it| it != ' '))
    };
    // To demangle every name would take long. The last word before any brackets is in the mangled
    // name too.
    let start = wanted.split(['(', '<']).next().unwrap_or_default();
    let mut words = start.rsplit(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let word = words
        .find(|word| !["", "operator", "new", "delete"].contains(word))
        .unwrap_or_default();
    let fits = |name: &str| {
        name == wanted
            || (name.contains(word)
                && (is_wanted(&demangle(name.as_bytes()))
                    || demangle_bare(name).is_some_and(|it| is_wanted(&it))))
    };
    named(symbols)
        .filter(|(name, _)| fits(name))
        .map(|(_, symbol)| symbol)
        .collect()
}

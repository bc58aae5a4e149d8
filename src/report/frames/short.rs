//! Names that fit on a screen: C++ and Rust ones without their types, and paths without their
//! directories.

use crate::model::Frame;
use crate::runtimes;
use crate::text::file_name;
use regex::Regex;
use std::sync::LazyLock;

/// The brackets in an operator's name open and close nothing.
static OPERATOR: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\boperator ?(\(\)|<=>|<<=?|>>=?|->\*?|[<>]=?|(new|delete) ?(\[\])?)")
        .expect("a valid expression")
});
/// It stands for the function in it, for which it only adjusts `this`.
static THUNK: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^\{virtual override thunk\(\{[^}]*\}, (.*)\)\}$").expect("a valid expression")
});
static DIRECTORIES: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[^\s(]*/").expect("a valid expression"));

/// Splits at each separator that is outside all brackets.
fn split_outside<'a>(name: &'a str, separator: &str) -> Vec<&'a str> {
    let mut operators = OPERATOR.find_iter(name).peekable();
    let mut parts = Vec::new();
    let mut start = 0;
    let mut depth = 0;
    for (index, c) in name.char_indices() {
        operators.next_if(|operator| operator.end() <= index);
        if index < start
            || operators
                .peek()
                .is_some_and(|operator| operator.start() <= index)
        {
            continue;
        }
        match c {
            '<' | '(' | '{' | '[' => depth += 1,
            // The arrow of a Rust function's type.
            '>' if name[..index].ends_with('-') => {}
            '>' | ')' | '}' | ']' => depth -= 1,
            _ if depth == 0 && name[index..].starts_with(separator) => {
                parts.push(&name[start..index]);
                start = index + separator.len();
            }
            _ => {}
        }
    }
    parts.push(&name[start..]);
    parts
}

/// One part of a path, without the arguments that follow it.
fn bare(part: &str) -> &str {
    if let Some(operator) = OPERATOR.find(part).filter(|operator| operator.start() == 0) {
        return operator.as_str();
    }
    if part.starts_with("{lambda") {
        return "{lambda}";
    }
    part.split(['<', '(', '[']).next().unwrap_or(part)
}

/// The namespaces, the type and the function of a C++ or Rust name.
pub fn path_of(name: &str) -> Vec<&str> {
    // A template's return type comes before the name, and words such as `const` come after its
    // parameters.
    let words = split_outside(name, " ");
    let has_parameters = |part: &&str| part.ends_with(')') && !part.starts_with('(');
    let is_function = |word: &&str| {
        word.contains("operator") || split_outside(word, "::").iter().any(has_parameters)
    };
    let first = words
        .iter()
        .position(is_function)
        .unwrap_or(words.len() - 1);
    let mut parts = split_outside(words[first], "::");
    // As in `f() const::{lambda()#1}`.
    if let Some(inner) = words
        .get(first + 1)
        .and_then(|word| word.strip_prefix("const::"))
    {
        parts.extend(split_outside(inner, "::"));
    }
    let mut path = Vec::new();
    for part in parts {
        match part
            .strip_prefix('<')
            .and_then(|part| part.strip_suffix('>'))
        {
            Some(implementation) if path.is_empty() => path = implementor(implementation),
            _ => path.push(bare(part)),
        }
    }
    path.retain(|part| !part.is_empty() && *part != "__cxx11" && *part != "__1");
    path
}

/// Of Rust's `<Type as Trait>`: the type, or the trait if the type is only a parameter or a slice.
fn implementor(implementation: &str) -> Vec<&str> {
    let sides = split_outside(implementation, " as ");
    let paths = sides.iter().map(|side| {
        split_outside(
            side.trim_start_matches(['&', '*'])
                .trim_start_matches("mut "),
            "::",
        )
    });
    let paths: Vec<Vec<&str>> = paths.collect();
    let chosen = paths.iter().find(|path| path.len() > 1).or(paths.last());
    chosen
        .into_iter()
        .flatten()
        .map(|part| bare(part))
        .collect()
}

pub fn name(frame: &Frame) -> String {
    let whole = frame.name();
    if frame.is_interpreted() {
        return runtimes::short_name(frame).map_or(whole, String::from);
    }
    let is_mangled = whole.contains("::") || whole.contains('(') && !whole.contains(['.', '/']);
    if !is_mangled || frame.is_jit() {
        return DIRECTORIES.replace_all(&whole, "").into();
    }
    let function = THUNK.replace(&whole, "$1").into_owned();
    let path = path_of(&function);
    // A closure has no name, so that of the function around it is kept as well.
    let named = path
        .iter()
        .position(|part| part.starts_with('{'))
        .unwrap_or(path.len());
    match path[named.saturating_sub(2)..path.len().min(named + 1)].join("::") {
        short if short.is_empty() => whole,
        short => short,
    }
}

/// With the file for interpreted code, where many functions share a name.
pub fn distinct_name(frame: &Frame) -> String {
    if frame.is_interpreted() && runtimes::short_name(frame).is_none() {
        frame.distinct_name()
    } else {
        name(frame)
    }
}

/// The file and the line, or else the module.
pub fn place(frame: &Frame) -> String {
    match (&frame.file, frame.line, &frame.module) {
        (Some(file), Some(line), _) => format!("{}:{line}", file_name(file)),
        (Some(file), None, _) => file_name(file).into(),
        // Without a function, the name has the module in it.
        (None, _, Some(module)) if frame.function.is_some() && !frame.is_jit() => {
            file_name(module).into()
        }
        _ => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_the_type_and_the_function() {
        for (whole, short) in [
            ("malloc", "malloc"),
            ("load(char const*)", "load"),
            (
                "void std::vector<int, std::allocator<int> >::_M_realloc_insert<int const&>(int \
                 const&)",
                "vector::_M_realloc_insert",
            ),
            (
                "std::pair<int, a::B> shop::find<int (*)(int)>(int (*)(int)) const [clone .isra.0]",
                "shop::find",
            ),
            (
                "(anonymous namespace)::Cart::name[abi:cxx11]() const",
                "Cart::name",
            ),
            (
                "operator new[](unsigned long, std::nothrow_t const&)",
                "operator new[]",
            ),
            (
                "std::ostream& shop::operator<< <int>(std::ostream&, shop::Cart<int> const&)",
                "shop::operator<<",
            ),
            (
                "{virtual override thunk({offset(-56)}, shop::Cart::fill(int))}",
                "Cart::fill",
            ),
            ("shop::Cart::operator->() const", "Cart::operator->"),
            (
                "shop::Cart::fill(int) const::{lambda(int)#1}::operator()(int) const",
                "Cart::fill::{lambda}",
            ),
            ("alloc::raw_vec::RawVec<T,A>::grow_one", "RawVec::grow_one"),
            (
                "<alloc::vec::Vec<T,A> as core::clone::Clone>::clone",
                "Vec::clone",
            ),
            (
                "<fn() -> u8 as core::ops::FnOnce<()>>::call_once",
                "FnOnce::call_once",
            ),
            ("<app::Cart<u8>>::add::<i32>", "Cart::add"),
            (
                "app::shop::open::{{closure}}::{{closure}}",
                "shop::open::{{closure}}",
            ),
            ("example.com/shop/cart.(*Cart).Add", "cart.(*Cart).Add"),
            ("JS:*keep /srv/app/index.js:3:14", "JS:*keep index.js:3:14"),
            ("::", "::"),
        ] {
            assert_eq!(name(&Frame::label(whole)), short, "{whole}");
        }
    }

    proptest::proptest! {
        #[test]
        fn any_name_has_a_short_one(whole in r"(operator|::|[<>(){}\[\] -]| as |é|a){1,12}") {
            name(&Frame::label(&whole));
        }
    }
}

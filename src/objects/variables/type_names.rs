//! The names of types, as a programmer would write them.

use regex::Regex;
use std::sync::LazyLock;

/// A name that nests deeper is left as it is.
const DEEPEST: usize = 64;

/// Scopes that a programmer does not write.
const UNWRITTEN: [&str; 7] = [
    "(anonymous namespace)::",
    "{anonymous}::",
    "__cxx11::",
    "__1::",
    "__ndk1::",
    "_V2::",
    "[abi:cxx11]",
];

/// How the template arguments start that are nearly always the default.
const DEFAULTS: [&str; 8] = [
    "std::allocator<",
    "std::char_traits<",
    "std::default_delete<",
    "std::equal_to<",
    "std::hash<",
    "std::less<",
    "(__gnu_cxx::_Lock_policy)",
    "__gnu_cxx::_S_",
];

/// GCC's spelling of integers, and everybody else's.
const INTEGERS: [(&str, &str); 7] = [
    ("long long unsigned int", "unsigned long long"),
    ("long long int", "long long"),
    ("long unsigned int", "unsigned long"),
    ("long int", "long"),
    ("short unsigned int", "unsigned short"),
    ("short int", "short"),
    ("__int128 unsigned", "unsigned __int128"),
];

/// A C++ type's name without default template arguments and inline namespaces. The block that
/// `std::make_shared` allocates is named after the object in it.
pub fn short_type_name(demangled: &str) -> String {
    let plain = plain_name(demangled);
    let Some((template, arguments)) = split_template(&plain) else {
        return plain;
    };
    match template {
        "std::_Sp_counted_ptr_inplace" | "std::__shared_ptr_emplace" => arguments[0].into(),
        "std::_Sp_counted_ptr" | "std::_Sp_counted_deleter" | "std::__shared_ptr_pointer" => {
            let object = arguments[0].strip_suffix('*').unwrap_or(arguments[0]);
            format!("control block of std::shared_ptr<{object}>")
        }
        _ => plain,
    }
}

/// One spelling for a C++ name, whether it comes from GCC, from Clang or from a demangler.
pub fn plain_name(name: &str) -> String {
    let mut name = name.to_owned();
    for scope in UNWRITTEN {
        name = name.replace(scope, "");
    }
    for (long, short) in INTEGERS {
        name = name.replace(long, short);
    }
    let is_default = |argument: &str| DEFAULTS.iter().any(|it| argument.starts_with(it));
    let name = rewrite(&name, &is_default, &plain_argument).unwrap_or(name);
    name.replace("std::basic_string<char>", "std::string")
        .replace("std::basic_string<wchar_t>", "std::wstring")
        .replace("std::basic_string_view<char>", "std::string_view")
}

fn plain_argument(argument: &str) -> String {
    static NUMBER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^(?:\([a-z ]+\))?(-?[0-9]+)[uUlL]*$").unwrap());
    let argument = NUMBER.replace(argument, "$1");
    let argument = argument.replace(" *", "*").replace(" &", "&");
    let base = argument.trim_end_matches(['*', '&']);
    match base.strip_suffix(" const") {
        Some(inner) if !inner.ends_with(['*', ')']) => {
            format!("const {inner}{}", &argument[base.len()..])
        }
        _ => argument.replace("* const", "*const"),
    }
}

/// A Rust type's name without paths and default arguments. A block that is only a value with the
/// counts of `Arc`, or with the links of a list, is named after the value.
pub fn rust_name(qualified: &str) -> String {
    static PATH: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?:[A-Za-z0-9_]+|\{[a-z_]+#[0-9]+\})::").unwrap());
    let is_default =
        |it: &str| ["alloc::alloc::Global", "std::hash::random::RandomState"].contains(&it);
    let name = rewrite(qualified, &is_default, &str::to_owned);
    let name = name.as_deref().unwrap_or(qualified);
    let name = match split_template(name) {
        Some((template, arguments)) => match (template, &arguments[..]) {
            (
                "alloc::sync::ArcInner"
                | "alloc::rc::RcInner"
                | "alloc::rc::RcBox"
                | "alloc::collections::linked_list::Node",
                [value],
            ) => (*value).to_owned(),
            ("alloc::collections::btree::node::LeafNode", [key, value]) => {
                if value.ends_with("::SetValZST") {
                    format!("node of BTreeSet<{key}>")
                } else {
                    format!("node of BTreeMap<{key}, {value}>")
                }
            }
            _ => name.to_owned(),
        },
        None => name.to_owned(),
    };
    PATH.replace_all(&name, "").into_owned()
}

/// The brackets and commas of a name, each with its position and the number of brackets around it.
fn punctuation(name: &str) -> impl Iterator<Item = (usize, u8, usize)> {
    let bytes = name.as_bytes();
    let mut depth = 0usize;
    bytes.iter().enumerate().filter_map(move |(at, &byte)| {
        let outside = match byte {
            b'>' if bytes[..at].ends_with(b"-") => return None,
            b'<' | b'(' | b'[' | b'{' => {
                depth += 1;
                depth - 1
            }
            b'>' | b')' | b']' | b'}' => {
                depth = depth.saturating_sub(1);
                depth
            }
            b',' => depth,
            _ => return None,
        };
        Some((at, byte, outside))
    })
}

/// The template and the arguments of a name such as `a::b<c, d>`, but not of `a<b>::c<d>`.
fn split_template(name: &str) -> Option<(&str, Vec<&str>)> {
    let mut marks = punctuation(name);
    let (open, b'<', _) = marks.next()? else {
        return None;
    };
    let mut arguments = Vec::new();
    let mut start = open + 1;
    for (at, byte, depth) in marks {
        if depth == 0 || (depth == 1 && byte == b',') {
            arguments.push(name[start..at].trim());
            start = at + 1;
        }
        if depth == 0 {
            return (start == name.len()).then_some((&name[..open], arguments));
        }
    }
    None
}

pub fn is_outermost_template(name: &str) -> bool {
    split_template(name).is_some()
}

/// A class's name without its scopes and its template arguments.
pub fn stem(name: &str) -> String {
    let mut outside = String::new();
    let mut start = 0;
    for (at, byte, _) in punctuation(name).filter(|&(_, _, depth)| depth == 0) {
        if b"<([{".contains(&byte) {
            outside.push_str(&name[start..at]);
        }
        start = at + 1;
    }
    outside.push_str(&name[start..]);
    outside.rsplit("::").next().unwrap_or_default().into()
}

/// What is between a pair of brackets, as far as it has been read.
#[derive(Default)]
struct List {
    items: Vec<String>,
    current: String,
}

/// Respells every item of every list in brackets, and drops the defaults from the ends of template
/// arguments. None if the brackets do not match.
fn rewrite(
    name: &str,
    is_default: &dyn Fn(&str) -> bool,
    respell: &dyn Fn(&str) -> String,
) -> Option<String> {
    let mut outer: Vec<List> = Vec::new();
    let mut list = List::default();
    let mut start = 0;
    for (at, byte, depth) in punctuation(name) {
        list.current.push_str(&name[start..at]);
        start = at + 1;
        if depth > DEEPEST {
            return None;
        }
        if b"<([{".contains(&byte) {
            list.current.push(byte.into());
            outer.push(std::mem::take(&mut list));
            continue;
        }
        let item = std::mem::take(&mut list.current);
        list.items.push(respell(item.trim()));
        if byte != b',' {
            let mut items = std::mem::replace(&mut list, outer.pop()?).items;
            while byte == b'>' && items.len() > 1 && items.pop_if(|it| is_default(it)).is_some() {}
            list.current.push_str(&items.join(", "));
            list.current.push(byte.into());
        }
    }
    (outer.is_empty() && list.items.is_empty()).then(|| list.current + &name[start..])
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const STRING: &str =
        "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >";

    #[test]
    fn what_a_programmer_would_not_write_is_left_out() {
        let cases = [
            (STRING.to_owned(), "std::string"),
            (
                format!("std::map<{STRING}, long int, std::less<{STRING} >, std::allocator<int> >"),
                "std::map<std::string, long>",
            ),
            (
                "std::set<int, ById, std::allocator<int> >".into(),
                "std::set<int, ById>",
            ),
            (
                "std::_Sp_counted_ptr_inplace<shop::Order, std::allocator<void>, \
                 (__gnu_cxx::_Lock_policy)2>"
                    .into(),
                "shop::Order",
            ),
            (
                "std::__1::__shared_ptr_emplace<Order, std::__1::allocator<Order> >".into(),
                "Order",
            ),
            (
                "std::_Sp_counted_ptr<Order*, (__gnu_cxx::_Lock_policy)2>".into(),
                "control block of std::shared_ptr<Order>",
            ),
            (
                "(anonymous namespace)::Call<void (int, char)>".into(),
                "Call<void (int, char)>",
            ),
            ("Odd<&operator>>".into(), "Odd<&operator>>"),
        ];
        for (long, short) in cases {
            assert_eq!(short_type_name(&long), short);
        }
    }

    #[test]
    fn compilers_and_the_demangler_come_to_one_spelling() {
        for name in [
            "Ring<const char*, long unsigned int, 4>",
            "Ring<const char *, unsigned long, 4UL>",
            "Ring<char const*, unsigned long, (unsigned long)4>",
        ] {
            assert_eq!(plain_name(name), "Ring<const char*, unsigned long, 4>");
        }
        assert_eq!(stem("(anonymous namespace)::a<b::c>::Ring<d::e>"), "Ring");
    }

    #[test]
    fn rust_names_lose_their_paths() {
        let long = "alloc::sync::ArcInner<alloc::vec::Vec<(app::Order, fn(u8) -> app::{impl#0}::Id), \
                    alloc::alloc::Global>>";
        assert_eq!(rust_name(long), "Vec<(Order, fn(u8) -> Id)>");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_name_is_shortened_without_a_panic(name in "([<>(),:*é -]|const|std::less<|a){0,24}") {
            for short in [short_type_name(&name), rust_name(&name), stem(&name)] {
                prop_assert!(short.len() <= 2 * name.len());
            }
        }
    }
}

//! The names of types, as a programmer would write them.

pub fn short_type_name(demangled: &str) -> String {
    demangled.into()
}

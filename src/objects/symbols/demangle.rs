//! C++ and Rust names.

use crate::text::from_bytes;
use std::fmt::{self, Write};
use std::sync::Arc;

/// A mangled name can refer to its own parts, and so grow exponentially.
const LONGEST: usize = 16 << 10;

/// Fails once it is longer than `LONGEST`, which stops the demangler.
#[derive(Default)]
struct Bounded {
    text: String,
}

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.text.push_str(text);
        if self.text.len() > LONGEST {
            Err(fmt::Error)
        } else {
            Ok(())
        }
    }
}

/// A name that is not mangled, or cannot be demangled, stays as it is.
pub fn demangle(name: &[u8]) -> Arc<str> {
    let raw = from_bytes(name);
    // Without the prefix, a C function called f would be read as the type float.
    if !raw.starts_with("_Z") && !raw.starts_with("_R") {
        return raw.into();
    }
    // Rust comes first, because its older names are also valid C++ ones.
    let mut out = Bounded::default();
    let written = if let Ok(rust) = rustc_demangle::try_demangle(&raw) {
        write!(out, "{rust:#}").is_ok()
    } else if let Ok(cpp) = cpp_demangle::Symbol::new(name) {
        cpp.structured_demangle(&mut out, &Default::default())
            .is_ok()
    } else {
        false
    };
    if written { out.text.into() } else { raw.into() }
}

/// A C++ function's name without its parameters and its type. None for a part that the compiler has
/// split off, such as `.cold`, which is not called as the function is.
pub fn demangle_bare(name: &str) -> Option<String> {
    if !name.starts_with("_Z") || name.contains('.') {
        return None;
    }
    let mut out = Bounded::default();
    let options = cpp_demangle::DemangleOptions::new()
        .no_params()
        .no_return_type();
    cpp_demangle::Symbol::new(name.as_bytes())
        .ok()?
        .structured_demangle(&mut out, &options)
        .ok()?;
    Some(out.text)
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn only_mangled_names_change() {
        let names = [
            "f",
            "rx",
            "_ZN4shop4Cart4openEi",
            "_ZN3app4main17h0123456789abcdefE",
            "_RNvC3app4main",
        ];
        assert_eq!(
            names.map(|name| demangle(name.as_bytes()).to_string()),
            ["f", "rx", "shop::Cart::open(int)", "app::main", "app::main"]
        );
    }

    #[test]
    fn a_name_that_explodes_stays_as_it_is() {
        let doubling: String = (0..30)
            .map(|step| {
                format!(
                    "S_IS{0}_S{0}_E",
                    char::from_digit(step, 36).unwrap().to_ascii_uppercase()
                )
            })
            .collect();
        let name = format!("_Z1f1AIiiE{doubling}");
        assert_eq!(*demangle(name.as_bytes()), name);
    }
}

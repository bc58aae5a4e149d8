//! C++ and Rust names.

use crate::text::from_bytes;
use std::fmt::{self, Write};
use std::sync::Arc;

/// A mangled name can refer to its own parts, and so grow exponentially.
const LONGEST: usize = 16 << 10;

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > LONGEST { Err(fmt::Error) } else { Ok(()) }
    }
}

pub fn demangle(name: &[u8]) -> Arc<str> {
    let (raw, mut out) = (from_bytes(name), Bounded(String::new()));
    // Without the prefix, a C function called f would be read as the type float.
    let written = (raw.starts_with("_Z") || raw.starts_with("_R"))
        && match rustc_demangle::try_demangle(&raw) {
            Ok(rust) => write!(out, "{rust:#}").is_ok(),
            Err(_) => cpp_demangle::Symbol::new(name)
                .is_ok_and(|it| it.structured_demangle(&mut out, &Default::default()).is_ok()),
        };
    if written { out.0 } else { raw }.into()
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn only_mangled_names_change() {
        let names = ["f", "rx", "_ZN4shop4Cart4openEi", "_ZN3app4main17h0123456789abcdefE", "_RNvC3app4main"];
        assert_eq!(
            names.map(|name| demangle(name.as_bytes()).to_string()),
            ["f", "rx", "shop::Cart::open(int)", "app::main", "app::main"]
        );
    }

    #[test]
    fn a_name_that_explodes_stays_as_it_is() {
        let doubling: String = (0..30)
            .map(|step| format!("S_IS{0}_S{0}_E", char::from_digit(step, 36).unwrap().to_ascii_uppercase()))
            .collect();
        let name = format!("_Z1f1AIiiE{doubling}");
        assert_eq!(*demangle(name.as_bytes()), name);
    }
}

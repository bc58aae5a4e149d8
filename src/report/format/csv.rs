//! Text fields of RFC 4180 CSV.

use crate::text::printable;
use std::borrow::Cow;

/// Quoted where needed, and never a formula to a spreadsheet. Control characters are spelled
/// out, so a row is always one line.
pub fn field(text: &str) -> Cow<'_, str> {
    let mut field = printable(text);
    if field.starts_with(['=', '+', '-', '@']) {
        field = format!("'{field}").into();
    }
    if field.contains([',', '"']) {
        format!("\"{}\"", field.replace('"', "\"\"")).into()
    } else {
        field
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_stays_text() {
        let fields = ["plain", "=1+1", "a,\"b\"", "-,", "two\nlines"].map(super::field);
        assert_eq!(
            fields,
            [
                "plain",
                "'=1+1",
                "\"a,\"\"b\"\"\"",
                "\"'-,\"",
                "two\\x0alines"
            ]
        );
    }
}

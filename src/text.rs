//! Names and numbers as text. Names come from the target, so none is trusted.

use std::borrow::Cow;
use std::fmt::Write;

/// Bytes that are not UTF-8 become `\xNN`, so that different names stay different.
pub fn from_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

pub fn from_c_string(bytes: &[u8]) -> String {
    from_bytes(until_nul(bytes))
}

/// Whether it could end a line, steer a terminal or be illegal in XML.
pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Spells out each unprintable character as an escape.
pub fn printable(text: &str) -> Cow<'_, str> {
    // A listing can have a million names, and nearly all are plain ASCII.
    let is_plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    if is_plain || !text.contains(is_unprintable) {
        return text.into();
    }
    let mut safe = String::new();
    for c in text.chars() {
        if !is_unprintable(c) {
            safe.push(c);
        } else if c.is_ascii() {
            let _ = write!(safe, "\\x{:02x}", c as u8);
        } else {
            safe.extend(c.escape_unicode());
        }
    }
    safe.into()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn human_bytes(bytes: impl Into<i128>) -> String {
    let bytes = bytes.into();
    if bytes.unsigned_abs() < 1024 {
        return format!("{bytes} B");
    }
    let mut value = bytes as f64 / 1024.0;
    let mut unit = "KiB";
    for larger in ["MiB", "GiB", "TiB", "PiB"] {
        if value.abs() >= 1024.0 {
            value /= 1024.0;
            unit = larger;
        }
    }
    format!("{value:.1} {unit}")
}

pub fn human_time(nanoseconds: impl Into<i128>) -> String {
    let nanoseconds = nanoseconds.into();
    match nanoseconds.unsigned_abs() {
        ..1_000 => format!("{nanoseconds} ns"),
        1_000..1_000_000 => format!("{:.1} us", nanoseconds as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} ms", nanoseconds as f64 / 1e6),
        _ => format!("{:.2} s", nanoseconds as f64 / 1e9),
    }
}

/// "1 block", "2 blocks", "2 processes".
pub fn counted(count: u64, noun: &str) -> String {
    let plural = if noun.ends_with('s') { "es" } else { "s" };
    format!("{count} {noun}{}", if count == 1 { "" } else { plural })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_names_become_plain_text() {
        let name = from_bytes(b"a\xff\x1b[2J\n\xc2\x9b\xc3\xa9");
        assert_eq!(printable(&name), "a\\xff\\x1b[2J\\x0a\\u{9b}é");
    }

    #[test]
    fn sizes_are_in_powers_of_1024() {
        assert_eq!(
            [1023, 1536, -3 << 20].map(human_bytes),
            ["1023 B", "1.5 KiB", "-3.0 MiB"]
        );
    }
}

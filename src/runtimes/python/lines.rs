//! Finds the line of an instruction in a code object's table.

/// `instruction` counts two-byte units, and is negative in a frame that has not begun.
/// None if the instruction belongs to no line, or the table is cut short.
pub fn line_at(minor: u8, table: &[u8], first_line: u32, instruction: i64) -> Option<u32> {
    if instruction < 0 {
        return Some(first_line);
    }
    let offset = if minor == 10 {
        in_pairs(table, instruction)
    } else {
        in_locations(table, instruction)
    }?;
    (i64::from(first_line) + offset).try_into().ok()
}

/// In 3.10, each pair has a number of bytes of code, and how far their line is from the one before.
fn in_pairs(table: &[u8], instruction: i64) -> Option<i64> {
    const NO_LINE: i8 = -128;
    let mut end = 0;
    let mut line = 0;
    for &[bytes, change] in table.as_chunks().0 {
        end += i64::from(bytes);
        if change as i8 != NO_LINE {
            line += i64::from(change as i8);
        }
        if 2 * instruction < end {
            return (change as i8 != NO_LINE).then_some(line);
        }
    }
    None
}

/// From 3.11, only an entry's first byte has the top bit. Its next four are the form, and its last
/// three the length.
fn in_locations(table: &[u8], instruction: i64) -> Option<i64> {
    const NO_LINE: u8 = 15;
    let mut end = 0;
    let mut line = 0;
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form) - 10,
            13 | 14 => signed_number(&entry[1..])?,
            _ => 0,
        };
        end += i64::from(entry[0] & 7) + 1;
        if instruction < end {
            return (form != NO_LINE).then_some(line);
        }
    }
    None
}

/// Six bits a byte, the lowest first. The seventh says that more follow, and the number's lowest
/// bit is its sign.
fn signed_number(bytes: &[u8]) -> Option<i64> {
    let count = bytes.iter().take(6).position(|byte| byte & 0x40 == 0)? + 1;
    let number = bytes[..count]
        .iter()
        .rev()
        .fold(0, |number, byte| number << 6 | i64::from(byte & 0x3f));
    Some(if number & 1 == 1 {
        -(number >> 1)
    } else {
        number >> 1
    })
}

//! pfaults's rows. With every core faulting, the time to write them comes out of the target's,
//! so the plain formats avoid `write!`.

use crate::model::{Fault, Hex};
use crate::report::format::{Format, csv, json_line};
use crate::text::{from_c_string, printable};
use serde::Serialize;

#[derive(Serialize)]
struct JsonRow<'a> {
    time_us: u64,
    pid: u32,
    address: Hex,
    access: &'static str,
    r#type: &'static str,
    elapsed_us: f64,
    tid: u32,
    comm: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    mapping: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    offset: Option<Hex>,
}

/// Appends the parts of a row to a buffer.
struct Line<'a> {
    bytes: &'a mut Vec<u8>,
}

impl Line<'_> {
    fn text(&mut self, text: &str) -> &mut Self {
        self.bytes.extend_from_slice(text.as_bytes());
        self
    }

    fn number(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.text(itoa::Buffer::new().format(number))
    }

    fn hex(&mut self, number: u64) -> &mut Self {
        // Setting the lowest bit gives zero one digit, and changes no other number's length.
        let digits = (number | 1).ilog2() / 4 + 1;
        self.text("0x");
        self.bytes.extend(
            (0..digits)
                .rev()
                .map(|digit| b"0123456789abcdef"[(number >> (4 * digit)) as usize & 15]),
        );
        self
    }

    /// Writes a thousandth of the number, with three decimals.
    fn thousandths(&mut self, number: u64) -> &mut Self {
        let decimals = [100, 10, 1].map(|place| b'0' + (number / place % 10) as u8);
        self.number(number / 1000).text(".");
        self.bytes.extend(decimals);
        self
    }
}

#[derive(Default)]
pub struct FaultRows {
    /// The rows that have not been written out yet.
    pub bytes: Vec<u8>,
    /// When tracing began, on the clock of the faults' times.
    pub started_ns: u64,
    /// The last row's process name, as the kernel has it. The next row's is nearly always the same.
    raw_comm: [u8; 16],
    /// That name as the format spells it.
    comm: String,
}

impl FaultRows {
    /// `mapping` is None unless `--mapping` asks for it.
    pub fn add(&mut self, format: Format, fault: &Fault, mapping: Option<&str>) {
        if self.raw_comm != fault.comm {
            let name = from_c_string(&fault.comm);
            self.raw_comm = fault.comm;
            self.comm = if format == Format::Csv {
                csv::field(&name).into()
            } else {
                name
            };
        }
        let &Fault {
            pid,
            tid,
            address,
            elapsed_ns,
            ..
        } = fault;
        let time_us = fault.time_ns.saturating_sub(self.started_ns) / 1000;
        let access = if fault.write { "w" } else { "r" };
        let kind = if fault.major { "major" } else { "minor" };
        if format == Format::Json {
            let row = JsonRow {
                time_us,
                pid,
                address: Hex(address),
                access,
                r#type: kind,
                elapsed_us: elapsed_ns as f64 / 1e3,
                tid,
                comm: &self.comm,
                mapping,
                offset: if mapping.is_some() {
                    Some(Hex(fault.offset))
                } else {
                    None
                },
            };
            // Writing to memory cannot fail.
            let _ = json_line(&row, &mut self.bytes);
            return;
        }

        // CSV and SystemTap's layout start with the same fields.
        let is_csv = format == Format::Csv;
        let separator = if is_csv { "," } else { ":" };
        let mut line = Line {
            bytes: &mut self.bytes,
        };
        line.number(time_us)
            .text(separator)
            .number(pid)
            .text(separator)
            .hex(address)
            .text(separator);
        line.text(access).text(separator).text(kind).text(separator);
        if is_csv {
            line.thousandths(elapsed_ns)
                .text(separator)
                .number(tid)
                .text(separator)
                .text(&self.comm);
        } else {
            line.number(elapsed_ns / 1000);
        }
        if let Some(path) = mapping {
            let path = if is_csv {
                csv::field(path)
            } else {
                printable(path).replace(':', "\\x3a").into()
            };
            line.text(separator)
                .text(&path)
                .text(separator)
                .hex(fault.offset);
        }
        line.text("\n");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn numbers_are_as_the_standard_library_writes_them(bits: u64, shift in 0..64u32) {
            for number in [0, bits >> shift] {
                let mut bytes = Vec::new();
                Line { bytes: &mut bytes }.hex(number).text(" ").thousandths(number);
                assert_eq!(bytes, format!("{number:#x} {}.{:03}", number / 1000, number % 1000).as_bytes());
            }
        }
    }
}

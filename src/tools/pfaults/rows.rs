//! pfaults's rows. With every core faulting, the time to write them comes out of the target's,
//! so the plain formats avoid `write!`.

use crate::model::{Fault, Hex};
use crate::report::format::{Format, csv, json_line};
use crate::text::{from_c_string, printable};
use serde::Serialize;

#[derive(Serialize)]
struct Row<'a> {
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

struct Line<'a>(&'a mut Vec<u8>);

impl Line<'_> {
    fn text(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    fn number(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.text(itoa::Buffer::new().format(number))
    }

    fn hex(&mut self, number: u64) -> &mut Self {
        let digits = (0..=(number | 1).ilog2() / 4).rev();
        self.text("0x").0.extend(digits.map(|digit| b"0123456789abcdef"[(number >> (4 * digit)) as usize & 15]));
        self
    }

    fn thousandths(&mut self, number: u64) -> &mut Self {
        let digits = [100, 10, 1].map(|place| b'0' + (number / place % 10) as u8);
        self.number(number / 1000).text(".").0.extend(digits);
        self
    }
}

#[derive(Default)]
pub struct FaultRows {
    pub bytes: Vec<u8>,
    pub started_ns: u64,
    /// The last row's process name, as the kernel has it and as the format spells it.
    comm: ([u8; 16], String),
}

impl FaultRows {
    pub fn add(&mut self, format: Format, fault: &Fault, mapping: Option<&str>) {
        if self.comm.0 != fault.comm {
            let name = from_c_string(&fault.comm);
            self.comm = (fault.comm, if format == Format::Csv { csv::field(&name).into() } else { name });
        }
        let &Fault { pid, tid, address, elapsed_ns, .. } = fault;
        let (time_us, comm) = (fault.time_ns.saturating_sub(self.started_ns) / 1000, &*self.comm.1);
        let access = if fault.write { "w" } else { "r" };
        let kind = if fault.major { "major" } else { "minor" };
        if format == Format::Json {
            let (address, offset, elapsed_us) =
                (Hex(address), mapping.map(|_| Hex(fault.offset)), elapsed_ns as f64 / 1e3);
            let row = Row { time_us, pid, address, access, r#type: kind, elapsed_us, tid, comm, mapping, offset };
            // Writing to memory cannot fail.
            let _ = json_line(&row, &mut self.bytes);
            return;
        }
        let (mut line, gap) = (Line(&mut self.bytes), if format == Format::Csv { "," } else { ":" });
        line.number(time_us).text(gap).number(pid).text(gap).hex(address).text(gap);
        line.text(access).text(gap).text(kind).text(gap);
        if format == Format::Csv {
            line.thousandths(elapsed_ns).text(gap).number(tid).text(gap).text(comm);
        } else {
            line.number(elapsed_ns / 1000);
        }
        if let Some(path) = mapping {
            let path =
                if format == Format::Csv { csv::field(path) } else { printable(path).replace(':', "\\x3a").into() };
            line.text(gap).text(&path).text(gap).hex(fault.offset);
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
                Line(&mut bytes).hex(number).text(" ").thousandths(number);
                assert_eq!(bytes, format!("{number:#x} {}.{:03}", number / 1000, number % 1000).as_bytes());
            }
        }
    }
}

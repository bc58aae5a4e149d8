//! The tables of a process's runtimes, as text.

use super::Cut;
use super::holders_text::{shortened, with_commas};
use super::text::WIDTH;
use crate::model::{ProcessUsage, RuntimeTable};
use crate::text::{counted, human_bytes, printable};
use std::io::{Result, Write};

const MOST_ROWS: usize = 8;
/// Where the names begin.
const MARGIN: usize = 25;

pub fn write(usage: &ProcessUsage, cut: Cut, out: &mut dyn Write) -> Result<()> {
    let tables = usage.runtimes.iter().flat_map(|runtime| &runtime.tables);
    for table in tables.filter(|table| !table.rows.is_empty()) {
        write_table(table, cut, out)?;
    }
    Ok(())
}

fn write_table(table: &RuntimeTable, cut: Cut, out: &mut dyn Write) -> Result<()> {
    let whole: u64 = table.rows.iter().map(|row| row.bytes).sum();
    let shown = if cut.top.is_some() || cut.min.is_some() {
        table.rows.len()
    } else {
        let first = table.rows.iter().take(MOST_ROWS);
        first.take_while(|row| row.bytes >= whole / 200).count()
    };
    let (large, small) = table.rows.split_at(shown);
    writeln!(out, "\n{}", printable(&table.title))?;
    for row in large {
        write_row(row.bytes, row.count, &row.name, out)?;
        for detail in &row.details {
            let detail = shortened(&printable(detail), WIDTH - MARGIN - 2);
            writeln!(out, "{:MARGIN$}  {detail}", "")?;
        }
    }
    if small.is_empty() {
        return Ok(());
    }
    write_row(
        small.iter().map(|row| row.bytes).sum(),
        small.iter().map(|row| row.count).sum(),
        &format!("in {}", counted(small.len() as u64, "smaller row")),
        out,
    )
}

fn write_row(bytes: u64, count: u64, name: &str, out: &mut dyn Write) -> Result<()> {
    writeln!(
        out,
        "{:>11} {:>11}  {}",
        human_bytes(bytes),
        with_commas(count),
        shortened(&printable(name), WIDTH - MARGIN)
    )
}

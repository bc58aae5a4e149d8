//! Renders the table of `--by-function`.

mod csv;
mod json;
mod text;

use super::{Format, TextOptions};
use crate::report::{FunctionTable, Report};
use std::io::{Result, Write};

/// The other formats draw or list stacks, and their readers add them up for themselves.
pub const FORMATS: [Format; 3] = [Format::Text, Format::Csv, Format::Json];

/// `format` is one of `FORMATS`.
pub fn render(
    report: &Report,
    table: &FunctionTable,
    format: Format,
    options: &TextOptions,
    out: &mut dyn Write,
) -> Result<()> {
    match format {
        Format::Json => json::write(report, table, out),
        Format::Csv => csv::write(report, table, out),
        _ => text::write(report, table, options, out),
    }
}

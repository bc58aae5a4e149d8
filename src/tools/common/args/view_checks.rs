//! Checks that the view that is asked for can be had: that the format, `--weight` and `-m` fit each
//! other and the data.

use crate::error::usage;
use crate::model::{Measure, Source, ToolName};
use crate::report::format::{Format, functions};
use crate::report::{Filter, Report};
use crate::tools::common::units;
use anyhow::{Result, ensure};

/// The value of `-m`.
#[derive(Clone, Copy)]
pub enum Least {
    /// In the weight's own unit.
    Number(u64),
    /// Written with a unit, such as `4k`.
    Size(u64),
    Nanoseconds(u64),
}

impl Least {
    pub fn parse(text: &str) -> Result<Self, String> {
        if let Ok(number) = text.trim().parse() {
            return Ok(Self::Number(number));
        }
        let not_a_size = match units::size(text) {
            Ok(size) => return Ok(Self::Size(size)),
            Err(error) => error,
        };
        // Without a unit, `1.5` would be taken for seconds.
        match units::duration(text) {
            Ok(time) if text.contains(char::is_alphabetic) => {
                Ok(Self::Nanoseconds(time.as_nanos() as u64))
            }
            _ => Err(format!(
                "{not_a_size}; or with --weight time, a time such as 5ms"
            )),
        }
    }

    pub fn amount(self) -> u64 {
        match self {
            Self::Number(amount) | Self::Size(amount) | Self::Nanoseconds(amount) => amount,
        }
    }
}

pub fn check_format(format: Format, by_function: bool) -> Result<()> {
    if by_function && !functions::FORMATS.contains(&format) {
        return Err(usage(
            "--by-function makes a table, and this format holds stacks; use -f text, csv or json, \
             or leave out --by-function",
        ));
    }
    if !by_function && format == Format::Csv {
        return Err(usage(
            "there is no csv output of stacks; add --by-function, or use -f json or -f folded",
        ));
    }
    Ok(())
}

/// For a trace that is about to start.
pub fn check_trace(
    filter: &Filter,
    least: Option<Least>,
    tool: ToolName,
    source: Source,
) -> Result<()> {
    let weight = filter.weight.unwrap_or(
        Report {
            source: Some(source),
            ..Report::default()
        }
        .weight(),
    );
    if weight == Measure::Time && source != Source::Faults {
        let cure = if tool == ToolName::MallocStacks {
            "add"
        } else {
            "use malloc-stacks with"
        };
        return Err(usage(format!(
            "--weight time is the time spent in page faults; {cure} --source faults"
        )));
    }
    check_least(least, weight)?;
    filter.baseline.as_ref().map_or(Ok(()), |baseline| {
        check_times("the baseline", baseline, weight)
    })
}

/// For `--input`, which brings a weight of its own.
pub fn check_input(filter: &Filter, least: Option<Least>, input: &Report) -> Result<()> {
    let weight = filter.weight.unwrap_or(input.weight());
    check_times("an input", input, weight)?;
    check_least(least, weight)?;
    filter.baseline.as_ref().map_or(Ok(()), |baseline| {
        check_times("the baseline", baseline, weight)
    })
}

/// For a use that needs all that is outstanding. `name` is what an error calls the report.
pub fn check_whole(name: &str, report: &Report) -> Result<()> {
    ensure!(
        !report.is_of_changes(),
        "{name} has only what changed in an interval, and --baseline, --push and -f prometheus \
         need all that is outstanding; use a report that was saved without --delta"
    );
    Ok(())
}

fn check_least(least: Option<Least>, weight: Measure) -> Result<()> {
    match least {
        Some(Least::Size(_)) if weight == Measure::Time => Err(usage(
            "the weight is time, so -m takes a time such as 5ms or 2min, and not a size",
        )),
        Some(Least::Nanoseconds(_)) if weight != Measure::Time => Err(usage(
            "-m is a time, but the weight is not; give a size or a count, or add --weight time",
        )),
        _ => Ok(()),
    }
}

/// `name` is what an error calls the report.
fn check_times(name: &str, report: &Report, weight: Measure) -> Result<()> {
    ensure!(
        weight != Measure::Time || report.has_times(),
        "the weight is time, but {name} has no times; use --weight count, or a report saved by \
         `malloc-stacks --source faults --weight time`"
    );
    Ok(())
}

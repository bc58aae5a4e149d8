//! The options that choose what a report of stacks shows, whether it is traced or was saved.

use super::server::PushArgs;
use super::view_checks::{self, Least};
use super::{FILTERS, OUTPUT, SAVED};
use crate::error::usage;
use crate::model::{Measure, Source, ToolName};
use crate::objects::symbols::Naming;
use crate::report::explanation::Cut;
use crate::report::format::metrics::Exporter;
use crate::report::format::stack_metrics::StackMetrics;
use crate::report::format::{Format, TextOptions};
use crate::report::{self, Filter, FunctionFilter, Report, SavedFiles, Suppressions};
use crate::run::{Destination, Finished, Output, Run};
use crate::tools::common::presenter::StackOutput;
use anyhow::{Context, Result};
use clap::Args;
use regex::RegexSet;
use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::path::PathBuf;

#[derive(Args)]
pub struct ViewArgs {
    /// Only the first N stacks or holders, after filtering [default: 10 on a terminal, or else all]
    #[arg(short, long, value_name = "N", help_heading = FILTERS)]
    top: Option<usize>,
    /// Only stacks or holders that weigh N or more
    #[arg(short, long, value_name = "N", value_parser = Least::parse, help_heading = FILTERS)]
    min: Option<Least>,
    /// Drop stacks in which a frame or its module matches one of these regular expressions
    #[arg(short, long, value_name = "A,B", help_heading = FILTERS)]
    exclude: Vec<String>,
    /// Keep only stacks in which a frame or its module matches one of these
    #[arg(long, value_name = "A,B", help_heading = FILTERS)]
    include: Vec<String>,
    /// Merge stacks by their innermost N frames, before ranking; with --explain, show N levels of
    /// holders
    #[arg(long, value_name = "N", help_heading = FILTERS)]
    depth: Option<NonZeroUsize>,
    /// Merge the same stack across processes, such as a server's workers
    #[arg(long, help_heading = FILTERS)]
    merge: bool,
    /// Show the Python interpreter's own frames in text, HTML and SVG, too
    #[arg(long, help_heading = OUTPUT)]
    all_frames: bool,
    #[command(flatten)]
    weight: WeightArgs,
    /// List each function's weight, with and without its callees; -t and -m then choose among
    /// functions
    #[arg(long, help_heading = OUTPUT)]
    by_function: bool,
    /// Show the change against this saved report
    #[arg(long, value_name = "FILE", conflicts_with = "delta", help_heading = SAVED)]
    pub baseline: Option<PathBuf>,
    #[command(flatten)]
    push: PushArgs,
}

/// It is apart because `--weight time` also changes what malloc-stacks attaches to.
#[derive(Args)]
pub struct WeightArgs {
    /// What sorts, filters and sizes the stacks; time is for malloc-stacks --source faults
    #[arg(id = "weight", long = "weight", value_name = "WEIGHT", help_heading = OUTPUT)]
    measure: Option<Measure>,
}

/// Commas inside brackets, as in `a{1,3}`, belong to the expression.
fn split_patterns(lists: &[String]) -> Vec<String> {
    let mut patterns = Vec::new();
    for list in lists {
        let mut depth = 0i32;
        let mut escaped = false;
        let is_separator = |c: char| {
            let literal = std::mem::replace(&mut escaped, false);
            match c {
                _ if literal => {}
                '\\' => escaped = true,
                '(' | '[' | '{' => depth += 1,
                ')' | ']' | '}' => depth -= 1,
                _ => return c == ',' && depth <= 0,
            }
            false
        };
        patterns.extend(
            list.split(is_separator)
                .map(str::trim)
                .filter(|pattern| !pattern.is_empty())
                .map(String::from),
        );
    }
    patterns
}

fn compile(option: &str, patterns: &[String]) -> Result<RegexSet> {
    RegexSet::new(patterns).map_err(|error| {
        usage(format!(
            "{option}: {error}\nput a backslash before a character that is meant literally"
        ))
    })
}

fn is_text_on_terminal(run: &Run) -> bool {
    run.format == Format::Text
        && matches!(run.output, Output::Stdout)
        && std::io::stdout().is_terminal()
}

impl ViewArgs {
    /// Those that also apply to an explanation's holders.
    pub const OF_HOLDERS: [&str; 4] = ["top", "min", "depth", "baseline"];

    /// One of the others, if any was given.
    pub fn option_of_stacks(&self) -> Option<&'static str> {
        let given = [
            ("--exclude", !self.exclude.is_empty()),
            ("--include", !self.include.is_empty()),
            ("--merge", self.merge),
            ("--all-frames", self.all_frames),
            ("--weight", self.weight.measure.is_some()),
            ("--by-function", self.by_function),
            ("--push", self.pushes()),
        ];
        let mut given = given.into_iter();
        given.find_map(|(name, is_given)| is_given.then_some(name))
    }

    pub fn cut_of_holders(&self) -> Result<Cut> {
        if let Some(Least::Nanoseconds(_)) = self.min {
            return Err(usage("-m is a time, but holders have sizes; give a size"));
        }
        Ok(Cut {
            top: self.top,
            min: self.min.map(Least::amount),
            depth: self.depth.map(NonZeroUsize::get),
        })
    }

    pub fn pushes(&self) -> bool {
        self.push.push.is_some()
    }

    /// `source` is that of the trace to come, which the baseline must share.
    pub fn output_of_trace(
        &self,
        tool: ToolName,
        source: Source,
        run: &Run,
    ) -> Result<StackOutput> {
        let filter = self.filter(tool, source, run)?;
        filter.check_baseline(&Report {
            source: Some(source),
            ..Report::default()
        })?;
        view_checks::check_trace(&filter, self.min, tool, source)?;
        self.output(filter, tool, run)
    }

    /// The checks that depend on the data wait for `render_saved`.
    pub fn output_of_saved(
        &self,
        tool: ToolName,
        source: Source,
        run: &Run,
    ) -> Result<StackOutput> {
        self.output(self.filter(tool, source, run)?, tool, run)
    }

    fn filter(&self, tool: ToolName, source: Source, run: &Run) -> Result<Filter> {
        let terminal = is_text_on_terminal(run);
        view_checks::check_format(run.format, self.by_function)?;
        self.check_effects(run)?;
        // A few faults on huge pages can outweigh all the others. What scripts read keeps its
        // count.
        let is_picture = terminal || (run.format.is_for_people() && run.format != Format::Text);
        let for_people = (source == Source::Faults && is_picture && self.min.is_none())
            .then_some(Measure::Bytes);
        let filter = Filter {
            weight: self.weight.measure.or(for_people),
            include: compile("--include", &split_patterns(&self.include))?,
            exclude: compile("--exclude", &split_patterns(&self.exclude))?,
            suppressions: Suppressions::default(),
            hides_interpreter: !self.all_frames && run.format.is_for_people(),
            depth: self.depth.map(NonZeroUsize::get),
            merge_processes: self.merge,
            merge_inputs: false,
            baseline: self
                .baseline
                .as_ref()
                .map(|path| report::load(path, tool))
                .transpose()?,
            min: self.min.map_or(0, Least::amount),
            // A terminal's summary and the metrics are of all the stacks, so they apply this for
            // themselves.
            top: self
                .top
                .filter(|_| !terminal && run.format != Format::Prometheus || self.by_function),
        };
        if self.baseline.is_some() && run.format == Format::Prometheus {
            return Err(usage(
                "Prometheus works out changes for itself; leave out --baseline",
            ));
        }
        if let Some(baseline) = &filter.baseline {
            view_checks::check_whole("the baseline", baseline)?;
        }
        Ok(filter)
    }

    fn output(&self, mut filter: Filter, tool: ToolName, run: &Run) -> Result<StackOutput> {
        let terminal = is_text_on_terminal(run);
        let exclude = split_patterns(&self.exclude);
        let functions = self
            .by_function
            .then(|| FunctionFilter::taken_from(&mut filter));
        let plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        let text = TextOptions {
            terminal,
            colour: terminal && !plain,
            exclude,
            top: self.top,
            min: filter.min,
        };
        let metrics = (run.format == Format::Prometheus)
            .then(|| StackMetrics::new(Exporter::new(tool, &run.labels), self.top));
        let pusher = self.push.pusher(run)?;
        let log = run.log.clone();
        Ok(StackOutput {
            filter,
            functions,
            format: run.format,
            text,
            metrics,
            pusher,
            fail_over: None,
            log,
        })
    }

    /// One of the options that were given, if it is of use only where stacks have a process.
    pub fn about_processes(&self) -> Option<&'static str> {
        let merge = self.merge.then_some("--merge");
        merge.or(self.all_frames.then_some("--all-frames"))
    }

    /// Refuses the options that this output would make nothing of.
    fn check_effects(&self, run: &Run) -> Result<()> {
        let shows_stacks =
            run.format == Format::Json || !(self.by_function || run.format == Format::Prometheus);
        let is_only_pushed = matches!(run.output, Output::Nowhere);
        let useless = if self.all_frames && !run.format.is_for_people() {
            "--all-frames is for text, HTML and SVG, since the other formats always have every frame"
        } else if self.top.is_some() && run.format == Format::Summary {
            "-t chooses how many stacks are listed, and a summary lists none"
        } else if self.merge && self.baseline.is_some() {
            "--merge has nothing to do, since --baseline always merges stacks across processes"
        } else if self.merge && !shows_stacks && self.min.is_none() {
            "--merge has nothing to do, since functions are always added up across processes"
        } else if self.by_function && is_only_pushed {
            "--by-function makes a table, and --push sends stacks"
        } else if run.check
            && self
                .weight
                .measure
                .is_some_and(|weight| weight != Measure::Time)
        {
            "--check prints no report for --weight to sort"
        } else {
            return Ok(());
        };
        Err(usage(format!("{useless}; leave it out")))
    }

    /// Whether the order of the stacks shows in the output, or decides which are in it.
    pub fn shows_ranking(&self, run: &Run) -> bool {
        let has_rates = matches!(
            run.format,
            Format::Text | Format::Summary | Format::Html | Format::Json | Format::Csv
        );
        (has_rates && !matches!(run.output, Output::Nowhere))
            || (self.top.is_some() && run.format != Format::Prometheus)
    }

    /// `--input`.
    pub fn render_saved(
        &self,
        files: &[PathBuf],
        tool: ToolName,
        run: &Run,
        output: StackOutput,
        debug_dirs: Vec<PathBuf>,
    ) -> Result<u8> {
        self.render_files(SavedFiles::at(files), tool, run, output, debug_dirs)
    }

    pub fn render_files(
        &self,
        files: SavedFiles<'_>,
        tool: ToolName,
        run: &Run,
        mut output: StackOutput,
        debug_dirs: Vec<PathBuf>,
    ) -> Result<u8> {
        let destination = Destination::open(run)?;
        let mut reports = report::load_each(files, tool, run.format == Format::Html)?;
        if self.baseline.is_some() || self.pushes() || run.format == Format::Prometheus {
            reports
                .iter()
                .try_for_each(|report| view_checks::check_whole("an input", report))?;
        }
        if !debug_dirs.is_empty()
            || std::env::var_os("DEBUGINFOD_URLS").is_some_and(|urls| !urls.is_empty())
        {
            // The baseline is matched by names, so it has to get the same ones.
            reports.extend(output.filter.baseline.take());
            report::name_saved(
                &mut reports,
                &Naming {
                    debug_dirs,
                    ..Naming::default()
                },
                &run.log,
            );
            output.filter.baseline = self.baseline.as_ref().and_then(|_| reports.pop());
        }
        output.filter.merge_inputs = reports.len() > 1;
        let report = report::merge_reports(reports).context("cannot merge the inputs")?;
        output.filter.check_baseline(&report)?;
        view_checks::check_input(&output.filter, self.min, &report)?;
        for warning in &report.warnings {
            run.log.print_warning(warning);
        }
        let Finished { render, verdict } = output.finish(report, None);
        if let Some(render) = render {
            destination.write_only(&render, &run.log)?;
        }
        verdict.map(|()| 0)
    }
}

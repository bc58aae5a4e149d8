//! The options of the three stack tools.

use super::args::{LIMITS, OUTPUT, TARGETS, capacity};
use super::presenter::StackOutput;
use super::service_args::PushArgs;
use super::stack_options::StackOptions;
use super::units;
use super::view_checks::{self, Least};
use crate::bpf::SizeFilter;
use crate::error::usage;
use crate::limits::Limits;
use crate::model::{Measure, Source, ToolName};
use crate::objects::allocators::Function;
use crate::objects::symbols::Naming;
use crate::report::format::metrics::Exporter;
use crate::report::format::stack_metrics::StackMetrics;
use crate::report::format::{Format, TextOptions};
use crate::report::{self, Filter, FunctionFilter, Report, Suppressions};
use crate::run::{Destination, Finished, Output, Run, hurry_flag};
use crate::target::Selection;
use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use regex::RegexSet;
use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

pub const FILTERS: &str = "Filters";
pub const SAVED: &str = "Saved reports";

const MAX_HOLD_VARIABLE: &str = "MEMTAP_MAX_HOLD";

#[derive(Args)]
pub struct StackArgs {
    /// Only the first N stacks, after filtering [default: 10 on a terminal, or else all]
    #[arg(short, long, value_name = "N", help_heading = FILTERS)]
    top: Option<usize>,
    /// Only stacks that weigh N or more
    #[arg(short, long, value_name = "N", value_parser = Least::parse, help_heading = FILTERS)]
    min: Option<Least>,
    /// Drop stacks in which a frame or its module matches one of these regular expressions
    #[arg(short, long, value_name = "A,B", help_heading = FILTERS)]
    exclude: Vec<String>,
    /// Keep only stacks in which a frame or its module matches one of these
    #[arg(long, value_name = "A,B", help_heading = FILTERS)]
    include: Vec<String>,
    /// Merge stacks by their innermost N frames, before ranking
    #[arg(long, value_name = "N", help_heading = FILTERS)]
    depth: Option<NonZeroUsize>,
    /// Merge the same stack across processes, such as a server's workers
    #[arg(long, help_heading = FILTERS)]
    merge: bool,
    /// Show the Python interpreter's own frames in text and SVG, too
    #[arg(long, help_heading = OUTPUT)]
    all_frames: bool,
    /// What sorts, filters and sizes the stacks; time is for malloc-stacks --source faults
    #[arg(long, help_heading = OUTPUT)]
    weight: Option<Measure>,
    /// List each function's weight, with and without its callees; -t and -m then choose among functions
    #[arg(long, help_heading = OUTPUT)]
    by_function: bool,

    /// Render a saved JSON report, without privileges; several merge into one
    #[arg(long, value_name = "FILE", num_args = 1.., help_heading = SAVED)]
    pub input: Vec<PathBuf>,
    /// Show the change against this saved report
    #[arg(long, value_name = "FILE", conflicts_with = "delta", help_heading = SAVED)]
    baseline: Option<PathBuf>,
    #[command(flatten)]
    push: PushArgs,

    /// Only allocations of at least this size
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = TARGETS)]
    min_size: Option<u64>,
    /// Only allocations of at most this size
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = TARGETS)]
    max_size: Option<u64>,
    /// Take one sample in about this many bytes, and report estimates
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = TARGETS)]
    sample: Option<u64>,
    /// Detach and report once tracing takes this share of the target's time, such as 20%
    #[arg(long, value_name = "PERCENT", value_parser = units::percent, help_heading = LIMITS)]
    max_overhead: Option<f64>,
    /// Distinct stacks that can be kept; the rest share one labelled row
    #[arg(long, value_name = "N", default_value_t = Limits::default().stacks, value_parser = capacity(), help_heading = LIMITS)]
    max_stacks: u32,
}

/// For the tools that look inside processes.
#[derive(Args)]
pub struct UserArgs {
    /// A function of the target's own allocator, such as 'alloc:pool_get(_,size)' or 'free:pool_put(_,ptr)'
    #[arg(long, value_name = "KIND:NAME(ARGS)", help_heading = TARGETS)]
    pub allocator: Vec<Function>,
    /// Also look here for separate debug files; with --input, name the report's frames from them
    #[arg(long, value_name = "DIR", help_heading = OUTPUT)]
    debug_dir: Vec<PathBuf>,
    /// The frames of a user stack that are kept
    #[arg(long, value_name = "N", default_value_t = Limits::default().depth, value_parser = value_parser!(u32).range(2..=16_384), help_heading = LIMITS)]
    max_depth: u32,
    /// Sample calls with a stub inside the target, for a few percent of its CPU; this changes its code until the tool stops
    #[arg(long, conflicts_with = "no_hold", help_heading = TARGETS)]
    pub in_process: bool,
    /// Use no ptrace, for a target that needs it itself; a new process then runs a while before its probes are in
    #[arg(long, help_heading = TARGETS)]
    no_hold: bool,
    /// The longest that a held process waits for the tool [default: MEMTAP_MAX_HOLD, or 200ms]
    #[arg(long, value_name = "TIME", value_parser = units::period, conflicts_with = "no_hold", help_heading = LIMITS)]
    max_hold: Option<Duration>,
}

impl UserArgs {
    pub fn debug_dirs(&self) -> Result<Vec<PathBuf>> {
        for dir in &self.debug_dir {
            ensure!(dir.is_dir(), "--debug-dir {} is not a directory", dir.display());
        }
        Ok(self.debug_dir.clone())
    }

    pub fn apply(&self, options: &mut StackOptions, run: &mut Run) -> Result<()> {
        options.allocator = self.allocator.clone();
        options.naming.debug_dirs = self.debug_dirs()?;
        options.in_process = self.in_process;
        options.no_hold = self.no_hold;
        if self.no_hold {
            run.log.say(
                "with --no-hold, a new process runs a while before its probes are in, and one that copies its code \
                 to huge pages is killed by probes in that code",
            );
        }
        run.limits.depth = self.max_depth;
        self.apply_holding(run)?;
        Ok(())
    }

    /// Returns whether a target may be held.
    pub fn apply_holding(&self, run: &mut Run) -> Result<bool> {
        // clap would take the variable for the option itself, and refuse it wherever the option has no use.
        let from_environment = || {
            let text = std::env::var(MAX_HOLD_VARIABLE).ok().filter(|text| !text.is_empty())?;
            Some(units::period(&text).map_err(|error| usage(format!("{MAX_HOLD_VARIABLE}: {error}"))))
        };
        run.limits.hold = self.max_hold.map(Ok).or_else(from_environment).unwrap_or(Ok(run.limits.hold))?;
        Ok(!self.no_hold)
    }
}

/// Commas inside brackets, as in `a{1,3}`, belong to the expression.
fn split_patterns(lists: &[String]) -> Vec<String> {
    let mut patterns = Vec::new();
    for list in lists {
        let (mut depth, mut escaped) = (0i32, false);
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
        patterns
            .extend(list.split(is_separator).map(str::trim).filter(|pattern| !pattern.is_empty()).map(String::from));
    }
    patterns
}

fn compile(option: &str, patterns: &[String]) -> Result<RegexSet> {
    RegexSet::new(patterns).map_err(|error| {
        usage(format!("{option}: {error}\nput a backslash before a character that is meant literally"))
    })
}

impl StackArgs {
    pub fn pushes(&self) -> bool {
        self.push.push.is_some()
    }

    pub fn options(&self, run: &mut Run) -> Result<StackOptions> {
        let min_size = self.min_size.unwrap_or(0);
        if self.max_size.is_some_and(|max| max < min_size) {
            return Err(usage("--max-size is below --min-size, so nothing could be counted"));
        }
        if self.sample.is_some_and(|sample| !(1..=1 << 32).contains(&sample)) {
            return Err(usage("--sample is from 1 byte to 4G"));
        }
        (run.max_overhead, run.limits.stacks) = (self.max_overhead, self.max_stacks);
        let naming = Naming { hurry: hurry_flag(), ..Naming::default() };
        let sizes = SizeFilter { min: min_size, max: self.max_size, sample: self.sample };
        Ok(StackOptions { naming, sizes, ..StackOptions::default() })
    }

    /// `source` is that of the trace to come, which the baseline must share.
    pub fn output(&self, tool: ToolName, source: Source, run: &Run) -> Result<StackOutput> {
        let (include, exclude) = (split_patterns(&self.include), split_patterns(&self.exclude));
        let terminal =
            run.format == Format::Text && matches!(run.output, Output::Stdout) && std::io::stdout().is_terminal();
        view_checks::check_format(run.format, self.by_function)?;
        self.check_effects(source, run)?;
        // A few faults on huge pages can outweigh all the others. What scripts read keeps its count.
        let is_picture = terminal || run.format == Format::Svg;
        let for_people = (source == Source::Faults && is_picture && self.min.is_none()).then_some(Measure::Bytes);
        let mut filter = Filter {
            weight: self.weight.or(for_people),
            include: compile("--include", &include)?,
            exclude: compile("--exclude", &exclude)?,
            suppressions: Suppressions::default(),
            hides_interpreter: !self.all_frames && matches!(run.format, Format::Text | Format::Svg),
            depth: self.depth.map(NonZeroUsize::get),
            merge_processes: self.merge,
            merge_inputs: false,
            baseline: self.baseline.as_ref().map(|path| report::load(path, tool)).transpose()?,
            min: self.min.map_or(0, Least::amount),
            // A terminal's summary and the metrics are of all the stacks, so they apply this for themselves.
            top: self.top.filter(|_| !terminal && run.format != Format::Prometheus || self.by_function),
        };
        if self.baseline.is_some() && run.format == Format::Prometheus {
            return Err(usage("Prometheus works out changes for itself; leave out --baseline"));
        }
        if let Some(baseline) = &filter.baseline {
            view_checks::check_whole("the baseline", baseline)?;
        }
        if self.input.is_empty() {
            filter.check_baseline(&Report { source: Some(source), ..Report::default() })?;
            view_checks::check_trace(&filter, self.min, tool, source)?;
        }
        let functions = self.by_function.then(|| FunctionFilter::taken_from(&mut filter));
        let plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        let text = TextOptions { terminal, colour: terminal && !plain, exclude, top: self.top, min: filter.min };
        let metrics =
            (run.format == Format::Prometheus).then(|| StackMetrics::new(Exporter::new(tool, &run.labels), self.top));
        let (pusher, log) = (self.push.pusher(run)?, run.log.clone());
        Ok(StackOutput { filter, functions, format: run.format, text, metrics, pusher, fail_over: None, log })
    }

    /// Refuses the options that this output, or these stacks, would make nothing of.
    fn check_effects(&self, source: Source, run: &Run) -> Result<()> {
        let is_of_kernel = matches!(source, Source::Kernel | Source::Kmalloc);
        let shows_stacks = run.format == Format::Json || !(self.by_function || run.format == Format::Prometheus);
        let is_only_pushed = matches!(run.output, Output::Nowhere);
        let useless = if self.all_frames && is_of_kernel {
            "--all-frames is for Python's stacks, and these are the kernel's"
        } else if self.all_frames && !matches!(run.format, Format::Text | Format::Svg) {
            "--all-frames is for text and SVG, since the other formats always have every frame"
        } else if self.merge && is_of_kernel {
            "--merge has nothing to do, since the kernel's stacks are always merged across processes"
        } else if self.merge && self.baseline.is_some() {
            "--merge has nothing to do, since --baseline always merges stacks across processes"
        } else if self.merge && !shows_stacks && self.min.is_none() {
            "--merge has nothing to do, since functions are always added up across processes"
        } else if self.by_function && is_only_pushed {
            "--by-function makes a table, and --push sends stacks"
        } else if run.check && self.weight.is_some_and(|weight| weight != Measure::Time) {
            "--check prints no report for --weight to sort"
        } else {
            return Ok(());
        };
        Err(usage(format!("{useless}; leave it out")))
    }

    /// Whether the order of the stacks shows in the output, or decides which are in it.
    pub fn shows_ranking(&self, run: &Run) -> bool {
        let has_rates = matches!(run.format, Format::Text | Format::Json | Format::Csv);
        (has_rates && !matches!(run.output, Output::Nowhere))
            || (self.top.is_some() && run.format != Format::Prometheus)
    }

    pub fn require_target(&self, run: &Run, alternative: &str) -> Result<()> {
        if run.target.selection == Selection::All && self.input.is_empty() && !run.check {
            return Err(usage(format!(
                "say what to trace: -p PID, -- COMMAND, --name NAME{alternative} or --cgroup PATH"
            )));
        }
        Ok(())
    }

    /// `--input`.
    pub fn render_saved(
        &self,
        tool: ToolName,
        run: &Run,
        mut output: StackOutput,
        debug_dirs: Vec<PathBuf>,
    ) -> Result<u8> {
        let destination = Destination::open(run)?;
        let mut reports = report::load_each(&self.input, tool)?;
        if self.baseline.is_some() || self.pushes() || run.format == Format::Prometheus {
            reports.iter().try_for_each(|report| view_checks::check_whole("an input", report))?;
        }
        if !debug_dirs.is_empty() || std::env::var_os("DEBUGINFOD_URLS").is_some_and(|urls| !urls.is_empty()) {
            // The baseline is matched by names, so it has to get the same ones.
            reports.extend(output.filter.baseline.take());
            report::name_saved(&mut reports, &Naming { debug_dirs, ..Naming::default() }, &run.log);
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

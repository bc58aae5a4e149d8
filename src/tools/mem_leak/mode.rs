//! The five things that mem-leak can be asked to do. Each has the options that it uses, and no
//! others.

use super::explain::{self, Explain};
use super::groups::{GateArgs, HeapArgs, RankingArgs};
use super::kernel::KernelMode;
use super::report::LeakPresenter;
use super::{Options, Reporter};
use crate::error::usage;
use crate::model::{Recall, Source, ToolName};
use crate::report::SavedFiles;
use crate::report::format::Format::{self, *};
use crate::run::{self, Run};
use crate::source::{ProfileOptions, relatives, restore_process, restore_profile};
use crate::target::Selection;
use crate::text::counted;
use crate::tools::common::args::modes::{Check, Input};
use crate::tools::common::args::{
    CaptureArgs, CommandRole, LogArgs, PidArgs, TraceArgs, UserArgs, ViewArgs, require_target,
};
use anyhow::Result;
use clap::Args;
use std::path::PathBuf;

pub const FORMATS: &[Format] = &[
    Text, Summary, Html, Json, Csv, Folded, Svg, Pprof, Prometheus,
];

const TOOL: ToolName = ToolName::MemLeak;
const NAME: &str = TOOL.as_str();

pub enum Mode {
    Trace(Box<Trace>, Memory),
    Check(Check, Memory),
    Input {
        files: Vec<PathBuf>,
        args: Input,
        gate: GateArgs,
        /// Otherwise the first file tells what they are.
        are_explanations: bool,
    },
    Explain(Box<Explain>),
    Restore(Restore),
}

impl Mode {
    /// Returns the exit status.
    pub fn run(self) -> Result<u8> {
        match self {
            Self::Trace(trace, memory) => trace.run(&memory),
            Self::Check(args, memory) => check(&args, &memory),
            Self::Input {
                files,
                args,
                gate,
                are_explanations,
            } => {
                let mut files = SavedFiles::at(&files);
                if are_explanations || files.start_with_explanation() {
                    explain::render_saved(files, &args, &gate)
                } else {
                    render_saved(files, &args, &gate)
                }
            }
            Self::Explain(explain) => explain.run(),
            Self::Restore(restore) => restore.run(),
        }
    }
}

/// Whose allocations are traced.
pub enum Memory {
    Kernel(KernelMode),
    Processes(Inside),
}

/// The options that are about the inside of a process.
#[derive(Args)]
pub struct Inside {
    #[command(flatten)]
    pub heap: HeapArgs,
    #[command(flatten)]
    pub user: UserArgs,
}

impl Memory {
    fn source(&self) -> Source {
        match self {
            Self::Kernel(_) => Source::Kernel,
            Self::Processes(_) => Source::Heap,
        }
    }

    /// All that decides what is loaded and attached.
    fn options(&self, capture: &CaptureArgs, has_gate: bool, run: &mut Run) -> Result<Options> {
        let mut stacks = capture.options(run)?;
        match self {
            Self::Kernel(mode) => mode.options(stacks, run),
            Self::Processes(Inside { heap, user }) => {
                user.apply(&mut stacks, run)?;
                stacks.means = user.choose_means(has_gate || heap.unreachable, run);
                let profiles = ProfileOptions {
                    left_out_by: heap
                        .unreachable
                        .then_some("--unreachable")
                        // That has the same memory already, as the runtime's mappings.
                        .or(heap.mmap.then_some("--mmap"))
                        .or(user.way_given().filter(|&way| way == "--exact")),
                    writing_forbidden_by: user.forbids_writing(),
                    sample: stacks.sizes.sample,
                };
                Ok(Options {
                    stacks,
                    profiles,
                    mmap: heap.mmap,
                    unreachable: heap.unreachable,
                    ..Options::default()
                })
            }
        }
    }
}

pub struct Trace {
    pub common: TraceArgs,
    pub capture: CaptureArgs,
    pub max_overhead: Option<f64>,
    pub ranking: RankingArgs,
    pub view: ViewArgs,
    pub gate: GateArgs,
}

impl Trace {
    fn run(self, memory: &Memory) -> Result<u8> {
        let Self {
            mut common,
            capture,
            max_overhead,
            ranking,
            view,
            gate,
        } = self;
        let RankingArgs {
            older,
            growing,
            peak,
            holders,
        } = ranking;
        common.pushes = view.pushes();
        let mut run = common.into_run(NAME, FORMATS, CommandRole::Target)?;
        run.max_overhead = max_overhead;
        run.can_be_judged = true;
        // The peak may have been in a process that has exited since.
        if peak {
            run.recall = Recall::Everything;
        }
        if let Memory::Processes(_) = memory {
            require_target(&run, ", --kernel")?;
        }

        let mut output = view.output_of_trace(TOOL, memory.source(), &run)?;
        if growing && !view.shows_ranking(&run) {
            return Err(usage(
                "--growing ranks stacks, and this output has no order; use text or JSON, or add -t",
            ));
        }
        if holders
            && (!matches!(run.format, Text | Summary | Html | Json)
                || matches!(run.output, run::Output::Nowhere))
        {
            return Err(usage(
                "--holders shows only in text, HTML and JSON; `--explain` draws the holders in other formats",
            ));
        }
        gate.apply(&mut run, &mut output)?;

        let older = older.unwrap_or_default();
        let options = Options {
            older,
            growing,
            peak,
            holders,
            has_timeline: run.recall == Recall::Everything
                && (run.is_live || matches!(run.format, Html | Json)),
            ..memory.options(&capture, gate.can_fail(), &mut run)?
        };
        let is_finite = run.target.selection.is_finite();
        let pids = if is_finite {
            run.target.selection.existing()
        } else {
            Vec::new()
        };
        run::trace(
            &run,
            &options,
            LeakPresenter {
                reporter: Reporter::new(&options, &run.log),
                output,
                pids,
            },
        )
    }
}

fn check(args: &Check, memory: &Memory) -> Result<u8> {
    let mut run = Run::new(NAME, args.log.log(NAME));
    run.target = args.target.target(CommandRole::Target)?;
    run.limits = args.limits.limits()?;
    let options = memory.options(&args.capture, false, &mut run)?;
    run::check(run, &options)
}

fn render_saved(files: SavedFiles<'_>, args: &Input, gate: &GateArgs) -> Result<u8> {
    let mut run = Run::new(NAME, args.log.log(NAME));
    args.output.apply(&mut run, FORMATS, args.view.pushes())?;
    args.labels.apply(&mut run, args.view.pushes())?;
    let mut output = args.view.output_of_saved(TOOL, Source::Heap, &run)?;
    gate.apply(&mut run, &mut output)?;
    args.view
        .render_files(files, TOOL, &run, output, args.debug_dirs.checked()?)
}

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    pub pids: PidArgs,
    #[command(flatten)]
    pub log: LogArgs,
}

impl Restore {
    fn run(self) -> Result<u8> {
        let log = self.log.log(NAME);
        let pids = self.pids.sorted();
        Selection::Pids {
            pids: pids.clone(),
            follow: false,
        }
        .check(true)?;
        // Relatives are listed only once the process is restored, since it may fork until then.
        let with_relatives =
            |&pid: &i32| std::iter::once(pid).chain(std::iter::once(pid).flat_map(relatives));
        for pid in pids.iter().flat_map(with_relatives) {
            let functions = restore_process(pid)?;
            let profile = restore_profile(pid)?;
            if let Some(title) = profile {
                log.say(&format!(
                    "turned off the profile of {title} in process {pid}"
                ));
            }
            match functions {
                0 if profile.is_some() => {}
                0 => log.say(&format!("process {pid} is not patched")),
                count => log.say(&format!(
                    "restored {} of process {pid}",
                    counted(count as u64, "function")
                )),
            }
        }
        Ok(0)
    }
}

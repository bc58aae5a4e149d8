//! The options of `--explain`, and of `--input` where that is given explanations.

use super::look::How;
use super::running::Running;
use super::view::View;
use super::{core, machine};
use crate::error::usage;
use crate::model::ToolName;
use crate::report::explanation::{Explanation, FORMATS, LABELS, MACHINE_FORMATS};
use crate::report::format::{Format, page};
use crate::report::overview::Overview;
use crate::report::{Render, SavedFiles, load_explanations};
use crate::run::{self, Destination, Moment, Output, Round, Run, Terminal};
use crate::target::Selection;
use crate::tools::common::args::modes::Input;
use crate::tools::common::args::{
    DebugDirArgs, HoldArgs, LabelArgs, LogArgs, MemoryCapArgs, NameArgs, OutputArgs, PidArgs,
    TARGETS, ViewArgs, select,
};
use crate::tools::mem_leak::groups::GateArgs;
use anyhow::Result;
use clap::{Args, Id};
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

const NAME: &str = ToolName::MemLeak.as_str();

/// The options that need a process which is running.
const OF_THE_LIVING: [&str; 11] = [
    "pid", "name", "cgroup", "follow", "pause", "no_hold", "max_hold", "interval", "duration",
    "keep", "live",
];

/// The options that only `--explain` has.
#[derive(Args)]
pub struct ExplainArgs {
    /// With --explain: keep the process still for the whole reading, however long that takes
    #[arg(long, conflicts_with_all = ["no_hold", "max_hold", "live"], help_heading = TARGETS)]
    pause: bool,
    /// With --explain: read this core file, from the kernel or gcore, without privileges
    #[arg(long, value_name = "FILE", conflicts_with_all = OF_THE_LIVING, help_heading = TARGETS)]
    core: Option<PathBuf>,
    /// With --core: the program and its libraries are under this directory
    #[arg(long, value_name = "DIR", help_heading = TARGETS)]
    sysroot: Option<PathBuf>,
}

impl ExplainArgs {
    /// One of these options, if any was given.
    pub fn given(&self) -> Option<&'static str> {
        let core = self.core.as_ref().map(|_| "--core");
        let sysroot = self.sysroot.as_ref().map(|_| "--sysroot");
        core.or(sysroot).or(self.pause.then_some("--pause"))
    }
}

#[derive(Args)]
pub struct Explain {
    #[command(flatten)]
    pub own: ExplainArgs,
    #[command(flatten)]
    pub memory: MemoryCapArgs,
    #[command(flatten)]
    pub debug_dirs: DebugDirArgs,
    #[command(flatten)]
    pub pids: PidArgs,
    #[command(flatten)]
    pub names: NameArgs,
    #[command(flatten)]
    pub hold: HoldArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub labels: LabelArgs,
    #[command(flatten)]
    pub log: LogArgs,
    // The rest are from groups that it uses only a part of.
    #[arg(skip)]
    pub view: Option<ViewArgs>,
    #[arg(skip)]
    pub follow: bool,
    #[arg(skip)]
    pub live: bool,
    #[arg(skip)]
    pub interval: Option<Duration>,
    #[arg(skip)]
    pub duration: Option<Duration>,
    #[arg(skip)]
    pub keep: Option<NonZeroUsize>,
}

impl Explain {
    /// Those that it takes beside its groups.
    pub fn other_options() -> Vec<Id> {
        let others = ["input", "live", "follow", "interval", "duration", "keep"];
        let all = others.into_iter().chain(ViewArgs::OF_HOLDERS);
        all.map(Id::from).collect()
    }

    fn check_effects(&self) -> Result<()> {
        let useless = if self.own.sysroot.is_some() && self.own.core.is_none() {
            "--sysroot is for --core"
        } else if self.duration.is_some() && self.interval.is_none() && !self.live {
            "--explain answers at once, so --duration is only for -i"
        } else if self.keep.is_some() && self.interval.is_none() {
            "--explain writes one file, so --keep is only for -i"
        } else {
            return Ok(());
        };
        Err(usage(format!("{useless}; add that, or leave it out")))
    }

    fn is_of_machine(&self, run: &Run) -> bool {
        run.target.selection == Selection::All && self.own.core.is_none()
    }

    /// Each reading has a run of its own, so that it has only its own warnings.
    fn settings(&self) -> Result<(Run, How)> {
        let mut run = Run::new(NAME, self.log.log(NAME));
        run.target.selection = select(self.pids.selection(false), &self.names)?;
        let formats = if self.is_of_machine(&run) {
            MACHINE_FORMATS
        } else {
            FORMATS
        };
        self.output.apply(&mut run, formats, false)?;
        apply_labels(&self.labels, &mut run)?;
        if let Output::Dir { keep, .. } = &mut run.output {
            *keep = self.keep;
        }
        run.limits.memory = self.memory.checked()?;
        run.interval = self.interval;
        run.duration = self.duration;
        let how = How {
            may_hold: self.hold.apply(&mut run)?,
            pause: self.own.pause,
            debug_dirs: self.debug_dirs.checked()?,
        };
        Ok((run, how))
    }

    pub fn run(self) -> Result<u8> {
        self.check_effects()?;
        let (run, how) = self.settings()?;
        if let Some(path) = &self.own.core {
            let view = View::of(self.view.as_ref())?;
            let destination = Destination::open(&run)?;
            let explanation = core::explain(path, self.own.sysroot.as_deref(), how, &run)?;
            destination.write_only(&view.render(explanation, &run)?, &run.log)?;
            return Ok(0);
        }
        let terminal = self.live.then(Terminal::claim).transpose()?;
        let _watchdog = run::Watchdog::for_one_look(&run.log)?;
        if self.is_of_machine(&run) && self.own.pause {
            return Err(usage(
                "the account of the machine pauses nothing; add a target, or leave out --pause",
            ));
        }
        let running = (!self.is_of_machine(&run)).then(|| Running::new(&run, self.follow));
        let running = running.transpose()?;
        let first = |how: &How, run: &Run| match &running {
            Some(running) => running.first(how, run),
            None => machine::explain(run),
        };
        let view = View::of(self.view.as_ref())?;
        if self.interval.is_none() && !self.live {
            let destination = Destination::open(&run)?;
            destination.write_only(&view.render(first(&how, &run)?, &run)?, &run.log)?;
            return Ok(0);
        }
        let mut number = 0;
        let look = || {
            let (run, how) = self.settings()?;
            let found = match &running {
                Some(running) if number > 0 => running.again(&how, &run)?,
                _ => Some(first(&how, &run)?),
            };
            let Some(mut explanation) = found else {
                return Ok(if running.as_ref().is_some_and(|it| it.has_ended(&run)) {
                    Round::End
                } else {
                    Round::Nothing
                });
            };
            number += 1;
            explanation.number = (!self.live).then_some(number);
            view.apply(&mut explanation, &run)?;
            let overview = if self.live {
                explanation.overview()
            } else {
                Overview::default()
            };
            let write = move |format, out: &mut dyn Write| explanation.write(format, out);
            Ok(Round::Report(Moment::new(overview, write).into()))
        };
        match (terminal, self.interval) {
            (None, Some(interval)) => run::repeat(&run, interval, look)?,
            (Some(terminal), _) => run::repeat_live(&run, terminal, look)?,
            (None, None) => {}
        }
        Ok(0)
    }
}

fn apply_labels(labels: &LabelArgs, run: &mut Run) -> Result<()> {
    labels.apply(run, false)?;
    match run.labels.iter().find(|(key, _)| LABELS.contains(&&**key)) {
        Some((key, _)) => Err(usage(format!(
            "the tool sets {key} itself; choose another key"
        ))),
        None => Ok(()),
    }
}

/// `--input`.
pub fn render_saved(files: SavedFiles<'_>, args: &Input, gate: &GateArgs) -> Result<u8> {
    let debug_dir = (!args.debug_dirs.checked()?.is_empty()).then_some("--debug-dir");
    let of_stacks = args.view.option_of_stacks().or(gate.given());
    if let Some(option) = of_stacks.or(debug_dir) {
        return Err(usage(format!(
            "{option} is for a report of stacks, and the input is an explanation; leave it out"
        )));
    }
    let mut run = Run::new(NAME, args.log.log(NAME));
    let mut all = load_explanations(files)?;
    let has_machine = all.iter().any(|it| it.machine.is_some());
    let formats = if has_machine {
        MACHINE_FORMATS
    } else {
        FORMATS
    };
    args.output.apply(&mut run, formats, false)?;
    apply_labels(&args.labels, &mut run)?;
    let view = View::of(Some(&args.view))?;
    let destination = Destination::open(&run)?;
    for one in &mut all {
        one.warnings.iter().for_each(|it| run.log.print_warning(it));
        view.apply(one, &run)?;
    }
    if run.format == Format::Html {
        let overview = Overview {
            chart: Explanation::chart_of(&all),
            ..Explanation::combined(all)?.overview()
        };
        let render: Render<'_> = Box::new(|out| page::write(&overview, out));
        return destination.write_only(&render, &run.log).map(|()| 0);
    }
    if !run.format.can_repeat() {
        all = vec![Explanation::combined(all)?];
    }
    let render: Render<'_> =
        Box::new(|out| all.iter().try_for_each(|it| it.write(run.format, out)));
    destination.write_only(&render, &run.log)?;
    Ok(0)
}

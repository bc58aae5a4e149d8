//! kmalloc-top's command line.

use super::Options;
use crate::model::{Source, ToolName};
use crate::report::format::Format::{self, *};
use crate::run::trace;
use crate::tools::common::Cli;
use crate::tools::common::args::modes::{of_check, of_input, options_of};
use crate::tools::common::args::{Common, DebugDirArgs, HoldArgs, Only, StackArgs, TARGETS, only};
use crate::tools::common::counted_stacks::CountedPresenter;
use crate::tools::common::kernel_stacks::FrameOptions;

const FORMATS: &[Format] = &[
    Text, Summary, Html, Json, Csv, Folded, Svg, Pprof, Prometheus,
];

const EXAMPLES: &str = "\
Examples:
  kmalloc-top -t 20 -e ext4,xfs                    the top 20 paths outside two file systems, until Ctrl-C
  kmalloc-top -c 'sleep 1' -m 100                  the whole system, for a second
  kmalloc-top --only --weight bytes -- make        the bytes that one command asks for
  kmalloc-top -p 812 --user-stacks -t 5            the lines of a process that make the kernel allocate
  kmalloc-top -d 10s -o kmalloc.svg";

/// Shows the kernel's busiest paths to kmalloc
#[derive(clap::Parser)]
#[command(name = Self::NAME, version, after_help = EXAMPLES, mut_arg("format", only(FORMATS)))]
#[command(mut_arg("output", |arg| arg.allow_hyphen_values(true)))]
#[command(mut_args(of_check(&[options_of::<Only>(), options_of::<ProcessFrameArgs>()])), mut_args(of_input(&[])))]
pub struct KmallocTop {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    only: Only,
    #[command(flatten)]
    stacks: StackArgs,
    #[command(flatten)]
    user: ProcessFrameArgs,
}

#[derive(clap::Args)]
struct ProcessFrameArgs {
    /// Follow each stack from the kernel into the process, down to its line
    #[arg(long, help_heading = TARGETS)]
    user_stacks: bool,
    #[command(flatten)]
    debug_dirs: DebugDirArgs,
    #[command(flatten)]
    hold: HoldArgs,
}

impl Cli for KmallocTop {
    const TOOL: ToolName = ToolName::KmallocTop;

    fn run(self) -> anyhow::Result<u8> {
        let Self {
            mut common,
            only,
            stacks,
            user,
        } = self;
        // The classic script passed -o on to SystemTap, where -p4 means "compile only".
        let for_stap = common.trace.output.output.take_if(|value| {
            value
                .to_str()
                .is_some_and(|text| text.trim().len() > 1 && text.trim().starts_with('-'))
        });
        let for_stap = for_stap
            .map(|value| value.to_string_lossy().replace("-p 4", "-p4"))
            .unwrap_or_default();
        let (checks, ignored): (Vec<&str>, Vec<&str>) =
            for_stap.split_whitespace().partition(|word| *word == "-p4");
        common.check |= !checks.is_empty();

        let role = only.role(&common.trace.target)?;
        common.trace.pushes = stacks.view.pushes();
        let mut run = common.into_run(Self::NAME, FORMATS, role)?;
        run.count_by_intervals_if_forgetting();
        if !ignored.is_empty() {
            run.log.print_warning(&format!(
                "ignoring the SystemTap option `{}`; for a file of that name, start it with ./",
                ignored.join(" ")
            ));
        }
        let output = stacks.output(Self::TOOL, Source::Kmalloc, &run)?;
        if !stacks.input.is_empty() {
            return stacks.view.render_saved(
                &stacks.input,
                Self::TOOL,
                &run,
                output,
                user.debug_dirs.checked()?,
            );
        }
        let mut options = stacks.options(&mut run)?;
        let frames = FrameOptions {
            debug_dirs: user.debug_dirs,
            hold: user.hold,
            of_view: stacks.view.about_processes(),
        };
        frames.apply(user.user_stacks, &mut options, &mut run)?;
        let builder = options.builder(Self::TOOL, Source::Kmalloc, Vec::new(), &run.log);
        let if_empty = options.if_empty("nothing that was traced called kmalloc; trace for longer");
        trace(
            &run,
            &Options {
                stacks: options,
                user_stacks: user.user_stacks,
            },
            CountedPresenter {
                builder,
                if_empty,
                output,
            },
        )
    }
}

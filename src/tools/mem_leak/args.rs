//! mem-leak's command line: every option that it has, and how they become a `Mode`.

use super::explain::{Explain, ExplainArgs};
use super::groups::{GateArgs, HeapArgs, RankingArgs};
use super::kernel::KernelMode;
use super::mode::{FORMATS, Inside, Memory, Mode, Restore, Trace};
use crate::error::usage;
use crate::model::ToolName;
use crate::tools::common::Cli;
use crate::tools::common::args::modes::{Check, Input, of_check, of_input, only_with, options_of};
use crate::tools::common::args::{
    Common, DebugDirArgs, HoldArgs, StackArgs, TARGETS, TraceArgs, UserArgs, ViewArgs, only,
};
use crate::tools::common::kernel_stacks::FrameOptions;

const EXAMPLES: &str = "\
Examples:
  mem-leak --explain                               where the machine's memory is, and who holds it
  mem-leak --explain -p 812                        why a process is big, and who holds its heap
  mem-leak --explain --core core.812               the same from a core file
  mem-leak --explain -p 812 --baseline old.json    which holder has grown since -o old.json
  mem-leak -p 812 -d 60s -t 5                      what a server allocated and kept, in a minute
  mem-leak -p 812 --live                           the same as it happens, on a screen like top's
  mem-leak -p 812 -d 60s -o leak.html              the same as one page, for a ticket
  mem-leak -p 812 -d 60s -t 5 --exact              the same with every block counted, however busy it is
  mem-leak -p 812 -d 60s --by-function -t 20       the functions that hold it, where many stacks share it
  mem-leak -p 812 -d 5m --growing -t 3             what grows steadily, ahead of caches and pools
  mem-leak -p 812 -d 60s --unreachable             what nothing points to any more
  mem-leak --unreachable --fail-over 0 -- ./test   fail a build on any leak
  mem-leak --name app -i 5m --delta --output-dir reports --keep 2000
  mem-leak --kernel -d 60s --older 30s -t 10       kernel memory that stays
  mem-leak --kernel -p 812 -d 60s -t 5             the lines of a process that it stays for
  mem-leak --input new.json --baseline old.json -o change.svg";

/// Shows what was allocated while tracing and never freed, and why a process is big
#[derive(clap::Parser)]
#[command(name = Self::NAME, version, after_help = EXAMPLES, mut_arg("format", only(FORMATS)))]
#[command(mut_args(of_check(&[options_of::<MemoryArgs>(), options_of::<UserArgs>()])))]
#[command(mut_args(of_input(&[options_of::<GateArgs>(), vec!["explain".into()]])))]
#[command(mut_args(only_with::<Explain>("explain", &[Explain::other_options()])), mut_args(only_with::<Restore>("restore", &[])))]
pub struct MemLeak {
    #[command(flatten)]
    common: Common,
    /// Say at once what the target's memory is and why, or with no target the machine's; traces
    /// nothing
    #[arg(long, help_heading = TARGETS)]
    explain: bool,
    #[command(flatten)]
    explaining: ExplainArgs,
    #[command(flatten)]
    memory: MemoryArgs,
    #[command(flatten)]
    ranking: RankingArgs,
    /// Undo what was left in a process when its tool was killed, such as the stub, and trace nothing
    #[arg(long, requires = "pid", help_heading = TARGETS)]
    restore: bool,
    #[command(flatten)]
    gate: GateArgs,
    #[command(flatten)]
    stacks: StackArgs,
    #[command(flatten)]
    user: UserArgs,
}

#[derive(clap::Args)]
struct MemoryArgs {
    #[command(flatten)]
    heap: HeapArgs,
    /// The kernel's slab objects, pages, vmalloc and per-CPU memory: all, or what the target
    /// allocates
    #[arg(long, conflicts_with_all = of_heaps_only(), help_heading = TARGETS)]
    kernel: bool,
    /// With --kernel, follow each stack into the process, down to its line [default: with a target]
    #[arg(long, requires = "kernel", help_heading = TARGETS)]
    user_stacks: bool,
    /// With --kernel and a target, keep only the kernel's frames
    #[arg(long, requires = "kernel", conflicts_with = "user_stacks", help_heading = TARGETS)]
    no_user_stacks: bool,
}

/// The options about the inside of a process, less those that its stacks need.
fn of_heaps_only() -> Vec<clap::Id> {
    let for_stacks = [options_of::<DebugDirArgs>(), options_of::<HoldArgs>()].concat();
    let mut options = options_of::<Inside>();
    options.retain(|option| !for_stacks.contains(option));
    options
}

impl MemoryArgs {
    fn with(self, user: UserArgs, view: &ViewArgs) -> Memory {
        if self.kernel {
            Memory::Kernel(KernelMode {
                user_stacks: (self.user_stacks || self.no_user_stacks).then_some(self.user_stacks),
                frames: FrameOptions {
                    debug_dirs: user.debug_dirs,
                    hold: user.hold,
                    of_view: view.about_processes(),
                },
            })
        } else {
            Memory::Processes(Inside {
                heap: self.heap,
                user,
            })
        }
    }
}

impl MemLeak {
    /// Nothing that was typed is dropped here, since clap has refused each option that the mode has
    /// no field for.
    fn into_mode(self) -> Mode {
        let Self {
            common,
            explain,
            explaining,
            memory,
            ranking,
            restore,
            gate,
            stacks,
            user,
        } = self;
        let StackArgs {
            view,
            input,
            max_overhead,
            capture,
        } = stacks;
        if restore {
            let TraceArgs { target, log, .. } = common.trace;
            Mode::Restore(Restore {
                pids: target.pids,
                log,
            })
        } else if explain && input.is_empty() {
            let TraceArgs {
                target,
                output,
                labels,
                log,
                limits,
                duration,
                interval,
                keep,
                live,
                ..
            } = common.trace;
            Mode::Explain(Box::new(Explain {
                follow: target.follow,
                live,
                duration,
                interval,
                keep,
                view: Some(view),
                own: explaining,
                memory: limits.memory,
                debug_dirs: user.debug_dirs,
                pids: target.pids,
                names: target.names,
                hold: user.hold,
                output,
                labels,
                log,
            }))
        } else if !input.is_empty() {
            let TraceArgs {
                output,
                labels,
                log,
                ..
            } = common.trace;
            let args = Input {
                view,
                debug_dirs: user.debug_dirs,
                output,
                labels,
                log,
            };
            Mode::Input {
                files: input,
                args,
                gate,
                are_explanations: explain,
            }
        } else if common.check {
            let TraceArgs {
                target,
                limits,
                log,
                ..
            } = common.trace;
            Mode::Check(
                Check {
                    target,
                    capture,
                    limits,
                    log,
                },
                memory.with(user, &view),
            )
        } else {
            let memory = memory.with(user, &view);
            let trace = Trace {
                common: common.trace,
                capture,
                max_overhead,
                ranking,
                view,
                gate,
            };
            Mode::Trace(Box::new(trace), memory)
        }
    }
}

impl Cli for MemLeak {
    const TOOL: ToolName = ToolName::MemLeak;

    fn run(self) -> anyhow::Result<u8> {
        // clap lets a required option be missing if another that was given conflicts with it.
        if let Some(option) = self.explaining.given().filter(|_| !self.explain) {
            return Err(usage(format!(
                "{option} is for --explain; add that, or leave it out"
            )));
        }
        if (self.memory.user_stacks || self.memory.no_user_stacks) && !self.memory.kernel {
            return Err(usage(
                "--user-stacks and --no-user-stacks are for --kernel; add that, or leave them out",
            ));
        }
        self.into_mode().run()
    }
}

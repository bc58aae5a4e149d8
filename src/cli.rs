//! The five command lines.

pub use crate::tools::common::Cli;
pub use crate::tools::kmalloc_top::KmallocTop;
pub use crate::tools::malloc_stacks::MallocStacks;
pub use crate::tools::mem_leak::MemLeak;
pub use crate::tools::mmfilepage::Mmfilepage;
pub use crate::tools::pfaults::Pfaults;

use crate::log::{Level, Log};
use std::process::ExitCode;

pub fn main<T: Cli>() -> ExitCode {
    // Left alone, glibc raises this threshold, and then keeps the large buffers of each file that
    // was read.
    #[cfg(target_env = "gnu")]
    // SAFETY: no pointers, and no other thread yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 512 << 10);
    }
    crate::target::ptracer::allow_fork();
    ExitCode::from(T::parse().run().unwrap_or_else(|error| {
        Log::new(T::NAME, Level::Quiet).error(format!("{error:#}").trim_end());
        crate::error::status_of(&error)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The long options that no conflict keeps from going with `flag`, in alphabetical order.
    fn allowed_with<T: Cli>(flag: &str) -> String {
        let mut command = T::command();
        command.build();
        let mode = command
            .get_arguments()
            .find(|arg| arg.get_long() == Some(flag))
            .unwrap();
        let refuses = |one, other: &clap::Arg| command.get_arg_conflicts_with(one).contains(&other);
        let allowed = command
            .get_arguments()
            .filter(|arg| !refuses(arg, mode) && !refuses(mode, arg));
        let mut names: Vec<&str> = allowed.filter_map(|arg| arg.get_long()).collect();
        names.retain(|name| ![flag, "help", "version"].contains(name));
        names.sort_unstable();
        names.join(" ")
    }

    #[test]
    fn each_mode_of_mem_leak_takes_what_it_uses() {
        assert_eq!(allowed_with::<MemLeak>("restore"), "pid quiet verbose");
        assert_eq!(
            allowed_with::<MemLeak>("explain"),
            "baseline cgroup core debug-dir depth duration follow format input interval keep \
             label live max-hold max-memory min name no-hold output output-dir pause pid quiet sysroot top \
             verbose"
        );
        assert_eq!(
            allowed_with::<MemLeak>("input"),
            "all-frames baseline by-function debug-dir depth exclude explain fail-over format \
             include label merge min output output-dir push push-timeout push-token-file quiet \
             suppress top verbose weight"
        );
        assert_eq!(
            allowed_with::<MemLeak>("check"),
            "allocator buffer-size cgroup command debug-dir exact follow in-process kernel max-depth \
             max-files max-hold max-memory max-processes max-size max-stacks max-threads min-size \
             mmap name no-hold no-return-probes no-user-stacks pid probes quiet sample unreachable user \
             user-stacks verbose"
        );
    }

    #[test]
    fn check_takes_the_options_that_choose_a_tools_hooks() {
        for (allowed, own) in [
            (
                allowed_with::<MallocStacks>("check"),
                "source major slower weight allocator",
            ),
            (allowed_with::<KmallocTop>("check"), "only sample"),
            (
                allowed_with::<Pfaults>("check"),
                "only major slower mapping summary",
            ),
            (allowed_with::<Mmfilepage>("check"), "events wide by-file"),
        ] {
            let allowed: Vec<&str> = allowed.split(' ').collect();
            assert!(
                own.split(' ').all(|name| allowed.contains(&name)),
                "{allowed:?}"
            );
            assert!(
                !allowed.contains(&"wait-all") && !allowed.contains(&"by-command"),
                "{allowed:?}"
            );
        }
    }
}

//! mem-leak --kernel: its hooks, its audits of the slab allocator, and the kernel's own counters.

use super::Options;
use crate::analysis::leaks::Tracker;
use crate::bpf::{Hook, Kernel, Landmarks, Program, Setup, Slabs};
use crate::log::Log;
use crate::model::{KernelCounter, KernelKind, Losses};
use crate::objects::symbols::KernelSymbols;
use crate::run::Run;
use crate::source::Request;
use crate::target::{self, Selection};
use crate::text::human_bytes;
use crate::tools::common::kernel_stacks::{self, FrameOptions};
use crate::tools::common::stack_options::StackOptions;
use anyhow::Result;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// Audits between reports keep `--growing` and `--peak` right, and the table of blocks small.
const AUDIT_PERIOD: Duration = Duration::from_millis(250);
/// They may take one part in this many of the time.
const AUDIT_SHARE: u32 = 25;
const LONGEST_SETTLING: Duration = Duration::from_secs(2);
/// The counters of a busy machine move by less than this for no reason that lasts.
const NOTABLE_GROWTH: i64 = 32 << 20;

/// The options that go with `--kernel`.
pub struct KernelMode {
    /// None unless the user has chosen.
    pub user_stacks: Option<bool>,
    pub frames: FrameOptions,
}

impl KernelMode {
    pub fn options(&self, mut stacks: StackOptions, run: &mut Run) -> Result<Options> {
        let has_target = run.target.selection != Selection::All;
        let user_stacks = self
            .user_stacks
            .unwrap_or_else(|| has_target && can_be_followed(run));
        self.frames.apply(user_stacks, &mut stacks, run)?;
        Ok(Options {
            stacks,
            kernel: true,
            user_stacks,
            has_target,
            ..Options::default()
        })
    }
}

/// A kernel thread has no frames of its own, and those of some processes cannot be read. Their
/// kernel stacks are still worth having.
fn can_be_followed(run: &Run) -> bool {
    let selection = &run.target.selection;
    if selection.check(true).is_err() {
        return false;
    }
    let Some(pid) = selection
        .existing()
        .into_iter()
        .find(|&pid| target::is_closed(pid))
    else {
        return true;
    };
    run.log.warn(format!(
        "the stacks end at the kernel's edge, since to look inside process {pid} needs \
         CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH, or its own user"
    ));
    false
}

pub fn request(mut setup: Setup, options: &Options, kernel: &Kernel) -> Result<Request> {
    kernel.check_kmalloc_tracepoint()?;
    setup.hooks = vec![
        Hook::Kmalloc,
        Hook::SlabAlloc,
        Hook::Kfree,
        Hook::SlabFree,
        Hook::PageFree,
        Hook::PercpuAlloc,
        Hook::PercpuFree,
        Hook::FindPageOrigin,
        Hook::AuditSlabs,
    ];
    // Without names, the slab allocator's pages could not be told from others.
    if KernelSymbols::are_shown() {
        setup.hooks.push(Hook::PageAlloc);
    }
    let bulk_frees = [Hook::BulkFree, Hook::RcuFree].into_iter();
    setup
        .hooks
        .extend(bulk_frees.filter(|&hook| kernel.allows_fentry(hook)));
    Ok(kernel_stacks::request(
        setup,
        &options.stacks,
        options.user_stacks,
    ))
}

pub struct KernelWatch {
    /// None if the allocator's records cannot be read.
    slabs: Option<Slabs>,
    next_audit: Instant,
    usage_at_start: Option<[(KernelKind, i64); 6]>,
    /// It is read before a command that is still running is ended.
    usage_at_end: Option<[(KernelKind, i64); 6]>,
    tracks_pages: bool,
    /// When it began, and what was outstanding before the last wait.
    settling: Option<(Instant, u64)>,
    log: Log,
}

impl KernelWatch {
    pub fn new(program: &Rc<Program>, log: &Log) -> Result<Self> {
        Landmarks::among(&KernelSymbols::load()).load(program)?;
        if !program.has(Hook::PageAlloc) {
            log.warn(
                "whole pages are not tracked, because /proc/kallsyms shows no addresses; that \
                 needs CAP_SYSLOG, and kernel.kptr_restrict below 2",
            );
        }
        let slabs = Slabs::find(program)?;
        anyhow::ensure!(
            slabs.is_some() || program.has(Hook::BulkFree),
            "freed objects would be reported, since this kernel allows no fentry and its slab \
             allocator's records cannot be read; kmalloc-top and `mem-leak --explain` still work"
        );
        Ok(Self {
            slabs,
            next_audit: Instant::now(),
            usage_at_start: None,
            usage_at_end: None,
            tracks_pages: program.has(Hook::PageAlloc),
            settling: None,
            log: log.clone(),
        })
    }

    pub fn begin(&mut self) {
        self.usage_at_start = target::kernel_usage();
    }

    pub fn add_losses(&self, losses: &mut Losses) {
        if !self.tracks_pages {
            losses.unwatched.push("whole pages were not tracked".into());
        }
    }

    /// Drops the objects that were freed with no event.
    fn audit(&mut self, tracker: &mut Tracker) {
        let Some(slabs) = &self.slabs else { return };
        let start = Instant::now();
        match slabs.census(&tracker.slab_pages()) {
            Ok(census) => tracker.drop_freed(&census),
            Err(error) => self.log.warn(format!(
                "freed objects may be reported, since the slabs could not be checked: {error:#}"
            )),
        }
        self.next_audit = start + AUDIT_PERIOD.max(start.elapsed() * AUDIT_SHARE);
    }

    pub fn audit_if_due(&mut self, tracker: &mut Tracker) {
        if Instant::now() >= self.next_audit {
            self.audit(tracker);
        }
    }

    /// Much is freed only after a grace period of RCU, and a process that has exited has yet to be
    /// torn down. So this waits for as long as the total goes on falling for those reasons, and
    /// returns whether it has waited. What a running target frees is no reason, since new blocks are
    /// no longer tracked, and a queue that is in use would seem to empty.
    pub fn settle(&mut self, tracker: &mut Tracker, targets_have_exited: bool) -> bool {
        let before_audit = tracker.kernel_bytes();
        self.audit(tracker);
        self.usage_at_end = target::kernel_usage();
        let outstanding = tracker.kernel_bytes();
        let (start, before) = match self.settling {
            None => (Instant::now(), u64::MAX),
            Some(last_wait) if targets_have_exited => last_wait,
            Some((start, _)) => (start, before_audit),
        };
        let has_fallen = before.saturating_sub(outstanding) > (outstanding / 200).max(64 << 10);
        if outstanding == 0 || !has_fallen || start.elapsed() > LONGEST_SETTLING {
            return false;
        }
        self.settling = Some((start, outstanding));
        // One period may be under way already, and kfree_rcu starts its own only a tick later.
        for _ in 0..2 {
            std::thread::sleep(Duration::from_millis(20));
            wait_for_grace_period();
        }
        std::thread::sleep(Duration::from_millis(20));
        true
    }

    /// Brings the tracker up to date, and sets its totals beside the kernel's.
    pub fn before_report(&mut self, tracker: &mut Tracker) -> Vec<KernelCounter> {
        let now = self.usage_at_end.or_else(target::kernel_usage);
        if self.settling.is_none() {
            self.audit(tracker);
        }
        let tracked = tracker.kernel_bytes_by_kind();
        let pairs = self
            .usage_at_start
            .into_iter()
            .flatten()
            .zip(now.into_iter().flatten());
        pairs
            .map(|((kind, at_start), (_, now))| KernelCounter {
                kind,
                tracked_bytes: tracked.get(&kind).copied().unwrap_or(0),
                growth_bytes: now - at_start,
            })
            .collect()
    }
}

/// It returns at once on a kernel that has CPUs without a tick.
fn wait_for_grace_period() {
    // SAFETY: no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, libc::MEMBARRIER_CMD_GLOBAL, 0, 0) };
}

/// A warning, if what is tracked is less than half of the kernel's growth.
pub fn unexplained_growth(counters: &[KernelCounter], options: &Options) -> Option<String> {
    let (tracked, growth) = KernelCounter::sum(counters);
    if growth < NOTABLE_GROWTH || tracked >= growth as u64 / 2 {
        return None;
    }
    let largest = counters
        .iter()
        .max_by_key(|it| it.growth_bytes.saturating_sub_unsigned(it.tracked_bytes))?;
    let sizes = options.stacks.sizes;
    let causes = [
        (
            sizes.min > 0 || sizes.max.is_some(),
            "sizes that are left out",
        ),
        (
            options.has_target,
            "other processes, which a trace with no target follows",
        ),
        (
            largest.kind == KernelKind::Slab,
            "slabs that are mostly empty",
        ),
        (true, "allocations in bulk, which cannot be traced"),
    ];
    let causes: Vec<_> = causes.iter().filter(|it| it.0).map(|it| it.1).collect();
    Some(format!(
        "the kernel's memory grew by {}, and these stacks have only {}; most of the rest is {}, \
         and may come from {}; `mem-leak --explain` shows who holds it",
        human_bytes(growth),
        human_bytes(tracked),
        largest.kind.words(),
        causes.join(", or from ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: i64 = 1 << 20;

    /// Given the tracked mebibytes and the growth of slab, and then of pages.
    fn warning(figures: [(i64, i64); 2], has_target: bool) -> Option<String> {
        let kinds = [KernelKind::Slab, KernelKind::Pages].into_iter();
        let counters = kinds
            .zip(figures)
            .map(|(kind, (tracked, growth))| KernelCounter {
                kind,
                tracked_bytes: (tracked * MIB) as u64,
                growth_bytes: growth * MIB,
            });
        let options = Options {
            has_target,
            ..Options::default()
        };
        unexplained_growth(&Vec::from_iter(counters), &options)
    }

    #[test]
    fn only_a_large_growth_that_is_mostly_untracked_is_warned_of() {
        assert_eq!(warning([(0, 10), (0, 10)], true), None);
        assert_eq!(warning([(100, 150), (0, 20)], true), None);
        assert_eq!(warning([(0, 150), (0, -140)], true), None);
        let of_target = warning([(0, 160), (2, 2)], true).unwrap();
        assert!(of_target.contains("grew by 162.0 MiB, and these stacks have only 2.0 MiB"));
        assert!(of_target.contains("is slab, and may come from other processes"));
        let of_machine = warning([(60, 70), (0, 60)], false).unwrap();
        assert!(of_machine.contains("is pages, and may come from allocations in bulk"));
    }
}

//! The events for which the kernel did not run a program. `bpf/skips.h` says why that happens, how
//! most are made good, and how the rest are told to be the targets' or not.

use super::types::{counter, skip_kind, skip_limit, skips};
use super::{Hook, Program};
use anyhow::{Context, Result, ensure};
use libbpf_rs::{OpenObject, ProgramMut};
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd};

pub(super) const SWITCH: &str = "on_switch";
const WATCH: &str = "watch_program";
const SETTLE: &str = "settle_skips";
const SPARE: &str = "_spare";

/// For each `skip_kind`.
pub(super) type SkipCounts = [u64; skip_kind::SKIP_KINDS.0 as usize];

/// What the targets may have lost.
pub(super) struct Skipped {
    pub events: u64,
    /// Possible changes of a name or of mapped code.
    pub names: u64,
    pub faults: u64,
}

pub(super) fn is_spare(name: &OsStr) -> bool {
    name.to_string_lossy().ends_with(SPARE)
}

pub(super) fn spare_of(name: &OsStr) -> String {
    format!("{}{SPARE}", name.display())
}

/// None if a skip of the program loses nothing by itself.
fn kind_of(name: &OsStr, section: &OsStr) -> Option<skip_kind> {
    let is_among = |hooks: &[Hook]| hooks.iter().any(|hook| name == hook.name());
    let section = section.to_string_lossy();
    let (_, event) = section
        .split_once('/')
        .filter(|_| Program::is_kernel_hook(&section))?;
    // A target's fault whose start was skipped is counted as lost at its end. A page of tmpfs that
    // was skipped is counted later.
    if name == SWITCH
        || is_spare(name)
        || Hook::is_for_ptracer(name)
        || is_among(Hook::FAULT_STARTS)
        || is_among(&[Hook::LruInsertion])
    {
        return None;
    }
    // Any process can free what a target has allocated, or take its pages away, or become a target.
    let frees = [
        Hook::Kfree,
        Hook::SlabFree,
        Hook::BulkFree,
        Hook::RcuFree,
        Hook::PageFree,
        Hook::PercpuFree,
    ];
    let unmaps = [Hook::UnmapPages, Hook::UnmapHuge, Hook::UnmapPage];
    Some(
        if is_among(&frees)
            || is_among(&unmaps)
            || is_among(&[Hook::CgroupMove])
            || event.starts_with("sched_")
        {
            skip_kind::SKIP_ANYONES_EVENT
        } else if is_among(&[Hook::Rename]) {
            skip_kind::SKIP_ANYONES_NAME
        } else if is_among(&[Hook::CodeChange]) {
            skip_kind::SKIP_OWN_CODE
        } else {
            skip_kind::SKIP_OWN_EVENT
        },
    )
}

fn is_own(kind: skip_kind) -> bool {
    kind.0 >= skip_kind::SKIP_OWN_EVENT.0
}

/// Call it once the other programs are chosen.
pub(super) fn choose_programs(
    object: &mut OpenObject,
    has_spares: bool,
    has_no_skips_to_tell: bool,
) {
    let names: Vec<_> = object
        .progs()
        .map(|program| program.name().to_owned())
        .collect();
    let mut spares = Vec::new();
    let mut can_be_interrupted = false;
    for program in object.progs().filter(|program| program.autoload()) {
        let spare = spare_of(program.name());
        if names.iter().any(|name| *name == *spare) {
            spares.push(spare);
        } else {
            can_be_interrupted |= kind_of(program.name(), program.section()).is_some_and(is_own);
        }
    }
    // Every switch of threads on the machine pays for this hook, so it is left out where it could
    // tell nothing.
    let sees_switches = has_spares || (can_be_interrupted && !has_no_skips_to_tell);
    for mut program in object.progs_mut() {
        let name = program.name().to_owned();
        if is_spare(&name) {
            program.set_autoload(has_spares && spares.iter().any(|spare| name == **spare));
        } else if [SWITCH, WATCH, SETTLE].iter().any(|own| name == *own) {
            program.set_autoload(sees_switches);
        }
    }
}

fn recursion_misses(program: &ProgramMut<'_>) -> u64 {
    let info =
        std::fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_fd().as_raw_fd()));
    let field = |info: String| {
        info.lines()
            .find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse().ok())
    };
    info.ok().and_then(field).unwrap_or(0)
}

impl Program {
    fn skippable(&self) -> impl Iterator<Item = (ProgramMut<'_>, skip_kind)> {
        self.programs().filter_map(|program| {
            kind_of(program.name(), program.section()).map(|kind| (program, kind))
        })
    }

    /// Shows BPF where the kernel counts each program's skips.
    pub(super) fn watch_skips(&self) -> Result<()> {
        if self.named(WATCH).is_none() {
            return Ok(());
        }
        for ((program, kind), index) in self.skippable().filter(|(_, kind)| is_own(*kind)).zip(0..)
        {
            ensure!(
                index < skip_limit::MOST_WATCHED.0.into(),
                "too many BPF programs to watch for skips"
            );
            let arguments = [index, program.as_fd().as_raw_fd() as u64, kind.0.into()];
            self.run(WATCH, &arguments, None)
                .context("cannot watch for skipped events")?;
        }
        Ok(())
    }

    /// The skips so far that were neither made good nor shown to be another process's.
    pub(super) fn open_skips(&self) -> SkipCounts {
        let mut all = SkipCounts::default();
        for (program, kind) in self.skippable() {
            all[kind.0 as usize] += recursion_misses(&program);
        }
        if all == SkipCounts::default() {
            return all;
        }
        // This fails for a CPU that is offline, whose last thread was charged when it left.
        for cpu in 0..libbpf_rs::num_possible_cpus().unwrap_or(0) {
            let _ = self.run(SETTLE, &[], Some(cpu as u32));
        }
        let cpus = self
            .map::<u32, skips>("skips")
            .map(|map| map.per_cpu(&0))
            .unwrap_or_default();
        std::array::from_fn(|kind| {
            let sum = |counts: fn(&skips) -> SkipCounts| {
                cpus.iter().map(|cpu| counts(cpu)[kind]).sum::<u64>()
            };
            // The first also has any that BPF could not tell, and the second any that came since
            // `all` was read.
            let of_targets = all[kind]
                .saturating_sub(sum(|cpu| cpu.of_others))
                .max(sum(|cpu| cpu.of_targets));
            of_targets.saturating_sub(sum(|cpu| cpu.made_good))
        })
    }

    pub(super) fn skipped(&self) -> Skipped {
        let now = self.open_skips();
        let count = |kind: skip_kind| {
            now[kind.0 as usize].saturating_sub(self.skips_at_start[kind.0 as usize])
        };
        Skipped {
            events: count(skip_kind::SKIP_ANYONES_EVENT) + count(skip_kind::SKIP_OWN_EVENT),
            names: count(skip_kind::SKIP_ANYONES_NAME) + count(skip_kind::SKIP_OWN_CODE),
            faults: self.skipped_faults(),
        }
    }

    /// Page faults whose end the kernel kept from us, as it does while any process is using a BPF
    /// map on that CPU.
    fn skipped_faults(&self) -> u64 {
        // The counters are read first, so a fault in between can only lower the difference.
        let skipped = self
            .fault_counters
            .events()
            .saturating_sub(self.count(counter::COUNT_PERF_RUNS));
        // The counters see every process, but a fault of a target's leaves a start with no end.
        let starts = self.count(counter::COUNT_FAULT_STARTS);
        skipped.min(starts.saturating_sub(self.count(counter::COUNT_FAULT_ENDS)))
    }
}

//! A loaded skeleton: its kernel hooks, its gate and its counters.

use super::absent::Tallies;
use super::failures::{explain, keep_log};
use super::map::Map;
use super::perf::{self, FaultCounters};
use super::setup::Loaded;
use super::skips::{self, SkipCounts};
use super::types::{counter, counters, gate, process, process_state};
use super::{Hook, Kernel, Setup, Uprobes};
use crate::limits::Limits;
use crate::model::Totals;
use crate::target::Selection;
use anyhow::{Context, Result, bail};
use libbpf_rs::{Link, MapCore, MapHandle, PrintLevel, ProgramInput, ProgramMut, libbpf_sys};
use plain::Plain;
use std::cell::{Cell, RefCell};
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// How much the program has done so far, roughly.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub events: u64,
    /// What allocator probes have cost the targets.
    pub probe_ns: u64,
    /// Kernel stacks that went through the kernel's unwinder.
    pub kernel_unwinds: u64,
    /// User stacks that were not recognised.
    pub walks: u64,
}

/// In a trace without BPF it is absent: it has no hooks and no maps, and the tool counts for it.
pub struct Program {
    links: Cell<Vec<Link>>,
    pub(super) fault_counters: FaultCounters,
    gate: Cell<gate>,
    gate_map: Option<Map<u32, gate>>,
    counters: Option<Map<u32, counters>>,
    pub(super) tallies: RefCell<Tallies>,
    pub uprobes: Uprobes,
    /// Whether it is the one that `bpf/basic/tier.h` describes.
    pub is_basic: bool,
    /// From before the spares were attached.
    pub(super) skips_at_start: SkipCounts,
    /// The bytes of records that the ring last had to leave unread.
    pub(super) unread: Arc<AtomicU64>,
    skeleton: Option<Loaded>,
}

pub(super) fn find_handle(skeleton: &Loaded, name: &str) -> Result<MapHandle> {
    let map = skeleton.object().maps().find(|map| map.name() == name);
    Ok(MapHandle::try_from(
        &map.with_context(|| format!("no BPF map {name}"))?,
    )?)
}

impl Program {
    pub fn absent() -> Self {
        Self {
            links: Cell::default(),
            fault_counters: FaultCounters::default(),
            gate: Cell::default(),
            gate_map: None,
            counters: None,
            tallies: RefCell::default(),
            uprobes: Uprobes::PerfEvents,
            is_basic: false,
            skips_at_start: SkipCounts::default(),
            unread: Arc::default(),
            skeleton: None,
        }
    }

    pub fn is_absent(&self) -> bool {
        self.skeleton.is_none()
    }

    /// Kernel hooks are live on return, but count nothing until the gate opens.
    pub fn load(
        setup: &Setup,
        kernel: &Kernel,
        limits: &Limits,
        selection: &Selection,
        existing: usize,
    ) -> Result<Self> {
        libbpf_rs::set_print(Some((PrintLevel::Warn, keep_log)));
        let skeleton = setup.load(kernel, limits, selection, existing)?;
        let mut loaded = Self {
            gate_map: Some(Map::new(find_handle(&skeleton, ".data.gate")?)),
            counters: Some(Map::new(find_handle(&skeleton, "counters")?)),
            uprobes: kernel.uprobes(),
            is_basic: kernel.is_basic(),
            skeleton: Some(skeleton),
            ..Self::absent()
        };
        // The first run finds nobody wanted, and only learns who the tool is.
        loaded.seed()?;
        loaded.watch_skips()?;
        loaded.links.set(loaded.attach_hooks(false)?);
        loaded.skips_at_start = loaded.open_skips();
        loaded.fault_counters = loaded.open_fault_counters()?;
        Ok(loaded)
    }

    pub(super) fn is_kernel_hook(section: &str) -> bool {
        ["tp_btf/", "raw_tp/", "fentry/"]
            .iter()
            .any(|kind| section.starts_with(kind))
    }

    fn attach_hooks(&self, for_ptracer: bool) -> Result<Vec<Link>> {
        let mut hooks: Vec<_> = self.programs().collect();
        hooks.retain(|hook| {
            Self::is_kernel_hook(&hook.section().to_string_lossy()) && !skips::is_spare(hook.name())
        });
        hooks.retain(|hook| Hook::is_for_ptracer(hook.name()) == for_ptracer);
        // A spare counts on the hook on switches, and on being the next to run after its own
        // program.
        hooks.sort_by_key(|hook| hook.name() != skips::SWITCH);
        let mut links = Vec::new();
        for hook in hooks {
            let spare = self.named(&skips::spare_of(hook.name()));
            for program in std::iter::once(hook).chain(spare) {
                let action = format!("attach to {}", program.section().display());
                links.push(program.attach().map_err(|error| explain(error, &action))?);
            }
        }
        Ok(links)
    }

    /// `fork` starts the ptracer, which BPF has to know from any other child of the tool.
    pub fn fork_ptracer<T>(&self, fork: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut links = self.attach_hooks(true)?;
        links.extend(self.links.take());
        self.links.set(links);
        self.set_gate(gate {
            forking_ptracer: nix::unistd::gettid().as_raw() as u32,
            ..self.gate.get()
        })?;
        let ptracer = fork();
        self.set_gate(gate {
            forking_ptracer: 0,
            ..self.gate.get()
        })?;
        ptracer
    }

    fn open_fault_counters(&self) -> Result<FaultCounters> {
        let mut kinds = Vec::new();
        if let Ok(program) = self.program(Hook::AnyFault) {
            kinds.push((perf::ALL_FAULTS, program.as_fd().as_raw_fd()));
        }
        for (event, hook) in [
            (perf::MINOR_FAULTS, Hook::MinorFault),
            (perf::MAJOR_FAULTS, Hook::MajorFault),
        ] {
            if let Ok(program) = self.program(hook).or_else(|_| self.program(Hook::Fault)) {
                kinds.push((event, program.as_fd().as_raw_fd()));
            }
        }
        FaultCounters::open(kinds)
    }

    /// Call it now and then, so that faults are seen on a CPU that has come online.
    pub fn renew_fault_counters(&self) {
        self.fault_counters.renew();
    }

    pub(super) fn programs(&self) -> impl Iterator<Item = ProgramMut<'_>> {
        self.skeleton
            .iter()
            .flat_map(|skeleton| skeleton.object().progs_mut())
            .filter(|program| program.autoload())
    }

    pub fn program(&self, hook: Hook) -> Result<ProgramMut<'_>> {
        self.named(hook.name())
            .with_context(|| format!("no BPF program {}", hook.name()))
    }

    pub(super) fn named(&self, name: &str) -> Option<ProgramMut<'_>> {
        self.programs().find(|program| program.name() == name)
    }

    /// Runs a program that is attached to nothing, in this thread or else in an interrupt on `cpu`.
    pub(super) fn run(&self, name: &str, arguments: &[u64], cpu: Option<u32>) -> Result<u32> {
        let mut context: Vec<u8> = arguments
            .iter()
            .flat_map(|argument| argument.to_ne_bytes())
            .collect();
        let input = ProgramInput {
            context_in: (!arguments.is_empty()).then_some(&mut context),
            cpu: cpu.unwrap_or(0),
            flags: if cpu.is_some() {
                libbpf_sys::BPF_F_TEST_RUN_ON_CPU
            } else {
                0
            },
            ..ProgramInput::default()
        };
        let program = self
            .named(name)
            .with_context(|| format!("no BPF program {name}"))?;
        Ok(program
            .test_run(input)
            .with_context(|| format!("cannot run the BPF program {name}"))?
            .return_value)
    }

    pub fn has(&self, hook: Hook) -> bool {
        self.program(hook).is_ok()
    }

    pub fn map<K: Plain, V: Plain>(&self, name: &str) -> Result<Map<K, V>> {
        self.handle(name).map(Map::new)
    }

    pub(super) fn ring(&self) -> Result<MapHandle> {
        self.handle("ring")
    }

    pub(super) fn handle(&self, name: &str) -> Result<MapHandle> {
        const NEED: &str = "that needs BPF on Linux 6.1 or later";
        match find_handle(self.skeleton.as_ref().context(NEED)?, name) {
            Err(_) if self.is_basic => bail!(NEED),
            handle => handle,
        }
    }

    /// Enters these processes, and those in the cgroup if there is one. A `command` counts from its
    /// exec.
    pub fn select(&self, existing: &[i32], command: Option<i32>) -> Result<()> {
        let wanted = self.map::<i32, u32>("wanted")?;
        for pid in existing {
            wanted.set(pid, &process_state::PROCESS_TRACED.0)?;
        }
        if let Some(pid) = command {
            wanted.set(&pid, &process_state::PROCESS_ARMED.0)?;
        }
        self.seed()
    }

    fn seed(&self) -> Result<()> {
        let link = self
            .program(Hook::Seed)?
            .attach()
            .map_err(|error| explain(error, "list the processes"))?;
        let mut tasks = libbpf_rs::Iter::new(&link)?;
        loop {
            match tasks.read(&mut [0; 8]) {
                // The kernel pauses after a million tasks that print nothing.
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                result => return result.map(drop).context("cannot list the processes"),
            }
        }
    }

    /// For `--check`.
    pub fn hooks(&self) -> Vec<String> {
        let mut hooks: Vec<String> = self
            .programs()
            .filter(|program| program.section() != "raw_tp")
            .map(
                |program| match (&*program.section().to_string_lossy(), self.uprobes) {
                    ("perf_event", _) => "perf_event/page-faults".into(),
                    ("uprobe", Uprobes::Multi) => "uprobe.multi".into(),
                    (section, _) => section.into(),
                },
            )
            .collect();
        hooks.sort();
        hooks.dedup();
        hooks
    }

    /// Opens or shuts every hook at once, which attaching and detaching cannot do.
    pub fn set_tracing(&self, on: bool) -> Result<()> {
        self.set_gate(gate {
            tracing: on.into(),
            ..self.gate.get()
        })?;
        if !on {
            self.fault_counters.stop();
        }
        Ok(())
    }

    /// Removes the kernel hooks, which cost a little even while they are shut.
    pub fn detach(&self) {
        self.links.take();
    }

    /// Whether the ring has had to leave records unread, which may still come.
    pub fn has_unread_records(&self) -> bool {
        self.unread.load(Ordering::Relaxed) > 0
    }

    pub fn is_tracing(&self) -> bool {
        self.gate.get().tracing != 0
    }

    pub fn set_stacks_full(&self, full: bool) -> Result<()> {
        if self.gate.get().stacks_full == u32::from(full) {
            return Ok(());
        }
        self.set_gate(gate {
            stacks_full: full.into(),
            ..self.gate.get()
        })
    }

    /// For the settings that a language's runtime has in the gate.
    pub fn change_gate(&self, change: impl FnOnce(gate) -> gate) -> Result<()> {
        self.set_gate(change(self.gate.get()))
    }

    fn set_gate(&self, gate: gate) -> Result<()> {
        self.gate.set(gate);
        self.gate_map.iter().try_for_each(|map| map.set(&0, &gate))
    }

    pub(super) fn count(&self, which: counter) -> u64 {
        let Some(counters) = &self.counters else {
            return self.tallies.borrow().count(which);
        };
        counters
            .per_cpu(&0)
            .iter()
            .fold(0, |sum, cpu| sum.wrapping_add(cpu.value[which.0 as usize]))
    }

    pub fn activity(&self) -> Activity {
        Activity {
            events: self.count(counter::COUNT_EVENTS),
            probe_ns: self.count(counter::COUNT_PROBE_NS),
            kernel_unwinds: self.count(counter::COUNT_UNWINDS),
            walks: self.count(counter::COUNT_WALKS),
        }
    }

    /// What allocator probes have cost each process so far, roughly, by PID.
    pub fn probe_costs(&self) -> Vec<(i32, Duration)> {
        let processes = self.map::<u32, process>("processes");
        let entries = processes.and_then(|map| map.entries()).unwrap_or_default();
        let cost = |(_, it): (u32, process)| (it.pid as i32, Duration::from_nanos(it.probe_ns));
        entries.into_iter().map(cost).collect()
    }

    /// How many children the targets have forked that were not followed, and the first few, each
    /// with its parent's PID.
    pub fn untraced_children(&self) -> (u64, Vec<(i32, i32)>) {
        let first = self.map("untraced").and_then(|map| map.entries());
        (
            self.count(counter::COUNT_UNTRACED_CHILDREN),
            first.unwrap_or_else(|_| self.tallies.borrow().untraced_children.clone()),
        )
    }

    /// What has been counted for the stacks that did not fit.
    pub fn overflow(&self) -> Totals {
        Totals {
            bytes: self.count(counter::COUNT_OVERFLOW_BYTES),
            count: self.count(counter::COUNT_OVERFLOW_COUNT),
            time_ns: self.count(counter::COUNT_OVERFLOW_NS),
        }
    }
}

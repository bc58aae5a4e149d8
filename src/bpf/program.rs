//! Loads a tool's skeleton with the programs that this run needs, and attaches its kernel hooks.

use super::perf::{self, FaultCounters};
use super::types::{counter, counters, gate, settings};
use super::{Kernel, Map, Uprobes, bytes_of};
use anyhow::{Context, Result, anyhow, ensure};
use libbpf_rs::skel::{OpenSkel, Skel, SkelBuilder};
use libbpf_rs::{ErrorKind, Link, MapCore, MapHandle, OpenObject, PrintLevel, ProgramAttachType, ProgramMut};
use plain::Plain;
use std::cell::Cell;
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Mutex;

#[derive(Clone, Copy)]
pub enum Skeleton {
    MallocStacks,
    MemLeak,
    KmallocTop,
    Pfaults,
    Mmfilepage,
}

/// What is decided before loading.
pub struct Setup {
    pub skeleton: Skeleton,
    pub settings: settings,
    /// Programs whose section starts with `?` are loaded only if listed.
    pub optional: Vec<&'static str>,
    /// Map names and their capacities.
    pub sizes: Vec<(&'static str, u32)>,
    /// Kernel allocations are traced, so the stack table must make none of its own.
    pub preallocate_stacks: bool,
}

impl Setup {
    pub fn new(skeleton: Skeleton) -> Self {
        use std::hash::BuildHasher;
        let random = || std::hash::RandomState::new().hash_one(0);
        let (seed, odd) = ([random(), random()], std::array::from_fn(|_| random() | 1));
        let settings = settings { seed, odd, max_size: u64::MAX, ..Default::default() };
        Self { skeleton, settings, optional: Vec::new(), sizes: Vec::new(), preallocate_stacks: false }
    }
}

pub struct Program {
    links: Cell<Vec<Link>>,
    pub(super) fault_counters: FaultCounters,
    gate: Cell<gate>,
    gate_map: Map<u32, gate>,
    counters: Map<u32, counters>,
    pub uprobes: Uprobes,
    skeleton: Box<dyn Skel<'static>>,
}

/// libbpf logs through one global callback.
static LIBBPF_LOG: Mutex<String> = Mutex::new(String::new());

fn keep_log(_: PrintLevel, message: String) {
    if let Ok(mut log) = LIBBPF_LOG.lock()
        && log.len() < 1 << 26
    {
        log.push_str(&message);
    }
}

fn explain(error: libbpf_rs::Error, action: &str) -> anyhow::Error {
    let log = LIBBPF_LOG.lock().map(|mut log| std::mem::take(&mut *log)).unwrap_or_default();
    let lines: Vec<&str> = log.lines().collect();
    let cure = match error.kind() {
        ErrorKind::OutOfMemory => "lower --buffer-size or --max-stacks, or leave the cgroup that is at its limit",
        ErrorKind::PermissionDenied if !log.contains("PROG LOAD LOG") => {
            "BPF needs CAP_BPF and CAP_PERFMON in the initial user namespace, no seccomp filter that forbids it, \
             and no kernel lockdown in confidentiality mode"
        }
        _ => "please report this, with the kernel's version and the lines below",
    };
    anyhow!("cannot {action}: {error}; {cure}\n{}", lines[lines.len().saturating_sub(12)..].join("\n"))
}

fn load<B>(builder: B, setup: &Setup, kernel: &Kernel) -> Result<Box<dyn Skel<'static>>>
where
    B: SkelBuilder<'static>,
    <B::Output as OpenSkel<'static>>::Output: 'static,
{
    // Only this pointer-sized slot leaks; the skeleton closes the object when dropped.
    let slot = Box::leak(Box::new(MaybeUninit::uninit()));
    let mut open = builder.open(slot).map_err(|error| explain(error, "open the BPF program"))?;
    configure(open.open_object_mut(), setup, kernel)?;
    Ok(Box::new(open.load().map_err(|error| explain(error, "load the BPF program"))?))
}

fn configure(object: &mut OpenObject, setup: &Setup, kernel: &Kernel) -> Result<()> {
    for mut map in object.maps_mut() {
        if map.name() == ".rodata.settings" {
            let lock_has_path = (kernel.tracepoint("mmap_lock_released") == Some(3)).into();
            map.set_initial_value(bytes_of(&settings { lock_has_path, ..setup.settings }))?;
        } else if let Some(&(_, entries)) = setup.sizes.iter().find(|(name, _)| map.name() == *name) {
            map.set_max_entries(entries)?;
        }
        if setup.preallocate_stacks && map.name() == "stacks" {
            map.set_map_flags(0)?;
        }
    }
    for mut program in object.progs_mut() {
        if setup.optional.iter().any(|name| program.name() == *name) {
            program.set_autoload(true);
        }
        let section = program.section().to_string_lossy();
        if matches!(&*section, "uprobe" | "uretprobe") && kernel.uprobes() != Uprobes::PerfEvents {
            program.set_attach_type(ProgramAttachType::TraceUprobeMulti);
        }
        if let Some(tracepoint) = section.strip_prefix("tp_btf/").or(section.strip_prefix("raw_tp/")) {
            ensure!(
                !program.autoload() || kernel.tracepoint(tracepoint).is_some(),
                "this kernel has no tracepoint {tracepoint}; it needs CONFIG_FTRACE_SYSCALLS and CONFIG_BPF_EVENTS"
            );
        }
    }
    Ok(())
}

fn find_map<K: Plain, V: Plain>(skeleton: &dyn Skel<'static>, name: &str) -> Result<Map<K, V>> {
    Ok(Map::new(find_handle(skeleton, name)?))
}

fn find_handle(skeleton: &dyn Skel<'static>, name: &str) -> Result<MapHandle> {
    let map = skeleton.object().maps().find(|map| map.name() == name);
    Ok(MapHandle::try_from(&map.with_context(|| format!("no BPF map {name}"))?)?)
}

impl Program {
    /// Kernel hooks are live on return, but count nothing until the gate opens.
    pub fn load(setup: &Setup, kernel: &Kernel) -> Result<Self> {
        libbpf_rs::set_print(Some((PrintLevel::Warn, keep_log)));
        let skeleton = match setup.skeleton {
            Skeleton::MallocStacks => load(super::malloc_stacks::MallocStacksSkelBuilder::default(), setup, kernel),
            Skeleton::MemLeak => load(super::mem_leak::MemLeakSkelBuilder::default(), setup, kernel),
            Skeleton::KmallocTop => load(super::kmalloc_top::KmallocTopSkelBuilder::default(), setup, kernel),
            Skeleton::Pfaults => load(super::pfaults::PfaultsSkelBuilder::default(), setup, kernel),
            Skeleton::Mmfilepage => load(super::mmfilepage::MmfilepageSkelBuilder::default(), setup, kernel),
        }?;
        let mut loaded = Self {
            links: Cell::default(),
            fault_counters: FaultCounters::default(),
            gate: Cell::default(),
            gate_map: find_map(&*skeleton, ".data.gate")?,
            counters: find_map(&*skeleton, "counters")?,
            uprobes: kernel.uprobes(),
            skeleton,
        };
        // The first run finds nobody wanted, and only learns who the tool is.
        loaded.seed()?;
        (*loaded.links.get_mut(), loaded.fault_counters) = loaded.attach()?;
        Ok(loaded)
    }

    fn attach(&self) -> Result<(Vec<Link>, FaultCounters)> {
        let (mut links, mut counters) = (Vec::new(), FaultCounters::default());
        for program in self.programs() {
            let section = program.section().to_string_lossy();
            if ["tp_btf/", "raw_tp/", "fentry/"].iter().any(|kind| section.starts_with(kind)) {
                links.push(program.attach().map_err(|error| explain(error, &format!("attach to {section}")))?);
            } else if section == "perf_event" {
                for (event, not_for) in [(perf::MINOR_FAULTS, "on_major"), (perf::MAJOR_FAULTS, "on_minor")] {
                    if program.name() != not_for {
                        counters.add(event, program.as_fd().as_raw_fd())?;
                    }
                }
            }
        }
        Ok((links, counters))
    }

    fn programs(&self) -> impl Iterator<Item = ProgramMut<'_>> {
        self.skeleton.object().progs_mut().filter(|program| program.autoload())
    }

    pub fn program(&self, name: &str) -> Result<ProgramMut<'_>> {
        self.programs().find(|program| program.name() == name).with_context(|| format!("no BPF program {name}"))
    }

    pub fn map<K: Plain, V: Plain>(&self, name: &str) -> Result<Map<K, V>> {
        find_map(&*self.skeleton, name)
    }

    pub(super) fn ring(&self) -> Result<MapHandle> {
        find_handle(&*self.skeleton, "ring")
    }

    /// Enters the processes in the map `wanted`, or in the cgroup.
    pub fn seed(&self) -> Result<()> {
        let link = self.program("seed")?.attach().map_err(|error| explain(error, "list the processes"))?;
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
            .map(|program| match (&*program.section().to_string_lossy(), self.uprobes) {
                ("perf_event", _) => "perf_event/page-faults".into(),
                ("uprobe" | "uretprobe", Uprobes::Multi | Uprobes::Sessions) => "uprobe.multi".into(),
                (section, _) => section.into(),
            })
            .collect();
        hooks.sort();
        hooks.dedup();
        hooks
    }

    /// Opens or shuts every hook at once, which attaching and detaching cannot do.
    pub fn set_tracing(&self, on: bool) -> Result<()> {
        self.set_gate(gate { tracing: on.into(), ..self.gate.get() })?;
        if !on {
            self.fault_counters.stop();
        }
        Ok(())
    }

    /// Removes the kernel hooks, which cost a little even while they are shut.
    pub fn detach(&self) {
        self.links.take();
    }

    pub fn is_tracing(&self) -> bool {
        self.gate.get().tracing != 0
    }

    pub fn set_stacks_full(&self, full: bool) -> Result<()> {
        if self.gate.get().stacks_full == u32::from(full) {
            return Ok(());
        }
        self.set_gate(gate { stacks_full: full.into(), ..self.gate.get() })
    }

    fn set_gate(&self, gate: gate) -> Result<()> {
        self.gate.set(gate);
        self.gate_map.set(&0, &gate)
    }

    pub fn count(&self, which: counter) -> u64 {
        self.counters.per_cpu(&0).iter().fold(0, |sum, cpu| sum.wrapping_add(cpu.value[which.0 as usize]))
    }

    /// Page faults whose end the kernel kept from us, as it does while any process is using a BPF map on that CPU.
    fn skipped_faults(&self) -> u64 {
        // The counters are read first, so a fault in between can only lower the difference.
        let skipped = self.fault_counters.events().saturating_sub(self.count(counter::COUNT_PERF_RUNS));
        if self.program("on_user_fault").is_err() {
            return skipped;
        }
        // The counters see every process, but a fault of a target's leaves a start with no end.
        let ends = self.count(counter::COUNT_FAULT_ENDS);
        skipped.min(self.count(counter::COUNT_FAULT_STARTS).saturating_sub(ends))
    }

    /// Events for which the kernel did not run a program, because one was already running.
    /// Those that can only have cost a name come second.
    pub(super) fn skipped(&self) -> (u64, u64) {
        let misses = |of_names: bool| {
            let programs = self
                .programs()
                .filter(|it| ["on_code_change", "on_rename"].iter().any(|name| it.name() == *name) == of_names);
            programs.map(|program| recursion_misses(&program)).sum::<u64>()
        };
        (self.skipped_faults() + misses(false), misses(true))
    }
}

fn recursion_misses(program: &ProgramMut<'_>) -> u64 {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_fd().as_raw_fd()));
    let field =
        |info: String| info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse().ok());
    info.ok().and_then(field).unwrap_or(0)
}

//! What is decided before loading, and the loading itself.

use super::failures::explain;
use super::types::{selection, settings};
use super::{Hook, Kernel, Uprobes, bytes_of, skips};
use crate::limits::Limits;
use crate::target::{Selection, cgroup_id};
use anyhow::{Context, Result, ensure};
use libbpf_rs::skel::{OpenSkel, Skel, SkelBuilder};
use libbpf_rs::{OpenObject, ProgramAttachType};
use nix::time::ClockId;
use std::hash::{BuildHasher, RandomState};
use std::mem::MaybeUninit;
use std::time::Duration;

pub(super) type Loaded = Box<dyn Skel<'static>>;
type Configure<'a> = &'a dyn Fn(&mut OpenObject) -> Result<()>;
type Load = fn(Configure<'_>) -> Result<Loaded>;

/// Which allocations count.
#[derive(Clone, Copy, Default)]
pub struct SizeFilter {
    pub min: u64,
    pub max: Option<u64>,
    /// One is taken in about this many bytes.
    pub sample: Option<u64>,
}

/// For the tools that watch faults and pages.
#[derive(Clone, Copy, Default)]
pub struct PageOptions {
    pub major_only: bool,
    pub slower: Duration,
    /// Count each stack's faults, and the bytes that they map.
    pub weighs_faults: bool,
    /// Count each stack's time in faults too.
    pub times_faults: bool,
    /// Say what is mapped where a fault is.
    pub regions: bool,
    pub events_as_one: bool,
    pub by_file: bool,
}

pub struct Setup {
    load: Load,
    /// For a kernel of the basic tier.
    load_basic: Option<Load>,
    /// Programs whose section starts with `?` are loaded only if listed.
    pub hooks: Vec<Hook>,
    pub sizes: SizeFilter,
    pub pages: PageOptions,
    /// Add weights up in the kernel's stack table, and send no record for each event.
    pub counts_in_kernel: bool,
    /// On a kernel of the basic tier, an event comes with a copy of its user stack.
    pub copies_stacks: bool,
    /// Kernel allocations are traced, so the stack table must make none of its own.
    pub preallocate_stacks: bool,
    /// The stack of a kernel allocation goes on into the process.
    pub user_stacks: bool,
}

pub(super) fn load<B>(configure: Configure<'_>) -> Result<Loaded>
where
    B: SkelBuilder<'static> + Default,
    <B::Output as OpenSkel<'static>>::Output: 'static,
{
    // Only this pointer-sized slot leaks; the skeleton closes the object when dropped.
    let slot = Box::leak(Box::new(MaybeUninit::uninit()));
    let mut open = B::default()
        .open(slot)
        .map_err(|error| explain(error, "open the BPF program"))?;
    configure(open.open_object_mut())?;
    Ok(Box::new(
        open.load()
            .map_err(|error| explain(error, "load the BPF program"))?,
    ))
}

impl Setup {
    /// `B` is one of the builders in `full`.
    pub fn new<B>() -> Self
    where
        B: SkelBuilder<'static> + Default,
        <B::Output as OpenSkel<'static>>::Output: 'static,
    {
        Self {
            load: load::<B>,
            load_basic: None,
            hooks: Vec::new(),
            sizes: SizeFilter::default(),
            pages: PageOptions::default(),
            counts_in_kernel: false,
            copies_stacks: false,
            preallocate_stacks: false,
            user_stacks: false,
        }
    }

    /// `B` is the same tool's builder in `basic`.
    pub fn or<B>(self) -> Self
    where
        B: SkelBuilder<'static> + Default,
        <B::Output as OpenSkel<'static>>::Output: 'static,
    {
        Self {
            load_basic: Some(load::<B>),
            ..self
        }
    }

    /// `existing` is the number of processes that will be named to `Program::select`.
    pub(super) fn load(
        &self,
        kernel: &Kernel,
        limits: &Limits,
        chosen: &Selection,
        existing: usize,
    ) -> Result<Loaded> {
        let settings = self.settings(kernel, limits, chosen)?;
        let mut hooks = self.hooks.clone();
        if matches!(chosen, Selection::Cgroup(_)) {
            hooks.push(Hook::CgroupMove);
        }
        let load = match self.load_basic {
            Some(load) if kernel.is_basic() => load,
            _ => kernel.check_is_full().map(|()| self.load)?,
        };
        load(&|object| {
            self.configure_maps(object, &settings, limits, existing)?;
            choose_programs(object, &hooks, kernel)?;
            // A basic kernel runs a program even in an interrupt of itself, and so skips none.
            let has_no_skips_to_tell = *chosen == Selection::All || kernel.is_basic();
            skips::choose_programs(object, kernel.preempts_tracepoints(), has_no_skips_to_tell);
            // It walks no stack, and would allocate all of this map at once.
            if kernel.is_basic() {
                object
                    .maps_mut()
                    .filter(|map| map.name() == "tables")
                    .try_for_each(|mut map| map.set_max_entries(1))?;
            }
            Ok(())
        })
    }

    fn settings(&self, kernel: &Kernel, limits: &Limits, chosen: &Selection) -> Result<settings> {
        let random = || RandomState::new().hash_one(0);
        let ring_size = limits.ring_bytes(self.copies_stacks && kernel.is_basic());
        let mut settings = settings {
            seed: [random(), random()],
            odd: std::array::from_fn(|_| random() | 1),
            code_address_mask: crate::arch::code_address_mask(),
            page_shift: procfs::page_size().ilog2(),
            possible_cpus: libbpf_rs::num_possible_cpus()? as u64,
            tick_ns: Duration::from(ClockId::CLOCK_MONOTONIC_COARSE.res()?).as_nanos() as u64,
            ring_size,
            // All CPUs together can then take only an eighth of the room that is kept for notices.
            ring_credit: libbpf_rs::num_possible_cpus()
                .map_or(0, |cpus| ring_size / 64 / cpus as u64),
            // The array is extra, so a low limit goes without.
            has_thread_array: (limits.threads >= 1024).into(),
            max_depth: limits.depth,
            lock_has_path: (kernel.tracepoint("mmap_lock_released") == Some(3)).into(),
            has_spares: kernel.preempts_tracepoints().into(),
            count_in_kernel: self.counts_in_kernel.into(),
            user_stacks: self.user_stacks.into(),
            min_size: self.sizes.min,
            max_size: self.sizes.max.unwrap_or(u64::MAX),
            sample: self.sizes.sample.unwrap_or(0),
            weighs_faults: self.pages.weighs_faults.into(),
            times_faults: self.pages.times_faults.into(),
            major_only: self.pages.major_only.into(),
            slower_ns: self.pages.slower.as_nanos().try_into().unwrap_or(u64::MAX),
            mappings: self.pages.regions.into(),
            events_as_one: self.pages.events_as_one.into(),
            by_file: self.pages.by_file.into(),
            ..Default::default()
        };
        let mode = match chosen {
            Selection::All => selection::SELECT_ALL,
            Selection::Command | Selection::Pids { follow: true, .. } => selection::SELECT_TREES,
            Selection::Pids { follow: false, .. } => selection::SELECT_PIDS,
            Selection::Name(name) => {
                settings
                    .name
                    .get_mut(..name.len())
                    .context("the name is too long")?
                    .copy_from_slice(name);
                settings.name_length = name.len() as u32;
                selection::SELECT_NAME
            }
            Selection::Cgroup(path) => {
                settings.cgroup = cgroup_id(path)?;
                selection::SELECT_CGROUP
            }
        };
        settings.selection = mode.0;
        Ok(settings)
    }

    fn configure_maps(
        &self,
        object: &mut OpenObject,
        settings: &settings,
        limits: &Limits,
        existing: usize,
    ) -> Result<()> {
        for mut map in object.maps_mut() {
            match map.name().to_str().unwrap_or_default() {
                ".rodata.settings" => map.set_initial_value(bytes_of(settings))?,
                "ring" => map.set_max_entries(settings.ring_size as u32)?,
                "processes" | "interpreters" => map.set_max_entries(limits.processes)?,
                name if name.ends_with("_layouts") => map.set_max_entries(limits.processes)?,
                // A map that grew during a trace of the kernel's allocations would be in its report.
                // There a thread needs its entry only while it maps code.
                "threads" if self.user_stacks => {
                    map.set_max_entries(limits.threads.min(4 * settings.possible_cpus as u32))?;
                    map.set_map_flags(0)?;
                }
                "files" if self.user_stacks => {
                    map.set_max_entries(limits.files)?;
                    map.set_map_flags(0)?;
                }
                "threads" => map.set_max_entries(limits.threads)?,
                "files" | "file_pages" => map.set_max_entries(limits.files)?,
                // There is room for each file to be added by one command and deleted by another.
                "command_pages" => map.set_max_entries(if self.pages.by_file {
                    2 * limits.files
                } else {
                    1
                })?,
                "file_names" => {
                    map.set_max_entries(if self.pages.by_file { limits.files } else { 1 })?
                }
                "fresh_pages" if self.pages.by_file => map.set_max_entries(1 << 16)?,
                // The least used make room, at the price of a fault or two that weigh one page.
                "rss_counts" if self.pages.weighs_faults => map.set_max_entries(1 << 14)?,
                // Each of the four hooks on the kernel's allocators has a slot, as has its spare.
                "kernel_stacks" if self.hooks.contains(&Hook::Kmalloc) => map.set_max_entries(8)?,
                "kernel_walks" if self.hooks.contains(&Hook::Kmalloc) => map.set_max_entries(8)?,
                "wanted" => map.set_max_entries(existing as u32 + 1)?,
                "stacks" => {
                    map.set_max_entries(limits.stacks)?;
                    if self.preallocate_stacks {
                        map.set_map_flags(0)?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn choose_programs(object: &mut OpenObject, hooks: &[Hook], kernel: &Kernel) -> Result<()> {
    for hook in hooks {
        let program = object
            .progs_mut()
            .find(|program| program.name() == hook.name());
        program
            .with_context(|| format!("this tool has no BPF program {}", hook.name()))?
            .set_autoload(true);
    }
    for mut program in object.progs_mut() {
        let section = program.section().to_string_lossy();
        if section == "uprobe" && kernel.uprobes() != Uprobes::PerfEvents {
            program.set_attach_type(ProgramAttachType::TraceUprobeMulti);
        }
        if let Some(tracepoint) = section
            .strip_prefix("tp_btf/")
            .or(section.strip_prefix("raw_tp/"))
        {
            ensure!(
                !program.autoload() || kernel.tracepoint(tracepoint).is_some(),
                "this kernel has no tracepoint {tracepoint}; it needs CONFIG_FTRACE_SYSCALLS and \
                 CONFIG_BPF_EVENTS"
            );
        }
    }
    Ok(())
}

//! What `/proc` tells of each process: its anonymous memory, page tables and kernel stacks.

use crate::analysis::machine::{WORTH_LISTING, fit};
use crate::log::Log;
use crate::model::{HeldAs, Holding, MachineHolder, MemoryKind};
use crate::target::{self, MapUse, Status, proc_path};
use crate::text::{counted, from_bytes};
use foldhash::{HashMap, HashSet};

pub struct Process {
    pid: i32,
    /// One that still has the process's memory.
    tid: i32,
    parent: i32,
    comm: String,
    threads: u64,
    /// These are in bytes. A kernel thread has none.
    size: u64,
    anonymous: u64,
    page_tables: u64,
    pub hugetlb: u64,
}

/// On both processors, unless the kernel was built for KASAN.
fn stack_bytes() -> u64 {
    procfs::page_size().max(16 << 10)
}

pub fn comm_of(pid: i32) -> Option<String> {
    target::comm(pid).map(|comm| from_bytes(&comm))
}

impl Process {
    pub fn read(pid: i32) -> Option<Self> {
        let mut tid = pid;
        let mut status = Status::of(pid)?;
        let number = |status: &Status, name| status.number(name).unwrap_or(0) as u64;
        let threads = number(&status, "Threads");
        // `status` has escapes in a name that needs them.
        let comm = match status.field("Name")? {
            name if name.contains('\\') => comm_of(pid)?,
            name => name.into(),
        };
        if status.field("VmSize").is_none() && threads > 1 {
            tid = target::live_thread(pid, 0)?;
            status = Status::of(tid)?;
        }
        Some(Self {
            pid,
            tid,
            parent: number(&status, "PPid") as i32,
            comm,
            threads,
            size: number(&status, "VmSize") << 10,
            anonymous: number(&status, "RssAnon") << 10,
            page_tables: number(&status, "VmPTE") << 10,
            hugetlb: number(&status, "HugetlbPages") << 10,
        })
    }

    fn holder(&self, bytes: u64) -> MachineHolder {
        MachineHolder::process(self.pid, &self.comm, bytes)
    }

    pub fn holding(&self, part: MemoryKind, bytes: u64) -> Holding {
        Holding::new(part, self.holder(bytes))
    }

    pub fn page_tables(&self) -> Holding {
        self.holding(MemoryKind::PageTables, self.page_tables)
    }

    pub fn kernel_stacks(&self) -> Holding {
        let holder = self.holder(self.threads * stack_bytes());
        let holder = holder.with_detail(counted(self.threads, "thread"));
        Holding::new(MemoryKind::KernelStacks, holder)
    }

    /// As the child of a vfork does.
    fn borrows_memory_of(&self, parent: &Self) -> bool {
        const KCMP_VM: i32 = 1;
        // SAFETY: with KCMP_VM, the call takes no pointers.
        let compare = || unsafe { libc::syscall(libc::SYS_kcmp, self.tid, parent.tid, KCMP_VM) };
        self.size > 0 && self.size == parent.size && compare() == 0
    }

    /// With each page divided among the processes that share it. The kernel reads all its page
    /// tables for this, but steps aside whenever the process wants to change them.
    fn share_of_anonymous(&self) -> Option<u64> {
        target::check_map_lock(self.tid, MapUse::Read).ok()?;
        let text = std::fs::read_to_string(proc_path(self.tid, "smaps_rollup")).ok()?;
        let line = text.lines().find_map(|line| line.strip_prefix("Pss_Anon:"));
        Some(line?.split_whitespace().next()?.parse::<u64>().ok()? << 10)
    }
}

/// Only a fork shares anonymous memory, unless the kernel is merging pages that are alike.
fn may_share(large: &[&Process]) -> HashSet<i32> {
    const PF_FORKNOEXEC: u32 = 0x40;
    let merged = std::fs::read_to_string("/sys/kernel/mm/ksm/pages_sharing");
    let is_merging = merged.is_ok_and(|pages| pages.trim() != "0");
    let is_forked = |pid| target::stat(pid).is_some_and(|it| it.flags & PF_FORKNOEXEC != 0);
    let forked = large.iter().filter(|it| is_merging || is_forked(it.pid));
    forked.flat_map(|it| [it.pid, it.parent]).collect()
}

/// `anonymous_bytes` is the machine's own figure, in which a shared page counts once.
fn anonymous(processes: &[&Process], anonymous_bytes: u64) -> Vec<MachineHolder> {
    let is_large = |process: &&Process| process.anonymous >= WORTH_LISTING;
    let (large, small): (Vec<_>, Vec<_>) = processes.iter().copied().partition(is_large);
    let sharing = may_share(&large);
    let mut exact = Vec::new();
    let mut rough: Vec<_> = small.iter().map(|it| it.holder(it.anonymous)).collect();
    for process in large {
        if !sharing.contains(&process.pid) {
            exact.push(process.holder(process.anonymous));
        } else if let Some(bytes) = process.share_of_anonymous() {
            exact.push(process.holder(bytes));
        } else {
            rough.push(process.holder(process.anonymous));
        }
    }
    // Those whose shares are not known divide what is left, by their sizes.
    let taken = exact.iter().map(|holder| holder.bytes).sum();
    fit(&mut rough, anonymous_bytes.saturating_sub(taken));
    exact.append(&mut rough);
    exact
}

pub fn holdings(anonymous_bytes: u64, log: &Log) -> Vec<Holding> {
    let all = target::all_pids().filter_map(Process::read);
    let by_pid: HashMap<i32, Process> = all.map(|it| (it.pid, it)).collect();
    let (users, kernels): (Vec<&Process>, Vec<_>) = by_pid.values().partition(|it| it.size > 0);
    let mut holdings: Vec<Holding> = users.iter().map(|it| it.kernel_stacks()).collect();
    // A process that has exited has no size either, and has given up its stack.
    let is_kernel_thread = |it: &&&Process| it.comm == "kthreadd" || it.parent == 2;
    let threads = kernels.iter().filter(is_kernel_thread).count() as u64;
    let are_all = kernels
        .iter()
        .any(|it| it.pid == 2 && it.comm == "kthreadd");
    if !are_all {
        log.warn(
            "some processes cannot be seen from here, so what they hold has no holder, and their \
             pipes count as unknown; run the tool as root in the host's PID namespace",
        );
    }
    let holder = MachineHolder::new(HeldAs::Other, "kernel threads", threads * stack_bytes());
    holdings.push(Holding::new(MemoryKind::KernelStacks, holder));

    let mut owners = users;
    owners.retain(|it| {
        !by_pid
            .get(&it.parent)
            .is_some_and(|parent| it.borrows_memory_of(parent))
    });
    holdings.extend(owners.iter().map(|it| it.page_tables()));
    let holders = anonymous(&owners, anonymous_bytes).into_iter();
    holdings.extend(holders.map(|holder| Holding::new(MemoryKind::Processes, holder)));
    holdings
}

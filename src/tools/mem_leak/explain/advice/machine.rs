//! The likely cause among the holders of the machine's memory, and what to do about each kind.

use crate::model::{HeldAs, MachineHolder, MachinePart, MachineUsage, MemoryKind};
use crate::report::explanation::Advice;
use crate::text::{counted, human_bytes};
use indexmap::IndexMap;

/// Less than this is not worth a second cause.
const WORTH_A_WORD: u64 = 32 << 20;

/// The holders of one part that are alike, such as a server's workers or a directory's files.
pub struct Suspect<'a> {
    part: MemoryKind,
    pub bytes: u64,
    /// Largest first. It is empty for what the part has beside its holders.
    pub holders: Vec<&'a MachineHolder>,
}

/// A cache that the kernel will drop is no cause, unless it shows that a program has gone wrong.
fn is_suspect(holder: &MachineHolder) -> bool {
    !holder.reclaimable || [HeldAs::DeletedFile, HeldAs::NegativeDentries].contains(&holder.kind)
}

fn likeness(holder: &MachineHolder) -> (HeldAs, &str, Option<&str>) {
    let comm = holder.comm.as_deref();
    let directory = holder.name.rsplit_once('/').map(|(directory, _)| directory);
    match (holder.kind, directory) {
        (HeldAs::File, Some(directory)) => (holder.kind, directory, None),
        (HeldAs::DeletedFile | HeldAs::Nameless | HeldAs::Segment, _) => (holder.kind, "", comm),
        _ => (holder.kind, &holder.name, comm),
    }
}

fn suspects_in(part: &MachinePart) -> Vec<Suspect<'_>> {
    let suspect = |bytes, holders| Suspect {
        part: part.kind,
        bytes,
        holders,
    };
    let mut alike = IndexMap::<_, Vec<&MachineHolder>>::new();
    let mut rest = part.bytes.saturating_sub(part.reclaimable_bytes);
    for holder in part.holders.iter().filter(|holder| is_suspect(holder)) {
        alike.entry(likeness(holder)).or_default().push(holder);
        rest = rest.saturating_sub(if holder.reclaimable { 0 } else { holder.bytes });
    }
    let groups = alike.into_values();
    let groups = groups.map(|group| suspect(group.iter().map(|it| it.bytes).sum(), group));
    groups.chain([suspect(rest, Vec::new())]).collect()
}

pub fn prime_suspect<'a>(parts: impl IntoIterator<Item = &'a MachinePart>) -> Option<Suspect<'a>> {
    let in_use = parts.into_iter().filter(|it| it.kind != MemoryKind::Free);
    in_use.flat_map(suspects_in).max_by_key(|it| it.bytes)
}

pub fn for_machine(machine: &MachineUsage) -> Option<Advice> {
    let first = prime_suspect(&machine.parts)?;
    let mut advice = first.advice();
    // `top` shows the processes anyway, and would hide this.
    let others = machine.parts.iter();
    let second = prime_suspect(others.filter(|part| part.kind != MemoryKind::Processes));
    let is_notable = |it: &Suspect<'_>| it.bytes >= WORTH_A_WORD.max(first.bytes / 20);
    if let Some(second) = second.filter(|it| first.part == MemoryKind::Processes && is_notable(it))
    {
        let more = second.advice();
        advice.cause += &format!(" Outside the processes, {}", more.cause);
        advice.next += &format!(
            " As for the other {}: {}",
            human_bytes(second.bytes),
            more.next
        );
    }
    let is_cache = |part: &&MachinePart| part.kind == MemoryKind::PageCache;
    let cached = machine.parts.iter().find(is_cache);
    let cached = cached.map_or(0, |part| part.reclaimable_bytes);
    if cached > first.bytes {
        advice.cause += &format!(
            " The page cache is larger, but the kernel takes back {} of it as needed.",
            human_bytes(cached)
        );
    }
    Some(advice)
}

/// For what is in a part, but in none of its holders.
fn for_rest(part: MemoryKind) -> (&'static str, &'static str) {
    match part {
        MemoryKind::Unknown => (
            "in none of the kernel's figures. Mostly that is pages which a driver has taken, or a \
             hypervisor's balloon",
            "If it grows, `mem-leak --kernel -d 60s` names the code that takes the pages.",
        ),
        MemoryKind::Hugetlb => (
            "set aside as huge pages, which nothing else can use even while they are idle",
            "`grep Huge /proc/meminfo` shows how many are idle, and the sysctl vm.nr_hugepages \
             sets their number.",
        ),
        MemoryKind::Compressed => (
            "swapped pages that zram or zswap keeps compressed",
            "`grep VmSwap /proc/*/status` shows whose they are.",
        ),
        MemoryKind::PageCache => (
            "page cache that is locked in memory",
            "`grep VmLck /proc/*/status` shows who has locked it.",
        ),
        MemoryKind::Processes => (
            "anonymous memory of no process that can be seen from here, or in the swap cache",
            "Run the tool as root, in the host's PID namespace.",
        ),
        MemoryKind::Shared => (
            "tmpfs and shared memory",
            "`df -t tmpfs` and `ipcs -m` show where it is.",
        ),
        _ => (
            "the kernel's own memory, and has no holder that can be named",
            "If it grows, `mem-leak --kernel --user-stacks -d 60s` names the code that takes it.",
        ),
    }
}

impl Suspect<'_> {
    fn has_several_names(&self) -> bool {
        self.holders
            .windows(2)
            .any(|two| two[0].name != two[1].name)
    }

    fn who(&self, largest: &MachineHolder) -> String {
        let who = largest.who().unwrap_or("no process".into());
        match self.holders.len() as u64 {
            count if count == 1 || self.has_several_names() => who,
            count => format!("{} like {who}", counted(count, "process")),
        }
    }

    /// What follows "SIZE is".
    fn cause(&self, largest: &MachineHolder) -> String {
        let who = self.who(largest);
        let name = &largest.name;
        let detail = largest.detail.as_ref().map(|it| format!(" ({it})"));
        let detail = detail.unwrap_or_default();
        let keeper = largest.pid.map(|_| format!(", which {who} keeps"));
        let keeper = keeper.unwrap_or_default();
        match (largest.kind, self.part) {
            (HeldAs::Process, MemoryKind::Pipes) => {
                format!("data that waits in the pipes of {who}, and that nobody has read{detail}")
            }
            (HeldAs::Process, MemoryKind::Sockets) => format!("in the sockets of {who}{detail}"),
            (HeldAs::Process, MemoryKind::PageTables) => format!(
                "the page tables of {who}. Each page that is touched far from any other needs one"
            ),
            (HeldAs::Process, MemoryKind::KernelStacks) => {
                format!("the kernel's stacks for the threads of {who}{detail}")
            }
            (HeldAs::Process, _) => format!("the anonymous memory of {who}"),
            (HeldAs::DeletedFile, MemoryKind::PageCache) => {
                format!("cached pages of {name}, a deleted file{keeper}")
            }
            (HeldAs::DeletedFile, _) => format!("{name}, a deleted file in memory{keeper}"),
            (HeldAs::File | HeldAs::SmallFiles, _) => {
                format!(
                    "in {}, on a file system that lives in memory{keeper}",
                    largest.what()
                )
            }
            (HeldAs::Nameless, _) => format!("the shared memory {name}{detail}{keeper}"),
            (HeldAs::Segment, _) => format!("{name}{detail}, made by {who}"),
            (HeldAs::NegativeDentries, _) => format!(
                "negative dentries in {name}{detail}. Each remembers that a name does not exist. \
                 The kernel can reclaim them, but only does when memory is short"
            ),
            (HeldAs::Epoll | HeldAs::Inotify, _) => format!("kept for {name} by {who}{detail}"),
            (HeldAs::BpfMap, _) => format!("in BPF maps named {name}{detail}{keeper}"),
            (HeldAs::Cache, _) => format!("the slab cache {name}"),
            (HeldAs::Caller, _) => format!("what the kernel's {name} has from vmalloc"),
            (HeldAs::Other, _) => name.clone(),
        }
    }

    fn next(&self, largest: &MachineHolder) -> String {
        let living = largest.pid.filter(|_| largest.comm.is_some());
        let of_all = "`mem-leak --kernel --user-stacks -d 30s`";
        let trace = living.map(|pid| format!("`mem-leak --kernel -p {pid} -d 30s`"));
        let line = format!(
            "While it grows, {} names the line that allocates it.",
            trace.as_deref().unwrap_or(of_all)
        );
        // The kernel allocates these in whichever process causes them.
        let line_of_another = |what: &str| {
            format!(
                "That is the holder, but the memory is allocated by whoever {what}. While it \
                 grows, {of_all} names that line."
            )
        };
        match (largest.kind, self.part) {
            (HeldAs::Process, MemoryKind::Processes) => format!(
                "`mem-leak --explain -p {}` says what that memory is, and who holds its heap.",
                living.unwrap_or_default()
            ),
            (HeldAs::Process, MemoryKind::Pipes) => {
                format!(
                    "Read the pipes or close them. {}",
                    line_of_another("writes")
                )
            }
            (HeldAs::Process | HeldAs::Other, MemoryKind::Sockets) => {
                format!(
                    "`ss -amp` lists each socket's queues. {}",
                    line_of_another("sends")
                )
            }
            (HeldAs::Inotify, _) => format!(
                "Read the instances or close them. {}",
                line_of_another("touches the watched files")
            ),
            (HeldAs::NegativeDentries, _) => format!(
                "They belong to no process. While they grow, {of_all} names the line that looks \
                 the names up."
            ),
            (HeldAs::Process, MemoryKind::KernelStacks) => format!("Use fewer threads. {line}"),
            (HeldAs::Epoll, _) => format!("Close the instances that are not in use. {line}"),
            (HeldAs::DeletedFile | HeldAs::Nameless, _) => {
                format!("It goes when the last process has closed and unmapped it. {line}")
            }
            (HeldAs::File | HeldAs::SmallFiles, _) => {
                "It stays until it is deleted. `mmfilepage --cached` lists such files, and \
                 `mmfilepage --by-file -d 30s` shows who writes to them."
                    .into()
            }
            (HeldAs::Segment, _) => {
                "It stays until `ipcrm` removes it, even once no process uses it. `ipcs -m` lists \
                 the segments."
                    .into()
            }
            (HeldAs::BpfMap, _) => format!("`bpftool map` lists the maps. {line}"),
            _ => line,
        }
    }

    pub fn advice(&self) -> Advice {
        let (cause, next) = match self.holders.first() {
            Some(largest) if self.has_several_names() => {
                let count = self.holders.len();
                let size = human_bytes(largest.bytes);
                let one = self.cause(largest);
                let cause =
                    format!("in {count} holders that are alike. The largest, {size}, is {one}");
                (cause, self.next(largest))
            }
            Some(largest) => (self.cause(largest), self.next(largest)),
            None => {
                let (cause, next) = for_rest(self.part);
                (cause.into(), next.into())
            }
        };
        Advice {
            cause: format!("{} is {cause}.", human_bytes(self.bytes)),
            next,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn part(kind: MemoryKind, holders: Vec<MachineHolder>) -> MachinePart {
        let reclaimable = holders.iter().filter(|it| it.reclaimable);
        MachinePart {
            kind,
            bytes: holders.iter().map(|it| it.bytes).sum(),
            reclaimable_bytes: reclaimable.map(|it| it.bytes).sum(),
            holders,
        }
    }

    #[test]
    fn workers_count_together_and_neither_they_nor_the_cache_hide_the_kernel() {
        let worker = |pid| MachineHolder::process(pid, "worker", 100 * MIB);
        let large = MachineHolder::process(9, "large", 250 * MIB);
        let file = MachineHolder {
            reclaimable: true,
            ..MachineHolder::new(HeldAs::File, "/data", 900 * MIB)
        };
        let machine = MachineUsage {
            total_bytes: 0,
            available_bytes: 0,
            parts: vec![
                part(MemoryKind::PageCache, vec![file]),
                part(
                    MemoryKind::Processes,
                    vec![large, worker(1), worker(2), worker(3)],
                ),
                part(MemoryKind::Pipes, vec![worker(4)]),
            ],
        };
        let Advice { cause, next } = for_machine(&machine).unwrap();
        assert!(cause.starts_with("300.0 MiB is the anonymous memory of 3 processes like pid 1"));
        assert!(cause.contains("100.0 MiB is data that waits in the pipes of pid 4"));
        assert!(next.contains("--explain -p 1"), "{next}");
    }
}

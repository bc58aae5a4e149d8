//! What the whole machine's memory is, at one moment. These names are JSON's too.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemoryKind {
    /// Their anonymous memory. The files and shared memory that they map are under those kinds.
    Processes,
    PageCache,
    Shared,
    Slab,
    Pipes,
    Sockets,
    PageTables,
    KernelStacks,
    Vmalloc,
    Percpu,
    Hugetlb,
    Compressed,
    Free,
    Unknown,
}

/// What sort of thing a holder is.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum HeldAs {
    Process,
    File,
    /// It has no name any more, and stays while a process has it open or mapped.
    DeletedFile,
    /// The files in and under a directory that are too small to be listed.
    SmallFiles,
    /// A memfd, or anonymous shared memory.
    Nameless,
    /// One of System V's.
    Segment,
    Cache,
    NegativeDentries,
    Epoll,
    Inotify,
    BpfMap,
    /// The kernel's function that called vmalloc.
    Caller,
    #[default]
    #[serde(other)]
    Other,
}

impl HeldAs {
    pub fn is_file(self) -> bool {
        matches!(self, Self::File | Self::DeletedFile)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MachineHolder {
    pub kind: HeldAs,
    /// It has no figures in it, so that it stays the same from one reading to the next.
    pub name: String,
    pub pid: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comm: Option<String>,
    pub bytes: u64,
    /// Whether the kernel takes it back by itself when memory is short.
    #[serde(default)]
    pub reclaimable: bool,
    /// More about it in words, such as its fullest descriptor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

impl MachineHolder {
    pub fn new(kind: HeldAs, name: impl Into<String>, bytes: u64) -> Self {
        Self {
            kind,
            name: name.into(),
            bytes,
            ..Self::default()
        }
    }

    pub fn process(pid: i32, comm: &str, bytes: u64) -> Self {
        Self {
            pid: Some(pid),
            comm: Some(comm.into()),
            ..Self::new(HeldAs::Process, comm, bytes)
        }
    }

    pub fn with_detail(self, detail: String) -> Self {
        Self {
            detail: Some(detail),
            ..self
        }
    }

    /// Like `pid 812 (nginx)`.
    pub fn who(&self) -> Option<String> {
        let pid = self.pid?;
        Some(match &self.comm {
            Some(comm) => format!("pid {pid} ({comm})"),
            None => format!("pid {pid}, which has exited"),
        })
    }

    /// Its name, with what it is where the name does not tell.
    pub fn what(&self) -> String {
        let name = &self.name;
        match self.kind {
            HeldAs::DeletedFile => format!("{name} (deleted)"),
            HeldAs::SmallFiles => format!("small files under {name}"),
            HeldAs::NegativeDentries => format!("negative dentries in {name}"),
            HeldAs::BpfMap => format!("BPF map {name}"),
            _ => name.clone(),
        }
    }

    pub fn title(&self) -> String {
        match (self.kind, self.who()) {
            (_, None) => self.what(),
            (HeldAs::Process, Some(who)) => who,
            (HeldAs::Segment, Some(who)) => format!("{}, made by {who}", self.what()),
            (_, Some(who)) => format!("{}, in {who}", self.what()),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachinePart {
    pub kind: MemoryKind,
    pub bytes: u64,
    /// What the kernel can take back by itself, without swap.
    #[serde(default)]
    pub reclaimable_bytes: u64,
    /// Largest first. They add up to no more than `bytes`.
    pub holders: Vec<MachineHolder>,
}

#[derive(Serialize, Deserialize)]
pub struct MachineUsage {
    pub total_bytes: u64,
    /// The kernel's own estimate of what programs could still take.
    pub available_bytes: u64,
    /// One of each kind, largest first. They add up to `total_bytes`.
    pub parts: Vec<MachinePart>,
}

/// One of the kernel's own figures, which includes some memory that has been found in a holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pool {
    Cache(&'static str),
    /// The caches of kmalloc for blocks of this size.
    Kmalloc(u64),
    /// What BPF maps take from vmalloc.
    BpfAreas,
    /// None of them: it is to be added to its part.
    Uncounted,
}

/// A holder, on its way into an account.
pub struct Holding {
    pub part: MemoryKind,
    pub holder: MachineHolder,
    /// The bytes that must come off each pool, so as not to be counted twice.
    pub drawn: Vec<(Pool, u64)>,
}

impl Holding {
    pub fn new(part: MemoryKind, holder: MachineHolder) -> Self {
        Self {
            part,
            holder,
            drawn: Vec::new(),
        }
    }
}

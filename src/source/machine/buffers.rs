//! What pipes, sockets, epoll, inotify and BPF maps hold, by the process that has them open.

use super::processes::comm_of;
use super::{bpf_maps, sockets};
use crate::bpf::walks::{BpfMap, Descriptor, DescriptorKind, Walker};
use crate::model::{HeldAs, Holding, MachineHolder, MemoryKind, Pool};
use crate::text::{counted, from_c_string};
use anyhow::Result;
use foldhash::HashMap;
use indexmap::IndexMap;
use std::collections::hash_map::Entry;

/// An item has a block in each of these, and the sizes are the same in every kernel.
const EPOLL_CACHES: [(&str, u64); 2] = [("eventpoll_epi", 128), ("eventpoll_pwq", 64)];

/// What one pipe, socket or instance holds.
#[derive(Clone, Default)]
struct Measure {
    bytes: u64,
    drawn: Vec<(Pool, u64)>,
    about: Option<String>,
}

/// Those of one process and kind.
#[derive(Default)]
struct Group {
    count: u64,
    bytes: u64,
    drawn: HashMap<Pool, u64>,
    fullest: Option<(u32, Measure)>,
}

impl Group {
    fn add(&mut self, number: u32, measure: &Measure) {
        self.count += 1;
        self.bytes += measure.bytes;
        for &(pool, bytes) in &measure.drawn {
            *self.drawn.entry(pool).or_default() += bytes;
        }
        if (self.fullest.as_ref()).is_none_or(|(_, it)| measure.bytes > it.bytes) {
            self.fullest = Some((number, measure.clone()));
        }
    }

    fn detail(&self, noun: &str) -> Option<String> {
        let (number, fullest) = self.fullest.as_ref()?;
        let about = fullest.about.as_ref().map(|about| format!(": {about}"));
        let one = format!("fd {number}{}", about.unwrap_or_default());
        Some(match self.count {
            1 => one,
            count => format!("{}; the fullest is {one}", counted(count, noun)),
        })
    }

    fn into_holding(self, part: MemoryKind, holder: MachineHolder) -> Holding {
        Holding {
            part,
            holder,
            drawn: self.drawn.into_iter().collect(),
        }
    }
}

/// One descriptor for each object. Of the processes that share one, a reader is to blame before a
/// writer, and then the one that comes first, which is mostly the parent.
pub fn owners<'a>(all: impl IntoIterator<Item = &'a Descriptor>) -> IndexMap<u64, Descriptor> {
    let mut owners = IndexMap::<u64, Descriptor>::new();
    for descriptor in all {
        let owner = owners.entry(descriptor.object).or_insert(*descriptor);
        let is_pipe = descriptor.kind == DescriptorKind::Pipe;
        if is_pipe && descriptor.can_read && !owner.can_read {
            *owner = *descriptor;
        }
    }
    owners
}

pub struct Buffers<'a> {
    walker: &'a Walker,
    maps: Vec<BpfMap>,
    /// By the object's address, since many processes may share it.
    measured: HashMap<u64, Measure>,
    /// What TCP and UDP have been charged for the sockets that are measured.
    pub charged_bytes: u64,
}

impl<'a> Buffers<'a> {
    pub fn new(walker: &'a Walker) -> Result<Self> {
        Ok(Self {
            walker,
            maps: walker.bpf_maps()?,
            measured: HashMap::default(),
            charged_bytes: 0,
        })
    }

    fn measure(&mut self, descriptor: &Descriptor) -> Result<&Measure> {
        let place = match self.measured.entry(descriptor.object) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(place) => place,
        };
        let mut measure = Measure::default();
        match descriptor.kind {
            DescriptorKind::Pipe => measure.bytes = self.walker.pipe_bytes(descriptor)?,
            DescriptorKind::Socket => {
                let socket = self.walker.socket(descriptor)?;
                self.charged_bytes += sockets::charged_bytes(&socket);
                (measure.bytes, measure.drawn) = sockets::weigh(&socket);
                measure.about = Some(sockets::describe(&socket));
            }
            DescriptorKind::Epoll => {
                let items = self.walker.epoll_items(descriptor)?;
                let drawn = EPOLL_CACHES.map(|(cache, size)| (Pool::Cache(cache), items * size));
                measure.bytes = drawn.iter().map(|(_, bytes)| bytes).sum();
                measure.drawn = drawn.into();
                measure.about = Some(format!("{} watched", counted(items, "descriptor")));
            }
            DescriptorKind::Inotify => {
                let watches = self.walker.watches(descriptor)?;
                let events = self.walker.unread_events(descriptor)?;
                let event_size = events.amount / events.count.max(1);
                measure.bytes = watches.amount + events.amount;
                measure.drawn = vec![
                    (Pool::Cache("inotify_inode_mark"), watches.amount),
                    (Pool::Kmalloc(event_size), events.amount),
                ];
                let unread = counted(events.count, "unread event");
                measure.about = Some(format!("{unread}, {} watched", watches.count));
            }
            DescriptorKind::File | DescriptorKind::BpfMap => {}
        }
        Ok(place.insert(measure))
    }

    /// For all but files and BPF maps.
    pub fn holdings(&mut self, owners: &IndexMap<u64, Descriptor>) -> Result<Vec<Holding>> {
        let mut groups = IndexMap::<_, Group>::new();
        for descriptor in owners.values() {
            if [DescriptorKind::File, DescriptorKind::BpfMap].contains(&descriptor.kind) {
                continue;
            }
            let measure = self.measure(descriptor)?;
            if measure.bytes > 0 {
                let group = groups.entry((descriptor.pid, descriptor.kind)).or_default();
                group.add(descriptor.number, measure);
            }
        }
        let mut holdings = Vec::new();
        for ((pid, kind), group) in groups {
            let comm = comm_of(pid).unwrap_or_default();
            let (part, kind, name, noun) = match kind {
                DescriptorKind::Pipe => (MemoryKind::Pipes, HeldAs::Process, &*comm, "pipe"),
                DescriptorKind::Socket => (MemoryKind::Sockets, HeldAs::Process, &*comm, "socket"),
                DescriptorKind::Epoll => (MemoryKind::Slab, HeldAs::Epoll, "epoll", "instance"),
                _ => (MemoryKind::Slab, HeldAs::Inotify, "inotify", "instance"),
            };
            let holder = MachineHolder {
                kind,
                name: name.into(),
                detail: group.detail(noun),
                ..MachineHolder::process(pid, &comm, group.bytes)
            };
            holdings.push(group.into_holding(part, holder));
        }
        Ok(holdings)
    }

    /// By their names and processes. One that is only pinned, or used by a program, has no process.
    pub fn of_maps(&self, owners: &IndexMap<u64, Descriptor>) -> Vec<Holding> {
        let cpus = libbpf_rs::num_possible_cpus().unwrap_or(1) as u64;
        let mut groups = IndexMap::<_, Group>::new();
        for map in &self.maps {
            let pid = owners.get(&map.address).map(|owner| owner.pid);
            let mut by_part = IndexMap::<MemoryKind, Measure>::new();
            for (part, pool, bytes) in bpf_maps::weigh(map, cpus) {
                let measure = by_part.entry(part).or_default();
                measure.bytes += bytes;
                measure.drawn.extend(pool.map(|pool| (pool, bytes)));
            }
            for (part, measure) in by_part.into_iter().filter(|(_, it)| it.bytes > 0) {
                let key = (part, from_c_string(&map.name), pid);
                groups.entry(key).or_default().add(0, &measure);
            }
        }
        let holding = |((part, name, pid), group): ((_, String, Option<i32>), Group)| {
            let name = if name.is_empty() { "[no name]" } else { &name };
            let holder = MachineHolder {
                pid,
                comm: pid.and_then(comm_of),
                detail: (group.count > 1).then(|| counted(group.count, "map")),
                ..MachineHolder::new(HeldAs::BpfMap, name, group.bytes)
            };
            group.into_holding(part, holder)
        };
        groups.into_iter().map(holding).collect()
    }
}

//! The walks of processes, and of what their descriptors lead to.

use super::{Sums, Walker};
use crate::bpf::types::{descriptor_kind, found_descriptor, found_socket, found_task};
use crate::bpf::types::{found_buffer, found_connection};
use anyhow::Result;
use foldhash::HashSet;

pub use crate::bpf::types::found_map as BpfMap;

/// Some of a socket's buffers, added up.
#[derive(Default)]
pub struct Sample {
    pub count: u64,
    pub bytes: u64,
    /// The rest are within `bytes`. These two are in the slab.
    pub headers: u64,
    pub heads: u64,
    pub head_count: u64,
    /// Pages of files or processes, which `sendfile` and its like have lent.
    pub borrowed: u64,
}

impl Sample {
    fn add(&mut self, buffer: &found_buffer) {
        self.count += u64::from(buffer.bytes > 0);
        self.bytes += u64::from(buffer.bytes);
        self.headers += u64::from(buffer.header);
        self.heads += u64::from(buffer.head);
        self.head_count += u64::from(buffer.head > 0);
        self.borrowed += u64::from(buffer.borrowed);
    }
}

#[derive(Default)]
pub struct Socket {
    pub found: found_socket,
    /// What the connections have received that wait to be accepted.
    pub unaccepted: u64,
    pub sample: Sample,
}

/// A table of descriptors, and a thread that has it. Nearly every process has just one.
#[derive(Clone, Copy)]
pub struct Task {
    pub pid: i32,
    address: u64,
    table: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum DescriptorKind {
    /// A file that has pages in memory.
    File,
    Pipe,
    Socket,
    Epoll,
    Inotify,
    BpfMap,
}

#[derive(Clone, Copy)]
pub struct Descriptor {
    pub pid: i32,
    pub number: u32,
    pub kind: DescriptorKind,
    pub can_read: bool,
    /// The address of what it leads to, which is the same for all who share that.
    pub object: u64,
    /// For a file: the address of its file system.
    pub system: u64,
    file: u64,
}

impl Descriptor {
    fn of(task: &Task, found: &found_descriptor) -> Option<Self> {
        let kind = match descriptor_kind(found.kind.into()) {
            descriptor_kind::DESCRIPTOR_FILE => DescriptorKind::File,
            descriptor_kind::DESCRIPTOR_PIPE => DescriptorKind::Pipe,
            descriptor_kind::DESCRIPTOR_SOCKET => DescriptorKind::Socket,
            descriptor_kind::DESCRIPTOR_EPOLL => DescriptorKind::Epoll,
            descriptor_kind::DESCRIPTOR_INOTIFY => DescriptorKind::Inotify,
            descriptor_kind::DESCRIPTOR_BPF_MAP => DescriptorKind::BpfMap,
            _ => return None,
        };
        Some(Self {
            pid: task.pid,
            number: found.number,
            kind,
            can_read: found.can_read != 0,
            object: found.object,
            system: found.system,
            file: found.file,
        })
    }
}

impl Walker {
    /// Those of this PID namespace and of the ones under it, in the order of their threads' ids.
    pub fn tasks(&self) -> Result<Vec<Task>> {
        let mut seen = HashSet::default();
        let mut found = self.iterate::<found_task>("list_tasks")?;
        found.retain(|task| seen.insert((task.pid, task.table)));
        let tasks = found.iter().map(|task| Task {
            pid: task.pid as i32,
            address: task.address,
            table: task.table,
        });
        Ok(tasks.collect())
    }

    fn descriptors_from(&self, program: &str, task: &Task, detail: u64) -> Result<Vec<Descriptor>> {
        let found = self.collect(program, task.address, detail)?;
        Ok(found
            .iter()
            .filter_map(|found| Descriptor::of(task, found))
            .collect())
    }

    /// Only those that may hold memory.
    pub fn descriptors(&self, task: &Task) -> Result<Vec<Descriptor>> {
        self.descriptors_from("walk_descriptors", task, task.table)
    }

    /// The file that is mapped at an address, if it has pages in memory.
    pub fn mapped_file(&self, task: &Task, address: u64) -> Result<Option<Descriptor>> {
        Ok(self
            .descriptors_from("describe_mapped", task, address)?
            .pop())
    }

    fn measure(&self, program: &str, descriptor: &Descriptor) -> Result<Sums> {
        self.add_up(program, descriptor.object, descriptor.file)
    }

    pub fn pipe_bytes(&self, pipe: &Descriptor) -> Result<u64> {
        let sums = self.measure("measure_pipe", pipe)?;
        Ok(sums.count * procfs::page_size() + sums.amount)
    }

    /// It holds nothing if it has been closed.
    pub fn socket(&self, descriptor: &Descriptor) -> Result<Socket> {
        /// Of each queue, if the kernel has the sum.
        const ENOUGH: u64 = 64;
        let found = self
            .collect("measure_socket", descriptor.object, descriptor.file)?
            .pop();
        let found: found_socket = found.unwrap_or_default();
        let mut socket = Socket {
            found,
            ..Socket::default()
        };
        socket.sample.add(&found.unacknowledged);
        let most = match found.queue_length {
            0 => ENOUGH,
            length => length.into(),
        };
        for queue in found.queues.into_iter().filter(|&queue| queue != 0) {
            for buffer in self.collect("walk_buffers", queue, most)? {
                socket.sample.add(&buffer);
            }
        }
        if found.first_unaccepted != 0 {
            let count = found.unaccepted_count.into();
            let waiting = self.collect("walk_unaccepted", found.first_unaccepted, count)?;
            for found_connection { received, first } in waiting {
                socket.unaccepted += received;
                socket.sample.add(&first);
            }
        }
        Ok(socket)
    }

    pub fn epoll_items(&self, epoll: &Descriptor) -> Result<u64> {
        Ok(self.measure("count_epoll_items", epoll)?.count)
    }

    /// Their number and their bytes.
    pub fn watches(&self, inotify: &Descriptor) -> Result<Sums> {
        self.measure("count_watches", inotify)
    }

    /// Their number and their bytes.
    pub fn unread_events(&self, inotify: &Descriptor) -> Result<Sums> {
        self.measure("count_events", inotify)
    }

    pub fn bpf_maps(&self) -> Result<Vec<BpfMap>> {
        self.iterate("list_maps")
    }
}

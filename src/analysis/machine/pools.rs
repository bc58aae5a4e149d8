//! The slab caches and the callers of vmalloc, less what has been found in a better holder.

use super::Counters;
use crate::model::{HeldAs, MachineHolder, Pool};

/// kmalloc takes a block that is larger than two pages straight from the page allocator. It counts
/// as slab, but is in no cache.
const LARGE_BLOCKS: &str = "large kmalloc blocks";

/// Those that make threads' stacks, which are a part of their own.
const STACK_MAKERS: [&str; 4] = [
    "copy_process",
    "dup_task_struct",
    "alloc_thread_stack_node",
    "scs_alloc",
];

struct Row {
    holder: MachineHolder,
    aliases: Vec<String>,
}

pub struct Pools {
    caches: Vec<Row>,
    callers: Vec<Row>,
}

/// The size in a name like `kmalloc-cg-512` or `kmalloc-8k`.
fn kmalloc_size(name: &str) -> Option<u64> {
    let size = name.strip_prefix("kmalloc")?.rsplit('-').next()?;
    match size.strip_suffix('k') {
        Some(kibibytes) => kibibytes.parse::<u64>().ok()?.checked_mul(1024),
        None => size.parse().ok(),
    }
}

/// Takes from the largest of the rows first. Returns how much there was to take.
fn draw_from(rows: &mut [Row], is_wanted: impl Fn(&Row) -> bool, bytes: u64) -> u64 {
    let mut wanted: Vec<&mut Row> = rows.iter_mut().filter(|row| is_wanted(row)).collect();
    wanted.sort_by_key(|row| std::cmp::Reverse(row.holder.bytes));
    let mut left = bytes;
    for row in wanted {
        let taken = left.min(row.holder.bytes);
        row.holder.bytes -= taken;
        left -= taken;
    }
    bytes - left
}

impl Pools {
    pub fn of(counters: &Counters) -> Self {
        let row = |kind, name: &str, bytes| Row {
            holder: MachineHolder::new(kind, name, bytes),
            aliases: Vec::new(),
        };
        let mut caches = Vec::new();
        let mut large_blocks = counters.meminfo(&["Slab"]);
        for cache in &counters.caches {
            let mut row = row(HeldAs::Cache, &cache.name, cache.bytes);
            row.holder.reclaimable = cache.is_reclaimable;
            row.aliases.clone_from(&cache.aliases);
            caches.push(row);
            large_blocks = large_blocks.saturating_sub(cache.bytes);
        }
        if !caches.is_empty() {
            caches.push(row(HeldAs::Other, LARGE_BLOCKS, large_blocks));
        }
        let callers = counters.callers.iter();
        let callers = callers
            .filter(|(name, _)| !STACK_MAKERS.contains(&name.as_str()))
            .map(|(name, &bytes)| row(HeldAs::Caller, name, bytes));
        Self {
            caches,
            callers: callers.collect(),
        }
    }

    pub fn draw(&mut self, pool: Pool, bytes: u64) {
        match pool {
            Pool::Cache(name) => {
                let is_it = |row: &Row| {
                    row.holder.name == name || row.aliases.iter().any(|alias| alias == name)
                };
                draw_from(&mut self.caches, is_it, bytes);
            }
            Pool::Kmalloc(block) => self.draw_blocks(block, bytes),
            Pool::BpfAreas => {
                let is_for_maps = |row: &Row| {
                    let words = ["bpf_map", "map_alloc", "prealloc_"];
                    words.iter().any(|word| row.holder.name.contains(word))
                };
                draw_from(&mut self.callers, is_for_maps, bytes);
            }
            Pool::Uncounted => {}
        }
    }

    /// `block` may be the mean of several sizes, so what its own caches lack comes off the next.
    fn draw_blocks(&mut self, block: u64, mut bytes: u64) {
        let size_of = |row: &Row| match &*row.holder.name {
            LARGE_BLOCKS => Some(u64::MAX),
            name => kmalloc_size(name),
        };
        let mut sizes: Vec<u64> = self.caches.iter().filter_map(size_of).collect();
        sizes.sort_by_key(|&size| (size < block, size.abs_diff(block)));
        sizes.dedup();
        for size in sizes {
            bytes -= draw_from(&mut self.caches, |row| size_of(row) == Some(size), bytes);
        }
    }

    /// The caches, and the callers.
    pub fn into_holders(self) -> [Vec<MachineHolder>; 2] {
        [self.caches, self.callers].map(|rows| rows.into_iter().map(Row::into_holder).collect())
    }
}

impl Row {
    fn into_holder(self) -> MachineHolder {
        if self.aliases.is_empty() {
            return self.holder;
        }
        let aliases = self.aliases.join(", ");
        self.holder.with_detail(format!("merged with {aliases}"))
    }
}

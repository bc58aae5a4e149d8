//! Finds a JVM's heap and its compiled code, for `--explain`.

use super::NAME;
use super::tables::{Cached, Exports, Tables, number};
use crate::image::{Memory, range_of};
use crate::model::PartKind;
use crate::runtimes::{Area, Subject, Survey};
use anyhow::{Context, Result, ensure};
use procfs::process::MMapPath;
use rangemap::RangeSet;
use std::ops::Range;

/// Ends the name of a heap whose pages RSS counts more than once.
pub const MAPPED_THRICE: &str = ", mapped up to three times";
pub const FILE_OF_Z: &str = "java_heap";
const MOST_FLAGS: u64 = 10_000;
const MOST_PARTITIONS: u64 = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Collector {
    Serial,
    Parallel,
    G1,
    Z,
    Shenandoah,
    Epsilon,
}

impl Collector {
    fn chosen_by(flag: &str) -> Option<Self> {
        Some(match flag {
            "UseSerialGC" => Self::Serial,
            "UseParallelGC" => Self::Parallel,
            "UseG1GC" => Self::G1,
            "UseZGC" => Self::Z,
            "UseShenandoahGC" => Self::Shenandoah,
            "UseEpsilonGC" => Self::Epsilon,
            _ => return None,
        })
    }
}

struct Jvm<'a> {
    memory: &'a dyn Memory,
    tables: Tables,
}

impl Jvm<'_> {
    /// The address of a field of the object at `address`.
    fn member(&self, address: u64, field: &str) -> Result<u64> {
        Ok(address.wrapping_add(self.tables.field(field)?))
    }

    fn word(&self, address: u64, field: &str) -> Result<u64> {
        number(self.memory, self.member(address, field)?, 8)
    }

    fn static_word(&self, field: &str) -> Result<u64> {
        self.word(0, field)
    }

    /// The address of the value of each flag that `is_wanted`, with its name.
    fn flags(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<(String, u64)>> {
        let mut cached = Cached::new(self.memory);
        let first = self.static_word("JVMFlag::flags")?;
        let stride = self.tables.size("JVMFlag")?;
        let mut flags = Vec::new();
        for index in 0..self.static_word("JVMFlag::numFlags")?.min(MOST_FLAGS) {
            let flag = first.wrapping_add(index.wrapping_mul(stride));
            let name = cached.text(self.member(flag, "JVMFlag::_name")?)?;
            if is_wanted(&name) {
                flags.push((name, self.word(flag, "JVMFlag::_addr")?));
            }
        }
        Ok(flags)
    }

    /// The names of those that are on, of the flags that choose a collector.
    fn choices(&self) -> Result<Vec<String>> {
        let is_choice =
            |name: &str| Collector::chosen_by(name).is_some() || name == "ZGenerational";
        let flags = self.flags(is_choice)?.into_iter();
        let on = flags.filter(|&(_, value)| number(self.memory, value, 1).is_ok_and(|it| it != 0));
        Ok(on.map(|(name, _)| name).collect())
    }

    fn reserved(&self, heap: u64) -> Result<Range<u64>> {
        let region = self.member(heap, "CollectedHeap::_reserved")?;
        let start = self.word(region, "MemRegion::_start")?;
        let words = self.word(region, "MemRegion::_word_size")?;
        Ok(start..start.saturating_add(words.saturating_mul(8)))
    }

    /// Of the space that this field of `owner` points to. `kind` is the space's type.
    fn used_of_space(&self, owner: u64, field: &str, kind: &str) -> Result<u64> {
        let space = self.word(owner, field)?;
        let top = self.word(space, &format!("{kind}::_top"))?;
        let bottom = self.word(space, &format!("{kind}::_bottom"));
        let bottom = bottom.or_else(|_| self.word(space, "Space::_bottom"))?;
        Ok(top.saturating_sub(bottom))
    }

    fn used_of_serial(&self, heap: u64) -> Result<u64> {
        let generation = |name: &str| {
            let found = self.word(heap, &format!("SerialHeap::{name}"));
            found.or_else(|_| self.word(heap, &format!("GenCollectedHeap::{name}")))
        };
        let young = generation("_young_gen")?;
        let spaces = [
            (young, "DefNewGeneration::_eden_space"),
            (young, "DefNewGeneration::_from_space"),
            (generation("_old_gen")?, "TenuredGeneration::_the_space"),
        ];
        self.used_of_spaces(spaces, "ContiguousSpace")
    }

    fn used_of_parallel(&self) -> Result<u64> {
        let young = self.static_word("ParallelScavengeHeap::_young_gen")?;
        let old = self.static_word("ParallelScavengeHeap::_old_gen")?;
        let spaces = [
            (young, "PSYoungGen::_eden_space"),
            (young, "PSYoungGen::_from_space"),
            (old, "PSOldGen::_object_space"),
        ];
        self.used_of_spaces(spaces, "MutableSpace")
    }

    fn used_of_spaces(&self, spaces: [(u64, &str); 3], kind: &str) -> Result<u64> {
        spaces.into_iter().try_fold(0u64, |sum, (owner, field)| {
            Ok(sum.saturating_add(self.used_of_space(owner, field, kind)?))
        })
    }

    fn used_of_z(&self, heap: u64) -> Result<u64> {
        let heap = self.member(heap, "ZCollectedHeap::_heap")?;
        let allocator = self.member(heap, "ZHeap::_page_allocator")?;
        if self.tables.release < 25 {
            return self.word(allocator, "ZPageAllocator::_used");
        }
        // It has a partition for each NUMA node, a page apart.
        let partitions = self.member(allocator, "ZPageAllocator::_partitions")?;
        let first = self.word(partitions, "ZPerNUMAZPartition::_addr")?;
        let count = number(self.memory, self.tables.field("ZNUMA::_count")?, 4)?;
        (0..count.min(MOST_PARTITIONS)).try_fold(0u64, |sum, index| {
            let partition = first.wrapping_add(index * 4096);
            Ok(sum.saturating_add(self.word(partition, "ZPartition::_used")?))
        })
    }

    /// As the collector counts it, which takes in the garbage that it has yet to find.
    fn used(&self, heap: u64, collector: Collector) -> Result<u64> {
        match collector {
            Collector::Serial => self.used_of_serial(heap),
            Collector::Parallel => self.used_of_parallel(),
            Collector::G1 => self.word(heap, "G1CollectedHeap::_summary_bytes_used"),
            Collector::Z => self.used_of_z(heap),
            Collector::Shenandoah => self.word(heap, "ShenandoahHeap::_used").or_else(|_| {
                let generation = self.word(heap, "ShenandoahHeap::_global_generation")?;
                self.word(generation, "ShenandoahGeneration::_used")
            }),
            Collector::Epsilon => {
                self.used_of_space(heap, "EpsilonHeap::_space", "ContiguousSpace")
            }
        }
    }
}

fn set_of(ranges: impl IntoIterator<Item = Range<u64>>) -> RangeSet<u64> {
    let ranges = ranges.into_iter();
    ranges.filter(|range| !range.is_empty()).collect()
}

/// ZGC maps its heap from a file in memory, wherever it finds room.
fn mappings_of_z(subject: &Subject<'_>) -> RangeSet<u64> {
    let of_heap = subject.mappings.iter().filter(|mapping| {
        matches!(&mapping.pathname, MMapPath::Path(path) if path.to_string_lossy().contains(FILE_OF_Z))
    });
    set_of(of_heap.map(range_of))
}

pub fn survey(subject: &Subject<'_>, exports: &Exports, survey: &mut Survey) -> Result<()> {
    let memory = subject.process.memory()?;
    let tables = Tables::read(&*memory, exports, subject.bias)?;
    survey.version = Some(tables.version.clone());
    tables.check_release()?;
    let jvm = Jvm {
        memory: &*memory,
        tables,
    };
    let heap = jvm.static_word("Universe::_collectedHeap")?;
    // A program can have the library and never start a JVM.
    if heap == 0 {
        return Ok(());
    }
    let code =
        jvm.static_word("CodeCache::_low_bound")?..jvm.static_word("CodeCache::_high_bound")?;
    let name = format!("{NAME}'s code cache");
    let code = Area::new(PartKind::CompiledCode, name, set_of([code]));
    survey.areas.push(code);

    let choices = jvm.choices()?;
    let collector = choices.iter().find_map(|name| Collector::chosen_by(name));
    let collector = collector.context("its collector is not one that memtap knows")?;
    let memory = match collector {
        Collector::Z => mappings_of_z(subject),
        _ => set_of([jvm.reserved(heap)?]),
    };
    ensure!(!memory.is_empty(), "its collector has no memory yet");
    // Before it had generations, ZGC kept a pointer's state in its address.
    let has_generations = jvm.tables.release > 21 || choices.iter().any(|it| it == "ZGenerational");
    if collector == Collector::Z && !has_generations {
        let name = format!("{NAME}{MAPPED_THRICE}");
        survey
            .areas
            .push(Area::new(PartKind::RuntimeHeap, name, memory));
        return Ok(());
    }
    survey.areas.push(Area {
        used_bytes: jvm.used(heap, collector).ok(),
        ..Area::new(PartKind::RuntimeHeap, NAME, memory)
    });
    Ok(())
}

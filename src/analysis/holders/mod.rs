//! Who holds a heap: a variable, a frame, another mapping, or nobody.
//!
//! The heap's blocks are numbered (`table`), and every word that points to one is noted (`graph`).
//! A walk from the `roots` gives each block a node in the `tree` of paths. What the walk has not
//! reached is `lost`, if a `second_look` agrees.

mod edges;
mod graph;
mod late;
mod lost;
mod modules;
mod placement;
mod pointers;
mod roots;
mod second_look;
mod stack_copies;
mod structures;
mod summary;
mod sweep;
mod table;
#[cfg(test)]
mod tests;
mod tree;
mod types;
mod walk;

pub use modules::{Files, Modules};
pub use placement::{HoldersByStack, Placement, TrackedBlock};
pub use stack_copies::{Thread, Threads};

use super::classes::Classes;
use super::heaps::{Blocks, Heaps, RuntimeHeaps};
use crate::allocators::heap::BlockList;
use crate::image::ProcessImage;
use crate::model::Holder;
use anyhow::{Result, ensure};
use graph::Graph;
use late::LatePointers;
use procfs::process::MemoryMap;
use roots::{Copies, HolderNames, Roots, Scene};
use second_look::Look;
use summary::Summary;
use sweep::Sweep;
use table::Table;
use tree::{NodeId, Tree};
use types::Types;

/// The most that a block takes here, apart from its edges: in the table and in a second list, and
/// for its node, class, checksum and place in a queue.
const BYTES_PER_BLOCK: u64 = 42;

/// The looks go on until one clears less than this part of the heap.
const SETTLED: u64 = 5000;
/// Many small structures cannot all be missed twice, but a large one can. So where a busy process
/// seems to have lost one with this part of the heap, more looks have to agree.
const LARGE: u64 = 2000;
const LOOKS_FOR_LARGE: usize = 6;
const MOST_LOOKS: usize = 24;
/// A few registers can hold only a few structures, so they matter only to those of this part.
const WORTH_A_REGISTER: u64 = 100;
/// A library's debug information is read if one of its variables holds this part.
const WORTH_TYPES: u64 = 100;

/// The heap has more blocks or pointers than there is memory for.
#[derive(Debug)]
pub struct TooLarge;

impl std::fmt::Display for TooLarge {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("its heap has too many blocks or pointers")
    }
}

/// How many blocks can be dealt with in that much memory.
pub fn most_blocks(memory: u64) -> usize {
    (memory / BYTES_PER_BLOCK).min(1 << 31) as usize
}

/// A process that goes on while it is read.
pub trait Running {
    /// Takes a short pause, or returns false if it can take no more. A thread in a wait with a
    /// time-out is left asleep unless `wakes_sleepers`, since its time-out would start again.
    fn renew(&mut self, threads: &mut Threads, wakes_sleepers: bool) -> Result<bool>;

    /// Whether it has done any work to speak of since it was first paused.
    fn is_busy(&self) -> bool;

    /// Whether it is certain that no thread has run at all since its heaps were first listed.
    fn has_stood_still(&self) -> bool {
        false
    }
}

/// Why blocks that no root reaches are not called lost.
#[derive(Clone, Copy, PartialEq)]
pub enum Doubt {
    HiddenPages,
    UnseenRegisters,
    Unsettled,
}

pub struct Found {
    /// Largest first.
    pub holders: Vec<Holder>,
    pub placement: Placement,
    pub doubt: Option<Doubt>,
}

/// The first reading. A process that is to give one still picture has to stand still only for this.
pub struct Reading<'a> {
    subject: Subject<'a>,
    graph: Graph,
    /// The addresses of blocks that a runtime's objects own. Its holders have counted those.
    pub held_by_runtimes: Vec<u64>,
}

/// What one look hands on to the next.
struct Subject<'a> {
    process: &'a dyn ProcessImage,
    modules: Modules,
    threads: Threads,
    names: HolderNames,
    /// Without its list, which is in the graph.
    heaps: Blocks,
    runtime_heaps: RuntimeHeaps,
    /// The sum of the blocks' sizes.
    bytes: u64,
    most_blocks: usize,
}

impl<'a> Reading<'a> {
    /// It takes no more than `memory`, and otherwise fails with `TooLarge`. `running` is None if the
    /// process stands still.
    pub fn take(
        process: &'a dyn ProcessImage,
        mut heaps: Heaps,
        threads: Threads,
        running: Option<&dyn Running>,
        classes: &mut Classes<'_>,
        modules: Modules,
        memory: u64,
    ) -> Result<Self> {
        let runtime_heaps = std::mem::take(&mut heaps.of_runtimes);
        let (mappings, mut heaps) = heaps.into_blocks();
        let count = heaps.list.len();
        ensure!(
            !heaps.list.is_cut_short() && count <= most_blocks(memory),
            TooLarge
        );
        let table = Table::new(std::mem::take(&mut heaps.list));
        let sweep = &mut Sweep::of(process, &mappings, &heaps.memory)?;
        let scene = Scene {
            process,
            mappings: &mappings,
            modules: &modules,
            threads: &threads,
            copies: Copies::Current,
            heaps: &heaps,
            runtime_heaps: &runtime_heaps,
            table: &table,
        };
        let mut names = HolderNames::default();
        let roots = Roots::of(&scene, sweep, &mut names)?;
        let subject = Subject {
            process,
            modules,
            threads,
            names,
            heaps,
            runtime_heaps,
            bytes: table.blocks.iter().map(|place| place.size()).sum(),
            most_blocks: most_blocks(memory),
        };
        let room = memory - count as u64 * BYTES_PER_BLOCK;
        let late = running.map(|_| LatePointers::new(&mappings, &subject.heaps.memory, count));
        let mut graph = Graph::read(
            table,
            &roots,
            late.unwrap_or_default(),
            sweep,
            classes,
            room,
        )?;
        let mut now = BlockList::default();
        if graph.may_have_late_blocks() && running.is_some_and(Running::is_busy) {
            let (mappings, heaps) = Heaps::list(process, subject.most_blocks)?.into_blocks();
            *sweep = Sweep::of(process, &mappings, &heaps.memory)?;
            sweep.reads_ahead = false;
            now = heaps.list;
        }
        graph.add_late_blocks(&Table::new(now), sweep, classes)?;
        Ok(Self {
            subject,
            graph,
            held_by_runtimes: Vec::new(),
        })
    }

    /// `running` is None if the process has stood still for the reading.
    pub fn finish(
        self,
        running: Option<&mut dyn Running>,
        classes: &Classes<'_>,
        files: &mut Files,
    ) -> Result<Found> {
        let Self {
            mut subject,
            mut graph,
            held_by_runtimes,
        } = self;
        let positions = structures::find(&mut graph);
        let mut types = Types::default();
        for (id, _) in subject.modules.iter().filter(|(_, it)| it.is_program) {
            types.read(id, &subject.modules, files);
        }
        let mut tree = Tree::new(&mut types, classes);
        let mut nodes = walk::walk(&graph, &positions, &subject.names, &mut tree);

        let summary = Summary::of(&tree, &graph, &nodes, &subject.heaps.resident);
        let mut knows_more = false;
        for id in summary.modules_holding(subject.bytes / WORTH_TYPES) {
            knows_more |= tree.types.read(id, &subject.modules, files);
        }
        if knows_more {
            drop(nodes);
            tree = Tree::new(&mut types, classes);
            nodes = walk::walk(&graph, &positions, &subject.names, &mut tree);
        }
        drop(positions);

        let is_reached = |&block: &u32| nodes[block as usize] != Tree::UNREACHED;
        let is_blind = graph.is_a_root_hidden || graph.hidden_blocks.iter().any(is_reached);
        let mut doubt = match running {
            _ if !nodes.contains(&Tree::UNREACHED) => None,
            Some(running) => {
                subject.look_again(running, &graph, &mut tree, &mut nodes, is_blind)?
            }
            None => is_blind.then_some(Doubt::HiddenPages),
        };
        let too_large = match doubt {
            Some(_) => 0,
            None if subject.threads.has_all_registers => u64::MAX,
            None => subject.bytes / WORTH_A_REGISTER,
        };
        let left_out = lost::place(&graph, &mut tree, &mut nodes, too_large);
        doubt = Some(doubt.unwrap_or(Doubt::UnseenRegisters))
            .filter(|_| left_out > subject.bytes / LARGE);
        for (block, _) in held_by_runtimes
            .iter()
            .filter_map(|&it| graph.table.find(it))
        {
            nodes[block as usize] = Tree::UNPLACED;
        }
        let summary = Summary::of(&tree, &graph, &nodes, &subject.heaps.resident);
        Ok(Found {
            holders: summary.holders(),
            placement: Placement {
                paths: summary.paths(),
                table: graph.table,
                nodes,
            },
            doubt,
        })
    }
}

impl Subject<'_> {
    fn look_again(
        &mut self,
        running: &mut dyn Running,
        graph: &Graph,
        tree: &mut Tree<'_>,
        nodes: &mut [NodeId],
        is_blind: bool,
    ) -> Result<Option<Doubt>> {
        let is_unchanged = running.has_stood_still() && !is_blind;
        let all = self.bytes;
        let largest = lost::largest_structure(graph, nodes);
        let mut has_large = largest >= all / LARGE;
        let wakes_sleepers = !self.threads.has_all_registers && largest >= all / WORTH_A_REGISTER;
        let needs_threads = has_large || running.is_busy();
        let copies = match needs_threads && !running.renew(&mut self.threads, wakes_sleepers)? {
            true => Copies::Old,
            false => Copies::Recent,
        };
        if is_unchanged {
            // Only the threads were copied before that.
            let mappings = self.process.detailed_mappings()?;
            let mut look = Look::new(graph, tree, nodes);
            self.look_at_roots(&mut look, &graph.table, copies, &mappings, None)?;
            if look.cleared_bytes == 0 && !look.is_blind {
                return Ok(None);
            }
        }
        let mut quiet_looks = 0;
        for _ in 0..MOST_LOOKS {
            let mut look = Look::new(graph, tree, nodes);
            if !self.look(&mut look, &graph.table, copies)? {
                continue;
            }
            if look.is_blind {
                return Ok(Some(Doubt::HiddenPages));
            }
            let is_quiet = look.cleared_bytes <= self.bytes / SETTLED;
            quiet_looks = if is_quiet { quiet_looks + 1 } else { 0 };
            if has_large && look.cleared_bytes > 0 {
                has_large = lost::largest_structure(graph, nodes) >= all / LARGE;
            }
            if quiet_looks == LOOKS_FOR_LARGE || (is_quiet && !(has_large && running.is_busy())) {
                return Ok(None);
            }
        }
        Ok(Some(Doubt::Unsettled))
    }

    /// Returns false if the heaps could not be listed this time.
    fn look(&mut self, look: &mut Look<'_, '_>, table: &Table, copies: Copies) -> Result<bool> {
        let heaps = Heaps::list(self.process, self.most_blocks)?;
        let is_torn = heaps.is_torn();
        let (mappings, heaps) = heaps.into_blocks();
        if heaps.list.is_cut_short() || (is_torn && heaps.list.len() < table.len() / 2) {
            return Ok(false);
        }
        let mut sweep = self.look_at_roots(look, table, copies, &mappings, Some(&heaps))?;
        look.at_blocks(&heaps.list, &mut sweep)?;
        Ok(true)
    }

    /// Without `heaps`, they are as they were first listed.
    fn look_at_roots(
        &mut self,
        look: &mut Look<'_, '_>,
        table: &Table,
        copies: Copies,
        mappings: &[MemoryMap],
        heaps: Option<&Blocks>,
    ) -> Result<Sweep> {
        let heaps = heaps.unwrap_or(&self.heaps);
        let mut sweep = Sweep::of(self.process, mappings, &heaps.memory)?;
        let scene = Scene {
            process: self.process,
            mappings,
            modules: &self.modules,
            threads: &self.threads,
            copies,
            heaps,
            runtime_heaps: &self.runtime_heaps,
            table,
        };
        let roots = Roots::of(&scene, &mut sweep, &mut self.names)?;
        look.at_roots(&roots, &self.names, &mut sweep)?;
        Ok(sweep)
    }
}

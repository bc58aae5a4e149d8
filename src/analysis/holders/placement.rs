//! The holder of each single block, for a trace that knows which stack has allocated it.

use super::table::Table;
use super::tree::NodeId;
use crate::analysis::stacks::StackIndex;
use crate::model::StackHolder;
use foldhash::HashMap;

/// Rounding can double a block, and an alignment can add about this much.
const SLACK: u64 = 4096;

pub struct Placement {
    pub(super) table: Table,
    pub(super) nodes: Vec<NodeId>,
    /// By node.
    pub(super) paths: Vec<Option<StackHolder>>,
}

/// One that is not freed. With sampling it stands for several.
pub struct TrackedBlock {
    pub address: u64,
    pub stack: StackIndex,
    /// What was asked for.
    pub size: u64,
    pub bytes: u64,
    pub count: f32,
}

pub type HoldersByStack = HashMap<StackIndex, Vec<StackHolder>>;

impl Placement {
    /// A block that has been freed meanwhile, or could not be placed, is left out.
    pub fn by_stack(&self, blocks: &[TrackedBlock]) -> HoldersByStack {
        let mut sums = HashMap::<_, (u64, f64)>::default();
        for block in blocks {
            // The heap is read a moment after the trace has listed these, and by then the address
            // can be that of another block.
            let sizes = block.size..=block.size.saturating_mul(2).saturating_add(SLACK);
            if let Some((id, place)) = self.table.find(block.address)
                && sizes.contains(&place.size())
            {
                let (bytes, count) = sums
                    .entry((block.stack, self.nodes[id as usize]))
                    .or_default();
                *bytes += block.bytes;
                *count += f64::from(block.count);
            }
        }
        let mut by_stack = HoldersByStack::default();
        for ((stack, node), (bytes, count)) in sums {
            let holder = self.paths[node as usize].clone().map(|holder| StackHolder {
                bytes,
                count: count.round() as u64,
                ..holder
            });
            by_stack.entry(stack).or_default().extend(holder);
        }
        by_stack.values_mut().for_each(StackHolder::merge);
        by_stack
    }
}

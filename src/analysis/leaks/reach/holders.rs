//! For each lost block, the stacks of the lost blocks that lead to it. A suppression that hides one
//! of those hides the block too, and this lets it do so after the process has gone, or in a saved
//! report.

use crate::analysis::stacks::StackIndex;
use foldhash::HashMap;
use std::sync::Arc;

// A dense graph could have a large set for every block. Past these limits a set stops growing, so
// less is hidden.
const LARGEST_SET: usize = 64;
const MOST_SETS: usize = 1 << 14;

/// Sorted.
pub type Holders = Arc<[StackIndex]>;

/// Each distinct set once, under a number. Set 0 is empty.
struct Sets {
    all: Vec<Holders>,
    numbers: HashMap<Holders, u32>,
    /// The results of `join`, since a long list asks for the same one at each of its blocks.
    joined: HashMap<(u32, u32, StackIndex), u32>,
}

impl Sets {
    /// The set with all of `own` and `other`, and `stack`.
    fn join(&mut self, own: u32, other: u32, stack: StackIndex) -> u32 {
        if let Some(&known) = self.joined.get(&(own, other, stack)) {
            return known;
        }
        let mut members = [
            &self.all[own as usize][..],
            &self.all[other as usize],
            &[stack],
        ]
        .concat();
        members.sort_unstable();
        members.dedup();
        let number = match self.numbers.get(&members[..]) {
            Some(&number) => number,
            None if members.len() > LARGEST_SET || self.all.len() == MOST_SETS => own,
            None => {
                let set = Holders::from(members);
                let number = self.all.len() as u32;
                self.all.push(set.clone());
                self.numbers.insert(set, number);
                number
            }
        };
        if self.joined.len() < 16 * MOST_SETS {
            self.joined.insert((own, other, stack), number);
        }
        number
    }
}

/// Blocks are numbered by their place in `stacks`. `edges` are pairs of a block and one that it
/// points to, sorted.
pub fn holders(stacks: &[StackIndex], edges: &[(u32, u32)]) -> Vec<Holders> {
    let mut sets = Sets {
        all: vec![Holders::default()],
        numbers: HashMap::default(),
        joined: HashMap::default(),
    };
    let mut set_of = vec![0; stacks.len()];
    let mut pending: Vec<u32> = (0..stacks.len() as u32).collect();
    while let Some(from) = pending.pop() {
        let own_edges = edges[edges.partition_point(|edge| edge.0 < from)..]
            .iter()
            .take_while(|edge| edge.0 == from);
        for &(_, to) in own_edges {
            let joined = sets.join(
                set_of[to as usize],
                set_of[from as usize],
                stacks[from as usize],
            );
            if std::mem::replace(&mut set_of[to as usize], joined) != joined {
                pending.push(to);
            }
        }
    }
    set_of
        .into_iter()
        .map(|number| sets.all[number as usize].clone())
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_block_is_held_by_every_stack_on_every_way_to_it() {
        // 0 and 1 both lead to 2, which is in a cycle with 3. 4 stands alone.
        let found = super::holders(&[10, 11, 12, 13, 10], &[(0, 2), (1, 2), (2, 3), (3, 2)]);
        let all = &[10, 11, 12, 13][..];
        assert_eq!(
            found.iter().map(|set| &set[..]).collect::<Vec<_>>(),
            [&[], &[], all, all, &[]]
        );
    }
}

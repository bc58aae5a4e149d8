//! Adds up the blocks of each node of the tree, and turns the tree into holders.

use super::graph::Graph;
use super::modules::ModuleId;
use super::tree::{Head, Node, NodeId, Role, Tree};
use crate::allocators::heap::Resident;
use crate::model::{Holder, HolderKind, StackHolder};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A step is listed if it has this part of its holder, or more.
const SMALLEST_STEP: u64 = 500;

#[derive(Clone, Copy, Default)]
struct Sum {
    bytes: u64,
    count: u64,
    /// If all the blocks have the same.
    size: Option<u64>,
}

impl Sum {
    fn add(&mut self, other: Self) {
        if self.count == 0 {
            self.size = other.size;
        } else if other.count > 0 && self.size != other.size {
            self.size = None;
        }
        self.bytes += other.bytes;
        self.count += other.count;
    }
}

pub struct Summary<'a> {
    nodes: &'a [Node],
    /// For each node: its own blocks, and those with all that are under them.
    own: Vec<Sum>,
    all: Vec<Sum>,
    children: Vec<Vec<NodeId>>,
}

impl<'a> Summary<'a> {
    pub fn of(tree: &'a Tree<'_>, graph: &Graph, node_of: &[NodeId], resident: &Resident) -> Self {
        let mut own = vec![Sum::default(); tree.nodes.len()];
        // Late blocks are left out, as they are from the heap in use.
        for (place, &node) in graph.table.blocks.iter().zip(node_of) {
            if node != Tree::UNREACHED {
                own[node as usize].add(Sum {
                    bytes: resident.bytes_in(&place.extent()),
                    count: 1,
                    size: Some(place.size()),
                });
            }
        }
        let mut all = own.clone();
        let mut children = vec![Vec::new(); own.len()];
        for (id, node) in tree.nodes.iter().enumerate().rev() {
            if let Some(parent) = node.parent {
                let sum = all[id];
                all[parent as usize].add(sum);
                children[parent as usize].push(id as NodeId);
            }
        }
        Self {
            nodes: &tree.nodes,
            own,
            all,
            children,
        }
    }

    fn heads(&self) -> impl Iterator<Item = (NodeId, &'a Head)> {
        (0..)
            .zip(self.nodes)
            .filter_map(|(id, node)| match &node.role {
                Role::Holder(head) if self.all[id as usize].count > 0 => Some((id, head)),
                _ => None,
            })
    }

    /// Those with a variable that holds at least that much.
    pub fn modules_holding(&self, bytes: u64) -> Vec<ModuleId> {
        let large = self
            .heads()
            .filter(|&(id, _)| self.all[id as usize].bytes >= bytes);
        large.filter_map(|(_, head)| head.module).collect()
    }

    /// Largest first. Static variables of one name are told apart by their files, where those are
    /// known.
    pub fn holders(&self) -> Vec<Holder> {
        let mut alike = BTreeMap::<_, (&Head, Vec<NodeId>)>::new();
        for (id, head) in self.heads() {
            let key = (head.kind, &head.name, &head.file, head.line);
            alike.entry(key).or_insert((head, Vec::new())).1.push(id);
        }
        let mut holders = Vec::new();
        for (head, ids) in alike.into_values() {
            let least = self.sum(&self.all, &ids).bytes / SMALLEST_STEP;
            let mut holder = self.merged(&ids, head.kind, head.name.clone(), least);
            holder.file = head.file.clone();
            holder.line = head.line;
            holder.class = holder
                .most_telling_step()
                .and_then(|step| step.class.clone());
            holders.push(holder);
        }
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        holders
    }

    /// For each node: its holder and its path, with no blocks yet.
    pub fn paths(&self) -> Vec<Option<StackHolder>> {
        let mut paths = Vec::<Option<StackHolder>>::new();
        for node in self.nodes {
            paths.push(match (&node.role, node.parent) {
                (Role::Holder(head), _) => Some(StackHolder {
                    kind: head.kind,
                    name: head.name.clone(),
                    file: head.file.clone(),
                    line: head.line,
                    path: head.name.clone(),
                    bytes: 0,
                    count: 0,
                }),
                (_, None) => None,
                (_, Some(parent)) => paths[parent as usize].clone().map(|above| StackHolder {
                    path: path_of(node, &self.nodes[parent as usize], &above.path)
                        .unwrap_or(above.path),
                    ..above
                }),
            });
        }
        paths
    }

    fn sum(&self, sums: &[Sum], ids: &[NodeId]) -> Sum {
        let mut sum = Sum::default();
        ids.iter().for_each(|&id| sum.add(sums[id as usize]));
        sum
    }

    /// Nodes that would read the same are shown as one.
    fn merged(&self, ids: &[NodeId], kind: HolderKind, name: String, least: u64) -> Holder {
        let mut alike = BTreeMap::<_, Vec<NodeId>>::new();
        for &parent in ids {
            for &id in &self.children[parent as usize] {
                let node = &self.nodes[id as usize];
                if let Some(path) = path_of(node, &self.nodes[parent as usize], &name) {
                    alike.entry((path, &node.class)).or_default().push(id);
                }
            }
        }
        let large = alike
            .into_iter()
            .filter(|(_, ids)| self.sum(&self.all, ids).bytes > least);
        let mut children: Vec<_> = large
            .map(|((path, _), ids)| self.merged(&ids, kind, path, least))
            .collect();
        children.sort_by_key(|child| Reverse(child.bytes));
        let all = self.sum(&self.all, ids);
        let own = self.sum(&self.own, ids);
        Holder {
            kind,
            name,
            file: None,
            line: None,
            bytes: all.bytes,
            count: all.count,
            class: self.nodes[ids[0] as usize].class.clone(),
            own_bytes: own.bytes,
            own_count: own.count,
            block_size: own.size,
            children,
        }
    }
}

/// None for a node that is not shown.
fn path_of(node: &Node, parent: &Node, parents_path: &str) -> Option<String> {
    let is_plain_root = matches!(&parent.role, Role::Holder(head) if !head.has_members);
    Some(match &node.role {
        Role::Holder(_) | Role::Rest => return None,
        Role::Lost(name) => name.clone(),
        Role::Member(path) => format!("{parents_path}{path}"),
        Role::Offset(_) if is_plain_root => parents_path.into(),
        Role::Offset(Some(offset)) => format!("{parents_path}[+{offset:#x}]"),
        Role::Offset(None) => format!("{parents_path}[]"),
    })
}

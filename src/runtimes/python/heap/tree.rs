//! The paths from the holders to their objects. Objects of one type that are reached in the same way
//! share a node.

use super::names::{NOTHING, Names, Word};
use crate::model::{Holder, HolderKind, RuntimeRow};
use crate::runtimes::python::NAME;
use foldhash::HashMap;
use std::cmp::Reverse;
use std::collections::BTreeMap;

const DEEPEST: u8 = 12;
const MOST_NODES: usize = 1 << 19;
/// Every function is a variable of its module, so there are a great many holders below this.
const SMALLEST_HOLDER: u64 = 32 << 10;
/// Those are added up for each package that has this much in them.
const SMALLEST_PACKAGE: u64 = 512 << 10;
const MOST_HOLDERS: usize = 500;
const MOST_TYPES: usize = 300;
/// A step is listed if it has this part of its holder.
const SMALLEST_STEP: u64 = 200;

pub const SMALL_HOLDERS: &str = "(code and small variables)";
pub const NO_HOLDER: &str = "(objects that no variable leads to)";

pub const MOVED: &str = "(objects that changed hands while they were read)";

pub type NodeId = u32;

#[derive(Clone, Copy, Default)]
struct Sum {
    bytes: u64,
    count: u64,
}

impl Sum {
    fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.count += other.count;
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Head {
    pub name: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

impl Head {
    pub fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            file: None,
            line: None,
        }
    }
}

#[derive(Default)]
struct Node {
    /// It has a lower number. None for a holder.
    parent: Option<NodeId>,
    step: Word,
    class: Word,
    depth: u8,
    own: Sum,
    /// What is under it, and too deep for a node of its own.
    rest: Sum,
}

/// Where an object and its buffers are counted.
#[derive(Clone, Copy)]
pub struct Place {
    pub node: NodeId,
    class: Word,
    is_rest: bool,
}

#[derive(Default)]
pub struct Tree {
    nodes: Vec<Node>,
    heads: HashMap<Head, NodeId>,
    children: HashMap<(NodeId, Word, Word), NodeId>,
    /// By the type's name.
    types: Vec<Sum>,
}

impl Tree {
    pub fn holder(&mut self, head: Head) -> Place {
        let node = *self.heads.entry(head).or_insert_with(|| {
            self.nodes.push(Node::default());
            self.nodes.len() as NodeId - 1
        });
        Place {
            node,
            class: NOTHING,
            is_rest: true,
        }
    }

    /// The place of an object of that type, to which that step leads.
    #[inline]
    pub fn step(&mut self, from: Place, step: Word, class: Word) -> Place {
        let is_too_deep = from.is_rest && from.class != NOTHING;
        let node = match self.children.get(&(from.node, step, class)) {
            _ if is_too_deep => None,
            Some(&node) => Some(node),
            None => self.add_child(from.node, step, class),
        };
        Place {
            node: node.unwrap_or(from.node),
            class,
            is_rest: node.is_none(),
        }
    }

    fn add_child(&mut self, parent: NodeId, step: Word, class: Word) -> Option<NodeId> {
        let depth = self.nodes[parent as usize].depth + 1;
        if self.children.len() >= MOST_NODES && depth > 1 {
            return None;
        }
        // A step that recurs on a path is that of a list or a tree, which is one level.
        let mut path = std::iter::successors(Some(parent), |&it| self.nodes[it as usize].parent);
        let is_alike = |&id: &NodeId| {
            let node = &self.nodes[id as usize];
            node.step == step && node.class == class
        };
        let node = match path.find(is_alike) {
            Some(ancestor) => ancestor,
            None if depth > DEEPEST => return None,
            None => {
                self.nodes.push(Node {
                    parent: Some(parent),
                    step,
                    class,
                    depth,
                    ..Node::default()
                });
                self.nodes.len() as NodeId - 1
            }
        };
        self.children.insert((parent, step, class), node);
        Some(node)
    }

    #[inline]
    pub fn add_object(&mut self, place: Place, bytes: u64) {
        self.add(place, Sum { bytes, count: 1 });
    }

    #[inline]
    pub fn add_buffer(&mut self, place: Place, bytes: u64) {
        self.add(place, Sum { bytes, count: 0 });
    }

    /// An object that is only a part of another, such as its `__dict__`. A path has no step for it.
    pub fn add_part(&mut self, owner: Place, class: Word, bytes: u64) -> Place {
        let place = Place { class, ..owner };
        self.add_buffer(place, bytes);
        self.types[class as usize].count += 1;
        place
    }

    #[inline]
    fn add(&mut self, place: Place, sum: Sum) {
        let node = &mut self.nodes[place.node as usize];
        match place.is_rest {
            true => node.rest.add(sum),
            false => node.own.add(sum),
        }
        let class = place.class as usize;
        if class >= self.types.len() {
            self.types.resize(class + 1, Sum::default());
        }
        self.types[class].add(sum);
    }

    /// Largest first.
    pub fn types(&self, names: &Names) -> Vec<RuntimeRow> {
        let row = |name: &str, sum: Sum| RuntimeRow {
            name: name.into(),
            bytes: sum.bytes,
            count: sum.count,
            ..RuntimeRow::default()
        };
        let sums = (0..).zip(&self.types).filter(|(_, sum)| sum.count > 0);
        let mut sums: Vec<_> = sums.map(|(word, &sum)| (names.text(word), sum)).collect();
        sums.sort_by_key(|&(name, sum)| (Reverse(sum.bytes), name));
        let mut others = Sum::default();
        for (_, sum) in sums.split_off(sums.len().min(MOST_TYPES)) {
            others.add(sum);
        }
        sums.extend((others.count > 0).then_some(("(other types)", others)));
        sums.sort_by_key(|(_, sum)| Reverse(sum.bytes));
        sums.into_iter().map(|(name, sum)| row(name, sum)).collect()
    }

    /// Largest first.
    pub fn holders(&self, names: &Names) -> Vec<Holder> {
        let summary = Summary::of(&self.nodes, names);
        let mut heads: Vec<_> = self.heads.iter().collect();
        heads.sort_by_key(|&(head, &id)| (Reverse(summary.all[id as usize].bytes), &head.name));
        let mut holders = Vec::new();
        let mut packages = BTreeMap::<&str, Sum>::new();
        for (head, &id) in heads {
            let sum = summary.all[id as usize];
            if sum.bytes < SMALLEST_HOLDER || holders.len() == MOST_HOLDERS {
                let package = head.name.split_once('.').map_or("", |(first, _)| first);
                packages.entry(package).or_default().add(sum);
                continue;
            }
            let mut holder = summary.step(id, head.name.clone(), sum.bytes / SMALLEST_STEP);
            holder.file.clone_from(&head.file);
            holder.line = head.line;
            holder.class = holder.most_telling_step().and_then(|it| it.class.clone());
            holders.push(holder);
        }
        let mut small = Sum::default();
        for (package, sum) in packages {
            if package.is_empty() || sum.bytes < SMALLEST_PACKAGE {
                small.add(sum);
            } else {
                holders.push(bare_holder(format!("{package} {SMALL_HOLDERS}"), sum));
            }
        }
        holders.extend((small.bytes > 0).then(|| bare_holder(SMALL_HOLDERS.into(), small)));
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        holders
    }
}

fn bare_holder(name: String, sum: Sum) -> Holder {
    Holder {
        kind: HolderKind::Runtime(NAME),
        name,
        file: None,
        line: None,
        bytes: sum.bytes,
        count: sum.count,
        class: None,
        own_bytes: 0,
        own_count: 0,
        block_size: None,
        children: Vec::new(),
    }
}

struct Summary<'a> {
    nodes: &'a [Node],
    names: &'a Names,
    /// For each node: its own objects with all that are under them.
    all: Vec<Sum>,
    children: Vec<Vec<NodeId>>,
}

impl<'a> Summary<'a> {
    fn of(nodes: &'a [Node], names: &'a Names) -> Self {
        let mut all = vec![Sum::default(); nodes.len()];
        let mut children = vec![Vec::new(); nodes.len()];
        for (id, node) in nodes.iter().enumerate().rev() {
            all[id].add(node.own);
            all[id].add(node.rest);
            if let Some(parent) = node.parent {
                let sum = all[id];
                all[parent as usize].add(sum);
                children[parent as usize].push(id as NodeId);
            }
        }
        Self {
            nodes,
            names,
            all,
            children,
        }
    }

    fn step(&self, id: NodeId, path: String, least: u64) -> Holder {
        let mut children = Vec::new();
        for &child in &self.children[id as usize] {
            if self.all[child as usize].bytes > least {
                let step = self.names.text(self.nodes[child as usize].step);
                children.push(self.step(child, format!("{path}{step}"), least));
            }
        }
        children.sort_by_key(|child| Reverse(child.bytes));
        let node = &self.nodes[id as usize];
        Holder {
            class: node.parent.map(|_| self.names.text(node.class).into()),
            own_bytes: node.own.bytes,
            own_count: node.own.count,
            children,
            ..bare_holder(path, self.all[id as usize])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_linked_list_is_one_step_and_what_is_too_deep_still_counts() {
        let mut names = Names::new();
        let mut tree = Tree::default();
        let class = names.word("app.Node".into());
        let next = names.word(".next".into());
        let mut linked = tree.holder(Head::named("app.HEAD"));
        let mut nested = tree.holder(Head::named("app.DEEP"));
        for index in 0..100 {
            linked = tree.step(linked, if index == 0 { NOTHING } else { next }, class);
            tree.add_object(linked, 2000);
            nested = tree.step(nested, names.word(format!(".a{index}")), class);
            tree.add_object(nested, 1000);
        }
        let tiny = tree.holder(Head::named("app.TINY"));
        let tiny = tree.step(tiny, NOTHING, class);
        tree.add_object(tiny, 16);

        let holders = tree.holders(&names);
        let sums: Vec<_> = holders.iter().map(|it| (&*it.name, it.bytes)).collect();
        let expected = [
            ("app.HEAD", 200_000),
            ("app.DEEP", 100_000),
            (SMALL_HOLDERS, 16),
        ];
        assert_eq!(sums, expected);
        let links = &holders[0].children[0].children[0];
        assert_eq!((&*links.name, links.own_count), ("app.HEAD.next", 99));
        let steps = std::iter::successors(holders[1].children.first(), |it| it.children.first());
        assert_eq!(
            steps.map(|it| it.own_count).sum::<u64>(),
            u64::from(DEEPEST)
        );
        assert_eq!(tree.types(&names)[0].count, 201);
    }
}

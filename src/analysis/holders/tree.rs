//! The paths from the holders to their blocks. Blocks that are reached in the same way share a node.

use super::edges::Edge;
use super::graph::Graph;
use super::modules::ModuleId;
use super::roots::{HolderNames, Rank, Root};
use super::table::BlockId;
use super::types::{Member, Type, Types};
use crate::analysis::classes::{ClassId, Classes};
use crate::model::HolderKind;
use crate::objects::variables::short_type_name;
use foldhash::HashMap;
use std::rc::Rc;

const DEEPEST: u8 = 12;
const MOST_NODES: usize = 1 << 17;
const MOST_OFFSETS: usize = 1 << 18;
/// With no type to go by, larger blocks are taken for arrays, which come in all sizes.
const LARGEST_STRUCTURE: u64 = 1024;

pub type NodeId = u32;

pub struct Node {
    /// It has a lower number.
    pub parent: Option<NodeId>,
    pub role: Role,
    pub class: Option<String>,
    depth: u8,
    vtable: ClassId,
    declared: Option<Type>,
}

pub enum Role {
    Holder(Head),
    /// The blocks that a declared member points to. This has its name, such as `.next`.
    Member(String),
    /// With no declaration: the blocks of one kind. This has the offset of the pointers to them, if
    /// they all have the same.
    Offset(Option<u64>),
    /// The heads of lost structures of one kind. This has its name.
    Lost(String),
    /// Whatever is too deep for a node of its own. It is not shown.
    Rest,
}

pub struct Head {
    pub kind: HolderKind,
    pub name: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub module: Option<ModuleId>,
    /// Whether the offsets of its pointers say anything.
    pub has_members: bool,
}

/// What tells a node from its siblings.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    parent: NodeId,
    /// Only where that is what the blocks have in common.
    offset: Option<u64>,
    vtable: ClassId,
    declared: Option<Type>,
    /// Only where nothing else is known of the blocks.
    size: Option<u64>,
}

pub struct Tree<'a> {
    pub nodes: Vec<Node>,
    pub types: &'a mut Types,
    classes: &'a Classes<'a>,
    holders: HashMap<u32, NodeId>,
    members: HashMap<(Type, u64), Option<Rc<Member>>>,
    children: HashMap<Key, NodeId>,
    rests: HashMap<NodeId, NodeId>,
}

impl<'a> Tree<'a> {
    pub const UNREACHED: NodeId = NodeId::MAX;
    /// The blocks that have no holder, and are not known to be lost.
    pub const UNPLACED: NodeId = 0;
    const LOST: NodeId = 1;
    /// A variable with about this many pointers is an array.
    pub const MOST_MEMBERS: usize = 512;

    pub fn new(types: &'a mut Types, classes: &'a Classes<'a>) -> Self {
        let lost = Head {
            kind: HolderKind::Lost,
            name: "lost".into(),
            file: None,
            line: None,
            module: None,
            has_members: false,
        };
        Self {
            nodes: vec![Node::new(Role::Rest), Node::new(Role::Holder(lost))],
            types,
            classes,
            holders: HashMap::default(),
            members: HashMap::default(),
            children: HashMap::default(),
            rests: HashMap::default(),
        }
    }

    #[inline]
    pub fn of_root(&mut self, names: &HolderNames, root: Root, is_array: bool) -> NodeId {
        if root.rank == Rank::Doubtful {
            return Self::UNPLACED;
        }
        if let Some(&node) = self.holders.get(&root.holder) {
            return node;
        }
        let holder = &names[root.holder as usize];
        let declared = holder
            .variable
            .and_then(|(module, address)| self.types.variable(module, address));
        let (declared, its_type) = declared.unzip();
        let head = Head {
            kind: holder.kind,
            name: declared
                .as_ref()
                .and_then(|it| it.name.clone())
                .unwrap_or_else(|| holder.name.to_string()),
            line: declared.as_ref().and_then(|it| it.line),
            file: declared.and_then(|it| it.file),
            module: holder.variable.map(|(module, _)| module),
            has_members: holder.variable.is_some() && !holder.is_scalar && !is_array,
        };
        let node = self.push(Node {
            declared: its_type.flatten(),
            ..Node::new(Role::Holder(head))
        });
        self.holders.insert(root.holder, node);
        node
    }

    /// The node of a block that nothing points to.
    pub fn of_lost(&mut self, graph: &Graph, block: BlockId) -> NodeId {
        let vtable = graph.classes[block as usize];
        let size = graph.table.place(block).size();
        let key = Key {
            parent: Self::LOST,
            offset: None,
            vtable,
            declared: None,
            size: (vtable == ClassId::default()).then_some(size),
        };
        self.child(key, |class| {
            Role::Lost(class.map_or_else(|| format!("<{size} bytes>"), String::from))
        })
    }

    /// The node of the edge's target, if its source has the node `from`.
    #[inline]
    pub fn step(&mut self, graph: &Graph, from: NodeId, edge: Edge) -> NodeId {
        let parent = &self.nodes[from as usize];
        let has_members = match &parent.role {
            Role::Rest => return from,
            Role::Holder(head) => head.has_members,
            _ => false,
        };
        let source_type = parent.declared;
        let member = source_type.and_then(|of| self.member(of, edge.offset));
        let declared = member
            .as_ref()
            .and_then(|(_, member)| self.types.of_block(member.pointee?, edge.inset));
        // A link is only a guess from the sizes of blocks, so it passes on no declared type.
        if edge.is_link && source_type.is_none() {
            return from;
        }
        let vtable = graph.classes[edge.target as usize];
        let is_unknown = member.is_none() && vtable == ClassId::default();
        let size = || {
            let has_pointers = !graph.edges.of(edge.target).is_empty();
            has_pointers.then(|| graph.table.place(edge.target).size().min(LARGEST_STRUCTURE))
        };
        let key = Key {
            parent: from,
            offset: member
                .as_ref()
                .map(|&(offset, _)| offset)
                .or(has_members.then_some(edge.offset)),
            vtable,
            declared,
            size: if is_unknown { size() } else { None },
        };
        let node = self.child(key, |_| match &member {
            Some((_, member)) => Role::Member(member.path.clone()),
            None => Role::Offset(Some(edge.offset)),
        });
        let child = &mut self.nodes[node as usize];
        if let Role::Offset(offset) = &mut child.role
            && child.parent == Some(from)
        {
            offset.take_if(|offset| *offset != edge.offset);
        }
        node
    }

    /// Whether the node's blocks have a declared type, and that has no pointer at the offset.
    pub fn declares_no_pointer(&mut self, node: NodeId, offset: u64) -> bool {
        let declared = self.nodes[node as usize].declared;
        declared.is_some_and(|of| self.member(of, offset).is_none())
    }

    /// With its offset in the first element, if it is in an array.
    #[inline]
    fn member(&mut self, of: Type, offset: u64) -> Option<(u64, Rc<Member>)> {
        let offset = self.types.fold_offset(of, offset);
        let member = match self.members.get(&(of, offset)) {
            Some(member) => member.clone(),
            None if self.members.len() == MOST_OFFSETS => None,
            None => {
                let member = self.types.member(of, offset).map(Rc::new);
                self.members.entry((of, offset)).or_insert(member).clone()
            }
        };
        Some((offset, member?))
    }

    /// `role` is given the name of the class.
    #[inline]
    fn child(&mut self, key: Key, role: impl FnOnce(Option<&str>) -> Role) -> NodeId {
        if let Some(&node) = self.children.get(&key) {
            return node;
        }
        let depth = self.nodes[key.parent as usize].depth + 1;
        if self.children.len() >= MOST_NODES {
            return self.rest_of(key.parent);
        }
        let class = self.classes.name(key.vtable);
        let declared = class
            .and_then(|class| self.types.named(class))
            .or(key.declared);
        let class = class
            .map(short_type_name)
            .or_else(|| self.types.name_of_block(declared?));
        let node = match self.ancestor_like(key, declared) {
            Some(ancestor) => ancestor,
            None if depth > DEEPEST => self.rest_of(key.parent),
            None => self.push(Node {
                parent: Some(key.parent),
                role: role(class.as_deref()),
                class,
                depth,
                vtable: key.vtable,
                declared,
            }),
        };
        self.children.insert(key, node);
        node
    }

    /// A type that recurs on a path is that of a list or a tree, which is one level.
    fn ancestor_like(&self, key: Key, declared: Option<Type>) -> Option<NodeId> {
        let path = std::iter::successors(Some(key.parent), |&it| self.nodes[it as usize].parent);
        path.take_while(|&it| self.nodes[it as usize].parent.is_some())
            .find(|&it| {
                let node = &self.nodes[it as usize];
                let is_known = key.vtable != ClassId::default() || declared.is_some();
                is_known && node.vtable == key.vtable && node.declared == declared
            })
    }

    fn rest_of(&mut self, parent: NodeId) -> NodeId {
        if let Some(&rest) = self.rests.get(&parent) {
            return rest;
        }
        let rest = self.push(Node {
            parent: Some(parent),
            ..Node::new(Role::Rest)
        });
        self.rests.insert(parent, rest);
        rest
    }

    fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() as NodeId - 1
    }
}

impl Node {
    fn new(role: Role) -> Self {
        Self {
            parent: None,
            role,
            class: None,
            depth: 0,
            vtable: ClassId::default(),
            declared: None,
        }
    }
}

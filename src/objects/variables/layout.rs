//! What is at an offset in a block of some type.

use super::types::{DEEPEST, Field, Shape, Type, TypeId, Types};
use std::ops::Range;
use std::sync::Arc;

/// How many fields one question may look into. Unions within unions multiply them.
const MOST_VISITS: usize = 4096;
/// A type's further arrays are not folded, which costs time and no truth.
const MOST_ARRAYS: usize = 256;
/// A pointer that leads further into a block than this is not taken to say what the block is.
const LONGEST_HEADER: u64 = 256;
const LARGEST_LINK: u64 = 32;

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// Such as `.db`, `.slots[].next` or `[]`. Empty for a part that a library keeps to itself.
    pub path: String,
    pub pointee: Option<TypeId>,
}

/// A `Member` whose path is still in its steps, the last one first.
struct Found {
    labels: Vec<Arc<str>>,
    pointee: Option<TypeId>,
    /// It is one of several members of a union, and the path stops short of them.
    is_unsure: bool,
}

#[derive(Clone)]
struct Run {
    range: Range<u64>,
    stride: u64,
    element: TypeId,
}

/// What is needed to fold an offset without looking at the fields.
#[derive(Clone, Default)]
pub struct Folding {
    /// The end of a value's last pointer: 0 if it has none, and `u64::MAX` with a flexible array.
    end: u64,
    alignment: u64,
    /// The arrays in a value, but for those in unions and in other arrays. Sorted.
    arrays: Vec<Run>,
    /// Whether a block that is larger than one value is taken for an array. None until it is asked.
    repeats: Option<bool>,
}

impl Types {
    fn folding(&mut self, id: TypeId, depth: usize) -> &mut Folding {
        if self.foldings[id.index()].is_none() {
            // A damaged type that contains itself finds this.
            self.foldings[id.index()] = Some(Folding::default());
            if depth < DEEPEST {
                self.foldings[id.index()] = self.find_folding(id, depth + 1);
            }
        }
        self.foldings[id.index()].get_or_insert_default()
    }

    fn find_folding(&mut self, id: TypeId, depth: usize) -> Option<Folding> {
        let mut folding = Folding {
            alignment: self[id].alignment,
            ..Folding::default()
        };
        match self.shape(id) {
            Shape::Pointer(_) => folding.end = 1,
            Shape::Array { element, .. } => {
                let inner = self.folding(element, depth);
                let has_pointers = inner.end > 0;
                folding.alignment = folding.alignment.max(inner.alignment);
                let range = 0..self[id].size.unwrap_or(u64::MAX);
                let stride = self[element].size.filter(|&size| has_pointers && size > 0);
                folding.end = stride.map_or(0, |_| range.end);
                folding.arrays.push(Run {
                    range,
                    stride: stride.unwrap_or(1),
                    element,
                });
            }
            Shape::Record(fields) => self.fold_fields(&mut folding, &fields, depth)?,
            _ => {}
        }
        let bytes = size_of_val(&folding.arrays[..]);
        self.entries.allowance.keep(bytes).map(|()| folding)
    }

    fn fold_fields(&mut self, folding: &mut Folding, fields: &[Field], depth: usize) -> Option<()> {
        // The bytes in which each field has pointers.
        let mut spans = Vec::new();
        for field in fields {
            let inner = self.folding(field.type_id, depth);
            folding.alignment = folding.alignment.max(inner.alignment);
            let span = self.span(field, fields, depth);
            if !span.is_empty() {
                folding.end = folding.end.max(span.end);
                spans.push((span, field.type_id));
            }
        }
        spans.sort_by_key(|(span, _)| span.start);
        let mut covered = 0;
        for (index, (span, type_id)) in spans.iter().enumerate() {
            let next = spans.get(index + 1).map_or(u64::MAX, |(it, _)| it.start);
            if covered <= span.start && span.end <= next {
                let room = MOST_ARRAYS - folding.arrays.len();
                let inner = self.folding(*type_id, depth).arrays.iter().take(room);
                let shifted = |offset: u64| span.start.saturating_add(offset).min(span.end);
                folding.arrays.extend(inner.map(|run| Run {
                    range: shifted(run.range.start)..shifted(run.range.end),
                    ..*run
                }));
            }
            covered = covered.max(span.end);
        }
        Some(())
    }

    /// The bytes of a structure from a field's start to the end of its last pointer.
    fn span(&mut self, field: &Field, all: &[Field], depth: usize) -> Range<u64> {
        let mut length = self.folding(field.type_id, depth).end;
        // A flexible array has no room if something comes after its structure.
        if all.last().is_some_and(|last| last.offset > field.offset) && length == u64::MAX {
            length = self[field.type_id].size.unwrap_or(0);
        }
        field.offset..field.offset.saturating_add(length)
    }

    pub fn alignment(&mut self, id: TypeId) -> u64 {
        self.folding(id, 0).alignment.max(1)
    }

    /// C does not say whether a pointer leads to one value or to many. A larger block is taken for
    /// an array, unless the type looks like the start of something else: another structure begins
    /// with it, or it links to its like, as the header of a pool does.
    fn repeats(&mut self, id: TypeId) -> bool {
        if let Some(known) = self.folding(id, 0).repeats {
            return known;
        }
        let end = self.folding(id, 0).end;
        let has_fixed_size = self[id].size.is_some_and(|size| end <= size);
        let repeats = match self.shape(id) {
            _ if end == 0 || !has_fixed_size => false,
            Shape::Record(fields) => {
                let links = self.pointers(&fields);
                links.iter().all(|it| it.pointee != Some(id)) && !self.may_be_header(id)
            }
            _ => true,
        };
        self.folding(id, 0).repeats = Some(repeats);
        repeats
    }

    fn may_be_header(&mut self, id: TypeId) -> bool {
        let Some(name) = self[id].name_hash else {
            return true;
        };
        let find = || self.index.headers(&self.entries);
        self.headers.get_or_insert_with(find).contains(&name)
    }

    /// The offset within one value, of an offset in a block.
    fn in_value(&mut self, id: TypeId, offset: u64) -> u64 {
        let size = self[id].size;
        match size {
            Some(size) if offset >= size && self.repeats(id) => offset % size,
            _ => offset,
        }
    }

    pub fn fold_offset(&mut self, mut id: TypeId, offset: u64) -> u64 {
        let mut offset = self.in_value(id, offset);
        let mut start = 0;
        for _ in 0..DEEPEST {
            let folding = self.folding(id, 0);
            if offset >= folding.end {
                return start + folding.end;
            }
            let index = folding.arrays.partition_point(|it| it.range.end <= offset);
            match folding.arrays.get(index) {
                Some(run) if run.range.start <= offset => {
                    start += run.range.start;
                    offset = (offset - run.range.start) % run.stride;
                    id = run.element;
                }
                _ => break,
            }
        }
        start + offset
    }

    pub fn member(&mut self, id: TypeId, offset: u64) -> Option<Member> {
        let offset = self.in_value(id, offset);
        let mut visits = 0;
        let found = self.find(id, offset, 0, &mut visits)?;
        let path: String = found.labels.iter().rev().map(|label| &**label).collect();
        let says_nothing = found.is_unsure && path.is_empty() && found.pointee.is_none();
        (visits <= MOST_VISITS && !says_nothing).then_some(Member {
            path,
            pointee: found.pointee,
        })
    }

    fn find(&mut self, id: TypeId, offset: u64, depth: usize, visits: &mut usize) -> Option<Found> {
        *visits += 1;
        if depth > DEEPEST || *visits > MOST_VISITS || offset >= self.folding(id, 0).end {
            return None;
        }
        match self.shape(id) {
            Shape::Pointer(pointee) => Some(Found {
                labels: Vec::new(),
                pointee,
                is_unsure: false,
            }),
            Shape::Array { element, label } => {
                let offset = offset.checked_rem(self[element].size?)?;
                let mut found = self.find(element, offset, depth + 1, visits)?;
                found.labels.push(label.into());
                Some(found)
            }
            Shape::Record(fields) => {
                self.entries.allowance.work(fields.len() / 16)?;
                let mut agreed: Option<Found> = None;
                for field in fields.iter() {
                    if self.span(field, &fields, 0).contains(&offset)
                        && let Some(mut found) =
                            self.find(field.type_id, offset - field.offset, depth + 1, visits)
                    {
                        found.labels.push(field.label.clone());
                        found.labels.retain(|label| !label.is_empty());
                        agreed = Some(match agreed {
                            Some(other) => in_common(found, other),
                            None => found,
                        });
                    }
                }
                agreed
            }
            _ => None,
        }
    }

    /// See `Declarations::entered_at`.
    pub fn entered_at(&mut self, id: TypeId, offset: u64) -> Option<TypeId> {
        let is_element = match self[id].size {
            _ if offset == 0 => true,
            _ if self[id].is_guessed_table => return None,
            // A string can have a header, and a container can point anywhere into its own array.
            Some(1) => true,
            None => matches!(self[id].shape, Shape::Array { .. }),
            // A small value near the start of a block is more likely a member, such as a link.
            Some(size) => {
                offset.is_multiple_of(size)
                    && (size > LARGEST_LINK || offset > LONGEST_HEADER)
                    && self.repeats(id)
            }
        };
        if is_element {
            return Some(id);
        }
        if offset > LONGEST_HEADER || self.folding(id, 0).end == 0 {
            return None;
        }
        if let Some(&known) = self.with_headers.get(&(id, offset)) {
            return Some(known);
        }
        let shape = Shape::Record([Field::new(offset, "", id)].into());
        let with_header = self.add(Type::new(None, None, shape))?;
        self.with_headers.insert((id, offset), with_header);
        Some(with_header)
    }
}

/// What is true of a pointer, whichever of two members of a union it is.
fn in_common(mut one: Found, other: Found) -> Found {
    let pairs = one.labels.iter().rev().zip(other.labels.iter().rev());
    let shared = pairs.take_while(|(left, right)| left == right).count();
    Found {
        is_unsure: one.is_unsure || other.is_unsure || one.labels != other.labels,
        labels: one.labels.split_off(one.labels.len() - shared),
        pointee: one.pointee.filter(|_| one.pointee == other.pointee),
    }
}

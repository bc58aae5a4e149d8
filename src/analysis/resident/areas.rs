//! The memory that runtimes claim, and what is resident of it.

use super::pool::Pool;
use crate::image;
use crate::model::PartKind;
use crate::runtimes::Area;
use procfs::process::MemoryMap;
use rangemap::RangeSet;

pub struct Claim<'a> {
    kind: PartKind,
    pub name: &'a str,
    used_bytes: Option<u64>,
    /// In whole pages, which nothing else has.
    pub memory: RangeSet<u64>,
    pub pool: Pool,
}

pub struct Areas<'a>(Vec<Claim<'a>>);

impl<'a> Areas<'a> {
    /// `taken` is what belongs to other parts.
    pub fn new<'t>(areas: &'a [Area], taken: impl Iterator<Item = &'t RangeSet<u64>>) -> Self {
        let page_size = procfs::page_size();
        let mut taken: RangeSet<u64> = taken.flat_map(|it| it.iter().cloned()).collect();
        let mut claims = Vec::new();
        for area in areas {
            let mut memory = RangeSet::new();
            for range in area.memory.iter() {
                let start = range.start - range.start % page_size;
                if let Some(end) = range.end.checked_next_multiple_of(page_size) {
                    memory.extend(taken.gaps(&(start..end)));
                }
            }
            taken.extend(memory.iter().cloned());
            claims.push(Claim {
                kind: area.kind,
                name: &area.name,
                used_bytes: area.used_bytes,
                memory,
                pool: Pool::default(),
            });
        }
        Self(claims)
    }

    /// Those that have some of the mapping.
    pub fn within(&mut self, mapping: &MemoryMap) -> impl Iterator<Item = &mut Claim<'a>> {
        let range = image::range_of(mapping);
        let claims = self.0.iter_mut();
        claims.filter(move |claim| claim.memory.overlaps(&range))
    }

    /// The one that has all of it.
    pub fn around(&mut self, mapping: &MemoryMap) -> Option<&mut Claim<'a>> {
        let range = image::range_of(mapping);
        let mut claims = self.0.iter_mut();
        claims.find(|claim| claim.memory.gaps(&range).next().is_none())
    }

    pub fn into_parts(self) -> Vec<(PartKind, String, Pool)> {
        let mut parts = Vec::new();
        for mut claim in self.0 {
            let name = claim.name;
            match claim.used_bytes {
                Some(bytes) => {
                    let used = claim.pool.take_share(bytes);
                    parts.push((claim.kind, format!("{name}, in use"), used));
                    parts.push((claim.kind, format!("{name}, free"), claim.pool));
                }
                None => parts.push((claim.kind, name.into(), claim.pool)),
            }
        }
        parts
    }
}

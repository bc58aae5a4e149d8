//! The sweeps over all the objects: one for those that the walk starts from, and one for those that
//! it has not reached.

use super::blocks::Block;
use super::frames::names_in_code;
use super::names::NOTHING;
use super::tree::{Head, MOVED, NO_HOLDER};
use super::types::{Kind, Objects};
use super::walk::Walk;
use anyhow::Result;
use foldhash::HashSet;

/// The fingerprint of a block that has no object.
const NO_OBJECT: u8 = 0;
/// If more than one in this many of the objects not reached has changed, the others may well have
/// been on their way from one variable to another too.
const TOO_MANY_CHANGED: usize = 5;

#[derive(Default)]
pub struct Census {
    pub modules: Vec<u64>,
    pub types: Vec<u64>,
    pub generators: Vec<u64>,
    pub coroutines: Vec<u64>,
    /// The source files that are still running their outermost code, as a script mostly is.
    pub files_with_top_code: HashSet<String>,
    /// By the block's number.
    fingerprints: Vec<u8>,
}

impl Census {
    /// It also notes the names that the code uses.
    pub fn take(walk: &mut Walk<'_>) -> Self {
        let mut census = Self {
            fingerprints: vec![NO_OBJECT; walk.blocks.count()],
            ..Self::default()
        };
        for block in walk.blocks.unclaimed() {
            let Some(object) = walk.objects.in_block(block, &walk.blocks) else {
                continue;
            };
            let address = object.address;
            census.fingerprints[block.number] = fingerprint(&mut walk.objects, address, block);
            match object.class.kind {
                Kind::Module => census.modules.push(address),
                Kind::Type => census.types.push(address),
                Kind::Code => census.add_code(&mut walk.objects, address),
                Kind::Generator => census.generators.push(address),
                Kind::Coroutine => census.coroutines.push(address),
                _ => {}
            }
        }
        census
    }

    fn add_code(&mut self, objects: &mut Objects<'_>, code: u64) {
        let reader = &mut objects.reader;
        let layout = reader.layout;
        let names = reader.memory.field(code, names_in_code(&layout));
        objects.names.note_code(reader, names);
        let name = reader.memory.field(code, layout.code_name.into());
        if reader.string(name).is_some_and(|name| name == "<module>") {
            let file = reader.memory.field(code, layout.code_file.into());
            self.files_with_top_code.extend(reader.string(file));
        }
    }

    /// A running program can make an object after the walk has passed the variable that gets it.
    /// So only one that has been there all along is said to have no variable.
    pub fn add_the_rest(&self, walk: &mut Walk<'_>, is_running: bool) -> Result<()> {
        walk.objects.reader.memory.forget_all();
        let mut old = Vec::new();
        let mut new = Vec::new();
        let mut changed = 0;
        for block in walk.blocks.unclaimed() {
            let object = walk.objects.in_block(block, &walk.blocks);
            let address = object.map(|it| it.address);
            let now = address.map_or(NO_OBJECT, |it| fingerprint(&mut walk.objects, it, block));
            if is_running && now != self.fingerprints[block.number] {
                changed += 1;
                new.extend(address);
            } else {
                old.extend(address);
            }
        }
        let is_calm = changed * TOO_MANY_CHANGED <= changed + old.len();
        for (objects, name) in [(old, if is_calm { NO_HOLDER } else { MOVED }), (new, MOVED)] {
            let place = walk.tree.holder(Head::named(name));
            for address in objects {
                walk.follow(address, place, NOTHING);
            }
        }
        walk.finish()
    }
}

/// Of its type and its first fields, which mostly differ once another object has the block.
#[inline]
fn fingerprint(objects: &mut Objects<'_>, object: u64, block: Block) -> u8 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let end = (object + 56).min(block.start + block.size);
    let mut hash = 0;
    for address in (object + 8..end).step_by(8) {
        hash = (hash ^ objects.reader.memory.word(address)).wrapping_mul(ODD);
    }
    ((hash >> 56) as u8).max(NO_OBJECT + 1)
}

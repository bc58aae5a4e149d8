//! Reads a list of stacks so that equal frames and names are kept once, as they are in a traced
//! report. JSON spells out each frame in each stack, which is nearly all of a large file.

use crate::model::Frame;
use crate::report::data::Stack;
use foldhash::HashSet;
use serde::de::{Deserialize, Deserializer, SeqAccess, Visitor};
use std::sync::Arc;

pub struct SharedStacks(pub Vec<Stack>);

impl<'de> Deserialize<'de> for SharedStacks {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Seen::default()).map(Self)
    }
}

#[derive(Default)]
struct Seen {
    frames: HashSet<Arc<Frame>>,
    names: HashSet<Arc<str>>,
}

impl Seen {
    fn share_name(&mut self, name: &mut Arc<str>) {
        match self.names.get(name) {
            Some(known) => *name = known.clone(),
            None => drop(self.names.insert(name.clone())),
        }
    }

    fn share_frame(&mut self, frame: &mut Arc<Frame>) {
        if let Some(known) = self.frames.get(frame) {
            *frame = known.clone();
            return;
        }
        let Frame {
            function,
            module,
            file,
            build_id,
            ..
        } = Arc::make_mut(frame);
        for name in [function, module, file, build_id].into_iter().flatten() {
            self.share_name(name);
        }
        self.frames.insert(frame.clone());
    }
}

impl<'de> Visitor<'de> for Seen {
    type Value = Vec<Stack>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("a list of stacks")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Vec<Stack>, A::Error> {
        let mut stacks = Vec::new();
        while let Some(mut stack) = list.next_element::<Stack>()? {
            for frame in &mut stack.frames {
                self.share_frame(frame);
            }
            stack.frames.shrink_to_fit();
            stacks.push(stack);
        }
        stacks.shrink_to_fit();
        Ok(stacks)
    }
}

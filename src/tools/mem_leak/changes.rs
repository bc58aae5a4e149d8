//! Sets what is outstanding against what was in the report before, for `--delta`.

use crate::analysis::leaks::SpaceSnapshot;
use crate::model::{Leak, RawStack, Row, Totals};
use crate::objects::Objects;
use foldhash::HashMap;
use std::sync::Arc;

#[derive(Default)]
pub struct Changes {
    /// Of the processes that will be in the next snapshot. One that has exited keeps its figures,
    /// so it changes no more.
    before: HashMap<(Option<Arc<RawStack>>, Option<Leak>), Totals>,
    /// The files that those stacks are in. The source may have released one since, if its process
    /// has called exec.
    objects: Objects,
}

impl Changes {
    /// Each row has its earlier totals, and a stack that has lost all its blocks still has a row.
    /// The files that it returns include those of such stacks.
    pub fn next(
        &mut self,
        spaces: Vec<SpaceSnapshot>,
        objects: Objects,
        forgets_the_dead: bool,
    ) -> (Vec<Row>, Objects) {
        let mut before = std::mem::take(&mut self.before);
        let mut rows = Vec::new();
        for space in spaces {
            let is_last_seen = space.has_exited && forgets_the_dead;
            for row in space.into_rows() {
                let key = (row.stack.clone(), row.leak);
                let earlier = before.remove(&key).unwrap_or_default();
                if !is_last_seen {
                    *self.before.entry(key).or_default() += row.totals;
                }
                rows.push(Row {
                    before: Some(earlier),
                    ..row
                });
            }
        }
        let emptied = |((stack, leak), earlier)| Row {
            stack,
            leak,
            before: Some(earlier),
            ..Row::default()
        };
        rows.extend(before.into_iter().map(emptied));

        let mut all_objects = std::mem::take(&mut self.objects);
        all_objects.extend(objects);
        for file in self
            .before
            .keys()
            .flat_map(|(stack, _)| stack)
            .flat_map(|stack| stack.files())
        {
            if let Some(object) = all_objects.get(&file) {
                self.objects.entry(file).or_insert_with(|| object.clone());
            }
        }
        (rows, all_objects)
    }
}

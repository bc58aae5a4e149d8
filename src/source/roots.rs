//! The root directories of the targets.

use crate::files::Root;
use crate::target::proc_path;
use foldhash::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

/// Processes with the same mount namespace and root share one descriptor.
#[derive(Default)]
pub struct Roots(HashMap<(PathBuf, (u64, u64)), Weak<Root>>);

impl Roots {
    pub fn of(&mut self, tid: i32) -> Option<Arc<Root>> {
        let root = Root::at(proc_path(tid, "root")).ok()?;
        let key = (
            std::fs::read_link(proc_path(tid, "ns/mnt")).ok()?,
            root.identity().ok()?,
        );
        if let Some(known) = self.0.get(&key).and_then(Weak::upgrade) {
            return Some(known);
        }
        let root = Arc::new(root);
        self.0.retain(|_, root| root.strong_count() > 0);
        self.0.insert(key, Arc::downgrade(&root));
        Some(root)
    }
}

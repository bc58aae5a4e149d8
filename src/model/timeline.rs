//! Memory over the time of one trace. These names are JSON's too.

use super::Frame;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// Each list has an entry for each of `seconds`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Timeline {
    pub seconds: Vec<f64>,
    pub tracked_bytes: Vec<u64>,
    /// The sum over the targets. It is empty for the kernel's memory.
    pub rss_bytes: Vec<u64>,
    /// Those that have been largest.
    pub stacks: Vec<StackCurve>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StackCurve {
    /// The innermost frame of the program's own code.
    pub frame: Arc<Frame>,
    /// None until the stack was among the largest.
    pub bytes: Vec<Option<u64>>,
}

//! Whether a stack of node's or of a JVM's is missing anything, and how the user can have it whole.

use crate::model::{Frame, Runtime};
use std::sync::Arc;

const NODE: &str = "node has JavaScript frames with no names; start it with \
                    --perf-basic-prof --interpreted-frames-native-stack";
const JAVA: &str = "the JVM has Java frames that have no names or were skipped; start it with \
                    -XX:+PreserveFramePointer, and run `jcmd PID Compiler.perfmap` before the report";

/// The warning, if the stack is not all that it seems.
pub fn shortfall(runtime: Runtime, frames: &[Arc<Frame>]) -> Option<&'static str> {
    let is_unnamed = frames.iter().any(|frame| frame.module.is_none() && frame.function.is_none());
    match runtime {
        Runtime::Node { names_interpreted } => {
            // Every function that has not been compiled shares this one native frame.
            let is_shared = |frame: &Arc<Frame>| frame.name().ends_with("InterpreterEntryTrampoline");
            (is_unnamed || (!names_interpreted && frames.iter().any(is_shared))).then_some(NODE)
        }
        Runtime::Java { keeps_frame_pointers } => {
            // Without frame pointers, a walk can go from compiled code straight to some frame far above.
            let is_compiled = frames.iter().any(|frame| frame.is_jit());
            (is_unnamed || (is_compiled && !keeps_frame_pointers)).then_some(JAVA)
        }
    }
}

/// `target` is the options that choose the process.
pub fn python_pools(target: &str) -> String {
    format!(
        "Python keeps objects of up to 512 bytes in pools of its own, which are not in this report; \
         `malloc-stacks --source faults {target}` shows the lines that fill those, and a restart with \
         PYTHONMALLOC=malloc shows each object"
    )
}

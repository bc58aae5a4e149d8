//! An interpreter's frames on their way from a thread into its stack.

use crate::image::Memory;
use crate::model::InterpretedFrame;
use std::ops::Range;

/// One of the things that are found on the way out from a thread's innermost frame.
pub enum Step {
    Frame(InterpretedFrame),
    /// The frames since the last of these were run by the call of the interpreter's loop that has
    /// this on its stack.
    Loop {
        address: u64,
    },
}

/// A thread's frames in one interpreter.
pub struct Visit {
    /// Where the innermost call of the interpreter's loop is on the thread's stack.
    pub address: u64,
    pub steps: Vec<Step>,
    /// Whether there are more frames beyond these.
    pub is_cut: bool,
}

/// Reads the frames of a thread that waits for the tool, where no BPF program does.
pub trait FrameReader: Send + Sync {
    /// Those of the thread that has this stack, innermost first.
    fn read(&self, memory: &dyn Memory, stack: Range<u64>, most_frames: usize) -> Vec<Visit>;
}

/// `depths` has the stack pointer of each native frame, innermost first.
///
/// One call of an interpreter's loop runs several frames. It keeps a record on the native stack,
/// whose address tells which native frame it is, with no need for the loop's symbol.
pub fn place(steps: impl IntoIterator<Item = Step>, depths: &[u64]) -> Vec<InterpretedFrame> {
    let mut frames = Vec::<InterpretedFrame>::new();
    let mut placed = 0;
    let mut native = 0;
    for step in steps {
        match step {
            Step::Frame(frame) => frames.push(InterpretedFrame {
                // Where the native frames were cut, the rest of these follow them.
                before: depths.len(),
                ..frame
            }),
            Step::Loop { address } => {
                let holds = |pair: &[u64]| (pair[0]..pair[1]).contains(&address);
                let Some(further) = depths[native..].windows(2).position(holds) else {
                    continue;
                };
                native += further;
                for frame in &mut frames[placed..] {
                    frame.before = native;
                }
                placed = frames.len();
            }
        }
    }
    frames
}

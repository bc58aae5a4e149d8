//! Raw stacks, and the processes and files that they belong to.

mod allocators;
mod exiting;
mod objects;
mod recorder;
mod space;
mod store;

pub use objects::{Object, Objects};
pub use recorder::Recorder;
pub use space::Space;
pub use store::{OVERFLOW, RawStack, StackIndex, Store};

//! `--in-process`: a stub in front of the allocator's functions, which samples their calls inside
//! the target.

mod allocator;
mod attempt;
mod capture;
mod checks;
mod image;
mod install;
mod mapper;
mod placement;
mod rate;
mod rescue;
mod restore;
mod retries;
mod watch;

use allocator::Allocator;
pub use capture::StubCapture;
pub use checks::is_in_use;
pub use rescue::rescue;
pub use restore::{is_patched, relatives, restore_process};

use crate::target::{Mapping, proc_path};

/// What a tool asks of the stub.
#[derive(Clone, Copy)]
pub struct StubOptions {
    /// If not, only calls are counted, and releases are left alone.
    pub tracks_blocks: bool,
    /// With no `sample`, the rate adapts.
    pub sizes: crate::bpf::SizeFilter,
}

/// `stub.S` gives the file this name.
pub fn is_stub(mapping: &Mapping) -> bool {
    mapping.path == b"/memfd:memtap" && mapping.allows(b'x') && mapping.offset == 0
}

/// The way to open the file of a mapping, even one that has no name.
fn file_of(tid: i32, mapping: &Mapping) -> std::path::PathBuf {
    proc_path(
        tid,
        &format!(
            "map_files/{:x}-{:x}",
            mapping.range.start, mapping.range.end
        ),
    )
}

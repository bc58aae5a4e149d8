//! Which processes the tool may look inside.

use crate::task::proc_path;
use std::io::ErrorKind;

/// False for a process that has gone, too.
pub fn is_closed(pid: i32) -> bool {
    std::fs::File::open(proc_path(pid, "maps"))
        .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
}

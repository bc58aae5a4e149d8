//! The kernel waits for a locked memory map while it places a probe. No process can fork meanwhile.

use crate::common::silent::*;
use crate::common::*;

#[test]
fn the_tool_ends_on_time_though_it_cannot_see_the_process_that_is_in_the_way() {
    assert!(
        in_guest(),
        "this test keeps all from forking; run it with scripts/test-guests"
    );
    let dir = scratch();
    let mut stuck = served("has_its_map_locked", &dir);
    stuck.advance();
    // The first process of the namespace has to outlive the tool, and waits for the pipe's end.
    let script = format!(
        "{{ mem-leak --probes -d 1s -- {} none; echo status $?; }} 2>&1 | cat >&2; \
         echo the pipe has ended >&2; read end",
        path_in(&dir, "silent")
    );
    let mut shell = command("unshare --pid --fork --mount-proc sh -c");
    let shell = Running::start(shell.arg(script).stdin(std::process::Stdio::piped()));
    let shell = shell.wait_for("gave up waiting for the kernel to place or remove a probe");
    let shell = shell.wait_for("status 1").wait_for("the pipe has ended");
    assert_still_silent(&stuck);
    stuck.finish();
    shell.finish();
}

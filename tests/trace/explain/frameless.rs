//! The runtimes whose heaps are found, and whose objects and frames are not read.

use super::{assert_cause, bytes_of, explain};
use crate::common::*;
use std::process::Command;

/// Each fills its heap between two steps, and then says on stderr how large that is.
const RUBY: &str = r#"
    def step = ($stdout.syswrite("."); $stdin.sysread(1) rescue nil)
    step
    kept = Array.new(800_000) { Object.new }
    step
    warn GC.stat[:heap_allocated_pages] * GC::INTERNAL_CONSTANTS[:HEAP_PAGE_SIZE]
"#;
const PHP: &str = r#"
    function step() { echo "."; fgetc(STDIN); }
    step();
    for ($i = 0; $i < 200000; $i++) { $kept[$i % 1000][] = str_repeat("x", 200); }
    $huge = str_repeat("y", 30 << 20);
    step();
    fwrite(STDERR, memory_get_usage(true));
"#;

#[test]
fn ruby_and_php_have_the_heaps_that_they_state_and_no_trace_is_advised() {
    for (runtime, option, script) in [("ruby", "-e", RUBY), ("php", "-r", PHP)] {
        let mut target = Gated::of(Command::new(runtime).args([option, script]));
        let trace = tracer(&format!(
            "malloc-stacks --source faults -f json -p {}",
            target.pid()
        ));
        target.advance();
        assert!(trace.interrupt().report().warns("frames are missing"));

        let process = explain(target.pid(), "");
        let stated = target.finish().stderr.trim().parse().unwrap();
        assert_eq!(process["runtimes"][0]["name"], runtime);
        assert_near(bytes_of(&process, "runtime_heap"), stated, 10);
        assert_cause(&process, "a trace lacks its frames");
        assert!(!process["next"].as_str().unwrap().contains("malloc-stacks"));
    }
}

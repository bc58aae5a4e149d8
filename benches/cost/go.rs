//! What `mem-leak -p` costs a Go service whose profile it has to turn on.

use crate::common::*;
use crate::in_process::cpu_under;
use crate::race::{at_most, race};

const ROUNDS: usize = 15;

pub fn busy_service() {
    // It counts the tool's own time too, since that does all the reading.
    let under = |tool: &str| {
        let mut service = Gated::start("@go-service 100000");
        let pid = service.pid();
        let tool = (!tool.is_empty()).then(|| default_tracer(&format!("{tool} -f json -p {pid}")));
        // The first round fills its cache.
        service.advance();
        let mut of_service = 0.0;
        let mut serve = || of_service = cpu_under("", pid, || service.advance());
        let Some(tool) = tool else {
            serve();
            return of_service;
        };
        let of_tool = cpu_under("", tool.pid(), serve);
        assert!(tool.interrupt().report().lossless().under("main.handle").0 > 0);
        of_service + of_tool
    };
    let [whole, added] = race(
        "a Go service that decodes and encodes JSON, with the tool's own time",
        "ms of CPU",
        ROUNDS,
        [
            ("untraced", &|| under("")),
            ("mem-leak -p", &|| under("mem-leak")),
        ],
    );
    let factor = added.with(&whole, |added, whole| 1.0 + added / whole);
    at_most("the default's factor", factor, 1.03);
}

//! The warnings that say how far a report's figures for a collected heap go.

use super::Options;
use crate::model::{CollectedHeap, ProcessGrowth};
use crate::text::{counted, human_bytes};

/// `--growing` looks at this many parts of a trace, and has to see a collection in each.
const COLLECTIONS_FOR_A_TREND: u64 = 6;

pub fn warnings(process: &ProcessGrowth, options: &Options) -> Vec<String> {
    let Some(heap) = &process.collected_heap else {
        return Vec::new();
    };
    let CollectedHeap {
        name, collections, ..
    } = *heap;
    let title = format!("{} in {} ({})", name.title, process.comm, process.pid);
    let unjudged = human_bytes(heap.unjudged_bytes);
    let cure = format!("trace for longer: {}", name.longest_wait);
    let mut warnings = Vec::new();
    match heap.lag_s {
        _ if heap.unjudged_bytes == 0 => {}
        None => warnings.push(format!(
            "{title} has not been collected during the trace, so nothing is known yet of the \
             {unjudged} allocated in it, and that is not in the report; {cure}"
        )),
        Some(lag) => warnings.push(format!(
            "{title} is reported as of its last collection, {lag:.1} s before; the {unjudged} \
             allocated since, which may be garbage, is left out"
        )),
    }
    if options.growing && (1..COLLECTIONS_FOR_A_TREND).contains(&collections) {
        warnings.push(format!(
            "{title} has had only {}, so a stack that keeps some of its objects may not seem to \
             grow steadily; {cure}",
            counted(collections, "collection")
        ));
    }
    warnings
}

/// Whether it has allocated in a collected heap, and nothing is known of any of that.
pub fn is_unjudged(process: &ProcessGrowth) -> bool {
    let heap = process.collected_heap.as_ref();
    heap.is_some_and(|heap| heap.collections == 0 && heap.unjudged_bytes > 0)
}

//! `--core`: explains a core file, and says what that cannot tell.

use super::advice;
use super::look::{self, How};
use super::watch::Rising;
use crate::model::{HolderKind, ProcessUsage};
use crate::report::explanation::{Advice, Explained, Explanation};
use crate::run::Run;
use crate::target::core_file::{Core, Places};
use crate::text::{counted, human_bytes};
use anyhow::{Context, Result, ensure};
use std::path::Path;

const MOST_FILES_NAMED: usize = 3;

pub fn explain(
    path: &Path,
    sysroot: Option<&Path>,
    mut how: How,
    run: &Run,
) -> Result<Explanation> {
    if let Some(dir) = sysroot {
        ensure!(
            dir.is_dir(),
            "--sysroot {} is not a directory",
            dir.display()
        );
    }
    let cannot_read = || format!("cannot read {}", path.display());
    let places = Places::new(path, sysroot, &how.debug_dirs);
    let core = Core::open(path, &places).with_context(cannot_read)?;
    // In the root itself, a debug file is found beside the file that links to it.
    let root = sysroot.unwrap_or(Path::new("/"));
    how.debug_dirs
        .extend([root.join("usr/lib/debug"), root.into()]);
    warn_of_files(&core, run);

    let mut usage = look::at_image(&core, &how, run).with_context(cannot_read)?;
    usage.from_core = true;
    allow_for_missing_memory(&core, &mut usage, run);
    warn_of_events(&core, &usage, run);
    let mut advice = advice::for_process(&usage, Rising::default());
    if !core.knows_what_was_resident() {
        allow_for_zeros(&usage, &mut advice, run);
    }
    if core.truncation().is_some() {
        advice
            .cause
            .insert_str(0, "This is only a part of the process. ");
        advice.next = "Get a whole core file. `ulimit -c`, a full disk, and systemd's \
                       ProcessSizeMax and ExternalSizeMax can each cut one short."
            .into();
    }
    Ok(Explanation {
        target: format!("core file {}", path.display()),
        processes: vec![Explained::new(usage, advice)],
        warnings: run.log.warnings(false),
        ..Explanation::default()
    })
}

fn warn_of_files(core: &Core, run: &Run) {
    if !core.identifies_files() && core.truncation().is_none() {
        run.log.warn(
            "the core does not identify the program and its libraries, so nothing is named from \
             them; set /proc/PID/coredump_filter to 0x33, and make the core again",
        );
    }
    let files = core.files_not_found();
    for (path, build_id) in files.iter().take(MOST_FILES_NAMED) {
        let id = build_id.as_ref().map(|id| format!(" (build id {id})"));
        run.log.warn(format!(
            "the process's own build of {path}{} was not found, so nothing is named from it; put \
             it under --sysroot or in a --debug-dir",
            id.unwrap_or_default()
        ));
    }
    if files.len() > MOST_FILES_NAMED {
        let more = counted((files.len() - MOST_FILES_NAMED) as u64, "more file");
        run.log.warn(format!("the same goes for {more}"));
    }
}

/// What the core lacks may have the only pointer to a block, so then no block is called lost.
fn allow_for_missing_memory(core: &Core, usage: &mut ProcessUsage, run: &Run) {
    let missing = core.missing_bytes();
    for heap in &mut usage.heaps {
        // A reader takes a missing page for one in swap.
        let is_in_swap = |reason: &&mut String| missing > 0 && reason.contains("swap");
        if let Some(reason) = heap.not_split.as_mut().filter(is_in_swap) {
            *reason = "part of it is not in the core file".into();
        }
        heap.may_have_changed = false;
    }
    if let Some((length, whole_length)) = core.truncation() {
        run.log.warn(format!(
            "the core is cut short at {} of {}, so this is a partial answer, and no block is \
             called lost",
            human_bytes(length),
            human_bytes(whole_length)
        ));
    } else if missing > 0 {
        run.log.warn(format!(
            "the core leaves out {} that the process could write to, so no block is called lost; \
             that memory was never used, or MADV_DONTDUMP or coredump_filter \
             kept it out",
            human_bytes(missing)
        ));
    }
    if let Some(holders) = usage.holders.as_mut().filter(|_| missing > 0) {
        let lost = holders.extract_if(.., |holder| holder.kind == HolderKind::Lost);
        usage.unplaced_bytes += lost.map(|holder| holder.bytes).sum::<u64>();
    }
}

fn warn_of_events(core: &Core, usage: &ProcessUsage, run: &Run) {
    let mut holders = usage.holders.iter().flatten();
    let lost = holders.find(|holder| holder.kind == HolderKind::Lost);
    if core.waits_for_events() && lost.is_some_and(|it| it.bytes > usage.heap_used_bytes() / 100) {
        run.log.warn(
            "the process used epoll, and a core lacks the pointers that were left with that; if \
             the lost blocks are its connections, they may not be lost, which `--explain -p PID` \
             can tell",
        );
    }
}

fn allow_for_zeros(usage: &ProcessUsage, advice: &mut Advice, run: &Run) {
    let groups = usage.blocks.iter();
    let zeros: u64 = groups.map(|it| it.bytes - it.resident_bytes).sum();
    if zeros > (usage.heap_used_bytes() / 100).max(1 << 20) {
        run.log.warn(format!(
            "a further {} of the blocks in use is pages of zeros, which are not counted, since \
             this core does not tell whether they were resident",
            human_bytes(zeros)
        ));
    }
    if zeros > usage.rss_bytes.max(1 << 20) {
        advice.cause = format!(
            "{} of its blocks is pages of zeros, which may or may not have been resident. Apart \
             from that: {}",
            human_bytes(zeros),
            advice.cause
        );
    }
}

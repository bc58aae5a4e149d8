//! What a trace has missed because of how it was aimed or ended. A gate must not pass such a
//! report, whether it judges it now or once it has been saved.

use crate::model::Losses;
use crate::report::gate::{CUT_SHORT, NOT_FOLLOWED};
use crate::source::Tracer;
use crate::target::{self, Child, Selection};
use crate::text::from_bytes;
use nix::sys::signal::Signal;
use std::collections::BTreeMap;

const MOST_NAMED: usize = 5;

#[derive(Default)]
pub struct BlindSpots {
    /// The children that the targets had when tracing began, and that are no targets themselves.
    old_children: BTreeMap<i32, String>,
    /// Whether a signal has ended the trace before its command or its `-d` did.
    pub is_interrupted: bool,
}

/// The signal that a shell would take this status for.
pub fn signal_of(status: u8) -> Option<Signal> {
    Signal::try_from(i32::from(status.checked_sub(128)?)).ok()
}

fn name_of(pid: i32) -> String {
    target::comm(pid).map_or(pid.to_string(), |comm| {
        format!("{pid} ({})", from_bytes(&comm))
    })
}

/// `count` can be more than there are names for.
fn list<'a>(names: impl Iterator<Item = &'a String>, count: u64) -> String {
    let names: Vec<&str> = names.take(MOST_NAMED).map(String::as_str).collect();
    match count.saturating_sub(names.len() as u64) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}

impl BlindSpots {
    /// Call it once tracing is live, so that no child falls between this look and BPF's.
    pub fn new(selection: &Selection) -> Self {
        let Selection::Pids { pids, .. } = selection else {
            return Self::default();
        };
        let is_child = |&pid: &i32| target::stat(pid).is_some_and(|stat| pids.contains(&stat.ppid));
        // A shell that is traced may have started the tool itself.
        let is_left_out = |&pid: &i32| !pids.contains(&pid) && pid as u32 != std::process::id();
        let children = target::all_pids().filter(is_child).filter(is_left_out);
        let running = children.filter(|&pid| target::live_thread(pid, 0).is_some());
        Self {
            old_children: running.map(|pid| (pid, name_of(pid))).collect(),
            is_interrupted: false,
        }
    }

    /// Leaves out the children that turn out to be traced, having been forked just before the look.
    pub fn forget_followed(&mut self, tracer: &Tracer) {
        self.old_children
            .retain(|&pid, _| tracer.processes().get(pid).is_none());
    }

    /// `command` is the one that is traced, if any.
    pub fn add_to(&self, losses: &mut Losses, command: Option<&Child>, tracer: &Tracer) {
        let cut = match command.map(|command| command.status) {
            _ if self.is_interrupted => Some("a signal ended the trace early".into()),
            Some(None) => Some("the command was still running".into()),
            Some(Some(status)) => {
                signal_of(status).map(|signal| format!("the command was ended by {signal}"))
            }
            None => None,
        };
        losses
            .unwatched
            .extend(cut.map(|how| format!("{CUT_SHORT}: {how}")));

        let mut add_children = |which: String, cure: &str| {
            let what = format!("{NOT_FOLLOWED}: {which}");
            losses.warnings.push(format!("{what}; {cure}"));
            losses.unwatched.push(what);
        };
        let (forks, mut first) = tracer.program.untraced_children();
        if forks > 0 {
            first.sort_unstable();
            let names: Vec<String> = first.iter().map(|&(pid, _)| name_of(pid)).collect();
            add_children(
                list(names.iter(), forks),
                "--follow traces those that are forked from then on",
            );
        }
        let is_old = |(pid, _): &(&i32, &String)| first.iter().all(|(forked, _)| forked != *pid);
        let old: Vec<&String> = self
            .old_children
            .iter()
            .filter(is_old)
            .map(|(_, name)| name)
            .collect();
        if !old.is_empty() {
            let which = format!(
                "{}, from before tracing",
                list(old.iter().copied(), old.len() as u64)
            );
            add_children(
                which,
                "give their PIDs to -p too, or use --name or --cgroup",
            );
        }
    }
}

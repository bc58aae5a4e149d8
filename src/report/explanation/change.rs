//! Compares an explanation with an earlier one. Things are matched by their names, since a restart
//! changes every PID and address.

use super::{Explained, Explanation};
use crate::log::Log;
use crate::model::{CgroupPartKind, CgroupUsage, Holder, HolderKind, Part, PartKind, ProcessUsage};
use crate::model::{MachineHolder, MachinePart, MemoryKind};
use crate::model::{RuntimeRow, RuntimeTable, SourcePlace};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::hash::Hash;

/// A part, a holder or a step, now and in the baseline. It is zero where it is not listed.
#[derive(Serialize, Deserialize)]
pub struct Change<Kind> {
    pub kind: Kind,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    pub bytes: u64,
    pub baseline_bytes: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub count: u64,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub baseline_count: u64,
    /// Those of a runtime's row.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub frames: Vec<SourcePlace>,
    #[serde(default = "Vec::new", skip_serializing_if = "Vec::is_empty")]
    pub children: Vec<Change<Kind>>,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// In each list, what has changed most comes first.
#[derive(Serialize, Deserialize)]
pub struct ProcessChange {
    pub baseline_pid: i32,
    pub baseline_time: Option<String>,
    pub baseline_rss_bytes: u64,
    pub baseline_heap_used_bytes: u64,
    pub parts: Vec<Change<PartKind>>,
    /// Empty unless both have them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kernel_parts: Vec<Change<MemoryKind>>,
    /// The runtimes' tables that both have. The kind is a table's name, and the children its rows.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<Change<String>>,
    /// None unless both have holders.
    pub holders: Option<Vec<Change<HolderKind>>>,
}

impl<Kind> Change<Kind> {
    fn of_bytes(kind: Kind, name: String, bytes: u64, baseline_bytes: u64) -> Self {
        Self {
            kind,
            name,
            class: None,
            bytes,
            baseline_bytes,
            count: 0,
            baseline_count: 0,
            frames: Vec::new(),
            children: Vec::new(),
        }
    }

    pub fn growth(&self) -> i128 {
        i128::from(self.bytes) - i128::from(self.baseline_bytes)
    }
}

/// Pairs the items of two lists, by one key after another. Those with one key pair off in order.
struct Pairing<'a, T> {
    now: &'a [T],
    /// For each of `now`.
    partners: Vec<Option<&'a T>>,
    /// What was there before, and has no partner yet.
    left: Vec<Option<&'a T>>,
}

impl<'a, T> Pairing<'a, T> {
    fn of(now: &'a [T], before: &'a [T]) -> Self {
        Self {
            now,
            partners: vec![None; now.len()],
            left: before.iter().map(Some).collect(),
        }
    }

    fn by<Key: Eq + Hash>(mut self, key: impl Fn(&'a T) -> Key) -> Self {
        let mut waiting = HashMap::<Key, VecDeque<usize>>::default();
        for (index, item) in self.left.iter().enumerate() {
            if let Some(item) = item {
                waiting.entry(key(item)).or_default().push_back(index);
            }
        }
        let pairs = self.now.iter().zip(&mut self.partners);
        for (item, partner) in pairs.filter(|(_, partner)| partner.is_none()) {
            let index = waiting.get_mut(&key(item)).and_then(VecDeque::pop_front);
            *partner = index.and_then(|index| self.left[index].take());
        }
        self
    }

    /// `change` gets either one of a pair, and then the two.
    fn changes<Kind>(
        self,
        change: impl Fn(&T, Option<&T>, Option<&T>) -> Change<Kind>,
    ) -> Vec<Change<Kind>> {
        let present = self.now.iter().zip(self.partners);
        let present = present.map(|(now, before)| change(now, Some(now), before));
        let gone = self.left.into_iter().flatten();
        let gone = gone.map(|before| change(before, None, Some(before)));
        let mut changes: Vec<_> = present.chain(gone).collect();
        changes.sort_by_key(|it| std::cmp::Reverse((it.growth().abs(), it.bytes)));
        changes
    }
}

/// With no baseline, this gives the holders in the form that a comparison has.
pub fn of_holders(now: &[Holder], before: &[Holder]) -> Vec<Change<HolderKind>> {
    // A holder's type is that of its largest step, which may be another one by now.
    Pairing::of(now, before)
        .by(|it| (it.kind, &it.name, &it.file, &it.class))
        .by(|it| (it.kind, &it.name, &it.file))
        .by(|it| (it.kind, &it.name))
        .changes(of_holder)
}

fn of_holder(either: &Holder, now: Option<&Holder>, before: Option<&Holder>) -> Change<HolderKind> {
    let [steps, steps_before] = [now, before].map(|it| it.map_or(&[][..], |it| &it.children));
    Change {
        kind: either.kind,
        name: either.name.clone(),
        class: either.class.clone(),
        bytes: now.map_or(0, |it| it.bytes),
        baseline_bytes: before.map_or(0, |it| it.bytes),
        count: now.map_or(0, |it| it.count),
        baseline_count: before.map_or(0, |it| it.count),
        frames: Vec::new(),
        children: Pairing::of(steps, steps_before)
            .by(|it| (&it.name, &it.class, it.block_size))
            .by(|it| (&it.name, &it.class))
            .changes(of_holder),
    }
}

fn of_parts(now: &[Part], before: &[Part]) -> Vec<Change<PartKind>> {
    let bytes = |part: Option<&Part>| part.map_or(0, |it| it.bytes);
    Pairing::of(now, before)
        .by(|it| (it.kind, it.name.to_string()))
        .changes(|it, now, before| {
            Change::of_bytes(it.kind, it.name.to_string(), bytes(now), bytes(before))
        })
}

/// With no baseline, this gives the table in the form that a comparison has.
pub fn of_table(now: &RuntimeTable, before: &[RuntimeRow]) -> Change<String> {
    let bytes = |rows: &[RuntimeRow]| rows.iter().map(|row| row.bytes).sum();
    let figures = |row: Option<&RuntimeRow>| row.map_or((0, 0), |it| (it.bytes, it.count));
    let rows = Pairing::of(&now.rows, before)
        .by(|it| (&it.name, &it.details, &it.frames))
        .by(|it| (&it.name, &it.frames))
        // Another release has other lines.
        .by(|it| {
            it.frames
                .iter()
                .map(|it| &it.function)
                .chain([&it.name])
                .collect::<Vec<_>>()
        });
    let children = rows.changes(|either, row, earlier| {
        let (bytes, count) = figures(row);
        let (baseline_bytes, baseline_count) = figures(earlier);
        Change {
            count,
            baseline_count,
            frames: either.frames.clone(),
            ..Change::of_bytes(now.name.clone(), either.name.clone(), bytes, baseline_bytes)
        }
    });
    Change {
        children,
        ..Change::of_bytes(
            now.name.clone(),
            now.title.clone(),
            bytes(&now.rows),
            bytes(before),
        )
    }
}

fn of_tables(now: &ProcessUsage, before: &ProcessUsage) -> Vec<Change<String>> {
    let mut changes = Vec::new();
    for runtime in &now.runtimes {
        let earlier = before.runtimes.iter().find(|it| it.name == runtime.name);
        for table in &runtime.tables {
            let earlier = earlier.and_then(|it| it.table(&table.name));
            changes.extend(earlier.map(|it| of_table(table, &it.rows)));
        }
    }
    changes
}

fn of_cgroup(now: &CgroupUsage, before: &CgroupUsage) -> Vec<Change<CgroupPartKind>> {
    Pairing::of(&now.parts, &before.parts)
        .by(|it| it.kind)
        .changes(|it, now, before| {
            let [now, before] = [now, before].map(|it| it.map_or(0, |it| it.bytes));
            Change::of_bytes(it.kind, String::new(), now, before)
        })
}

fn of_machine_holders(
    kind: MemoryKind,
    now: &[MachineHolder],
    before: &[MachineHolder],
) -> Vec<Change<MemoryKind>> {
    Pairing::of(now, before)
        .by(|it| (it.kind, &it.name, it.pid))
        .by(|it| (it.kind, &it.name, &it.comm))
        // A file is the same one, whoever has it open.
        .by(|it| (it.kind, &it.name, it.pid.filter(|_| !it.kind.is_file())))
        .changes(|it, now, before| {
            let [now, before] = [now, before].map(|it| it.map_or(0, |it| it.bytes));
            Change::of_bytes(kind, it.title(), now, before)
        })
}

pub fn of_machine(now: &[MachinePart], before: &[MachinePart]) -> Vec<Change<MemoryKind>> {
    Pairing::of(now, before)
        .by(|it| it.kind)
        .changes(|it, now, before| {
            let [holders, held] = [now, before].map(|it| it.map_or(&[][..], |it| &it.holders));
            let [now, before] = [now, before].map(|it| it.map_or(0, |it| it.bytes));
            Change {
                children: of_machine_holders(it.kind, holders, held),
                ..Change::of_bytes(it.kind, String::new(), now, before)
            }
        })
}

fn of_process(now: &ProcessUsage, before: &ProcessUsage, time: Option<String>) -> ProcessChange {
    let mut parts = of_parts(&now.parts, &before.parts);
    let mut baseline_rss_bytes = before.rss_bytes;
    // A core file has no pages of files, so those would seem to have come or gone.
    if now.from_core != before.from_core {
        for files in parts.extract_if(.., |part| part.kind == PartKind::File) {
            baseline_rss_bytes = baseline_rss_bytes
                .saturating_add(files.bytes)
                .saturating_sub(files.baseline_bytes);
        }
    }
    let holders = now.holders.as_ref().zip(before.holders.as_ref());
    ProcessChange {
        baseline_pid: before.pid,
        baseline_time: time,
        baseline_rss_bytes,
        baseline_heap_used_bytes: before.heap_used_bytes(),
        parts,
        kernel_parts: match now.kernel_parts.is_empty() || before.kernel_parts.is_empty() {
            true => Vec::new(),
            false => of_machine(&now.kernel_parts, &before.kernel_parts),
        },
        tables: of_tables(now, before),
        holders: holders.map(|(now, before)| of_holders(now, before)),
    }
}

fn named(process: &Explained) -> String {
    format!("process {} ({})", process.usage.pid, process.usage.comm)
}

impl Explanation {
    /// Neither has been cut.
    pub fn compare_with(&mut self, baseline: &Self, log: &Log) {
        let cgroups = self.cgroup.as_ref().zip(baseline.cgroup.as_ref());
        self.cgroup_change = cgroups.map_or(Vec::new(), |(now, before)| of_cgroup(now, before));

        let mut warnings = Vec::new();
        self.machine_change.clear();
        match (&self.machine, &baseline.machine) {
            (Some(now), Some(before)) => {
                self.machine_change = of_machine(&now.parts, &before.parts)
            }
            (Some(_), None) => warnings.push("the machine is not in the baseline".into()),
            (None, Some(_)) => warnings.push("the machine is only in the baseline".into()),
            (None, None) => {}
        }
        let mut pairing = Pairing::of(&self.processes, &baseline.processes)
            .by(|it| (it.usage.pid, &it.usage.comm))
            .by(|it| &it.usage.comm);
        if let ([now], [before]) = (&self.processes[..], &baseline.processes[..])
            && now.usage.comm != before.usage.comm
        {
            pairing = pairing.by(|_| ());
            warnings.push(format!(
                "{} is compared with {}, which has another name",
                named(now),
                named(before)
            ));
        }
        let mut changes = Vec::new();
        for (now, before) in self.processes.iter().zip(pairing.partners) {
            match before {
                None => warnings.push(format!("{} is not in the baseline", named(now))),
                Some(before) if now.usage.holders.is_some() && before.usage.holders.is_none() => {
                    warnings.push(format!(
                        "the baseline has no holders for {}, so only its parts are compared",
                        named(before)
                    ));
                }
                Some(_) => {}
            }
            changes.push(before.map(|it| of_process(&now.usage, &it.usage, baseline.time.clone())));
        }
        for gone in pairing.left.into_iter().flatten() {
            warnings.push(format!("{} is only in the baseline", named(gone)));
        }
        for (process, change) in self.processes.iter_mut().zip(changes) {
            process.change = change;
        }
        for warning in warnings {
            log.print_warning(&warning);
            self.warnings.push(warning);
        }
    }
}

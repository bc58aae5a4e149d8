//! An explanation as an overview.

use super::change::Change;
use super::holders_text::holder_title;
use super::machine_text::describe;
use super::picture::{stacks_of, stacks_of_machine};
use super::text::{describe_cgroup_part, describe_part};
use super::{Explained, Explanation, TOOL};
use crate::model::{CgroupUsage, MemoryKind};
use crate::report::Stack;
use crate::report::overview::{Chart, Curve, Label, Overview, Path, Tone, Tree, Unit};
use crate::text::{file_name, human_bytes};
use foldhash::HashMap;
use std::time::UNIX_EPOCH;

const MOST_CURVES: usize = 5;
const MOST_ADVISED: usize = 3;

impl Explanation {
    pub fn overview(&self) -> Overview {
        let mut trees = Vec::from_iter(self.tree_of_machine());
        trees.extend(self.cgroup.as_ref().map(|it| self.tree_of_cgroup(it)));
        let mut of_processes = [self.tree_of_holders(), self.tree_of_parts()];
        // The holders are the answer only if they have most of the memory.
        let size = |tree: &Tree| {
            tree.paths
                .iter()
                .map(|it| u128::from(it.weight))
                .sum::<u128>()
        };
        if size(&of_processes[0]) < size(&of_processes[1]) / 3 {
            of_processes.reverse();
        }
        trees.extend(of_processes);
        trees.push(self.tree_of_kernel_parts());
        trees.retain(|tree| !tree.paths.is_empty());

        let processes = self.processes.iter().take(MOST_ADVISED);
        let advice = self.machine_advice.iter().chain(&self.cgroup_advice);
        let advice = advice.chain(processes.clone().map(|it| &it.advice));
        let sentences = advice.flat_map(|it| [it.cause.clone(), format!("Next: {}", it.next)]);
        let of_machine = self.machine.iter().map(|machine| {
            let total = human_bytes(machine.total_bytes);
            let available = human_bytes(machine.available_bytes);
            format!("The machine has {total}, of which {available} is available")
        });
        Overview {
            title: format!("{TOOL}: {}", self.target),
            circumstances: self.host.iter().chain(&self.time).cloned().collect(),
            finding: sentences.collect(),
            culprits: trees.first().map(Tree::culprits).unwrap_or_default(),
            notes: of_machine.chain(processes.flat_map(notes_on)).collect(),
            warnings: self.warnings.clone(),
            chart: None,
            trees,
        }
    }

    fn new_tree(&self, title: &str, row_noun: &'static str) -> Tree {
        let has_change = self.processes.iter().any(|it| it.change.is_some());
        Tree {
            is_compared: has_change
                || !self.machine_change.is_empty()
                || !self.cgroup_change.is_empty(),
            ..Tree::new(title, Unit::Bytes, row_noun)
        }
    }

    fn tree_of_machine(&self) -> Option<Tree> {
        let mut tree = Tree {
            label_noun: Some("part"),
            ..self.new_tree("The memory in use", "holder")
        };
        for stack in stacks_of_machine(self.machine.as_ref()?, &self.machine_change) {
            let part = stack.frames.last()?.name();
            let holder = match &stack.frames[..] {
                [holder, _] => Label::new(&holder.name(), Tone::Own),
                _ => Label::new("(the rest)", Tone::Library),
            };
            let file = part.clone();
            let labels = [Label::new(&part, Tone::Group), Label { file, ..holder }];
            tree.add(
                labels,
                stack.bytes,
                stack.baseline.unwrap_or_default().bytes,
            );
        }
        Some(tree)
    }

    fn tree_of_cgroup(&self, cgroup: &CgroupUsage) -> Tree {
        let mut tree = self.new_tree("What the cgroup is charged for", "part");
        let label = |kind| [Label::new(describe_cgroup_part(kind), Tone::Own)];
        for change in &self.cgroup_change {
            tree.add(label(change.kind), change.bytes, change.baseline_bytes);
        }
        for part in cgroup
            .parts
            .iter()
            .filter(|_| self.cgroup_change.is_empty())
        {
            tree.add(label(part.kind), part.bytes, 0);
        }
        tree
    }

    fn tree_of_parts(&self) -> Tree {
        let mut tree = self.new_tree("What is resident", "part");
        for Explained { usage, change, .. } in &self.processes {
            let mut add = |kind, name: &str, bytes, before| {
                let part = Label::new(&describe_part(kind, name), Tone::Own);
                tree.add(
                    [Label::process(usage.pid, &usage.comm), part],
                    bytes,
                    before,
                );
            };
            for part in change.iter().flat_map(|it| &it.parts) {
                add(part.kind, &part.name, part.bytes, part.baseline_bytes);
            }
            for part in usage.parts.iter().filter(|_| change.is_none()) {
                add(part.kind, &part.name.to_string(), part.bytes, 0);
            }
        }
        tree
    }

    fn tree_of_kernel_parts(&self) -> Tree {
        let mut tree = self.new_tree("Outside RSS", "part");
        for Explained { usage, change, .. } in &self.processes {
            let present = super::change::of_machine(&usage.kernel_parts, &[]);
            let parts: &[Change<MemoryKind>] =
                change.as_ref().map_or(&present, |it| &it.kernel_parts);
            for part in parts {
                let process = Label::process(usage.pid, &usage.comm);
                let labels = [process, Label::new(describe(part.kind), Tone::Kernel)];
                tree.add(labels, part.bytes, part.baseline_bytes);
            }
        }
        tree
    }

    fn tree_of_holders(&self) -> Tree {
        let mut tree = Tree {
            label_noun: Some("path"),
            count_noun: Some("block"),
            ..self.new_tree("Who holds the heap", "holder")
        };
        // Without the baseline's holders, all of the heap would seem to be new.
        let can_show = |it: &&Explained| match &it.change {
            Some(change) => change.holders.is_some(),
            None => it.usage.holders.is_some() || !it.usage.runtimes.is_empty(),
        };
        for process in self.processes.iter().filter(can_show) {
            let holders = process.usage.holders.iter().flatten();
            let declared = holders.map(|it| (holder_title(it.kind, &it.name), (&it.file, it.line)));
            let declared: HashMap<_, _> = declared.collect();
            for stack in stacks_of(process, tree.is_compared) {
                let label = |frame: &crate::model::Frame| {
                    let name = frame.name();
                    let (file, line) = match declared.get(&name) {
                        Some(&(file, line)) => (file.as_deref(), line),
                        None => (frame.file.as_deref(), frame.line),
                    };
                    Label {
                        file: file.map(file_name).unwrap_or_default().into(),
                        line: line.filter(|_| file.is_some()),
                        ..Label::new(&name, Tone::Own)
                    }
                };
                let group = Label::process(process.usage.pid, &process.usage.comm);
                let steps = stack.frames.iter().rev().map(|it| label(it));
                let labels = [group].into_iter().chain(steps).map(|it| tree.number(it));
                let path = path_of_holder(labels.collect(), &stack);
                tree.paths.push(path);
            }
        }
        tree
    }

    /// None unless they are several readings of one target.
    pub fn chart_of(all: &[Self]) -> Option<Chart> {
        let [first, .., last] = all else { return None };
        if all
            .iter()
            .any(|it| it.target != first.target || it.host != first.host)
        {
            return None;
        }
        let time = |it: &Self| {
            let time = humantime::parse_rfc3339(it.time.as_ref()?).ok()?;
            Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs_f64())
        };
        let times: Vec<f64> = all.iter().map(time).collect::<Option<_>>()?;
        let title = last.overview().trees.first()?.title.clone();
        let by_row = |explanation: &Self| {
            let mut sizes = HashMap::<String, u64>::default();
            for tree in explanation
                .overview()
                .trees
                .iter()
                .filter(|it| it.title == title)
            {
                for path in &tree.paths {
                    let size = sizes.entry(tree.label(path.row).name.clone()).or_default();
                    *size = size.saturating_add(path.weight);
                }
            }
            sizes
        };
        let sizes: Vec<_> = all.iter().map(by_row).collect();
        let mut largest: Vec<_> = sizes.last()?.iter().collect();
        largest.sort_by_key(|&(name, bytes)| (std::cmp::Reverse(bytes), name));
        let name = if last.processes.is_empty() || last.cgroup.is_some() {
            "In use"
        } else {
            "RSS"
        };
        let mut curves = vec![Curve::new(
            name,
            all.iter().map(|it| Some(it.total_bytes())),
        )];
        for (name, _) in largest.into_iter().take(MOST_CURVES) {
            curves.push(Curve::new(
                name,
                sizes.iter().map(|it| it.get(name).copied()),
            ));
        }
        times.is_sorted().then_some(Chart {
            title: "Memory over time",
            unit: Unit::Bytes,
            is_rate: false,
            times,
            is_dated: true,
            curves,
            has_spans: false,
        })
    }

    fn total_bytes(&self) -> u64 {
        let sizes: Vec<u64> = match (&self.machine, &self.cgroup) {
            (Some(machine), _) => {
                let in_use = machine
                    .parts
                    .iter()
                    .filter(|it| it.kind != MemoryKind::Free);
                in_use.map(|it| it.bytes).collect()
            }
            (None, Some(cgroup)) => vec![cgroup.current_bytes],
            (None, None) => self.processes.iter().map(|it| it.usage.rss_bytes).collect(),
        };
        sizes.into_iter().fold(0, u64::saturating_add)
    }
}

/// `labels` begin with the process. The row is the holder, or for a runtime's table its own place.
fn path_of_holder(labels: Vec<u32>, stack: &Stack) -> Path {
    let is_of_table = stack
        .frames
        .last()
        .is_some_and(|it| it.name().starts_with('['));
    let own = stack.frames.iter().position(|frame| {
        crate::runtimes::author(frame) == Some(crate::runtimes::Author::Application)
    });
    let row = if is_of_table {
        labels.len() - 1 - own.unwrap_or(0)
    } else {
        1
    };
    Path {
        row: labels[row],
        before: stack.baseline.unwrap_or_default().bytes,
        count: stack.count,
        ..Path::new(labels, stack.bytes)
    }
}

fn notes_on(process: &Explained) -> Vec<String> {
    let usage = &process.usage;
    let runtimes = usage
        .runtimes
        .iter()
        .map(|it| format!("; runtime: {}", it.title()));
    let mut notes = vec![format!(
        "pid {} ({}): {} resident, and {} in swap{}",
        usage.pid,
        usage.comm,
        human_bytes(usage.rss_bytes),
        human_bytes(usage.swap_bytes),
        runtimes.collect::<String>()
    )];
    notes.extend(usage.heaps.iter().filter_map(|heap| {
        let reason = heap.not_split.as_ref()?;
        Some(format!(
            "the heap of {} is not split, because {reason}",
            heap.allocator
        ))
    }));
    notes
}

//! A report of stacks as an overview.

mod charts;

use super::finding::Finding;
use super::{facts, noun, title};
use crate::model::{Frame, FrameKind, Leak, Measure, Source};
use crate::report::overview::{Label, Overview, Path, Tone, Tree, Unit, length};
use crate::report::own_code::{self, Owner};
use crate::report::{Report, Stack, short};
use crate::text::file_name;
use charts::Spans;
use foldhash::HashMap;
use std::sync::Arc;

pub fn of(report: &Report) -> Overview {
    let finding = Finding::of(report);
    let spans = Spans::of(report);
    let stacks = tree_of_stacks(report, spans.as_ref());
    let chart = match &spans {
        Some(spans) => Some(spans.chart(report, &stacks)),
        None => report.timeline.as_ref().and_then(charts::of_timeline),
    };
    // Traces that are added up may have followed one another.
    let seconds = match spans.as_ref().map(Spans::times).as_deref() {
        Some([first, .., last]) => last - first,
        _ => report.duration_s,
    };
    let length = format!("over {}", length(seconds));
    let circumstances = [&report.host, &report.start_time]
        .into_iter()
        .flatten()
        .cloned();
    let more = [
        report.provisos(),
        facts::suppressed(report),
        facts::processes(report),
    ];
    let mut sentences = vec![format!("{}.", finding.total)];
    sentences.extend(finding.notes);
    Overview {
        title: title(report),
        circumstances: circumstances.chain([length]).collect(),
        finding: sentences,
        culprits: finding.culprits,
        notes: more.concat(),
        warnings: report.warnings.clone(),
        chart,
        trees: tree_of_growth(report).into_iter().chain([stacks]).collect(),
    }
}

fn unit_of(report: &Report) -> Unit {
    match report.weight() {
        Measure::Bytes => Unit::Bytes,
        Measure::Count => Unit::Count(noun(report)),
        Measure::Time => Unit::Nanoseconds,
    }
}

fn is_of_blocks(report: &Report) -> bool {
    matches!(report.source(), Source::Heap | Source::Kernel)
}

fn label_of(frame: &Frame) -> Label {
    let name = short::name(frame);
    let whole_name = Some(frame.name()).filter(|it| *it != name);
    let file = frame.file.as_deref().map(|it| file_name(it).into());
    Label {
        name,
        whole_name: whole_name.unwrap_or_default(),
        file: file.unwrap_or_else(|| short::place(frame)),
        line: frame.line.filter(|_| frame.file.is_some()),
        tone: match own_code::owner(frame) {
            _ if frame.kind == FrameKind::Kernel => Tone::Kernel,
            Owner::Application | Owner::Program => Tone::Own,
            _ => Tone::Library,
        },
    }
}

/// Makes paths of stacks, whose frames are mostly shared.
struct Paths {
    tree: Tree,
    known: HashMap<*const Frame, (u32, Owner)>,
}

impl Paths {
    fn new(title: &str, unit: Unit) -> Self {
        let tree = Tree {
            label_noun: Some("function"),
            ..Tree::new(title, unit, "line")
        };
        Self {
            tree,
            known: HashMap::default(),
        }
    }

    fn look_up(&mut self, frame: &Arc<Frame>) -> (u32, Owner) {
        let new = || (self.tree.number(label_of(frame)), own_code::owner(frame));
        *self.known.entry(Arc::as_ptr(frame)).or_insert_with(new)
    }

    /// It has no weight yet.
    fn path_of(&mut self, report: &Report, stack: &Stack) -> Path {
        let process = stack.comm.as_ref().map(|comm| match stack.pid {
            Some(pid) => Label::process(pid, comm),
            None => Label::new(comm, Tone::Group),
        });
        let leak = stack.leak.map(|leak| match leak {
            Leak::Direct => "[directly lost]",
            Leak::Indirect => "[indirectly lost]",
        });
        let memory = facts::kernel_memory(stack).map(|it| format!("[{it}]"));
        let cut = (report.is_cut(stack) || stack.frames.is_empty()).then_some("[truncated]");
        let marks = [leak, memory.as_deref(), cut].into_iter().flatten();
        let groups = process
            .into_iter()
            .chain(marks.map(|it| Label::new(it, Tone::Group)));
        let mut labels: Vec<u32> = groups.map(|it| self.tree.number(it)).collect();
        let frames = own_code::without_start_up(stack).iter().rev();
        labels.extend(frames.map(|frame| self.look_up(frame).0));
        let mut path = Path::new(labels, 0);
        if let Some(frame) = own_code::own_frame(stack, |frame| self.look_up(frame).1) {
            path.row = self.look_up(frame).0;
        }
        path
    }
}

fn tree_of_stacks(report: &Report, spans: Option<&Spans>) -> Tree {
    let weight = report.weight();
    let has_only_changes = report.delta && is_of_blocks(report) && spans.is_some();
    let is_compared = report.baseline.is_some() || has_only_changes;
    let mut paths = Paths::new("Stacks", unit_of(report));
    for stack in &report.stacks {
        let path = Path {
            weight: stack.totals().of(weight),
            before: stack.baseline.unwrap_or_default().of(weight),
            count: stack.count,
            variance: stack.bytes_variance.unwrap_or(0.0),
            changes: spans
                .map(|it| it.changes(stack, weight))
                .unwrap_or_default(),
            ..paths.path_of(report, stack)
        };
        paths.tree.paths.push(path);
    }
    // A variance is that of the whole weight, and says nothing of a part or a change.
    let is_whole = !is_compared && spans.is_none();
    let has_intervals =
        is_whole && weight == Measure::Bytes && report.totals.bytes_variance.is_some();
    Tree {
        count_noun: (is_whole && weight != Measure::Count).then(|| noun(report)),
        is_compared,
        has_only_changes: has_only_changes || report.is_of_changes(),
        sample: has_intervals.then(|| report.sample.unwrap_or(0)),
        ..paths.tree
    }
}

/// None without `--growing`, or if nothing grows.
fn tree_of_growth(report: &Report) -> Option<Tree> {
    let mut paths = Paths::new("Steady growth", Unit::BytesPerSecond);
    for stack in &report.stacks {
        let rate = stack.growth.as_ref().map_or(0.0, |it| it.rate.known());
        if rate > 0.0 {
            let path = Path {
                weight: rate.ceil() as u64,
                ..paths.path_of(report, stack)
            };
            paths.tree.paths.push(path);
        }
    }
    Some(paths.tree).filter(|tree| !tree.paths.is_empty())
}

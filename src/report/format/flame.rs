//! Folded stacks, and the flame graph drawn from them.

use super::{labels, marked_frames, title, unit};
use crate::model::{Frame, FrameKind, Leak, Totals, in_package};
use crate::report::{Report, Stack, short};
use crate::text::printable;
use anyhow::Result;
use foldhash::{HashMap, HashSet};
use inferno::flamegraph::color::{BasicPalette, Color, Palette, PaletteMap};
use inferno::flamegraph::{Options, TextTruncateDirection, from_lines};
use std::io::Write;
use std::sync::Arc;

const KERNEL_SUFFIX: &str = "_[k]";

/// Makes a name safe for a folded line. Its readers split frames at `;`, take a number after the
/// last space for a weight, and skip lines that start with `#`.
fn escape(name: &str) -> String {
    let mut text = printable(name.trim()).replace(';', ":");
    if let Some(space) = text.rfind(' ')
        && text[space + 1..]
            .chars()
            .all(|c| c.is_ascii_digit() || c == '.')
    {
        text.replace_range(space..=space, "_");
    }
    if text.starts_with('#') || text.is_empty() {
        format!("_{text}")
    } else {
        text
    }
}

fn frame_text(frame: &Frame) -> String {
    let suffix = if frame.kind == FrameKind::Kernel {
        KERNEL_SUFFIX
    } else {
        ""
    };
    match (&frame.file, frame.line) {
        (Some(file), Some(line)) if frame.is_interpreted() => {
            escape(&format!("{} ({}:{line})", frame.name(), in_package(file)))
        }
        _ => escape(&(frame.distinct_name() + suffix)),
    }
}

/// The process, the kind of leak, and then the frames from the outermost in, with `;` between them.
fn path_of(report: &Report, stack: &Stack, with_pid: bool) -> String {
    let mut parts = Vec::new();
    if let Some(comm) = &stack.comm {
        parts.push(match stack.pid {
            Some(pid) if with_pid => escape(&format!("{comm}-{pid}")),
            _ => escape(comm),
        });
    }
    match stack.leak {
        Some(Leak::Direct) => parts.push("[directly lost]".into()),
        Some(Leak::Indirect) => parts.push("[indirectly lost]".into()),
        None => {}
    }
    parts.extend(
        marked_frames(report, stack)
            .iter()
            .rev()
            .map(|frame| frame_text(frame)),
    );
    if parts.is_empty() {
        "[unknown]".into()
    } else {
        parts.join(";")
    }
}

/// The totals of all the stacks that have one path.
struct PathTotals {
    path: String,
    /// In the baseline.
    before: Totals,
    after: Totals,
}

/// Adds up the stacks that have the same path, and keeps the report's order.
fn totals_by_path(report: &Report) -> Vec<PathTotals> {
    let pids: HashSet<i32> = report.stacks.iter().filter_map(|stack| stack.pid).collect();
    let mut paths = Vec::<PathTotals>::new();
    let mut index_of_path = HashMap::<String, usize>::default();
    for stack in &report.stacks {
        let path = path_of(report, stack, pids.len() > 1);
        let index = *index_of_path.entry(path.clone()).or_insert(paths.len());
        if index == paths.len() {
            paths.push(PathTotals {
                path,
                before: Totals::default(),
                after: Totals::default(),
            });
        }
        paths[index].before += stack.baseline.unwrap_or_default();
        paths[index].after += stack.totals();
    }
    paths
}

/// With a baseline, a line has two weights: before and after.
fn folded_lines(report: &Report) -> Vec<String> {
    let weight = report.weight();
    let line = |PathTotals {
                    path,
                    before,
                    after,
                }| {
        if report.baseline.is_some() {
            format!("{path} {} {}", before.of(weight), after.of(weight))
        } else {
            format!("{path} {}", after.of(weight))
        }
    };
    totals_by_path(report).into_iter().map(line).collect()
}

pub fn folded(report: &Report, out: &mut dyn Write) -> std::io::Result<()> {
    for line in folded_lines(report) {
        writeln!(out, "{line}")?;
    }
    Ok(())
}

fn kernel_frames(report: &Report) -> impl Iterator<Item = &Arc<Frame>> {
    report
        .stacks
        .iter()
        .flat_map(|stack| &stack.frames)
        .filter(|frame| frame.kind == FrameKind::Kernel)
}

fn subtitle(report: &Report) -> String {
    let mut parts: Vec<String> = [&report.host, &report.start_time]
        .into_iter()
        .flatten()
        .cloned()
        .collect();
    if report.duration_s > 0.0 {
        parts.push(format!("{:.1} s", report.duration_s));
    }
    if report.baseline.is_none() && kernel_frames(report).next().is_some() {
        parts.push("kernel frames are orange".into());
    }
    if report.baseline.is_some() {
        let gone: Totals = report
            .stacks
            .iter()
            .filter(|stack| stack.count == 0)
            .filter_map(|stack| stack.baseline)
            .sum();
        parts.push(format!(
            "red grew, blue shrank, and stacks of {} {} are gone",
            gone.of(report.weight()),
            unit(report)
        ));
    }
    if report.lost.events > 0 {
        parts.push(format!("{} events lost", report.lost.events));
    }
    parts.extend(report.provisos());
    parts.join(", ")
}

/// A shade of orange for each kernel frame. The name decides the shade, so that it is the same in
/// every graph.
fn kernel_palette(report: &Report) -> PaletteMap {
    let mut palette = PaletteMap::default();
    for frame in kernel_frames(report) {
        let shade = frame.name().bytes().fold(0, u8::wrapping_add) % 50;
        palette.insert(
            frame_text(frame),
            Color {
                r: 240,
                g: 130 + shade,
                b: 30,
            },
        );
    }
    palette
}

fn short_labels(report: &Report) -> HashMap<String, String> {
    let mut seen = HashSet::default();
    let frames = report
        .stacks
        .iter()
        .flat_map(|stack| &stack.frames)
        .filter(|frame| seen.insert(Arc::as_ptr(frame)));
    let names = frames.map(|frame| (escape(&frame.name()), escape(&short::name(frame))));
    names.filter(|(whole, short)| whole != short).collect()
}

/// Turns `PATH BEFORE 0` into `PATH 0 BEFORE`.
fn swap_weights(line: &str) -> Option<String> {
    let (path, before) = line.strip_suffix(" 0")?.rsplit_once(' ')?;
    Some(format!("{path} 0 {before}"))
}

pub fn svg(report: &Report, out: &mut dyn Write) -> Result<()> {
    draw(report, &title(report), &short_labels(report), out)
}

pub fn draw(
    report: &Report,
    title: &str,
    short_labels: &HashMap<String, String>,
    out: &mut dyn Write,
) -> Result<()> {
    let mut palette = kernel_palette(report);
    let mut options = Options::default();
    options.title = printable(title).chars().take(120).collect();
    options.subtitle = Some(printable(&subtitle(report)).into());
    options.count_name = unit(report);
    options.colors = Palette::Basic(BasicPalette::Mem);
    options.deterministic = true;
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.palette_map = Some(&mut palette);

    let mut lines = folded_lines(report);
    // inferno refuses to draw nothing, and adds weights unchecked.
    let total: u128 = report
        .stacks
        .iter()
        .map(|stack| {
            (stack.totals() + stack.baseline.unwrap_or_default()).of(report.weight()) as u128
        })
        .sum();
    anyhow::ensure!(
        total < 1 << 63,
        "the weights are too large to draw; try --weight count"
    );
    if total == 0 {
        lines = vec!["[nothing to show] 1".into()];
        options.count_name = "placeholder".into();
    } else if report.shown().of(report.weight()) == 0 {
        // A frame is as wide as its second weight, and here all of those are zero. So the graph is
        // drawn from the baseline's weights, with the colours reversed so that it still shows as
        // having shrunk.
        lines = lines.iter().filter_map(|line| swap_weights(line)).collect();
        options.negate_differentials = true;
    }
    let mut image = Vec::new();
    from_lines(&mut options, lines.iter().map(String::as_str), &mut image)?;
    labels::shorten(&String::from_utf8(image)?, short_labels, out)
}

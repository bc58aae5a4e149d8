//! Folded stacks, and the flame graph drawn from them.

use super::{marked_frames, title, unit};
use crate::model::{FrameKind, Leak, Totals};
use crate::report::Report;
use crate::text::printable;
use anyhow::Result;
use foldhash::{HashMap, HashSet};
use inferno::flamegraph::color::{BasicPalette, Color, Palette, PaletteMap};
use inferno::flamegraph::{Options, TextTruncateDirection, from_lines};
use std::io::Write;

const KERNEL_SUFFIX: &str = "_[k]";

/// Readers split frames at `;`, take a number after the last space for a weight, and skip `#` lines.
fn frame_text(name: &str) -> String {
    let mut text = printable(name.trim()).replace(';', ":");
    if let Some(space) =
        text.rfind(' ').filter(|&space| text[space + 1..].chars().all(|c| c.is_ascii_digit() || c == '.'))
    {
        text.replace_range(space..=space, "_");
    }
    if text.starts_with('#') || text.is_empty() { format!("_{text}") } else { text }
}

/// Outermost frame first. With a baseline, a line has two weights: before and after.
fn lines(report: &Report) -> Vec<String> {
    let processes: HashSet<_> = report.stacks.iter().filter_map(|stack| stack.pid).collect();
    let (mut order, mut weights) = (Vec::new(), HashMap::<String, (Totals, Totals)>::default());
    for stack in &report.stacks {
        let process = stack.comm.as_ref().map(|comm| match stack.pid.filter(|_| processes.len() > 1) {
            Some(pid) => format!("{comm}-{pid}"),
            None => comm.clone(),
        });
        let leak =
            stack.leak.map(|leak| if leak == Leak::Direct { "[directly lost]" } else { "[indirectly lost]" }.into());
        let frames = marked_frames(report, stack);
        let names = frames
            .iter()
            .rev()
            .map(|frame| frame.name() + if frame.kind == FrameKind::Kernel { KERNEL_SUFFIX } else { "" });
        let path =
            process.into_iter().chain(leak).chain(names).map(|name| frame_text(&name)).collect::<Vec<_>>().join(";");
        let path = if path.is_empty() { "[unknown]".into() } else { path };
        let weight = weights.entry(path).or_insert_with_key(|path| {
            order.push(path.clone());
            Default::default()
        });
        *weight = (weight.0 + stack.baseline.unwrap_or_default(), weight.1 + stack.totals());
    }
    let line = |path: String| {
        let (before, after) =
            weights.get(&path).map(|(before, after)| (before.of(report.weight()), after.of(report.weight())))?;
        Some(if report.baseline.is_some() { format!("{path} {before} {after}") } else { format!("{path} {after}") })
    };
    order.into_iter().filter_map(line).collect()
}

pub fn folded(report: &Report, out: &mut dyn Write) -> std::io::Result<()> {
    lines(report).iter().try_for_each(|line| writeln!(out, "{line}"))
}

fn subtitle(report: &Report) -> String {
    let mut parts: Vec<String> = [&report.host, &report.start_time].into_iter().flatten().cloned().collect();
    parts.push(format!("{:.1} s", report.duration_s));
    if report.stacks.iter().any(|stack| stack.frames.iter().any(|frame| frame.kind == FrameKind::Kernel))
        && report.baseline.is_none()
    {
        parts.push("kernel frames are orange".into());
    }
    if report.baseline.is_some() {
        let gone: Totals =
            report.stacks.iter().filter(|stack| stack.count == 0).filter_map(|stack| stack.baseline).sum();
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

pub fn svg(report: &Report, out: &mut dyn Write) -> Result<()> {
    let mut kernel = PaletteMap::default();
    for frame in report.stacks.iter().flat_map(|stack| &stack.frames).filter(|frame| frame.kind == FrameKind::Kernel) {
        let shade = frame.name().bytes().fold(0, u8::wrapping_add) % 50;
        kernel.insert(frame_text(&(frame.name() + KERNEL_SUFFIX)), Color { r: 240, g: 130 + shade, b: 30 });
    }
    let mut options = Options::default();
    options.title = printable(&title(report)).chars().take(120).collect();
    options.subtitle = Some(printable(&subtitle(report)).into());
    options.count_name = unit(report);
    options.colors = Palette::Basic(BasicPalette::Mem);
    options.deterministic = true;
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.palette_map = Some(&mut kernel);
    let mut lines = lines(report);
    // inferno refuses to draw nothing, and adds weights unchecked.
    let total: u128 = report
        .stacks
        .iter()
        .map(|stack| (stack.totals() + stack.baseline.unwrap_or_default()).of(report.weight()) as u128)
        .sum();
    anyhow::ensure!(total < 1 << 63, "the weights are too large to draw; try --weight count");
    if total == 0 {
        lines = vec!["[nothing to show] 1".into()];
        options.count_name = "placeholder".into();
    } else if report.shown().of(report.weight()) == 0 {
        // Everything is gone, so it is drawn at its old width.
        let swap = |line: &String| {
            line.strip_suffix(" 0")?.rsplit_once(' ').map(|(path, before)| format!("{path} 0 {before}"))
        };
        (lines, options.negate_differentials) = (lines.iter().filter_map(swap).collect(), true);
    }
    let mut image = Vec::new();
    from_lines(&mut options, lines.iter().map(String::as_str), &mut image)?;
    Ok(out.write_all(&image)?)
}

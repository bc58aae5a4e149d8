//! The layout of the screen, which fits 80 by 24.

use super::reading::{Row, Table};
use super::view::{Order, Pane, View};
use crate::log;
use crate::report::overview::{Overview, Tone, Tree, length, percent};
use crate::text::{counted, printable};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::{Line, Span};
use ratatui::widgets::{self, Axis, Cell, Chart, Dataset, GraphType, Paragraph, TableState};

/// Of a row's stacks.
const MOST_PATHS: usize = 20;

pub fn draw(frame: &mut Frame<'_>, view: &mut View) {
    let height = frame.area().height;
    let chart_height = if view.pane == Pane::Rows && height >= 16 {
        (height / 4).min(12)
    } else {
        0
    };
    let line = Constraint::Length(1);
    let heights = [
        line,
        line,
        line,
        Constraint::Length(chart_height),
        Constraint::Fill(1),
        line,
        line,
    ];
    let [title, status, total, chart, body, notice, keys] =
        Layout::vertical(heights).areas(frame.area());

    let overview = view.shown.as_ref().map(|it| &it.moment.overview);
    let heading = overview.map_or("Waiting for the first reading", |it| &it.title);
    frame.render_widget(Line::from(printable(heading)).bold(), title);
    let pause = if view.is_paused { "PAUSED " } else { "" };
    let spans = [
        pause.yellow().bold(),
        printable(&view.status).into_owned().dim(),
    ];
    frame.render_widget(Line::from_iter(spans), status);
    frame.render_widget(notice_of(view, overview), notice);
    frame.render_widget(keys_of(view), keys);

    let text = match (&view.pane, view.table()) {
        (Pane::Notes, _) => notes(overview, body.width),
        (_, None) => Vec::new(),
        (pane, Some((tree, table))) => {
            frame.render_widget(total_of(tree, table), total);
            let rows = view.rows();
            let chosen = view.position_in(&rows);
            if *pane == Pane::Rows {
                draw_chart(frame, chart, tree, table);
                return draw_rows(frame, body, view, (tree, table), &rows, chosen.unwrap_or(0));
            }
            let gone = || vec![Line::from("This row has nothing any more.")];
            chosen.map_or_else(gone, |index| paths(tree, rows[index], body.width))
        }
    };
    view.scroll = view
        .scroll
        .min(text.len().saturating_sub(body.height.into()));
    let visible: Vec<Line<'_>> = text.into_iter().skip(view.scroll).collect();
    frame.render_widget(Paragraph::new(visible), body);
}

fn rate_text(tree: &Tree, rate: Option<f64>) -> String {
    match rate.map(|it| it.round() as i128) {
        None | Some(0) => String::new(),
        Some(rate @ 1..) => format!("+{}/s", tree.unit.short(rate)),
        Some(rate) => format!("{}/s", tree.unit.short(rate)),
    }
}

fn total_of(tree: &Tree, table: &Table) -> Line<'static> {
    let about = if tree.sample.is_some() { "about " } else { "" };
    Line::from_iter([
        format!("{}: ", tree.title).into(),
        format!("{about}{}  ", tree.amount(table.total)).bold(),
        rate_text(tree, table.rate).red(),
    ])
}

fn draw_chart(frame: &mut Frame<'_>, area: Rect, tree: &Tree, table: &Table) {
    let end = table.curve.last().map_or(0.0, |it| it.0).max(1.0);
    let totals = table.curve.iter().map(|it| it.1);
    let lowest = totals.clone().fold(0.0, f64::min);
    let highest = totals.fold(1.0, f64::max);
    let label = |amount: f64| format!("{:>10}", tree.unit.short(amount as i128));
    let curve = Dataset::default()
        .marker(Marker::Braille)
        .graph_type(GraphType::Line);
    let chart = Chart::new(vec![curve.cyan().data(&table.curve)])
        .x_axis(
            Axis::default()
                .dim()
                .bounds([0.0, end])
                .labels([String::new(), length(end)]),
        )
        .y_axis(
            Axis::default()
                .dim()
                .bounds([lowest, highest])
                .labels([lowest, highest].map(label)),
        );
    frame.render_widget(chart, area);
}

fn right(text: impl Into<String>) -> Cell<'static> {
    Line::from(text.into()).right_aligned().into()
}

/// The end of a name or a path says the most.
fn tail(text: &str, width: u16) -> String {
    let excess = (text.chars().count() + 1).saturating_sub(width.into());
    match excess {
        0 | 1 => text.into(),
        _ => format!("…{}", text.chars().skip(excess).collect::<String>()),
    }
}

fn draw_rows(
    frame: &mut Frame<'_>,
    area: Rect,
    view: &View,
    (tree, table): (&Tree, &Table),
    rows: &[&Row],
    chosen: usize,
) {
    let count_width = if tree.count_noun.is_some() { 9 } else { 0 };
    let for_text = area.width.saturating_sub(11 + 6 + 13 + count_width + 5);
    let has_places = table.rows.iter().any(|row| !row.label.file.is_empty());
    let place_width = if has_places { for_text * 2 / 5 } else { 0 };
    let name_width = for_text - place_width;
    let heading = |text: &str, order: Order| {
        let mark = if view.order == order { "▼" } else { "" };
        format!("{mark}{}", text.to_uppercase())
    };
    let header = widgets::Row::new([
        right(heading(
            if tree.is_compared { "change" } else { "total" },
            Order::Amount,
        )),
        right("SHARE"),
        right(heading("rate", Order::Rate)),
        right(heading(
            &format!("{}s", tree.count_noun.unwrap_or_default()),
            Order::Count,
        )),
        heading(tree.row_noun, Order::Name).into(),
    ]);
    let whole: i128 = table.rows.iter().map(|row| row.amount.max(0)).sum();
    let room = usize::from(area.height.saturating_sub(1)).max(1);
    let first = chosen - chosen % room;
    let lines = rows.iter().skip(first).take(room).map(|row| {
        let is_rising = row.rate.is_some_and(|it| it > 0.0);
        let rate_style = if is_rising {
            Style::new().red()
        } else {
            Style::new().green()
        };
        widgets::Row::new([
            right(tree.unit.short(row.amount)),
            right(percent(row.amount.max(0) as f64, whole as f64)),
            right(rate_text(tree, row.rate)).style(rate_style),
            right(row.count.to_string()),
            Cell::from(tail(&row.label.name, name_width)).bold(),
            Cell::from(tail(&row.label.place(), place_width)).cyan(),
        ])
    });
    let widths = [11, 6, 13, count_width, name_width, place_width].map(Constraint::Length);
    let widget = widgets::Table::new(lines, widths)
        .header(header.underlined())
        .row_highlight_style(Style::reset().reversed());
    let mut state = TableState::new().with_selected(chosen - first);
    frame.render_stateful_widget(widget, area, &mut state);
}

/// Innermost first, as in the text of a report.
fn paths(tree: &Tree, row: &Row, width: u16) -> Vec<Line<'static>> {
    let name_width = width * 3 / 5;
    let mut lines = Vec::new();
    for path in row.paths.iter().take(MOST_PATHS).map(|&it| &tree.paths[it]) {
        let count = tree
            .count_noun
            .map(|noun| format!(" in {}", counted(path.count, noun)));
        let weight = tree.amount(path.change()) + &count.unwrap_or_default();
        lines.push(Line::from(weight).red().bold());
        for label in path.labels.iter().rev().map(|&it| tree.label(it)) {
            let name = format!("  {:1$}", tail(&label.name, name_width), name_width.into());
            let style = if label.tone == Tone::Own {
                Style::new().bold()
            } else {
                Style::new()
            };
            let place = tail(&label.place(), (width - name_width).saturating_sub(3));
            lines.push(Line::from_iter([
                Span::styled(name, style),
                " ".into(),
                place.cyan(),
            ]));
        }
        lines.push(Line::default());
    }
    if let Some(more @ 1..) = row.paths.len().checked_sub(MOST_PATHS) {
        lines.push(format!("A saved report has the other {more}.").into());
    }
    lines
}

fn notes(overview: Option<&Overview>, width: u16) -> Vec<Line<'static>> {
    let options = textwrap::Options::new(usize::from(width).max(10)).subsequent_indent("  ");
    let mut lines = Vec::new();
    let mut add = |texts: &[String], style: Style| {
        for text in texts {
            let text = printable(text);
            let wrapped = textwrap::wrap(&text, &options).into_iter();
            lines.extend(wrapped.map(|it| Line::styled(it.into_owned(), style)));
        }
    };
    if let Some(overview) = overview {
        add(&overview.finding, Style::new().bold());
        add(&overview.warnings, Style::new().yellow());
        add(&overview.notes, Style::new());
    }
    add(&log::diverted(), Style::new().dim());
    lines
}

fn notice_of(view: &View, overview: Option<&Overview>) -> Line<'static> {
    let warnings = overview.map_or(&[][..], |it| &it.warnings);
    match (&view.message, warnings.last()) {
        (Some(message), _) => Line::from(printable(message).into_owned()).bold(),
        _ if view.is_typing => Line::from(format!("Filter: {}_", view.filter)).bold(),
        _ if !view.filter.is_empty() => format!("Filter: {} (Esc clears it)", view.filter).into(),
        (None, Some(last)) => {
            let count = counted(warnings.len() as u64, "warning");
            Line::from(format!("{count}: {}", printable(last))).yellow()
        }
        (None, None) => Line::from(log::diverted().pop().unwrap_or_default()).dim(),
    }
}

fn keys_of(view: &View) -> Line<'static> {
    let trees = view.shown.as_ref().map_or(0, |it| it.tables.len());
    let mut keys = match view.pane {
        _ if view.is_typing => return "Enter keeps the filter, and Esc clears it".dim().into(),
        Pane::Rows => vec![("Enter", "open"), ("s", "sort"), ("/", "filter")],
        Pane::Paths | Pane::Notes => vec![("Esc", "back"), ("↑↓", "scroll")],
    };
    keys.extend((trees > 1).then_some(("Tab", "next")));
    keys.extend([
        ("p", "pause"),
        ("w", "save"),
        ("W", "page"),
        ("n", "notes"),
        ("q", "quit"),
    ]);
    let spans = keys
        .into_iter()
        .flat_map(|(key, what)| [key.bold(), format!(" {what}  ").dim()]);
    spans.collect()
}

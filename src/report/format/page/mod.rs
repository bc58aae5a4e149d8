//! One HTML file, which has its scripts and its data in it and fetches nothing.
//!
//! The finding is plain HTML, so that it shows even where scripts do not run. All else that comes
//! from the target is in base64, and the script makes nothing but text of it.

mod data;

use crate::report::overview::Overview;
use crate::text::printable;
use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use std::collections::BTreeMap;
use std::io::Write;

/// The browser itself then refuses any request.
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline' data:";

const STYLES: [&str; 2] = [
    include_str!("vendor/uPlot.min.css"),
    include_str!("page.css"),
];

/// Each has its name, its script and its licence.
const LIBRARIES: [[&str; 3]; 3] = [
    [
        "uPlot",
        include_str!("vendor/uPlot.iife.min.js"),
        include_str!("vendor/LICENSE-uplot"),
    ],
    [
        "D3",
        include_str!("vendor/d3.min.js"),
        include_str!("vendor/LICENSE-d3"),
    ],
    [
        "d3-flame-graph",
        include_str!("vendor/d3-flamegraph.umd.min.js"),
        include_str!("vendor/LICENSE-d3-flame-graph"),
    ],
];

/// By the names under which they import each other.
const MODULES: [(&str, &str); 6] = [
    ("page/chart", include_str!("script/chart.js")),
    ("page/flame", include_str!("script/flame.js")),
    ("page/main", include_str!("script/main.js")),
    ("page/table", include_str!("script/table.js")),
    ("page/text", include_str!("script/text.js")),
    ("page/tree", include_str!("script/tree.js")),
];

fn escape(text: &str) -> String {
    quick_xml::escape::escape(printable(text)).into_owned()
}

/// What stands between backticks is a command.
fn sentence(text: &str) -> String {
    let text = escape(text);
    if !text.matches('`').count().is_multiple_of(2) {
        return text;
    }
    let marked = text
        .split('`')
        .enumerate()
        .map(|(index, part)| match index % 2 {
            0 => part.into(),
            _ => format!("<code>{part}</code>"),
        });
    marked.collect()
}

pub fn write(overview: &Overview, out: &mut dyn Write) -> Result<()> {
    let title = escape(&overview.title);
    let circumstances = escape(&overview.circumstances.join(" · "));
    writeln!(
        out,
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{}</style>
</head>
<body>
<header><h1>{title}</h1><p class="faint">{circumstances}</p></header>
<main>"#,
        STYLES.concat()
    )?;
    write_finding(overview, out)?;
    writeln!(out, "{}</main>", include_str!("body.html"))?;
    write_licences(out)?;
    write_scripts(overview, out)?;
    Ok(writeln!(out, "</body>\n</html>")?)
}

fn write_finding(overview: &Overview, out: &mut dyn Write) -> Result<()> {
    writeln!(out, r#"<section id="finding" aria-label="The finding">"#)?;
    let mut sentences = overview
        .finding
        .iter()
        .map(|it| format!("<p>{}</p>\n", sentence(it)));
    writeln!(out, "{}<table>", sentences.next().unwrap_or_default())?;
    for culprit in &overview.culprits {
        let holders = culprit
            .holders
            .iter()
            .map(|it| format!("<br>{}", escape(it)));
        writeln!(
            out,
            r#"<tr><td class="figure">{}<td class="figure">{}<td class="name">{} <span class="place">{}{}</span>"#,
            culprit.share,
            culprit.amount,
            escape(&culprit.name),
            escape(&culprit.place),
            holders.collect::<String>()
        )?;
    }
    writeln!(
        out,
        r#"</table>{}<ul id="notes">"#,
        sentences.collect::<String>()
    )?;
    for note in &overview.notes {
        writeln!(out, "<li>{}", sentence(note))?;
    }
    writeln!(out, "</ul>")?;
    for warning in &overview.warnings {
        writeln!(
            out,
            r#"<p class="warning"><b>Warning:</b> {}</p>"#,
            sentence(warning)
        )?;
    }
    Ok(writeln!(out, "</section>")?)
}

fn write_licences(out: &mut dyn Write) -> Result<()> {
    writeln!(
        out,
        "<footer><details><summary>Made by memtap, with libraries under these licences</summary>"
    )?;
    for [name, _, licence] in LIBRARIES {
        writeln!(
            out,
            "<h3>{name}</h3><pre>{}</pre>",
            quick_xml::escape::escape(licence)
        )?;
    }
    Ok(writeln!(out, "</details></footer>")?)
}

fn write_scripts(overview: &Overview, out: &mut dyn Write) -> Result<()> {
    let data = BASE64_STANDARD.encode(data::pack(overview)?);
    writeln!(
        out,
        r#"<script id="data" type="text/plain">{data}</script>"#
    )?;
    for [_, script, _] in LIBRARIES {
        writeln!(out, "<script>{script}</script>")?;
    }
    let address = |script| {
        format!(
            "data:text/javascript;base64,{}",
            BASE64_STANDARD.encode(script)
        )
    };
    let imports = BTreeMap::from(MODULES.map(|(name, script)| (name, address(script))));
    let map = serde_json::json!({ "imports": imports });
    writeln!(out, r#"<script type="importmap">{map}</script>"#)?;
    Ok(writeln!(
        out,
        r#"<script type="module">import "page/main";</script>"#
    )?)
}

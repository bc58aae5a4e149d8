//! Puts short names on a flame graph's frames. inferno has one name for both the label and the tooltip, so the labels
//! are changed in what it has drawn.

use foldhash::HashMap;
use quick_xml::escape::{escape, unescape};
use regex::{Captures, Regex};
use std::sync::LazyLock;

/// A frame: its tooltip, which is the name and then the weight, and its label, which may be cut short or empty.
static FRAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?<start><title>(?<name>[^<]*) \([^(<]*</title><rect [^>]*><text [^>]*)>(?<label>[^<]*)</text>")
        .expect("a valid expression")
});
/// How the graph's script gets a label again, when the window changes or the reader zooms.
const LABEL_IN_SCRIPT: &str = r#"var txt = find_child(e, "title")"#;
const SHORT_LABEL_IN_SCRIPT: &str = r#"var txt = find_child(e, "text").dataset.label || find_child(e, "title")"#;

/// `labels` has the short name for each whole one that differs from it.
pub fn shorten(svg: &str, labels: &HashMap<String, String>) -> String {
    let svg = svg.replace(LABEL_IN_SCRIPT, SHORT_LABEL_IN_SCRIPT);
    FRAME.replace_all(&svg, |frame: &Captures<'_>| relabel(frame, labels).unwrap_or_else(|| frame[0].into())).into()
}

fn relabel(frame: &Captures<'_>, labels: &HashMap<String, String>) -> Option<String> {
    let short = labels.get(&*unescape(&frame["name"]).ok()?)?;
    let room = unescape(&frame["label"]).ok()?.chars().count();
    let label = match room {
        0 => String::new(),
        _ if short.chars().count() <= room => short.clone(),
        _ => short.chars().take(room.saturating_sub(2)).chain("..".chars()).collect(),
    };
    Some(format!(r#"{} data-label="{}">{}</text>"#, &frame["start"], escape(short), escape(&label)))
}

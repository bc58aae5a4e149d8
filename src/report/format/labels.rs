//! Puts short names on a flame graph's frames.
//!
//! inferno has one name for both the label and the tooltip. Given short names, it would merge the
//! frames that share one, and a tooltip set through its attributes loses the weight. So the labels
//! are changed in what it has drawn.

use anyhow::Result;
use foldhash::HashMap;
use quick_xml::escape::unescape;
use quick_xml::events::{BytesStart, BytesText, Event};
use quick_xml::{Reader, Writer};
use std::io::Write;

/// How the graph's script gets a label again, when the window changes or the reader zooms.
const LABEL_IN_SCRIPT: &str = r#"var txt = find_child(e, "title")"#;
const SHORT_LABEL_IN_SCRIPT: &str =
    r#"var txt = find_child(e, "text").dataset.label || find_child(e, "title")"#;

/// Copies the graph to `out`. `labels` has the short name for each whole one that differs from it.
pub fn shorten(svg: &str, labels: &HashMap<String, String>, out: &mut dyn Write) -> Result<()> {
    let svg = svg.replace(LABEL_IN_SCRIPT, SHORT_LABEL_IN_SCRIPT);
    let mut reader = Reader::from_str(&svg);
    let mut writer = Writer::new(out);
    // A frame is a <title>, its tooltip, then a <rect>, and then a <text>, its label.
    let mut short_name = None;
    loop {
        match reader.read_event()? {
            Event::Start(tag) if tag.name().as_ref() == b"title" => {
                let tooltip = read_contents(&mut reader, &tag)?;
                short_name = tooltip
                    .rsplit_once(" (")
                    .and_then(|(name, _weight)| labels.get(name));
                write_element(&mut writer, tag, &tooltip)?;
            }
            Event::Start(mut tag) if tag.name().as_ref() == b"text" => {
                let Some(name) = short_name.take() else {
                    writer.write_event(Event::Start(tag))?;
                    continue;
                };
                let room = read_contents(&mut reader, &tag)?.chars().count();
                tag.push_attribute(("data-label", name.as_str()));
                write_element(&mut writer, tag, &fit(name, room))?;
            }
            Event::Eof => return Ok(()),
            event => writer.write_event(event)?,
        }
    }
}

/// Reads up to and including the end tag.
fn read_contents(reader: &mut Reader<&[u8]>, tag: &BytesStart<'_>) -> Result<String> {
    Ok(unescape(&reader.read_text(tag.name())?.decode()?)?.into())
}

fn write_element(
    writer: &mut Writer<&mut dyn Write>,
    tag: BytesStart<'_>,
    text: &str,
) -> std::io::Result<()> {
    writer.write_event(Event::Start(tag.borrow()))?;
    writer.write_event(Event::Text(BytesText::new(text)))?;
    writer.write_event(Event::End(tag.to_end()))
}

/// `room` is the length of inferno's own label, which it has cut to the frame's width.
fn fit(name: &str, room: usize) -> String {
    match room {
        0 => String::new(),
        _ if name.chars().count() <= room => name.into(),
        _ => name
            .chars()
            .take(room.saturating_sub(2))
            .chain("..".chars())
            .collect(),
    }
}

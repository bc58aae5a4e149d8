//! Writes lines that are no wider than the smallest usual terminal, in colour if that is wanted.

use crate::text::printable;
use std::io::{Result, Write};
use textwrap::core::display_width;

const WIDTH: usize = 80;
/// Where a frame's file and line begin, unless its name is longer.
const PLACE_COLUMN: usize = 52;

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Plain,
    Bold,
    Dim,
    Grew,
    Shrank,
    Warning,
    Place,
}

impl Style {
    /// The parameters of its ANSI escape sequence.
    fn code(self) -> &'static str {
        match self {
            Self::Plain => "0",
            Self::Bold => "1",
            Self::Dim => "2",
            Self::Grew => "1;31",
            Self::Shrank => "1;32",
            Self::Warning => "33",
            Self::Place => "36",
        }
    }
}

/// Breaks text at spaces only, so that an option or a path can be copied whole.
pub fn wrap(text: &str) -> Vec<String> {
    let options = textwrap::Options::new(WIDTH)
        .subsequent_indent("  ")
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::wrap(&printable(text), options)
        .into_iter()
        .map(String::from)
        .collect()
}

/// The end of a name says the most, so it is the start that is left out.
fn fit(text: &str, width: usize) -> String {
    let text = printable(text);
    if display_width(&text) <= width {
        return text.into();
    }
    let ends = text.char_indices().rev().map(|(index, _)| &text[index..]);
    format!(
        "..{}",
        ends.take_while(|end| display_width(end) + 2 <= width)
            .last()
            .unwrap_or_default()
    )
}

pub struct Screen<'a> {
    out: &'a mut dyn Write,
    has_colour: bool,
}

impl<'a> Screen<'a> {
    pub fn new(out: &'a mut dyn Write, has_colour: bool) -> Self {
        Self { out, has_colour }
    }

    pub fn line(&mut self, parts: &[(Style, &str)]) -> Result<()> {
        for &(style, text) in parts {
            if self.has_colour && style != Style::Plain && !text.is_empty() {
                write!(self.out, "\x1b[{}m{}\x1b[0m", style.code(), printable(text))?;
            } else {
                write!(self.out, "{}", printable(text))?;
            }
        }
        writeln!(self.out)
    }

    pub fn wrapped(&mut self, style: Style, text: &str) -> Result<()> {
        wrap(text)
            .iter()
            .try_for_each(|line| self.line(&[(style, line)]))
    }

    /// Always one line.
    pub fn frame(&mut self, lead: &str, (style, name): (Style, &str), place: &str) -> Result<()> {
        let room = WIDTH.saturating_sub(lead.len());
        let place = fit(place, room / 2);
        let name = fit(name, room.saturating_sub(display_width(&place) + 2));
        let column = PLACE_COLUMN.min(WIDTH - display_width(&place));
        let gap = if place.is_empty() {
            0
        } else {
            column
                .saturating_sub(lead.len() + display_width(&name))
                .max(2)
        };
        self.line(&[
            (Style::Plain, lead),
            (style, &name),
            (Style::Plain, &" ".repeat(gap)),
            (Style::Place, &place),
        ])
    }
}

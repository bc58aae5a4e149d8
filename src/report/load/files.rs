//! Opens the files of `--input`, and tells what kind of report they have.

use crate::report::explanation;
use crate::report::text_file::open_text;
use anyhow::{Result, anyhow};
use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use std::io::{BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

pub struct SavedFiles<'a> {
    paths: &'a [PathBuf],
    /// The whole text of the first, if some has been read already. A pipe cannot be opened twice.
    first: Option<Box<dyn Read>>,
}

impl<'a> SavedFiles<'a> {
    pub fn at(paths: &'a [PathBuf]) -> Self {
        Self { paths, first: None }
    }

    /// Whatever is wrong with the first file is left for `read_each` to say.
    pub fn start_with_explanation(&mut self) -> bool {
        let Some(Ok(text)) = self.paths.first().map(|path| open_text(path)) else {
            return false;
        };
        let mut recorder = Recorder {
            text,
            seen: Vec::new(),
            failure: None,
        };
        let mut tool = None;
        // It is an error to leave in the middle, as this does once it knows.
        let _ = serde_json::Deserializer::from_reader(BufReader::new(&mut recorder))
            .deserialize_map(ToolOf(&mut tool));
        let seen = Cursor::new(std::mem::take(&mut recorder.seen));
        self.first = Some(match recorder.failure {
            Some(failure) => Box::new(seen.chain(Failing(failure))),
            None => Box::new(seen.chain(recorder.text)),
        });
        tool.is_some_and(|tool| tool == explanation::TOOL)
    }

    /// An error gets the name of its file.
    pub fn read_each(
        mut self,
        mut read: impl FnMut(Box<dyn Read>, &Path) -> Result<()>,
    ) -> Result<()> {
        for path in self.paths {
            let text = match self.first.take() {
                Some(text) => text,
                None => Box::new(open_text(path)?),
            };
            read(text, path).map_err(|error| anyhow!("{}: {error}", path.display()))?;
        }
        Ok(())
    }
}

/// Keeps what is read through it.
struct Recorder<R> {
    text: R,
    seen: Vec<u8>,
    /// A decoder may report damage only once, and then act as if the text had ended.
    failure: Option<String>,
}

impl<R: Read> Read for Recorder<R> {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        let read = self.text.read(bytes);
        match &read {
            Ok(count) => self.seen.extend(&bytes[..*count]),
            Err(error) => self.failure = Some(error.to_string()),
        }
        read
    }
}

struct Failing(String);

impl Read for Failing {
    fn read(&mut self, _bytes: &mut [u8]) -> std::io::Result<usize> {
        Err(std::io::Error::other(self.0.clone()))
    }
}

/// Reads a report up to its `tool`. It stops at `stacks` too, which can be very long.
struct ToolOf<'a>(&'a mut Option<String>);

impl<'de> Visitor<'de> for ToolOf<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("a report")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut json: A) -> Result<(), A::Error> {
        while let Some(key) = json.next_key::<String>()?.filter(|key| key != "stacks") {
            if key == "tool" {
                *self.0 = json.next_value()?;
                break;
            }
            json.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}

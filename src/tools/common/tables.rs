//! The page and the live view of pfaults and mmfilepage. Both are made from the tool's JSON, so a
//! saved report gives the same page as its trace would have.

use super::args::{LogArgs, OutputArgs, SAVED};
use crate::model::ToolName;
use crate::report::format::{Format, page};
use crate::report::overview::Overview;
use crate::report::{Render, SavedFiles, load_tables};
use crate::run::{Destination, Moment, Run};
use anyhow::Result;
use clap::Args;
use serde::de::DeserializeOwned;
use std::io::Write;
use std::path::PathBuf;

/// What a page needs of a tool's JSON.
pub trait Saved: DeserializeOwned {
    /// Several reports are the intervals of `--delta`.
    fn overview(reports: &[Self]) -> Overview;
}

/// Writes a report in any format but the page.
pub trait Table: Send + 'static {
    type Saved: Saved;

    fn write(&self, format: Format, out: &mut dyn Write) -> Result<()>;

    fn overview(&self) -> Result<Overview> {
        let mut json = Vec::new();
        self.write(Format::Json, &mut json)?;
        Ok(Self::Saved::overview(&[serde_json::from_slice(&json)?]))
    }

    fn write_any(&self, format: Format, out: &mut dyn Write) -> Result<()> {
        match format {
            Format::Html => page::write(&self.overview()?, out),
            _ => self.write(format, out),
        }
    }

    fn into_render(self, format: Format) -> Render<'static>
    where
        Self: Sized,
    {
        Box::new(move |out| self.write_any(format, out))
    }

    fn into_moment(self) -> Result<Moment>
    where
        Self: Sized,
    {
        let overview = self.overview()?;
        Ok(Moment::new(overview, move |format, out| {
            self.write_any(format, out)
        }))
    }
}

#[derive(Args)]
pub struct InputArgs {
    /// Make a page of a saved JSON report, without privileges; those of --delta are added up
    #[arg(long, value_name = "FILE", num_args = 1.., help_heading = SAVED)]
    pub input: Vec<PathBuf>,
}

/// What `--input` uses.
#[derive(Args)]
pub struct Input {
    #[command(flatten)]
    pub own: InputArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub log: LogArgs,
}

impl Input {
    pub fn run<T: Saved>(self, tool: ToolName) -> Result<u8> {
        let mut run = Run::new(tool.as_str(), self.log.log(tool.as_str()));
        self.output.apply(&mut run, &[Format::Html], false)?;
        let destination = Destination::open(&run)?;
        let overview = T::overview(&load_tables(SavedFiles::at(&self.own.input), tool)?);
        let render: Render<'_> = Box::new(|out| page::write(&overview, out));
        destination.write_only(&render, &run.log)?;
        Ok(0)
    }
}

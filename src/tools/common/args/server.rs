//! The options for Prometheus and Pyroscope.

use super::SERVICE;
use crate::error::usage;
use crate::http::TOKEN_VARIABLE;
use crate::model::Recall;
use crate::report::format::Format;
use crate::report::format::metrics::OWN_LABELS;
use crate::report::{Pusher, Server, Token};
use crate::run::Run;
use crate::target::{self, Selection};
use crate::text::{file_name, from_bytes};
use crate::tools::common::units;
use anyhow::Result;
use clap::Args;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Args)]
pub struct LabelArgs {
    /// A label for Prometheus and Pyroscope; repeat it for more
    #[arg(long, value_name = "KEY=VALUE", value_parser = label, help_heading = SERVICE)]
    label: Vec<(String, String)>,
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text
        .split_once('=')
        .filter(|(_, value)| !value.is_empty())
        .ok_or("write KEY=VALUE")?;
    let is_name = key.starts_with(|c: char| c.is_ascii_alphabetic())
        && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !is_name {
        return Err("a key starts with a letter, and has only letters, digits and _".into());
    }
    if OWN_LABELS.contains(&key) {
        return Err(format!("the tool sets {key} itself; choose another key"));
    }
    Ok((key.into(), value.into()))
}

impl LabelArgs {
    /// The run has its format by now. `pushes` is whether its reports go to Pyroscope.
    pub fn apply(&self, run: &mut Run, pushes: bool) -> Result<()> {
        let mut labels = self.label.clone();
        labels.sort();
        if let Some(pair) = labels.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(usage(format!(
                "--label {} is given twice; leave one out",
                pair[0].0
            )));
        }
        if pushes || run.format == Format::Prometheus {
            run.recall = Recall::Living;
        } else if !labels.is_empty() {
            return Err(usage(
                "--label is for a server; add -f prometheus or --push, or leave it out",
            ));
        }
        run.labels = labels;
        Ok(())
    }
}

/// For the stack tools.
#[derive(Args)]
pub struct PushArgs {
    /// Send each report to the Pyroscope server at this URL
    #[arg(long, value_name = "URL", conflicts_with = "baseline", help_heading = SERVICE)]
    pub push: Option<String>,
    /// A file with the server's token; without it, MEMTAP_PUSH_TOKEN is used
    #[arg(long, value_name = "FILE", requires = "push", conflicts_with = "baseline", help_heading = SERVICE)]
    push_token_file: Option<PathBuf>,
    /// How long one try may take
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::period, requires = "push", conflicts_with = "baseline", help_heading = SERVICE)]
    push_timeout: Duration,
}

impl PushArgs {
    pub fn pusher(&self, run: &Run) -> Result<Option<Pusher>> {
        let Some(url) = &self.push else {
            return Ok(None);
        };
        let token = match (&self.push_token_file, std::env::var(TOKEN_VARIABLE)) {
            (Some(path), _) => Token::File(path.clone()),
            (None, Ok(text)) if !text.is_empty() => Token::Text(text),
            _ => Token::None,
        };
        // Two hosts' or two tools' profiles must not be taken for one series.
        let mut labels = run.labels.clone();
        for (key, value) in [
            ("tool", Some(run.tool.into())),
            ("host", target::host_name()),
        ] {
            if labels.iter().all(|(known, _)| known != key) {
                labels.extend(value.map(|value: String| (key.into(), value)));
            }
        }
        Ok(Some(Pusher::new(
            Server::new(url, &service_name(run), &labels, token, self.push_timeout)?,
            &run.log,
        )))
    }
}

fn service_name(run: &Run) -> String {
    let name = match &run.target.selection {
        Selection::Pids { pids, .. } => target::comm(pids[0]).map(|name| from_bytes(&name)),
        Selection::Name(name) => Some(from_bytes(name)),
        Selection::Cgroup(path) => path
            .file_name()
            .map(|it| it.to_string_lossy().trim_end_matches(".service").into()),
        Selection::Command => run
            .target
            .command
            .as_ref()
            .and_then(|it| Some(file_name(it.text.split_whitespace().next()?).into())),
        Selection::All => None,
    };
    name.filter(|name: &String| !name.is_empty())
        .unwrap_or(run.tool.into())
}

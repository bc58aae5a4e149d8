//! Saves the moment that is on the screen.

use super::Moment;
use crate::report::format::{Format, page};
use anyhow::{Context, Result};
use std::fs::Permissions;
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

/// Returns the name of a new file in the working directory.
pub fn save(moment: &Moment, tool: &str, format: Format) -> Result<String> {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let name = format!(
        "{tool}-{}{}",
        time.replace(['-', ':'], ""),
        format.extension()
    );
    let write = || -> Result<()> {
        let mut builder = tempfile::Builder::new();
        builder.permissions(Permissions::from_mode(0o666));
        let mut out = BufWriter::new(builder.tempfile_in(".")?);
        match format {
            Format::Html => page::write(&moment.overview, &mut out)?,
            _ => moment.write(format, &mut out)?,
        }
        out.flush()?;
        out.into_inner()?.persist_noclobber(&name)?;
        Ok(())
    };
    write().with_context(|| format!("cannot save {name} in the working directory"))?;
    Ok(name)
}

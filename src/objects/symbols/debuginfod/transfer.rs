//! Receives one file, within the limits on its size and its time.

use super::settings::Settings;
use crate::log::Log;
use crate::text::human_bytes;
use anyhow::{Context, Error, Result, anyhow, ensure};
use std::io::{Read, Write};
use std::time::Instant;

/// A server has `DEBUGINFOD_TIMEOUT` for each piece of this size.
const PIECE: usize = 100 << 10;

pub struct Transfer<'a> {
    pub settings: &'a Settings,
    /// When the servers were asked.
    pub started: Instant,
    /// The largest file that the tool has the memory to use.
    pub largest_usable: u64,
    pub hurry: &'a dyn Fn() -> bool,
    pub log: &'a Log,
}

pub fn over_max_size() -> Error {
    anyhow!("the file is too large; raise DEBUGINFOD_MAXSIZE")
}

impl Transfer<'_> {
    /// `size` is what the server announced, if anything.
    pub fn copy(&self, from: &mut dyn Read, size: Option<u64>, to: &mut dyn Write) -> Result<()> {
        self.check_size(size.unwrap_or(0))?;
        let mut buffer = vec![0; PIECE];
        let mut received = 0;
        let mut piece_started = Instant::now();
        loop {
            let length = from.read(&mut buffer).map_err(|error| {
                let error = Error::from(error);
                let cure = "try again, or raise DEBUGINFOD_TIMEOUT or DEBUGINFOD_MAXTIME";
                anyhow!("the download broke off ({}); {cure}", error.root_cause())
            })?;
            if length == 0 {
                return Ok(());
            }
            let ends_a_piece = received % PIECE + length >= PIECE;
            received += length;
            self.check_size(received as u64)?;
            self.check_time(piece_started)?;
            if ends_a_piece {
                piece_started = Instant::now();
                self.show_progress(received as u64, size);
            }
            to.write_all(&buffer[..length])
                .context("cannot save the file; set DEBUGINFOD_CACHE_PATH")?;
        }
    }

    fn show_progress(&self, received: u64, size: Option<u64>) {
        if self.log.shows_status() {
            let whole = size
                .map(|size| format!(" of {}", human_bytes(size)))
                .unwrap_or_default();
            self.log.status(&format!(
                "fetching a debug file: {}{whole}",
                human_bytes(received)
            ));
        }
    }

    fn check_size(&self, size: u64) -> Result<()> {
        ensure!(
            self.settings.max_size.is_none_or(|most| size <= most),
            over_max_size()
        );
        ensure!(
            size <= self.largest_usable,
            "the file is over {}; raise --max-memory",
            human_bytes(self.largest_usable)
        );
        Ok(())
    }

    fn check_time(&self, piece_started: Instant) -> Result<()> {
        ensure!(!(self.hurry)(), "the download was interrupted");
        ensure!(
            self.settings
                .max_time
                .is_none_or(|most| self.started.elapsed() <= most),
            "the download takes too long; raise DEBUGINFOD_MAXTIME"
        );
        ensure!(
            self.settings
                .timeout
                .is_none_or(|most| piece_started.elapsed() <= most),
            "the download is too slow; raise DEBUGINFOD_TIMEOUT"
        );
        Ok(())
    }
}

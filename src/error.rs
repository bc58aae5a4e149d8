//! Failures that have an exit status of their own. Every other one is status 1.

use std::fmt;

pub const FAILED: u8 = 1;
pub const USAGE: u8 = 2;
pub const OVER_LIMIT: u8 = 3;

#[derive(Debug)]
struct WithStatus(u8, String);

impl fmt::Display for WithStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
    }
}

impl std::error::Error for WithStatus {}

pub fn with_status(status: u8, message: impl Into<String>) -> anyhow::Error {
    WithStatus(status, message.into()).into()
}

pub fn usage(message: impl Into<String>) -> anyhow::Error {
    with_status(USAGE, message)
}

pub fn status_of(error: &anyhow::Error) -> u8 {
    error
        .downcast_ref::<WithStatus>()
        .map_or(FAILED, |error| error.0)
}

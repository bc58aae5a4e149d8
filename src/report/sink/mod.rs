//! Where a report goes: a file or a pipe, a directory of files, or a server.

mod archive;
mod file;
mod push;

pub use archive::Archive;
pub use file::{Render, Series, Sink};
pub use push::{Pusher, Server, Token};

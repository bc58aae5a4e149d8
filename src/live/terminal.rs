//! Takes the terminal over, and gives it back however the tool ends.
//!
//! A tool that is killed cannot do that itself. So a child, the *keeper*, waits on a pipe, and
//! restores the terminal if the pipe closes without a word.

use crate::error::usage;
use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::termios::{self, OutputFlags, SetArg, Termios};
use nix::unistd::{self, ForkResult, Pid};
use ratatui::crossterm::event::{self, Event, KeyEvent};
use std::fs::File;
use std::io::{IsTerminal, Read, Write, stdin, stdout};
use std::os::fd::AsFd;
use std::time::Duration;

/// These change to the terminal's second screen and back, and the cursor is hidden on that.
const ENTER: &str = "\x1b[?1049h\x1b[2J";
pub const LEAVE: &str = "\x1b[0m\x1b[?1049l\x1b[?25h";

/// What the keeper is told.
const ENTERED: u8 = 1;
const FINISHED: u8 = 2;

pub struct Terminal {
    original: Termios,
    keeper: Pid,
    to_keeper: File,
    is_entered: bool,
}

impl Terminal {
    /// Changes nothing yet. Call it before any thread is started or anything is attached, so that
    /// the keeper inherits none of that.
    pub fn claim() -> Result<Self> {
        let is_in_background = unistd::tcgetpgrp(stdin()).is_ok_and(|it| it != unistd::getpgrp());
        let is_dumb = std::env::var_os("TERM").is_some_and(|it| it == "dumb");
        if !stdin().is_terminal() || !stdout().is_terminal() || is_in_background || is_dumb {
            return Err(usage(
                "--live needs a terminal for its keys and its screen, and has to be in the \
                 foreground; leave it out, or use -i to have reports repeated",
            ));
        }
        // The size is read at each drawing, and the signal would only interrupt other threads.
        SigSet::from(Signal::SIGWINCH).thread_block()?;
        let original = termios::tcgetattr(stdin()).context("cannot read the terminal's mode")?;
        let (from_tool, to_keeper) = unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC)?;
        // SAFETY: the child allocates nothing and takes no lock.
        match unsafe { unistd::fork() }.context("cannot start the live view")? {
            ForkResult::Parent { child } => Ok(Self {
                original,
                keeper: child,
                to_keeper: to_keeper.into(),
                is_entered: false,
            }),
            ForkResult::Child => {
                drop(to_keeper);
                keep(from_tool.into(), &original);
                // SAFETY: ends the child.
                unsafe { libc::_exit(0) }
            }
        }
    }

    pub(super) fn enter(&mut self) -> Result<()> {
        self.to_keeper.write_all(&[ENTERED])?;
        self.is_entered = true;
        let mut raw = self.original.clone();
        termios::cfmakeraw(&mut raw);
        termios::tcsetattr(stdin(), SetArg::TCSANOW, &raw)?;
        Ok(Output.write_all(ENTER.as_bytes())?)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.is_entered {
            restore(&self.original);
        }
        let _ = self.to_keeper.write_all(&[FINISHED]);
        let _ = nix::sys::wait::waitpid(self.keeper, None);
    }
}

fn keep(mut from_tool: File, original: &Termios) {
    // With SIGTTOU blocked, it can change the mode even when a shell has the terminal again.
    let _ = SigSet::all().thread_block();
    // A shell's `kill -9 %1` is sent to the whole group.
    let _ = unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0));
    let mut last = [0];
    while last != [FINISHED] && from_tool.read_exact(&mut last).is_ok() {}
    if last == [ENTERED] {
        restore(original);
    }
}

fn restore(original: &Termios) {
    // A shell that has seen the tool die may have set a mode of its own by now.
    let is_raw = |mode: Termios| !mode.output_flags.contains(OutputFlags::OPOST);
    if termios::tcgetattr(stdin()).is_ok_and(is_raw) {
        let _ = termios::tcsetattr(stdin(), SetArg::TCSANOW, original);
    }
    let _ = Output.write_all(LEAVE.as_bytes());
}

/// Stdout, without the lock that a blocked write would hold.
pub struct Output;

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        Ok(unistd::write(stdout(), bytes)?)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Returns what has happened to stdin, or nothing if the time is up.
fn await_input(patience: Duration) -> PollFlags {
    let stdin = stdin();
    let mut waits = [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)];
    let _ = poll(
        &mut waits,
        PollTimeout::try_from(patience).unwrap_or(PollTimeout::ZERO),
    );
    waits[0].revents().unwrap_or(PollFlags::empty())
}

pub fn has_hung_up() -> bool {
    await_input(Duration::ZERO).contains(PollFlags::POLLHUP)
}

pub fn next_key(patience: Duration) -> Result<Option<KeyEvent>> {
    let has_hung_up = await_input(patience).contains(PollFlags::POLLHUP);
    ensure!(!has_hung_up, "the terminal has hung up");
    while event::poll(Duration::ZERO)? {
        if let Event::Key(key) = event::read()? {
            return Ok(Some(key));
        }
    }
    Ok(None)
}

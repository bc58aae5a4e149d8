//! A program on a pseudo-terminal, and the screen that a user would see.

use super::{PATIENCE, until};
use nix::pty::Winsize;
use nix::sys::signal::{Signal, kill};
use nix::sys::termios::{self, FlowArg, Termios};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub struct OnTerminal {
    child: Child,
    master: File,
    slave: File,
    first_mode: Termios,
    parser: Arc<Mutex<vt100::Parser>>,
}

fn size(columns: u16, rows: u16) -> Winsize {
    Winsize {
        ws_row: rows,
        ws_col: columns,
        ws_xpixel: 0,
        ws_ypixel: 0,
    }
}

impl OnTerminal {
    /// It is 80 by 24.
    pub fn start(command: &mut Command) -> Self {
        // Both ends are opened so that no other test's child inherits them.
        use nix::fcntl::OFlag;
        let master =
            nix::pty::posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        nix::pty::unlockpt(&master).unwrap();
        let mut options = File::options();
        std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NOCTTY);
        let slave = options
            .read(true)
            .write(true)
            .open(nix::pty::ptsname_r(&master).unwrap())
            .unwrap();
        let master = File::from(std::os::fd::OwnedFd::from(master));
        set_size(&master, 80, 24);
        let first_mode = termios::tcgetattr(&slave).unwrap();
        let [stdin, stdout, stderr] = [(); 3].map(|()| slave.try_clone().unwrap());
        command
            .stdin(stdin)
            .stdout(stdout)
            .stderr(stderr)
            .env("TERM", "xterm");
        // SAFETY: it makes only system calls.
        unsafe {
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                Ok(())
            })
        };
        let child = command.spawn().unwrap();
        let parser = Arc::new(Mutex::new(vt100::Parser::new(24, 80, 0)));
        let shared = parser.clone();
        let mut output = master.try_clone().unwrap();
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                shared.lock().unwrap().process(&bytes[..count]);
            }
        });
        Self {
            child,
            master,
            slave,
            first_mode,
            parser,
        }
    }

    pub fn screen(&self) -> String {
        let parser = self.parser.lock().unwrap();
        let rows: Vec<String> = parser.screen().rows(0, u16::MAX).collect();
        rows.join("\n")
    }

    /// Returns the first screen that passes.
    #[track_caller]
    pub fn await_screen(&mut self, passes: impl Fn(&str) -> bool) -> String {
        let mut deadline = Instant::now() + PATIENCE / 4;
        loop {
            let screen = self.screen();
            if passes(&screen) {
                return screen;
            }
            if self.child.try_wait().unwrap().is_some() {
                deadline = deadline.min(Instant::now() + PATIENCE / 40);
            }
            assert!(Instant::now() < deadline, "the screen stayed at:\n{screen}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Until one line has all of these.
    #[track_caller]
    pub fn await_line(&mut self, texts: &[&str]) -> String {
        self.await_screen(|screen| {
            screen
                .lines()
                .any(|line| texts.iter().all(|it| line.contains(it)))
        })
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&mut self, columns: u16, rows: u16) {
        self.parser
            .lock()
            .unwrap()
            .screen_mut()
            .set_size(rows, columns);
        set_size(&self.master, columns, rows);
    }

    /// While it is blocked, every write to it waits.
    pub fn set_blocked(&self, is_blocked: bool) {
        let flow = if is_blocked {
            FlowArg::TCOOFF
        } else {
            FlowArg::TCOON
        };
        termios::tcflow(&self.slave, flow).unwrap();
    }

    /// It goes to the whole group, as a shell's does.
    pub fn signal(&self, signal: Signal) {
        kill(
            nix::unistd::Pid::from_raw(-(self.child.id() as i32)),
            signal,
        )
        .unwrap();
    }

    /// Returns the exit status, once the terminal is as it was before.
    #[track_caller]
    pub fn finish(&mut self) -> i32 {
        until("the program exits", || {
            self.child.try_wait().unwrap().is_some()
        });
        let parser = self.parser.clone();
        self.await_screen(|_| {
            let parser = parser.lock().unwrap();
            !parser.screen().alternate_screen() && !parser.screen().hide_cursor()
        });
        assert_eq!(termios::tcgetattr(&self.slave).unwrap(), self.first_mode);
        let status = self.child.wait().unwrap();
        status.code().unwrap_or_else(|| -status.signal().unwrap())
    }
}

fn set_size(master: &File, columns: u16, rows: u16) {
    // SAFETY: the pointer is to a size.
    let result = unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCSWINSZ, &size(columns, rows)) };
    assert_eq!(result, 0);
}

impl Drop for OnTerminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

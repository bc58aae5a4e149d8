//! Runs the real binaries on the workloads, and reads their reports.
#![allow(dead_code)]

mod cgroup;
mod code;
pub mod dumped;
mod lacking;
pub mod machine;
pub mod moving;
mod programs;
mod report;
pub mod silent;
pub mod terminal;

#[allow(unused_imports)]
pub use {cgroup::*, code::*, lacking::*, procfs::page_size, programs::*, report::*};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// Only a hang takes this long, even under emulation.
pub const PATIENCE: Duration = Duration::from_secs(400);

/// Where scripts/install-deps unpacks the servers that the machine does not have.
const UNPACKED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/programs");

pub fn in_guest() -> bool {
    std::env::var_os("MEMTAP_GUEST").is_some()
}

fn kernel() -> procfs::KernelVersion {
    procfs::KernelVersion::current().unwrap()
}

pub fn linux_is_older_than(major: u8, minor: u8) -> bool {
    (kernel().major, kernel().minor) < (major, minor)
}

/// Before Linux 6.2, a thread adds its pages to its process's count only after every 64 faults.
pub fn uncounted_bytes(threads: u64) -> u64 {
    u64::from(linux_is_older_than(6, 2)) * threads * 65 * page_size()
}

/// arm64 got it with Linux 6.4.
pub fn guest_has_fentry() -> bool {
    in_guest() && !(cfg!(target_arch = "aarch64") && linux_is_older_than(6, 4))
}

/// In a guest without KVM, where everything is many times slower.
pub fn emulated() -> bool {
    std::env::var_os("MEMTAP_EMULATED").is_some()
}

/// The path of a program of tests/workloads. A guest has no compiler, and is given them built.
pub fn workload(name: &str) -> String {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        let out = Path::new(env!("CARGO_TARGET_TMPDIR")).join("workloads");
        if !in_guest() {
            std::fs::create_dir_all(&out).unwrap();
            let lock = std::fs::File::create(out.with_extension("lock")).unwrap();
            lock.lock().unwrap();
            let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workloads");
            run(Command::new("make").args([
                "-s",
                "-j2",
                "-C",
                sources,
                &format!("OUT={}", out.display()),
            ]))
            .ok();
        }
        out
    });
    BUILT.join(name).display().to_string()
}

/// On a real disk, and open to every user.
pub fn scratch() -> tempfile::TempDir {
    let dir = tempfile::tempdir_in(if in_guest() { "/scratch" } else { "/var/tmp" }).unwrap();
    std::fs::set_permissions(&dir, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    dir
}

pub fn path_in(dir: &tempfile::TempDir, name: &str) -> String {
    dir.path().join(name).display().to_string()
}

/// A command line, split as a shell would. The first word may be a tool, and `@name` is a workload.
pub fn command(line: &str) -> Command {
    let tools = Path::new(env!("CARGO_BIN_EXE_mem-leak")).parent().unwrap();
    let words = shlex::split(line).unwrap();
    let mut words = words
        .into_iter()
        .map(|word| word.strip_prefix('@').map_or(word.clone(), workload));
    let mut command = Command::new(words.next().unwrap());
    let path = format!(
        "{}:{UNPACKED}/bin:{}:/usr/sbin:/sbin",
        tools.display(),
        std::env::var("PATH").unwrap()
    );
    command.args(words).env("PATH", path);
    command
        .env_remove("DEBUGINFOD_URLS")
        .env_remove("LD_LIBRARY_PATH")
        .stdin(Stdio::null());
    // The tests run with the default that users get. An emulator does in that time what a processor
    // does in 5 ms.
    if emulated() && std::env::var_os("MEMTAP_MAX_HOLD").is_none() {
        command.env("MEMTAP_MAX_HOLD", "60s");
    }
    command
}

/// For a test of what is resident. Where huge pages are the default, the kernel would round that up,
/// and would fill pages in at a time of its own.
pub fn on_small_pages(line: &str) -> Command {
    let mut command = command(line);
    // SAFETY: the hook makes only a system call.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_thp_disable(true)?)) };
    command
}

#[derive(Debug)]
pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, 0, "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn fails(self, status: i32, message: &str) -> Self {
        assert!(
            self.status == status && self.stderr.contains(message),
            "wanted {status} and {message:?}: {self:?}"
        );
        self
    }

    /// Each JSON line.
    pub fn reports(&self) -> Vec<Report> {
        self.stdout.lines().map(Report::parse).collect()
    }

    #[track_caller]
    pub fn report(self) -> Report {
        self.ok().reports().pop().unwrap()
    }
}

/// A started program. It is killed if the test fails first.
pub struct Running {
    child: Child,
    stdout: Option<JoinHandle<String>>,
    lines: mpsc::Receiver<String>,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut running = Self::with_stdout_unread(command);
        running.read_stdout();
        running
    }

    pub fn with_stdout_unread(command: &mut Command) -> Self {
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            for line in stderr.split(b'\n').map_while(Result::ok) {
                if sender.send(String::from_utf8_lossy(&line).into()).is_err() {
                    break;
                }
            }
        });
        Self {
            child,
            stdout: None,
            lines,
            stderr: String::new(),
        }
    }

    pub fn read_stdout(&mut self) {
        let mut stdout = self.child.stdout.take().unwrap();
        self.stdout = Some(std::thread::spawn(move || {
            let mut bytes = Vec::new();
            stdout.read_to_end(&mut bytes).unwrap();
            String::from_utf8_lossy(&bytes).into()
        }));
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn wait_for(mut self, text: &str) -> Self {
        loop {
            let Ok(line) = self.lines.recv_timeout(PATIENCE) else {
                panic!("no {text:?} in: {}", self.stderr)
            };
            self.stderr += &format!("{line}\n");
            if line.contains(text) {
                return self;
            }
        }
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn finish(mut self) -> Outcome {
        use std::os::unix::process::ExitStatusExt;
        if self.child.stdout.is_some() {
            self.read_stdout();
        }
        drop(self.child.stdin.take());
        until("the program exits", || {
            self.child.try_wait().unwrap().is_some()
        });
        let status = self.child.wait().unwrap();
        let mut stderr = self.stderr.clone();
        // A descendant may keep the pipe open.
        while let Ok(line) = self.lines.recv_timeout(Duration::from_secs(3)) {
            stderr += &format!("{line}\n");
        }
        assert!(!stderr.contains("panicked"), "{stderr}");
        let stdout = self.stdout.take().unwrap().join().unwrap();
        Outcome {
            status: status.code().unwrap_or_else(|| -status.signal().unwrap()),
            stdout,
            stderr,
        }
    }

    pub fn interrupt(self) -> Outcome {
        self.signal(Signal::SIGINT);
        self.finish()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn run(command: &mut Command) -> Outcome {
    Running::start(command).finish()
}

pub fn sh(line: &str) -> Outcome {
    run(&mut command(line))
}

/// What the command leaves on a terminal, without colour.
pub fn on_terminal(line: &str) -> String {
    let output = run(command("script -qec")
        .args([line, "/dev/null"])
        .env("NO_COLOR", "1"))
    .ok()
    .stdout;
    output.replace("\r\n", "\n")
}

/// What is still in view at 80 by 24, above the prompt.
#[track_caller]
pub fn last_screen(text: &str) -> String {
    let lines: Vec<&str> = text.lines().collect();
    let screen = &lines[lines.len().saturating_sub(23)..];
    // A warning also goes to stderr before the report, as one line.
    let is_too_wide = |line: &&str| line.chars().count() > 80 && !line.contains(": warning: ");
    assert!(!screen.iter().any(is_too_wide), "{text}");
    screen.join("\n")
}

/// Starts a tool, and waits until its probes are live. Unless the line has a budget, they stay
/// however dear they are, since an exact answer must not depend on the machine's speed.
#[track_caller]
pub fn tracer(line: &str) -> Running {
    let traces_calls = |tool: &&str| line.contains(tool) && !line.contains("--max-overhead");
    match ["mem-leak ", "--source calls "]
        .into_iter()
        .find(traces_calls)
    {
        Some(tool) => {
            default_tracer(&line.replacen(tool, &format!("{tool}--max-overhead none "), 1))
        }
        None => default_tracer(line),
    }
}

/// The same, with the budget that a user gets.
#[track_caller]
pub fn default_tracer(line: &str) -> Running {
    Running::start(&mut command(line)).wait_for("Tracing ")
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A workload that waits at each `step()`: before its scenario, within it, and after it.
pub struct Gated(pub Running);

impl Gated {
    pub fn start(line: &str) -> Self {
        Self::of(&mut command(line))
    }

    pub fn of(command: &mut Command) -> Self {
        let mut gated = Self(Running::with_stdout_unread(
            command.env("GATE", "1").stdin(Stdio::piped()),
        ));
        gated.await_step();
        gated
    }

    fn await_step(&mut self) {
        let reached = self.0.child.stdout.as_mut().unwrap().read_exact(&mut [0]);
        assert!(
            reached.is_ok(),
            "the workload ended early: {:?}",
            self.0.lines.iter().collect::<Vec<_>>()
        );
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// Lets it go on from a step, without waiting for the next.
    pub fn release(&mut self) {
        self.0
            .child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(b"\n")
            .unwrap();
    }

    pub fn advance(&mut self) {
        self.release();
        self.await_step();
    }

    /// Lets it run to its end, which must be a success.
    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.0.finish().ok()
    }
}

/// Starts idle traces, for a test that starts very many. Each switch of one of the kernel's hooks
/// patches its code, which can crash an emulator.
pub fn keep_hooks_on() -> [(Running, Gated); 2] {
    [(); 2].map(|()| {
        let idle = Gated::start("@heap-musl-static family");
        let line = format!("mem-leak --in-process -f json -p {}", idle.pid());
        (tracer(&line), idle)
    })
}

/// Attaches a tool with `-p` before the scenario, and returns its outcome once the workload has
/// exited.
#[track_caller]
pub fn attached(tool: &str, workload: &str) -> Outcome {
    finish_under(tool, Gated::start(workload))
}

/// The same, but attaches at the scenario's own first step.
#[track_caller]
pub fn attached_midway(tool: &str, workload: &str) -> Outcome {
    let mut target = Gated::start(workload);
    target.advance();
    finish_under(tool, target)
}

#[track_caller]
fn finish_under(tool: &str, target: Gated) -> Outcome {
    let tool = tracer(&format!("{tool} -p {}", target.pid()));
    target.finish();
    tool.finish()
}

/// A file of this many pages, none of them in the page cache.
pub fn cold_file(dir: &tempfile::TempDir, name: &str, pages: usize) -> String {
    let path = path_in(dir, name);
    let mut file = std::fs::File::create(&path).unwrap();
    file.write_all(&vec![7; pages * page_size() as usize])
        .unwrap();
    file.sync_all().unwrap();
    nix::fcntl::posix_fadvise(
        &file,
        0,
        0,
        nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED,
    )
    .unwrap();
    path
}

pub fn proc_field(pid: u32, name: &str) -> String {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(&format!("{name}:")))
        .unwrap()
        .trim()
        .into()
}

pub fn kibibytes(pid: u32, name: &str) -> u64 {
    proc_field(pid, name)
        .trim_end_matches(" kB")
        .parse()
        .unwrap()
}

//! Starts the user's command, and lets it run only once the probes are in.

use crate::error::{usage, with_status};
use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{self, ForkResult, Gid, Pid, Uid, User};
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Clone)]
pub struct Command {
    pub text: String,
    words: Vec<OsString>,
    /// The first process is a shell that the user did not name.
    pub uses_shell: bool,
    pub user: Option<String>,
    /// The report has stdout to itself.
    pub stdout_to_stderr: bool,
    /// The live view has the terminal, so the command reads nothing, and writes to this instead.
    pub off_terminal: Option<Arc<OffTerminal>>,
    /// Tracing goes on until its last descendant has exited.
    pub waits_for_all: bool,
    inherited: Inherited,
}

pub struct OffTerminal {
    nothing: File,
    output: File,
    pub path: PathBuf,
}

impl OffTerminal {
    pub fn new() -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("memtap-output-").suffix(".txt").append(true);
        let made = builder
            .tempfile()
            .context("cannot make a file for the command's output")?;
        let (output, path) = made.keep()?;
        Ok(Self {
            nothing: File::open("/dev/null")?,
            output,
            path,
        })
    }

    fn redirect(&self) {
        for (descriptor, file) in [(0, &self.nothing), (1, &self.output), (2, &self.output)] {
            // SAFETY: no pointers.
            unsafe {
                if libc::isatty(descriptor) == 1 {
                    libc::dup2(file.as_raw_fd(), descriptor);
                }
            }
        }
    }
}

/// What the tool changes for itself, as it was before. A command starts with these.
#[derive(Clone, Copy)]
struct Inherited {
    priority: i32,
    /// The soft and the hard limit.
    descriptors: (u64, u64),
    blocked: SigSet,
    ignores_children: bool,
}

/// Rust's runtime ignores SIGPIPE before `main`, so this is noted even earlier.
static IGNORES_SIGPIPE: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        IGNORES_SIGPIPE.store(is_ignored(Signal::SIGPIPE), Relaxed);
    }
    note
};

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: this only reads the disposition, into a local.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

impl Inherited {
    fn now() -> Self {
        Self {
            // SAFETY: no pointers.
            priority: unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) },
            descriptors: getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024)),
            blocked: SigSet::thread_get_mask().unwrap_or(SigSet::empty()),
            ignores_children: is_ignored(Signal::SIGCHLD),
        }
    }

    fn restore(&self) -> nix::Result<()> {
        for (signal, ignored) in [
            (libc::SIGPIPE, IGNORES_SIGPIPE.load(Relaxed)),
            (libc::SIGCHLD, self.ignores_children),
        ] {
            // SAFETY: no handler is installed.
            unsafe {
                libc::signal(
                    signal,
                    if ignored {
                        libc::SIG_IGN
                    } else {
                        libc::SIG_DFL
                    },
                )
            };
        }
        crate::sync::set_thread_priority(self.priority);
        let _ = setrlimit(
            Resource::RLIMIT_NOFILE,
            self.descriptors.0,
            self.descriptors.1,
        );
        self.blocked.thread_set_mask()
    }
}

/// Whether the line means more to a shell than a list of words.
fn has_shell_syntax(line: &str) -> bool {
    let mut quote = None;
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match (quote, c) {
            (Some(open), _) if c == open => quote = None,
            (Some('\''), _) => {}
            (_, '\\') => drop(chars.next()),
            (_, '$' | '`') => return true,
            (None, '\'' | '"') => quote = Some(c),
            (None, _) if "|&;<>()*?[~\n".contains(c) => return true,
            _ => {}
        }
    }
    let first = line.split_whitespace().next().unwrap_or_default();
    first.contains('=') || ["exec", "exit", "cd", "ulimit", ".", ":", "!", "{"].contains(&first)
}

impl Command {
    pub fn from_line(line: &str) -> Result<Self> {
        let words = match shlex::split(line) {
            _ if has_shell_syntax(line) => vec!["/bin/sh".into(), "-c".into(), line.into()],
            Some(words) if !words.is_empty() => words,
            Some(_) => return Err(usage("-c needs a command")),
            None => {
                return Err(usage(format!(
                    "the command `{line}` has a quote that is never closed"
                )));
            }
        };
        Ok(Self {
            text: line.into(),
            uses_shell: has_shell_syntax(line),
            ..Self::from_words(words.into_iter().map(Into::into).collect())
        })
    }

    pub fn from_words(words: Vec<OsString>) -> Self {
        let quoted = |word: &OsString| {
            let word = word.to_string_lossy();
            shlex::try_quote(&word)
                .ok()
                .filter(|_| word.contains(' '))
                .map_or(word.to_string(), String::from)
        };
        let text = words.iter().map(quoted).collect::<Vec<_>>().join(" ");
        Self {
            text,
            words,
            uses_shell: false,
            user: None,
            stdout_to_stderr: false,
            off_terminal: None,
            waits_for_all: false,
            inherited: Inherited::now(),
        }
    }

    /// Forks a child that waits for `Child::release`.
    pub fn spawn(&self) -> Result<Child> {
        let c_string =
            |bytes: Vec<u8>| CString::new(bytes).map_err(|_| usage("the command holds a NUL byte"));
        self.check_exists()?;
        let user = self.user.as_deref().map(find_user).transpose()?;
        let mut environment: Vec<(OsString, OsString)> = std::env::vars_os().collect();
        // The token is the tool's own secret.
        environment.retain(|(name, _)| name != crate::http::TOKEN_VARIABLE);
        if let Some((user, _)) = &user {
            for (name, value) in [
                ("HOME", user.dir.as_os_str()),
                ("USER", OsStr::new(&user.name)),
                ("LOGNAME", OsStr::new(&user.name)),
            ] {
                environment.retain(|(known, _)| known != name);
                environment.push((name.into(), value.into()));
            }
        }
        let environment = environment
            .iter()
            .map(|(name, value)| c_string([name.as_bytes(), b"=", value.as_bytes()].concat()));
        let environment = environment.collect::<Result<Vec<_>>>()?;
        let words = self
            .words
            .iter()
            .map(|word| c_string(word.clone().into_vec()))
            .collect::<Result<Vec<_>>>()?;
        let pointers = |strings: &[CString]| {
            strings
                .iter()
                .map(|s| s.as_ptr())
                .chain([std::ptr::null()])
                .collect::<Vec<_>>()
        };
        let argv = pointers(&words);
        let envp = pointers(&environment);

        let pipe = || {
            unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC)
                .map(|(from, to)| (File::from(from), File::from(to)))
        };
        let (mut gate, opener) = pipe()?;
        let (failure, mut failure_sink) = pipe()?;
        let (mut until_ready, while_unready) = pipe()?;
        // SAFETY: the child allocates nothing and takes no lock before exec or _exit.
        match unsafe { unistd::fork() }.context("cannot start the command")? {
            ForkResult::Parent { child } => {
                drop(while_unready);
                let _ = until_ready.read_exact(&mut [0]);
                Ok(Child {
                    pid: child,
                    opener: Some(opener),
                    failure,
                    command: self.clone(),
                    terminated: false,
                    status: None,
                })
            }
            // SAFETY: both arrays end in a null pointer, and their strings are still alive.
            ForkResult::Child => unsafe {
                drop(opener);
                // Under Yama, the tool's ptracer would need a capability to hold its own sibling.
                libc::prctl(libc::PR_SET_PTRACER, libc::getppid() as libc::c_ulong);
                let _ = (&while_unready).write_all(&[1]);
                // End of file means that the tool has died.
                if gate.read_exact(&mut [0]).is_ok() {
                    let prepared = self.prepare(user.as_ref()).is_ok();
                    if prepared {
                        libc::execvpe(argv[0], argv.as_ptr(), envp.as_ptr());
                    }
                    let _ = failure_sink.write_all(&[prepared.into(), Errno::last_raw() as u8]);
                }
                libc::_exit(127)
            },
        }
    }

    /// So that a mistyped name fails before an output is emptied.
    fn check_exists(&self) -> Result<()> {
        let program = Path::new(&self.words[0]);
        let dirs = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
        let found = if self.words[0].as_bytes().contains(&b'/') {
            program.try_exists().unwrap_or(true)
        } else {
            std::env::split_paths(&dirs).any(|dir| dir.join(program).is_file())
        };
        if found {
            Ok(())
        } else {
            Err(not_found(&program.to_string_lossy()))
        }
    }

    fn prepare(&self, user: Option<&(User, Vec<Gid>)>) -> nix::Result<()> {
        self.inherited.restore()?;
        if self.stdout_to_stderr {
            // SAFETY: no pointers.
            unsafe { libc::dup2(2, 1) };
        }
        if let Some(files) = &self.off_terminal {
            files.redirect();
        }
        let Some((user, groups)) = user else {
            return Ok(());
        };
        unistd::setgroups(groups)?;
        unistd::setgid(user.gid)?;
        unistd::setuid(user.uid)
    }
}

fn not_found(program: &str) -> anyhow::Error {
    with_status(
        127,
        format!("{program}: command not found; check its spelling and PATH"),
    )
}

fn find_user(name: &str) -> Result<(User, Vec<Gid>)> {
    let by_number = || User::from_uid(Uid::from_raw(name.parse().ok()?)).ok()?;
    let user = User::from_name(name).ok().flatten().or_else(by_number);
    let user = user.ok_or_else(|| {
        usage(format!(
            "there is no user '{name}'; `getent passwd` lists them"
        ))
    })?;
    let groups = unistd::getgrouplist(&CString::new(user.name.clone())?, user.gid)?;
    Ok((user, groups))
}

pub struct Child {
    pub pid: Pid,
    opener: Option<File>,
    failure: File,
    pub command: Command,
    terminated: bool,
    /// As a shell would give it, once the child has been reaped.
    pub status: Option<u8>,
}

impl Child {
    pub fn release(&mut self) -> Result<()> {
        let Some(mut opener) = self.opener.take() else {
            return Ok(());
        };
        opener
            .write_all(&[1])
            .context("the command died before it started")
    }

    /// Notes the child's exit, if that has happened. Fails if it has exited without starting the
    /// command.
    pub fn check_exit(&mut self) -> Result<()> {
        let mut status = 0;
        // SAFETY: the pointer is to a local. nix's waitpid fails on a real-time signal.
        let mut wait = || unsafe { libc::waitpid(self.pid.as_raw(), &mut status, libc::WNOHANG) };
        if self.status.is_some() || wait() <= 0 {
            return Ok(());
        }
        let status = ExitStatus::from_raw(status);
        self.status = status
            .code()
            .or(status.signal().map(|signal| 128 + signal))
            .map(|code| code as u8);
        let mut failure = [0; 2];
        if self.failure.read_exact(&mut failure).is_err() {
            return Ok(());
        }
        let program = self.command.words[0].to_string_lossy();
        let error = Errno::from_raw(failure[1].into());
        Err(match (failure[0], error) {
            (0, _) => {
                anyhow::anyhow!(
                    "cannot become that user: {}; --user needs CAP_SETUID and CAP_SETGID",
                    error.desc()
                )
            }
            (_, Errno::ENOENT) => not_found(&program),
            _ => with_status(126, format!("cannot run {program}: {}", error.desc())),
        })
    }

    /// Sends SIGTERM once. A child that was never released just exits.
    pub fn terminate(&mut self) {
        if self.opener.take().is_none()
            && self.status.is_none()
            && !std::mem::replace(&mut self.terminated, true)
        {
            let _ = kill(self.pid, Signal::SIGTERM);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_is_used_only_for_shell_syntax() {
        let words = |line| Command::from_line(line).unwrap().words;
        assert_eq!(
            words("sqlite3 :memory: \"select count(*); \""),
            ["sqlite3", ":memory:", "select count(*); "]
        );
        assert_eq!(words("perl -e 'print $x'"), ["perl", "-e", "print $x"]);
        for line in [
            "a | b",
            "a > f",
            "echo \"$HOME\"",
            "A=1 b",
            "ls *.c",
            "exit 3",
        ] {
            assert_eq!(words(line), ["/bin/sh", "-c", line]);
        }
        assert!(Command::from_line("echo 'open").is_err());
    }
}

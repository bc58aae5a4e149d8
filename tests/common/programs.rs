//! Programs from the distribution, and the work that they are given.

use super::*;

pub fn real_programs() -> [(&'static str, String); 4] {
    let sql = "create table t(a); with recursive c(i) as (select 1 union all select i + 1 from c where \
         i < 5000) insert into t select hex(i) from c; select count(distinct a) from t";
    let git = "cd $(mktemp -d) && git init -q && seq 2000 | split -l 20 && git add . && git -c \
         user.name=t -c user.email=t@example.com commit -qm t && git log -p | wc -l && rm -rf $PWD";
    [
        ("sqlite3", format!("/usr/bin/sqlite3 :memory: '{sql}'")),
        (
            "perl",
            "/usr/bin/perl -MPOSIX -MList::Util=sum -e '%h = map { $_ => [$_] } 1..20000; print \
             sum(keys %h)'"
                .into(),
        ),
        (
            "python3",
            "/usr/bin/python3 -c 'import sqlite3, ssl, ctypes, decimal, json; \
             json.dumps([str(decimal.Decimal(i)) * 300 for i in range(9999)])'"
                .into(),
        ),
        ("git", format!("env PATH=/usr/bin sh -c '{git}'")),
    ]
}

/// A copy of the system's Python that says it is 3.99.
pub fn unknown_python(dir: &tempfile::TempDir) -> String {
    use object::{Object, ObjectSection, ObjectSymbol};
    let mut bytes = std::fs::read("/usr/bin/python3").unwrap();
    let elf = object::File::parse(&*bytes).unwrap();
    let version = elf
        .dynamic_symbols()
        .find(|symbol| symbol.name() == Ok("Py_Version"))
        .unwrap();
    let section = elf
        .section_by_index(version.section_index().unwrap())
        .unwrap();
    let offset = version.address() - section.address() + section.file_range().unwrap().0;
    bytes[offset as usize + 2] = 99;
    let plain = path_in(dir, "plain");
    let program = path_in(dir, "python3.99");
    std::fs::write(&plain, bytes).unwrap();
    sh(&format!("install {plain} {program}")).ok();
    program
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

pub fn await_port(port: u16) {
    until("the server listens", || {
        std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
}

/// It answers every request with "fine".
pub struct Nginx {
    pub server: Running,
    pub port: u16,
    pub _dir: tempfile::TempDir,
}

impl Nginx {
    pub fn start(processes: &str) -> Self {
        Self::with_connections(processes, 512)
    }

    pub fn with_connections(processes: &str, connections: u32) -> Self {
        let dir = scratch();
        let port = free_port();
        let paths: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path tmp;"))
            .concat();
        let config = format!(
            "daemon off; {processes} pid pid; events {{ worker_connections {connections}; }} http \
             {{ access_log off; keepalive_requests 1000000; {paths} server {{ listen \
             127.0.0.1:{port}; return 200 fine; }} }}"
        );
        std::fs::write(path_in(&dir, "nginx.conf"), config).unwrap();
        let server = Running::start(&mut command(&format!(
            "nginx -p {} -c nginx.conf -e stderr",
            dir.path().display()
        )));
        await_port(port);
        Self {
            server,
            port,
            _dir: dir,
        }
    }
}

pub struct Redis {
    pub server: Running,
    pub port: u16,
}

impl Redis {
    pub fn start() -> Self {
        Self::with_malloc_conf("")
    }

    pub fn with_malloc_conf(options: &str) -> Self {
        let port = free_port();
        let line = format!("redis-server --bind 127.0.0.1 --port {port} --save ''");
        let server = Running::start(command(&line).env("MALLOC_CONF", options));
        await_port(port);
        Self { server, port }
    }

    pub fn benchmark(&self, options: &str) -> Running {
        Running::start(&mut command(&format!(
            "redis-benchmark -h 127.0.0.1 -p {} --csv {options}",
            self.port
        )))
    }

    /// Requests a second. redis-benchmark fails at the first error.
    pub fn load(&self, options: &str) -> f64 {
        self.benchmark(options)
            .finish()
            .ok()
            .stdout
            .lines()
            .nth(1)
            .unwrap()
            .split('"')
            .nth(3)
            .unwrap()
            .parse()
            .unwrap()
    }
}

/// A PostgreSQL server that listens only on a socket in its own folder.
pub struct Postgres {
    pub server: Running,
    dir: tempfile::TempDir,
}

impl Postgres {
    /// The server refuses to run as root. `dir` has its copy of the programs, if they are not
    /// installed.
    fn program(dir: &tempfile::TempDir, line: &str) -> Command {
        let mut versions = [dir.path(), Path::new("/")]
            .map(|root| root.join("usr/lib/postgresql"))
            .into_iter();
        let mut versions = versions
            .find_map(|folder| std::fs::read_dir(folder).ok())
            .expect("PostgreSQL is there");
        let programs = versions.next().unwrap().unwrap().path().join("bin");
        let owner = "setpriv --reuid 65534 --regid 65534 --clear-groups";
        let mut command = command(&format!("{owner} {}/{line}", programs.display()));
        command.env(
            "LD_LIBRARY_PATH",
            dir.path()
                .join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH)),
        );
        command.current_dir("/");
        command
    }

    pub fn start() -> Self {
        let dir = scratch();
        let data = path_in(&dir, "data");
        let socket = dir.path().display();
        // Other users may not be able to enter the build folder.
        let unpacked = Path::new(UNPACKED).join("root");
        if unpacked.join("usr/lib/postgresql").exists() {
            let copy = format!(
                "cp -a --parents usr/lib/postgresql usr/share/postgresql usr/lib/*-linux-gnu \
                 {socket}"
            );
            run(command("sh -c").arg(copy).current_dir(unpacked)).ok();
        }
        run(&mut Self::program(
            &dir,
            &format!("initdb --no-sync {data}"),
        ))
        .ok();
        let line = format!("postgres -D {data} -k {socket} -h '' -c fsync=off");
        let server = Running::start(&mut Self::program(&dir, &line));
        Self {
            server: server.wait_for("ready to accept"),
            dir,
        }
    }

    fn psql(&self, statements: &[&str]) -> Command {
        let mut command = Self::program(
            &self.dir,
            &format!("psql -At -h {} postgres", self.dir.path().display()),
        );
        command.args(statements.iter().flat_map(|statement| ["-c", statement]));
        command
    }

    pub fn query(&self, statement: &str) -> String {
        run(&mut self.psql(&[statement])).ok().stdout.trim().into()
    }

    /// A client that runs the statements, and then stays. `say` in their place writes "said" to its
    /// stderr.
    pub fn session(&self, statements: &[&str]) -> Running {
        let say = "do $$ begin raise notice 'said'; end $$";
        let all = statements
            .iter()
            .map(|&statement| if statement == "say" { say } else { statement });
        Running::start(&mut self.psql(&all.chain(["select pg_sleep(400)"]).collect::<Vec<_>>()))
    }

    /// The PID that serves the only session.
    pub fn backend(&self) -> String {
        self.query(
            "select pid from pg_stat_activity where backend_type = 'client backend' and pid <> \
             pg_backend_pid()",
        )
    }
}

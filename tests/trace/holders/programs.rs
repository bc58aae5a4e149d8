//! The holders of programs from the distribution, each made big, and of a core of each.

use super::*;
use std::io::{Read, Write};

fn of_pid(pid: u32) -> Value {
    let report = sh(&format!("mem-leak --explain -f json -p {pid}")).report();
    report.process(pid).clone()
}

fn bytes_of(holder: &Value) -> u64 {
    number(&holder["bytes"])
}

/// It must stand still by itself. Returns its largest holder.
#[track_caller]
fn largest_holder(pid: u32, least_bytes: u64) -> Value {
    let process = of_pid(pid);
    let holders = &process["holders"];
    let all = in_use(&process);
    assert!(all > least_bytes, "{process:#}");
    assert!(
        held(&process, "lost", "", "bytes") < all / 100,
        "{holders:#}"
    );
    assert!(
        number(&process["unplaced_bytes"]) < all / 100,
        "{process:#}"
    );

    let dir = scratch();
    sh(&format!("gcore -o {} {pid}", path_in(&dir, "core"))).ok();
    let core = path_in(&dir, &format!("core.{pid}"));
    let report = sh(&format!("mem-leak --explain -f json --core {core}")).report();
    let dumped = &report["processes"][0]["holders"];
    for holder in list(holders).iter().take(5) {
        let in_core = total(dumped, |it| it["name"] == holder["name"], "bytes");
        assert!(
            in_core.abs_diff(bytes_of(holder)) < all / 100,
            "{holder:#} in {dumped:#}"
        );
    }
    assert_eq!(holders[0]["kind"], "variable", "{holders:#}");
    holders[0].clone()
}

fn name_of(holder: &Value) -> &str {
    holder["name"].as_str().unwrap()
}

#[test]
fn redis_under_load_has_its_keys_in_server() {
    let redis = Redis::start();
    let pid = redis.server.pid();
    redis.load("-t set -n 300000 -r 1000000000 -d 100 -P 64");
    let load = redis.benchmark("-t set,get,lpush,lpop -r 1000 -n 150000");
    let process = of_pid(pid);
    load.finish().ok();
    let all = in_use(&process);
    assert!(
        held(&process, "variable", "server", "bytes") > all / 10 * 9,
        "{process:#}"
    );
    assert!(
        held(&process, "lost", "", "bytes") < all / 100,
        "{process:#}"
    );
    let info = sh(&format!(
        "redis-cli -h 127.0.0.1 -p {} info memory",
        redis.port
    ))
    .stdout;
    let used = info
        .lines()
        .find_map(|line| line.strip_prefix("used_memory:"));
    assert_near(all, used.unwrap().trim().parse().unwrap(), 5);
    assert_eq!(largest_holder(pid, 50 << 20)["name"], "server");
}

#[test]
fn perl_has_its_data_under_its_interpreter() {
    let script = r#"$h{$_} = "x" x 300 for 1..100000; print STDERR "full\n"; sleep 400"#;
    let perl = Running::start(command("/usr/bin/perl -e").arg(script)).wait_for("full");
    let holder = largest_holder(perl.pid(), 30 << 20);
    assert!(
        ["PL_", "perl+"]
            .iter()
            .any(|it| name_of(&holder).starts_with(it)),
        "{holder:#}"
    );
}

#[test]
fn sqlite_has_its_table_under_a_variable() {
    let table = "create table t as with recursive c(i) as (select 1 union all select i + 1 from c \
                 where i < 100000) select i, zeroblob(300) from c";
    let dir = scratch();
    let silent = path_in(&dir, "fifo");
    sh(&format!("mkfifo {silent}")).ok();
    let commands = [table, ".shell echo full >&2", &format!(".read {silent}")];
    let sqlite =
        Running::start(command("/usr/bin/sqlite3 :memory:").args(commands)).wait_for("full");
    let holder = largest_holder(sqlite.pid(), 25 << 20);
    assert!(
        bytes_of(&holder) > 25 << 20 && name_of(&holder).contains("sqlite3"),
        "{holder:#}"
    );
}

#[test]
fn nginx_has_its_connections_under_its_cycle() {
    let nginx = Nginx::with_connections("master_process off;", 100_000);
    let mut client = std::net::TcpStream::connect(("127.0.0.1", nginx.port)).unwrap();
    client.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    client.read_to_end(&mut Vec::new()).unwrap();
    let holder = largest_holder(nginx.server.pid(), 30 << 20);
    assert!(name_of(&holder).starts_with("ngx_"), "{holder:#}");
}

#[test]
fn a_postgresql_backend_has_its_plans_in_a_memory_context() {
    let postgres = Postgres::start();
    let plans = "do $$ begin for i in 1..5000 loop execute format('prepare p%s as select * from \
                 pg_class where oid = %s', i, i); end loop; end $$";
    let _session = postgres.session(&[plans, "say"]).wait_for("said");
    let holder = largest_holder(postgres.backend().parse().unwrap(), 50 << 20);
    assert!(bytes_of(&holder) > 25 << 20, "{holder:#}");
}

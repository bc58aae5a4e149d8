//! The debuginfod cache. gdb stands for elfutils' client, which it links.

use super::mock::*;
use crate::common::*;
use crate::names::assert_lines;
use std::path::Path;

fn gdb_has_lines(user: &User, server: &Mock) -> bool {
    let line = "gdb -nx -batch -iex 'set debuginfod enabled on' -ex 'info line leaf' @frames-by-id";
    run(&mut user.command(line, &server.url, &[]))
        .stdout
        .contains("frames.c")
}

#[test]
fn files_are_shared_with_elfutils_both_ways() {
    let working = Mock::start(FOUND);
    let empty = Mock::start(MISSING);
    let user = User::new();
    assert_lines(&user.trace(&working.url, &[]));
    assert!(gdb_has_lines(&user, &empty));

    let user = User::new();
    assert!(gdb_has_lines(&user, &working));
    assert_lines(&user.trace(&empty.url, &[]));
    assert_eq!(empty.requests().len(), 0);
}

#[test]
fn misses_are_shared_with_elfutils_both_ways_until_they_expire() {
    let working = Mock::start(FOUND);
    let empty = Mock::start(MISSING);
    let user = User::new();
    assert_unnamed(&user.trace(&empty.url, &[]));
    assert!(!gdb_has_lines(&user, &working));

    let user = User::new();
    assert!(!gdb_has_lines(&user, &empty));
    assert_unnamed(&user.trace(&working.url, &[]));
    assert_eq!(working.requests().len(), 0);

    std::fs::write(format!("{}/cache_miss_s", user.cache()), "0\n").unwrap();
    assert_lines(&user.trace(&working.url, &[]));
}

#[test]
fn the_cache_is_where_elfutils_has_it() {
    let user = User::new();
    let server = Mock::start(FOUND);
    let [xdg, old, chosen] =
        ["xdg", ".debuginfod_client_cache", "chosen"].map(|name| path_in(&user.home, name));
    let assert_cached_in = |dir: &str, variables: &[(&str, &str)]| {
        user.trace(&server.url, variables);
        assert!(std::fs::read(format!("{dir}/{BUILD_ID}/debuginfo")).unwrap() == debug_file());
    };
    user.trace("", &[]);
    assert_eq!(
        std::fs::read_dir(&user.home).unwrap().count(),
        0,
        "without servers there is no cache"
    );
    assert_cached_in(
        &format!("{xdg}/debuginfod_client"),
        &[("XDG_CACHE_HOME", &xdg)],
    );
    std::fs::create_dir(&old).unwrap();
    assert_cached_in(&old, &[("XDG_CACHE_HOME", &xdg)]);
    assert_cached_in(
        &chosen,
        &[("XDG_CACHE_HOME", &xdg), ("DEBUGINFOD_CACHE_PATH", &chosen)],
    );
}

#[test]
fn a_damaged_entry_is_replaced_and_unused_ones_are_removed() {
    let user = User::new();
    let path = |name: &str| format!("{}/{name}", user.cache());
    let [damaged, fresh, unused, foreign] = [
        &format!("{BUILD_ID}/debuginfo"),
        "01/debuginfo",
        "02/debuginfo",
        "02/notes",
    ]
    .map(path);
    for file in [&damaged, &fresh, &unused, &foreign] {
        sh(&format!("install -D @leaky {file}")).ok();
    }
    sh(&format!(
        "touch -d '8 days ago' {unused} {foreign} {}",
        path("cache_clean_interval_s")
    ))
    .ok();
    assert_lines(&user.trace(&Mock::start(FOUND).url, &[]));
    assert!(user.cached() == Some(debug_file()));
    assert_eq!(
        [fresh, unused, foreign].map(|file| Path::new(&file).exists()),
        [true, false, true]
    );
}

/// As under `sudo -E`, which runs the tool as root with the user's HOME.
#[test]
fn root_leaves_the_cache_of_another_user_alone() {
    let server = Mock::start(FOUND);
    for (change, cause) in [
        ("chown 65534", "belongs to another user"),
        ("chmod 777", "other users can write"),
    ] {
        let user = User::new();
        sh(&format!("{change} {}", user.home.path().display())).ok();
        let report = user.trace(&server.url, &[]);
        assert_lines(&report);
        assert_warns(&report, cause);
        assert_eq!(std::fs::read_dir(&user.home).unwrap().count(), 0);
    }

    let user = User::new();
    let elsewhere = User::new();
    std::os::unix::fs::symlink(elsewhere.home.path(), path_in(&user.home, ".cache")).unwrap();
    sh(&format!("chown -h 65534 {}", path_in(&user.home, ".cache"))).ok();
    assert_warns(&user.trace(&server.url, &[]), "belongs to another user");
    assert_eq!(std::fs::read_dir(&elsewhere.home).unwrap().count(), 0);
}

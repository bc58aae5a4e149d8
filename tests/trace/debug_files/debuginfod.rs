//! Asking servers, under the settings that elfutils' client has.

use super::mock::*;
use crate::common::*;
use crate::names::assert_lines;
use std::time::Duration;

const SILENT: Reply = |_| loop {
    std::thread::park();
};

const TRICKLE: Reply = |out| {
    write!(out, "HTTP/1.1 200 OK\r\n\r\n")?;
    loop {
        out.write_all(b"x")?;
        std::thread::sleep(Duration::from_millis(50));
    }
};

/// The file is refused with this warning, and leaves nothing in the cache.
#[track_caller]
fn assert_refused(reply: Reply, variables: &[(&str, &str)], warning: &str) {
    let user = User::new();
    let report = user.trace(&Mock::start(reply).url, variables);
    assert_unnamed(&report);
    assert_warns(&report, warning);
    let left = std::fs::read_dir(format!("{}/{BUILD_ID}", user.cache())).map_or(0, Iterator::count);
    assert_eq!(left, 0);
}

#[test]
fn one_working_server_is_enough() {
    let wrong_file: Reply = |out| reply(out, "200 OK", b"<html>Please log in</html>");
    let [silent, missing, wrong, working] = [SILENT, MISSING, wrong_file, FOUND].map(Mock::start);
    let bare = working.url.trim_start_matches("http://");
    let urls = format!(
        "{} {}\n{}/ gopher://127.0.0.1 {bare} {bare}/",
        silent.url, missing.url, wrong.url
    );
    let report = User::new().trace(&urls, &[("DEBUGINFOD_TIMEOUT", "0")]);
    assert_lines(&report);
    assert_warns(&report, "word 4 of DEBUGINFOD_URLS is ignored");
    assert_eq!(working.requests().len(), 1);
}

#[test]
fn a_timeout_of_zero_is_none() {
    let late = Mock::start(|out| {
        std::thread::sleep(Duration::from_millis(1500));
        FOUND(out)
    });
    for none in ["0", "-1", "9223372036854775807"] {
        assert_lines(&User::new().trace(&late.url, &[("DEBUGINFOD_TIMEOUT", none)]));
    }
    assert_warns(
        &User::new().trace(&late.url, &[("DEBUGINFOD_TIMEOUT", "1m")]),
        "a whole number of seconds",
    );
}

#[test]
fn slow_servers_are_given_up() {
    assert_refused(SILENT, &[("DEBUGINFOD_TIMEOUT", "1")], "no answer in time");
    assert_refused(
        TRICKLE,
        &[("DEBUGINFOD_TIMEOUT", "2")],
        "raise DEBUGINFOD_TIMEOUT",
    );
    assert_refused(
        SILENT,
        &[("DEBUGINFOD_TIMEOUT", "0"), ("DEBUGINFOD_MAXTIME", "1")],
        "no answer in time",
    );
    assert_refused(
        TRICKLE,
        &[("DEBUGINFOD_TIMEOUT", "0"), ("DEBUGINFOD_MAXTIME", "2")],
        "DEBUGINFOD_MAXTIME",
    );
}

#[test]
fn the_size_limit_holds_whatever_the_server_says() {
    let size = debug_file().len();
    let unannounced: Reply =
        |out| out.write_all(&[b"HTTP/1.1 200 OK\r\n\r\n".to_vec(), debug_file()].concat());
    for reply in [FOUND, unannounced, |out| {
        reply(out, "406 Not Acceptable", b"")
    }] {
        assert_refused(
            reply,
            &[("DEBUGINFOD_MAXSIZE", &(size - 1).to_string())],
            "raise DEBUGINFOD_MAXSIZE",
        );
    }
    let server = Mock::start(FOUND);
    assert_lines(&User::new().trace(&server.url, &[("DEBUGINFOD_MAXSIZE", &size.to_string())]));
    assert!(server.requests()[0].contains(&format!("x-debuginfod-maxsize: {size}")));
}

#[test]
fn a_wrong_answer_is_named_and_not_kept() {
    assert_refused(
        |out| reply(out, "200 OK", b"<html>Please log in</html>"),
        &[],
        "no debug file",
    );
    assert_refused(
        |out| reply(out, "200 OK", &std::fs::read(workload("leaky"))?),
        &[],
        "another build",
    );
    assert_refused(
        |out| write!(out, "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nshort"),
        &[],
        "broke off",
    );
    assert_refused(
        |out| reply(out, "401 Unauthorized", b""),
        &[],
        "401 Unauthorized",
    );
}

#[test]
fn headers_are_sent_and_secrets_stay_out_of_the_report() {
    let user = User::new();
    let server = Mock::start(|out| reply(out, "403 Forbidden", b""));
    let file = path_in(&user.home, "headers");
    std::fs::write(&file, "X-Team: one\r\n  \nhunter2\nX-Token:  a:b").unwrap();
    let report = user.trace(
        &server.url.replace("//", "//me:hunter2@"),
        &[("DEBUGINFOD_HEADERS_FILE", &file)],
    );
    for header in [
        "x-team: one",
        "x-token: a:b",
        "authorization: basic bwu6ahvudgvymg==",
    ] {
        assert!(
            server.requests()[0].lines().any(|line| line == header),
            "{:?}",
            server.requests()
        );
    }
    assert_warns(&report, "line 3 is ignored");
    assert!(
        report.warns("403") && !report.warns("hunter2"),
        "{}",
        report["warnings"]
    );
}

#[test]
fn a_directory_can_be_a_server() {
    let user = User::new();
    let dir = scratch();
    let file = path_in(&dir, &format!("my store/buildid/{BUILD_ID}/debuginfo"));
    sh(&format!(
        "install -D @debug/.build-id/ab/cdef0123456789.debug '{file}'"
    ))
    .ok();
    let report = user.trace(
        &format!(
            "file://{0}/empty file://{0}/my%20store",
            dir.path().display()
        ),
        &[],
    );
    assert_lines(&report);
    assert!(!report.warns("debuginfod"), "{}", report["warnings"]);
}

#[test]
fn a_file_whose_signature_was_wanted_stays_out_of_the_cache() {
    let user = User::new();
    let server = Mock::start(FOUND);
    let report = user.trace(&format!("ima:enforcing {} ima:ignore", server.url), &[]);
    assert_lines(&report);
    assert_warns(&report, "cannot check IMA signatures");
    assert_eq!(user.cached(), None);

    let report = user.trace(&format!("ima:enforcing ima:ignore {}", server.url), &[]);
    assert!(
        !report.warns("ima") && user.cached() == Some(debug_file()),
        "{}",
        report["warnings"]
    );
}

#[test]
fn the_systems_certificates_decide_whom_to_trust() {
    let dir = scratch();
    let (server, authority) = Mock::with_tls(&dir);
    let report = User::new().trace(&server.url, &[]);
    assert_unnamed(&report);
    assert_warns(&report, "UnknownIssuer");
    assert_lines(&User::new().trace(&server.url, &[("SSL_CERT_FILE", &authority)]));
    // Plain HTTP needs no certificates at all.
    assert_lines(&User::new().trace(&Mock::start(FOUND).url, &[("SSL_CERT_FILE", "/dev/null")]));
}

#[test]
fn a_proxy_serves_only_its_own_scheme() {
    let dir = scratch();
    let (secure, authority) = Mock::with_tls(&dir);
    let plain = Mock::start(FOUND);
    for (server, variable, no_proxy, proxy_is_asked) in [
        (&plain, "https_proxy", "", None),
        (&secure, "http_proxy", "", None),
        (&plain, "http_proxy", "127.0.0.1", None),
        (&plain, "http_proxy", "", Some("get http://127.0.0.1:")),
        (&plain, "all_proxy", "", Some("get http://127.0.0.1:")),
        (&secure, "https_proxy", "", Some("connect 127.0.0.1:")),
    ] {
        let proxy = Mock::start(MISSING);
        let variables = [
            (variable, &*proxy.url),
            ("no_proxy", no_proxy),
            ("SSL_CERT_FILE", &authority),
        ];
        let report = User::new().trace(&server.url, &variables);
        match proxy_is_asked {
            Some(start) => assert!(
                proxy.requests()[0].starts_with(start),
                "{:?}",
                proxy.requests()
            ),
            None => assert_lines(&report),
        }
    }
}

#[test]
fn a_saved_report_is_named_by_the_server() {
    let user = User::new();
    let server = Mock::start(FOUND);
    let saved = path_in(&user.home, "saved.json");
    sh(&format!("mem-leak -o {saved} -- @frames-by-id inlining")).ok();
    assert_lines(
        &run(&mut user.command(
            &format!("mem-leak -f json --input {saved}"),
            &server.url,
            &[],
        ))
        .report(),
    );
}

//! What a report comes to, outside a terminal: `-f summary`, and the top of pprof's table.

use super::*;

fn through_malloc() -> Value {
    let wrapped = [("malloc", 1), ("xmalloc", 2), ("load", 12), ("main", 30)];
    let direct = [
        ("operator new(unsigned long)", 1),
        ("parse", 7),
        ("main", 31),
    ];
    report_of(
        "mem-leak",
        vec![stack(3000, 3, &wrapped), stack(1000, 50, &direct)],
    )
}

#[test]
fn a_summary_is_plain_text_with_every_warning() {
    let mut report = through_malloc();
    report["host"] = "db7".into();
    report["warnings"] = (1..=30).map(|it| format!("number {it}")).collect();
    let text = render(&report, "-f summary");
    let words: Vec<Vec<&str>> = text
        .lines()
        .map(|it| it.split_whitespace().collect())
        .collect();
    assert_eq!(words[1].join(" "), "Total: 3.9 KiB in 53 blocks");
    assert_eq!(words[2].join(" "), "75.0% 2.9 KiB load app.c:12");
    assert_eq!(words[3].join(" "), "25.0% 1000 B parse app.c:7");
    assert_eq!(text.matches("\nwarning: number ").count(), 30);
    assert!(
        text.ends_with("Traced on db7.\n") && !text.contains('\x1b'),
        "{text}"
    );
}

#[test]
fn a_top_line_with_no_debug_information_gets_the_cure_for_its_kind() {
    for (module, caller, cure) in [
        ("/usr/sbin/app", "main", "-dbgsym"),
        ("/opt/app", "main", "build it with -g"),
        ("/opt/app", "std::rt::lang_start", "line-tables-only"),
    ] {
        let mut report = report_of("mem-leak", vec![stack(9, 1, &[("load", 1), (caller, 2)])]);
        assert!(!render(&report, "-f summary").contains("debug"));
        let frame = &mut report["stacks"][0]["frames"][0];
        frame["module"] = module.into();
        frame["file"] = Value::Null;
        frame["line"] = Value::Null;
        let text = render(&report, "-f summary").replace("\n  ", " ");
        assert!(
            text.contains("app has no debug information") && text.contains(cure),
            "{text}"
        );
    }
}

#[test]
fn pprof_ranks_the_programs_functions() {
    let dir = scratch();
    let profile = path_in(&dir, "heap.pb.gz");
    render(&through_malloc(), &format!("-o {profile}"));
    let top = sh(&format!(
        "go tool pprof -symbolize=none -top -unit=B {profile}"
    ))
    .ok()
    .stdout;
    let rows = top.lines().skip_while(|it| !it.contains("flat%")).skip(1);
    let ranked: Vec<String> = rows
        .map(|row| row.split_whitespace().collect::<Vec<_>>())
        .map(|words| format!("{} {}", words[0], words[5]))
        .collect();
    assert_eq!(ranked, ["3000B load", "1000B parse", "0 main"], "{top}");
}

#[test]
fn a_table_that_cannot_make_a_page_is_refused_with_its_cure() {
    let faults = br#"{"schema":1,"tool":"pfaults","mappings":[]}"#;
    with_files("pfaults --input {}", &[faults]).ok();
    with_files("pfaults --input {} {}", &[faults, faults]).fails(1, "--delta");
    with_files("mmfilepage --input {}", &[faults]).fails(1, "`pfaults --input`");
    with_files("pfaults --input {}", &[br#"{"address":"0x1"}"#]).fails(1, "--summary");
    with_files("pfaults --input {}", &[&faults[..30]]).fails(1, "cut short");
    with_files("pfaults --input {} -f csv", &[faults]).fails(2, "html");
}

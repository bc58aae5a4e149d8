//! Files whose names change during a trace.

use crate::common::*;

#[test]
fn a_file_is_under_its_latest_name_and_apart_from_the_one_that_took_its_place() {
    let dir = scratch();
    let folder = format!("{}/", dir.path().display());
    let mut target = Gated::start(&format!("@logs rotates {folder}"));
    let tools = ["json", "csv"].map(|format| {
        tracer(&format!(
            "mmfilepage --by-file -f {format} -p {}",
            target.pid()
        ))
    });
    target.advance();
    let [json, csv] = tools.map(Running::interrupt);
    let report = json.report();
    let mut rows = Vec::new();
    for row in list(&report["files"]) {
        let Some(name) = row["path"].as_str().unwrap().strip_prefix(&folder) else {
            continue;
        };
        rows.push((
            name,
            row["deleted"] == true,
            number(&row["cache_add"]),
            number(&row["cache_del"]),
        ));
    }
    let expected = [
        ("app.log.1", false, 100, 0),
        ("app.log", false, 40, 0),
        ("state", false, 17, 0),
        ("state", true, 13, 13),
        ("held.log", true, 11, 0),
        ("yesterday/inner.log", false, 9, 0),
        ("quiet.log.1", false, 7, 0),
        ("next.log", false, 5, 0),
        ("short.log", true, 3, 3),
        ("held.log", false, 2, 0),
    ];
    assert_eq!(rows, expected);
    assert!(
        csv.stdout
            .contains(&format!("\n{folder}held.log (deleted),11,0\n")),
        "{csv:?}"
    );
}

#[test]
fn a_fault_has_the_name_that_its_file_had_then() {
    let dir = scratch();
    let rows = attached(
        "pfaults --mapping -f json",
        &format!("@logs maps_renamed {}", dir.path().display()),
    )
    .ok();
    let [before, after] = ["before", "after"].map(|name| path_in(&dir, name));
    let mappings: Vec<_> = rows
        .reports()
        .iter()
        .map(|row| row["mapping"].as_str().unwrap().to_owned())
        .collect();
    let own: Vec<_> = mappings
        .iter()
        .filter(|path| [&before, &after].contains(path))
        .collect();
    assert_eq!(own, [&before, &after]);
}

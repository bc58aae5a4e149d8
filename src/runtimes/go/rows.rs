//! Names the stacks of `--explain`'s tables, and makes a row of each.

use super::author;
use super::goroutines::Group;
use super::table::Table;
use crate::model::{RuntimeRow, SourcePlace, Totals};
use crate::runtimes::Author;
use crate::text::file_name;
use foldhash::HashMap;

/// Remembers the calls at each address.
pub struct Places<'a> {
    table: &'a Table<'a>,
    known: HashMap<u64, Vec<SourcePlace>>,
}

impl<'a> Places<'a> {
    pub fn new(table: &'a Table<'a>) -> Self {
        Self {
            table,
            known: HashMap::default(),
        }
    }

    fn at(&mut self, address: u64) -> &[SourcePlace] {
        self.known.entry(address).or_insert_with(|| {
            let places = self.table.places_at(address).into_iter();
            places
                .map(|place| SourcePlace {
                    function: place.function.unwrap_or_else(|| "[unknown]".into()),
                    file: place.file,
                    line: place.line,
                })
                .collect()
        })
    }

    fn of_stack(&mut self, calls: &[u64]) -> Vec<SourcePlace> {
        let mut frames = Vec::new();
        for &call in calls {
            frames.extend_from_slice(self.at(call));
        }
        frames
    }
}

fn author_of(place: &SourcePlace) -> Option<Author> {
    author::of(&place.function, place.file.as_deref()?)
}

/// The index of the innermost frame of the application, or else of a library, or else of any
/// but the allocator.
fn own_index(frames: &[SourcePlace]) -> usize {
    let of = |author| frames.iter().position(|it| author_of(it) == Some(author));
    let is_allocators =
        |it: &SourcePlace| it.file.as_ref().is_some_and(|it| it.contains("/malloc"));
    of(Author::Application)
        .or(of(Author::Library))
        .or(frames.iter().position(|it| !is_allocators(it)))
        .unwrap_or(0)
}

/// The function in whose name a row's bytes are.
pub fn own_function(row: &RuntimeRow) -> &str {
    row.name.rsplit_once(" (").map_or(&row.name, |it| it.0)
}

fn describe(place: &SourcePlace) -> String {
    // The rest of a package's path is in the row's frames.
    let end_of_path = place
        .function
        .find(['(', '['])
        .unwrap_or(place.function.len());
    let start = place.function[..end_of_path]
        .rfind('/')
        .map_or(0, |it| it + 1);
    let function = &place.function[start..];
    match (&place.file, place.line) {
        (Some(file), Some(line)) => format!("{function} ({}:{line})", file_name(file)),
        _ => function.into(),
    }
}

/// Rows that are alike in all but their figures become one.
fn merged(rows: impl Iterator<Item = RuntimeRow>) -> Vec<RuntimeRow> {
    let mut totals = HashMap::<_, Totals>::default();
    for row in rows {
        let key = (row.name, row.details, row.frames);
        *totals.entry(key).or_default() += Totals::new(row.bytes, row.count);
    }
    let row = |((name, details, frames), totals): (_, Totals)| RuntimeRow {
        name,
        bytes: totals.bytes,
        count: totals.count,
        details,
        frames,
    };
    let mut rows: Vec<_> = totals.into_iter().map(row).collect();
    rows.sort_by(|one, other| {
        let by_size = other.bytes.cmp(&one.bytes);
        by_size.then_with(|| (&one.name, &one.details).cmp(&(&other.name, &other.details)))
    });
    rows
}

pub fn of_allocations(
    stacks: impl Iterator<Item = (Vec<u64>, Totals)>,
    places: &mut Places<'_>,
) -> Vec<RuntimeRow> {
    merged(stacks.map(|(calls, totals)| {
        let frames = places.of_stack(&calls);
        let own = own_index(&frames);
        let mut details = Vec::new();
        if let Some(callee) = own.checked_sub(1).map(|it| &frames[it])
            && author_of(callee).is_some()
        {
            details.push(format!("through {}", describe(callee)));
        }
        let caller = frames.get(own + 1).filter(|it| author_of(it).is_some());
        details.extend(caller.map(|it| format!("called by {}", describe(it))));
        RuntimeRow {
            name: frames.get(own).map_or("[unknown]".into(), describe),
            bytes: totals.bytes,
            count: totals.count,
            details,
            frames,
        }
    }))
}

/// A row's last frame is the `go` statement.
pub fn of_goroutines(groups: HashMap<Group, Totals>, places: &mut Places<'_>) -> Vec<RuntimeRow> {
    merged(groups.into_iter().map(|(group, totals)| {
        let mut frames = places.of_stack(&group.calls);
        let has_author = frames.iter().any(|it| author_of(it).is_some());
        // One of the runtime's own is known by the function that it runs.
        let own = if has_author {
            own_index(&frames)
        } else {
            let last = frames
                .iter()
                .rposition(|it| !it.function.contains(".gowrap"));
            last.unwrap_or(0)
        };
        let name = frames.get(own).map_or("[running]".into(), describe);
        let mut details = Vec::new();
        if let Some(callee) = own.checked_sub(1).filter(|_| group.is_waiting) {
            details.push(format!("waiting in {}", frames[callee].function));
        }
        // The first goroutine was started by assembly.
        let starter = places.at(group.started_at).first();
        if let Some(starter) =
            starter.filter(|it| it.file.as_ref().is_some_and(|it| it.ends_with(".go")))
        {
            details.push(format!("started by {}", describe(starter)));
            frames.push(starter.clone());
        }
        RuntimeRow {
            name,
            bytes: totals.bytes,
            count: totals.count,
            details,
            frames,
        }
    }))
}

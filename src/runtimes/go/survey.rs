//! What `--explain` says of a Go process.

use super::blocks::Blocks;
use super::build::Build;
use super::profile::Profile;
use super::rows::{self, Places};
use super::spans::Arenas;
use super::variables::Variables;
use super::{goroutines, table::Table};
use crate::image::{Memory, PageStates};
use crate::model::{PartKind, RuntimeTable, Totals, Weight};
use crate::runtimes::{Area, HeapProfile, Subject, Survey, is_our_interval};
use crate::text::{counted, human_bytes};
use anyhow::{Context, Result, anyhow, ensure};

pub const HEAP: &str = "go";
pub const STACKS: &str = "go's goroutines";
pub const ALLOCATIONS: &str = "allocations";
pub const GOROUTINES: &str = "goroutines";

/// It reads nothing that is in swap, which would bring that back in.
struct Resident {
    memory: Box<dyn Memory>,
    pages: Box<dyn PageStates>,
}

impl Memory for Resident {
    /// No read here crosses a page.
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        let page = address - address % procfs::page_size();
        let pages = self.pages.pages(page, 1).unwrap_or_default();
        if pages.iter().any(|page| page.is_swapped()) {
            return 0;
        }
        self.memory.read_some(address, bytes)
    }
}

pub fn survey(subject: &Subject<'_>, survey: &mut Survey) -> Result<()> {
    let build: &Build = subject.build.downcast_ref().context("it is not Go")?;
    survey.version.clone_from(&build.version);
    let layout = build.layout.as_ref();
    let layout = layout.map_err(|cause| anyhow!("{cause}, so its heap is not told apart"))?;
    if layout.is_plugin {
        return Ok(());
    }
    let memory = Resident {
        memory: subject.process.memory()?,
        pages: subject.process.page_states()?,
    };
    ensure!(
        layout.is_loaded(&memory, subject.bias),
        "Go's data is out of reach, so its heap is not told apart"
    );
    let table = layout.table(subject.image);
    let variables = Variables::new(&table, layout, subject.image, subject.bias);
    let mut places = Places::new(&table);

    let areas = add_areas(subject, &memory, &variables, table.module.release, survey);
    let profile = Profile::find(&variables, layout, subject.bias);
    let allocations = profile.and_then(|it| allocations(&it, &memory, subject, &mut places));
    let allocations = allocations.map(|table| survey.tables.extend(table));
    let goroutines = add_goroutines(subject, &memory, &table, &variables, &mut places, survey);
    let failures = [
        areas.context("Go's heap cannot be divided up"),
        allocations.context("Go's profile cannot be read"),
        goroutines.context("the goroutines cannot be listed"),
    ];
    for error in failures.into_iter().filter_map(Result::err) {
        survey.warnings.push(format!("{error:#}"));
    }
    Ok(())
}

fn add_areas(
    subject: &Subject<'_>,
    memory: &dyn Memory,
    variables: &Variables<'_>,
    release: u32,
    survey: &mut Survey,
) -> Result<()> {
    let memory = Blocks::of(memory);
    let arenas = Arenas::read(&memory, variables, subject.mappings)?;
    let mut heap = Area::new(PartKind::RuntimeHeap, HEAP, arenas.memory());
    let spans = arenas.spans(&memory, variables, release, subject.memory);
    let result = spans.map(|spans| {
        heap.used_bytes = Some(spans.object_bytes);
        survey
            .areas
            .push(Area::new(PartKind::Stacks, STACKS, spans.stacks));
    });
    survey.areas.push(heap);
    result
}

/// None if the profile is off. It may still have the samples of an earlier trace then.
fn allocations(
    profile: &Profile,
    memory: &dyn Memory,
    subject: &Subject<'_>,
    places: &mut Places<'_>,
) -> Result<Option<RuntimeTable>> {
    let interval = Blocks::of(memory).word(profile.interval_address());
    let interval = interval.context("its rate is out of reach")?;
    if interval == 0 || interval > i64::MAX as u64 {
        return Ok(None);
    }
    let (progress, mut sites) = profile.read(memory)?;
    let mut unjudged = 0u64;
    let mut totals = Vec::new();
    sites.retain(|site| {
        let weight = Weight::of_runtime(site.size, interval);
        let bytes = |count: u64| weight.bytes(site.size).saturating_mul(count);
        let counts = site.counts;
        let (live, waiting) = if progress.collections > (!progress.is_settled).into() {
            let live = counts.judged.saturating_sub(counts.freed);
            (live, counts.sampled - counts.judged)
        } else {
            (0, counts.sampled)
        };
        unjudged = unjudged.saturating_add(bytes(waiting));
        let count = (weight.count() * live as f64).round() as u64;
        totals.extend((live > 0).then(|| Totals::new(bytes(live), count)));
        live > 0
    });
    let ids: Vec<u64> = sites.iter().map(|site| site.id).collect();
    let stacks = profile.stacks(memory, subject.image, &ids).into_iter();
    let call_of = |address: &u64| address.wrapping_sub(subject.bias).wrapping_sub(1);
    let stacks = stacks.map(|stack| stack.returns.iter().map(call_of).collect());
    let since = if is_our_interval(interval) {
        ", but only those allocated while a trace had its profile on"
    } else {
        ""
    };
    Ok(Some(RuntimeTable {
        name: ALLOCATIONS.into(),
        title: format!(
            "Go's objects at its last collection, by its own samples{since} ({} has come since)",
            human_bytes(unjudged)
        ),
        is_drawn: true,
        rows: rows::of_allocations(stacks.zip(totals), places),
    }))
}

fn add_goroutines(
    subject: &Subject<'_>,
    memory: &dyn Memory,
    table: &Table<'_>,
    variables: &Variables<'_>,
    places: &mut Places<'_>,
    survey: &mut Survey,
) -> Result<()> {
    let memory = Blocks::of(memory);
    let (groups, unread) = goroutines::read(&memory, table, variables, subject.bias)?;
    if unread > 0 {
        survey.warnings.push(format!(
            "{} could not be read, and may be in swap",
            counted(unread, "goroutine")
        ));
    }
    survey.tables.push(RuntimeTable {
        name: GOROUTINES.into(),
        title: "Goroutines, with the size of their stacks".into(),
        is_drawn: true,
        rows: rows::of_goroutines(groups, places),
    });
    Ok(())
}

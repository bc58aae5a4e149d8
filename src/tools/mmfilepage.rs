//! mmfilepage: pages and page cache, by process and by file.

use super::mounts::Mounts;
use super::page_table::{COLUMNS, FileRow, PageTable, ProcessRow};
use crate::bpf::types::{change, column, file_pages, process};
use crate::bpf::{Kernel, Map, Record, Setup, Skeleton};
use crate::format::Format;
use crate::notes::Notes;
use crate::run::{Finished, View};
use crate::session::{Collector, Context, Holding, Needs, Summary};
use crate::text::from_c_string;
use anyhow::Result;
use foldhash::HashMap;
use std::time::Duration;

const UNMAP_HOOKS: [(&str, &str); 3] = [
    ("on_unmap_pages", "folio_remove_rmap_ptes"),
    ("on_unmap_huge", "folio_remove_rmap_pmd"),
    ("on_unmap_page", "page_remove_rmap"),
];

#[derive(Clone)]
pub struct Options {
    pub format: Format,
    pub events: bool,
    pub wide: bool,
    pub by_file: bool,
    /// The selection, unless it is of all processes or is by number.
    pub subset: Option<String>,
    pub notes: Notes,
}

impl Options {
    pub fn needs(&self, kernel: &Kernel) -> Needs {
        let mut setup = Setup::new(Skeleton::Mmfilepage);
        setup.settings.events_as_one = self.events.into();
        setup.settings.by_file = self.by_file.into();
        if self.wide {
            let unmaps = UNMAP_HOOKS.iter().filter(|(_, function)| kernel.allows_fentry(function));
            setup.optional.extend(unmaps.map(|hook| hook.0));
            // Before 6.2 the tracepoint has a third argument, and misses most changes.
            if setup.optional.is_empty() && kernel.tracepoint("rss_stat") == Some(2) {
                setup.optional.push("on_rss_change");
            }
            setup.optional.extend(["on_user_fault", "on_kernel_fault", "on_fault"]);
        }
        Needs { setup, holding: Holding::Never }
    }
}

pub struct Mmfilepage {
    processes: Map<u32, process>,
    file_pages: Map<u32, file_pages>,
    live: Vec<process>,
    /// By serial number.
    reaped: HashMap<u32, process>,
    most_reaped: usize,
    paths: HashMap<u32, String>,
    mounts: Mounts,
    /// Which columns this kernel can fill.
    supplied: [bool; COLUMNS.len()],
}

impl Mmfilepage {
    pub fn new(context: &Context, options: &Options) -> Result<Self> {
        let has = |name: &str| context.program.program(name).is_ok();
        let sees_unmaps = has("on_unmap_pages") || has("on_unmap_page");
        let mut supplied = [true; COLUMNS.len()];
        supplied[column::COLUMN_FILE_COW.0 as usize] = sees_unmaps || has("on_rss_change");
        supplied[column::COLUMN_KERNEL_UNMAP.0 as usize..].fill(sees_unmaps);
        if options.wide && !sees_unmaps {
            context.notes.say("this kernel allows no fentry, which the unmap columns need");
        }
        Ok(Self {
            processes: context.program.map("processes")?,
            file_pages: context.program.map("file_pages")?,
            live: Vec::new(),
            reaped: HashMap::default(),
            most_reaped: context.limits.stack_bytes() / 256,
            paths: HashMap::default(),
            mounts: Mounts::default(),
            supplied,
        })
    }

    fn keep(&mut self, process: process) {
        if self.reaped.len() < self.most_reaped {
            self.reaped.insert(process.serial, process);
            return;
        }
        let other =
            self.reaped.entry(0).or_insert(process { comm: *b"[other]\0\0\0\0\0\0\0\0\0", ..Default::default() });
        other.columns.iter_mut().zip(process.columns).for_each(|(total, pages)| *total += pages);
    }

    fn table(&self, options: &Options) -> Result<PageTable> {
        let live = self.live.iter().copied().filter(|it| !self.reaped.contains_key(&it.serial));
        let counted =
            live.chain(self.reaped.values().copied()).filter(|process| process.columns.iter().any(|&pages| pages > 0));
        let width = if options.wide { COLUMNS.len() } else { column::COLUMN_FILE_FAULT.0 as usize };
        let row = |process: process| ProcessRow {
            pid: process.pid,
            comm: from_c_string(&process.comm),
            columns: process
                .columns
                .into_iter()
                .zip(self.supplied)
                .take(width)
                .map(|(pages, known)| known.then_some(pages))
                .collect(),
        };
        let mut processes: Vec<ProcessRow> = counted.map(row).collect();
        processes.sort_by(|a, b| b.columns.cmp(&a.columns).then(a.pid.cmp(&b.pid)));

        let mut by_path = HashMap::<&str, (u64, u64)>::default();
        for (id, pages) in self.file_pages.entries()? {
            let total = by_path.entry(self.paths.get(&id).map_or("[unknown]", String::as_str)).or_default();
            *total = (total.0 + pages.added, total.1 + pages.deleted);
        }
        let files = by_path.into_iter().map(|(path, (cache_add, cache_del))| FileRow {
            path: path.into(),
            cache_add,
            cache_del,
        });
        let mut files: Vec<FileRow> = files.collect();
        files.sort_by(|a, b| (b.cache_add, b.cache_del, &a.path).cmp(&(a.cache_add, a.cache_del, &b.path)));
        Ok(PageTable { width, processes, files: options.by_file.then_some(files) })
    }
}

impl Collector for Mmfilepage {
    fn record(&mut self, record: Record<'_>, _at: Duration) {
        match record {
            Record::Process(notice) if change(notice.change) == change::CHANGE_REAPED => {
                Some(notice.process)
                    .into_iter()
                    .filter(|it| it.columns.iter().any(|&pages| pages > 0))
                    .for_each(|it| self.keep(it));
            }
            Record::File(file) => drop(self.paths.insert(file.id, self.mounts.path_of(&file))),
            _ => {}
        }
    }

    fn read_maps(&mut self) -> Result<()> {
        self.live = self.processes.entries()?.into_iter().map(|(_, process)| process).collect();
        Ok(())
    }

    fn describe(&self, _certain: bool) -> Result<String> {
        Ok("pages and the page cache".into())
    }
}

impl View<Mmfilepage> for Options {
    fn header(&self, pids: &[i32]) -> String {
        if self.format != Format::Text {
            return String::new();
        }
        let pids = pids.iter().map(i32::to_string).collect::<Vec<_>>().join(",");
        let mode =
            if pids.is_empty() { "mode - All Pids".into() } else { format!("mode Specific Pid, traced pid: {pids}") };
        let subset = self.subset.as_ref().map(|subset| format!("# only {}\n", crate::text::printable(subset)));
        format!("Starting data collection\n{mode}\n{}\n", subset.unwrap_or_default())
    }

    fn report<'a>(&'a self, collector: &'a mut Mmfilepage, summary: Summary, last: bool) -> Result<Finished<'a>> {
        let table = collector.table(self)?;
        if table.processes.is_empty() {
            self.notes
                .print_warning(&summary.why_empty("no page was allocated, freed or cached; the target may be idle"));
        }
        Ok(Finished { render: Box::new(move |out| Ok(table.write(self, &summary, last, out)?)), verdict: Ok(()) })
    }
}

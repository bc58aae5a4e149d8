//! pfaults: a row for each page fault, or their summary.

use super::fault_rows::FaultRows;
use super::fault_summary::FaultSummary;
use crate::bpf::types::{fault_record, file_id};
use crate::bpf::{Record, Setup, Skeleton};
use crate::format::Format;
use crate::notes::Notes;
use crate::run::{Finished, View};
use crate::session::{Collector, Holding, Needs, Summary};
use crate::text::{from_bytes, from_c_string};
use anyhow::Result;
use foldhash::HashMap;
use std::time::Duration;

#[derive(Clone)]
pub struct Options {
    pub format: Format,
    pub major: bool,
    pub slower: Duration,
    pub mapping: bool,
    pub summary: bool,
    pub notes: Notes,
}

impl Options {
    pub fn needs(&self) -> Needs {
        let mut setup = Setup::new(Skeleton::Pfaults);
        setup.optional.extend(["on_user_fault", "on_kernel_fault", "on_minor", "on_major"]);
        setup.settings.major_only = self.major.into();
        setup.settings.slower_ns = self.slower.as_nanos().try_into().unwrap_or(u64::MAX);
        setup.settings.mappings = (self.mapping || self.summary).into();
        Needs { setup, holding: Holding::Never }
    }
}

pub struct Pfaults {
    options: Options,
    paths: HashMap<u32, String>,
    rows: FaultRows,
    summary: FaultSummary,
    seen_any: bool,
}

impl Pfaults {
    pub fn new(options: &Options) -> Self {
        use file_id as Id;
        let names = [
            (Id::FILE_NONE, "[anon]"),
            (Id::FILE_VDSO, "[vdso]"),
            (Id::FILE_HEAP, "[heap]"),
            (Id::FILE_STACK, "[stack]"),
        ];
        let paths = names.into_iter().map(|(id, name)| (id.0, name.into())).collect();
        Self {
            options: options.clone(),
            paths,
            rows: FaultRows::default(),
            summary: FaultSummary::default(),
            seen_any: false,
        }
    }

    fn add(&mut self, fault: &fault_record) {
        let path = || self.paths.get(&fault.file).map_or("[unknown]", String::as_str);
        self.seen_any = true;
        if self.options.summary {
            self.summary.add(fault, from_c_string(&fault.comm), path());
        } else {
            self.rows.add(self.options.format, fault, self.options.mapping.then(path));
        }
    }
}

impl Collector for Pfaults {
    fn record(&mut self, record: Record<'_>, _at: Duration) {
        match record {
            Record::Fault(fault) => self.add(&fault),
            Record::File(file) => drop(self.paths.insert(file.id, from_bytes(&file.path_in_root()))),
            _ => {}
        }
    }

    fn begin(&mut self, monotonic: Duration) {
        self.rows.started_ns = monotonic.as_nanos() as u64;
    }

    fn describe(&self, _certain: bool) -> Result<String> {
        Ok(if self.options.major { "major page faults" } else { "page faults" }.into())
    }
}

impl View<Pfaults> for Options {
    fn header(&self, _pids: &[i32]) -> String {
        if self.format != Format::Csv || self.summary {
            return String::new();
        }
        format!(
            "time_us,pid,address,access,type,elapsed_us,tid,comm{}\n",
            if self.mapping { ",mapping,offset" } else { "" }
        )
    }

    fn rows(&self, collector: &mut Pfaults) -> Vec<u8> {
        std::mem::take(&mut collector.rows.bytes)
    }

    fn report<'a>(&'a self, collector: &'a mut Pfaults, summary: Summary, last: bool) -> Result<Finished<'a>> {
        if last && !collector.seen_any {
            self.notes.print_warning(&summary.why_empty("no page fault passed the filters; an idle process has none"));
        }
        Ok(Finished {
            render: Box::new(move |out| Ok(collector.summary.write(self.format, &summary, out)?)),
            verdict: Ok(()),
        })
    }
}

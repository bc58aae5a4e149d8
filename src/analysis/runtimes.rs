//! Asks each runtime that a process has about its own memory.

use super::heaps::Heaps;
use super::holders::Modules;
use crate::image::ProcessImage;
use crate::model::{Holder, PartKind, RuntimeUsage};
use crate::runtimes::{self, Area, MallocHeap, Subject, Survey};
use std::sync::Arc;

#[derive(Default)]
pub struct Surveys {
    pub runtimes: Vec<RuntimeUsage>,
    pub areas: Vec<Area>,
    pub holders: Vec<Holder>,
    pub held_blocks: Vec<u64>,
    pub warnings: Vec<String>,
}

impl Surveys {
    pub fn of(
        process: &dyn ProcessImage,
        modules: &Modules,
        heaps: &mut Heaps,
        is_running: bool,
        memory: u64,
    ) -> Self {
        let mut all = Self::default();
        for (_, module) in modules.iter() {
            let Some(image) = &module.object.image else {
                continue;
            };
            let Some(build) = runtimes::recognise(image) else {
                continue;
            };
            heaps.sort();
            let malloc = heaps.split().map(|(_, census)| MallocHeap {
                blocks: &census.list,
                resident: &census.resident,
                memory: &census.split.memory,
            });
            let subject = Subject {
                process,
                mappings: &heaps.mappings,
                image,
                file_name: &module.name,
                bias: module.bias,
                build: &*build.details,
                is_running,
                memory,
                malloc: &malloc.collect::<Vec<_>>(),
            };
            all.add(build.name, runtimes::survey(build.name, &subject));
        }
        // The first has what several claim.
        for area in all
            .areas
            .iter()
            .rev()
            .filter(|it| it.kind == PartKind::RuntimeHeap)
        {
            let name: Arc<str> = format!("runtime's heap ({})", area.name).into();
            let ranges = area.memory.iter();
            heaps
                .of_runtimes
                .extend(ranges.map(|range| (range.clone(), name.clone())));
        }
        all
    }

    fn add(&mut self, name: &str, survey: Survey) {
        self.runtimes.push(RuntimeUsage {
            name: name.into(),
            version: survey.version,
            heap_used_bytes: survey.heap_used_bytes,
            tables: survey.tables,
        });
        self.areas.extend(survey.areas);
        self.holders.extend(survey.holders);
        self.held_blocks.extend(survey.held_blocks);
        self.warnings.extend(survey.warnings);
    }
}

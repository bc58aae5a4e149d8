//! Asks each runtime that a process has about its own memory.

use super::heaps::Heaps;
use super::holders::Modules;
use crate::image::ProcessImage;
use crate::model::RuntimeUsage;
use crate::runtimes::{self, Area, Subject, Survey};

#[derive(Default)]
pub struct Surveys {
    pub runtimes: Vec<RuntimeUsage>,
    pub areas: Vec<Area>,
    pub warnings: Vec<String>,
}

impl Surveys {
    pub fn of(
        process: &dyn ProcessImage,
        modules: &Modules,
        heaps: &Heaps,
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
            let subject = Subject {
                process,
                mappings: &heaps.mappings,
                image,
                file_name: &module.name,
                bias: module.bias,
                build: &*build.details,
                is_running,
                memory,
            };
            all.add(build.name, runtimes::survey(build.name, &subject));
        }
        all
    }

    fn add(&mut self, name: &str, survey: Survey) {
        self.runtimes.push(RuntimeUsage {
            name: name.into(),
            version: survey.version,
            tables: survey.tables,
        });
        self.areas.extend(survey.areas);
        self.warnings.extend(survey.warnings);
    }
}

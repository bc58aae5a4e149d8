//! Asks the slab allocator which objects are free. `bpf/slab_audit.h` says how.

use super::map::Map;
use super::types::{kernel_memory_limit, slab_audit, slab_question, slab_topic};
use super::{Hook, Program};
use crate::model::{SlabCensus, SlabPage};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeSet;
use std::rc::Rc;

pub struct Slabs {
    program: Rc<Program>,
    audits: Map<u32, slab_audit>,
    cpus: u32,
    nodes: Vec<u32>,
}

/// A kernel without NUMA lists none, and has one.
fn numa_nodes() -> Vec<u32> {
    let entries = std::fs::read_dir("/sys/devices/system/node");
    let names = entries.into_iter().flatten().flatten();
    let numbers =
        names.filter_map(|it| it.file_name().to_str()?.strip_prefix("node")?.parse().ok());
    let nodes: BTreeSet<u32> = numbers.chain([0]).collect();
    nodes.into_iter().collect()
}

fn question(topic: slab_topic, subject: u64, index: u32) -> slab_question {
    slab_question {
        subject,
        topic: topic.0,
        index,
        ..Default::default()
    }
}

impl Slabs {
    /// None if this kernel's records cannot be read. Call it before tracing begins, since pages get
    /// their true addresses only from here on.
    pub fn find(program: &Rc<Program>) -> Result<Option<Self>> {
        // To open a folder takes an object from a cache, which shows BPF where to begin.
        let nodes = numa_nodes();
        for &node in &nodes {
            if program.run(Hook::FindPageOrigin.name(), &[node.into()], None)? != 0 {
                return Ok(Some(Self {
                    program: program.clone(),
                    audits: program.map("slab_audits")?,
                    cpus: libbpf_rs::num_possible_cpus()? as u32,
                    nodes,
                }));
            }
        }
        Ok(None)
    }

    /// `pages` are addresses, in order.
    pub fn census(&self, pages: &[u64]) -> Result<SlabCensus> {
        let mut census = SlabCensus::default();
        let mut caches = BTreeSet::new();
        let of_pages = pages
            .iter()
            .map(|&page| question(slab_topic::TOPIC_PAGE, page, 0));
        for answer in self.ask(of_pages.collect(), &mut census)? {
            if answer.is_no_slab != 0 {
                census.pages.insert(answer.subject, SlabPage::NoSlab);
            } else if answer.stride != 0 {
                let first = answer.first_object;
                let stride = answer.stride.into();
                census
                    .pages
                    .insert(answer.subject, SlabPage::Objects { first, stride });
                caches.insert(answer.cache);
            }
        }
        let mut of_caches = Vec::new();
        for cache in caches {
            of_caches.extend((0..self.cpus).map(|cpu| question(slab_topic::TOPIC_CPU, cache, cpu)));
            of_caches.extend(
                self.nodes
                    .iter()
                    .map(|&node| question(slab_topic::TOPIC_NODE, cache, node)),
            );
        }
        self.ask(of_caches, &mut census)?;
        Ok(census)
    }

    /// Returns the questions with their answers, and adds the free objects that were found.
    fn ask(
        &self,
        mut questions: Vec<slab_question>,
        census: &mut SlabCensus,
    ) -> Result<Vec<slab_question>> {
        let mut open = &mut questions[..];
        while !open.is_empty() {
            let asked = open
                .len()
                .min(kernel_memory_limit::MOST_QUESTIONS.0 as usize);
            let mut audit = slab_audit {
                asked: asked as u32,
                ..Default::default()
            };
            audit.questions[..asked].copy_from_slice(&open[..asked]);
            self.audits.set(&0, &audit)?;
            self.program.run(Hook::AuditSlabs.name(), &[], None)?;
            audit = self.audits.get(&0).context("cannot read the answers")?;
            let answered = asked.min(audit.answered as usize);
            ensure!(answered > 0, "no question was answered");
            open[..answered].copy_from_slice(&audit.questions[..answered]);
            open = &mut open[answered..];
            let found = audit.free_objects.iter().take(audit.found as usize);
            census.free_objects.extend(found);
        }
        Ok(questions)
    }
}

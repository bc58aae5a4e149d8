//! Tells BPF where each process's interpreter keeps its frames, and gathers the frames that come
//! back.

use super::names::PythonCode;
use super::records::{self, PythonRecord, Sent};
use super::threads::Threads;
use super::{Build, NAME};
use crate::bpf::{Program, StackHead};
use crate::log::Log;
use crate::model::{InterpretedFrame, RuntimeInUse, SpaceId};
use crate::runtimes::{FrameReader, Launch, Loaded, Watcher};
use crate::text::from_bytes;
use anyhow::Result;
use foldhash::HashMap;
use std::rc::Rc;
use std::sync::Arc;

/// The one whose frames are read in a process.
#[derive(Clone, Copy)]
struct Interpreter {
    minor: u8,
    /// Whether it is in the process's executable.
    is_program: bool,
}

pub struct PythonWatcher {
    interpreters: HashMap<SpaceId, Interpreter>,
    /// By thread: what has come of the stack that is on its way.
    records: HashMap<u32, Vec<PythonRecord>>,
    code: PythonCode,
    new_readers: Vec<(SpaceId, Arc<dyn FrameReader>)>,
    program: Rc<Program>,
    log: Log,
}

impl PythonWatcher {
    pub fn new(program: Rc<Program>, log: Log) -> Self {
        Self {
            interpreters: HashMap::default(),
            records: HashMap::default(),
            code: PythonCode::default(),
            new_readers: Vec::new(),
            program,
            log,
        }
    }
}

fn uses_pools(launch: &Launch) -> bool {
    // After one of these letters comes its value.
    let flags = launch
        .arguments
        .iter()
        .skip(1)
        .map_while(|it| it.strip_prefix('-')?.split(['c', 'm', 'W', 'X']).next());
    let ignores_environment = flags.collect::<String>().contains(['E', 'I']);
    ignores_environment
        || !launch
            .variable("PYTHONMALLOC")
            .is_some_and(|name| name.starts_with("malloc"))
}

impl Watcher for PythonWatcher {
    fn attach(&mut self, loaded: &Loaded<'_>) -> Option<RuntimeInUse> {
        let &Loaded {
            process,
            tid,
            object,
            bias,
            is_program,
        } = loaded;
        let pid = process.pid;
        let path = from_bytes(&object.path);
        let earlier = self.interpreters.get(&process.space.id).copied();
        // An extension can bring in a libpython, but the program's own symbols come first, so that
        // is never used.
        if earlier.is_some_and(|earlier| earlier.is_program) {
            return None;
        }
        let layout = match object.runtime.as_ref()?.details.downcast_ref::<Build>()? {
            Ok(layout) => layout,
            Err(reason) => {
                self.log.warn(format!(
                    "the Python in {path} has only native frames, because {reason}"
                ));
                return None;
            }
        };
        let space = process.space.id;
        if self.program.is_absent() {
            let layout = *layout;
            self.new_readers
                .push((space, Arc::new(Threads { layout, bias })));
        } else if let Err(error) = records::add_interpreter(&self.program, space, layout, bias) {
            self.log
                .warn(format!("process {pid} has no Python frames: {error:#}"));
            return None;
        }
        if !is_program && earlier.is_some_and(|earlier| earlier.minor != layout.minor) {
            self.log.warn(format!(
                "process {pid} has more than one Python, and only that in {path} has Python frames"
            ));
        }
        self.interpreters.insert(
            space,
            Interpreter {
                minor: layout.minor,
                is_program,
            },
        );
        Some(RuntimeInUse {
            name: NAME,
            shows_every_frame: true,
            has_pools: uses_pools(&Launch::of(tid)),
        })
    }

    fn take(&mut self, record: &[u8]) {
        match records::decode(record) {
            Some(Sent::Text(piece)) => self.code.add(piece),
            Some(Sent::Frame { tid, index, record }) => {
                let records = self.records.entry(tid).or_default();
                records.truncate(index);
                // After one that was lost, the rest cannot be placed.
                if records.len() == index {
                    records.push(record);
                }
            }
            None => {}
        }
    }

    fn finish(&mut self, head: &StackHead, depths: &[u64]) -> Vec<InterpretedFrame> {
        let Some(mut records) = self.records.remove(&head.tid) else {
            return Vec::new();
        };
        records.truncate(head.interpreted_records);
        let interpreter = self.interpreters.get(&head.space);
        interpreter.map_or(Vec::new(), |interpreter| {
            self.code
                .place(head.space, interpreter.minor, &records, depths)
        })
    }

    fn take_frame_readers(&mut self) -> Vec<(SpaceId, Arc<dyn FrameReader>)> {
        std::mem::take(&mut self.new_readers)
    }

    fn forget(&mut self, space: SpaceId) {
        if self.interpreters.remove(&space).is_some() {
            records::remove_interpreter(&self.program, space);
        }
        self.code.forget(space);
    }

    fn tidy(&mut self) -> Result<()> {
        let released = self.code.release_earlier_rounds();
        if released > 0 {
            self.log.detail(&format!(
                "released the names of {released} Python functions"
            ));
        }
        self.code
            .begin_round_if_due()
            .map_or(Ok(()), |round| records::begin_round(&self.program, round))
    }
}

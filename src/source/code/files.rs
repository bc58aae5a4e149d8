//! Finds the code in a process's mappings that has not been looked at: files, and copies of them.

use super::CodeWatcher;
use crate::model::Description;
use crate::objects::Object;
use crate::runtimes::Loaded;
use crate::source::PtracePolicy;
use crate::source::look::{Look, Mapped, Moved, NewCode};
use crate::target::{self, Mapping};
use crate::text::from_bytes;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

impl CodeWatcher {
    pub(super) fn find_new_code<'a>(
        &mut self,
        look: &Look<'_>,
        mappings: &'a [Mapping],
        description: &mut Description,
    ) -> NewCode<'a> {
        let tid = look.tid;
        self.watched
            .entry(look.process.pid)
            .or_default()
            .comm
            .clone_from(&description.comm);
        let program = target::stat(tid).map_or(0..0, |stat| stat.startcode..stat.endcode);
        let is_program = |mapping: &Mapping| overlaps(mapping, &program);
        let mut code = NewCode::default();
        for mapping in mappings.iter().filter(|mapping| mapping.allows(b'x')) {
            if is_copy_of_program(tid, mapping, &program) {
                code.moved.extend(self.look_at_moved_program(
                    look,
                    &mapping.range,
                    program.start,
                    description,
                ));
            } else if mapping.inode != 0 {
                code.mapped.extend(self.look_at_file(
                    look,
                    mapping,
                    is_program(mapping),
                    description,
                ));
            }
        }
        for (index, copy) in mappings
            .iter()
            .enumerate()
            .filter(|(_, copy)| !is_program(copy))
        {
            if let Some(rest) =
                rest_of_copied_file(&mappings[..index], copy, &mappings[index + 1..])
            {
                code.moved
                    .extend(self.look_at_moved_library(tid, rest, &copy.range, description));
            }
        }
        code
    }

    /// Returns the file if it is new in this process.
    fn look_at_file<'a>(
        &mut self,
        look: &Look<'_>,
        mapping: &'a Mapping,
        is_program: bool,
        description: &mut Description,
    ) -> Option<Mapped<'a>> {
        let &Look { process, tid, .. } = look;
        let identity = (
            mapping.device.clone(),
            mapping.inode,
            mapping.range.start.wrapping_sub(mapping.offset),
        );
        if self
            .watched
            .get(&process.pid)
            .is_some_and(|watched| watched.files.contains(&identity))
        {
            return None;
        }
        match self
            .loader
            .add_mapped(tid, mapping, description.root.clone())
        {
            Ok((object, file)) => {
                let watched = self.watched.entry(process.pid).or_default();
                watched.files.insert(identity);
                watched.has_loader |= object.is_loader();
                self.note_use_of_ptrace(process.pid, &object, is_program, &description.comm);
                self.look_for_profile(look, &object, mapping);
                if let Some(bias) = object.bias_of(mapping.range.start, mapping.offset)
                    && let Some(runtime) = self.runtimes.attach(&Loaded {
                        process,
                        tid,
                        object: &object,
                        bias,
                        is_program,
                    })
                {
                    description
                        .runtimes
                        .retain(|known| known.name != runtime.name);
                    description.runtimes.push(runtime);
                }
                return Some(Mapped {
                    object,
                    file,
                    mapping,
                    is_program,
                });
            }
            // Without BPF, one that this trace does not use cannot be opened.
            Err(_) if mapping.is_stub() && self.program.is_absent() => {}
            // The process may have moved on since its mappings were read.
            Err(_)
                if (self.allocators.is_some() && look.was_cut())
                    || !target::mappings(tid)
                        .is_ok_and(|now| now.iter().any(|it| it.range == mapping.range)) => {}
            Err(error) => {
                let path = from_bytes(&mapping.path);
                let hint = if is_timed_out(&error) {
                    ""
                } else {
                    " (a deleted file needs CAP_CHECKPOINT_RESTORE)"
                };
                self.log.warn(format!(
                    "cannot open {path}: {error:#}; an allocator in it would go untraced{hint}"
                ));
                self.note_unwatched(format!("{path} cannot be opened"));
            }
        }
        None
    }

    fn look_for_profile(&mut self, look: &Look<'_>, object: &Arc<Object>, mapping: &Mapping) {
        let watched = self.watched.get(&look.process.pid);
        let is_new = watched.is_some_and(|watched| watched.exec.is_some());
        if object.runtime.is_some()
            && let Some(bias) = object.bias_of(mapping.range.start, mapping.offset)
            && let Some(region) = self.loader.region_of(object)
            && let Some((profiles, coverage)) = self.profiles_and_coverage()
        {
            profiles.add(look, (region, object), bias, is_new, coverage);
        }
    }

    /// `range` holds a copy of a part of a library, of which `rest` is still mapped.
    fn look_at_moved_library(
        &mut self,
        tid: i32,
        rest: &Mapping,
        range: &Range<u64>,
        description: &Description,
    ) -> Option<Moved> {
        self.allocators.as_ref()?;
        let (object, _) = self
            .loader
            .add_mapped(tid, rest, description.root.clone())
            .ok()?;
        let start = rest.range.start.wrapping_sub(rest.offset);
        Some(Moved {
            object,
            offsets: range.start.wrapping_sub(start)..range.end.wrapping_sub(start),
            start,
        })
    }

    /// `range` holds a copy of the program's code, whose first byte of all is at `start`.
    fn look_at_moved_program(
        &mut self,
        look: &Look<'_>,
        range: &Range<u64>,
        start: u64,
        description: &Description,
    ) -> Option<Moved> {
        let object = self
            .loader
            .add_program(look.tid, description.root.clone())
            .ok()?;
        self.note_use_of_ptrace(look.process.pid, &object, true, &description.comm);
        let offset_of = |address: u64| address.saturating_sub(start) + object.code_offset();
        let offsets = offset_of(range.start)..offset_of(range.end);
        Some(Moved {
            offsets,
            start: start.wrapping_sub(object.code_offset()),
            object,
        })
    }

    fn note_use_of_ptrace(&mut self, pid: i32, object: &Object, is_program: bool, comm: &str) {
        let policy = self.ptracing.policy;
        if policy < PtracePolicy::Children
            || !object.uses_ptrace(is_program)
            || !self.ptracing.holds(pid)
        {
            return;
        }
        self.watched.entry(pid).or_default().needs_ptrace = true;
        let consequence = if policy == PtracePolicy::Always {
            "which fails while --unreachable holds it; leave that out, and add --no-hold"
        } else if self.program.is_absent() {
            self.note_unwatched(format!("the children of process {pid} cannot be followed"));
            "so it cannot stay held, and without BPF its children and its next program are not seen"
        } else {
            "so it is held only until its probes are in, and its children join late; --no-hold \
             holds nothing"
        };
        self.log.warn(format!(
            "{comm} uses ptrace itself, as debuggers and leak sanitizers do, {consequence}"
        ));
    }
}

/// `code` is where the program's code belongs.
pub fn is_copy_of_program(tid: i32, mapping: &Mapping, code: &Range<u64>) -> bool {
    let program = target::proc_path(tid, "exe");
    let has_other_name =
        || std::fs::read_link(&program).is_ok_and(|it| it.as_os_str().as_bytes() != mapping.path);
    // A program that has been upgraded has no name either.
    let is_original = || {
        crate::files::open_kept(&program)
            .and_then(|file| file.metadata())
            .is_ok_and(|file| file.ino() as u32 == mapping.inode as u32)
    };
    overlaps(mapping, code) && (mapping.may_be_copied_code() || has_other_name()) && !is_original()
}

fn overlaps(mapping: &Mapping, range: &Range<u64>) -> bool {
    mapping.range.start < range.end && range.start < mapping.range.end
}

fn is_timed_out(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<std::io::Error>();
    cause.is_some_and(|cause| cause.kind() == std::io::ErrorKind::TimedOut)
}

/// If other code has taken the place of the middle of a mapped file, or of its start: a mapping of
/// that file.
fn rest_of_copied_file<'a>(
    below: &'a [Mapping],
    copy: &Mapping,
    above: &'a [Mapping],
) -> Option<&'a Mapping> {
    let is_next = |after: &&Mapping| {
        ![0, copy.inode].contains(&after.inode) && after.range.start == copy.range.end
    };
    let after = above
        .first()
        .filter(is_next)
        .filter(|_| copy.allows(b'x'))?;
    let is_same_file = |before: &&Mapping| {
        (before.inode, &before.device, before.range.end)
            == (after.inode, &after.device, copy.range.start)
    };
    let is_start = after.offset == copy.range.end - copy.range.start;
    let before = below.last().filter(is_same_file);
    before.or(is_start.then_some(after))
}

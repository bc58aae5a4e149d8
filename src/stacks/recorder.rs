//! Follows the traced processes and puts their stacks together. The stack tools share it.

use super::allocators::Allocators;
use super::space::Roots;
use super::{Objects, RawStack, Space, Store};
use crate::bpf::types::{change as Change, file_id, frame, process_record, stack_end, stack_flag, stack_record};
use crate::bpf::{Loss, Losses, Program, Record, kernel_depth};
use crate::notes::Notes;
use crate::probes::Policy;
use crate::session::{Context, Pause};
use crate::target::{self, Reason, Stop};
use crate::text::from_c_string;
use crate::unwind::{StackCopy, replay};
use anyhow::{Result, bail};
use foldhash::HashMap;
use std::rc::Rc;

/// The parts of a stack that have come before its last record.
#[derive(Default)]
struct Partial {
    frames: Vec<frame>,
    copy: StackCopy,
}

/// A process that has not exited.
struct Live {
    space: Rc<Space>,
    serial: u32,
}

pub struct Recorder {
    pub store: Store,
    /// None if only the kernel is traced.
    pub objects: Option<Objects>,
    /// None if no allocator is probed.
    pub allocators: Option<Allocators>,
    spaces: HashMap<u32, Rc<Space>>,
    live: HashMap<i32, Live>,
    /// Processes whose mappings have changed, and whether each waits for us.
    changed: HashMap<i32, bool>,
    partial: HashMap<u32, Partial>,
    roots: Roots,
    program: Rc<Program>,
    notes: Notes,
    max_depth: usize,
    kernel_depth: usize,
    ended: bool,
}

impl Recorder {
    pub fn of_kernel(context: &Context, counts_in_kernel: bool) -> Result<Self> {
        Ok(Self {
            store: Store::new(context, counts_in_kernel)?,
            objects: None,
            allocators: None,
            spaces: HashMap::default(),
            live: HashMap::default(),
            changed: HashMap::default(),
            partial: HashMap::default(),
            roots: Roots::default(),
            program: context.program.clone(),
            notes: context.notes.clone(),
            max_depth: context.limits.depth as usize,
            kernel_depth: kernel_depth(),
            ended: false,
        })
    }

    pub fn of_processes(context: &Context, counts_in_kernel: bool, policy: Option<Policy>) -> Result<Self> {
        let allocators = policy.as_ref().map(|policy| Allocators::new(context, policy)).transpose()?;
        Ok(Self {
            objects: Some(Objects::new(context, policy)?),
            allocators,
            ..Self::of_kernel(context, counts_in_kernel)?
        })
    }

    pub fn space(&self, id: u32) -> Option<&Rc<Space>> {
        self.spaces.get(&id)
    }

    /// Returns the id of an address space whose stacks can now be retired.
    pub fn record(&mut self, record: Record<'_>) -> Option<u32> {
        match record {
            Record::Process(notice) if self.objects.is_some() => return self.note_process(&notice),
            Record::File(file) => {
                let space = self.live.get(&(file.pid as i32)).map(|live| &*live.space);
                self.objects.as_mut()?.add_reported(&file, space);
            }
            Record::Code(code) if code.start < code.end => {
                let bias = u64::from(code.offset).wrapping_sub(code.start);
                self.spaces.get(&code.space)?.code.borrow_mut().insert(code.start..code.end, (code.file, bias));
            }
            Record::Frames(chunk) => {
                let frames = &mut self.partial.entry(chunk.tid).or_default().frames;
                frames.truncate(chunk.first as usize);
                frames.extend(chunk.frames.iter().take(chunk.count as usize));
            }
            Record::Bytes(header, bytes) => self.partial.entry(header.tid).or_default().copy.add(header.address, bytes),
            Record::Stack(record, kernel) => {
                let stack = self.assemble(&record, kernel);
                self.store.add(&record, stack);
            }
            _ => {}
        }
        None
    }

    fn assemble(&mut self, record: &stack_record, kernel: Vec<u64>) -> Option<RawStack> {
        let Partial { mut frames, copy } = self.partial.remove(&record.tid).unwrap_or_default();
        frames.truncate(record.depth as usize);
        (frames.len() == record.depth as usize).then_some(())?;
        let (space, mut end) = (self.spaces.get(&record.space).cloned(), stack_end(record.end));
        if end == stack_end::END_DEFERRED {
            let code_at = |address: u64| {
                let (file, bias) = space
                    .as_ref()
                    .and_then(|space| space.code.borrow().get(&address).copied())
                    .ok_or(stack_end::END_NOT_CODE)?;
                if file == file_id::FILE_NONE.0 {
                    return Ok((file, 0, Default::default()));
                }
                let object =
                    self.objects.as_ref().and_then(|objects| objects.get(file)).ok_or(stack_end::END_NO_TABLE)?;
                let offset = address.wrapping_add(bias) as u32;
                Ok((file, offset, object.table.rule_at(offset)))
            };
            let start = (record.cursor, record.flags & stack_flag::STACK_EXACT.0 != 0);
            end = replay(&copy, start, &mut frames, self.max_depth, code_at);
        }
        if kernel.len() >= self.kernel_depth.max(1) {
            end = stack_end::END_TOO_DEEP;
        }
        let at_entry = record.flags & stack_flag::STACK_ENTRY.0 != 0;
        Some(RawStack { space, kernel: kernel.into(), user: frames.into(), end, at_entry })
    }

    fn note_process(&mut self, notice: &process_record) -> Option<u32> {
        let (process, pid, change) = (&notice.process, notice.process.pid as i32, Change(notice.change));
        let owned = |space: &&Rc<Space>| space.serial == process.serial;
        match change {
            Change::CHANGE_JOIN | Change::CHANGE_FORK | Change::CHANGE_EXEC => {
                let previous = self.spaces.get(&(notice.detail as u32)).cloned();
                let root = previous.as_ref().and_then(|space| space.root.borrow().clone());
                let space =
                    self.spaces.entry(process.space).or_insert_with(|| Rc::new(Space::new(process, root))).clone();
                let held = change != Change::CHANGE_JOIN && target::is_held_by_us(pid);
                space.traced_from_start.set(space.traced_from_start.get() || (held && change == Change::CHANGE_EXEC));
                if let Some(allocators) = &mut self.allocators {
                    if notice.tid != 0 {
                        allocators.probes.detach_now(pid);
                    }
                    if !held && change != Change::CHANGE_EXEC && self.program.is_tracing() {
                        allocators.joined_late(process.serial);
                    }
                }
                self.live.insert(pid, Live { space, serial: process.serial });
                self.changed.insert(pid, held);
                let given_up = previous.as_ref().filter(owned).filter(|_| change == Change::CHANGE_EXEC)?;
                self.spaces.remove(&given_up.id).map(|space| space.id)
            }
            Change::CHANGE_CODE_MAPPED => {
                *self.changed.entry(pid).or_insert(true) &= notice.detail != 0;
                None
            }
            Change::CHANGE_RENAME => {
                self.spaces.get(&process.space).filter(owned)?.comm.replace(from_c_string(&process.comm));
                None
            }
            Change::CHANGE_THREAD_EXIT => {
                self.allocators.as_mut().filter(|_| !self.ended)?.thread_gone(pid, notice.tid as i32);
                None
            }
            _ => {
                if self.live.get(&pid).is_some_and(|live| live.serial == process.serial) {
                    // If it has only left the selection, it will need its probes again when it comes back.
                    if let Some(live) = self.live.remove(&pid).filter(|live| live.space.pid == pid) {
                        live.space.scanned.borrow_mut().clear();
                    }
                    self.changed.remove(&pid);
                    self.allocators.iter_mut().for_each(|allocators| allocators.forget(pid, process.serial));
                }
                // A dying process can still fault, so its stacks stay until it is reaped.
                self.spaces.get(&process.space).filter(owned).filter(|_| change == Change::CHANGE_REAPED)?;
                self.spaces.remove(&process.space).map(|space| space.id)
            }
        }
    }

    pub fn settle(&mut self) -> Result<()> {
        std::mem::take(&mut self.changed).into_iter().try_for_each(|(pid, held)| self.scan(pid, held))?;
        self.store.settle()
    }

    /// Loads the tables of the process's code, and probes any allocator in it.
    fn scan(&mut self, pid: i32, held: bool) -> Result<()> {
        let (Some(live), Some(objects)) = (self.live.get(&pid), &mut self.objects) else { return Ok(()) };
        let Some(tid) = target::live_thread(pid, 0).filter(|_| !self.ended) else { return Ok(()) };
        let mappings = match target::mappings(tid) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                let message = format!(
                    "cannot look inside process {pid}: that needs CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH, or its own user"
                );
                if !self.program.is_tracing() {
                    bail!(message);
                }
                self.notes.warn(message);
                return Ok(());
            }
            mappings => mappings.unwrap_or_default(),
        };
        if let Some(root) = self.roots.of(tid) {
            live.space.root.replace(Some(root));
        }
        for mapping in mappings.iter().filter(|mapping| mapping.allows(b'x') && mapping.inode != 0) {
            let identity = (mapping.device.clone(), mapping.inode);
            // A vfork child shares its parent's space, but needs probes of its own.
            if live.space.pid == pid && live.space.scanned.borrow().contains(&identity) {
                continue;
            }
            match objects.add_mapped(tid, mapping, &live.space) {
                Ok((object, file)) => {
                    if let Some(allocators) = &mut self.allocators {
                        allocators.probe((pid, live.serial), &live.space, &object, file, held)?;
                    }
                    live.space.scanned.borrow_mut().insert(identity);
                }
                // The process may have moved on since its mappings were read.
                Err(_) if !target::mappings(tid).is_ok_and(|now| now.iter().any(|it| it.range == mapping.range)) => {}
                Err(error) => self.notes.warn(format!(
                    "cannot open {}: {error:#}; an allocator in it would go untraced (a deleted file needs CAP_CHECKPOINT_RESTORE)",
                    crate::text::from_bytes(&mapping.path)
                )),
            }
        }
        Ok(())
    }

    /// Returns whether the process must be paused, for `paused` to move its probes.
    pub fn held(&mut self, stop: &Stop) -> Result<bool> {
        match stop.reason {
            Reason::NewCode | Reason::Loaded => self.scan(stop.pid, true)?,
            Reason::ThreadExit => {
                return Ok(self.allocators.as_ref().is_some_and(|it| it.probes.is_anchor(stop.pid, stop.tid)));
            }
            Reason::Exit => self.warn_if_unprobed(stop.pid),
            Reason::Reaped(_) => {}
        }
        Ok(false)
    }

    pub fn paused(&mut self, pause: &Pause<'_>) {
        if let (Some(allocators), Some(Stop { reason: Reason::ThreadExit, .. })) = (&mut self.allocators, pause.cause) {
            allocators.move_anchor(pause.pid);
        }
    }

    fn warn_if_unprobed(&self, pid: i32) {
        let unprobed = self
            .live
            .get(&pid)
            .filter(|live| !live.space.has_allocator.get() && !live.space.scanned.borrow().is_empty());
        if let Some(live) = unprobed.filter(|_| self.allocators.is_some()) {
            let comm = live.space.comm.borrow();
            self.notes.warn(format!(
                "no allocator was found in {comm}, so nothing is counted for it; try malloc-stacks --source faults"
            ));
        }
    }

    pub fn end(&mut self) {
        self.live.keys().for_each(|&pid| self.warn_if_unprobed(pid));
        self.ended = true;
        self.allocators.iter_mut().for_each(|allocators| allocators.probes.detach_all());
    }

    pub fn add_losses(&self, losses: &mut Losses) {
        let what = "events came with a new stack when there was no room, and are under [stack table full]; \
                    raise --max-stacks or --max-memory";
        losses.add(Loss::Stacks, self.store.turned_away, what);
        self.allocators.iter().for_each(|allocators| allocators.add_losses(losses));
    }
}

//! The goroutines, grouped by their stacks and by where they were started.

use super::blocks::Blocks;
use super::rules::caller_of;
use super::table::{Function, Table};
use super::types::Type;
use super::variables::Variables;
use crate::model::Totals;
use anyhow::{Context, Result, ensure};
use foldhash::HashMap;

const MOST_GOROUTINES: u64 = 1 << 26;
/// Deeper stacks are grouped by this many of their innermost frames.
const MOST_FRAMES: usize = 64;
/// Go allows 1 GB by default.
const LARGEST_STACK: u64 = 1 << 36;
/// Any further groups are added up as one.
const MOST_GROUPS: usize = 1 << 16;

const RUNNABLE: u32 = 1;
const IN_SYSTEM_CALL: u32 = 3;
const WAITING: u32 = 4;
/// It has ended, or is kept for C's threads to call Go on.
const UNUSED: [u32; 3] = [0, 6, 11];
/// The collector has found that nothing can wake it.
const LEAKED: u32 = 10;
const IS_BEING_SCANNED: u32 = 0x1000;

/// Addresses are within calls, as the file was linked.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Group {
    /// Innermost first. There are none for a goroutine that is running, since its stack changes.
    pub calls: Vec<u64>,
    pub is_waiting: bool,
    /// The `go` statement.
    pub started_at: u64,
}

/// Offsets in the runtime's record of a goroutine, which begins with the bounds of its stack.
struct Fields {
    status: u64,
    saved: u64,
    system_call_sp: u64,
    system_call_pc: u64,
    started_at: u64,
}

struct Reader<'a> {
    memory: &'a Blocks<'a>,
    table: &'a Table<'a>,
    bias: u64,
    fields: Fields,
    /// By address: the size of the frame, and whether it is the outermost.
    frames: HashMap<u64, Option<(u64, bool)>>,
}

/// Each group has the count of its goroutines and the size of their stacks. The second figure is
/// how many could not be read.
pub fn read(
    memory: &Blocks<'_>,
    table: &Table<'_>,
    variables: &Variables<'_>,
    bias: u64,
) -> Result<(HashMap<Group, Totals>, u64)> {
    let record = Type::with_field(memory, &variables.constants_of("runtime.malg"), "gopc")?;
    let mut reader = Reader {
        memory,
        table,
        bias,
        fields: Fields {
            status: record.offset_of("atomicstatus")?,
            saved: record.offset_of("sched")?,
            system_call_sp: record.offset_of("syscallsp")?,
            system_call_pc: record.offset_of("syscallpc")?,
            started_at: record.offset_of("gopc")?,
        },
        frames: HashMap::default(),
    };
    let [first, count] = memory
        .words(variables.goroutines()?)
        .context("their list is out of reach")?;
    ensure!(count <= MOST_GOROUTINES, "their list is damaged");
    let mut groups = HashMap::<Group, Totals>::default();
    let mut unread = 0;
    for index in 0..count {
        let goroutine = memory.field(first, 8 * index);
        match goroutine.and_then(|it| reader.goroutine(it)) {
            Some(Some((group, bytes))) => {
                let has_room = groups.len() < MOST_GROUPS || groups.contains_key(&group);
                let group = if has_room { group } else { Group::default() };
                *groups.entry(group).or_default() += Totals::new(bytes, 1);
            }
            Some(None) => {}
            None => unread += 1,
        }
    }
    Ok((groups, unread))
}

impl Reader<'_> {
    /// The inner None is for a record that is not in use.
    fn goroutine(&mut self, record: u64) -> Option<Option<(Group, u64)>> {
        let memory = self.memory;
        let status = memory.u32(record.checked_add(self.fields.status)?)? & !IS_BEING_SCANNED;
        if UNUSED.contains(&status) {
            return Some(None);
        }
        let [low, high] = memory.words(record)?;
        let bytes = high.checked_sub(low).filter(|&it| it <= LARGEST_STACK)?;
        let stopped_at = match status {
            RUNNABLE | WAITING | LEAKED => memory.words(record.checked_add(self.fields.saved)?),
            IN_SYSTEM_CALL => Some([
                memory.field(record, self.fields.system_call_sp)?,
                memory.field(record, self.fields.system_call_pc)?,
            ]),
            _ => None,
        };
        let stopped_at = stopped_at.filter(|[sp, _]| (low..high).contains(sp));
        let calls = stopped_at.and_then(|[sp, pc]| {
            // One that has yet to run is at its function's first instruction, and not after a call.
            let next = pc.wrapping_sub(self.bias);
            let is_entry = |function: Function| function.code.start == next;
            let is_new = status == RUNNABLE && self.table.function_at(next).is_some_and(is_entry);
            self.walk(sp, pc.wrapping_add(is_new.into()))
        });
        let group = Group {
            is_waiting: status != RUNNABLE && calls.is_some(),
            calls: calls.unwrap_or_default(),
            started_at: self.call_of(memory.field(record, self.fields.started_at)?),
        };
        Some(Some((group, bytes)))
    }

    fn call_of(&self, return_address: u64) -> u64 {
        return_address.wrapping_sub(self.bias).wrapping_sub(1)
    }

    /// None if it does not come to a proper end, as when the goroutine has gone on meanwhile.
    fn walk(&mut self, mut sp: u64, mut pc: u64) -> Option<Vec<u64>> {
        let mut calls = Vec::new();
        while calls.len() < MOST_FRAMES {
            let call = self.call_of(pc);
            let table = self.table;
            let look_up = || {
                let function = table.function_at(call)?;
                let size = table.frame_size_at(&function, call)?;
                Some((size.into(), table.is_outermost(&function)))
            };
            let (size, is_outermost) = (*self.frames.entry(call).or_insert_with(look_up))?;
            if is_outermost {
                break;
            }
            calls.push(call);
            let (slot, caller_sp) = caller_of(sp, size)?;
            pc = self.memory.word(slot)?;
            sp = caller_sp;
        }
        Some(calls)
    }
}

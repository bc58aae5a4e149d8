//! The table of holders, as text.
//!
//! JSON has every step from a holder to its blocks. Most of those are a container's plumbing, so
//! this shows only the steps at which the bytes part ways or get a type.

use super::text::WIDTH;
use super::{Cut, Explained};
use crate::model::{Holder, HolderKind};
use crate::text::{file_name, human_bytes, printable};
use std::io::{Result, Write};

pub const MOST_HOLDERS: usize = 8;
const MOST_STEPS: usize = 3;
const MOST_LEVELS: usize = 3;
/// Where the names begin.
const MARGIN: usize = 18;

pub fn write(process: &Explained, cut: Cut, out: &mut dyn Write) -> Result<()> {
    let usage = &process.usage;
    let heap = usage.heap_used_bytes();
    let Some(holders) = usage.holders.as_ref().filter(|_| heap > 0) else {
        return Ok(());
    };
    writeln!(out, "\nWho holds the heap ({} in use)", human_bytes(heap))?;
    let mut table = Table {
        heap,
        is_chosen: cut.top.is_some() || cut.min.is_some(),
        most_levels: cut.depth.unwrap_or(MOST_LEVELS),
        out,
    };
    let is_shown = |&(index, holder): &(usize, &Holder)| {
        table.is_chosen || (index < MOST_HOLDERS && holder.bytes >= heap / 200)
    };
    let (shown, small) = holders.split_at(holders.iter().enumerate().take_while(is_shown).count());
    for holder in shown {
        table.holder(holder)?;
    }
    let rest = small.iter().map(|it| it.bytes).sum::<u64>() + process.omitted_bytes;
    if rest > 0 {
        table.share(rest, "smaller holders")?;
    }
    match usage.unplaced_bytes {
        0 => Ok(()),
        bytes => table.share(
            bytes,
            "not placed: no holder was found, but it may have one",
        ),
    }
}

pub fn holder_title(kind: HolderKind, name: &str) -> String {
    match kind {
        HolderKind::Variable | HolderKind::Runtime(_) => name.into(),
        HolderKind::ThreadLocal => format!("thread-local: {name}"),
        HolderKind::Stack => format!("stack: {name}"),
        HolderKind::Mapping => format!("mapping: {name}"),
        HolderKind::Lost => "lost: nothing points to it".into(),
    }
}

struct Table<'a> {
    heap: u64,
    /// The user has said which to show, and the others have gone already.
    is_chosen: bool,
    most_levels: usize,
    out: &'a mut dyn Write,
}

impl Table<'_> {
    fn share(&mut self, bytes: u64, what: &str) -> Result<()> {
        let percent = 100.0 * bytes as f64 / self.heap as f64;
        writeln!(
            self.out,
            "{:>11} {percent:>3.0}%  {what}",
            human_bytes(bytes)
        )
    }

    fn holder(&mut self, holder: &Holder) -> Result<()> {
        const ROOM: usize = WIDTH - MARGIN;
        let title = holder_title(holder.kind, &holder.name);
        let title = printable(&title);
        let what = match &holder.file {
            Some(file) => {
                let line = holder.line.map_or(String::new(), |line| format!(":{line}"));
                let place = shortened(&printable(&format!("{}{line}", file_name(file))), ROOM / 2);
                let room = ROOM - width(&place) - 2;
                let column = room.min(ROOM / 2);
                format!("{:column$}  {place}", shortened(&title, room))
            }
            None => shortened(&title, ROOM),
        };
        self.share(holder.bytes, &what)?;
        self.steps(holder, holder, 1)
    }

    fn large_steps<'h>(&self, holder: &Holder, from: &'h Holder) -> Vec<&'h Holder> {
        let steps = from.children.iter();
        if self.is_chosen {
            return steps.collect();
        }
        let least = (holder.bytes / 20).max(self.heap / 200);
        steps
            .filter(|it| it.bytes >= least)
            .take(MOST_STEPS)
            .collect()
    }

    fn steps(&mut self, holder: &Holder, from: &Holder, level: usize) -> Result<()> {
        for step in self.large_steps(holder, from) {
            let step = past_plumbing(step);
            let below = self.large_steps(holder, step);
            let goes_on = level < self.most_levels && below.iter().any(|it| says_more(it, step));
            let mut lines = vec![phrase(step, goes_on)];
            if has_telling_path(step, holder) {
                lines.insert(0, format!("{}:", step.name));
            }
            // The size would only repeat that of the line above.
            let is_nearly_all = step.bytes >= from.bytes - from.bytes / 20;
            self.step((!is_nearly_all).then_some(step.bytes), &lines, level)?;
            if goes_on {
                self.steps(holder, step, level + 1)?;
            }
        }
        Ok(())
    }

    /// The lines are joined if there is room.
    fn step(&mut self, bytes: Option<u64>, lines: &[String], level: usize) -> Result<()> {
        let indent = (MARGIN + 2 * level).min(WIDTH / 2);
        let room = WIDTH - indent;
        let lines: Vec<_> = lines.iter().map(|line| printable(line)).collect();
        let joined = lines.join(" ");
        let mut wrapped = Vec::new();
        match &lines[..] {
            _ if width(&joined) <= room => wrapped.push(joined),
            [path, phrase] => {
                wrapped.push(shortened(path, room));
                wrapped.extend(wrap(phrase, room, " "));
            }
            _ => wrapped.extend(wrap(&joined, room, "")),
        }
        let mut size = bytes.map(human_bytes);
        for line in wrapped {
            let size = format!("{:>11}", size.take().unwrap_or_default());
            writeln!(self.out, "{size:indent$}{line}")?;
        }
        Ok(())
    }
}

fn wrap(text: &str, room: usize, first_indent: &str) -> Vec<String> {
    let options = textwrap::Options::new(room)
        .initial_indent(first_indent)
        .subsequent_indent(" ");
    let lines = textwrap::wrap(text, options);
    lines.into_iter().map(String::from).collect()
}

/// Goes on while nearly all the bytes are further down, and a step is only the way to them: a
/// single block, a few that lead to many, or nodes of no known type that lead to objects.
fn past_plumbing(mut step: &Holder) -> &Holder {
    while let Some(next) = step.children.first() {
        let has_nearly_all = next.bytes >= step.bytes - step.bytes / 10;
        let loses_no_type = step.telling_class().is_none() || has_type(next);
        let leads_to_many = step.own_count <= next.count / 16 && loses_no_type;
        let leads_to_objects = step.telling_class().is_none() && next.telling_class().is_some();
        if !(has_nearly_all && (step.own_count <= 1 || leads_to_many || leads_to_objects)) {
            break;
        }
        step = next;
    }
    step
}

/// Whether it, or the largest step at any depth under it, has one.
fn has_type(step: &Holder) -> bool {
    step.telling_class().is_some() || step.children.first().is_some_and(has_type)
}

/// Whether the path has a member's name beyond those of `from`, and not only offsets.
pub fn names_member(path: &str, from: &str) -> bool {
    path.strip_prefix(from)
        .is_some_and(|rest| rest.contains('.'))
}

fn says_more(step: &Holder, from: &Holder) -> bool {
    has_type(step) || names_member(&step.name, &from.name)
}

/// Offsets are worth their room only where there is nothing else to go by.
fn has_telling_path(step: &Holder, holder: &Holder) -> bool {
    if holder.kind == HolderKind::Lost {
        return step.name.contains('.');
    }
    names_member(&step.name, &holder.name) || (step.name.contains("[+") && !has_type(step))
}

/// What a step's blocks are, and unless `goes_on`, what is under them.
fn phrase(step: &Holder, goes_on: bool) -> String {
    const LONGEST_TYPE: usize = 44;
    let blocks = |count| format!("{} {}", with_commas(count), unit(step.kind, count));
    let own = match (step.telling_class(), step.block_size) {
        (Some(class), _) => format!(
            "{} x {}",
            with_commas(step.own_count),
            shortened(class, LONGEST_TYPE)
        ),
        (None, Some(size)) => format!("{} of {} bytes", blocks(step.own_count), with_commas(size)),
        (None, None) => blocks(step.own_count),
    };
    let below = step.count - step.own_count;
    // Stale words add a few blocks to nearly any step.
    let is_negligible =
        below <= step.own_count / 100 && step.own_bytes >= step.bytes - step.bytes / 100;
    if goes_on || is_negligible {
        return own;
    }
    let one_each = step
        .children
        .first()
        .filter(|next| next.own_count == below && below == step.own_count);
    match (one_each.and_then(|next| next.block_size), step.own_count) {
        (Some(size), 1) => format!("{own}, with a block of {} bytes", with_commas(size)),
        (Some(size), _) => format!("{own}, each with a block of {} bytes", with_commas(size)),
        (None, 1) => format!("{own}, and {} under it", blocks(below)),
        (None, _) => format!("{own}, and {} under them", blocks(below)),
    }
}

/// What a holder of that kind counts.
pub fn unit(kind: HolderKind, count: u64) -> &'static str {
    match (kind, count) {
        (HolderKind::Runtime(_), 1) => "object",
        (HolderKind::Runtime(_), _) => "objects",
        (_, 1) => "block",
        _ => "blocks",
    }
}

pub fn with_commas(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", with_commas(thousands), number % 1000),
    }
}

fn width(text: &str) -> usize {
    text.chars().count()
}

/// It loses its middle, since both ends of a path say more.
pub fn shortened(text: &str, room: usize) -> String {
    const GAP: &str = "...";
    if width(text) <= room {
        return text.into();
    }
    let head = (room - GAP.len()) / 2;
    let tail = room - GAP.len() - head;
    let head = text.chars().take(head);
    let tail = text.chars().skip(width(text) - tail);
    head.chain(GAP.chars()).chain(tail).collect()
}

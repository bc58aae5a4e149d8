//! Gathers a file's rules: from `.eh_frame`, then `.debug_frame`, then the instructions.

use crate::arch::{self, Rule};
use crate::objects::CodeTables;
use crate::objects::elf::{Elf, Image, section};
use anyhow::{Result, ensure};
use gimli::{BaseAddresses, CieOrFde, EndianSlice, LittleEndian, UnwindContext, UnwindSection};
use rangemap::RangeSet;
use std::ops::Range;

/// Beyond this much code with no rules, frame pointers have to do.
const MOST_DERIVED_BYTES: u64 = 16 << 20;
/// What each row counts for against the memory budget of its file.
const BYTES_PER_ROW: u64 = 32;

#[derive(Default)]
pub struct Rules {
    /// Each rule holds from its address up to the next one's. The default rule marks code that has
    /// none.
    pub(super) rows: Vec<(u64, Rule)>,
    /// Sorted.
    functions: Vec<Range<u64>>,
    /// Why some of the file's own rules could not be used.
    pub damage: Option<String>,
}

pub(super) type EhFrame<'a> = gimli::EhFrame<EndianSlice<'a, LittleEndian>>;

/// Gives `work` the rules that the target's own unwinder goes by. None if the file has none.
pub(super) fn with_eh_frame<T>(
    image: &Image,
    work: impl FnOnce(&EhFrame<'_>, &BaseAddresses) -> Result<T>,
) -> Result<Option<T>> {
    let parse = |address: u64, data: &[u8]| {
        let mut frames = EhFrame::new(data, LittleEndian);
        frames.set_vendor(arch::VENDOR);
        work(
            &frames,
            &BaseAddresses::default().set_eh_frame(address).set_text(0),
        )
    };
    if image.has_sections {
        image.read(|elf| {
            section(elf, ".eh_frame")?
                .map(|(address, data)| parse(address, &data))
                .transpose()
        })
    } else {
        image.read_loaded(|loaded| {
            loaded
                .eh_frame()
                .map(|(address, data)| parse(address, data))
                .transpose()
        })
    }
}

impl Rules {
    pub fn of(image: &Image) -> Self {
        Self::with_tables(image, None)
    }

    /// A runtime's own `tables` come before every other source of rules.
    pub fn with_tables(image: &Image, tables: Option<&dyn CodeTables>) -> Self {
        let mut rules = Self::default();
        // The addresses that have rules already. A later source of rules only fills the gaps.
        let mut covered = RangeSet::new();
        if let Some(tables) = tables {
            rules.read_tables(image, tables, &mut covered);
        }
        let first = with_eh_frame(image, |frames, bases| {
            rules.read_section(image, frames, bases, &mut covered)
        });
        if let Err(error) =
            first.and(image.read(|elf| rules.read_debug_frame(image, elf, &mut covered)))
        {
            rules.damage = Some(format!("{error:#}"));
        }
        rules.derive(image, &covered);
        // Where one function ends and the next begins, the real rule must come last.
        rules
            .rows
            .sort_by_key(|&(address, rule)| (address, rule != Rule::default()));
        rules.functions.sort_by_key(|range| range.start);
        rules
    }

    pub fn rule_at(&self, address: u64) -> Rule {
        self.rows[..self.rows.partition_point(|row| row.0 <= address)]
            .last()
            .map(|row| row.1)
            .unwrap_or_default()
    }

    /// Leaves these addresses with no rule.
    pub fn leave_out(&mut self, range: &Range<u64>) {
        let after = self.rule_at(range.end);
        let first = self.rows.partition_point(|row| row.0 < range.start);
        let end = self.rows.partition_point(|row| row.0 <= range.end);
        let edges = [(range.start, Rule::default()), (range.end, after)];
        self.rows.splice(first..end.max(first), edges);
    }

    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let before = &self.functions[..self
            .functions
            .partition_point(|range| range.start <= address)];
        before
            .last()
            .filter(|range| range.contains(&address))
            .cloned()
    }

    pub fn functions(&self) -> &[Range<u64>] {
        &self.functions
    }

    fn read_tables(&mut self, image: &Image, tables: &dyn CodeTables, covered: &mut RangeSet<u64>) {
        tables.rules(image, &mut |code, rows| {
            if !code.is_empty() && image.is_code(code.start) && !covered.overlaps(&code) {
                self.rows.extend(rows);
                self.rows.push((code.end, Rule::default()));
                self.functions.push(code.clone());
                covered.insert(code);
            }
            (self.rows.len() as u64) < image.budget / BYTES_PER_ROW
        });
    }

    fn read_debug_frame(
        &mut self,
        image: &Image,
        elf: &Elf<'_>,
        covered: &mut RangeSet<u64>,
    ) -> Result<()> {
        if let Some((_, data)) = section(elf, ".debug_frame")? {
            let mut frames = gimli::DebugFrame::new(&data, LittleEndian);
            frames.set_address_size(8);
            frames.set_vendor(arch::VENDOR);
            self.read_section(image, &frames, &BaseAddresses::default(), covered)?;
        }
        Ok(())
    }

    fn read_section<'a, S: UnwindSection<EndianSlice<'a, LittleEndian>>>(
        &mut self,
        image: &Image,
        frames: &S,
        bases: &BaseAddresses,
        covered: &mut RangeSet<u64>,
    ) -> Result<()> {
        let mut context = UnwindContext::new();
        let mut entries = frames.entries(bases);
        // Many entries can share one huge preamble, so the file's size does not bound the work.
        let mut work = 0;
        while let Some(entry) = entries.next()? {
            let CieOrFde::Fde(partial) = entry else {
                continue;
            };
            let function = partial.parse(S::cie_from_offset)?;
            work += function.cie().entry_len() as u64;
            ensure!(
                work.max(self.rows.len() as u64 * BYTES_PER_ROW) < image.budget,
                "its unwind rules are too large; raise --max-memory"
            );
            let range = function.initial_address()..function.end_address();
            if range.is_empty()
                || image.offset_of(range.start).is_none()
                || covered.overlaps(&range)
            {
                continue;
            }
            self.read_function(image, frames, bases, &function, &mut context)?;
            self.functions.push(range.clone());
            covered.insert(range);
        }
        Ok(())
    }

    fn read_function<'a, S: UnwindSection<EndianSlice<'a, LittleEndian>>>(
        &mut self,
        image: &Image,
        frames: &S,
        bases: &BaseAddresses,
        function: &gimli::FrameDescriptionEntry<EndianSlice<'a, LittleEndian>>,
        context: &mut UnwindContext<usize>,
    ) -> Result<()> {
        let operations = |expression: &gimli::UnwindExpression<usize>| {
            let Ok(expression) = expression.get(frames) else {
                return Vec::new();
            };
            let mut operations = expression.operations(function.cie().encoding());
            std::iter::from_fn(|| operations.next().ok()?)
                .take(16)
                .collect()
        };
        let range = function.initial_address()..function.end_address();
        // The program's entry has no caller, whatever its rules say.
        let is_entry = range.start == image.entry;
        let mut rows = function.rows(frames, bases, context)?;
        let mut address = range.start;
        while range.contains(&address) && (self.rows.len() as u64) < image.budget / BYTES_PER_ROW {
            let (rule, end) = if function.is_signal_trampoline() {
                (Rule::SIGNAL, range.end)
            } else if let Ok(Some(row)) = rows.next_row() {
                (arch::rule_of_row(row, operations), row.end_address())
            } else {
                (Rule::UNSUPPORTED, range.end)
            };
            if end > address {
                self.rows
                    .push((address, if is_entry { Rule::OUTERMOST } else { rule }));
                address = end;
            }
        }
        self.rows.push((range.end, Rule::default()));
        Ok(())
    }

    /// Works out rules from the instructions, for the code that is not `covered`.
    fn derive(&mut self, image: &Image, covered: &RangeSet<u64>) {
        let symbols: Vec<u64> = image.symbols.addresses().collect();
        let mut budget = MOST_DERIVED_BYTES;
        for gap in image.code.iter().flat_map(|code| covered.gaps(code)) {
            let known = &symbols[symbols.partition_point(|&address| address < gap.start)..];
            let known = &known[..known.partition_point(|&address| address < gap.end)];
            let size = gap.end - gap.start;
            // Most gaps are the padding between two functions.
            let is_padding = size < 16 && known.is_empty() && !gap.contains(&image.entry);
            if is_padding || size > budget {
                continue;
            }
            budget -= size;
            let (rows, starts) =
                arch::derive_rules(gap.start, &image.bytes(gap.start, size), known, image.entry);
            self.rows.extend(rows);
            let ends = starts.iter().skip(1).chain([&gap.end]);
            self.functions
                .extend(starts.iter().zip(ends).map(|(&start, &end)| start..end));
        }
    }
}

//! Lines and inlined calls.

use super::demangle::demangle;
use crate::objects::elf::{Elf, Image, section};
use anyhow::Result;
use gimli::{DwarfSections, EndianSlice, LittleEndian, SectionId};
use std::borrow::Cow;
use std::sync::Arc;

/// More calls than this at one address are dropped.
const MOST_INLINED_CALLS: usize = 256;

/// A function that is active at an address, and the line that it has reached.
#[derive(Clone, Default)]
pub struct Call {
    pub function: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

fn sections<'a>(elf: &Elf<'a>) -> Result<DwarfSections<Cow<'a, [u8]>>> {
    DwarfSections::load(|id| {
        // Variables' locations and macros are the bulk of a debug file, and are not needed.
        use SectionId::*;
        if matches!(
            id,
            DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugTypes | DebugNames
        ) {
            return Ok(Cow::default());
        }
        Ok(section(elf, id.name())?
            .map(|(_, data)| data)
            .unwrap_or_default())
    })
}

/// For each address, the calls from the innermost inlined one outwards. Stops early if `hurry` says
/// so.
pub fn calls_at(
    image: &Image,
    supplement: Option<&Image>,
    addresses: &[u64],
    hurry: impl Fn() -> bool,
) -> Result<Vec<Vec<Call>>> {
    image.read(|main| match supplement {
        Some(supplement) => {
            supplement.read(|supplement| look_up(main, Some(supplement), addresses, &hurry))
        }
        None => look_up(main, None, addresses, &hurry),
    })
}

fn look_up(
    main: &Elf<'_>,
    supplement: Option<&Elf<'_>>,
    addresses: &[u64],
    hurry: impl Fn() -> bool,
) -> Result<Vec<Vec<Call>>> {
    let main = sections(main)?;
    let supplement = supplement.map(sections).transpose()?;
    let dwarf = main.borrow_with_sup(supplement.as_ref(), |data| {
        EndianSlice::new(data, LittleEndian)
    });
    let context = addr2line::Context::from_dwarf(dwarf)?;
    // Calls in one source file share one copy of its name.
    let mut file_names = foldhash::HashMap::<String, Arc<str>>::default();
    let mut calls_by_address = Vec::new();
    for &address in addresses {
        if hurry() {
            break;
        }
        let mut frames = context.find_frames(address).skip_all_loads()?;
        let mut calls = Vec::new();
        while let Some(frame) = frames.next()?
            && calls.len() < MOST_INLINED_CALLS
        {
            let file = frame.location.as_ref().and_then(|location| location.file);
            calls.push(Call {
                function: frame
                    .function
                    .map(|function| demangle(function.name.slice())),
                file: file.map(|file| {
                    file_names
                        .entry(file.into())
                        .or_insert_with(|| file.into())
                        .clone()
                }),
                line: frame.location.and_then(|location| location.line),
            });
        }
        calls_by_address.push(calls);
    }
    Ok(calls_by_address)
}

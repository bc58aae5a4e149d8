//! Lines and inlined calls.

use super::demangle::demangle;
use crate::objects::elf::{Elf, Image, section};
use anyhow::Result;
use gimli::{DwarfSections, EndianSlice, LittleEndian, SectionId};
use std::borrow::Cow;
use std::sync::Arc;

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
        let unused = matches!(id, DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugTypes | DebugNames);
        Ok(if unused { None } else { section(elf, id.name())? }.map(|(_, data)| data).unwrap_or_default())
    })
}

/// For each address, the calls from the innermost inlined one outwards. Stops early if `hurry` says so.
pub fn calls_at(
    image: &Image,
    supplement: Option<&Image>,
    addresses: &[u64],
    hurry: impl Fn() -> bool,
) -> Result<Vec<Vec<Call>>> {
    let look_up = |main: &Elf<'_>, shared: Option<&Elf<'_>>| {
        let (main, shared) = (sections(main)?, shared.map(sections).transpose()?);
        let dwarf = main.borrow_with_sup(shared.as_ref(), |data| EndianSlice::new(data, LittleEndian));
        let context = addr2line::Context::from_dwarf(dwarf)?;
        let mut files = foldhash::HashMap::<String, Arc<str>>::default();
        let mut all = Vec::new();
        for &address in addresses.iter().take_while(|_| !hurry()) {
            let (mut frames, mut calls) = (context.find_frames(address).skip_all_loads()?, Vec::new());
            while let Some(frame) = frames.next()?.filter(|_| calls.len() < 256) {
                let file = frame.location.as_ref().and_then(|location| location.file);
                calls.push(Call {
                    function: frame.function.map(|function| demangle(function.name.slice())),
                    file: file.map(|file| files.entry(file.into()).or_insert_with(|| file.into()).clone()),
                    line: frame.location.and_then(|location| location.line),
                });
            }
            all.push(calls);
        }
        Ok(all)
    };
    image.read(|main| match supplement {
        Some(supplement) => supplement.read(|shared| look_up(main, Some(shared))),
        None => look_up(main, None),
    })
}

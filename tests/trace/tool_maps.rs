//! Opens the BPF maps of a tool that a test has started.
#![allow(dead_code)]

use libbpf_rs::btf::types::{DataSec, MemberAttr, Struct};
use libbpf_rs::btf::{Btf, BtfType};
use libbpf_rs::{HasSize, MapCore, MapFlags, MapHandle};
use std::ops::Range;

/// The values of one field of fdinfo, over all the descriptors of the process.
fn ids(pid: u32, field: &str) -> Vec<u32> {
    let mut ids = Vec::new();
    for entry in std::fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap() {
        // A descriptor may have been closed since it was listed.
        let info = std::fs::read_to_string(entry.unwrap().path()).unwrap_or_default();
        ids.extend(
            info.lines()
                .filter_map(|line| line.strip_prefix(field)?.trim().parse::<u32>().ok()),
        );
    }
    ids
}

/// The kernel keeps 15 bytes of a name, and libbpf puts the program's name before that of `.bss`.
pub fn map_of(pid: u32, name: &str) -> MapHandle {
    let name = &name[..name.len().min(15)];
    let mut maps = ids(pid, "map_id:")
        .into_iter()
        .map(|id| MapHandle::from_map_id(id).unwrap());
    maps.find(|map| map.name().to_string_lossy().ends_with(name))
        .unwrap_or_else(|| panic!("no map {name}"))
}

/// A section of a program's global variables is a map with one value.
pub struct Globals {
    map: MapHandle,
    section: &'static str,
    btf: Btf<'static>,
    pub bytes: Vec<u8>,
}

impl Globals {
    const KEY: [u8; 4] = [0; 4];

    pub fn read(pid: u32, section: &'static str) -> Self {
        let map = map_of(pid, section);
        let bytes = map.lookup(&Self::KEY, MapFlags::ANY).unwrap().unwrap();
        Self {
            map,
            section,
            btf: Btf::from_prog_id(ids(pid, "prog_id:")[0]).unwrap(),
            bytes,
        }
    }

    pub fn write(&self) {
        self.map
            .update(&Self::KEY, &self.bytes, MapFlags::ANY)
            .unwrap();
    }

    /// Where a variable is in `bytes`.
    pub fn variable(&self, name: &str) -> Range<usize> {
        let section: DataSec<'_> = self.btf.type_by_name(self.section).unwrap();
        let has_name = |id| {
            self.btf
                .type_by_id::<BtfType<'_>>(id)
                .unwrap()
                .name()
                .is_some_and(|it| it == name)
        };
        let found = section
            .iter()
            .find(|variable| has_name(variable.ty))
            .unwrap();
        found.offset as usize..found.offset as usize + found.size
    }

    pub fn size_of(&self, structure: &str) -> usize {
        self.btf
            .type_by_name::<Struct<'_>>(structure)
            .unwrap()
            .size()
    }

    pub fn offset_of(&self, structure: &str, field: &str) -> usize {
        let structure: Struct<'_> = self.btf.type_by_name(structure).unwrap();
        match structure
            .iter()
            .find(|member| member.name.is_some_and(|it| it == field))
            .unwrap()
            .attr
        {
            MemberAttr::Normal { offset } | MemberAttr::BitField { offset, .. } => {
                offset as usize / 8
            }
        }
    }

    pub fn word(&self, at: usize) -> u64 {
        u64::from_ne_bytes(*self.bytes[at..].first_chunk().unwrap())
    }

    pub fn set_word(&mut self, at: usize, word: u64) {
        self.bytes[at..at + 8].copy_from_slice(&word.to_ne_bytes());
    }
}

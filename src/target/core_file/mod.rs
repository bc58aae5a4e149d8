//! The image of a process in a core file, as the kernel or gcore writes one.
//!
//! Nothing in the file is trusted. It is never mapped, since it may still be being written.

mod contents;
mod headers;
mod layout;
mod modules;
mod notes;
#[cfg(test)]
mod tests;

pub use modules::Places;

use crate::arch::{counts_events, dumped};
use crate::files::{KeptFile, open_regular};
use crate::image::{
    self, Mapping, Memory, Page, PageStates, ProcessImage, SharedMemory, Summary, ThreadState,
};
use crate::text::{from_bytes, hex, human_bytes};
use anyhow::{Context, Result, ensure};
use contents::Contents;
use headers::Headers;
use layout::{Area, Layout, State, within};
use notes::{Notes, Thread};
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use std::ffi::OsString;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Clone)]
pub struct Core {
    dump: Arc<Dump>,
    threads: Arc<[ThreadState]>,
}

struct Dump {
    file: File,
    headers: Headers,
    notes: Notes,
    contents: Contents,
    layout: Layout,
}

impl Core {
    pub fn open(path: &Path, places: &Places) -> Result<Self> {
        let file = open_regular(path)?;
        let mut headers = Headers::read(&file, path)?;
        let notes = Notes::parse(&std::mem::take(&mut headers.notes))?;
        let page_size = notes.auxiliary(libc::AT_PAGESZ).unwrap_or(0);
        ensure!(
            page_size == procfs::page_size(),
            "it is from a machine with pages of {}; read it with memtap on one of those",
            human_bytes(page_size)
        );
        let contents = Contents::of(&file, &headers)?;
        let layout = Layout::of(&file, &headers, &notes, &contents, places)?;
        let stack = notes
            .auxiliary(libc::AT_RANDOM)
            .and_then(|it| layout.area_at(it));
        ensure!(
            stack.is_some_and(|stack| !stack.place.is_empty()),
            "it has none of the process's own memory; set /proc/PID/coredump_filter to 0x33, and \
             make the core again"
        );
        let dump = Dump {
            file,
            headers,
            notes,
            contents,
            layout,
        };
        let threads = dump.notes.threads.iter().map(|it| dump.state_of(it));
        Ok(Self {
            threads: threads.collect(),
            dump: Arc::new(dump),
        })
    }

    /// If it is cut short: its length, and the length that it should have.
    pub fn truncation(&self) -> Option<(u64, u64)> {
        let headers = &self.dump.headers;
        (headers.length < headers.whole_length).then_some((headers.length, headers.whole_length))
    }

    /// Of the memory that the process could write to: how much the core does not have.
    pub fn missing_bytes(&self) -> u64 {
        let pages = self.dump.layout.pages.iter();
        let missing = pages.filter(|(_, state)| **state == State::Missing);
        missing.map(|(it, _)| it.end - it.start).sum()
    }

    /// Whether it tells a page of zeros that was in memory from one that was never touched.
    pub fn knows_what_was_resident(&self) -> bool {
        self.dump.contents.is_exact
    }

    /// Whether a thread was waiting for events, whose pointers only the kernel has.
    pub fn waits_for_events(&self) -> bool {
        let mut threads = self.dump.notes.threads.iter().zip(&*self.threads);
        threads.any(|(thread, state)| {
            state.words_across_call.is_some() && counts_events(dumped::call_number(&thread.general))
        })
    }

    /// Whether it says which files were the program and its libraries.
    pub fn identifies_files(&self) -> bool {
        !self.dump.layout.modules.is_empty()
    }

    /// The path of each of those that has not been found, and its build id.
    pub fn files_not_found(&self) -> Vec<(String, Option<String>)> {
        let modules = self.dump.layout.modules.iter();
        let not_found = modules.filter(|module| module.file.is_none());
        not_found
            .map(|it| (from_bytes(&it.path), it.head.build_id.as_deref().map(hex)))
            .collect()
    }
}

impl Dump {
    fn state_of(&self, thread: &Thread) -> ThreadState {
        let thread_pointer = dumped::thread_pointer(&thread.general, &thread.storage);
        let mut general = dumped::general_words(&thread.general);
        general.push(thread_pointer);
        let code_at = |address| {
            let mut bytes = [0; 4];
            (self.read(address, &mut bytes) == bytes.len()).then(|| u32::from_le_bytes(bytes))
        };
        let kept = dumped::vectors_across_call(&thread.general, &thread.floating_point, code_at);
        let mut words = [&general[..], &thread.floating_point, &thread.extended].concat();
        words.retain(|&word| word != 0);
        ThreadState {
            cursor: dumped::cursor(&thread.general),
            thread_pointer,
            words,
            words_across_call: kept.map(|vectors| [general, vectors].concat()),
        }
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> usize {
        let mut done = 0;
        while done < bytes.len() {
            match self.read_piece(address + done as u64, &mut bytes[done..]) {
                Some(read @ 1..) => done += read,
                _ => break,
            }
        }
        done
    }

    /// Reads for as long as the bytes come from one place.
    fn read_piece(&self, address: u64, bytes: &mut [u8]) -> Option<usize> {
        let area = self.layout.area_at(address)?;
        let (start, end) = area.mapping.address;
        let dumped = self.contents.dumped.get(&address);
        let known = self.layout.pages.get_key_value(&address);
        let end = dumped
            .or(known.map(|(run, _)| run))
            .map_or(end, |run| run.end.min(end));
        let length = (end - address).min(bytes.len() as u64) as usize;
        let bytes = &mut bytes[..length];
        if dumped.is_some() {
            let offset = area.place.start + (address - start);
            return self.file.read_exact_at(bytes, offset).ok().map(|()| length);
        }
        match known {
            Some((_, State::OfFile)) => {
                let file = self.layout.modules[area.module?].file.as_ref()?;
                let read = file.read_at(bytes, area.mapping.offset + (address - start));
                let read = read.ok().filter(|&read| read > 0)?;
                // In memory, zeros follow the end of a file to the end of its page.
                let page_end = (address + read as u64).next_multiple_of(procfs::page_size());
                let padded = length.min((page_end - address) as usize);
                bytes[read..padded].fill(0);
                Some(padded)
            }
            None if area.path.is_empty() => {
                bytes.fill(0);
                Some(length)
            }
            _ => None,
        }
    }
}

impl Memory for Core {
    fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        self.dump.read(address, bytes)
    }
}

impl PageStates for Core {
    fn pages(&self, start: u64, count: u64) -> Result<Vec<Page>> {
        let page_size = procfs::page_size();
        let start = start - start % page_size;
        let range =
            headers::span(start, count * page_size).context("no process has that address")?;
        let mut pages = vec![Page::of_entry(0); count as usize];
        let index = |address: u64| ((address.clamp(start, range.end) - start) / page_size) as usize;
        for (run, state) in self.dump.layout.pages.overlapping(&range) {
            pages[index(run.start)..index(run.end)].fill(state.page());
        }
        Ok(pages)
    }
}

struct Shared {
    core: Core,
    addresses: Range<u64>,
}

impl SharedMemory for Shared {
    fn runs(&self) -> Vec<Range<u64>> {
        within(&self.core.dump.contents.not_zero, &self.addresses)
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> std::io::Result<()> {
        match self.core.read_some(address, bytes) == bytes.len() {
            true => Ok(()),
            false => Err(std::io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl ProcessImage for Core {
    fn memory(&self) -> Result<Box<dyn Memory>> {
        Ok(Box::new(self.clone()))
    }

    fn page_states(&self) -> Result<Box<dyn PageStates>> {
        Ok(Box::new(self.clone()))
    }

    fn detailed_mappings(&self) -> Result<Vec<MemoryMap>> {
        let areas = self.dump.layout.areas.iter();
        Ok(areas.map(|area| area.mapping.clone()).collect())
    }

    fn exact_mappings(&self) -> Result<Vec<Mapping>> {
        Ok(self.dump.layout.areas.iter().map(exact_mapping).collect())
    }

    fn shared_memory(
        &self,
        mapping: &MemoryMap,
    ) -> Result<Option<Box<dyn SharedMemory>>, &'static str> {
        let addresses = image::range_of(mapping);
        if self.dump.contents.dumped.gaps(&addresses).next().is_some() {
            return Err("some of its shared memory is not in the core file");
        }
        let core = self.clone();
        Ok(Some(Box::new(Shared { core, addresses })))
    }

    fn random_bytes(&self) -> Option<u64> {
        self.dump.notes.auxiliary(libc::AT_RANDOM)
    }

    fn thread_ids(&self) -> Vec<i32> {
        self.dump.notes.threads.iter().map(|it| it.tid).collect()
    }

    fn thread_states(&self) -> Vec<Option<&ThreadState>> {
        self.threads.iter().map(Some).collect()
    }

    fn waiting_stack_pointer(&self, tid: i32) -> Option<u64> {
        let index = self
            .dump
            .notes
            .threads
            .iter()
            .position(|it| it.tid == tid)?;
        Some(self.threads[index].cursor.sp)
    }

    /// From there up are the number of arguments, pointers to those and to the environment, the
    /// auxiliary vector, and the random bytes.
    fn stack_start(&self) -> Option<u64> {
        const MOST_BYTES: u64 = 8 << 20;
        const MOST_ARGUMENTS: u64 = 1 << 20;
        let end = self.random_bytes()?;
        let stack = &self.dump.layout.area_at(end)?.mapping;
        let start = stack.address.0.max(end.saturating_sub(MOST_BYTES) / 8 * 8);
        let mut bytes = vec![0; (end - start) as usize];
        let read = self.read_some(start, &mut bytes);
        let words = notes::words(&bytes[..read]);
        let first_pair = self.dump.notes.auxv.get(..2)?;
        let vector = words.windows(2).rposition(|pair| pair == first_pair)?;
        let is_count = |word: &u64| (1..MOST_ARGUMENTS).contains(word);
        Some(start + 8 * words[..vector].iter().rposition(is_count)? as u64)
    }

    fn program(&self) -> Option<PathBuf> {
        let entry = self.dump.notes.auxiliary(libc::AT_ENTRY)?;
        let path = &self.dump.layout.area_at(entry)?.path;
        Some(OsString::from_vec(path.clone()).into())
    }

    fn mapped_file(&self, mapping: &MemoryMap) -> Option<KeptFile> {
        let module = self.dump.layout.module_at(mapping.address.0)?;
        modules::reopened(module.file.as_ref()?)
    }

    fn summary(&self) -> Option<Summary> {
        let notes = &self.dump.notes;
        Some(Summary {
            pid: notes.pid,
            comm: notes.comm.clone(),
            threads: notes.threads.len(),
            is_forked: notes.is_forked,
            page_table_bytes: 0,
        })
    }
}

fn exact_mapping(area: &Area) -> Mapping {
    let mapping = &area.mapping;
    let letter = |permission, letter| match mapping.perms.contains(permission) {
        true => letter,
        false => b'-',
    };
    let undeleted = area.path.strip_suffix(b" (deleted)");
    let path: &[u8] = match mapping.pathname {
        MMapPath::Heap => b"[heap]",
        MMapPath::Stack => b"[stack]",
        MMapPath::Vdso => b"[vdso]",
        _ => undeleted.unwrap_or(&area.path),
    };
    Mapping {
        range: image::range_of(mapping),
        permissions: [
            letter(MMPermissions::READ, b'r'),
            letter(MMPermissions::WRITE, b'w'),
            letter(MMPermissions::EXECUTE, b'x'),
            if area.is_shared() { b's' } else { b'p' },
        ],
        offset: mapping.offset,
        inode: mapping.inode,
        device: b"00:00".into(),
        path: path.into(),
        is_deleted: undeleted.is_some(),
    }
}

//! Takes one of our breakpoints out of a file to which a process has copied its code.
//!
//! Other processes may run that file too, and a shared mapping of it cannot be repaired in any other
//! way.

use crate::arch::BREAKPOINT;
use crate::files::has_server;
use crate::target::ptracer::Breakpoint;
use crate::target::{Mapping, Memory, Status, mapped_path};
use anyhow::{Result, ensure};
use memmap2::MmapOptions;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};

/// `mapping` is what the thread has at the breakpoint's address.
pub fn repair(tid: i32, mapping: &Mapping, breakpoint: &Breakpoint) -> Result<()> {
    let path = mapped_path(tid, &mapping.range);
    let mut options = File::options();
    let place = options.read(true).custom_flags(libc::O_PATH).open(path)?;
    // Every held process would wait with us, and the server may be one of them.
    ensure!(!has_server(place.as_raw_fd(), tid));
    // The process chooses both the file and the bytes. So this must be a file that it could have
    // written, and that has been written since.
    let facts = place.metadata()?;
    let user = Status::of(tid).and_then(|status| status.number("Uid"));
    ensure!(facts.is_file() && user == Some(facts.uid().into()));
    ensure!(facts.ctime() >= breakpoint.absent_at);

    // Without that flag, a lease would keep us waiting.
    options.custom_flags(libc::O_NONBLOCK);
    let own_path = format!("/proc/self/fd/{}", place.as_raw_fd());
    let offset = mapping.offset + (breakpoint.address - mapping.range.start);
    let mut found = BREAKPOINT;
    options.open(&own_path)?.read_exact_at(&mut found, offset)?;
    ensure!(found == BREAKPOINT);
    let file = options.write(true).open(&own_path)?;
    write_code(&file, offset, breakpoint.original())
}

/// hugetlbfs has no `write`, and maps only whole pages of its own size.
fn write_code(file: &File, offset: u64, bytes: &[u8]) -> Result<()> {
    let page_bytes = file.metadata()?.blksize().max(procfs::page_size());
    let page = MmapOptions::new()
        .offset(offset - offset % page_bytes)
        .len(page_bytes as usize)
        .map_raw(file)?;
    // arm64 renews its cached instructions only after a write to an executable mapping.
    let protection = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
    // SAFETY: the mapping is ours, and nothing refers to its bytes.
    unsafe { libc::mprotect(page.as_mut_ptr().cast(), page.len(), protection) };
    // Unlike a store, this raises no SIGBUS if the file has just been truncated.
    let own = Memory::writable(std::process::id() as i32)?;
    Ok(own.write(page.as_ptr() as u64 + offset % page_bytes, bytes)?)
}

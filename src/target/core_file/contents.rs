//! Tells which of a core's pages were in memory, which nothing in it says outright.
//!
//! The kernel leaves a hole in the file for each page that was never touched. gcore writes zeros,
//! and so does the kernel into a pipe. Then all that can be done is to take every page of zeros for
//! one that was never touched.

use super::headers::{Headers, Segment};
use crate::image::BYTES_PER_READ;
use anyhow::Result;
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};
use rangemap::RangeSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Addresses, in whole pages.
#[derive(Default)]
pub struct Contents {
    /// All that the file has. It may have been cut short.
    pub dumped: RangeSet<u64>,
    /// The part that is no hole in the file.
    written: RangeSet<u64>,
    pub not_zero: RangeSet<u64>,
    /// Whether the holes are the kernel's own.
    pub is_exact: bool,
}

impl Contents {
    pub fn of(file: &File, headers: &Headers) -> Result<Self> {
        let page_size = procfs::page_size();
        let mut contents = Self::default();
        let mut has_fine_hole = false;
        let mut buffer = vec![0; BYTES_PER_READ as usize];
        for segment in &headers.segments {
            let place = &segment.place;
            let length = place.end.min(headers.length).saturating_sub(place.start);
            let place = place.start..place.start + length - length % page_size;
            if place.is_empty() {
                continue;
            }
            contents.dumped.insert(addresses(segment, &place));
            for data in data_in(file, &place) {
                has_fine_hole |= data.end < place.end && data.end % (2 * page_size) == page_size;
                contents.written.insert(addresses(segment, &data));
                contents.add_pages(file, segment, data, &mut buffer)?;
            }
        }
        // A program that unpacks or copies a file makes holes too. But those are coarser than a
        // page, or else they take every page of zeros.
        contents.is_exact =
            headers.is_kernels && has_fine_hole && contents.written != contents.not_zero;
        Ok(contents)
    }

    fn add_pages(
        &mut self,
        file: &File,
        segment: &Segment,
        data: Range<u64>,
        buffer: &mut [u8],
    ) -> Result<()> {
        let page_size = procfs::page_size();
        let zeros = vec![0; page_size as usize];
        for start in data.clone().step_by(buffer.len()) {
            let bytes = &mut buffer[..(data.end - start).min(BYTES_PER_READ) as usize];
            file.read_exact_at(bytes, start)?;
            let are_zero: Vec<bool> = bytes.chunks(zeros.len()).map(|it| it == zeros).collect();
            let mut end = start;
            for run in are_zero.chunk_by(|one, next| one == next) {
                let place = end..end + run.len() as u64 * page_size;
                end = place.end;
                if !run[0] {
                    self.not_zero.insert(addresses(segment, &place));
                }
            }
        }
        Ok(())
    }

    /// Of anonymous memory.
    pub fn resident(&self) -> &RangeSet<u64> {
        if self.is_exact {
            &self.written
        } else {
            &self.not_zero
        }
    }
}

fn addresses(segment: &Segment, place: &Range<u64>) -> Range<u64> {
    let address = |offset: u64| segment.addresses.start + (offset - segment.place.start);
    address(place.start)..address(place.end)
}

/// The parts of it that are no holes, widened to the pages of the segment that begins there.
fn data_in(file: &File, place: &Range<u64>) -> Vec<Range<u64>> {
    let page_size = procfs::page_size();
    let seek = |from: u64, whence| lseek(file, from as i64, whence).map(|offset| offset as u64);
    let mut found = Vec::new();
    let mut done = place.start;
    while done < place.end {
        let data = match seek(done, Whence::SeekData) {
            Ok(data) if data < place.end => data.max(done),
            Ok(_) | Err(Errno::ENXIO) => break,
            Err(_) => done,
        };
        let hole = seek(data, Whence::SeekHole).unwrap_or(place.end);
        let hole = hole.clamp(data + 1, place.end);
        done = place.start + (hole - place.start).next_multiple_of(page_size);
        found.push(data - (data - place.start) % page_size..done);
    }
    found
}

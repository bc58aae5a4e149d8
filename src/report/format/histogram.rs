//! SystemTap's logarithmic histogram.

use crate::model::{Bucket, bucket_of};
use std::io::{Result, Write};

const BAR_WIDTH: usize = 50;

pub fn write(buckets: &[Bucket], out: &mut dyn Write) -> Result<()> {
    let sizes = || buckets.iter().map(|bucket| bucket_of(bucket.size));
    let (Some(first), Some(last)) = (sizes().min(), sizes().max()) else {
        return Ok(());
    };
    let count_per_mark = buckets
        .iter()
        .map(|bucket| bucket.count.div_ceil(BAR_WIDTH as u64))
        .max()
        .unwrap_or(1)
        .max(1);
    let width = last.to_string().len().max(5);
    writeln!(out, "{:>width$} |{} count", "value", "-".repeat(BAR_WIDTH))?;
    // Every bucket from the first to the last has a line, even if it is empty. The sizes go 0, 1,
    // 2, 4 and so on.
    let mut size = first;
    loop {
        let count = buckets
            .iter()
            .find(|bucket| bucket_of(bucket.size) == size)
            .map_or(0, |bucket| bucket.count);
        writeln!(
            out,
            "{size:>width$} |{:<BAR_WIDTH$} {count}",
            "@".repeat((count / count_per_mark) as usize)
        )?;
        if size >= last {
            return Ok(());
        }
        size = (size * 2).max(1);
    }
}

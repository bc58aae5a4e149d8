//! SystemTap's logarithmic histogram.

use crate::model::{Bucket, bucket_of};
use std::io::{Result, Write};

const BAR: usize = 50;

pub fn write(buckets: &[Bucket], out: &mut dyn Write) -> Result<()> {
    let sizes = || buckets.iter().map(|bucket| bucket_of(bucket.size));
    let (Some(first), Some(last)) = (sizes().min(), sizes().max()) else { return Ok(()) };
    let per_mark = buckets.iter().map(|bucket| bucket.count.div_ceil(BAR as u64)).max().unwrap_or(1).max(1);
    let width = last.to_string().len().max(5);
    writeln!(out, "{:>width$} |{} count", "value", "-".repeat(BAR))?;
    for size in std::iter::successors(Some(first), |&size| (size < last).then(|| (size * 2).max(1))) {
        let count = buckets.iter().find(|bucket| bucket_of(bucket.size) == size).map_or(0, |bucket| bucket.count);
        writeln!(out, "{size:>width$} |{:<BAR$} {count}", "@".repeat((count / per_mark) as usize))?;
    }
    Ok(())
}

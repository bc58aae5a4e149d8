//! Sizes, times and percentages, as people type them.

use std::time::Duration;

/// The number, and the unit after it.
fn split(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    (number, unit.trim_start())
}

pub fn size(text: &str) -> Result<u64, String> {
    parse_size(text).ok_or_else(|| "write a size such as 4096, 4k, 1.5M or 2GiB".into())
}

fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = split(text);
    let scale: u64 = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        "t" | "tb" | "tib" => 1 << 40,
        _ => return None,
    };
    if let Ok(whole) = number.parse::<u64>() {
        return whole.checked_mul(scale);
    }
    // A fraction needs a unit larger than a byte, and the result must fit in 64 bits.
    let bytes = number.parse::<f64>().ok()? * scale as f64;
    if scale > 1 && bytes < 1e19 {
        Some(bytes as u64)
    } else {
        None
    }
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 86_400);
    let (number, unit) = split(text);
    let parsed = match unit {
        "" => number
            .parse()
            .ok()
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
        // To humantime this is months, and to most people minutes.
        "M" => None,
        _ => humantime::parse_duration(text.trim()).ok(),
    };
    parsed
        .filter(|&time| time <= TEN_YEARS)
        .ok_or_else(|| "write a time such as 30s, 500ms, 5m or 2h".into())
}

/// A duration that is not zero.
pub fn period(text: &str) -> Result<Duration, String> {
    let time = duration(text)?;
    if time.is_zero() {
        return Err("the time must be more than zero".into());
    }
    Ok(time)
}

/// As a fraction of one.
/// A limit, as a share. `none` is one that is never reached.
pub fn percent(text: &str) -> Result<f64, String> {
    if text == "none" {
        return Ok(f64::INFINITY);
    }
    let (number, unit) = split(text);
    match number.parse::<f64>() {
        Ok(percent) if unit == "%" && percent > 0.0 && percent < 100.0 => Ok(percent / 100.0),
        _ => {
            Err("write a percentage between 0 and 100, with its sign, such as 20%, or none".into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        assert_eq!(
            ["4096", "4k", "4K", "4KB", "4KiB", "4 kib", "4096B"].map(size),
            [const { Ok(4096) }; 7]
        );
        assert_eq!(size("1.5M"), Ok(3 << 19));
        assert!(
            ["", "k", "-1", "1.5", "4x", "4ib", "99999999999T", "1,000"]
                .iter()
                .all(|text| size(text).is_err())
        );
    }

    #[test]
    fn times() {
        let millis = ["500ms", "30", "0.5", "1.5s", "5m", "2h", "1m30s"]
            .map(|text| duration(text).unwrap().as_millis());
        assert_eq!(millis, [500, 30_000, 500, 1500, 300_000, 7_200_000, 90_000]);
        assert!(
            ["", "s", "-1", "5M", "1e99", "5 parsecs"]
                .iter()
                .all(|text| duration(text).is_err())
        );
        assert!(period("0").is_err());
    }
}

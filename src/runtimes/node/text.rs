//! The characters of V8's strings, which take one byte each, in Latin-1, or two, in UTF-16.

#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub bytes: &'a [u8],
    pub is_wide: bool,
}

impl Text<'_> {
    fn units(&self) -> impl Iterator<Item = u16> {
        let width = 1 + usize::from(self.is_wide);
        self.bytes.chunks_exact(width).map(|unit| match *unit {
            [first, second] => u16::from_ne_bytes([first, second]),
            _ => unit[0].into(),
        })
    }

    pub fn decoded(&self, most_units: usize) -> String {
        String::from_utf16_lossy(&self.units().take(most_units).collect::<Vec<_>>())
    }
}

/// Where a script's lines end. V8 works that out only once it needs a line itself.
pub struct Lines {
    ends: Vec<u32>,
    /// The number of characters that have been looked at.
    known: u32,
}

impl Lines {
    pub fn of(source: Text<'_>) -> Self {
        let mut ends = Vec::new();
        let mut known = 0;
        let mut previous = 0;
        for unit in source.units() {
            if (previous, unit) == (0x0d, 0x0a) {
                ends.pop();
            }
            if matches!(unit, 0x0a | 0x0d | 0x2028 | 0x2029) {
                ends.push(known);
            }
            previous = unit;
            known += 1;
        }
        Self { ends, known }
    }

    /// Lines count from 1.
    pub fn line_at(&self, offset: u32) -> Option<u32> {
        let before = self.ends.partition_point(|&end| end < offset);
        (offset <= self.known).then_some(before as u32 + 1)
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.ends[..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_ending_that_javascript_has_counts_once() {
        let source = "a\nb\r\nc\rd\u{2028}\u{1f600}e\u{2029}f";
        let bytes: Vec<u8> = source.encode_utf16().flat_map(u16::to_ne_bytes).collect();
        let text = Text {
            bytes: &bytes,
            is_wide: true,
        };
        assert_eq!(text.decoded(99), source);
        let lines = Lines::of(text);
        let found = [0, 1, 2, 4, 5, 7, 11, 13].map(|offset| lines.line_at(offset).unwrap());
        assert_eq!(found, [1, 1, 2, 2, 3, 4, 5, 6]);
        assert_eq!(lines.line_at(15), None);
    }

    #[test]
    fn narrow_text_is_latin_1() {
        let text = Text {
            bytes: b"caf\xe9s",
            is_wide: false,
        };
        assert_eq!(text.decoded(4), "café");
    }
}

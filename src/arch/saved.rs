//! A part of every processor's unwind rule.

/// Where the caller's value of a register is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Saved {
    #[default]
    Unchanged,
    Lost,
    /// In words from the CFA, unless the rule says otherwise.
    At(i8),
}

impl Saved {
    /// BPF's form of the rule keeps the two highest values for `Unchanged` and `Lost`.
    pub(super) fn at_offset(bytes: i64) -> Self {
        match i8::try_from(bytes / 8) {
            Ok(words @ ..126) if bytes % 8 == 0 => Self::At(words),
            _ => Self::Lost,
        }
    }
}

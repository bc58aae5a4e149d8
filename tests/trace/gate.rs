//! The verdict of `--fail-over`.

//! Debug information that is kept outside the code.

//! ELF files and their symbols, read on the assumption that the target is hostile.

mod image;
mod reader;
mod root;
mod symbols;

pub use image::Image;
pub use reader::{Elf, section};
pub use root::{Root, open_regular};
pub use symbols::Symbols;

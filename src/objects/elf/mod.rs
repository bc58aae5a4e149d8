//! ELF files and their symbols, read on the assumption that the target is hostile.

mod image;
mod reader;
mod symbols;

pub use image::Image;
pub use reader::{Elf, section};
pub use symbols::Symbols;

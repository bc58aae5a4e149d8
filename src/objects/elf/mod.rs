//! ELF files and their symbols, read on the assumption that the target is hostile.

mod image;
mod loaded;
mod reader;
mod slots;
mod symbols;

pub use image::Image;
pub use reader::{Elf, section};
pub use slots::Slots;
pub use symbols::{Symbol, Symbols};

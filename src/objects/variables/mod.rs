//! A file's global, static and thread-local variables, and their types. They give names to the
//! paths by which a heap is held, such as `server.db.dict`.
//!
//! `symbols` needs no debug information. The rest is in layers over DWARF: `sections`, `units` and
//! `entries` read it, `index` finds things in it, `resolve` and `records` fill the table of
//! `types` from it, and `layout` answers what is at an offset. `cpp` and `rust` know the standard
//! libraries.

mod cpp;
mod declarations;
mod entries;
mod index;
mod layout;
mod records;
mod resolve;
mod rust;
mod sections;
mod symbols;
#[cfg(test)]
mod tests;
mod thread_locals;
mod type_names;
mod types;
mod units;

pub use declarations::{Declarations, Declared};
pub use entries::Address;
pub use symbols::Variables;
pub use type_names::short_type_name;
pub use types::TypeId;

//! A file's global, static and thread-local variables, and their types. They give names to the
//! paths by which a heap is held, such as `server.db.dict`.

mod declarations;
mod symbols;
mod type_names;

pub use declarations::{Address, Declarations, Declared, Member, TypeId};
pub use symbols::{Storage, Variable, Variables};
pub use type_names::short_type_name;

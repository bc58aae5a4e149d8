//! Names places in a file that is not on this machine, from a debug file with its build id.

use super::debug_files::DebugFiles;
use super::dwarf;
use super::namer::{Naming, frames_at};
use crate::limits::Limits;
use crate::log::Log;
use crate::model::Frame;
use crate::objects::Object;

pub struct NamerById {
    debug_files: DebugFiles,
    log: Log,
}

impl NamerById {
    pub fn new(naming: &Naming, log: &Log) -> Self {
        Self {
            debug_files: DebugFiles::new(&naming.debug_dirs, log.clone()),
            log: log.clone(),
        }
    }

    /// For each address, which are sorted: its inlined calls and then its function. None if there
    /// is no debug file. `in_module` has the module and the build id.
    pub fn name(&mut self, in_module: &Frame, addresses: &[u64]) -> Option<Vec<Vec<Frame>>> {
        let module = in_module.module.as_deref()?;
        let id = in_module.build_id.as_deref()?;
        let byte = |index| u8::from_str_radix(id.get(index..index + 2)?, 16).ok();
        let id: Vec<u8> = (0..id.len()).step_by(2).map(byte).collect::<Option<_>>()?;
        let object = Object {
            path: module.into(),
            ..Object::default()
        };
        let debug = self
            .debug_files
            .find_by_id(&object, &id, Limits::default().file_bytes())?;
        let supplement = self.debug_files.supplement(&object, &debug);
        let mut calls = dwarf::calls_at(&debug, supplement.as_ref(), addresses, || false)
            .unwrap_or_else(|error| {
                self.log.warn(format!("no lines for {module}: {error:#}"));
                Vec::new()
            });
        calls.resize(addresses.len(), Vec::new());
        Some(
            addresses
                .iter()
                .zip(calls)
                .map(|(&at, calls)| frames_at(at, calls, &debug, None, in_module))
                .collect(),
        )
    }
}

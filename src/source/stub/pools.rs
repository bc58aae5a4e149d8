//! Decides whether the stub can get in front of a runtime's pools in one process.

use crate::log::Log;
use crate::objects::Object;
use crate::objects::allocators::Pools;
use crate::runtimes;
use crate::target::{self, Memory};
use crate::text::from_bytes;
use std::sync::Arc;

/// None if the file has no pools, or the process does not use them as they were built. It may have
/// chosen another allocator, have a profiler of its own in the tables, or not be loaded yet.
pub fn usable_pools(tid: i32, object: &Object, bias: u64, log: &Log) -> Option<Arc<Pools>> {
    let pools = match runtimes::pools_in(object)? {
        Ok(pools) => pools,
        Err(cause) => {
            let path = from_bytes(&object.path);
            log.detail(&format!("{path}: its pools cannot be traced, as {cause}"));
            return None;
        }
    };
    let memory = Memory::of(tid).ok()?;
    let mappings = target::mappings(tid).ok()?;
    // A parent, or a tool that was killed, can have left its pointers.
    let is_in_stub =
        |address| (mappings.iter()).any(|it| it.is_stub() && it.range.contains(&address));
    let are_tables_plain = pools.hooks.iter().all(|hook| {
        let mut word = [0; 8];
        let is_read = memory.read(hook.slot.wrapping_add(bias), &mut word).is_ok();
        let pointer = u64::from_ne_bytes(word);
        is_read && (pointer == hook.function.wrapping_add(bias) || is_in_stub(pointer))
    });
    let is_code_plain = pools.closings.iter().all(|closing| {
        let address = closing.address.wrapping_add(bias);
        memory.has(address, &closing.original) || memory.has(address, &closing.bytes)
    });
    (are_tables_plain && is_code_plain).then(|| pools.clone())
}

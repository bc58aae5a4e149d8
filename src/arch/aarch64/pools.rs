//! The stub does not get in front of a runtime's pools on arm64. With no test of capacity found, a
//! runtime takes its free lists for ones that cannot be closed, and asks for no hook.

use crate::arch::{CapacityTest, HookSpec, Routines};
use anyhow::{Result, bail};

pub fn hook_glue(_spec: &HookSpec, _routines: &Routines, _address: u64) -> Result<(Vec<u8>, u64)> {
    bail!("a runtime's pools cannot be traced on arm64")
}

pub fn capacity_tests(_bytes: &[u8], _start: u64) -> Vec<CapacityTest> {
    Vec::new()
}

//! Keeps two tools from spoiling each other's trace of one process.
//!
//! Any number of tools can probe a process, but the stub's jumps lead calls past the probes, and
//! there is room for only one stub's jumps. To look at the code first is not enough, since two
//! tools can look at the same time. So each takes a lock, which the kernel drops when the tool
//! dies. It is on a folder of `/proc` that only the process's own user can open.

use crate::target::proc_path;
use anyhow::{Result, bail};
use std::fs::{File, TryLockError};

/// Held for as long as a process is traced.
pub struct Claim {
    _lock: Option<File>,
}

impl Claim {
    /// `patches` is whether this tool uses the stub.
    pub fn take(pid: i32, patches: bool) -> Result<Self> {
        // Then the process is gone, or the tool cannot look inside it either.
        let Ok(folder) = File::open(proc_path(pid, "fd")) else {
            return Ok(Self { _lock: None });
        };
        let locked = if patches {
            folder.try_lock()
        } else {
            folder.try_lock_shared()
        };
        if !matches!(locked, Err(TryLockError::WouldBlock)) {
            return Ok(Self {
                _lock: Some(folder),
            });
        }
        let how = if patches && folder.try_lock_shared().is_ok() {
            "breakpoints"
        } else {
            "a stub"
        };
        bail!("another tool is tracing process {pid} with {how}; stop that one first")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_probes_share_a_process() {
        let pid = std::process::id() as i32;
        let refusal = |patches| Claim::take(pid, patches).err().unwrap().to_string();
        let probes = [
            Claim::take(pid, false).unwrap(),
            Claim::take(pid, false).unwrap(),
        ];
        assert!(refusal(true).contains("breakpoints"));
        drop(probes);
        let _stub = Claim::take(pid, true).unwrap();
        assert!(refusal(true).contains("a stub") && refusal(false).contains("a stub"));
    }
}

//! Turns a runtime's heap profile on, and off again, by one word of the process.
//!
//! The word has the bytes for each sample, and is zero while the profile is off. We write only
//! values that no program has a reason to choose. So the word itself says whose it is, even after
//! the tool that wrote it has been killed. Each change is made while the process is paused, and only
//! if the word is as expected.

use crate::target::ptracer::{Edit, Ptracer};
use crate::target::{Memory, ProgramId, proc_path};
use anyhow::{Result, ensure};
use std::fs::{File, TryLockError};

pub struct Switch {
    pid: i32,
    address: u64,
    pub memory: Memory,
    /// Tools that count on a value of ours share a lock on this, and the last one turns it off.
    users: File,
}

impl Switch {
    /// Whatever is then seen through `memory` is of the program that would be written to.
    pub fn open(pid: i32, tid: i32, address: u64) -> Result<Self> {
        Ok(Self {
            pid,
            address,
            memory: Memory::of(tid)?,
            users: File::open(proc_path(pid, "fdinfo"))?,
        })
    }

    /// None if the process has gone, or is stuck.
    pub fn interval(&self) -> Option<u64> {
        let interval = *self.memory.words(self.address, 1).ok()?.first()?;
        // The runtime takes a negative one for off too, but we did not write that.
        Some(interval.min(i64::MAX as u64))
    }

    /// Returns false if another tool is just turning it off.
    pub fn join_users(&self) -> bool {
        !matches!(self.users.try_lock_shared(), Err(TryLockError::WouldBlock))
    }

    /// Returns whether no other tool counts on it. None can then begin to until this is dropped.
    pub fn leave_users(&self) -> bool {
        let _ = self.users.unlock();
        !matches!(self.users.try_lock(), Err(TryLockError::WouldBlock))
    }

    /// Does nothing unless the word is `old`.
    pub fn change(&self, ptracer: &Ptracer, old: u64, new: u64) -> Result<()> {
        // Go writes over the bytes of that id as it starts, so it is taken only now. `memory` reads
        // nothing after an exec, which shows that it is still the same program's.
        let program = ProgramId::of(self.pid);
        ensure!(
            self.interval().is_some(),
            "it has just called exec, or exited"
        );
        let edit = Edit {
            address: self.address,
            old: old.to_ne_bytes().into(),
            new: new.to_ne_bytes().into(),
            is_optional: true,
        };
        ptracer.edit_program(self.pid, program, vec![edit])?;
        Ok(())
    }
}

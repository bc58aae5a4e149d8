//! Mends the system calls that our stops, and the signals that a thread ignores, have broken.

use super::Tracees;
use crate::arch::Registers;
use crate::target::ptracer::descriptors::Descriptors;
use crate::target::ptracer::loans::Loan;
use crate::target::ptracer::transfers::{self, Cut};
use crate::target::ptracer::{ptrace, time_outs, waits};
use std::fs::File;
use std::time::Instant;

impl Tracees {
    /// For a stop that the thread would not have had untraced.
    pub(super) fn mend_call(&mut self, pid: i32, tid: i32, registers: Registers) {
        let Some(tracee) = self.threads.get(&tid) else {
            return;
        };
        let start = tracee.stepped_at.unwrap_or_else(Instant::now);
        let may_lend = !tracee.has_lent;
        let descriptors = Descriptors::of(pid, tid);
        self.mend_with(tid, registers.clone(), start, &descriptors);
        if let Some(descriptor) = descriptors.missing.get().filter(|_| may_lend) {
            self.loans.entry(tid).or_insert(Loan {
                pid,
                descriptor,
                registers,
                start,
            });
        }
    }

    /// For a thread that is back from lending its socket, or from failing to.
    pub fn mend_with_loan(&mut self, tid: i32, loan: Loan, socket: Option<File>) {
        if let Some(tracee) = self.threads.get_mut(&tid) {
            tracee.has_lent = true;
        }
        let mut descriptors = Descriptors::of(loan.pid, tid);
        descriptors.lent = socket.map(|socket| (loan.descriptor, socket));
        self.mend_with(tid, loan.registers, loan.start, &descriptors);
    }

    fn mend_with(&mut self, tid: i32, registers: Registers, start: Instant, files: &Descriptors) {
        let from_bpf = self.deadlines.take(tid, &registers);
        let has_bpf = self.deadlines.descriptor().is_some();
        // It is asked for only where it is needed, since that can take a loan.
        let deadline = || match has_bpf {
            true => from_bpf,
            false => time_outs::deadline(tid, &registers, files, start),
        };
        if waits::is_broken(&registers) {
            let first_deadline = self.take_earlier_deadline(tid).or_else(deadline);
            let Some(tracee) = self.threads.get_mut(&tid) else {
                return;
            };
            let wait = waits::restart(tid, registers, &mut tracee.calls, first_deadline);
            self.waits.extend(wait.map(|wait| (tid, wait)));
        } else if let Some(cut) = Cut::of(tid, &registers) {
            let transfer = cut.into_transfer(files, deadline());
            self.transfers.extend(transfer.map(|it| (tid, it)));
        } else if let Some(wait) = self.waits.get_mut(&tid) {
            // It is on its way back into the call, so the deadline needs another interruption.
            wait.is_due = false;
        }
    }

    /// Makes a running thread stop, which breaks any wait that it is in.
    pub fn interrupt(&mut self, tid: i32) {
        if let Some(note) = self.notes.get_mut(&tid) {
            note.before_interruption(tid);
        }
        ptrace::interrupt(tid);
    }

    /// Of a wait that this run or an earlier one has restarted before.
    fn take_earlier_deadline(&mut self, tid: i32) -> Option<Instant> {
        let note = self
            .notes
            .remove(&tid)
            .filter(|note| note.is_of_broken_wait(tid));
        let wait = self.waits.remove(&tid);
        wait.map(|wait| wait.deadline)
            .or(note.map(|note| note.deadline()))
    }

    /// For a thread that stops at every system call, that stop takes the place of the one that we
    /// have asked for. But a call can only be mended where the thread would take a signal.
    pub(super) fn has_stepped_out_of_broken_call(&self, tid: i32, registers: &Registers) -> bool {
        // Its process may have been released since it went on.
        let is_stepped = (self.threads.get(&tid)).is_some_and(|it| it.stepped_at.is_some());
        if !is_stepped || self.waits.contains_key(&tid) || registers.is_entering_syscall() {
            return false;
        }
        let has_one_buffer = matches!(
            registers.syscall(),
            Some(libc::SYS_write | libc::SYS_sendto)
        );
        let has_moved_all =
            has_one_buffer && registers.result() as u64 == registers.syscall_arguments()[2];
        waits::is_broken(registers) || (transfers::may_be_cut(registers) && !has_moved_all)
    }
}

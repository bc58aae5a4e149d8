//! Finds which system call a stopped thread is leaving.
//!
//! By the time that a thread stops for a signal, the kernel has forgotten its call, and the result
//! has overwritten the first argument. The call can still be told by the `svc` before the thread
//! and by the number in x8. The kernel also keeps the first argument, which `kept_argument` gets
//! from it.
//!
//! A thread that comes back from a signal handler looks just the same, but the argument that is
//! kept is then that of its `sigreturn`, and to restart a call with that would do harm. So a call
//! is believed only if the thread has slept since any handler can have begun. Where a handler has
//! interrupted a call, it must also have the same argument.

use super::instruction::{BYTES, SYSTEM_CALL};
use super::registers::{Call, Registers, kept_argument};
use crate::arch::is_broken_by_stops;
use crate::task::{self, Status};
use nix::unistd::Pid;

/// Handlers nest no deeper than this in practice.
const MOST_INTERRUPTED: usize = 8;

/// One call, as far as the registers tell it from others.
#[derive(Clone, Copy, PartialEq)]
struct Site {
    /// The address after its `svc`, and the stack pointer.
    place: (u64, u64),
    first_argument: u64,
}

#[derive(Default)]
pub struct CallWatch {
    /// The count of its voluntary switches for as long as it has not slept, but for our stops.
    switches_if_awake: Option<u64>,
    /// If only our own calls are the reason for that count: the argument that they have left.
    our_argument: Option<u64>,
    /// Calls that a handler may come back to.
    interrupted: Vec<Site>,
    /// The call that we have last set it back to.
    rewound: Option<Site>,
}

fn is_system_call(tid: Pid, address: u64) -> bool {
    nix::sys::ptrace::read(tid, address as *mut _).is_ok_and(|word| word as u32 == SYSTEM_CALL)
}

/// BPF stops a thread after these, so that the tool can look at the code first.
fn may_change_code(number: i64) -> bool {
    matches!(number, libc::SYS_mmap | libc::SYS_mprotect)
}

fn switches(tid: Pid) -> Option<u64> {
    Some(Status::of(tid.as_raw())?.number("voluntary_ctxt_switches")? as u64)
}

impl CallWatch {
    /// One that is running may be in a handler that began before we came.
    pub fn of_seized(tid: i32) -> Self {
        let count = switches(Pid::from_raw(tid));
        let is_asleep = task::stat(tid).is_some_and(|stat| stat.state == 'S');
        Self {
            switches_if_awake: count.filter(|_| !is_asleep),
            ..Self::default()
        }
    }

    pub fn of_newborn() -> Self {
        Self::default()
    }

    /// Call it once for each stop.
    pub fn registers(&mut self, tid: Pid) -> Option<Registers> {
        let mut registers = Registers::of(tid)?;
        self.switches_if_awake = self.switches_if_awake.map(|count| count + 1);
        if registers.call.is_none() {
            registers.call = self.find_call(tid, &registers);
        }
        Some(registers)
    }

    fn find_call(&mut self, tid: Pid, registers: &Registers) -> Option<Call> {
        let ip = registers.ip();
        let sp = registers.sp();
        let x0 = registers.result() as u64;
        let number = registers
            .number_in_register()
            .filter(|&it| may_change_code(it) || is_broken_by_stops(it))?;
        if self.rewound
            == Some(Site {
                place: (ip.wrapping_add(BYTES), sp),
                first_argument: x0,
            })
        {
            return Some(Call {
                number,
                first_argument: x0,
                is_rewound: true,
            });
        }
        if !is_system_call(tid, ip.wrapping_sub(BYTES)) {
            return None;
        }
        // Those are never made again, so their argument does not matter.
        if may_change_code(number) {
            return Some(Call {
                number,
                first_argument: 0,
                is_rewound: false,
            });
        }
        self.switches_if_awake
            .take_if(|count| switches(tid) > Some(*count));
        let first_argument = kept_argument(tid)?;
        let is_contradicted =
            |site: &Site| site.place == (ip, sp) && site.first_argument != first_argument;
        let is_its_own = self.switches_if_awake.is_none()
            || self.our_argument.is_some_and(|ours| ours != first_argument);
        let is_sure = is_its_own && !self.interrupted.iter().any(is_contradicted);
        is_sure.then_some(Call {
            number,
            first_argument,
            is_rewound: false,
        })
    }

    /// The call is made again, unless a handler runs first; then it fails as it would have
    /// untraced.
    pub fn restart(&mut self, tid: Pid, registers: Registers) {
        if !registers.is_rewound() {
            let first_argument = registers.syscall_arguments()[0];
            self.rewound = Some(Site {
                place: (registers.ip(), registers.sp()),
                first_argument,
            });
        }
        registers.rewind(tid);
    }

    /// The thread is about to be given the signal.
    pub fn before_signal(&mut self, tid: Pid, registers: Registers, signal: i32) {
        let has_handler = || {
            Status::of(tid.as_raw()).is_some_and(|it| it.mask("SigCgt") >> (signal - 1) & 1 == 1)
        };
        if !registers
            .number_in_register()
            .is_some_and(is_broken_by_stops)
            || !has_handler()
        {
            return;
        }
        self.switches_if_awake = switches(tid);
        self.our_argument = None;
        // The kernel, too, sets a thread back to its `svc`, and may yet decide that the call fails
        // instead.
        let is_before_call = is_system_call(tid, registers.ip());
        if is_before_call || registers.call.is_some() {
            let place = (
                registers.ip() + if is_before_call { BYTES } else { 0 },
                registers.sp(),
            );
            self.interrupted.retain(|site| site.place != place);
            self.interrupted.insert(
                0,
                Site {
                    place,
                    first_argument: registers.syscall_arguments()[0],
                },
            );
            self.interrupted.truncate(MOST_INTERRUPTED);
        }
        if registers.is_rewound() {
            self.rewound = None;
            registers.set_result(tid, -i64::from(libc::EINTR));
        }
    }

    /// The thread has made system calls of ours, so the argument that the kernel keeps is not its
    /// own.
    pub fn after_detour(&mut self, tid: Pid) {
        let was_sure = self.switches_if_awake.is_none() || self.our_argument.is_some();
        self.our_argument = kept_argument(tid).filter(|_| was_sure);
        self.switches_if_awake = switches(tid);
    }
}

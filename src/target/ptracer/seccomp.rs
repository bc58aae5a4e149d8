//! Finds whether a thread's seccomp filters would let a system call through, by running them.

use super::trial;
use crate::arch::{AUDIT_ARCH, BootCall};
use crate::target::Status;
use anyhow::{Result, bail, ensure};
use libc::sock_filter;

/// Fails unless every call is sure to be allowed. The thread must be stopped.
pub fn check(tid: i32, calls: &[BootCall]) -> Result<()> {
    const CURE: &str =
        "allow it in the service's or the container's profile, or leave out --in-process";
    match Status::of(tid).and_then(|status| status.number("Seccomp")) {
        None | Some(0) => return Ok(()),
        Some(1) => bail!("it runs under strict seccomp; leave out --in-process"),
        Some(_) => {}
    }
    let filters: Vec<Vec<sock_filter>> = (0..).map_while(|index| read_filter(tid, index)).collect();
    ensure!(
        !filters.is_empty() || trial::has_our_filters(tid),
        "it has a seccomp filter that the tool does not share, and to read that needs \
         CAP_SYS_ADMIN and a tool that has no filter itself; run the tool as root on the host, or leave out --in-process"
    );
    for call in calls {
        let allows = |filter: &Vec<sock_filter>| {
            let action = run(filter, call).map(|result| result & libc::SECCOMP_RET_ACTION_FULL);
            matches!(
                action,
                Some(libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG)
            )
        };
        let is_safe = if filters.is_empty() {
            trial::is_safe(call)
        } else {
            filters.iter().all(allows)
        };
        ensure!(
            is_safe,
            "its seccomp filter may forbid the {} that maps the stub; {CURE}",
            call.name
        );
    }
    Ok(())
}

fn read_filter(tid: i32, index: usize) -> Option<Vec<sock_filter>> {
    const PTRACE_SECCOMP_GET_FILTER: libc::c_uint = 0x420c;
    let mut filter = vec![
        sock_filter {
            code: 0,
            jt: 0,
            jf: 0,
            k: 0
        };
        libc::BPF_MAXINSNS as usize
    ];
    // SAFETY: no filter has more instructions than that.
    let length =
        unsafe { libc::ptrace(PTRACE_SECCOMP_GET_FILTER, tid, index, filter.as_mut_ptr()) };
    filter.truncate(length.try_into().ok()?);
    Some(filter)
}

/// The word at this offset of the kernel's `struct seccomp_data`.
fn word_of(call: &BootCall, offset: u32) -> Option<u32> {
    match offset {
        0 => Some(call.number as u32),
        4 => Some(AUDIT_ARCH),
        16.. => Some(
            (call.arguments.get(offset as usize / 8 - 2).copied()?? >> (8 * (offset % 8))) as u32,
        ),
        _ => None,
    }
}

/// The filter's result. None if that depends on what is not known, or on an instruction that
/// filters seldom use.
fn run(filter: &[sock_filter], call: &BootCall) -> Option<u32> {
    use libc::{
        BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD,
        BPF_RET,
    };
    let mut next = 0;
    let mut value = None;
    loop {
        let &sock_filter { code, jt, jf, k } = filter.get(next)?;
        let branch = |taken: bool| usize::from(if taken { jt } else { jf });
        next += 1;
        match (u32::from(code) & 7, u32::from(code) & !7) {
            (BPF_LD, BPF_ABS) => value = word_of(call, k),
            (BPF_ALU, BPF_AND) => value = value.map(|value| value & k),
            (BPF_JMP, BPF_JA) => next += k as usize,
            (BPF_JMP, BPF_JEQ) => next += branch(value? == k),
            (BPF_JMP, BPF_JGT) => next += branch(value? > k),
            (BPF_JMP, BPF_JGE) => next += branch(value? >= k),
            (BPF_JMP, BPF_JSET) => next += branch(value? & k != 0),
            (BPF_RET, libc::BPF_K) => return Some(k),
            _ => return None,
        }
    }
}

//! BPF tells the tool of a fork before the kernel tells the ptracer.

use crate::common::*;
use libbpf_rs::libbpf_sys::{self, bpf_insn};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

fn instruction(code: u8, register: u8, offset: i16, value: i32) -> bpf_insn {
    let mut instruction = bpf_insn {
        code,
        off: offset,
        imm: value,
        ..Default::default()
    };
    instruction.set_dst_reg(register);
    instruction
}

/// Each fork in the cgroup spins for some milliseconds at its tracepoint, after the hooks that are
/// there already.
fn delay_forks(cgroup: &Cgroup) -> OwnedFd {
    const CALL: u8 = 0x85;
    const JUMP_UNLESS_EQUAL: u8 = 0x55;
    const MOVE: u8 = 0xb7;
    const SUBTRACT: u8 = 0x17;
    const EXIT: u8 = 0x95;
    let id = std::fs::metadata(&cgroup.0).unwrap().ino();
    let rounds = if emulated() { 5_000 } else { 150_000 };
    let program = [
        instruction(CALL, 0, 0, libbpf_sys::BPF_FUNC_get_current_cgroup_id as _),
        instruction(JUMP_UNLESS_EQUAL, 0, 4, id.try_into().unwrap()),
        instruction(MOVE, 6, 0, rounds),
        instruction(CALL, 0, 0, libbpf_sys::BPF_FUNC_ktime_get_ns as _),
        instruction(SUBTRACT, 6, 0, 1),
        instruction(JUMP_UNLESS_EQUAL, 6, -3, 0),
        instruction(MOVE, 0, 0, 0),
        instruction(EXIT, 0, 0, 0),
    ];
    let owned = |descriptor| {
        assert!(descriptor >= 0, "error {descriptor}");
        // SAFETY: the descriptor is new.
        unsafe { OwnedFd::from_raw_fd(descriptor) }
    };
    // SAFETY: the license and the instructions outlive the call.
    let loaded = owned(unsafe {
        libbpf_sys::bpf_prog_load(
            libbpf_sys::BPF_PROG_TYPE_RAW_TRACEPOINT,
            std::ptr::null(),
            c"Dual MIT/GPL".as_ptr(),
            program.as_ptr(),
            program.len() as _,
            std::ptr::null_mut(),
        )
    });
    let tracepoint = c"sched_process_fork".as_ptr();
    // SAFETY: the name is static.
    owned(unsafe { libbpf_sys::bpf_raw_tracepoint_open(tracepoint, loaded.as_raw_fd()) })
}

#[test]
fn a_child_is_held_though_the_tool_hears_of_it_first() {
    let children = if emulated() { 30 } else { 600 };
    let target = Gated::start(&format!("@family-glibc forks {children}"));
    let cgroup = Cgroup::new("births");
    cgroup.add(target.pid());
    let pid = target.pid();
    let tool = tracer(&format!("mem-leak --exact --follow -f json -p {pid}"));
    let _delay = delay_forks(&cgroup);
    target.finish();
    let report = tool.finish().report().lossless();
    assert_eq!(report.under("worker"), (300 * children, children));
}

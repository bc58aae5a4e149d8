//! The floor: programs that do nothing, on the instructions that memtap probes.

use crate::common::sh;
use libbpf_rs::libbpf_sys::*;
use std::ffi::CString;
use std::os::fd::{FromRawFd, OwnedFd};

fn own(fd: i32) -> OwnedFd {
    assert!(fd >= 0, "the floor needs uprobe_multi, from Linux 6.12: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    unsafe { OwnedFd::from_raw_fd(fd) }
}

/// r0 = 0; exit
pub const NOTHING: &[u64] = &[0xb7, 0x95];

/// The least that a program must do to know a stack: one bpf_probe_read_user, here of 512 bytes.
pub const ONE_READ: &[u64] = &[
    0x0098_1379,           // r3 = regs->sp
    0xa1bf,                // r1 = r10
    0xffff_fe00_0000_0107, // r1 -= 512
    0x0200_0000_02b7,      // r2 = 512
    0x0070_0000_0085,      // call
    0xb7,
    0x95,
];

fn probe(code: &[u64], pid: u32, path: &str, offset: u64, attach_type: u32, flags: u32) -> [OwnedFd; 2] {
    let (path, length) = (CString::new(path).unwrap(), code.len() as _);
    let mut load = bpf_prog_load_opts {
        sz: size_of::<bpf_prog_load_opts>() as _,
        expected_attach_type: attach_type,
        ..Default::default()
    };
    let mut link = bpf_link_create_opts { sz: size_of::<bpf_link_create_opts>() as _, ..Default::default() };
    // SAFETY: every pointer outlives the calls.
    unsafe {
        let points = &mut link.__bindgen_anon_1.uprobe_multi;
        (points.path, points.offsets, points.cnt, points.pid, points.flags) = (path.as_ptr(), &offset, 1, pid, flags);
        let (name, licence) = (c"floor".as_ptr(), c"Dual MIT/GPL".as_ptr());
        let program = bpf_prog_load(BPF_PROG_TYPE_KPROBE, name, licence, code.as_ptr().cast(), length, &mut load);
        [own(program), own(bpf_link_create(program, 0, attach_type, &link))]
    }
}

/// Probes `malloc` and, for mem-leak, its return and `free`, until the result is dropped.
pub fn attach(code: &[u64], tool: &str, pid: u32, use_session: bool) -> Vec<OwnedFd> {
    let check = sh(&format!("{tool} -v --check -p {pid}")).ok();
    let pattern = regex::Regex::new(r"(?m): (/\S+): (?:malloc|free) entry( and return)? at 0x(\w+)").unwrap();
    let mut links = Vec::new();
    for found in pattern.captures_iter(&check.stderr) {
        let probe = |kind, flags| probe(code, pid, &found[1], u64::from_str_radix(&found[3], 16).unwrap(), kind, flags);
        if found.get(2).is_some() && use_session && check.stdout.contains("uprobe.session") {
            links.extend(probe(BPF_TRACE_UPROBE_SESSION, 0));
            continue;
        }
        links.extend(probe(BPF_TRACE_UPROBE_MULTI, 0));
        links.extend(found.get(2).into_iter().flat_map(|_| probe(BPF_TRACE_UPROBE_MULTI, BPF_F_UPROBE_MULTI_RETURN)));
    }
    assert!(!links.is_empty(), "{check:?}");
    links
}

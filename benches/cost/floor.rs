//! The floor: programs that do nothing, on the instructions that memtap probes.

use crate::common::sh;
use libbpf_rs::libbpf_sys::*;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::fd::{FromRawFd, OwnedFd};

fn own(fd: i32) -> OwnedFd {
    assert!(
        fd >= 0,
        "the floor needs uprobe_multi, from Linux 6.12: {}",
        std::io::Error::last_os_error()
    );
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

fn probe(code: &[u64], pid: u32, path: &str, offsets: &[u64]) -> [OwnedFd; 2] {
    let attach_type = BPF_TRACE_UPROBE_MULTI;
    let path = CString::new(path).unwrap();
    let length = code.len() as _;
    let mut load = bpf_prog_load_opts {
        sz: size_of::<bpf_prog_load_opts>() as _,
        expected_attach_type: attach_type,
        ..Default::default()
    };
    let mut link = bpf_link_create_opts {
        sz: size_of::<bpf_link_create_opts>() as _,
        ..Default::default()
    };
    // SAFETY: every pointer outlives the calls.
    unsafe {
        let points = &mut link.__bindgen_anon_1.uprobe_multi;
        points.path = path.as_ptr();
        points.pid = pid;
        points.offsets = offsets.as_ptr();
        points.cnt = offsets.len() as u32;
        let name = c"floor".as_ptr();
        let licence = c"Dual MIT/GPL".as_ptr();
        let program = bpf_prog_load(
            BPF_PROG_TYPE_KPROBE,
            name,
            licence,
            code.as_ptr().cast(),
            length,
            &mut load,
        );
        [
            own(program),
            own(bpf_link_create(program, 0, attach_type, &link)),
        ]
    }
}

/// Puts `code` where the tool would put its probes, until the result is dropped.
pub fn attach(code: &[u64], tool: &str, pid: u32) -> Vec<OwnedFd> {
    let check = sh(&format!("{tool} -v --check -p {pid}")).ok();
    let pattern = regex::Regex::new(r"(?m): (/\S+): .* (?:entry|exit) at 0x(\w+)").unwrap();
    let mut links: BTreeMap<String, Vec<u64>> = BTreeMap::new();
    for found in pattern.captures_iter(&check.stderr) {
        links
            .entry(found[1].into())
            .or_default()
            .push(u64::from_str_radix(&found[2], 16).unwrap());
    }
    assert!(!links.is_empty(), "{check:?}");
    links
        .iter()
        .flat_map(|(path, offsets)| probe(code, pid, path, offsets))
        .collect()
}

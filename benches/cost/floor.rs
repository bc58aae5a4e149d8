//! The floor: programs that do nothing, on the instructions that memtap probes.

use crate::common::sh;
use libbpf_rs::libbpf_sys::*;
use std::collections::BTreeMap;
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

fn probe(code: &[u64], pid: u32, path: &str, offsets: &[u64], attach_type: u32, flags: u32) -> [OwnedFd; 2] {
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
        (points.path, points.pid, points.flags) = (path.as_ptr(), pid, flags);
        (points.offsets, points.cnt) = (offsets.as_ptr(), offsets.len() as u32);
        let (name, licence) = (c"floor".as_ptr(), c"Dual MIT/GPL".as_ptr());
        let program = bpf_prog_load(BPF_PROG_TYPE_KPROBE, name, licence, code.as_ptr().cast(), length, &mut load);
        [own(program), own(bpf_link_create(program, 0, attach_type, &link))]
    }
}

/// Puts `code` where the tool would put its probes, until the result is dropped.
pub fn attach(code: &[u64], tool: &str, pid: u32, use_session: bool) -> Vec<OwnedFd> {
    let check = sh(&format!("{tool} -v --check -p {pid}")).ok();
    let pattern = regex::Regex::new(r"(?m): (/\S+): .* entry( and return)? at 0x(\w+)").unwrap();
    let with_session = use_session && check.stdout.contains("uprobe.session");
    let mut links: BTreeMap<_, Vec<u64>> = BTreeMap::new();
    for found in pattern.captures_iter(&check.stderr) {
        let kinds: &[_] = match found.get(2) {
            None => &[(BPF_TRACE_UPROBE_MULTI, 0)],
            Some(_) if with_session => &[(BPF_TRACE_UPROBE_SESSION, 0)],
            Some(_) => &[(BPF_TRACE_UPROBE_MULTI, 0), (BPF_TRACE_UPROBE_MULTI, BPF_F_UPROBE_MULTI_RETURN)],
        };
        for &kind in kinds {
            links.entry((found[1].to_string(), kind)).or_default().push(u64::from_str_radix(&found[3], 16).unwrap());
        }
    }
    assert!(!links.is_empty(), "{check:?}");
    links.iter().flat_map(|((path, (kind, flags)), offsets)| probe(code, pid, path, offsets, *kind, *flags)).collect()
}

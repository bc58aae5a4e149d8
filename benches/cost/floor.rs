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

fn probe(pid: u32, path: &str, offset: u64, attach_type: u32, flags: u32) -> [OwnedFd; 2] {
    // r0 = 0; exit
    let (code, path): ([u64; 2], _) = ([0xb7, 0x95], CString::new(path).unwrap());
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
        let program =
            bpf_prog_load(BPF_PROG_TYPE_KPROBE, c"floor".as_ptr(), c"GPL".as_ptr(), code.as_ptr().cast(), 2, &mut load);
        [own(program), own(bpf_link_create(program, 0, attach_type, &link))]
    }
}

/// Probes `malloc` and, for mem-leak, its return and `free`, until the result is dropped.
pub fn attach(tool: &str, pid: u32, use_session: bool) -> Vec<OwnedFd> {
    let check = sh(&format!("{tool} -v --check -p {pid}")).ok();
    let pattern = regex::Regex::new(r"(?m): (/\S+): (?:malloc|free) entry( and return)? at 0x(\w+)").unwrap();
    let mut links = Vec::new();
    for found in pattern.captures_iter(&check.stderr) {
        let probe = |kind, flags| probe(pid, &found[1], u64::from_str_radix(&found[3], 16).unwrap(), kind, flags);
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

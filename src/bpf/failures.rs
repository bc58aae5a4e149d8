//! Says why libbpf has failed, and what to do about it.

use super::kernel::explain_missing_field;
use crate::sync::lock;
use anyhow::anyhow;
use libbpf_rs::{ErrorKind, PrintLevel};
use std::sync::Mutex;

/// libbpf logs through one global callback.
static LIBBPF_LOG: Mutex<String> = Mutex::new(String::new());

pub(super) fn keep_log(_: PrintLevel, message: String) {
    let mut log = lock(&LIBBPF_LOG);
    if log.len() < 1 << 26 {
        log.push_str(&message);
    }
}

pub(super) fn explain(error: libbpf_rs::Error, action: &str) -> anyhow::Error {
    let log = std::mem::take(&mut *lock(&LIBBPF_LOG));
    if let Some(cause) = explain_missing_field(&log) {
        return anyhow!("cannot {action}: {cause}");
    }
    let lines: Vec<&str> = log.lines().collect();
    let cure = match error.kind() {
        ErrorKind::OutOfMemory => {
            "lower --buffer-size or --max-stacks, or leave the cgroup that is at its limit"
        }
        ErrorKind::PermissionDenied if !log.contains("PROG LOAD LOG") => {
            "BPF needs CAP_BPF and CAP_PERFMON in the initial user namespace, no seccomp filter \
             that forbids it, and no kernel lockdown in confidentiality mode; before Linux 5.11 it \
             also needs CAP_SYS_RESOURCE, or `ulimit -l unlimited`"
        }
        _ => "please report this, with the kernel's version and the lines below",
    };
    anyhow!(
        "cannot {action}: {error}; {cure}\n{}",
        lines[lines.len().saturating_sub(12)..].join("\n")
    )
}

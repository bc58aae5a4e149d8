//! What this kernel offers, and whether the tool may use it.

mod needs;

pub(super) use needs::explain_missing_field;

use super::Hook;
use crate::target::Status;
use anyhow::{Context, Result, anyhow, ensure};
use libbpf_rs::btf::types::{Func, FuncProto, Typedef};
use libbpf_rs::btf::{Btf, BtfType, ReferencesType, types};
use libbpf_rs::{MapHandle, MapType, libbpf_sys};
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;

const BTF_FILE: &str = "/sys/kernel/btf/vmlinux";

/// How user probes are attached.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Uprobes {
    PerfEvents,
    Multi,
}

pub struct Kernel {
    btf: Btf<'static>,
    /// What keeps it out of the full tier.
    lacks: Vec<String>,
}

impl Kernel {
    /// Fails, naming the cure, if no tool could load here.
    pub fn probe() -> Result<Self> {
        check_capabilities()?;
        check_call()?;
        ensure!(
            Path::new(BTF_FILE).exists(),
            "this kernel has no BTF ({BTF_FILE} is missing); mount sysfs on /sys, or boot a \
             kernel built with CONFIG_DEBUG_INFO_BTF=y, as the major distributions' are"
        );
        let btf = Btf::from_path(BTF_FILE)
            .with_context(|| format!("cannot read the kernel's BTF from {BTF_FILE}"))?;
        needs::check_basic(&btf)?;
        let lacks = needs::lacks_for_full(&btf);
        Ok(Self { btf, lacks })
    }

    /// Whether it can run only the programs that `bpf/basic/tier.h` describes.
    pub fn is_basic(&self) -> bool {
        !self.lacks.is_empty()
    }

    pub fn check_is_full(&self) -> Result<()> {
        needs::refuse(&self.lacks, "6.1")
    }

    pub fn has_function(&self, name: &str) -> bool {
        self.btf.type_by_name::<Func>(name).is_some()
    }

    /// The number of a tracepoint's arguments, if the kernel has it.
    pub fn tracepoint(&self, name: &str) -> Option<usize> {
        let pointer = self
            .btf
            .type_by_name::<Typedef>(&format!("btf_trace_{name}"))?
            .referenced_type();
        let function: BtfType = types::Ptr::try_from(pointer).ok()?.referenced_type();
        Some(FuncProto::try_from(function).ok()?.len() - 1)
    }

    /// Whether a thread can be preempted inside a tracepoint's program. BTF does not show that, so
    /// this goes by the version. If an older kernel does it too, the skips that follow are counted.
    pub(super) fn preempts_tracepoints(&self) -> bool {
        !self.is_basic() && procfs::KernelVersion::current().is_ok_and(|version| version.major >= 7)
    }

    /// Loads and attaches an empty program: a kernel can have fentry and still refuse it.
    pub fn allows_fentry(&self, hook: Hook) -> bool {
        let Some(target) = hook
            .kernel_function()
            .filter(|_| !self.is_basic())
            .and_then(|name| self.btf.type_by_name::<Func>(name))
        else {
            return false;
        };
        // r0 = 0; exit
        let code: [u64; 2] = [0xb7, 0x95];
        let mut options = libbpf_sys::bpf_prog_load_opts {
            sz: size_of::<libbpf_sys::bpf_prog_load_opts>() as _,
            expected_attach_type: libbpf_sys::BPF_TRACE_FENTRY,
            attach_btf_id: target.type_id().into(),
            ..Default::default()
        };
        // SAFETY: the pointers outlive the calls, and each descriptor returned is new.
        unsafe {
            let own = |fd: i32| (fd >= 0).then(|| OwnedFd::from_raw_fd(fd));
            let kind = libbpf_sys::BPF_PROG_TYPE_TRACING;
            let fd = libbpf_sys::bpf_prog_load(
                kind,
                c"".as_ptr(),
                c"GPL".as_ptr(),
                code.as_ptr().cast(),
                2,
                &mut options,
            );
            own(fd).is_some_and(|_program| {
                own(libbpf_sys::bpf_raw_tracepoint_open(std::ptr::null(), fd)).is_some()
            })
        }
    }

    /// Linux 6.0, and kernels that took patches from it, pass the arguments in another order. Those
    /// before 6.1 have a second tracepoint.
    pub fn check_kmalloc_tracepoint(&self) -> Result<()> {
        let forms = (self.tracepoint("kmalloc"), self.tracepoint("kmalloc_node"));
        ensure!(
            matches!(forms, (Some(6), None) | (Some(5), Some(6))),
            "this kernel's kmalloc tracepoint has an unknown form; use Linux 6.1 or later"
        );
        Ok(())
    }

    pub fn uprobes(&self) -> Uprobes {
        // uprobe_multi dates from 6.6, but its PID filter is right for threads only from 6.12,
        // which brought this function.
        if self.has_function("uprobe_unregister_nosync") {
            Uprobes::Multi
        } else {
            Uprobes::PerfEvents
        }
    }
}

/// How an error tells the user to get the rights that BPF needs.
const GRANT: &str = "run the tool as root (with sudo), or grant that: with setcap, with `docker run \
     --cap-add BPF --cap-add PERFMON`, or in Kubernetes with `capabilities: {add: [BPF, PERFMON]}` in \
     the container's securityContext";

fn check_capabilities() -> Result<()> {
    const SYS_ADMIN: u32 = 21;
    let status = Status::of(std::process::id() as i32);
    let effective = status.map_or(0, |status| status.mask("CapEff"));
    let has = |bit: u32| effective >> bit & 1 == 1;
    let missing = [(39, "CAP_BPF"), (38, "CAP_PERFMON")]
        .into_iter()
        .filter(|&(bit, _)| !has(bit));
    let missing: Vec<&str> = missing.map(|(_, name)| name).collect();
    ensure!(
        has(SYS_ADMIN) || missing.is_empty(),
        "tracing needs {}; {GRANT}",
        missing.join(" and ")
    );
    Ok(())
}

/// A seccomp filter can forbid the system call, and the capabilities of a user namespace do not
/// count for it.
fn check_call() -> Result<()> {
    let options = libbpf_sys::bpf_map_create_opts {
        sz: size_of::<libbpf_sys::bpf_map_create_opts>() as _,
        ..Default::default()
    };
    let map = MapHandle::create(MapType::Array, None::<&str>, 4, 4, 1, &options);
    map.map(drop).map_err(|error| {
        anyhow!(
            "the bpf system call is refused ({error}); it needs CAP_BPF and CAP_PERFMON in the \
             initial user namespace, and no seccomp filter that forbids it; {GRANT}"
        )
    })
}

/// The frames at which a kernel stack is cut. The kernel lets nobody change that while a program is
/// loaded.
pub fn kernel_depth() -> usize {
    let setting =
        std::fs::read_to_string("/proc/sys/kernel/perf_event_max_stack").unwrap_or_default();
    setting
        .trim()
        .parse()
        .unwrap_or(usize::MAX)
        .min(super::types::kernel_limit::KERNEL_DEPTH.0 as usize)
}

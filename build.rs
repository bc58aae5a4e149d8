//! Compiles each tool's BPF program into a skeleton, and the stub that --in-process puts into a
//! target.

use libbpf_cargo::SkeletonBuilder;
use std::{env, error::Error, path::Path, path::PathBuf, process::Command};

/// Each with the tiers of kernels for which it is compiled. `bpf/basic/tier.h` explains those.
const PROGRAMS: [(&str, &[&str]); 5] = [
    ("malloc_stacks", &["full", "basic"]),
    ("mem_leak", &["full"]),
    ("kmalloc_top", &["full", "basic"]),
    ("pfaults", &["full", "basic"]),
    ("mmfilepage", &["full", "basic"]),
];

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
    if !["x86_64", "aarch64"].contains(&&*arch) {
        return Err(format!("memtap supports only x86_64 and aarch64, not {arch}").into());
    }
    for (name, tiers) in PROGRAMS {
        for tier in tiers {
            build_skeleton(name, tier, &arch, &out)?;
        }
    }
    build_stub(&arch, &out)?;
    println!("cargo:rerun-if-changed=bpf");
    println!("cargo:rerun-if-changed=vmlinux");
    Ok(())
}

fn build_skeleton(name: &str, tier: &str, arch: &str, out: &Path) -> Result<(), Box<dyn Error>> {
    // From clang 20, v3 makes every atomic addition one that fetches, which Linux 5.10 lacks.
    let instructions = if tier == "basic" {
        "-mcpu=v2"
    } else {
        "-mcpu=v3"
    };
    SkeletonBuilder::new()
        .source(format!("bpf/{name}.bpf.c"))
        .clang_args([
            &format!("-Ivmlinux/{arch}"),
            &format!("-Ibpf/arch/{arch}"),
            &format!("-Ibpf/{tier}"),
            "-Ivmlinux",
            "-Ibpf",
            "-Wall",
            "-Werror",
            instructions,
        ])
        .build_and_generate(out.join(format!("{name}.{tier}.skel.rs")))
        .map_err(|error| {
            eprintln!("{error:#}");
            format!("cannot compile bpf/{name}.bpf.c; it needs clang 14 or later").into()
        })
}

/// A small ELF file that works at any address and needs nothing from the process that it is mapped
/// in.
fn build_stub(arch: &str, out: &Path) -> Result<(), Box<dyn Error>> {
    let sources = [
        "src/source/stub/code/stub.c",
        &format!("src/arch/{arch}/stub.S"),
    ];
    let script = "src/source/stub/code/stub.ld";
    let for_arch: &[&str] = match arch {
        "x86_64" => &["-fcf-protection=none", "-mprfchw"],
        _ => &[
            "-mbranch-protection=none",
            "-mno-outline-atomics",
            "-ffixed-x18",
            "-mcmodel=tiny",
        ],
    };
    let status = Command::new("clang")
        .args([
            format!("--target={arch}-linux-gnu"),
            format!("-Ibpf/arch/{arch}"),
        ])
        .args(for_arch)
        .args([
            "-O2",
            "-Wall",
            "-Werror",
            "-Ibpf",
            "-ffreestanding",
            "-fPIE",
            "-mgeneral-regs-only",
        ])
        .args([
            "-fno-stack-protector",
            "-fno-jump-tables",
            "-fasynchronous-unwind-tables",
        ])
        .args([
            "-nostdlib",
            "-static",
            "-Wl,--build-id=none,--entry=0,--no-eh-frame-hdr",
            "-T",
            script,
        ])
        .args(sources)
        .arg("-o")
        .arg(out.join("stub"))
        .status()?;
    for source in ["src/source/stub/code", sources[1]] {
        println!("cargo:rerun-if-changed={source}");
    }
    if status.success() {
        Ok(())
    } else {
        Err("cannot compile the stub".into())
    }
}

//! Compiles each tool's BPF program into a skeleton, and the stub that --in-process puts into a
//! target.

use libbpf_cargo::SkeletonBuilder;
use std::{env, error::Error, path::Path, path::PathBuf, process::Command};

const PROGRAMS: [&str; 5] = [
    "malloc_stacks",
    "mem_leak",
    "kmalloc_top",
    "pfaults",
    "mmfilepage",
];

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
    if !["x86_64", "aarch64"].contains(&&*arch) {
        return Err(format!("memtap supports only x86_64 and aarch64, not {arch}").into());
    }
    for name in PROGRAMS {
        SkeletonBuilder::new()
            .source(format!("bpf/{name}.bpf.c"))
            .clang_args([
                &format!("-Ivmlinux/{arch}"),
                &format!("-Ibpf/arch/{arch}"),
                "-Ivmlinux",
                "-Ibpf",
                "-Wall",
                "-Werror",
                "-mcpu=v3",
            ])
            .build_and_generate(out.join(format!("{name}.skel.rs")))
            .map_err(|error| {
                eprintln!("{error:#}");
                format!("cannot compile bpf/{name}.bpf.c; it needs clang 14 or later")
            })?;
    }
    build_stub(&arch, &out)?;
    println!("cargo:rerun-if-changed=bpf");
    println!("cargo:rerun-if-changed=vmlinux");
    Ok(())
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

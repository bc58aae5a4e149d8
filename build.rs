//! Compiles each tool's BPF program into a skeleton.

use libbpf_cargo::SkeletonBuilder;
use std::{env, error::Error, path::PathBuf};

const PROGRAMS: [&str; 5] = ["malloc_stacks", "mem_leak", "kmalloc_top", "pfaults", "mmfilepage"];

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
    if arch != "x86_64" {
        return Err(format!("memtap supports only x86_64, not {arch}").into());
    }
    for name in PROGRAMS {
        SkeletonBuilder::new()
            .source(format!("bpf/{name}.bpf.c"))
            .clang_args([
                &format!("-Ivmlinux/{arch}"),
                &format!("-Ibpf/arch/{arch}"),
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
    println!("cargo:rerun-if-changed=bpf");
    println!("cargo:rerun-if-changed=vmlinux");
    Ok(())
}

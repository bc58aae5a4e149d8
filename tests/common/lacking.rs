//! This kernel, with one feature hidden.

use super::{Outcome, path_in, scratch, sh};

/// A folder with the kernel's BTF, less one name.
pub struct Lacking(tempfile::TempDir);

impl Lacking {
    pub fn name(name: &str) -> Self {
        let mut btf = std::fs::read("/sys/kernel/btf/vmlinux").unwrap();
        let entry = format!("\0{name}\0");
        let place = btf
            .windows(entry.len())
            .position(|bytes| bytes == entry.as_bytes())
            .unwrap();
        btf[place + 1] = b'Z';
        let dir = scratch();
        std::fs::write(path_in(&dir, "vmlinux"), btf).unwrap();
        Self(dir)
    }

    /// Only the line's own processes see that BTF.
    pub fn line(&self, line: &str) -> String {
        let mount = format!("mount --bind {} /sys/kernel/btf", self.0.path().display());
        format!("unshare -m sh -c '{mount} && exec \"$@\"' sh {line}")
    }

    pub fn sh(&self, line: &str) -> Outcome {
        sh(&self.line(line))
    }
}

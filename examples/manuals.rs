//! Writes the man pages and shell completions, for `scripts/package`.
//!
//! usage: manuals PREFIX

use clap_complete::Shell;
use memtap::cli::{Cli, KmallocTop, MallocStacks, MemLeak, Mmfilepage, Pfaults};
use std::fs::File;
use std::io::Result;
use std::path::{Path, PathBuf};

fn write<T: Cli>(prefix: &Path) -> Result<()> {
    let create = |path: String| {
        let path = prefix.join("share").join(path);
        if let Some(dir) = path.parent() {
            std::fs::create_dir_all(dir)?;
        }
        File::create(path)
    };
    let name = T::NAME;
    clap_mangen::Man::new(T::command())
        .section("8")
        .render(&mut create(format!("man/man8/{name}.8"))?)?;
    for (shell, path) in [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Zsh, format!("zsh/vendor-completions/_{name}")),
        (
            Shell::Fish,
            format!("fish/vendor_completions.d/{name}.fish"),
        ),
    ] {
        clap_complete::generate(shell, &mut T::command(), name, &mut create(path)?);
    }
    Ok(())
}

fn main() -> Result<()> {
    let prefix = PathBuf::from(
        std::env::args_os()
            .nth(1)
            .ok_or(std::io::Error::other("usage: manuals PREFIX"))?,
    );
    write::<MallocStacks>(&prefix)?;
    write::<MemLeak>(&prefix)?;
    write::<KmallocTop>(&prefix)?;
    write::<Pfaults>(&prefix)?;
    write::<Mmfilepage>(&prefix)
}

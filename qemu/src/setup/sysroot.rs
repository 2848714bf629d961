//! Installs bare-metal targets: from rustup where that works, else built from source.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail};

use super::from_source;
use super::targets::{Target, missing, rustc};
use crate::process::{capture, show};

/// Makes `targets` available, and returns a sysroot that holds them. If some are not built in, it may hold only those.
pub fn sysroot(targets: &[Target]) -> Result<PathBuf> {
    // A download that failed once would fail again, after the same wait.
    static RUSTUP_FAILED: AtomicBool = AtomicBool::new(false);

    let toolchain = PathBuf::from(capture(rustc().args(["--print", "sysroot"]))?.trim_end());
    match env::var_os("FRAMEWRIGHT_TARGETS").unwrap_or_default() {
        choice if choice == "source" => return from_source::sysroot(targets, &toolchain),
        choice if choice.is_empty() => {}
        choice => bail!("FRAMEWRIGHT_TARGETS is {choice:?}; set it to `source` or unset it"),
    }

    let (built_in, described): (Vec<_>, Vec<_>) = targets.iter().partition(|it| it.is_built_in());
    if !described.is_empty() {
        sysroot(&built_in)?;
        if !from_source::holds(&described)? && !from_source::has_source(&toolchain) {
            // If that fails there is another way to the source.
            _ = show(Command::new("rustup").args(["component", "add", "rust-src"]));
        }
        return from_source::sysroot(&described, &toolchain);
    }

    let absent = missing(targets, &toolchain);
    if absent.is_empty() {
        return Ok(toolchain);
    }
    if !RUSTUP_FAILED.load(Ordering::Relaxed) && !from_source::holds(targets)? {
        let triples: Vec<_> = absent.iter().map(|target| target.triple()).collect();
        eprintln!("Installing Rust targets with rustup: {}", triples.join(", "));
        match show(Command::new("rustup").args(["target", "add"]).args(&triples)) {
            Ok(()) if missing(targets, &toolchain).is_empty() => return Ok(toolchain),
            Ok(()) => eprintln!("rustup does not manage this compiler."),
            Err(error) => eprintln!("{error:#}"),
        }
        RUSTUP_FAILED.store(true, Ordering::Relaxed);
    }
    from_source::sysroot(targets, &toolchain)
}

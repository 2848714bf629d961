//! Builds `core` and `alloc` into a private sysroot, which leaves the user's toolchain untouched.
//!
//! There is one sysroot for each compiler, in the user's cache directory. A target's directory
//! appears there by one rename, so it is either complete or absent, and only builders take the lock.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::targets::{Target, UNSTABLE, missing, rustc};
use crate::process::{artifacts, capture, cargo};

const LIBRARY: &str = "lib/rustlib/src/rust/library";
/// Warnings must stay on: Cargo learns from one that a target has no dynamic libraries.
const FLAGS: &str = "-Zforce-unstable-if-unmarked -Cembed-bitcode=yes -Cpanic=abort";

struct Cache {
    release: String,
    directory: PathBuf,
}

impl Cache {
    fn of_this_compiler() -> Result<Self> {
        let version = capture(rustc().arg("-vV"))?;
        let field = |name: &str| {
            let value = version.lines().find_map(|line| line.strip_prefix(name));
            value.with_context(|| format!("`rustc -vV` has no line `{name}`"))
        };
        let (release, commit) = (field("release: ")?, field("commit-hash: ")?);
        let root = match env::var_os("FRAMEWRIGHT_CACHE").filter(|path| !path.is_empty()) {
            Some(path) => std::path::absolute(path)?,
            None => dirs::cache_dir()
                .context("this user has no cache directory; set FRAMEWRIGHT_CACHE")?
                .join("framewright"),
        };
        let directory = root.join(format!("rust-{release}-{commit:.9}"));
        Ok(Self { release: release.to_owned(), directory })
    }

    fn sysroot(&self) -> PathBuf {
        self.directory.join("sysroot")
    }

    fn lock(&self) -> Result<File> {
        fs::create_dir_all(&self.directory).with_context(|| {
            format!("cannot create {}; set FRAMEWRIGHT_CACHE", self.directory.display())
        })?;
        let lock = File::create(self.directory.join("lock"))?;
        if lock.try_lock().is_err() {
            eprintln!("Waiting for another run that is building targets");
            lock.lock()?;
        }
        Ok(lock)
    }

    /// The standard library's source, of exactly this compiler.
    fn library_source(&self, toolchain: &Path, wanted: &str) -> Result<PathBuf> {
        let fetched = self.directory.join("source");
        for root in [toolchain, &fetched] {
            if root.join(LIBRARY).is_dir() {
                return Ok(root.join(LIBRARY));
            }
        }
        ensure!(
            which::which("micromamba").is_ok(),
            "the Rust targets are missing, and so is the source to build them from. Run\n\n    \
             rustup target add {wanted}\n\nwith FRAMEWRIGHT_TARGETS unset, or get the source with\
             \n\n    rustup component add rust-src\n\nor install micromamba, which can fetch it."
        );
        eprintln!("Fetching the source of Rust {}'s library from conda-forge", self.release);
        let scratch = tempfile::tempdir_in(&self.directory)?;
        let prefix = scratch.path().join("source");
        capture(
            Command::new("micromamba")
                .args(["create", "--yes", "--channel", "conda-forge", "--no-deps", "--prefix"])
                .arg(&prefix)
                .arg(format!("rust-src=={}", self.release)),
        )?;
        fs::rename(prefix, &fetched)?;
        Ok(fetched.join(LIBRARY))
    }

    fn build(&self, targets: &[Target], toolchain: &Path) -> Result<()> {
        let triples: Vec<_> = targets.iter().map(|target| target.triple()).collect();
        let library = self.library_source(toolchain, &triples.join(" "))?;
        eprintln!(
            "Building Rust targets from source, once, into {}: {}",
            self.sysroot().display(),
            triples.join(", ")
        );
        let scratch = tempfile::tempdir_in(&self.directory)?;
        let mut build = cargo(scratch.path());
        targets.iter().for_each(|target| target.describe_to(&mut build));
        let files = artifacts(
            build
                .args(["build", "--release", "--features", "compiler-builtins-mem"])
                .args(triples.iter().flat_map(|triple| ["--target", triple]))
                .args(["--target-dir", ".", "--manifest-path"])
                .arg(library.join("alloc/Cargo.toml"))
                .env("RUSTC_BOOTSTRAP", "1")
                // Also the intermediate files go when the scratch folder does.
                .env("CARGO_BUILD_BUILD_DIR", scratch.path().join("build"))
                .env("RUSTFLAGS", format!("{FLAGS} {UNSTABLE}"))
                .env_remove("CARGO_ENCODED_RUSTFLAGS"),
        )?;
        for target in targets {
            let staged = scratch.path().join(format!("lib-{}", target.triple()));
            fs::create_dir(&staged)?;
            // Cargo's messages name the target only in the path.
            for file in files.iter().filter(|it| it.path.iter().any(|part| part == target.triple()))
            {
                if let Some(kind @ ("rlib" | "rmeta")) =
                    file.path.extension().and_then(|it| it.to_str())
                {
                    // rustc pairs a library's two files by name, and Cargo may give only one a suffix.
                    fs::rename(&file.path, staged.join(format!("lib{}.{kind}", file.name)))?;
                }
            }
            ensure!(
                staged.join("libcore.rlib").exists(),
                "Cargo built no `core` for {}",
                target.triple()
            );
            let libraries = target.libraries(&self.sysroot());
            fs::create_dir_all(libraries.parent().expect("lies inside the sysroot"))?;
            fs::rename(staged, libraries)?;
        }
        Ok(())
    }
}

pub(super) fn has_source(toolchain: &Path) -> bool {
    toolchain.join(LIBRARY).is_dir()
}

/// Whether an earlier run built all of `targets`.
pub(super) fn holds(targets: &[Target]) -> Result<bool> {
    Ok(missing(targets, &Cache::of_this_compiler()?.sysroot()).is_empty())
}

/// Builds those of `targets` that the private sysroot lacks, and returns it.
pub(super) fn sysroot(targets: &[Target], toolchain: &Path) -> Result<PathBuf> {
    let cache = Cache::of_this_compiler()?;
    if !missing(targets, &cache.sysroot()).is_empty() {
        let _lock = cache.lock()?;
        let absent = missing(targets, &cache.sysroot());
        if !absent.is_empty() {
            cache.build(&absent, toolchain)?;
        }
    }
    Ok(cache.sysroot())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRELUDE: &str = "#![feature(no_core, rustc_private)]\n#![no_core]\n";

    /// Builds a sysroot under Cargo's `settings`, and compiles a crate against it. Two empty crates take the
    /// place of the library's, since only the files' places are in question.
    fn a_crate_compiles_with(settings: &str) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let (root, library) = (scratch.path(), scratch.path().join(LIBRARY));
        let package = |name| format!("[package]\nname = '{name}'\nedition = '2024'\n");
        let needs = "[dependencies]\ncore.path = '../core'\n[features]\ncompiler-builtins-mem = []";
        for (path, text) in [
            (root.join(".cargo/config.toml"), settings.into()),
            (library.join("core/Cargo.toml"), package("core")),
            (library.join("core/src/lib.rs"), format!("{PRELUDE}pub mod found {{}}")),
            (library.join("alloc/Cargo.toml"), package("alloc") + needs),
            (library.join("alloc/src/lib.rs"), format!("{PRELUDE}pub use core::found;")),
            (root.join("user.rs"), format!("{PRELUDE}extern crate alloc; pub use alloc::found;")),
        ] {
            fs::create_dir_all(path.parent().expect("a file has a folder"))?;
            fs::write(path, text)?;
        }
        let cache = Cache { release: String::new(), directory: root.join("cache") };
        let _lock = cache.lock()?;
        cache.build(&[Target::X86_64, Target::CortexM0], root)?;
        for target in [Target::X86_64, Target::CortexM0] {
            let mut rustc = rustc();
            rustc.current_dir(root).env("RUSTC_BOOTSTRAP", "1");
            rustc.args([
                "user.rs",
                "--edition=2024",
                "--crate-type=lib",
                "--target",
                target.triple(),
            ]);
            capture(rustc.arg("--sysroot").arg(cache.sysroot()))?;
        }
        Ok(())
    }

    #[test]
    fn targets_are_built_when_cargo_has_a_build_directory() -> Result<()> {
        a_crate_compiles_with("build.build-dir = 'elsewhere'")
    }

    #[test]
    fn targets_are_built_in_cargos_new_layout() -> Result<()> {
        a_crate_compiles_with("unstable.build-dir-new-layout = true")
    }
}

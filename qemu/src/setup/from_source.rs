//! Builds `core` and `alloc` into a private sysroot, which leaves the user's toolchain untouched.
//!
//! There is one sysroot for each compiler, in the user's cache directory. A target's directory
//! appears there by one rename, so it is either complete or absent, and only builders take the lock.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::targets::{Target, missing, rustc};
use crate::process::{capture, cargo, show};

const LIBRARY: &str = "lib/rustlib/src/rust/library";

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
        show(
            cargo(scratch.path())
                .args(["build", "--release", "--features", "compiler-builtins-mem"])
                .args(triples.iter().flat_map(|triple| ["--target", triple]))
                .args(["--target-dir", ".", "--manifest-path"])
                .arg(library.join("alloc/Cargo.toml"))
                .env("RUSTC_BOOTSTRAP", "1")
                .env("CARGO_BUILD_BUILD_DIR", scratch.path())
                .env("RUSTFLAGS", "-Zforce-unstable-if-unmarked -Cembed-bitcode=yes -Cpanic=abort")
                .env_remove("CARGO_ENCODED_RUSTFLAGS"),
        )?;
        for target in targets {
            let built = scratch.path().join(target.triple());
            let staged = built.join("lib");
            fs::create_dir(&staged)?;
            for entry in fs::read_dir(built.join("release/deps"))? {
                let entry = entry?;
                if entry.path().extension().is_some_and(|kind| kind == "rlib" || kind == "rmeta") {
                    fs::rename(entry.path(), staged.join(entry.file_name()))?;
                }
            }
            let libraries = target.libraries(&self.sysroot());
            fs::create_dir_all(libraries.parent().expect("lies inside the sysroot"))?;
            fs::rename(staged, libraries)?;
        }
        Ok(())
    }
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

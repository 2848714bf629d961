//! Cargo builds for bare-metal targets.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};

use anyhow::{Result, anyhow};

use crate::process::{cargo, checkout, program};
use crate::setup::{self, Target};

/// One bare-metal program, and how to compile it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Build {
    /// Where Cargo starts, so the `.cargo/config.toml` there applies. Relative to the checkout.
    pub directory: PathBuf,
    pub binary: String,
    pub target: Target,
    pub profile: &'static str,
    /// More arguments for Cargo, such as features.
    pub arguments: Vec<String>,
    /// Variables for build scripts and `env!`.
    pub environment: Vec<(String, String)>,
}

/// Where images and the files that make them go.
pub fn output_directory() -> PathBuf {
    checkout().join("target/bare-metal")
}

/// Has a Cargo command find `target`'s libraries, which are installed first if need be.
pub fn use_sysroot(cargo: &mut Command, target: Target) -> Result<()> {
    let mut flags = vec!["--sysroot".into(), setup::sysroot(&[target])?];
    if !target.is_built_in() {
        flags.push(setup::UNSTABLE.into());
        target.describe_to(cargo);
        // In a shared directory, `RUSTC_BOOTSTRAP` makes Cargo rebuild the others' procedural macros.
        cargo.env("CARGO_BUILD_BUILD_DIR", output_directory().join("unstable"));
    }
    let flags = serde_json::json!(flags);
    // Cargo adds this list to the one in the package's configuration. Flags in the environment
    // would replace both, and are meant for the host anyway.
    cargo
        .arg(format!("--config=target.{}.rustflags={flags}", target.triple()))
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_ENCODED_RUSTFLAGS");
    Ok(())
}

/// The argument that has Cargo keep frame pointers, for the `debug` feature.
pub fn frame_pointers(target: Target) -> String {
    rustc_flag(target, "-Cforce-frame-pointers=yes")
}

/// The argument that has Cargo add a flag to `target`'s.
pub fn rustc_flag(target: Target, flag: &str) -> String {
    format!("--config=target.{}.rustflags=['{flag}']", target.triple())
}

/// `cargo SUBCOMMAND` for `target`.
pub fn cross_cargo(subcommand: &str, directory: &Path, target: Target) -> Result<Command> {
    let mut command = cargo(&checkout().join(directory));
    command.args([subcommand, "--target", target.triple(), "--target-dir"]).arg(output_directory());
    use_sysroot(&mut command, target)?;
    Ok(command)
}

impl Build {
    /// A release build.
    pub fn new(directory: impl Into<PathBuf>, binary: impl Into<String>, target: Target) -> Self {
        Self {
            directory: directory.into(),
            binary: binary.into(),
            target,
            profile: "release",
            arguments: Vec::new(),
            environment: Vec::new(),
        }
    }

    /// `cargo SUBCOMMAND` with this build's settings.
    pub fn cargo(&self, subcommand: &str) -> Result<Command> {
        let mut command = cross_cargo(subcommand, &self.directory, self.target)?;
        command.args(["--bin", &self.binary, "--profile", self.profile]).args(&self.arguments);
        command.envs(self.environment.iter().map(|(name, value)| (name, value)));
        Ok(command)
    }

    /// The linked program. Each distinct build is compiled once a run.
    pub fn image(&self) -> Result<PathBuf> {
        type Outcome = Result<PathBuf, String>;
        type Builds = HashMap<Build, Arc<OnceLock<Outcome>>>;
        static BUILDS: LazyLock<Mutex<Builds>> = LazyLock::new(Mutex::default);
        // Held from the link to the copy. A test whose image is ready does not wait for it.
        static COMPILER: Mutex<()> = Mutex::new(());

        let mut builds = BUILDS.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = Arc::clone(builds.entry(self.clone()).or_default());
        drop(builds);
        let outcome = outcome.get_or_init(|| {
            let _turn = COMPILER.lock().unwrap_or_else(PoisonError::into_inner);
            self.compile().map_err(|error| format!("{error:#}"))
        });
        outcome.clone().map_err(|error| anyhow!(error))
    }

    fn compile(&self) -> Result<PathBuf> {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

        let linked = program(&mut self.cargo("build")?, &self.binary)?;
        let extension = if self.target == Target::Uefi { ".efi" } else { "" };

        // Builds that differ only in their features link to the same path, so each keeps a copy.
        // The rename leaves a guest of another run with the file that it has open.
        let images = output_directory().join("images");
        std::fs::create_dir_all(&images)?;
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(self);
        let image = images.join(format!("{}-{key:016x}{extension}", self.binary));
        let copy = tempfile::NamedTempFile::new_in(&images)?;
        std::fs::copy(linked, &copy)?;
        copy.persist(&image)?;
        Ok(image)
    }
}

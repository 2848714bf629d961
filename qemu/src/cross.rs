//! Cargo builds for bare-metal targets.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use anyhow::{Result, anyhow};

use crate::process::{cargo, checkout, show};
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

/// `cargo SUBCOMMAND` for `target`, which is installed first if need be.
pub fn cross_cargo(subcommand: &str, directory: &Path, target: Target) -> Result<Command> {
    let sysroot = setup::sysroot(&[target])?;
    let flags = serde_json::json!(["--sysroot", sysroot]);
    let mut command = cargo(&checkout().join(directory));
    command
        .args([subcommand, "--target", target.triple(), "--target-dir"])
        .arg(output_directory())
        // Cargo adds this list to the one in the package's configuration. Flags in the environment
        // would replace both, and are meant for the host anyway.
        .arg(format!("--config=target.{}.rustflags={flags}", target.triple()))
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_ENCODED_RUSTFLAGS");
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
        static BUILT: LazyLock<Mutex<HashMap<Build, Outcome>>> = LazyLock::new(Mutex::default);

        let mut built = BUILT.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let compile = || self.compile().map_err(|error| format!("{error:#}"));
        built.entry(self.clone()).or_insert_with(compile).clone().map_err(|error| anyhow!(error))
    }

    fn compile(&self) -> Result<PathBuf> {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

        show(&mut self.cargo("build")?)?;
        let profile = if self.profile == "dev" { "debug" } else { self.profile };
        let extension = if self.target == Target::Uefi { ".efi" } else { "" };
        let linked = output_directory().join(self.target.triple()).join(profile);

        // Builds that differ only in their features link to the same path, so each keeps a copy.
        // The rename leaves a guest of another run with the file that it has open.
        let images = output_directory().join("images");
        std::fs::create_dir_all(&images)?;
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(self);
        let image = images.join(format!("{}-{key:016x}{extension}", self.binary));
        let copy = tempfile::NamedTempFile::new_in(&images)?;
        std::fs::copy(linked.join(format!("{}{extension}", self.binary)), &copy)?;
        copy.persist(&image)?;
        Ok(image)
    }
}

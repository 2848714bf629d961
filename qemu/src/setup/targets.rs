//! The bare-metal Rust targets, and the toolchain that builds for them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::process::{capture, checkout};

/// The compiler's flag for a target that is not built in.
pub const UNSTABLE: &str = "-Zunstable-options";

/// A target that the project builds for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Target {
    X86_64,
    Uefi,
    I686,
    AArch64,
    RiscV64,
    RiscV64Imac,
    RiscV32Imc,
    CortexM0,
    CortexM3,
    CortexM4F,
}

impl Target {
    pub const fn triple(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64-unknown-none",
            Self::Uefi => "x86_64-unknown-uefi",
            Self::I686 => "i686-unknown-none",
            Self::AArch64 => "aarch64-unknown-none-softfloat",
            Self::RiscV64 => "riscv64gc-unknown-none-elf",
            Self::RiscV64Imac => "riscv64imac-unknown-none-elf",
            Self::RiscV32Imc => "riscv32imc-unknown-none-elf",
            Self::CortexM0 => "thumbv6m-none-eabi",
            Self::CortexM3 => "thumbv7m-none-eabi",
            Self::CortexM4F => "thumbv7em-none-eabihf",
        }
    }

    /// Whether the compiler knows it. Any other is described by a file, which needs unstable options.
    pub fn is_built_in(self) -> bool {
        self != Self::I686
    }

    /// Lets the compilers that `command` starts find this target's description. They also need [`UNSTABLE`].
    pub fn describe_to(self, command: &mut Command) {
        if !self.is_built_in() {
            command
                .env("RUST_TARGET_PATH", checkout().join("c/starter"))
                .env("RUSTC_BOOTSTRAP", "1");
        }
    }

    /// Where `sysroot` keeps this target's libraries.
    pub(super) fn libraries(self, sysroot: &Path) -> PathBuf {
        sysroot.join("lib/rustlib").join(self.triple()).join("lib")
    }
}

impl ValueEnum for Target {
    fn value_variants<'a>() -> &'a [Self] {
        use Target::*;
        &[
            X86_64,
            Uefi,
            I686,
            AArch64,
            RiscV64,
            RiscV64Imac,
            RiscV32Imc,
            CortexM0,
            CortexM3,
            CortexM4F,
        ]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.triple()))
    }
}

/// The targets of `wanted` that `sysroot` lacks, each once.
pub(super) fn missing(wanted: &[Target], sysroot: &Path) -> Vec<Target> {
    let known = Target::value_variants().iter().copied();
    known.filter(|target| wanted.contains(target) && !target.libraries(sysroot).is_dir()).collect()
}

/// A linker or another program that ships inside the Rust toolchain, such as `rust-lld`.
pub fn toolchain_program(name: &str) -> Result<Command> {
    let libraries = PathBuf::from(capture(rustc().args(["--print", "target-libdir"]))?.trim_end());
    let mut command = Command::new(libraries.with_file_name("bin").join(name));
    // They link LLVM from the toolchain's `lib`, three folders up, and do not look there themselves.
    let shared = libraries.join("../../..");
    command.env("LD_LIBRARY_PATH", &shared).env("DYLD_FALLBACK_LIBRARY_PATH", &shared);
    Ok(command)
}

pub(super) fn rustc() -> Command {
    let mut command = Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
    command.current_dir(checkout());
    command
}

//! Bare-metal Rust targets: from rustup where that works, else built from source.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail};
use clap::ValueEnum;
use clap::builder::PossibleValue;

use super::from_source;
use crate::process::{capture, checkout, show};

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

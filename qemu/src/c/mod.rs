//! The C library in `c/`: building it, and the guest tests of kernels that use it.

mod archive;
mod inspect;
mod kernel;
mod size;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

pub use self::size::Sizes;
use crate::cross::cross_cargo;
use crate::process::{cargo, checkout, show};
use crate::setup::{Target, Tool};
use crate::suite::GuestTest;

const PACKAGE: &str = "c/library";
const HEADER: &str = "c/include/framewright.h";

/// An architecture, and its calling convention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Abi {
    #[value(name = "x86_64", alias = "x86-64")]
    X86_64,
    I686,
    #[value(name = "aarch64")]
    AArch64,
    /// For -mabi=lp64d, as in xv6
    #[value(name = "riscv64")]
    RiscV64,
    /// For -mabi=lp64
    #[value(name = "riscv64-lp64")]
    RiscV64Lp64,
}

impl Abi {
    /// One without floating point, so the compiler cannot use those registers.
    fn target(self) -> Target {
        match self {
            Self::X86_64 => Target::X86_64,
            Self::I686 => Target::I686,
            Self::AArch64 => Target::AArch64,
            Self::RiscV64 | Self::RiscV64Lp64 => Target::RiscV64Imac,
        }
    }
}

/// Which build of the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Variant {
    Fast,
    Small,
    Tiny,
    Debug,
}

#[derive(Args)]
pub struct Library {
    /// The kernel's architecture
    target: Abi,
    /// The folder for libframewright.a and framewright.h [default: target/c/TARGET]
    #[arg(long)]
    out: Option<PathBuf>,
    /// Build libframewright-debug.a, which names overflows, uses after free and leaks
    #[arg(long)]
    debug: bool,
    /// Optimise for size: a quarter less code, and a quarter more instructions in a call
    #[arg(long, conflicts_with = "debug")]
    small: bool,
    /// Also drop each CPU's caches: half the code, and over ten times the instructions
    #[arg(long, conflicts_with_all = ["debug", "small"])]
    tiny: bool,
    /// Keep only these functions and what they need, for a kernel that links without --gc-sections
    #[arg(long, value_delimiter = ',', value_name = "FUNCTIONS")]
    only: Vec<String>,
}

impl Library {
    pub fn run(&self) -> Result<()> {
        self.write()?.iter().for_each(|path| println!("{}", path.display()));
        Ok(())
    }

    fn write(&self) -> Result<Vec<PathBuf>> {
        let name = self.target.to_possible_value().expect("none is hidden");
        let usual = || checkout().join("target/c").join(name.get_name());
        let out = self.out.clone().unwrap_or_else(usual);
        let variant = match self {
            Self { debug: true, .. } => Variant::Debug,
            Self { small: true, .. } => Variant::Small,
            Self { tiny: true, .. } => Variant::Tiny,
            _ => Variant::Fast,
        };
        let (all, only) = (declared()?, BTreeSet::from_iter(self.only.clone()));
        let unknown: Vec<_> = only.difference(&all).collect();
        ensure!(unknown.is_empty(), "the header declares no {unknown:?}");
        let archive =
            archive::build(self.target, variant, if only.is_empty() { &all } else { &only })?;
        let file = if self.debug { "libframewright-debug.a" } else { "libframewright.a" };
        fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
        let mut paths = Vec::new();
        for (name, bytes) in [("framewright.h", header()?.into()), (file, archive)] {
            let path = out.join(name);
            fs::write(&path, bytes).with_context(|| format!("cannot write {}", path.display()))?;
            paths.push(path);
        }
        Ok(paths)
    }
}

fn header() -> Result<String> {
    Ok(fs::read_to_string(checkout().join(HEADER))?)
}

/// The functions that the header declares.
fn declared() -> Result<BTreeSet<String>> {
    let header = header()?;
    let code = header
        .lines()
        .filter(|line| !line.starts_with([' ', '/', '#']) && !line.starts_with("typedef"));
    let names = code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    Ok(names.map(String::from).collect())
}

pub fn tests() -> Vec<GuestTest> {
    let inspect = |name, abi: Abi| {
        let name = format!("{name}/c_library_is_self_contained_and_uses_only_integer_registers");
        GuestTest::new(name, &[abi.target()], &[Tool::Objdump], move || inspect::check(abi))
    };
    let mut tests = vec![
        inspect("x86_64", Abi::X86_64),
        inspect("i686", Abi::I686),
        inspect("aarch64", Abi::AArch64),
        inspect("riscv64", Abi::RiscV64),
    ];
    tests.push(GuestTest::new(
        "x86_64/c_library_keeps_to_its_sizes",
        &[Target::X86_64],
        &[],
        size::check,
    ));
    tests.extend(kernel::tests());
    tests
}

/// Checks the library's Rust source. The tests compile all C with warnings as errors.
pub fn lint() -> Result<()> {
    show(cargo(&checkout().join(PACKAGE)).args(["fmt", "--check"]))?;
    for abi in [Abi::X86_64, Abi::I686, Abi::AArch64, Abi::RiscV64] {
        eprintln!("Linting the C library for {}", abi.target().triple());
        // The two libraries differ in the same way on every architecture.
        show(
            cross_cargo("clippy", Path::new(PACKAGE), abi.target())?
                .args((abi == Abi::RiscV64).then_some("--features=debug"))
                .args(["--", "--deny", "warnings"]),
        )?;
    }
    Ok(())
}

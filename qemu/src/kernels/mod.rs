//! The kernels in `qemu/kernels`: the demo, and the guest tests that boot them.

mod case;
mod catalogue;
mod checks;
mod cost;
mod demo;
pub mod guest;
mod loaders;
mod shared_boot;
mod starter;
pub mod verdict;

use anyhow::Result;
pub use cost::print as print_costs;
pub use demo::Demo;
use guest::Platform;
pub use starter::copy_sources;

use crate::cross::Build;
use crate::setup::Target;
use crate::suite::{GuestTest, Selection};

const WORKSPACE: &str = "qemu/kernels";

/// A binary of the kernels' workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kernel {
    Debug,
    Demo,
    Diagnostics,
    Loaders,
    Scenarios,
    SmallStack,
    Tutorial,
}

impl Kernel {
    fn build(self, target: Target) -> Build {
        let (name, profile) = match self {
            Self::Debug => ("debug-kernel", "dev"),
            Self::Demo => ("demo", "release"),
            Self::Diagnostics => ("diagnostics", "dev"),
            Self::Loaders => ("loaders", "release"),
            Self::Scenarios => ("scenarios", "release"),
            Self::SmallStack => ("small-stack", "dev"),
            Self::Tutorial => ("tutorial", "release"),
        };
        let mut arguments = vec![format!("--package={name}")];
        if self == Self::Debug {
            arguments.push(crate::cross::frame_pointers(target));
        }
        if self == Self::Tutorial {
            // Cargo's own release settings, without building every dependency again.
            for setting in [
                "opt-level=3",
                "debug-assertions=false",
                "overflow-checks=false",
                "codegen-units=16",
                "incremental=false",
            ] {
                let set = |package| format!("--config=profile.release.package.{package}.{setting}");
                arguments.extend([name, "framewright"].map(set));
            }
        }
        if self == Self::Scenarios && target == Target::Uefi {
            // Only a few run there, to test the loader.
            arguments.push("--config=profile.release.package.scenarios.opt-level=0".into());
        }
        Build { profile, arguments, ..Build::new(WORKSPACE, name, target) }
    }
}

pub fn tests(selection: &Selection) -> Vec<GuestTest> {
    case::tests(catalogue::cases().chain(loaders::cases()), selection)
        .into_iter()
        .chain(cost::tests())
        .chain(starter::tests())
        .chain(loaders::tests())
        .collect()
}

pub fn build_quick_guest() -> Result<()> {
    Kernel::Scenarios.build(Target::X86_64).image().map(drop)
}

/// What `cargo qemu lint` checks: the whole workspace for each target, and the kernels outside it.
pub fn builds() -> Vec<Build> {
    let arguments = "--workspace --exclude=bootloader-kernel --lib --bins --all-features";
    let arguments: Vec<_> = arguments.split(' ').map(String::from).collect();
    [Platform::X86_64, Platform::Uefi, Platform::AArch64, Platform::RiscV64]
        .map(|platform| Build {
            arguments: arguments.clone(),
            ..Kernel::Scenarios.build(platform.target())
        })
        .into_iter()
        .chain([Kernel::Scenarios, Kernel::Demo, Kernel::Debug].map(|it| it.build(Target::I686)))
        .chain([starter::build(), loaders::bootloader_kernel()])
        .collect()
}

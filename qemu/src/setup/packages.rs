//! Missing tools: installed by apt, or else named with the command that installs them.

use std::io::{self, IsTerminal};
use std::process::Command;

use anyhow::{Result, bail};

use super::Tool;
use crate::process::{capture, show};

/// Whether apt can install `package`. Debian on arm64, for one, has no `grub-pc-bin`.
fn apt_has(package: &str) -> bool {
    capture(Command::new("apt-cache").args(["show", package]))
        .is_ok_and(|entry| entry.lines().any(|line| line == format!("Package: {package}")))
}

fn apt_packages(tools: &[Tool]) -> Vec<&'static str> {
    // Debian 13 and Ubuntu 25.04 moved RISC-V to a package of its own.
    const RISCV: &str = "qemu-system-riscv";
    let package = |tool: &Tool| match tool {
        Tool::QemuRiscV64 | Tool::QemuRiscV32 if apt_has(RISCV) => RISCV,
        _ => tool.source().1,
    };
    let mut packages: Vec<_> = tools.iter().map(package).collect();
    packages.sort_unstable();
    packages.dedup();
    packages
}

/// The command that installs `tools`, by the package manager that the system has.
fn advice(tools: &[Tool]) -> String {
    const QEMU: [(&str, &str); 4] = [
        ("brew", "brew install qemu"),
        ("dnf", "sudo dnf install qemu"),
        ("pacman", "sudo pacman -S qemu-base qemu-emulators-full"),
        ("winget", "winget install SoftwareFreedomConservancy.QEMU"),
    ];
    let has = |manager| which::which(manager).is_ok();
    match QEMU.iter().find(|(manager, _)| has(*manager)) {
        Some((_, command)) if !has("apt-get") && tools.iter().all(|tool| tool.is_qemu()) => {
            format!("Run\n\n    {command}")
        }
        _ => format!(
            "On Debian or Ubuntu, run\n\n    \
             sudo apt-get update && sudo apt-get install --no-install-recommends {}",
            apt_packages(tools).join(" ")
        ),
    }
}

fn install_with_apt(tools: &[Tool]) -> Result<()> {
    let is_root = capture(Command::new("id").arg("-u"))?.trim() == "0";
    let apt_get = || {
        let mut command = Command::new(if is_root { "env" } else { "sudo" });
        if !is_root {
            command.args((!io::stdin().is_terminal()).then_some("--non-interactive")).arg("env");
        }
        command.args([
            "DEBIAN_FRONTEND=noninteractive",
            "apt-get",
            "-o",
            "DPkg::Lock::Timeout=120",
        ]);
        command
    };
    // One unreachable repository fails the update, though the others may have all that is needed.
    if let Err(error) = show(apt_get().arg("update")) {
        eprintln!("warning: {error:#}");
    }
    // Given one package that it does not know, apt installs none.
    let mut packages = apt_packages(tools);
    packages.retain(|package| apt_has(package));
    eprintln!("Installing with apt: {}", packages.join(", "));
    show(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(packages))
}

fn missing(tools: &[Tool]) -> Vec<Tool> {
    let mut absent = tools.to_vec();
    absent.sort_unstable();
    absent.dedup();
    absent.retain(|tool| tool.find().is_none());
    absent
}

fn names(tools: &[Tool]) -> String {
    tools.iter().map(|tool| tool.source().0).collect::<Vec<_>>().join(", ")
}

/// Fails if any of `tools` is missing, and says how to get it.
pub fn require(tools: &[Tool]) -> Result<()> {
    let absent = missing(tools);
    if let Some((tool, path)) = absent.iter().find_map(|tool| Some((tool, tool.choice()?))) {
        bail!("{} is {path:?}, but {} is not there", tool.variable(), tool.source().0);
    }
    if absent.is_empty() {
        return Ok(());
    }
    let variables: Vec<_> = absent.iter().map(|tool| tool.variable()).collect();
    bail!(
        "missing: {}. {}\n\nor give the path in {}.\n",
        names(&absent),
        advice(&absent),
        variables.join(", ")
    )
}

/// Installs as many of `tools` as it can, and fails if any is still missing.
pub fn install(tools: &[Tool]) -> Result<()> {
    let mut absent = missing(tools);
    absent.retain(|tool| tool.choice().is_none());
    if !absent.is_empty() && which::which("apt-get").is_ok() {
        eprintln!("Missing: {}. Updating apt's package lists", names(&absent));
        if let Err(error) = install_with_apt(&absent) {
            eprintln!("{error:#}");
        }
    }
    require(tools)
}

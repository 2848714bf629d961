//! Emulators and loader tools: installed by apt, or else named with the command that installs them.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::process::{capture, show};

/// A program or a file that a guest needs from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tool {
    QemuX86_64,
    QemuAArch64,
    QemuArm,
    QemuRiscV64,
    QemuRiscV32,
    Ovmf,
    GrubMkrescue,
    GrubBiosModules,
    Xorriso,
    Mtools,
    Git,
}

impl Tool {
    /// A program on `PATH` or an absolute path, and the Debian package that has it.
    const fn source(self) -> (&'static str, &'static str) {
        match self {
            Self::QemuX86_64 => ("qemu-system-x86_64", "qemu-system-x86"),
            Self::QemuAArch64 => ("qemu-system-aarch64", "qemu-system-arm"),
            Self::QemuArm => ("qemu-system-arm", "qemu-system-arm"),
            Self::QemuRiscV64 => ("qemu-system-riscv64", "qemu-system-misc"),
            Self::QemuRiscV32 => ("qemu-system-riscv32", "qemu-system-misc"),
            Self::Ovmf => ("/usr/share/ovmf/OVMF.fd", "ovmf"),
            Self::GrubMkrescue => ("grub-mkrescue", "grub-common"),
            Self::GrubBiosModules => ("/usr/lib/grub/i386-pc", "grub-pc-bin"),
            Self::Xorriso => ("xorriso", "xorriso"),
            Self::Mtools => ("mformat", "mtools"),
            Self::Git => ("git", "git"),
        }
    }

    /// The program's name, or the file's path.
    pub fn path(self) -> PathBuf {
        self.source().0.into()
    }

    pub fn command(self) -> Command {
        Command::new(self.path())
    }

    fn is_present(self) -> bool {
        let path = Path::new(self.source().0);
        if path.is_absolute() { path.exists() } else { which::which(path).is_ok() }
    }

    fn package(self) -> &'static str {
        // Debian 13 and Ubuntu 25.04 moved RISC-V to a package of its own.
        const RISCV: &str = "qemu-system-riscv";
        let apt_has_riscv = || {
            capture(Command::new("apt-cache").args(["show", RISCV]))
                .is_ok_and(|entry| entry.lines().any(|line| line == format!("Package: {RISCV}")))
        };
        match self {
            Self::QemuRiscV64 | Self::QemuRiscV32 if apt_has_riscv() => RISCV,
            _ => self.source().1,
        }
    }
}

fn packages(tools: &[Tool]) -> Vec<&'static str> {
    let mut packages: Vec<_> = tools.iter().map(|tool| tool.package()).collect();
    packages.sort_unstable();
    packages.dedup();
    packages
}

fn apt_command(tools: &[Tool]) -> String {
    let packages = packages(tools).join(" ");
    format!("sudo apt-get update && sudo apt-get install --no-install-recommends {packages}")
}

/// The command for a system without apt, by the package manager that it has.
fn foreign_command(tools: &[Tool]) -> String {
    const MANAGERS: [(&str, &str); 3] = [
        ("brew", "brew install qemu"),
        ("dnf", "sudo dnf install qemu"),
        ("pacman", "sudo pacman -S qemu-base qemu-emulators-full"),
    ];
    let only_qemu = tools.iter().all(|tool| tool.source().0.starts_with("qemu-"));
    match MANAGERS.iter().find(|(manager, _)| which::which(manager).is_ok()) {
        Some((_, command)) if only_qemu => format!("Run\n\n    {command}"),
        _ => format!("On Debian or Ubuntu, run\n\n    {}", apt_command(tools)),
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
    let packages = packages(tools);
    eprintln!("Installing with apt: {}", packages.join(", "));
    show(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(packages))
}

/// Installs those of `tools` that are missing.
pub fn install(tools: &[Tool]) -> Result<()> {
    let mut absent: Vec<_> = tools.iter().copied().filter(|tool| !tool.is_present()).collect();
    absent.sort_unstable();
    absent.dedup();
    if absent.is_empty() {
        return Ok(());
    }
    let names = absent.iter().map(|tool| tool.source().0).collect::<Vec<_>>().join(", ");
    if which::which("apt-get").is_err() {
        bail!("missing: {names}. {}\n", foreign_command(&absent));
    }
    eprintln!("Missing: {names}. Updating apt's package lists");
    install_with_apt(&absent).inspect_err(|error| eprintln!("{error:#}")).ok().with_context(
        || format!("cannot install {names}. Run\n\n    {}\n", apt_command(&absent)),
    )?;
    for tool in absent {
        let name = tool.source().0;
        ensure!(tool.is_present(), "{} is installed, but {name} is not found", tool.package());
    }
    Ok(())
}

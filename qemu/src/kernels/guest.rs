//! An emulated machine, and how a kernel gets into it.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::Result;
use clap::ValueEnum;

use crate::emulator::{self, Transcript};
use crate::process::capture;
use crate::setup::{Target, Tool};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// An architecture; or on x86-64 a loader other than QEMU's own, and on i686 the other kind of page tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Platform {
    #[value(name = "x86_64", alias = "x86-64")]
    X86_64,
    #[value(name = "aarch64")]
    AArch64,
    #[value(name = "riscv64")]
    RiscV64,
    /// With two levels of page tables
    I686,
    /// i686, with PAE
    I686Pae,
    /// x86-64, through OVMF
    Uefi,
    /// x86-64, through GRUB
    Multiboot2,
}

impl Platform {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is hidden").get_name().to_owned()
    }

    /// The full name of a test on it.
    pub fn test_name(self, test: &str) -> String {
        match self {
            Self::I686Pae if test.ends_with("_under_pae") => Self::I686.test_name(test),
            Self::I686Pae => Self::I686.test_name(&format!("{test}_under_pae")),
            _ => format!("{}/{test}", self.name()),
        }
    }

    pub fn is_x86(self) -> bool {
        !matches!(self, Self::AArch64 | Self::RiscV64)
    }

    pub fn target(self) -> Target {
        match self {
            Self::X86_64 | Self::Multiboot2 => Target::X86_64,
            Self::AArch64 => Target::AArch64,
            Self::RiscV64 => Target::RiscV64,
            Self::I686 | Self::I686Pae => Target::I686,
            Self::Uefi => Target::Uefi,
        }
    }

    /// The emulator comes first.
    pub fn tools(self) -> &'static [Tool] {
        use Tool::*;
        match self {
            Self::X86_64 => &[QemuX86_64],
            Self::AArch64 => &[QemuAArch64],
            Self::RiscV64 => &[QemuRiscV64],
            Self::I686 | Self::I686Pae => &[QemuI386],
            Self::Uefi => &[QemuX86_64, Ovmf],
            Self::Multiboot2 => &[QemuX86_64, GrubMkrescue, GrubBiosModules, Xorriso, Mtools],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Guest {
    pub platform: Platform,
    /// Bytes. The host backs only what the guest touches.
    pub ram: u64,
    pub cpus: u64,
    /// NUMA nodes, which share the RAM and the CPUs equally. Node 0's nearest is the last.
    pub nodes: u64,
    /// The newer of the two x86 chipsets.
    pub q35: bool,
    /// More arguments for QEMU. A later `-cpu` overrides the usual one.
    pub extra: Vec<String>,
    /// More files for the UEFI volume, by name.
    pub files: Vec<(&'static str, Vec<u8>)>,
    pub time_limit: Duration,
}

/// A path as the value of a QEMU option, in which a comma is doubled.
pub fn option_value(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

/// What the loader scenarios look for.
pub fn ramdisk() -> Vec<u8> {
    b"ramdisk!".repeat(8192)
}

impl Guest {
    pub fn new(platform: Platform) -> Self {
        Self {
            platform,
            ram: if platform == Platform::Uefi { 128 * MIB } else { 64 * MIB },
            cpus: 1,
            nodes: 1,
            q35: false,
            extra: Vec::new(),
            files: Vec::new(),
            time_limit: Duration::from_secs(120),
        }
    }

    /// Boots `image`, and copies its serial output to `echo` as it arrives.
    pub fn boot(
        &self,
        image: &Path,
        command_line: &str,
        echo: impl Write + Send,
    ) -> Result<Transcript> {
        let scratch = tempfile::tempdir()?;
        let mut qemu = self.machine(env::consts::OS);
        match self.platform {
            Platform::Uefi => {
                for (name, contents) in &self.files {
                    fs::write(scratch.path().join(name), contents)?;
                }
                load_through_uefi(&mut qemu, scratch.path(), image, command_line)?
            }
            Platform::Multiboot2 => {
                load_through_grub(&mut qemu, scratch.path(), image, command_line)?
            }
            // Multiboot's command line starts with the file's name, so that must have no space.
            Platform::I686 | Platform::I686Pae => {
                fs::copy(image, scratch.path().join("kernel"))?;
                qemu.current_dir(scratch.path()).args([
                    "-kernel",
                    "kernel",
                    "-append",
                    command_line,
                ]);
            }
            _ => _ = qemu.arg("-kernel").arg(image).args(["-append", command_line]),
        }
        emulator::run(qemu.args(&self.extra), self.time_limit, echo)
    }

    /// QEMU's command for this machine, with nothing loaded, on the operating system `host`.
    pub fn machine(&self, host: &str) -> Command {
        let mut qemu = emulator::qemu(self.platform.tools()[0]);
        qemu.args(["-serial", "stdio", "-smp", &self.cpus.to_string()]);
        let x86_cpu = match self.platform {
            // No `clflush` and no extended leaves. Its 36 address bits let the machine have 6 GiB.
            Platform::I686 => "pentium2,pae=off",
            _ => "max",
        };
        match self.platform {
            Platform::AArch64 => {
                qemu.args(["-machine", "virt,gic-version=2", "-cpu", "cortex-a72"])
            }
            Platform::RiscV64 => qemu.args(["-machine", "virt"]),
            _ => qemu
                .args(["-machine", if self.q35 { "q35" } else { "pc" }, "-cpu", x86_cpu])
                .args(["-device", "isa-debug-exit,iobase=0xf4,iosize=4"]),
        };
        self.add_ram(&mut qemu, host);
        qemu
    }

    fn add_ram(&self, qemu: &mut Command, host: &str) {
        // Linux refuses a mapping larger than its RAM and swap unless it is told not to reserve
        // any. On other systems QEMU has no such property.
        let reserve = if host == "linux" { ",reserve=off" } else { "" };
        qemu.args(["-m", &format!("{}B", self.ram)]);
        let (size, cpus) = (self.ram / self.nodes, self.cpus / self.nodes);
        for node in 0..self.nodes {
            let backend = format!("memory-backend-ram,id=ram{node},size={size}{reserve}");
            qemu.args(["-object", &backend]);
        }
        if self.nodes == 1 {
            qemu.args(["-machine", "memory-backend=ram0"]);
            return;
        }
        for node in 0..self.nodes {
            let (first, last) = (node * cpus, (node + 1) * cpus - 1);
            qemu.args([
                "-numa",
                &format!("node,nodeid={node},memdev=ram{node},cpus={first}-{last}"),
            ]);
        }
        for from in 0..self.nodes {
            for to in from + 1..self.nodes {
                let distance = 20 + 10 * (self.nodes - 1 - to);
                qemu.args(["-numa", &format!("dist,src={from},dst={to},val={distance}")]);
            }
        }
    }
}

fn load_through_uefi(qemu: &mut Command, volume: &Path, image: &Path, line: &str) -> Result<()> {
    fs::create_dir_all(volume.join("EFI/BOOT"))?;
    fs::copy(image, volume.join("EFI/BOOT/BOOTX64.EFI"))?;
    fs::write(volume.join("command"), line)?;
    let drive = format!("if=none,id=boot,format=raw,readonly=on,file=fat:{}", option_value(volume));
    // As flash rather than `-bios`, which does not take the code-only files of most systems.
    let firmware = option_value(&Tool::Ovmf.path());
    qemu.args(["-drive", &format!("if=pflash,format=raw,readonly=on,file={firmware}")]);
    qemu.args(["-drive", &drive, "-device", "virtio-blk-pci,drive=boot,bootindex=0"]);
    Ok(())
}

fn load_through_grub(qemu: &mut Command, scratch: &Path, image: &Path, line: &str) -> Result<()> {
    let (files, disc) = (scratch.join("files"), scratch.join("disc.iso"));
    fs::create_dir_all(files.join("boot/grub"))?;
    fs::copy(image, files.join("kernel"))?;
    // A module, which the kernel must keep the allocator off.
    fs::write(files.join("ramdisk"), ramdisk())?;
    let script = format!("multiboot2 /kernel {line}\nmodule2 /ramdisk\nboot\n");
    fs::write(files.join("boot/grub/grub.cfg"), script)?;
    capture(
        Tool::GrubMkrescue
            .command()
            .arg("--directory")
            .arg(Tool::GrubBiosModules.path())
            .args(["--install-modules=normal multiboot2", "--fonts=", "--locales=", "--themes="])
            .arg("--output")
            .args([&disc, &files]),
    )?;
    let drive = format!("media=cdrom,format=raw,file={}", option_value(&disc));
    qemu.args(["-drive", &drive, "-boot", "d"]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_linux_is_told_not_to_reserve_the_ram() {
        for (&platform, nodes) in Platform::value_variants().iter().zip([1, 2].iter().cycle()) {
            let guest = Guest { nodes: *nodes, cpus: 2, ..Guest::new(platform) };
            let line = |host| format!("{:?}", guest.machine(host));
            assert_eq!(line("linux").matches(",reserve=off").count() as u64, *nodes);
            for host in ["macos", "windows"] {
                assert_eq!(line(host), line("linux").replace(",reserve=off", ""));
            }
        }
    }
}

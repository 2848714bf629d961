//! The emulators, compilers and loader tools that guests need, and where each system keeps them.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use crate::process::capture;

/// A program or a file that a guest needs from the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tool {
    QemuX86_64,
    QemuI386,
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
    Clang,
    Lld,
    Objdump,
    Make,
    Cmake,
    ArmGcc,
    Newlib,
    Picolibc,
}

impl Tool {
    /// The program's or the file's name, and the Debian package that has it.
    pub(super) const fn source(self) -> (&'static str, &'static str) {
        match self {
            Self::QemuX86_64 => ("qemu-system-x86_64", "qemu-system-x86"),
            Self::QemuI386 => ("qemu-system-i386", "qemu-system-x86"),
            Self::QemuAArch64 => ("qemu-system-aarch64", "qemu-system-arm"),
            Self::QemuArm => ("qemu-system-arm", "qemu-system-arm"),
            Self::QemuRiscV64 => ("qemu-system-riscv64", "qemu-system-misc"),
            Self::QemuRiscV32 => ("qemu-system-riscv32", "qemu-system-misc"),
            Self::Ovmf => ("OVMF", "ovmf"),
            Self::GrubMkrescue => ("grub-mkrescue", "grub-common"),
            Self::GrubBiosModules => ("grub-i386-pc", "grub-pc-bin"),
            Self::Xorriso => ("xorriso", "xorriso"),
            Self::Mtools => ("mformat", "mtools"),
            Self::Git => ("git", "git"),
            Self::Clang => ("clang", "clang"),
            Self::Lld => ("ld.lld", "lld"),
            Self::Objdump => ("llvm-objdump", "llvm"),
            Self::Make => ("make", "make"),
            Self::Cmake => ("cmake", "cmake"),
            Self::ArmGcc => ("arm-none-eabi-gcc", "gcc-arm-none-eabi"),
            Self::Newlib => ("newlib", "libnewlib-arm-none-eabi"),
            Self::Picolibc => ("picolibc", "picolibc-arm-none-eabi"),
        }
    }

    /// Where to look, in order: absolute paths, and names of programs on `PATH`.
    fn usual_places(self) -> Vec<PathBuf> {
        let name = self.source().0;
        let places: &[&str] = match self {
            Self::Ovmf => &[
                "/usr/share/ovmf/OVMF.fd",                      // Debian, Ubuntu
                "/usr/share/edk2/ovmf/OVMF_CODE.fd",            // Fedora
                "/usr/share/edk2/x64/OVMF_CODE.4m.fd",          // Arch
                "/usr/share/qemu/edk2-x86_64-code.fd",          // QEMU's own copy
                "/usr/local/share/qemu/edk2-x86_64-code.fd",    // the same, from source
                "/opt/homebrew/share/qemu/edk2-x86_64-code.fd", // Homebrew
                "C:/Program Files/qemu/share/edk2-x86_64-code.fd",
            ],
            // Wherever the compiler finds it.
            Self::Newlib | Self::Picolibc => {
                let file = if self == Self::Newlib { "libc_nano.a" } else { "picolibc.specs" };
                let found = capture(Self::ArmGcc.command().arg(format!("-print-file-name={file}")));
                return found.iter().map(|path| path.trim_end().into()).collect();
            }
            Self::GrubMkrescue => &[name, "grub2-mkrescue", "i686-elf-grub-mkrescue"],
            Self::GrubBiosModules => &[
                "/usr/lib/grub/i386-pc",
                "/usr/share/grub2/i386-pc",
                "/opt/homebrew/opt/i686-elf-grub/lib/i686-elf/grub/i386-pc",
            ],
            // QEMU's installer for Windows leaves `PATH` alone.
            _ if self.is_qemu() => &[name, &format!("C:/Program Files/qemu/{name}.exe")],
            _ => &[name],
        };
        places.iter().map(PathBuf::from).collect()
    }

    pub(super) fn is_qemu(self) -> bool {
        self.source().0.starts_with("qemu-")
    }

    /// The environment variable that overrides the search, such as `FRAMEWRIGHT_OVMF`.
    pub(super) fn variable(self) -> String {
        format!("FRAMEWRIGHT_{}", self.source().0.to_uppercase().replace(['-', '.'], "_"))
    }

    /// What the user set [`variable`](Self::variable) to.
    pub(super) fn choice(self) -> Option<OsString> {
        env::var_os(self.variable()).filter(|path| !path.is_empty())
    }

    /// The first place that `locate` finds. If the user has made a choice, no other is tried.
    fn search(
        self,
        choice: Option<OsString>,
        locate: impl Fn(PathBuf) -> Option<PathBuf>,
    ) -> Option<PathBuf> {
        let places = choice.map_or_else(|| self.usual_places(), |path| vec![path.into()]);
        places.into_iter().find_map(locate)
    }

    pub(super) fn find(self) -> Option<PathBuf> {
        self.search(self.choice(), |place| match self {
            Self::Ovmf | Self::GrubBiosModules | Self::Newlib | Self::Picolibc => {
                std::path::absolute(place).ok().filter(|path| path.exists())
            }
            _ => which::which(place).ok(),
        })
    }

    /// Where the tool is. If it is missing, its bare name, for the error that follows.
    pub fn path(self) -> PathBuf {
        self.find().unwrap_or_else(|| self.source().0.into())
    }

    pub fn command(self) -> Command {
        Command::new(self.path())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Searches on a system that has only `files`.
    fn search(tool: Tool, choice: Option<&str>, files: &[&str]) -> Option<PathBuf> {
        let locate = |place: PathBuf| files.contains(&place.to_str()?).then_some(place);
        tool.search(choice.map(OsString::from), locate)
    }

    #[test]
    fn tools_are_found_where_other_systems_keep_them() {
        for (tool, place) in [
            (Tool::Ovmf, "/usr/share/edk2/ovmf/OVMF_CODE.fd"),
            (Tool::Ovmf, "/usr/share/edk2/x64/OVMF_CODE.4m.fd"),
            (Tool::Ovmf, "/opt/homebrew/share/qemu/edk2-x86_64-code.fd"),
            (Tool::GrubMkrescue, "grub2-mkrescue"),
            (Tool::QemuRiscV64, "C:/Program Files/qemu/qemu-system-riscv64.exe"),
        ] {
            assert_eq!(search(tool, None, &[place]), Some(place.into()));
            assert_eq!(search(tool, None, &[]), None);
        }
    }

    #[test]
    fn an_override_is_the_only_place_that_is_tried() {
        assert_eq!(Tool::GrubBiosModules.variable(), "FRAMEWRIGHT_GRUB_I386_PC");
        let files = ["/usr/share/ovmf/OVMF.fd", "/mine/code.fd"];
        assert_eq!(search(Tool::Ovmf, Some(files[1]), &files), Some(files[1].into()));
        assert_eq!(search(Tool::Ovmf, Some("/mine/typo.fd"), &files), None);
    }
}

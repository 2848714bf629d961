//! `cargo qemu board-library`: runs `c/board/build`, once the core's Rust target is installed.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::{Args, ValueEnum};

use crate::cross::output_directory;
use crate::process::{checkout, show};
use crate::setup::{self, Target};

/// One archive serves every float ABI of its core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Core {
    #[value(aliases = ["cortex-m0plus", "cortex-m23"])]
    CortexM0,
    CortexM3,
    CortexM4,
    CortexM7,
    CortexM33,
    /// For -mabi=ilp32
    Rv32,
    /// For -mabi=ilp32f
    Rv32f,
    /// For -mabi=ilp32d
    Rv32d,
}

impl Core {
    pub(super) fn name(self) -> String {
        self.to_possible_value().expect("none is hidden").get_name().to_owned()
    }

    pub(super) fn target(self) -> Target {
        match self {
            Self::CortexM0 => Target::CortexM0,
            Self::Rv32 | Self::Rv32f | Self::Rv32d => Target::RiscV32Imc,
            _ => Target::CortexM3,
        }
    }
}

#[derive(Args)]
pub struct Library {
    /// The board's core
    pub(super) core: Core,
    /// The folder for the archive, the header and the build files [default: target/c/CORE]
    #[arg(long)]
    pub(super) out: Option<PathBuf>,
    /// Also take the place of malloc and its family in newlib or picolibc
    #[arg(long)]
    pub(super) libc: bool,
    /// Keep up to this many calls for fw_board_next_record
    #[arg(long, value_name = "N")]
    pub(super) record: Option<u32>,
    /// Add red zones, a quarantine and the origin of each block
    #[arg(long)]
    pub(super) debug: bool,
}

impl Library {
    pub fn run(&self) -> Result<()> {
        show(&mut self.command(checkout())?)
    }

    /// The build from `package`, which is the checkout or what `cargo package` made of it.
    pub(super) fn command(&self, package: &Path) -> Result<Command> {
        let name = self.core.name();
        let out = self.out.clone().unwrap_or_else(|| checkout().join("target/c").join(&name));
        let mut build = Command::new("sh");
        build.arg(package.join("c/board/build"));
        build.args(
            [(self.libc, "--libc"), (self.debug, "--debug")]
                .iter()
                .filter(|it| it.0)
                .map(|it| it.1),
        );
        build
            .args(self.record.iter().flat_map(|count| ["--record".into(), count.to_string()]))
            .arg(name)
            .arg(out);
        build.env("FRAMEWRIGHT_SYSROOT", setup::sysroot(&[self.core.target()])?);
        build.env("FRAMEWRIGHT_BUILD_DIR", output_directory().join("board-library"));
        Ok(build)
    }
}

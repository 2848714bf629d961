//! Plain `cargo qemu`: the demo kernel on a machine of the user's choice.

use std::io;

use anyhow::{Result, bail, ensure};
use clap::Args;

use super::guest::{GIB, Guest, MIB, Platform};
use super::{Kernel, verdict};
use crate::setup;

#[derive(Args)]
pub struct Demo {
    /// The architecture, or a loader on x86-64
    #[arg(long, default_value = "x86_64")]
    arch: Platform,
    /// The guest's RAM, from 32M to 512G; the host backs only what is touched
    #[arg(long, default_value = "4G", value_parser = ram_size)]
    ram: u64,
    /// The number of CPUs, from 1 to 8
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=8))]
    cpus: u64,
}

/// Reads a size as QEMU does: units are binary, and a bare number is MiB.
fn ram_size(text: &str) -> Result<u64> {
    let size = parse_size::Config::new().with_binary().with_default_factor(MIB).parse_size(text)?;
    ensure!((32 * MIB..=512 * GIB).contains(&size), "RAM must be from 32M to 512G");
    ensure!(size.is_multiple_of(MIB), "RAM must be a whole number of MiB");
    Ok(size)
}

impl Demo {
    pub fn run(&self) -> Result<()> {
        ensure!(
            self.arch != Platform::Uefi || self.ram >= 64 * MIB,
            "OVMF needs --ram 64M or more"
        );
        setup::install(self.arch.tools())?;
        let image = Kernel::Demo.build(self.arch.target()).image()?;
        let guest = Guest { ram: self.ram, cpus: self.cpus, ..Guest::new(self.arch) };
        eprintln!("Booting the demo kernel on {}", self.arch.name());
        let transcript = guest.boot(&image, "", io::stdout())?;
        if let Some(failure) = verdict::failure(self.arch, &transcript) {
            bail!("{failure}\n{}", transcript.errors);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ram_sizes_read_as_qemu_reads_them() {
        for text in ["6G", "6g", "6GiB", "6 GB", "6144M", "6144"] {
            assert_eq!(ram_size(text).unwrap(), 6 * GIB, "{text}");
        }
        for text in ["", "lots", "-1G", "31M", "513G", "33000K", "99999999999999999999G"] {
            assert!(ram_size(text).is_err(), "{text}");
        }
    }
}

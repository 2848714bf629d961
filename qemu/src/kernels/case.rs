//! One row of the catalogue: a scenario, the machines it runs on, and what the host checks.

use std::io;

use anyhow::Result;

use super::guest::{Guest, Platform};
use super::{Kernel, verdict};
use crate::suite::GuestTest;

/// Boots the kernel with a scenario, and returns the serial log if it succeeded.
pub type Boot<'a> = &'a dyn Fn(&Guest) -> Result<String>;

pub struct Case {
    pub scenario: &'static str,
    pub kernel: Kernel,
    name: String,
    guests: Vec<Guest>,
    drive: fn(&Guest, Boot) -> Result<()>,
}

/// Runs `scenario` on each of `platforms`, with one CPU and 64 MiB unless told otherwise.
pub fn case(platforms: &[Platform], scenario: &'static str) -> Case {
    Case {
        scenario,
        kernel: Kernel::Scenarios,
        name: scenario.to_owned(),
        guests: platforms.iter().copied().map(Guest::new).collect(),
        drive: |guest, boot| boot(guest).map(drop),
    }
}

impl Case {
    /// Ends the test's name with `suffix`, for a scenario that runs on several machines.
    pub fn suffix(mut self, suffix: &str) -> Self {
        self.name = format!("{}_{suffix}", self.name);
        self
    }

    pub fn with(mut self, change: impl Fn(&mut Guest)) -> Self {
        self.guests.iter_mut().for_each(change);
        self
    }

    pub fn ram(self, bytes: u64) -> Self {
        self.with(|guest| guest.ram = bytes)
    }

    pub fn cpus(self, count: u64) -> Self {
        self.with(|guest| guest.cpus = count)
    }

    /// NUMA nodes, with one CPU each.
    pub fn nodes(self, count: u64) -> Self {
        self.cpus(count).with(|guest| guest.nodes = count)
    }

    /// More arguments for QEMU.
    pub fn qemu(self, arguments: &[&str]) -> Self {
        self.with(|guest| guest.extra.extend(arguments.iter().copied().map(String::from)))
    }

    /// Counts time in instructions, so an interrupt can arrive after any one of them, and arrives
    /// after the same one in every run.
    pub fn exact_interrupts(self) -> Self {
        self.qemu(&["-icount", "shift=0,sleep=off"])
    }

    pub fn kernel(self, kernel: Kernel) -> Self {
        Self { kernel, ..self }
    }

    /// Replaces the plain boot, for a test with something to prepare or check on the host.
    pub fn driven_by(self, drive: fn(&Guest, Boot) -> Result<()>) -> Self {
        Self { drive, ..self }
    }

    pub fn runs_on(&self, platform: Platform) -> bool {
        self.guests.iter().any(|guest| guest.platform == platform)
    }

    pub fn into_tests(self) -> impl Iterator<Item = GuestTest> {
        let Self { scenario, kernel, name, guests, drive } = self;
        guests.into_iter().map(move |guest| {
            let platform = guest.platform;
            let name = format!("{}/{name}", platform.name());
            GuestTest::new(name, &[platform.target()], platform.tools(), move || {
                let image = kernel.build(platform.target()).image()?;
                drive(&guest, &|guest| {
                    let command_line = format!("{scenario} {}", guest.ram);
                    verdict::judge(platform, &guest.boot(&image, &command_line, io::sink())?)
                })
            })
        })
    }
}

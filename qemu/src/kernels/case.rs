//! One row of the catalogue: a scenario, the machines it runs on, and what the host checks.

use std::io;
use std::sync::Arc;

use anyhow::Result;

use super::guest::{Guest, Platform};
use super::shared_boot::{MOST_SCENARIOS, SharedBoot};
use super::{Kernel, verdict};
use crate::sites;
use crate::suite::{GuestTest, Selection, Tier};

/// Boots the kernel with a scenario, and returns the serial log if it succeeded.
pub type Boot<'a> = &'a dyn Fn(&Guest) -> Result<String>;
type Drive = fn(&Guest, Boot) -> Result<()>;

pub struct Case {
    pub scenario: &'static str,
    pub kernel: Kernel,
    name: String,
    guests: Vec<Guest>,
    drive: Option<Drive>,
    is_slow: bool,
}

/// Runs `scenario` on each of `platforms`, with one CPU and 64 MiB unless told otherwise.
pub fn case(platforms: &[Platform], scenario: &'static str) -> Case {
    Case {
        scenario,
        kernel: Kernel::Scenarios,
        name: scenario.to_owned(),
        guests: platforms.iter().copied().map(Guest::new).collect(),
        drive: None,
        is_slow: false,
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
    pub fn driven_by(self, drive: Drive) -> Self {
        Self { drive: Some(drive), ..self }
    }

    /// Keeps a scenario that takes seconds out of the quick tier, which has the others on x86-64.
    pub fn slow(self) -> Self {
        Self { is_slow: true, ..self }
    }

    pub fn runs_on(&self, platform: Platform) -> bool {
        self.guests.iter().any(|guest| guest.platform == platform)
    }

    fn into_runs(self) -> impl Iterator<Item = Run> {
        let Self { scenario, kernel, name, guests, drive, is_slow } = self;
        guests.into_iter().map(move |guest| {
            let is_quick = guest.platform == Platform::X86_64 && kernel == Kernel::Scenarios;
            let tier = if is_quick && !is_slow { Tier::Quick } else { Tier::Rest };
            let name = guest.platform.test_name(&name);
            Run { name, tier, scenario, kernel, guest, drive }
        })
    }
}

/// A case on one of its machines.
struct Run {
    name: String,
    tier: Tier,
    scenario: &'static str,
    kernel: Kernel,
    guest: Guest,
    drive: Option<Drive>,
}

impl Run {
    /// The kernel finds its statics through its linker script, and a UEFI program has none.
    fn can_share(&self) -> bool {
        self.kernel == Kernel::Scenarios
            && self.drive.is_none()
            && self.guest.platform != Platform::Uefi
    }

    fn alone(&self) -> Result<()> {
        let platform = self.guest.platform;
        let image = self.kernel.build(platform.target()).image()?;
        let boot = |guest: &Guest| {
            let command_line = format!("{} {}", self.scenario, guest.ram);
            let mut transcript = guest.boot(&image, &command_line, io::sink())?;
            transcript.output =
                sites::named(&image, &String::from_utf8_lossy(&transcript.output))?.into();
            verdict::judge(platform, &transcript)
        };
        match self.drive {
            Some(drive) => drive(&self.guest, &boot),
            None => boot(&self.guest).map(drop),
        }
    }

    fn into_test(self, shared: Option<Arc<SharedBoot>>) -> GuestTest {
        let (name, tier, platform) = (self.name.clone(), self.tier, self.guest.platform);
        let body = move || {
            let outcome = shared.and_then(|boot| boot.outcome(self.scenario));
            outcome.unwrap_or_else(|| self.alone())
        };
        GuestTest::new(name, &[platform.target()], platform.tools(), body).in_tier(tier)
    }
}

/// The selected tests of `cases`. Those that need the same machine share a boot.
pub fn tests(cases: impl Iterator<Item = Case>, selection: &Selection) -> Vec<GuestTest> {
    let mut boots: Vec<Vec<Run>> = Vec::new();
    for run in cases.flat_map(Case::into_runs).filter(|run| selection.has(&run.name, run.tier)) {
        let has_room = |boot: &&mut Vec<Run>| {
            let is_alike = run.can_share() && boot[0].can_share() && boot[0].guest == run.guest;
            is_alike && boot.len() < MOST_SCENARIOS
        };
        match boots.iter_mut().find(has_room) {
            Some(boot) => boot.push(run),
            None => boots.push(vec![run]),
        }
    }
    let mut tests = Vec::new();
    for runs in boots {
        let scenarios: Vec<_> = runs.iter().map(|run| run.scenario).collect();
        let shared =
            (runs.len() > 1).then(|| Arc::new(SharedBoot::new(runs[0].guest.clone(), scenarios)));
        let mut members = runs.into_iter().map(|run| run.into_test(shared.clone()));
        tests.extend(members.next());
        tests.extend(members.map(GuestTest::late));
    }
    tests
}

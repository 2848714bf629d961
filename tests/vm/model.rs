//! Random work, from one CPU and from several, under the checks of the modelled MMU.

use std::thread;

use fastrand::Rng;
use framewright::vm::{Block, Mapping, Stack, VmError};
use framewright::{MIB, PhysRange};
use proptest::prelude::*;

use crate::host::{MAY_BLOCK, run_on};
use crate::machine::{Machine, bytes, is_stamped, stamp};

enum Held {
    Block(Block, u8),
    #[allow(dead_code, reason = "held for its drop")]
    Stack(Stack),
    #[allow(dead_code, reason = "held for its drop")]
    Device(Mapping<'static>),
}

fn size(rng: &mut Rng) -> usize {
    if rng.u8(..12) == 0 { rng.usize(1..5 << 20) } else { rng.usize(1..100_000) }
}

fn step(machine: &Machine, rng: &mut Rng, slot: &mut Option<Held>) -> Result<(), VmError> {
    MAY_BLOCK.set(rng.u8(..4) != 0);
    if let Some(Held::Block(block, seed)) = slot {
        let length = block.len();
        let resized = if rng.bool() { block.resize(bytes(size(rng))) } else { Ok(()) };
        assert!(is_stamped(block, length, *seed));
        stamp(block, *seed);
        if block.len() != length || resized.is_err() {
            return resized;
        }
    }
    *slot = None;
    *slot = Some(match rng.u8(..4) {
        0 => Held::Stack(machine.space.stack(8192 << rng.u8(..2), "task", 0)?),
        1 => {
            let size = size(rng) as u64 * if rng.u8(..8) == 0 { 20 } else { 1 };
            let registers = PhysRange::at(rng.u64(1 << 40..1 << 41), size);
            // SAFETY: there is no RAM at these addresses.
            Held::Device(unsafe { machine.space.map_device(registers) }?)
        }
        _ => {
            let (mut block, seed) = (machine.space.vmalloc(bytes(size(rng)))?, rng.u8(..));
            stamp(&mut block, seed);
            Held::Block(block, seed)
        }
    });
    Ok(())
}

/// Returns how many steps failed.
fn churn(machine: &Machine, seed: u64, steps: usize) -> usize {
    let (mut rng, mut slots) = (Rng::with_seed(seed), [const { None }; 24]);
    let mut fails = |_: &usize| {
        let slot = &mut slots[rng.usize(..24)];
        step(machine, &mut rng, slot).is_err()
    };
    (0..steps).filter(&mut fails).count()
}

proptest! {
    #![proptest_config(crate::seeded::config(6))]

    #[test]
    fn random_work_gives_everything_back(seed: u64, ram in 6..24_u64, addresses in 12..200_u64) {
        let machine = Machine::unstarted(ram * MIB).start(addresses * MIB);
        prop_assert!(churn(&machine, seed, 300) < 100);
        machine.assert_clean();
    }
}

#[test]
fn four_cpus_share_one_space() {
    let machine = &Machine::new(192 * MIB);
    thread::scope(|scope| {
        for cpu in 0..4 {
            scope.spawn(move || {
                run_on(cpu, 0);
                assert_eq!(churn(machine, cpu as u64, 400), 0);
            });
        }
    });
    machine.assert_clean();
}

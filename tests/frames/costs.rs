//! The locks that everyday calls take, and the room that the caches get.

use framewright::{Capabilities, GIB, KIB, Lifetime, MIB, NodeId, PhysAddr};

use super::machine::*;
use crate::counted::{Counted, count};

/// 512 MiB on each side of a hole, none of it mapped.
fn machine() -> Machine<Counted> {
    let map = [usable(1 << 17..1 << 18), usable(1 << 20..9 << 17)];
    Machine::exact_with(&map, |config| config.cpus(1).mapped_below(0))
}

#[test]
fn a_warm_frame_or_short_run_takes_only_its_cpus_lock_once_each_way() {
    let machine = machine();
    let singles = [Lifetime::Reclaimable, Lifetime::Movable].map(|it| (1, it));
    for (length, lifetime) in
        [1, 2, 3, 8, 16, 17, 32, 64].map(|it| (it, Lifetime::Unmovable)).into_iter().chain(singles)
    {
        let request = machine.request(length).lifetime(lifetime);
        let pairs = || {
            machine.give(request.alloc_raw().unwrap(), length);
            drop(request.alloc().unwrap());
        };
        pairs();
        let counts = count(pairs);
        assert_eq!((counts.stretches, counts.shared_locks), (4, 0), "{length} {lifetime:?}");
    }
}

#[test]
fn a_demand_that_all_of_the_cpus_node_meets_is_served_from_its_cache() {
    let machine = machine();
    let (node, dma) = (NodeId::new(0), Capabilities::DMA);
    for request in [machine.request(1).on_node(node), machine.request(4).capabilities(dma)] {
        let pair = || drop(request.alloc().unwrap());
        pair();
        let counts = count(pair);
        assert_eq!((counts.stretches, counts.shared_locks), (2, 0), "{request:?}");
    }
}

#[test]
fn a_demand_is_not_served_from_a_cache_that_holds_other_frames() {
    let plain = usable(1 << 20..9 << 17).with_capabilities(Capabilities::empty());
    let map = [usable(1 << 17..1 << 18), plain];
    let machine = Machine::<Counted>::exact_with(&map, |config| config.cpus(1).mapped_below(0));
    assert!(machine.alloc().unwrap().start().get() >= 4 * GIB.get());
    let run = machine.request(1).capabilities(Capabilities::DMA).alloc().unwrap();
    assert!(run.start().get() < GIB.get());
}

#[test]
fn a_run_that_no_shelf_keeps_takes_at_most_its_zones_lock_once_each_way() {
    let machine = machine();
    let runs = [65, 300].map(|it| machine.request(it));
    let others = [machine.request(2).lifetime(Lifetime::Movable), machine.request_page(2 * MIB)];
    for request in runs.into_iter().chain(others) {
        drop(request.alloc().unwrap());
        let counts = count(|| drop(request.alloc().unwrap()));
        assert!(counts.stretches <= 2 && counts.shared_locks <= 2, "{request:?} {counts:?}");
    }
}

#[test]
#[cfg_attr(feature = "poison", ignore = "poison goes frame by frame")]
fn batches_take_a_shared_lock_for_each_block() {
    let (machine, mut all) = (machine(), [PhysAddr::default(); 1024]);
    let taken = count(|| machine.request(1).alloc_batch(&mut all).unwrap());
    assert!(taken.shared_locks == 3 && taken.stretches <= 8, "{taken:?}");
    // SAFETY: they are held as plain addresses.
    let freed = count(|| unsafe { machine.free_batch(&all, 1) }.unwrap());
    assert_eq!((freed.shared_locks, freed.stretches), (2, 2));
    assert_eq!(machine.stats().cached.get(), 0);
}

#[test]
#[cfg_attr(feature = "poison", ignore = "poison goes frame by frame")]
fn a_free_to_a_block_takes_no_lock_but_at_every_32nd() {
    let (machine, mut all) = (machine(), [PhysAddr::default(); 8192]);
    machine.request(1).alloc_batch(&mut all).unwrap();
    let freed = count(|| all.iter().step_by(2).for_each(|&frame| machine.give(frame, 1)));
    // A shelf takes the first few, and each block is filed at its first free.
    assert!(freed.stretches <= 17 + 16 + 4096 / 32 && freed.shared_locks == 0, "{freed:?}");
}

#[test]
fn a_request_for_what_is_at_hand_stays_off_the_zones_that_cannot_serve_it() {
    let machine = machine();
    let low = count(|| drop(machine.request(64).below(4 * GIB).at_hand().alloc().unwrap()));
    let nowhere = count(|| assert!(machine.request(64).below(KIB).at_hand().alloc().is_err()));
    assert_eq!((low.shared_locks, nowhere.shared_locks), (2, 0));
}

#[test]
fn the_caches_grow_with_a_cpus_share_of_ram_up_to_a_twelfth() {
    let mut last = 0;
    for share in (11..=19).map(|bits| 1 << bits) {
        let capacity = |cpus: u64| {
            let map = [usable(1 << 20..(1 << 20) + cpus * share)];
            let machine: Machine =
                Machine::exact_with(&map, |it| it.cpus(cpus as usize).mapped_below(0));
            // Beside the caches, each block may have frees that are not counted yet.
            machine.stats().cache_capacity.get() - cpus * share / 16
        };
        let one = capacity(1);
        assert_eq!(capacity(4), 4 * one);
        assert!(one > last && (share / 128..=share / 12).contains(&one), "{one} of {share}");
        last = one;
    }
}

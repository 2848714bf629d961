//! How deep a CPU's cache of single frames gets, and how it empties again.

use std::iter;

use framewright::{CpuId, Lifetime, MIB, NodeId, Run};

use crate::machine::*;

/// One CPU in 384 MiB, whose cache has room for 1,024 frames of a lifetime.
fn machine() -> Machine {
    Machine::exact_with(&[usable(512..512 * 193)], |config| config.cpus(1))
}

fn take(machine: &Machine, count: usize) -> Vec<Run<'_, Smp>> {
    iter::repeat_with(|| machine.alloc().unwrap()).take(count).collect()
}

/// Takes that many frames and frees them. Returns how many are cached then.
fn burst(machine: &Machine, count: usize) -> u64 {
    drop(take(machine, count));
    machine.stats().cached.get()
}

#[test]
fn a_burst_that_comes_again_stays_in_the_cache() {
    let machine = machine();
    assert_eq!([640; 3].map(|count| burst(&machine, count)), [128, 640, 640]);
    let held = take(&machine, 640);
    assert_eq!(machine.stats().cached.get(), 0);
    drop(held);
    machine.assert_all_free();
}

#[test]
fn a_wave_that_is_larger_than_the_cache_reaches_the_pool() {
    let machine = machine();
    let capacity = machine.stats().cache_capacity.get();
    assert!((3 * 1024 + 192 * 512 / 70..=192 * 512 / 20).contains(&capacity), "{capacity}");
    assert_eq!([2560; 3].map(|count| burst(&machine, count)), [128; 3]);
    assert_eq!([1024, 1024 + 192].map(|count| burst(&machine, count)), [1024, 1024 - 192]);
    machine.assert_all_free();
}

#[test]
fn a_burst_that_comes_again_only_after_a_tick_deepens_nothing() {
    let machine = machine();
    for _ in 0..3 {
        assert_eq!(burst(&machine, 640), 128);
        machine.tick();
    }
}

#[test]
fn a_deep_cache_decays_and_is_shallow_afterwards() {
    let machine = machine();
    assert_eq!([1024; 2].map(|count| burst(&machine, count)), [128, 1024]);
    let cached = [(); 4].map(|()| {
        machine.tick();
        machine.stats().cached.get()
    });
    assert_eq!(cached, [1024, 512, 256, 128]);
    assert_eq!(burst(&machine, 1024), 128);
    machine.assert_all_free();
}

#[test]
fn a_deep_cache_is_drained_on_request_and_before_a_request_fails() {
    let drains: [fn(&Machine); 3] = [
        |machine| machine.drain(),
        |machine| machine.drain_cpu(CpuId::new(0)),
        |machine| drop(machine.request(192 * 512).alloc().unwrap()),
    ];
    for drain in drains {
        let machine = machine();
        assert_eq!([960; 2].map(|count| burst(&machine, count)), [128, 960]);
        drain(&machine);
        assert_eq!(machine.stats().cached.get(), 0);
        assert_eq!(burst(&machine, 960), 128);
        machine.assert_all_free();
    }
}

#[test]
fn a_deep_cache_lets_go_of_its_old_node_a_little_at_a_time() {
    let map = [usable(512..512 * 193), usable(512 * 193..512 * 195).on_node(NodeId::new(1))];
    let machine: Machine = Machine::exact_with(&map, |config| config.cpus(1));
    assert_eq!([1024; 2].map(|count| burst(&machine, count)), [128, 1024]);
    run_on(0, 1);
    let steps = [(); 4].map(|()| (machine.alloc().unwrap(), machine.stats().cached.get()));
    assert!(steps.iter().all(|(frame, _)| frame.start() >= at(512 * 193)));
    assert_eq!(steps.map(|(_, cached)| cached), [768, 512, 256, 63]);
    machine.assert_all_free();
}

#[test]
fn deep_caches_do_not_keep_metadata_from_being_carved_in_pieces() {
    let machine: Machine = Machine::unstarted(64 * MIB);
    let map = [usable(0..160), usable(256..8192), usable(8448..8 << 20)];
    machine.start(&map, machine.config().cpus(8)).unwrap();
    drop(machine.alloc().unwrap());
    assert!(machine.stats().cached.get() > 0);
    machine.assert_all_free();
}

#[test]
fn caches_that_would_fill_half_of_memory_are_left_out() {
    let capacity = |cpus| {
        let machine: Machine = Machine::unstarted(MIB);
        machine.start(&[usable(0..256)], machine.config().cpus(cpus)).unwrap();
        assert!(machine.take_all().len() > 120);
        machine.stats().cache_capacity.get()
    };
    let capacities = [4, 64, 128, 256, 512, 4096].map(capacity);
    assert!(capacities[0] > 0 && capacities[5] == 0);
}

#[test]
fn a_freed_frame_is_cached_for_its_own_lifetime_on_any_cpu() {
    let lifetimes = [Lifetime::Unmovable, Lifetime::Reclaimable, Lifetime::Movable];
    let machine = Machine::of_blocks(8);
    let take = |lifetime| machine.request(1).lifetime(lifetime).alloc().unwrap();
    for (cpu, lifetime) in (1..).zip(lifetimes) {
        run_on(0, 0);
        let held = [lifetime; 2].map(take);
        let mut starts = held.each_ref().map(Run::start);
        // The first free on a CPU goes the slow way, and the second the fast one.
        run_on(cpu, 0);
        drop(held);
        starts.reverse();
        assert_eq!([lifetime; 2].map(take).each_ref().map(Run::start), starts, "{lifetime:?}");
    }
}

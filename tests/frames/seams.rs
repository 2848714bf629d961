//! Runs that cross from one kind of memory into another, and addresses at an edge.

use std::cell::Cell;

use framewright::{Capabilities, ClaimError, MIB, PhysAddr, Purge};

use super::machine::*;
use crate::counted::{Counted, interrupt_once};

#[test]
fn a_zeroed_run_is_zero_whichever_of_its_blocks_were_dirty() {
    // The end of a broken block, a whole one, and the start of another broken one.
    let pieces = [824..1024, 1024..1536, 1536..1636];
    for dirty in pieces {
        let machine = Machine::of_blocks(3);
        let _around = [512..824, 1636..2048].map(|it| machine.claim(frames(it)).unwrap());
        assert_eq!(machine.zero_idle(u64::MAX).get(), 812);
        let used = machine.claim(frames(dirty)).unwrap();
        machine.ram.fill(used.range(), 0xff);
        drop(used);
        let run = machine.request(812).zeroed().alloc().unwrap();
        assert!(machine.ram.bytes(run.range()).iter().all(|&byte| byte == 0));
    }
}

#[test]
fn a_run_across_two_bands_leaves_the_emergency_reserve_alone() {
    let map = [usable(960..1536), usable(1600..1700)];
    let machine: Machine =
        Machine::exact_with(&map, |config| config.bands(&[at(1024)]).mapped_below(at(1024)));
    assert_eq!(machine.set_emergency_reserve(8).get(), 8);
    assert!(machine.request(576).anywhere().alloc().is_err());
    assert_eq!(machine.request(568).anywhere().alloc().unwrap().range(), frames(968..1536));
    assert_eq!(
        machine.request(576).anywhere().critical().alloc().unwrap().range(),
        frames(960..1536)
    );
    machine.assert_all_free();
}

#[test]
#[cfg_attr(miri, ignore = "too large")]
fn a_claim_deep_inside_one_of_several_long_runs_splits_that_run() {
    let block = |index: u64| frames(512 * index..512 * (index + 1));
    for middle in [85, 285, 600] {
        let machine: Machine =
            Machine::exact_with(&[usable(512 * 10..512 * 800)], |config| config.mapped_below(0));
        let walls = [170, 400].map(|index| machine.claim(block(index)).unwrap());
        let claimed = machine.claim(block(middle)).unwrap();
        machine.validate().unwrap();
        drop((walls, claimed));
        machine.assert_all_free();
    }
}

#[test]
fn the_direct_map_ends_just_below_the_ceiling() {
    let machine: Machine =
        Machine::exact_with(&[usable(512..2048)], |config| config.mapped_below(4 * MIB));
    let is_mapped = |address| machine.to_virt(PhysAddr::new(address)).is_some();
    assert_eq!([1024 * FRAME - 1, 1024 * FRAME].map(is_mapped), [true, false]);
}

#[test]
fn a_run_passes_into_another_kind_of_ram_only_where_a_block_ends() {
    let fast = |range| usable(range).with_capabilities(Capabilities::FAST);
    let machine: Machine =
        Machine::exact(&[usable(512..700), fast(700..720), usable(720..1536), fast(1536..1600)]);
    let error = machine.claim(frames(600..710)).unwrap_err();
    assert!(matches!(error, ClaimError::TwoKinds { address, .. } if address == at(700)));
    let [low, high] = [600..700, 700..710].map(|it| machine.claim(frames(it)).unwrap());
    let parts = low.merge(high).unwrap_err();
    let across = machine.claim(frames(1020..1550)).unwrap().split(10).unwrap();
    assert_eq!(machine.take_all().len(), 1088 - 110 - 530);
    machine.validate().unwrap();
    drop((parts, across));
    machine.assert_all_free();
}

#[test]
fn an_address_in_the_very_first_block_is_free_while_that_is_purged() {
    thread_local!(static MACHINE: Cell<Option<&'static Machine>> = const { Cell::new(None) });
    let machine = Machine::exact_with(&[usable(0..512)], |it| it.bands(&[])).leak();
    MACHINE.set(Some(machine));
    let ask = |_| assert!(MACHINE.take().unwrap().holders(at(5)).is_err());
    // SAFETY: the callbacks leave the memory alone.
    unsafe { machine.set_purge(Purge::new(0, ask, |_| ())) };
    machine.tick();
    assert!(MACHINE.get().is_none());
}

#[test]
fn a_huge_page_can_be_had_in_the_middle_of_a_batch_of_frees() {
    let machine: &Machine<Counted> = Box::leak(Box::new(Machine::exact(&[usable(512..1536)])));
    let wall = machine.claim(frames(1024..1536)).unwrap();
    let all: Vec<_> = machine.take_all().into_iter().map(|it| it.into_raw()).collect();
    machine.give(all[511], 1);
    drop(wall);
    machine.drain();
    // The free of a frame that has had many holders takes a lock, after which the handler runs.
    // SAFETY: it is held as a plain address.
    (0..20).for_each(|_| unsafe { machine.share(all[39]) }.unwrap());
    (0..20).for_each(|_| machine.give(all[39], 1));
    let handler = move || {
        let _taken_again = machine.claim(frames(512..515));
        drop(machine.request_page(2 * MIB).alloc().unwrap());
    };
    // SAFETY: each is held as a plain address.
    assert!(interrupt_once(0, handler, || unsafe { machine.free_batch(&all[..41], 1) }.unwrap()));
    machine.validate().unwrap();
}

#[test]
fn a_claim_far_above_all_ram_is_refused() {
    let (machine, address) = (Machine::of_blocks(1), PhysAddr::new(1 << 60));
    let refusal = machine.claim(framewright::PhysRange::at(address, FRAME)).unwrap_err();
    assert!(matches!(refusal, ClaimError::NotManaged { address: it, .. } if it == address));
}

#[test]
fn a_block_with_another_zone_inside_it_is_listed_once_for_each() {
    let inner = usable(712..812).with_capabilities(Capabilities::FAST);
    let machine: Machine = Machine::exact(&[usable(512..712), inner, usable(812..1024)]);
    let _held = machine.claim(frames(512..712)).unwrap();
    let blocks = Vec::from_iter(machine.blocks().map(|it| (it.frames.get(), it.free.get())));
    assert_eq!(blocks, [(412, 212), (100, 100)]);
}

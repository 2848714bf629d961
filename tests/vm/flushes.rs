//! Freed memory comes back when the last CPU has flushed, and nobody waits for that.

use framewright::paging::{Batch, Scope, Stale};
use framewright::vm::{Block, VmError};
use framewright::{KIB, MIB};

use super::machine::Machine;
use crate::host::{MAY_BLOCK, run_on};

fn blocks(machine: &Machine, count: usize) -> Vec<Block> {
    (0..count).map(|_| machine.space.vmalloc(4 * KIB).unwrap()).collect()
}

#[test]
fn a_drop_does_not_wait_and_the_last_cpu_to_flush_frees_the_memory() {
    let machine = Machine::new(8 * MIB);
    MAY_BLOCK.set(false);
    let block = machine.space.vmalloc(12 * KIB).unwrap();
    let (start, frame) = (block.as_ptr(), machine.space.translate(block.as_ptr() as u64).unwrap());
    (1..4).for_each(|cpu| machine.mmu.mask(cpu));
    drop(block);
    let other = machine.space.vmalloc(12 * KIB).unwrap();
    assert!(other.as_ptr() != start && machine.space.translate(start as u64).is_none());
    for cpu in 1..4 {
        assert_eq!(machine.frames.holders(frame), Ok(1));
        assert_eq!(machine.space.stats().awaiting_flush.get(), 3);
        machine.mmu.unmask(cpu);
    }
    assert!(machine.frames.holders(frame).is_err());
    assert_eq!(machine.space.vmalloc(12 * KIB).unwrap().as_ptr(), start);
}

#[test]
fn any_number_of_drops_share_the_round_after_the_one_under_way() {
    let machine = Machine::new(8 * MIB);
    MAY_BLOCK.set(false);
    run_on(1, 0);
    let many = blocks(&machine, 200);
    machine.mmu.mask(0);
    let before = machine.mmu.state().flushes;
    drop(many);
    assert_eq!((machine.page_counts(), machine.space.stats().mappings), ((0, 0), 200));
    machine.mmu.unmask(0);
    assert_eq!(machine.space.stats().mappings, 0);
    assert_eq!(machine.mmu.state().flushes - before, 2);
    machine.assert_clean();
}

#[test]
fn a_broadcast_frees_the_memory_at_once_whatever_other_cpus_do() {
    let machine = Machine::unstarted(8 * MIB);
    machine.mmu.state().broadcasts = true;
    machine.mmu.state().lacks_interrupter = true;
    let machine = machine.start(64 * MIB);
    machine.mmu.mask(1);
    MAY_BLOCK.set(false);
    drop(blocks(&machine, 3));
    assert_eq!(machine.space.stats().mappings, 0);
}

#[test]
fn a_cpu_that_is_not_running_is_not_waited_for() {
    let machine = Machine::unstarted(8 * MIB);
    machine.mmu.state().stopped = 0b1110;
    let machine = machine.start(64 * MIB);
    drop(blocks(&machine, 3));
    assert_eq!(machine.space.stats().mappings, 0);
}

#[test]
fn several_cpus_with_no_way_to_flush_them_are_refused() {
    let machine = Machine::unstarted(8 * MIB);
    machine.mmu.state().lacks_interrupter = true;
    let free = machine.free_frames();
    // SAFETY: it is refused.
    let refusal = unsafe { machine.space.init(machine.base, MIB, machine.mmu) };
    assert_eq!((refusal, machine.free_frames()), (Err(VmError::NoInterrupter), free));
}

#[test]
fn a_request_waits_for_the_only_free_addresses_or_frames_if_it_may() {
    for (addresses, size) in [(MIB, 800 * KIB), (64 * MIB, 3 * MIB)] {
        let machine = Machine::unstarted(4 * MIB).start(addresses);
        machine.mmu.mask(2);
        machine.mmu.state().unmask_on_yield = 1 << 2;
        drop(machine.space.vmalloc(size).unwrap());
        MAY_BLOCK.set(false);
        assert!(machine.space.vmalloc(size).is_err());
        MAY_BLOCK.set(true);
        machine.frames.on_out_of_memory(|error| panic!("{error}"));
        drop(machine.space.vmalloc(size).unwrap());
        machine.assert_clean();
    }
}

#[test]
fn a_request_for_frames_reminds_a_cpu_that_missed_its_interrupt() {
    let machine = Machine::new(4 * MIB);
    MAY_BLOCK.set(false);
    let block = machine.space.vmalloc(200 * KIB).unwrap();
    let _rest: Vec<_> = std::iter::from_fn(|| machine.frames.alloc().ok()).collect();
    machine.mmu.mask(3);
    drop(block);
    assert!(machine.frames.alloc().is_err());
    machine.mmu.state().masked = 0;
    assert!(machine.frames.alloc().is_ok());
}

#[test]
fn new_pages_are_flushed_where_a_tlb_remembers_their_absence() {
    for (caches_absent_pages, flushes) in [(false, 0), (true, 2)] {
        let machine = Machine::unstarted(8 * MIB);
        machine.mmu.state().caches_absent_pages = caches_absent_pages;
        let machine = machine.start(64 * MIB);
        let before = machine.mmu.state().flushes;
        run_on(1, 0);
        let mut block = machine.space.vmalloc(8 * KIB).unwrap();
        block.resize(MIB).unwrap();
        assert_eq!(machine.mmu.state().flushes - before, flushes);
        run_on(0, 0);
    }
}

#[test]
fn nothing_is_mapped_under_an_unlinked_table_before_the_flush() {
    let machine = Machine::new(16 * MIB);
    // Leaves no gap in the first 2 MiB, so the next block is alone under its table.
    let _filler = machine.space.vmalloc(2 * MIB - 8 * KIB).unwrap();
    let lone = machine.space.vmalloc(4 * KIB).unwrap();
    let (first, tables) = (lone.as_ptr().addr(), machine.mmu.state().tables.len());
    machine.mmu.mask(1);
    drop(lone);
    // CPU 1 ends the flush of the page and begins that of its table, which CPU 2 holds up.
    machine.mmu.mask(2);
    machine.mmu.unmask(1);
    assert_eq!(machine.mmu.state().tables.len(), tables - 1);
    let meanwhile = machine.space.vmalloc(4 * KIB).unwrap();
    assert_eq!(meanwhile.as_ptr().addr(), first + (2 << 20));
    machine.mmu.unmask(2);
    assert_eq!(machine.space.vmalloc(4 * KIB).unwrap().as_ptr().addr(), first);
}

#[test]
fn a_batch_flushes_through_the_space_and_ends_the_flushes_before_it() {
    let machine = Machine::new(8 * MIB);
    machine.mmu.mask(1);
    drop(blocks(&machine, 2));
    run_on(1, 0);
    Batch::new(machine.frames, machine.space).invalidate(0, Scope::Global);
    assert_eq!(machine.space.stats().mappings, 0);

    machine.mmu.mask(2);
    let before = machine.mmu.state().flushes;
    machine.space.flush_among(Stale::Everything, |cpu| cpu.get() == 0);
    assert_eq!(machine.mmu.state().flushes, before + 1);
}

//! Winning huge pages back.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use framewright::{CompactGoal, HoldError, Lifetime, MIB, MisuseKind, Move, PhysAddr};

use super::machine::*;

/// One block for each of `held`, with that many movable frames in it.
fn fragmented(held: &[u64]) -> (Machine, BTreeSet<PhysAddr>) {
    let machine = Machine::of_blocks(held.len() as u64);
    let mut all = vec![PhysAddr::default(); held.len() * 512];
    machine.request(1).lifetime(Lifetime::Movable).alloc_batch(&mut all).unwrap();
    let stays = |frame: &PhysAddr| {
        (frame.get() / FRAME * 37) % 512 < held[(frame.get() / FRAME / 512 - 1) as usize]
    };
    let (kept, freed): (BTreeSet<_>, BTreeSet<_>) = all.into_iter().partition(stays);
    freed.into_iter().for_each(|frame| machine.give(frame, 1));
    (machine, kept)
}

fn movable(machine: &Machine) -> PhysAddr {
    machine.request(1).lifetime(Lifetime::Movable).alloc_raw().unwrap()
}

fn remap(live: &mut BTreeSet<PhysAddr>) -> impl FnMut(PhysAddr, PhysAddr) -> Move {
    |from, to| {
        assert!(live.remove(&from) && live.insert(to));
        Move::Moved
    }
}

#[test]
fn the_cheapest_blocks_are_emptied_into_the_fullest() {
    let (machine, mut live) = fragmented(&[400, 20, 450, 5, 100]);
    machine.drain();
    let before = machine.fragmentation();
    assert_eq!((before.huge_free, before.huge_after_compaction), (0, 3));
    assert_eq!(before.blocks(Lifetime::Movable), [3, 0, 0, 2]);

    let first = machine.compact(CompactGoal::huge_pages(1), remap(&mut live));
    assert_eq!((first.moved.get(), first.huge_free), (5, 1));
    assert_eq!(live.range(at(1536)..at(2048)).count(), 455);
    assert_eq!(machine.compact(CompactGoal::huge_pages(1), |_, _| unreachable!()).moved.get(), 0);
    let within_budget = machine.compact(CompactGoal::all().budget(119), remap(&mut live));
    assert_eq!((within_budget.moved.get(), within_budget.huge_free), (20, 2));
    let rest = machine.compact(CompactGoal::all(), remap(&mut live));
    assert_eq!((rest.moved.get(), rest.declined.get(), rest.huge_free), (100, 0, 3));
    assert_eq!(machine.compact(CompactGoal::all(), |_, _| unreachable!()).huge_free, 3);
    live.into_iter().for_each(|frame| machine.give(frame, 1));
    machine.assert_all_free();
}

#[test]
fn a_block_that_cannot_be_emptied_is_filled_instead() {
    let (machine, mut live) = fragmented(&[1, 300]);
    let _pin = machine.claim(frames(513..514)).unwrap();
    let done = machine.compact(CompactGoal::all(), remap(&mut live));
    assert_eq!((done.moved.get(), done.huge_free, live.range(at(1024)..).count()), (300, 1, 0));
}

#[test]
fn a_declined_move_changes_nothing_and_gives_up_on_its_block() {
    let (machine, live) = fragmented(&[10, 20]);
    let done = machine.compact(CompactGoal::all(), |_, _| Move::Declined);
    assert_eq!((done.moved.get(), done.declined.get(), done.huge_free), (0, 2, 0));
    let panicking =
        AssertUnwindSafe(|| machine.compact(CompactGoal::all(), |_, _| panic!("copy failed")));
    assert!(catch_unwind(panicking).is_err());
    live.into_iter().for_each(|frame| machine.give(frame, 1));
    machine.assert_all_free();
}

#[test]
fn either_frame_may_be_freed_during_the_callback_but_not_shared() {
    for (free_source, free_destination, answer) in
        (0..8).map(|i| (i & 1 != 0, i & 2 != 0, [Move::Moved, Move::Declined][i / 4]))
    {
        let (machine, mut live) = fragmented(&[1, 20]);
        machine.compact(CompactGoal::all().budget(1), |from, to| {
            for (frame, free) in [(from, free_source), (to, free_destination)] {
                // SAFETY: the kernel holds both frames during the callback.
                unsafe {
                    assert_eq!(machine.share(frame), Err(HoldError::Moving));
                    assert_eq!(machine.run_from_raw(frame, 1).unwrap_err(), HoldError::Moving);
                }
                if free {
                    machine.give(frame, 1);
                    assert_eq!(
                        (machine.try_free(frame, 1), reports().len()),
                        (Err(MisuseKind::Double), 1)
                    );
                }
            }
            assert!(machine.take_all().iter().all(|other| ![from, to].contains(&other.start())));
            live.remove(&from);
            live.extend(if answer == Move::Moved {
                (!free_destination).then_some(to)
            } else {
                (!free_source).then_some(from)
            });
            answer
        });
        live.into_iter().for_each(|frame| machine.give(frame, 1));
        machine.assert_all_free();
    }
}

#[test]
fn a_request_compacts_only_if_it_opts_in_and_only_as_far_as_it_needs() {
    let (machine, live) = fragmented(&[100, 30, 100, 100]);
    assert!(machine.request_page(2 * MIB).alloc().is_err());
    let live = RefCell::new(live);
    let mover = |from, to| remap(&mut live.borrow_mut())(from, to);
    // SAFETY: the callback moves only frames that the test holds.
    let page = unsafe { machine.request_page(2 * MIB).compacting(&mover) }.alloc().unwrap();
    assert_eq!((page.start(), machine.fragmentation().huge_free), (at(1024), 0));
}

#[test]
fn constrained_frames_and_runs_are_never_offered() {
    let machine = Machine::of_blocks(2);
    let _pin = machine.claim(frames(512..513)).unwrap();
    let movable = |frames| machine.request(frames).lifetime(Lifetime::Movable);
    let node = framewright::NodeId::new(0);
    let dma = framewright::Capabilities::DMA;
    for request in [
        movable(1).below(1 << 30),
        movable(1).align(8192),
        movable(1).on_node(node),
        movable(1).capabilities(dma),
    ] {
        let frame = request.alloc_raw().unwrap();
        assert_eq!(machine.compact(CompactGoal::all(), |_, _| unreachable!()).huge_free, 0);
        machine.give(frame, 1);
        machine.drain();
    }
    let _others = (movable(2).alloc_raw().unwrap(), movable(1).alloc().unwrap());
    assert_eq!(machine.compact(CompactGoal::all(), |_, _| unreachable!()).huge_free, 0);
}

#[test]
fn the_forecast_holds_when_frames_move_into_a_block_that_lies_in_two_zones() {
    let map = [usable(512..2048), usable(2049..2560)];
    let machine: Machine = Machine::exact_with(&map, |config| config.bands(&[at(600)]));
    let mut live = BTreeSet::from([movable(&machine)]);
    machine.drain();
    let before = machine.fragmentation();
    assert_eq!((before.huge_free, before.huge_after_compaction), (1, 2));
    assert_eq!(machine.compact(CompactGoal::all(), remap(&mut live)).huge_free, 2);
    assert!(live.first() < Some(&at(1024)) && machine.fragmentation().huge_free == 2);
}

#[test]
fn a_mapped_frame_moves_only_to_a_mapped_one() {
    let map = [usable(512..2048)];
    let machine: Machine = Machine::exact_with(&map, |config| config.mapped_below(at(512)));
    // SAFETY: nothing reads or writes these frames.
    unsafe { machine.raise_ceiling(at(1536)) };
    let _pins = [512..520, 1536..2000].map(|pin| machine.claim(frames(pin)).unwrap());
    let mut live = BTreeSet::from([movable(&machine)]);
    assert_eq!(machine.compact(CompactGoal::all(), remap(&mut live)).moved.get(), 1);
    assert!(live.first() < Some(&at(1024)));
}

#[test]
fn a_request_wins_the_range_that_it_needs_whatever_its_length_alignment_and_ceiling() {
    // A pinned frame in each block means that none can be emptied.
    for (length, align, below) in [(24, 16, 4608), (300, 1, 1024), (100, 128, 2048), (3, 1, 520)] {
        let (machine, live) = fragmented(&[300; 8]);
        let pin = |block: u64| {
            (0..512)
                .rev()
                .find_map(|it| machine.claim(frames(block * 512 + it..block * 512 + it + 1)).ok())
        };
        let _pins: Vec<_> = (1..9).map(pin).collect();
        let (live, moves) = (RefCell::new(live), std::cell::Cell::new(0));
        let mover = |from, to| {
            moves.set(moves.get() + 1);
            remap(&mut live.borrow_mut())(from, to)
        };
        let request = machine.request(length).align(align * FRAME).below(at(below));
        assert!(request.alloc().is_err());
        // SAFETY: the callback moves only frames that the test holds.
        let run = unsafe { request.compacting(&mover) }.alloc().unwrap();
        assert!(run.start().get() % (align * FRAME) == 0 && run.range().end() <= at(below));
        assert!(
            moves.get() <= length
                && live.borrow().range(run.start()..run.range().end()).count() == 0
        );
        machine.validate().unwrap();
    }
}

#[test]
fn a_request_whose_move_is_declined_tries_another_range_and_leaves_the_first_as_it_was() {
    let (machine, live) = fragmented(&[10, 20, 100, 200, 300]);
    let live = RefCell::new(live);
    let mover = |from, to| {
        if from < at(1024) { Move::Declined } else { remap(&mut live.borrow_mut())(from, to) }
    };
    // SAFETY: the callback moves only frames that the test holds.
    let page = unsafe { machine.request_page(2 * MIB).compacting(&mover) }.alloc().unwrap();
    assert_eq!(page.start(), at(1024));
    drop(page);
    live.take().into_iter().for_each(|frame| machine.give(frame, 1));
    machine.assert_all_free();
    assert_eq!(machine.count_pages(2 * MIB), 5);
}

#[cfg(feature = "poison")]
#[test]
fn the_frame_that_a_move_leaves_behind_is_poisoned_like_any_other() {
    for answer in [Move::Moved, Move::Declined] {
        let machine = Machine::of_blocks(2);
        drop(machine.take_all());
        machine.drain();
        let pinned = machine.request(1).alloc().unwrap();
        let source = machine.request(1).lifetime(Lifetime::Movable).alloc_raw().unwrap();
        let (mut kept, mut freed) = (source, None);
        let write = |frame| machine.ram.fill(framewright::PhysRange::at(frame, 100), 1);
        machine.compact(CompactGoal::all(), |from, to| {
            write(to);
            (kept, freed) = if answer == Move::Moved { (to, Some(from)) } else { (from, Some(to)) };
            answer
        });
        machine.give(kept, 1);
        drop(pinned);
        let freed = freed.unwrap();
        let claim = || drop(machine.claim(framewright::PhysRange::at(freed, 1)).unwrap());
        // The callback's own write is no misuse, and a later one is.
        if answer == Move::Moved {
            write(freed);
        }
        claim();
        assert_eq!(reports().len(), usize::from(answer == Move::Moved));
    }
}

#[cfg(feature = "poison")]
#[test]
fn a_write_to_a_free_frame_is_reported_before_a_move_covers_it() {
    let (machine, mut live) = fragmented(&[511, 1]);
    let only_gap = (512..1024).map(at).find(|frame| !live.contains(frame)).unwrap();
    machine.ram.fill(framewright::PhysRange::at(only_gap + framewright::KIB, 1), 1);
    assert_eq!(machine.compact(CompactGoal::all(), remap(&mut live)).moved.get(), 1);
    assert_eq!(reports(), [(MisuseKind::WriteAfterFree, only_gap + framewright::KIB)]);
}

#[test]
fn frames_move_into_the_rest_of_their_own_block_if_there_is_no_other() {
    for (length, below) in [(100, 1024), (200, 712)] {
        let (machine, live) = fragmented(&[300, 512]);
        let live = RefCell::new(live);
        let mover = |from, to| remap(&mut live.borrow_mut())(from, to);
        // SAFETY: the callback moves only frames that the test holds.
        let request = unsafe { machine.request(length).below(at(below)).compacting(&mover) };
        let run = request.alloc().unwrap();
        assert_eq!(live.borrow().range(run.start()..run.range().end()).count(), 0);
        drop(run);
        live.take().into_iter().for_each(|frame| machine.give(frame, 1));
        machine.assert_all_free();
    }
}

#[test]
fn a_free_block_inside_the_range_that_is_being_emptied_takes_no_frame() {
    let (machine, live) = fragmented(&[10, 0, 10, 400, 400]);
    let (live, moves) = (RefCell::new(live), std::cell::Cell::new(0));
    let mover = |from, to| {
        assert!(to >= at(2048));
        moves.set(moves.get() + 1);
        remap(&mut live.borrow_mut())(from, to)
    };
    // SAFETY: the callback moves only frames that the test holds.
    let run = unsafe { machine.request(1536).compacting(&mover) }.alloc().unwrap();
    assert_eq!((run.range(), moves.get()), (frames(512..2048), 20));
    drop(run);
    assert_eq!(machine.count_pages(2 * MIB), 3);
}

#[test]
fn a_mapped_frame_finds_the_one_mapped_gap_behind_many_fuller_blocks() {
    let machine: Machine =
        Machine::exact_with(&[usable(512..512 * 40)], |it| it.bands(&[]).mapped_below(at(512)));
    // SAFETY: nothing reads or writes these frames.
    unsafe { machine.raise_ceiling(at(1536)) };
    let pin = |block: u64, held| machine.claim(frames(512 * block..512 * block + held)).unwrap();
    let _pins: Vec<_> = (3..40).map(|block| pin(block, 500)).chain([pin(1, 100)]).collect();
    let mut live = BTreeSet::from([movable(&machine)]);
    assert_eq!(machine.compact(CompactGoal::all(), remap(&mut live)).huge_free, 1);
    assert!(live.first() < Some(&at(1024)));
}

#[test]
fn a_request_is_served_from_between_pages_whose_moves_are_declined() {
    let machine = Machine::of_blocks(4);
    let mut live: BTreeSet<_> = (0..2048).map(|_| movable(&machine)).collect();
    let is_edge = |frame: PhysAddr| matches!(frame.get() / FRAME % 512, 0 | 511);
    for frame in (513..2559).step_by(2).map(at).filter(|&it| !is_edge(it)) {
        live.remove(&frame);
        machine.give(frame, 1);
    }
    let live = RefCell::new(live);
    let mover = |from, to| match is_edge(from) {
        true => Move::Declined,
        false => remap(&mut live.borrow_mut())(from, to),
    };
    // SAFETY: the callback moves only frames that the test holds.
    drop(unsafe { machine.request(256).compacting(&mover) }.alloc().unwrap());
    live.take().into_iter().for_each(|frame| machine.give(frame, 1));
    machine.assert_all_free();
}

#[test]
fn a_request_whose_moves_are_all_declined_tries_few_ranges_for_each_of_its_lengths() {
    let ((machine, _live), calls) = (fragmented(&[200; 16]), std::cell::Cell::new(0));
    let mover = |_, _| (calls.set(calls.get() + 1), Move::Declined).1;
    // SAFETY: the callback moves nothing.
    assert!(unsafe { machine.request(1024).compacting(&mover) }.alloc().is_err());
    assert!((1..=64).contains(&calls.get()), "{} tries", calls.get());
}
